//! Depthwise convolution, of which average pooling is a special case.

use super::{Adjoint, Extent, Inputs, MomentOutputs, Operator, OperatorKind};
use crate::kernel::{
    elementwise,
    sparse::{TermTable, convolve_depthwise},
};

#[derive(Debug)]
pub struct Depthwise {
    terms: TermTable,
    transposed_terms: TermTable,
    weights: Vec<f32>,
    squared_weights: Vec<f32>,
    bias: Vec<f32>,
}

impl Depthwise {
    /// `bias` and each row of `weights` are padded to the stride of `input`.
    pub fn new(terms: TermTable, weights: Vec<f32>, bias: Vec<f32>, input: Extent) -> Self {
        Self {
            transposed_terms: terms.transpose(input.row_count, input.stride),
            squared_weights: weights.iter().map(|weight| weight * weight).collect(),
            terms,
            weights,
            bias,
        }
    }
}

impl Operator for Depthwise {
    fn kind(&self) -> OperatorKind {
        OperatorKind::Mixing
    }

    fn evaluate(&self, inputs: &Inputs, output: &mut [f32]) {
        let constants = [&self.weights[..], &self.bias];
        convolve_depthwise(
            inputs.instruction_set,
            &self.terms,
            inputs.samples(0),
            constants,
            output,
        );
    }

    fn propagate(&self, inputs: &Inputs, outputs: MomentOutputs) {
        let MomentOutputs { mean, variance, shared, scratch, .. } = outputs;
        let (instruction_set, no_bias) = (inputs.instruction_set, &inputs.zeros[..self.bias.len()]);
        let convolve = |input: &[f32], constants: [&[f32]; 2], output: &mut [f32]| {
            convolve_depthwise(instruction_set, &self.terms, input.into(), constants, output);
        };
        let [input_mean, input_variance, input_shared] = inputs.moments(0);
        convolve(input_mean, [&self.weights, &self.bias], mean);
        let Some(shared) = shared else {
            return convolve(input_variance, [&self.squared_weights, no_bias], variance);
        };
        let (input_len, len) = (input_mean.len(), mean.len());
        let [independent, shared_sd, result] = scratch.allocate_rows(input_len.max(len));
        let (independent, shared_sd) = (&mut independent[..input_len], &mut shared_sd[..input_len]);
        let (result, parts) = (&mut result[..len], [&mut *independent, &mut *shared_sd]);
        elementwise::split_variance(instruction_set, [input_variance, input_shared], parts);
        convolve(shared_sd, [&self.weights, no_bias], result);
        elementwise::multiply(instruction_set, (&*result).into(), (&*result).into(), shared);
        convolve(independent, [&self.squared_weights, no_bias], result);
        elementwise::add(instruction_set, (&*result).into(), (&*shared).into(), variance);
    }

    fn backpropagate(&self, adjoint: &Adjoint, _: usize, output: &mut [f32]) {
        let (terms, jacobian) = (&self.transposed_terms, adjoint.jacobian.into());
        let constants = [&self.weights[..], &adjoint.zeros[..self.bias.len()]];
        convolve_depthwise(adjoint.instruction_set, terms, jacobian, constants, output);
    }
}
