//! Dropout of elements or of whole columns.

use rand::Rng;

use super::{Adjoint, Extent, Inputs, MomentOutputs, Operator, OperatorKind};
use crate::kernel::{Batch, InstructionSet, PaddedMatrix, elementwise, rows};

/// As an operator, this is the identity. The executor applies the masks to its result.
///
/// The recorded noise excludes the mask's effect on the mean, which the sweep accounts for per mask
/// entry.
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    /// `rate / (1 - rate)`.
    pub odds: f32,
    pub extent: Extent,
    /// Whether a mask entry covers a whole column instead of one element.
    pub drops_columns: bool,
}

impl Dropout {
    /// The number of mask entries, including padding.
    pub fn mask_len(&self) -> usize {
        if self.drops_columns { self.extent.stride } else { self.extent.len() }
    }

    /// Zeroes the values of `sample` that mask entry `index` covers.
    pub fn drop_entry(&self, sample: &mut [f32], index: usize) {
        sample[index..].iter_mut().step_by(self.mask_len()).for_each(|value| *value = 0.0);
    }

    /// Applies an independent random mask to each of the `samples`.
    pub fn apply_random_masks(
        &self,
        instruction_set: InstructionSet,
        samples: &mut PaddedMatrix,
        scratch: &mut PaddedMatrix,
        rng: &mut impl Rng,
    ) {
        if !self.drops_columns {
            return rows::apply_random_mask(samples.values_mut(), self.odds, rng);
        }
        let [mask, input] = scratch.allocate_rows(self.extent.len());
        let (mask, stride) = (&mut mask[..self.extent.stride], self.extent.stride);
        for sample in samples.values_mut().chunks_exact_mut(self.extent.len()) {
            mask.fill(1.0);
            rows::apply_random_mask(mask, self.odds, rng);
            input.copy_from_slice(sample);
            let rows =
                Batch { len: stride, stride, count: self.extent.row_count, ..Batch::from(&*input) };
            elementwise::multiply(instruction_set, rows, Batch::from(&*mask), sample);
        }
    }
}

impl Operator for Dropout {
    fn kind(&self) -> OperatorKind {
        OperatorKind::Pointwise
    }

    fn evaluate(&self, inputs: &Inputs, output: &mut [f32]) {
        let input = inputs.samples(0);
        for (index, output) in output.chunks_exact_mut(input.len).enumerate() {
            output.copy_from_slice(input.sample(index));
        }
    }

    fn propagate(&self, inputs: &Inputs, outputs: MomentOutputs) {
        let MomentOutputs { mean, variance, shared, linearisation, scratch } = outputs;
        let (instruction_set, len) = (inputs.instruction_set, mean.len());
        let [input_mean, input_variance, input_shared] = inputs.moments(0);
        mean.copy_from_slice(input_mean);
        let propagate = |variance: &[f32], outputs: [&mut [f32]; 2]| {
            elementwise::propagate_dropout(
                instruction_set,
                [input_mean, variance],
                self.odds,
                outputs,
            );
        };
        match shared {
            Some(shared) if self.drops_columns => {
                let [noise, shared_noise] = scratch.allocate_rows(len);
                propagate(input_variance, [variance, &mut *noise]);
                propagate(input_shared, [shared, &mut *shared_noise]);
                let results = linearisation.noise.allocate_rows(len);
                elementwise::split_variance(instruction_set, [noise, shared_noise], results);
            }
            shared => {
                let [noise] = linearisation.noise.allocate_rows(len);
                propagate(input_variance, [variance, noise]);
                if let Some(shared) = shared {
                    shared.copy_from_slice(input_shared);
                }
            }
        }
    }

    fn backpropagate(&self, adjoint: &Adjoint, _: usize, output: &mut [f32]) {
        output.copy_from_slice(adjoint.jacobian.values());
    }
}
