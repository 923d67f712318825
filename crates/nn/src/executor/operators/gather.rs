//! Operators that only move data.

use super::{Adjoint, Inputs, MomentOutputs, Operator, OperatorKind};
use crate::kernel::sparse::{Run, add_runs};

/// A tensor that does not depend on the input. The executor overwrites the first one with the input.
#[derive(Debug)]
pub struct Constant(pub Vec<f32>);

impl Operator for Constant {
    fn kind(&self) -> OperatorKind {
        OperatorKind::Pointwise
    }

    fn evaluate(&self, _: &Inputs, output: &mut [f32]) {
        output.copy_from_slice(&self.0);
    }

    fn propagate(&self, _: &Inputs, _: MomentOutputs) {
        unreachable!("a constant does not depend on dropout");
    }
}

/// Copies runs of values from any number of operands.
#[derive(Debug)]
pub struct Gather {
    /// The runs of each operand.
    runs: Vec<Vec<Run>>,
    reversed_runs: Vec<Vec<Run>>,
    output_len: usize,
}

impl Gather {
    pub fn new(runs: Vec<Vec<Run>>, output_len: usize) -> Self {
        let reverse_runs = |runs: &Vec<Run>| runs.iter().map(|run| run.reverse()).collect();
        Self { reversed_runs: runs.iter().map(reverse_runs).collect(), runs, output_len }
    }
}

impl Operator for Gather {
    fn kind(&self) -> OperatorKind {
        OperatorKind::Pointwise
    }

    fn evaluate(&self, inputs: &Inputs, output: &mut [f32]) {
        output.fill(0.0);
        for (index, runs) in self.runs.iter().enumerate() {
            add_runs(inputs.instruction_set, runs, inputs.samples(index), output, self.output_len);
        }
    }

    fn propagate(&self, inputs: &Inputs, outputs: MomentOutputs) {
        let planes = [outputs.mean, outputs.variance].into_iter().chain(outputs.shared);
        for (plane, output) in planes.enumerate() {
            output.fill(0.0);
            for (index, runs) in self.runs.iter().enumerate() {
                let input = inputs.planes(index).sample(plane).into();
                add_runs(inputs.instruction_set, runs, input, output, self.output_len);
            }
        }
    }

    fn backpropagate(&self, adjoint: &Adjoint, input: usize, output: &mut [f32]) {
        let (runs, input_len) =
            (&self.reversed_runs[input], output.len() / adjoint.jacobian.row_count());
        output.fill(0.0);
        add_runs(adjoint.instruction_set, runs, adjoint.jacobian.into(), output, input_len);
    }
}
