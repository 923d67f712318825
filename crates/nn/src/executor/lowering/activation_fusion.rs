//! Recognises activations that an exporter wrote as several elementwise operators.
//!
//! The factors of `x * sigmoid(x)` are dependent, so its moments need one fused operator. Exporters
//! spell such functions in many ways. Instead of matching patterns, each elementwise subgraph is
//! evaluated at fixed points and compared with the known functions.

use std::array::from_fn;

use crate::{
    graph::{Node, NodeId, Operator},
    kernel::{Function, InstructionSet, SmoothFunction},
};

const POINTS: [f32; 16] =
    [-1e4, -50.0, -7.0, -4.1, -2.9, -2.2, -1.3, -0.4, 0.1, 0.7, 1.6, 2.5, 3.6, 7.0, 50.0, 1e4];
const TOLERANCE: f32 = 1e-5;
const CANDIDATES: [SmoothFunction; 4] = [
    SmoothFunction::Silu,
    SmoothFunction::Gelu,
    SmoothFunction::GeluTanh,
    SmoothFunction::HardSwish,
];

/// A tensor as an elementwise function of the tensor `root`.
#[derive(Clone, Copy)]
struct Expression {
    root: NodeId,
    /// The function at [`POINTS`].
    values: [f32; POINTS.len()],
}

/// The expression of each node visited so far.
pub struct ActivationMatcher {
    instruction_set: InstructionSet,
    expressions: Vec<Expression>,
    candidate_values: [[f32; POINTS.len()]; CANDIDATES.len()],
}

impl ActivationMatcher {
    pub fn new(instruction_set: InstructionSet) -> Self {
        let candidate_values = CANDIDATES
            .map(|function| evaluate(instruction_set, Function::Smooth(function), &POINTS));
        Self { instruction_set, expressions: Vec::new(), candidate_values }
    }

    /// Visits the next node. If it completes a known function, returns that and its argument.
    pub fn match_node(&mut self, node: &Node) -> Option<(Function, NodeId)> {
        let expression = self.build_expression(node);
        let own_root = Expression { root: self.expressions.len(), values: POINTS };
        self.expressions.push(expression.filter(|_| node.dropout.is_none()).unwrap_or(own_root));
        let Expression { root, values } = expression
            .filter(|_| matches!(node.operator, Operator::Multiply | Operator::Affine { .. }))?;
        let is_match = |expected: &[f32; POINTS.len()]| {
            let mut pairs = values.iter().zip(expected);
            pairs.all(|(actual, expected)| {
                (actual - expected).abs() <= TOLERANCE * expected.abs().max(1.0)
            })
        };
        let position = self.candidate_values.iter().position(is_match)?;
        Some((Function::Smooth(CANDIDATES[position]), root))
    }

    /// Whether all inputs of `node` are elementwise functions of one tensor.
    pub fn has_common_root(&self, node: &Node) -> bool {
        node.inputs
            .array_windows()
            .all(|&[a, b]| self.expressions[a].root == self.expressions[b].root)
    }

    fn build_expression(&self, node: &Node) -> Option<Expression> {
        let Expression { root, values: a } = self.expressions[*node.inputs.first()?];
        let b = self.expressions[*node.inputs.last()?].values;
        let values = match &node.operator {
            _ if !self.has_common_root(node) => return None,
            Operator::Reshape => a,
            Operator::Add => from_fn(|i| a[i] + b[i]),
            Operator::Multiply => from_fn(|i| a[i] * b[i]),
            Operator::Function(function) => evaluate(self.instruction_set, *function, &a),
            Operator::Affine { scale, shift } if scale.len() == 1 && shift.len() == 1 => {
                let (scale, shift) = (scale.first()?, shift.first()?);
                a.map(|x| x * scale + shift)
            }
            _ => return None,
        };
        Some(Expression { root, values })
    }
}

fn evaluate<const N: usize>(
    instruction_set: InstructionSet,
    function: Function,
    points: &[f32; N],
) -> [f32; N] {
    let mut values = [0.0; N];
    function.evaluate(instruction_set, points[..].into(), &mut values);
    values
}
