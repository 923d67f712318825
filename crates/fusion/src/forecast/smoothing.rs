//! Temporal smoothing of class probabilities with a hidden Markov model.
//!
//! The forward-backward algorithm runs over a frame, from the posterior of the previous frame's last
//! round. A class is more likely to persist when the slices change little. Errors of adjacent rounds
//! are correlated, so each round's likelihood is raised to an exponent. Several
//! exponents run in parallel with an unsmoothed variant, and labels select the one to publish.

use std::collections::BTreeMap;

use reticent_model::is_rare;
use reticent_model::verdict::find_top_two;
use serde::{Deserialize, Serialize};

use crate::forecast::scored::ScoredClass;
use crate::prediction::SMOOTHING_VARIANTS;

/// Each smoothed variant's exponents for a round with verdicts only and for one with every slice.
/// The latter can exceed 1, because the mixture's logits are already compressed.
const LIKELIHOOD_EXPONENTS: [(f32, f32); SMOOTHING_VARIANTS - 1] =
    [(0.3, 2.0), (0.15, 1.0), (0.05, 1.6), (0.1, 0.3)];
/// The index of the variant that does not smooth.
pub const UNSMOOTHED: usize = 0;
/// The variant that takes slices' likelihoods as they are.
const DEFAULT_VARIANT: usize = 2;
/// Where classes persist, another variant must be correct this many times more to replace it.
const DEFAULT_VARIANT_MARGIN: f32 = 4.0;
/// Mean change levels are binned in steps of one third.
const CHANGE_BINS: usize = 10;
/// If the class repeats less than this above chance level, the rounds are treated as unordered.
const MIN_PERSISTENCE: f32 = 0.2;
/// The largest weight of a round of a rare class when variants are compared.
const MAX_CLASS_WEIGHT: f64 = 4.0;
/// The factor by which the counts decay per label.
const COUNT_DECAY: f32 = 0.9995;

/// One round, before smoothing.
#[derive(Clone, Debug)]
pub struct Observation {
    pub probabilities: Vec<f32>,
    /// The fraction of devices that sent a slice.
    pub slice_fraction: f32,
    /// The mean change level of the devices.
    pub change: f32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Smoother {
    /// For each change bin, the decayed counts of transitions that kept the class and of all.
    #[serde(rename = "stays")]
    transition_counts: [(f32, f32); CHANGE_BINS],
    /// For each variant, the decayed count of correct predictions.
    #[serde(rename = "hits")]
    correct_counts: [f32; SMOOTHING_VARIANTS],
    /// For each smoothed variant, the posterior of the last published round.
    #[serde(rename = "beliefs")]
    last_posteriors: [Vec<f32>; SMOOTHING_VARIANTS - 1],
}

/// A frame's class probabilities, indexed by variant, round and class.
pub struct SmoothedFrame {
    pub variants: [Vec<Vec<f32>>; SMOOTHING_VARIANTS],
}

impl SmoothedFrame {
    /// Returns the most probable class of the round at `index` under each variant.
    pub fn list_classes(&self, index: usize) -> [u8; SMOOTHING_VARIANTS] {
        self.variants.each_ref().map(|rounds| find_top_two(&rounds[index]).0 as u8)
    }
}

fn find_change_bin(change: f32) -> usize {
    ((change * 3.0).round() as usize).min(CHANGE_BINS - 1)
}

impl Smoother {
    /// Returns the variant that has recently been correct most often. The lowest index wins a tie.
    pub fn select_variant(&self) -> usize {
        let counts = &self.correct_counts;
        (1..SMOOTHING_VARIANTS).fold(UNSMOOTHED, |best, variant| {
            if counts[variant] > counts[best] { variant } else { best }
        })
    }

    /// Returns the probability, above chance level, that a round with this `change` has the class of
    /// the previous round.
    pub fn estimate_persistence(&self, change: f32, class_count: usize) -> f32 {
        let chance_level = 1.0 / class_count.max(2) as f32;
        let (repeats, transitions) = self
            .transition_counts
            .iter()
            .fold((chance_level, 1.0), |sum, bin| (sum.0 + bin.0, sum.1 + bin.1));
        let overall_rate = repeats / (transitions + 1.0);
        if overall_rate < chance_level + MIN_PERSISTENCE {
            return 0.0;
        }
        let (repeats, transitions) = self.transition_counts[find_change_bin(change)];
        let rate = (repeats + 2.0 * overall_rate) / (transitions + 2.0);
        ((rate - chance_level) / (1.0 - chance_level)).clamp(0.0, 0.998)
    }

    pub fn smooth(&self, frame: &[Observation]) -> SmoothedFrame {
        let run_variant = |variant: usize| match variant {
            UNSMOOTHED => {
                frame.iter().map(|observation| observation.probabilities.clone()).collect()
            }
            _ => self.run_forward_backward(variant - 1, frame),
        };
        SmoothedFrame { variants: std::array::from_fn(run_variant) }
    }

    /// Makes the last round of the published `frame` the prior of the next one.
    pub fn commit_frame(&mut self, frame: &SmoothedFrame) {
        for (posterior, rounds) in self.last_posteriors.iter_mut().zip(&frame.variants[1..]) {
            *posterior = rounds.last().cloned().unwrap_or_default();
        }
    }

    /// Fits to the labelled `rounds`, in order. Unless `is_representative`, they may be the mistakes
    /// of the published variant, which therefore stays selected. Rounds of a single class show no
    /// transition, and change nothing.
    pub fn fit(&mut self, rounds: &[&ScoredClass], is_representative: bool) {
        let mut class_counts = BTreeMap::new();
        rounds.iter().for_each(|round| *class_counts.entry(round.index).or_insert(0.0) += 1.0);
        let (total, class_count) = (rounds.len() as f64, class_counts.len());
        if class_count < 2 {
            return;
        }
        let previous_counts = std::mem::take(&mut self.correct_counts);
        self.transition_counts = Default::default();
        for round in rounds {
            let count = class_counts[&round.index];
            let weight = match is_rare(count, total, class_count) {
                true => (total / (class_count as f64 * count)).sqrt().min(MAX_CLASS_WEIGHT),
                false => 1.0,
            };
            self.score_variants(round.variant_classes, round.index, weight as f32);
            round
                .equals_previous_label
                .inspect(|&is_repeat| self.record_transition(round.change, is_repeat));
        }
        if self.estimate_persistence(0.0, class_count) > 0.0 {
            self.correct_counts[DEFAULT_VARIANT] += DEFAULT_VARIANT_MARGIN;
        }
        if !is_representative && previous_counts != [0.0; _] {
            self.correct_counts = previous_counts;
        }
    }

    /// Adds `weight` to each variant whose entry in `predicted_classes` is the labelled `class`.
    fn score_variants(
        &mut self,
        predicted_classes: [u8; SMOOTHING_VARIANTS],
        class: usize,
        weight: f32,
    ) {
        for (count, predicted) in self.correct_counts.iter_mut().zip(predicted_classes) {
            *count = *count * COUNT_DECAY + weight * f32::from(usize::from(predicted) == class);
        }
    }

    /// Records whether a labelled round with this `change` kept the class of the previous round.
    fn record_transition(&mut self, change: f32, is_repeat: bool) {
        let (repeats, transitions) = &mut self.transition_counts[find_change_bin(change)];
        *repeats = *repeats * COUNT_DECAY + f32::from(is_repeat);
        *transitions = *transitions * COUNT_DECAY + 1.0;
    }

    fn run_forward_backward(&self, exponent_index: usize, frame: &[Observation]) -> Vec<Vec<f32>> {
        let class_count = frame.first().map_or(0, |observation| observation.probabilities.len());
        let uniform = vec![1.0 / class_count as f32; class_count];
        let (verdict_exponent, slice_exponent) = LIKELIHOOD_EXPONENTS[exponent_index];

        let steps = Vec::from_iter(frame.iter().map(|observation| {
            let exponent =
                verdict_exponent + (slice_exponent - verdict_exponent) * observation.slice_fraction;
            let likelihoods = Vec::from_iter(
                observation.probabilities.iter().map(|p| p.max(1e-20).powf(exponent)),
            );
            (likelihoods, self.estimate_persistence(observation.change, class_count))
        }));
        let apply_transition = |probabilities: &mut [f32], persistence: f32| {
            for p in probabilities {
                *p = persistence * *p + (1.0 - persistence) / class_count as f32;
            }
        };
        let prior = &self.last_posteriors[exponent_index];
        let mut forward = if prior.len() == class_count { prior.clone() } else { uniform.clone() };
        let mut posteriors = Vec::from_iter(steps.iter().map(|(likelihoods, persistence)| {
            apply_transition(&mut forward, *persistence);
            apply_likelihoods(&mut forward, likelihoods);
            forward.clone()
        }));
        let mut backward = uniform;
        for (posterior, (likelihoods, persistence)) in posteriors.iter_mut().zip(&steps).rev() {
            apply_likelihoods(posterior, &backward);
            apply_likelihoods(&mut backward, likelihoods);
            apply_transition(&mut backward, *persistence);
        }
        posteriors
    }
}

/// Multiplies `probabilities` by `likelihoods`, and normalises them.
fn apply_likelihoods(probabilities: &mut [f32], likelihoods: &[f32]) {
    probabilities.iter_mut().zip(likelihoods).for_each(|(p, likelihood)| *p *= likelihood);
    let total: f32 = probabilities.iter().sum();
    probabilities.iter_mut().for_each(|p| *p /= total);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns each variant's class for one weakly contrary round between two confident ones.
    fn classify_outlier(is_repeat: impl Fn(usize) -> bool) -> [u8; SMOOTHING_VARIANTS] {
        let mut smoother = Smoother::default();
        (0..200).for_each(|index| smoother.record_transition(0.0, is_repeat(index)));
        let frame = [0.99, 0.4, 0.99].map(|p| Observation {
            probabilities: vec![p, 1.0 - p],
            slice_fraction: 1.0,
            change: 0.0,
        });
        smoother.smooth(&frame).list_classes(1)
    }

    #[test]
    fn outlier_is_smoothed_only_if_classes_persist() {
        assert_eq!(classify_outlier(|_| true), [1, 0, 0, 0, 0]);
        assert_eq!(classify_outlier(|index| index % 2 == 0), [1; SMOOTHING_VARIANTS]);
    }

    #[test]
    fn one_label_does_not_replace_the_default_variant() {
        let rounds = Vec::from_iter((0..40).map(|round| ScoredClass {
            index: round / 20,
            variant_classes: if round == 0 { [1, 1, 1, 1, 0] } else { [round as u8 / 20; _] },
            change: 0.0,
            equals_previous_label: Some(round != 20),
        }));
        let mut smoother = Smoother::default();
        smoother.fit(&Vec::from_iter(&rounds), true);
        assert_eq!(smoother.select_variant(), DEFAULT_VARIANT);
    }

    #[test]
    fn most_accurate_variant_is_selected() {
        let mut smoother = Smoother::default();
        assert_eq!(smoother.select_variant(), UNSMOOTHED);
        smoother.score_variants([0, 0, 1, 1, 0], 1, 1.0);
        assert_eq!(smoother.select_variant(), 2);
    }
}
