//! Out-of-sample predictions, from which the mixture weights and the novelty scales are fitted.
//!
//! A record holds no label. Labels are looked up at each fit, so a correction takes effect at once.

use std::collections::BTreeMap;

use reticent_model::{
    Mixture, NoveltyFeatures, NoveltyModel, NoveltyScale, OutputScores, PredictiveDistribution,
    Predictor, Task,
};
use reticent_nn::Scratch;
use serde::{Deserialize, Serialize};

use super::class_weights::{PRIOR_WEIGHTS, fit_class_weights, is_classified_as};
use crate::calibration::softmax_regression::SoftmaxSample;
use crate::calibration::{
    Outcome, compute_span_weights, estimate_representativeness, is_same_observation,
};
use crate::train::loss::EncodedLabel;
use crate::train::replay::ReplayBuffer;
use crate::{ConformalInterval, Example, Origin, STUDENT_DEGREES};

/// The most records that are retained.
pub const MAX_RECORDS: usize = 1_000;

const TARGET_PRIOR: OutputScores = [0.6, 0.3, 0.1];
const TARGET_PRIOR_PRECISION: f32 = 5.0;
/// The newest records from which a target's `scale_factor` is fitted.
const SCALE_RECORD_COUNT: usize = 300;

/// For each novelty measure, the standard deviations above the median at which it is unfamiliar.
const NOVELTY_DEVIATIONS: [f32; 3] = [5.0, 4.0, 4.0];
/// The least standard deviation assumed for each. That of the uncertainty is so large that it never
/// reaches the threshold by itself.
const MIN_NOVELTY_DEVIATION: [f32; 3] = [1.0, 0.1, 2.31];
/// A class's typical distance is shrunk towards that of all classes, with this weight in records.
const CLASS_DISTANCE_PRIOR_COUNT: f32 = 10.0;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Record {
    /// One per class or target of the model that made the prediction.
    #[serde(rename = "scores")]
    scores: Vec<OutputScores>,
    /// The network's predicted error scale for each target. Empty for classes.
    #[serde(rename = "scales")]
    scales: Vec<f32>,
    #[serde(rename = "novelty")]
    novelty: NoveltyFeatures,
    /// Whether the example was held out of a refit, and so was not chosen by its label's author.
    #[serde(rename = "is_held_out")]
    is_held_out: bool,
}

/// Predictions of examples by models that had not been trained on them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PredictionRecords(BTreeMap<Origin, Record>);

/// A record with its current label.
struct LabelledRecord<'a> {
    origin: Origin,
    record: &'a Record,
    label: EncodedLabel<'a>,
}

impl PredictionRecords {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Records the prediction of `example`, unless it has a record or too few slices.
    pub fn insert(&mut self, predictor: &Predictor, example: &Example, is_held_out: bool) {
        if self.0.contains_key(&example.origin) {
            return;
        }
        let pass = predictor.run_forward_pass(&example.evidence, &mut Scratch::default());
        let Some(outputs) = pass.ensemble else { return };
        let scales = match pass.network {
            PredictiveDistribution::Classification(_) => Vec::new(),
            PredictiveDistribution::Regression(estimates) => {
                estimates.iter().map(|(_, scale)| *scale).collect()
            }
        };
        let record =
            Record { scores: outputs.scores, scales, novelty: outputs.novelty, is_held_out };
        self.0.insert(example.origin, record);
    }

    /// Deletes the records that have no usable label, then the oldest of the largest classes until
    /// [`MAX_RECORDS`] remain. A class that is no longer labelled keeps its records.
    pub fn prune(&mut self, task: &Task, replay: &ReplayBuffer) {
        let mut classes = vec![Vec::new(); task.classes().len().max(1)];
        for LabelledRecord { origin, label, .. } in self.join_labels(task, replay).iter().rev() {
            classes[if let EncodedLabel::Class(class) = label { *class } else { 0 }].push(*origin);
        }
        for _ in MAX_RECORDS..classes.iter().map(Vec::len).sum() {
            classes.iter_mut().max_by_key(|origins| origins.len()).and_then(Vec::pop);
        }
        let retained = classes.concat().into_iter();
        self.0 = retained.filter_map(|origin| self.0.remove_entry(&origin)).collect();
    }

    /// Skips a record whose model did not know the label's class: that error says nothing about the
    /// classes that it knew.
    fn join_labels<'a>(
        &'a self,
        task: &'a Task,
        replay: &'a ReplayBuffer,
    ) -> Vec<LabelledRecord<'a>> {
        let join_label = |(&origin, record): (&Origin, &'a Record)| match EncodedLabel::new(
            task,
            &replay.get(origin)?.label,
        ) {
            EncodedLabel::Class(class) if class >= record.scores.len() => None,
            EncodedLabel::Unknown => None,
            label => Some(LabelledRecord { origin, record, label }),
        };
        self.0.iter().filter_map(join_label).collect()
    }

    /// Fits one mixture for all classes, or one per target.
    pub fn fit_mixtures(&self, task: &Task, replay: &ReplayBuffer) -> Vec<Mixture> {
        let records = self.join_labels(task, replay);
        match task {
            Task::Classification(_) => vec![fit_class_mixture(&records)],
            Task::Regression(targets) => {
                (0..targets.len()).map(|target| fit_target_mixture(&records, target)).collect()
            }
        }
    }

    /// Fits the novelty scales. Returns `None` if there is no record.
    pub fn fit_novelty_model(&self, task: &Task) -> Option<NoveltyModel> {
        let features = Vec::from_iter(self.0.values().map(|record| record.novelty));
        let overall = compute_quantile(features.iter().map(|f| f.log_distance), 0.5)?;
        let class_distances = Vec::from_iter((0..task.classes().len().max(1)).map(|class| {
            let own = features.iter().filter(|f| f.nearest_class == class).map(|f| f.log_distance);
            let count = own.clone().count() as f32;
            let median = compute_quantile(own, 0.5).unwrap_or(overall);
            overall + (median - overall) * count / (count + CLASS_DISTANCE_PRIOR_COUNT)
        }));
        let measures = features.iter().map(|f| NoveltyModel::compute_measures(&class_distances, f));
        let measures = Vec::from_iter(measures);
        let scales = std::array::from_fn(|index| {
            // Quantiles, because the labelled rounds include new events, which are far out.
            let [typical, upper] = [0.5, 0.9].map(|fraction| {
                compute_quantile(measures.iter().map(|row| row[index]), fraction)
                    .unwrap_or_default()
            });
            let deviation = ((upper - typical) / 1.28).max(MIN_NOVELTY_DEVIATION[index]);
            NoveltyScale { typical, unfamiliar: typical + NOVELTY_DEVIATIONS[index] * deviation }
        });
        Some(NoveltyModel { class_distances, scales })
    }
}

fn compute_quantile(values: impl Iterator<Item = f32>, fraction: f32) -> Option<f32> {
    let mut values = Vec::from_iter(values);
    let rank = ((values.len() as f32 * fraction) as usize).min(values.len().checked_sub(1)?);
    Some(*values.select_nth_unstable_by(rank, f32::total_cmp).1)
}

fn fit_class_mixture(records: &[LabelledRecord]) -> Mixture {
    let get_class = |labelled: &LabelledRecord| match labelled.label {
        EncodedLabel::Class(class) => class,
        _ => 0,
    };
    let outcomes = Vec::from_iter(records.iter().map(|labelled| {
        let is_correct =
            is_classified_as(&PRIOR_WEIGHTS, &labelled.record.scores, get_class(labelled));
        Outcome { round: labelled.origin.index(), is_correct }
    }));
    let live = outcomes.iter().zip(records).filter(|(_, labelled)| !labelled.record.is_held_out);
    let live = Vec::from_iter(live.map(|(outcome, _)| *outcome));
    let representativeness =
        live.first().map_or(1.0, |first| estimate_representativeness(first.round, &live));
    // Smoothing averages over neighbouring rounds, so a span is one sample with its mean scores.
    let spans = Vec::from_iter(records.chunk_by(|a, b| {
        is_same_observation(a.origin.index(), b.origin.index())
            && (get_class(a), a.record.scores.len()) == (get_class(b), b.record.scores.len())
    }));
    let mean_scores = Vec::from_iter(spans.iter().map(|span| {
        let compute_mean = |output: usize, model: usize| {
            span.iter().map(|labelled| labelled.record.scores[output][model]).sum::<f32>()
                / span.len() as f32
        };
        let outputs = 0..span[0].record.scores.len();
        Vec::from_iter(
            outputs.map(|output| std::array::from_fn(|model| compute_mean(output, model))),
        )
    }));
    let samples = spans.iter().zip(&mean_scores).map(|(span, features)| SoftmaxSample {
        features,
        outcome: get_class(&span[0]),
        weight: 1.0,
        representativeness: if span[0].record.is_held_out { 1.0 } else { representativeness },
    });
    Mixture { weights: fit_class_weights(&Vec::from_iter(samples)), scale_factor: 1.0 }
}

/// Fits convex weights by iteratively reweighted least squares, under Student's t errors.
fn fit_target_mixture(records: &[LabelledRecord], target: usize) -> Mixture {
    // Each model's error, in units of the network's predicted scale.
    let (mut outcomes, mut errors) = (Vec::new(), Vec::new());
    for LabelledRecord { origin, record, label } in records {
        if let EncodedLabel::Targets(targets, values) = label
            && values[target].is_finite()
        {
            let value = targets[target].standardise(values[target]);
            let normalise = |mean: f32| ((mean - value) / record.scales[target]).clamp(-1e6, 1e6);
            errors.push(record.scores[target].map(normalise));
            outcomes.push(Outcome { round: origin.index(), is_correct: true });
        }
    }
    let span_weights = compute_span_weights(&outcomes);
    let mut mixture = Mixture { weights: TARGET_PRIOR, scale_factor: 1.0 };
    for _ in 0..8 {
        let recent = errors.iter().rev().take(SCALE_RECORD_COUNT);
        let sizes = recent.map(|errors| mixture.combine(errors).abs());
        let Some(quantile) = compute_quantile(sizes, ConformalInterval::COVERAGE) else { break };
        mixture.scale_factor = (quantile / ConformalInterval::INITIAL_HALF_WIDTH).clamp(0.05, 20.0);
        // Moving weight between two models preserves the sum.
        for (from, to) in [(0, 1), (0, 2), (1, 2)] {
            let offset = |index: usize| mixture.weights[index] - TARGET_PRIOR[index];
            let mut gradient = TARGET_PRIOR_PRECISION * (offset(to) - offset(from));
            let mut curvature = 2.0 * TARGET_PRIOR_PRECISION;
            for (errors, span_weight) in errors.iter().zip(&span_weights) {
                let (error, slope) = (mixture.combine(errors), errors[to] - errors[from]);
                let weight = span_weight * (STUDENT_DEGREES + 1.0)
                    / (STUDENT_DEGREES * mixture.scale_factor.powi(2) + error * error);
                gradient += weight * error * slope;
                curvature += weight * slope * slope;
            }
            let step = (-gradient / curvature).max(-mixture.weights[to]).min(mixture.weights[from]);
            mixture.weights[from] -= step;
            mixture.weights[to] += step;
        }
    }
    mixture
}
