//! Rejects a candidate network that has diverged, or is clearly worse than an earlier one.
//!
//! The network is evaluated without the linear experts, which would mask its failure, and with its
//! local heads, which the devices receive.

use std::sync::Arc;

use reticent_model::{ChangeMeter, Evidence, Label, PredictiveDistribution, Predictor, Task};
use reticent_nn::Scratch;

use super::replay::{ReplayBuffer, sample_evenly};
use crate::Example;

/// The examples on which a candidate is evaluated: overall, and of each rare class.
const SAMPLE_SIZE: usize = 48;
const RARE_SAMPLE_SIZE: usize = 12;
/// A candidate is rejected if it makes this many more errors: a fraction, and a minimum count.
const MAX_EXCESS_ERRORS: (f32, f32) = (0.25, 10.0);
const MAX_RARE_EXCESS_ERRORS: (f32, f32) = (0.5, 3.0);
/// A candidate has diverged if its loss exceeds twice the baseline's by this much.
const LOSS_MARGIN: f32 = 0.5;
/// A candidate has diverged if the root mean square of its weights grows by this factor in one run.
const MAX_WEIGHT_GROWTH: f32 = 4.0;
/// Growth from smaller weights than this is ordinary learning.
const MIN_WEIGHT_MAGNITUDE: f32 = 0.1;
/// The bound on one prediction's loss, so that a few wrong labels cannot reject a candidate.
const MAX_LOSS: f32 = 5.0;

/// Why a trained model must not be published.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Rejection {
    /// Its weights are not finite.
    #[error("the new model is invalid: {0}")]
    Invalid(#[from] reticent_nn::Error),
    /// Training increased the loss on the training examples.
    #[error("training diverged: the loss is {loss:.2}, expected about {baseline_loss:.2}")]
    Diverged {
        /// The candidate's mean loss.
        loss: f32,
        /// The baseline's mean loss on the same examples.
        baseline_loss: f32,
    },
    /// Its weights grew by this factor, which takes an excessive learning rate.
    #[error(
        "training diverged: the weights grew {0:.0}-fold, expected at most {MAX_WEIGHT_GROWTH}-fold"
    )]
    Exploded(f32),
    /// It misclassifies clearly more examples, overall or of a rare class.
    #[error("the new model is clearly worse on labelled rounds")]
    Worse,
}

/// Compares each candidate with a baseline model.
#[derive(Clone, Debug, Default)]
pub struct ModelValidator {
    /// The latest model that was about as good as the baseline before it. Comparing only with the
    /// published model would allow a large regression in small steps.
    baseline: Option<Arc<Predictor>>,
}

impl ModelValidator {
    /// Evaluates `candidate` on samples of `replay`. `current` is the first baseline.
    pub fn validate(
        &mut self,
        candidate: &Arc<Predictor>,
        current: &Arc<Predictor>,
        replay: &ReplayBuffer,
    ) -> Result<(), Rejection> {
        let growth = compute_weight_magnitude(candidate) / compute_weight_magnitude(current);
        if growth > MAX_WEIGHT_GROWTH {
            return Err(Rejection::Exploded(growth));
        }
        let baseline = self.baseline.get_or_insert_with(|| current.clone());
        let evaluate = |examples: &[&Example]| {
            [candidate, &*baseline].map(|predictor| Evaluation::new(predictor, examples))
        };
        // 1 at the limit.
        let compute_excess = |[new, old]: [Evaluation; 2], (fraction, count): (f32, f32)| {
            (new.error_count - old.error_count) / (fraction * new.example_count).max(count)
        };
        let overall = evaluate(&replay.sample_evenly(SAMPLE_SIZE));
        let [loss, baseline_loss] = overall.map(|evaluation| evaluation.mean_loss);
        let excess = (replay.iter_rare_classes())
            .map(|examples| evaluate(&Vec::from_iter(sample_evenly(examples, RARE_SAMPLE_SIZE))))
            .map(|evaluations| compute_excess(evaluations, MAX_RARE_EXCESS_ERRORS))
            .fold(compute_excess(overall, MAX_EXCESS_ERRORS), f32::max);
        if loss > 2.0 * baseline_loss + LOSS_MARGIN {
            return Err(Rejection::Diverged { loss, baseline_loss });
        }
        if excess >= 1.0 {
            return Err(Rejection::Worse);
        }
        if excess < 0.5 && loss <= baseline_loss {
            *baseline = candidate.clone();
        }
        Ok(())
    }
}

/// Returns the root mean square of the trunk's weights, at least [`MIN_WEIGHT_MAGNITUDE`].
fn compute_weight_magnitude(predictor: &Predictor) -> f32 {
    let layers = &predictor.model().trunk;
    let sum: f32 =
        layers.iter().flat_map(|layer| &layer.weights).map(|weight| weight * weight).sum();
    let count: usize = layers.iter().map(|layer| layer.weights.len()).sum();
    (sum / count as f32).sqrt().max(MIN_WEIGHT_MAGNITUDE)
}

/// A network's results on some examples.
#[derive(Clone, Copy, Debug, Default)]
struct Evaluation {
    example_count: f32,
    error_count: f32,
    /// The trunk's loss plus the mean loss of the local heads.
    mean_loss: f32,
}

impl Evaluation {
    fn new(predictor: &Predictor, examples: &[&Example]) -> Self {
        let (task, mut scratch) = (&predictor.model().task, Scratch::default());
        let mut result = Evaluation { example_count: examples.len() as f32, ..Self::default() };
        for Example { evidence, label, .. } in examples {
            let distribution = predictor.run_network(evidence, &mut scratch);
            let head_losses = Vec::from_iter(predictor.heads().filter_map(|(device, head)| {
                let slice = Evidence::get(evidence, device).slice.as_ref()?;
                let inference = head.infer(slice, &mut ChangeMeter::default(), &mut scratch);
                Some(compute_loss(task, &inference.distribution, label))
            }));
            let head_loss = head_losses.iter().sum::<f32>() / head_losses.len().max(1) as f32;
            let loss = compute_loss(task, &distribution, label) + head_loss;
            result.error_count += task.compute_error(&distribution, label);
            result.mean_loss += loss / result.example_count;
        }
        result
    }
}

/// Returns the cross-entropy, or the largest standardised error of a target, up to [`MAX_LOSS`].
fn compute_loss(task: &Task, distribution: &PredictiveDistribution, label: &Label) -> f32 {
    let loss = match (distribution, task, label) {
        (PredictiveDistribution::Classification(probabilities), _, Label::Class(name)) => {
            task.find_class(name).map_or(MAX_LOSS, |class| -probabilities[class].ln())
        }
        (
            PredictiveDistribution::Regression(estimates),
            Task::Regression(targets),
            Label::Targets(values),
        ) => (estimates.iter().zip(targets).zip(values))
            .filter(|(_, value)| value.is_finite())
            .map(|(((mean, _), target), &value)| (mean - target.standardise(value)).abs())
            .fold(0.0, |max, error| error.min(MAX_LOSS).max(max)),
        _ => MAX_LOSS,
    };
    // `min` maps NaN to the bound.
    loss.min(MAX_LOSS)
}
