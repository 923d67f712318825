//! Measures the accuracy that holding slices loses, and steers the gates to `sampling.tolerance`.
//!
//! An audit recalls the measured slices of a few consecutive rounds, and compares what the model
//! predicts from them with what it predicts from the held ones. It needs no labels.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use reticent_model::verdict::find_top_two;
use reticent_model::{Evidence, PredictiveDistribution, Predictor, Task};
use reticent_nn::Scratch;
use reticent_protocol::Round;

use crate::archive::Archive;
use crate::devices::Urgency;
use crate::plan::{Plan, PolicyComponent, ends_interval};

/// The rounds between two audits, after one that passed and after one that failed. They are prime,
/// so that the audits do not alias with a periodic process.
const AUDIT_INTERVAL: u64 = 97;
const URGENT_AUDIT_INTERVAL: u64 = 19;
/// An audit passes with a loss of up to this many tolerances.
const URGENT_LOSS_RATIO: f32 = 4.0;
/// The rounds of one audit.
const AUDIT_ROUNDS: u64 = 3;
/// An audit whose slices have not all arrived after this many rounds is discarded.
const TIMEOUT_ROUNDS: u64 = 600;
/// The change in the logarithm of the threshold per unit of accumulated loss, above and below zero.
/// The threshold falls faster than it rises, because accuracy comes first.
const TIGHTENING_GAIN: f32 = 1.5;
const LOOSENING_GAIN: f32 = 0.3;
/// The bounds of the accumulated loss. The negative part absorbs an isolated failure, which the noise
/// of the measured slices also causes. At the upper bound, nearly every slice is sent.
const EXCESS_LOSS_RANGE: (f32, f32) = (-1.2, 4.0);
/// The accumulated loss of a new fleet.
const INITIAL_EXCESS_LOSS: f32 = -0.3;

/// A span whose measured slices have been recalled.
#[derive(Debug)]
struct Audit {
    first_round: Round,
    /// The model of that time. A later one may have been trained on these rounds.
    predictor: Arc<Predictor>,
    /// Its prediction of each round from the held slices.
    held: Vec<PredictiveDistribution>,
}

#[derive(Debug, Default)]
pub struct Auditor {
    /// The sum of the audits' losses above the tolerance.
    excess_loss: f32,
    /// Whether the last audit since the start has passed.
    has_passed: bool,
    pending: VecDeque<Audit>,
    scratch: Scratch,
}

impl Auditor {
    pub fn restore(excess_loss: Option<f32>) -> Self {
        Auditor { excess_loss: excess_loss.unwrap_or(INITIAL_EXCESS_LOSS), ..Auditor::default() }
    }

    pub fn snapshot(&self) -> f32 {
        self.excess_loss
    }

    /// The factor on the gates' threshold.
    pub fn threshold_factor(&self) -> f32 {
        let gain = if self.excess_loss > 0.0 { TIGHTENING_GAIN } else { LOOSENING_GAIN };
        (-gain * self.excess_loss).exp()
    }

    /// Call after `rounds` were predicted by `predictor`. If an audit is due, steers by the earlier
    /// ones, and returns the rounds to recall. They are urgent until an audit has passed.
    /// `load_evidence` excludes faulty sensors, as a prediction does.
    pub fn poll_audit(
        &mut self,
        plan: &Plan,
        predictor: &Arc<Predictor>,
        rounds: &Range<Round>,
        load_evidence: impl Fn(Round) -> Vec<Evidence>,
        archive: &impl Archive,
    ) -> Option<(Range<Round>, Urgency)> {
        let is_due = |interval_rounds| ends_interval(rounds, interval_rounds);
        let is_enabled = plan.has(PolicyComponent::Audits) && plan.sampling.threshold.is_none();
        if !is_enabled || !(is_due(AUDIT_INTERVAL) || is_due(URGENT_AUDIT_INTERVAL)) {
            return None;
        }
        self.pending.retain(|audit| rounds.end.since(audit.first_round) < TIMEOUT_ROUNDS);
        while let Some(loss) = self.take_loss(&load_evidence, archive) {
            let (min, max) = EXCESS_LOSS_RANGE;
            self.excess_loss = (self.excess_loss + loss - plan.sampling.tolerance).clamp(min, max);
            self.has_passed = loss <= URGENT_LOSS_RATIO * plan.sampling.tolerance;
        }
        let urgency = match self.has_passed || !self.pending.is_empty() {
            true => is_due(AUDIT_INTERVAL).then_some(Urgency::Deferred)?,
            false => Urgency::Immediate,
        };
        let first_round = Round(rounds.end.0 - AUDIT_ROUNDS);
        let evidence = first_round.until(rounds.end).map(load_evidence);
        let held = evidence.map(|round| predictor.infer(&round, &mut self.scratch).distribution);
        self.pending.push_back(Audit {
            first_round,
            predictor: predictor.clone(),
            held: held.collect(),
        });
        Some((first_round..rounds.end, urgency))
    }

    /// Removes the oldest audit if its slices have arrived, and returns its loss.
    fn take_loss(
        &mut self,
        load_evidence: impl Fn(Round) -> Vec<Evidence>,
        archive: &impl Archive,
    ) -> Option<f32> {
        let Audit { first_round, predictor, held } = self.pending.front()?;
        let rounds = (0..AUDIT_ROUNDS).map(|offset| *first_round + offset);
        let measured = Vec::from_iter(rounds.clone().map(load_evidence));
        let is_held = |entry: &Evidence| entry.slice.is_some() && entry.held_since.is_some();
        if measured.iter().flatten().any(is_held) {
            return None;
        }
        let task = &predictor.model().task;
        let losses = rounds.zip(held).zip(&measured).map(|((round, held), measured)| {
            // If a label shows that the held slices gave the right class, they lost nothing.
            match archive.load_label(round) {
                Some(label) if task.compute_error(held, &label) == 0.0 => 0.0,
                _ => compute_loss(held, &predictor.infer(measured, &mut self.scratch).distribution),
            }
        });
        let loss = match task {
            // Smoothing would correct a class that does not last.
            Task::Classification(_) => losses.fold(1.0, f32::min),
            Task::Regression(_) => losses.sum::<f32>() / AUDIT_ROUNDS as f32,
        };
        self.pending.pop_front();
        Some(loss)
    }
}

/// Returns what predicting `held` loses if `measured` is correct, from 0 to 1: the probability of
/// the correct class, or the relative increase in a target's error.
fn compute_loss(held: &PredictiveDistribution, measured: &PredictiveDistribution) -> f32 {
    use PredictiveDistribution::{Classification, Regression};
    match (held, measured) {
        (Classification(held), Classification(measured)) => {
            measured[find_top_two(measured).0] - measured[find_top_two(held).0]
        }
        (Regression(held), Regression(measured)) => {
            let increases = held
                .iter()
                .zip(measured)
                .map(|((held, _), (mean, scale))| ((held - mean) / scale).hypot(1.0) - 1.0);
            increases.fold(0.0, f32::max).min(1.0)
        }
        _ => 0.0,
    }
}

#[cfg(test)]
mod tests {
    use PredictiveDistribution::{Classification, Regression};

    use super::*;

    #[test]
    fn class_loss_is_the_probability_given_up() {
        let measured = Classification(vec![0.75, 0.25]);
        assert_eq!(compute_loss(&Classification(vec![0.6, 0.4]), &measured), 0.0);
        assert_eq!(compute_loss(&Classification(vec![0.0, 1.0]), &measured), 0.5);
    }

    #[test]
    fn target_loss_is_the_relative_increase_in_error() {
        let [held, measured] = [3.0, 0.0].map(|mean| Regression(vec![(mean, 4.0)]));
        assert_eq!(compute_loss(&held, &measured), 0.25);
    }
}
