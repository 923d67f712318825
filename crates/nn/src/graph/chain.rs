//! Conversions between a graph and its special case, the chain of dense layers.

use std::sync::Arc;

use ndarray::Array1;

use super::{Dropout, Linear, Model, Node, Operator, Tensor};
use crate::{
    classes::OutputTransform,
    error::Error,
    kernel::Function,
    sequential::{Sequential, Step},
};

impl From<Sequential> for Model {
    fn from(sequential: Sequential) -> Self {
        let validation_error = sequential.validate().err();
        let mut nodes = vec![Node {
            name: "input".into(),
            onnx_operator: "Input",
            operator: Operator::Input,
            inputs: Vec::new(),
            shape: vec![1, sequential.input_count()],
            dropout: None,
        }];
        let mut push_node = |onnx_operator, operator: Operator, rate: Option<f32>| {
            let previous = nodes.len() - 1;
            let shape = match &operator {
                Operator::Linear(linear) => vec![1, linear.bias.len()],
                _ => nodes[previous].shape.clone(),
            };
            let name = format!("{onnx_operator}_{previous}");
            let dropout = rate.map(|rate| Dropout { rate, mask_shape: shape.clone() });
            nodes.push(Node {
                name,
                onnx_operator,
                operator,
                inputs: vec![previous],
                shape,
                dropout,
            });
        };
        let to_tensor = |values: Array1<f32>| values.into_dyn().into_shared();
        for step in sequential.steps {
            match step {
                Step::Linear { weights, bias } => {
                    let linear = Linear { weights: weights.into_shared(), bias };
                    push_node("Gemm", Operator::Linear(Arc::new(linear)), None);
                }
                Step::Affine { scale, shift } => {
                    let (scale, shift) = (to_tensor(scale), to_tensor(shift));
                    push_node("Affine", Operator::Affine { scale, shift }, None);
                }
                Step::Activation(activation) => {
                    push_node(
                        "Activation",
                        Operator::Function(Function::Activation(activation)),
                        None,
                    );
                }
                Step::Dropout(rate) => push_node("Dropout", Operator::Reshape, Some(rate)),
            }
        }
        if sequential.transform != OutputTransform::None {
            push_node("Softmax", Operator::Softmax(sequential.transform), None);
        }
        Self {
            outputs: vec![nodes.len() - 1],
            nodes,
            omitted_outputs: Vec::new(),
            validation_error,
        }
    }
}

impl Model {
    /// Converts a chain of dense layers to a list of steps. Fails for any other graph.
    ///
    /// If every tensor is a matrix with one row per example, the steps apply to a single row.
    pub fn to_sequential(&self) -> Result<Sequential, Error> {
        self.validate()?;
        let chain = self.find_chain()?;
        let row_count = match chain[0].shape[..] {
            [row_count, _] => row_count,
            _ => 1,
        };
        let mut sequential = Sequential { steps: Vec::new(), transform: OutputTransform::None };
        for node in chain {
            append_steps(&mut sequential, node, row_count).ok_or_else(|| {
                let Node { name, onnx_operator, shape, .. } = node;
                Error::NotSequential(format!("it contains {onnx_operator} `{name}` {shape:?}"))
            })?;
        }
        sequential.validate()?;
        Ok(sequential)
    }

    /// Returns the nodes from the only input to the only output.
    fn find_chain(&self) -> Result<Vec<&Node>, Error> {
        let (input_count, output_count) = (self.iter_inputs().count(), self.outputs.len());
        if (input_count, output_count) != (1, 1) {
            let reason = format!("it has {input_count} inputs and {output_count} outputs");
            return Err(Error::NotSequential(reason));
        }
        let get_input = |node: &&Node| node.inputs.first().map(|&id| &self.nodes[id]);
        let mut chain =
            Vec::from_iter(std::iter::successors(Some(&self.nodes[self.outputs[0]]), get_input));
        chain.reverse();
        Ok(chain)
    }
}

/// Appends the steps of `node`, or returns `None` if it is not an operation on each whole row.
fn append_steps(sequential: &mut Sequential, node: &Node, row_count: usize) -> Option<()> {
    let width = node.element_count() / row_count;
    let is_last_axis_row = node.shape.last() == Some(&width);
    if row_count > 1 && node.shape != [row_count, width] {
        return None;
    }
    let to_row = |values: &Tensor| match values.len() {
        1 => Some(values.iter().copied().collect()),
        _ if row_count > 1 => Some(values.broadcast([1, width])?.iter().copied().collect()),
        _ => Some(values.broadcast(&node.shape[..])?.iter().copied().collect()),
    };
    let is_transformed = sequential.transform != OutputTransform::None;
    match &node.operator {
        Operator::Input | Operator::Reshape => {}
        _ if is_transformed => return None,
        Operator::Linear(linear) if is_last_axis_row => {
            let (weights, bias) = (linear.weights.to_owned(), linear.bias.clone());
            sequential.steps.push(Step::Linear { weights, bias });
        }
        Operator::Affine { scale, shift } => {
            sequential.steps.push(Step::Affine { scale: to_row(scale)?, shift: to_row(shift)? });
        }
        &Operator::Function(Function::Activation(activation)) => {
            sequential.steps.push(Step::Activation(activation));
        }
        &Operator::Softmax(transform) if is_last_axis_row => sequential.transform = transform,
        _ => return None,
    }
    if let Some(Dropout { rate, mask_shape }) =
        node.dropout.as_ref().filter(|dropout| dropout.rate > 0.0)
    {
        let is_elementwise = mask_shape.iter().product::<usize>() == node.element_count();
        (is_elementwise && sequential.transform == OutputTransform::None).then_some(())?;
        sequential.steps.push(Step::Dropout(*rate));
    }
    Some(())
}
