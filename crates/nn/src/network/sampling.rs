//! Monte Carlo dropout for dense layers: the baseline for the other methods.

use std::{iter, mem, num::NonZeroUsize};

use rand::Rng;

use super::{BLOCK_ROWS, Network, Scratch};
use crate::{
    classes::OutputTransform,
    kernel::{Gaussians, rows},
    moments::Moments,
};

impl Network {
    /// Computes the mean and the unbiased variance of `sample_count` passes with random masks.
    pub fn predict_monte_carlo<'s>(
        &self,
        input: &[f32],
        sample_count: NonZeroUsize,
        rng: &mut impl Rng,
        scratch: &'s mut Scratch,
    ) -> Moments<'s> {
        self.sample_transformed(input, sample_count, OutputTransform::None, rng, scratch)
    }

    pub(crate) fn sample_transformed<'s>(
        &self,
        input: &[f32],
        sample_count: NonZeroUsize,
        transform: OutputTransform,
        rng: &mut impl Rng,
        scratch: &'s mut Scratch,
    ) -> Moments<'s> {
        self.assert_row_count(input, 1);
        let Scratch { units: Gaussians { mean: units, variance: buffer }, running_moments, .. } =
            scratch;
        running_moments.reset(self.output_count);
        for first_sample in (0..sample_count.get()).step_by(BLOCK_ROWS) {
            let block_size = BLOCK_ROWS.min(sample_count.get() - first_sample);
            units.assign_rows(iter::once(input), input.len());
            for layer in &self.layers {
                if layer.odds > 0.0 {
                    // The samples are identical up to the first dropout, so one row represents them.
                    if units.row_count() < block_size {
                        buffer
                            .assign_rows(iter::repeat_n(units.row(0), block_size), units.stride());
                        mem::swap(units, buffer);
                    }
                    rows::apply_random_mask(units.values_mut(), layer.odds, rng);
                }
                layer.matrix.apply(units, buffer);
                layer.activation.apply(self.instruction_set, buffer);
                mem::swap(units, buffer);
            }
            for row in 0..units.row_count() {
                let sample = &mut units.row_mut(row)[..self.output_count];
                transform.apply(sample);
                running_moments.add_sample(sample, 1.0);
            }
        }
        running_moments.compute_moments()
    }
}
