//! Replaces the first-order effect of the most influential mask entries with a finite difference.
//!
//! One entry can cause half of an output's variance, and dropping it is too large a change for a
//! slope. Each such entry gets a forward pass in which it alone is dropped. The differences between
//! these secants and the slopes measure the curvature, and so also estimate the entries' interaction.

use super::{
    forward::{Masks, Workspace},
    operators::Dropout,
    plan::Plan,
};
use crate::kernel::{PaddedMatrix, rows};

/// The maximum number of entries that are evaluated in separate forward passes.
pub const MAX_SECANTS: usize = 8;
/// An entry is a candidate if it causes more than this fraction of some output's variance.
const MIN_VARIANCE_FRACTION: f32 = 0.03;

#[derive(Clone, Copy, Debug)]
struct MaskEntry {
    instruction: usize,
    index: usize,
    odds: f32,
    /// The largest fraction of any output's variance that it causes.
    variance_fraction: f32,
}

impl MaskEntry {
    /// The weight of the secant against the slope. At a rate of 0.5, a dropped and a kept entry
    /// are symmetric about the mean, so the slope is accurate and the one-sided secant is not.
    fn compute_secant_weight(&self) -> f32 {
        (1.0 - self.odds * self.odds).max(0.0)
    }
}

/// The selected entries, in execution order. Sample 0 drops nothing, and sample `1 + i` drops entry `i`.
#[derive(Debug)]
pub struct Secants {
    /// The dropout instructions that a nonlinearity follows. For the others, slopes are exact.
    candidate_instructions: Vec<usize>,
    entries: Vec<MaskEntry>,
    variance_fractions: Vec<f32>,
}

impl Secants {
    pub fn new(candidate_instructions: Vec<usize>) -> Self {
        Self { candidate_instructions, entries: Vec::new(), variance_fractions: Vec::new() }
    }

    /// Corrects the swept `variances` in place. `mask_effects` are those of the sweep.
    pub fn correct_variances(
        &mut self,
        plan: &Plan,
        workspace: &mut Workspace,
        input: &[f32],
        mask_effects: &[PaddedMatrix],
        variances: &mut [f32],
    ) {
        self.select_entries(plan, mask_effects, variances);
        if self.entries.is_empty() {
            return;
        }
        let outputs = workspace.evaluate(plan, input, self);
        for (output, variance) in variances.iter_mut().enumerate() {
            let mut curvature = 0.0;
            for (sample, entry) in (1..).zip(&self.entries) {
                let secant = outputs.sample(0)[output] - outputs.sample(sample)[output];
                let tangent = mask_effects[entry.instruction].row(output)[entry.index];
                let correction = entry.compute_secant_weight() * (secant - tangent);
                *variance += entry.odds * correction * (2.0 * tangent + correction);
                curvature += entry.odds * correction;
            }
            // This is the variance of the quadratic term, if its Hessian has two equal eigenvalues.
            *variance += curvature * curvature;
        }
        // Rounding can leave a small negative variance. The comparison preserves NaN.
        variances
            .iter_mut()
            .filter(|variance| **variance < 0.0)
            .for_each(|variance| *variance = 0.0);
    }

    fn select_entries(&mut self, plan: &Plan, mask_effects: &[PaddedMatrix], variances: &[f32]) {
        self.entries.clear();
        for &instruction in &self.candidate_instructions {
            let Some(Dropout { odds, .. }) = plan.instructions[instruction].dropout else {
                continue;
            };
            let effects = &mask_effects[instruction];
            let factors = variances.iter().map(|variance| odds / variance.max(f32::MIN_POSITIVE));
            self.variance_fractions.clear();
            self.variance_fractions.resize(effects.stride(), 0.0);
            rows::max_scaled_squares(
                plan.instruction_set,
                effects,
                factors,
                &mut self.variance_fractions,
            );
            for (index, &variance_fraction) in self.variance_fractions.iter().enumerate() {
                if variance_fraction > MIN_VARIANCE_FRACTION {
                    self.entries.push(MaskEntry { instruction, index, odds, variance_fraction });
                }
            }
        }
        self.entries.sort_unstable_by(|a, b| b.variance_fraction.total_cmp(&a.variance_fraction));
        self.entries.truncate(MAX_SECANTS);
        self.entries.retain(|entry| entry.compute_secant_weight() > 0.0);
        self.entries.sort_unstable_by_key(|entry| entry.instruction);
    }
}

impl Masks for Secants {
    fn get_sample_count(&self, instruction: usize) -> usize {
        let last = self.entries.iter().rposition(|entry| entry.instruction == instruction);
        last.map_or(1, |position| position + 2)
    }

    fn apply(
        &mut self,
        instruction: usize,
        dropout: &Dropout,
        samples: &mut PaddedMatrix,
        _: &mut PaddedMatrix,
    ) {
        for (sample, entry) in
            (1..).zip(&self.entries).filter(|(_, entry)| entry.instruction == instruction)
        {
            dropout.drop_entry(samples.row_mut(sample), entry.index);
        }
    }
}
