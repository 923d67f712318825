//! Monte Carlo dropout on a graph, with a fixed or an adaptive number of samples.

use std::iter::zip;

use rand::rngs::Xoshiro256PlusPlus;

use super::{
    forward::{Masks, Workspace},
    operators::Dropout,
    plan::Plan,
};
use crate::{
    kernel::{InstructionSet, PaddedMatrix},
    moments::{Moments, RunningMoments},
};

/// Adaptive sampling draws this many samples between convergence tests. Fewer samples would often
/// contain none of the rare masks that reveal a heavy tail.
const SAMPLES_PER_TEST: usize = 1024;
const MAX_ADAPTIVE_SAMPLES: usize = 16 * SAMPLES_PER_TEST;
/// Adaptive sampling stops when the standard error of each sd is at most this fraction of it.
const MAX_RELATIVE_ERROR: f32 = 0.04;
/// The target number of values in all buffers during a block of samples: about an L2 cache.
const BLOCK_VALUES: usize = 1 << 17;

#[derive(Debug, Default)]
pub struct Sampler {
    outputs: RunningMoments,
    /// Their variance gives the standard error of the outputs' variance.
    squared_deviations: RunningMoments,
    deviation_row: Vec<f32>,
}

impl Sampler {
    /// Draws `sample_count` samples or, for `None`, samples until the variances have converged.
    pub fn estimate_moments(
        &mut self,
        plan: &Plan,
        workspace: &mut Workspace,
        input: &[f32],
        sample_count: Option<usize>,
        rng: &mut Xoshiro256PlusPlus,
    ) -> Moments<'_> {
        self.outputs.reset(plan.output_count);
        self.squared_deviations.reset(plan.output_count);
        let block_size = (BLOCK_VALUES / plan.compute_working_set()).clamp(2, 48);
        let mut drawn_count = 0;
        loop {
            let target_count = sample_count.unwrap_or(drawn_count + SAMPLES_PER_TEST);
            while drawn_count < target_count {
                let count = block_size.min(target_count - drawn_count);
                let mut masks = RandomMasks { count, instruction_set: plan.instruction_set, rng };
                let outputs = workspace.evaluate(plan, input, &mut masks);
                (0..count).for_each(|index| {
                    self.add_sample(outputs.sample(index), sample_count.is_none())
                });
                drawn_count += count;
            }
            if sample_count.is_some()
                || drawn_count >= MAX_ADAPTIVE_SAMPLES
                || self.has_converged(drawn_count)
            {
                return self.outputs.compute_moments();
            }
        }
    }

    fn add_sample(&mut self, sample: &[f32], is_adaptive: bool) {
        self.outputs.add_sample(sample, 1.0);
        if is_adaptive {
            self.deviation_row.clear();
            let deviations =
                zip(sample, self.outputs.iter_means()).map(|(value, mean)| value - mean);
            self.deviation_row.extend(deviations.map(|deviation| deviation * deviation));
            self.squared_deviations.add_sample(&self.deviation_row, 1.0);
        }
    }

    /// The relative standard error of an sd is half that of the variance.
    fn has_converged(&mut self, sample_count: usize) -> bool {
        let Moments { mean, variance } = self.squared_deviations.compute_moments();
        !zip(mean, variance).any(|(mean, variance)| {
            (variance / sample_count as f32).sqrt() > 2.0 * MAX_RELATIVE_ERROR * mean
        })
    }
}

struct RandomMasks<'a> {
    count: usize,
    instruction_set: InstructionSet,
    rng: &'a mut Xoshiro256PlusPlus,
}

impl Masks for RandomMasks<'_> {
    fn get_sample_count(&self, _: usize) -> usize {
        self.count
    }

    fn apply(
        &mut self,
        _: usize,
        dropout: &Dropout,
        samples: &mut PaddedMatrix,
        scratch: &mut PaddedMatrix,
    ) {
        dropout.apply_random_masks(self.instruction_set, samples, scratch, self.rng);
    }
}
