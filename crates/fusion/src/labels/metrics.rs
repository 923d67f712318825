//! The accuracy and calibration of published predictions.

use std::collections::BTreeMap;
use std::sync::Arc;

use reticent_model::Label;
use serde::{Deserialize, Serialize};

use crate::labels::events::{EventMetrics, EventTracker};
use crate::prediction::{Forecast, Prediction};

const CONFIDENCE_BINS: usize = 15;

/// Running sums over labelled predictions. A ratio is `None` while its denominator is zero.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PredictionMetrics {
    #[serde(rename = "classes")]
    classes: BTreeMap<Arc<str>, ClassMetrics>,
    #[serde(rename = "chronicle")]
    events: EventTracker,
    /// For each confidence bin, the sum of confidences minus the number of correct predictions.
    #[serde(rename = "overconfidence")]
    overconfidence: [f64; CONFIDENCE_BINS],
    #[serde(rename = "numbers")]
    estimate_count: f64,
    #[serde(rename = "absolute_error")]
    absolute_error: f64,
    /// The rounding error of `absolute_error`. It makes the retraction of an extreme label exact.
    #[serde(rename = "absolute_error_residual", default)]
    absolute_error_residual: f64,
    /// The estimates whose interval contains the label.
    #[serde(rename = "held")]
    covered_count: f64,
}

/// The confusion counts of one class.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ClassMetrics {
    /// The rounds with this label.
    #[serde(rename = "labelled")]
    pub labelled: f64,
    /// The labelled rounds that were predicted as this class.
    #[serde(rename = "predicted")]
    pub predicted: f64,
    /// The rounds with both this label and this prediction.
    #[serde(rename = "right")]
    pub correct: f64,
}

fn divide(numerator: f64, denominator: f64) -> Option<f64> {
    (denominator > 0.0).then(|| numerator / denominator)
}

impl ClassMetrics {
    /// `correct / labelled`.
    pub fn recall(&self) -> Option<f64> {
        divide(self.correct, self.labelled)
    }

    /// `correct / predicted`.
    pub fn precision(&self) -> Option<f64> {
        divide(self.correct, self.predicted)
    }
}

impl PredictionMetrics {
    /// Scores `prediction` against `label`.
    pub fn record(&mut self, prediction: &Prediction, label: &Label) {
        self.accumulate(&prediction.forecast, label, 1.0);
        if let (Some(predicted), Label::Class(class)) = (prediction.forecast.class(), label) {
            self.events.record_round(prediction.round, class, predicted);
        }
    }

    /// Removes the score of `forecast` against a `label` that has been replaced.
    pub fn retract(&mut self, forecast: &Forecast, label: &Label) {
        self.accumulate(forecast, label, -1.0);
        self.classes.retain(|_, counts| counts.labelled > 0.0 || counts.predicted > 0.0);
    }

    fn accumulate(&mut self, forecast: &Forecast, label: &Label, sign: f64) {
        if let (Forecast::Classification { class, confidence, .. }, Label::Class(labelled_class)) =
            (forecast, label)
        {
            let correct = f64::from(class == labelled_class);
            self.classes.entry(class.clone()).or_default().predicted += sign;
            let counts = self.classes.entry(labelled_class.clone()).or_default();
            counts.labelled += sign;
            counts.correct += sign * correct;
            let bin = ((confidence * CONFIDENCE_BINS as f32) as usize).min(CONFIDENCE_BINS - 1);
            self.overconfidence[bin] += sign * (f64::from(*confidence) - correct);
        }
        for (_, estimate, value) in forecast.pair_with_label(label) {
            self.estimate_count += sign;
            self.add_error(sign * (f64::from(estimate.mean) - f64::from(value)).abs());
            self.covered_count += sign * f64::from(estimate.contains(value));
        }
    }

    /// Compensated summation, with Knuth's two-sum.
    fn add_error(&mut self, error: f64) {
        let sum = self.absolute_error + error;
        let added = sum - self.absolute_error;
        self.absolute_error_residual += (self.absolute_error - (sum - added)) + (error - added);
        self.absolute_error = sum;
    }

    /// The confusion counts of each class.
    pub fn classes(&self) -> &BTreeMap<Arc<str>, ClassMetrics> {
        &self.classes
    }

    /// The event metrics of each class.
    pub fn events(&self) -> BTreeMap<Arc<str>, EventMetrics> {
        self.events.compute_metrics()
    }

    /// Removes the score of `prediction` against a `label` that has been cleared.
    pub(crate) fn clear(&mut self, prediction: &Prediction, label: &Label) {
        self.retract(&prediction.forecast, label);
        self.events.clear_round(prediction.round);
    }

    /// Adds the counts of the class `from` to those of `to`. Rounds in which one was predicted for
    /// the other stay counted as errors.
    pub(crate) fn rename_class(&mut self, from: &str, to: &Arc<str>) {
        if let Some(old) = self.classes.remove(from) {
            let counts = self.classes.entry(to.clone()).or_default();
            counts.labelled += old.labelled;
            counts.predicted += old.predicted;
            counts.correct += old.correct;
        }
        self.events.rename_class(from, to);
    }

    /// Removes the counts of `class`, whose labels have been cleared.
    pub(crate) fn delete_class(&mut self, class: &str) {
        self.classes.remove(class);
    }

    fn labelled_count(&self) -> f64 {
        self.classes.values().map(|class| class.labelled).sum()
    }

    /// The fraction of predicted classes that were correct.
    pub fn accuracy(&self) -> Option<f64> {
        divide(self.classes.values().map(|class| class.correct).sum(), self.labelled_count())
    }

    /// The number of predicted classes and target estimates that have been scored.
    pub fn scored_count(&self) -> u64 {
        (self.labelled_count() + self.estimate_count) as u64
    }

    /// The mean confidence of the predicted classes.
    pub fn mean_confidence(&self) -> Option<f64> {
        Some(self.accuracy()? + divide(self.overconfidence.iter().sum(), self.labelled_count())?)
    }

    /// The mean recall of the labelled classes.
    pub fn balanced_accuracy(&self) -> Option<f64> {
        let recalls = Vec::from_iter(self.classes.values().filter_map(ClassMetrics::recall));
        divide(recalls.iter().sum(), recalls.len() as f64)
    }

    /// The accuracy of always predicting the most frequent class.
    pub fn majority_class_accuracy(&self) -> Option<f64> {
        let majority_count = self.classes.values().map(|class| class.labelled).fold(0.0, f64::max);
        divide(majority_count, self.labelled_count())
    }

    /// The expected calibration error, over 15 confidence bins.
    pub fn calibration_error(&self) -> Option<f64> {
        divide(self.overconfidence.iter().map(|sum| sum.abs()).sum(), self.labelled_count())
    }

    /// The mean absolute error of the target estimates, in the targets' units.
    pub fn mean_absolute_error(&self) -> Option<f64> {
        divide(self.absolute_error + self.absolute_error_residual, self.estimate_count)
    }

    /// The fraction of target values that were inside their interval.
    pub fn coverage(&self) -> Option<f64> {
        divide(self.covered_count, self.estimate_count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::prediction::Estimate;

    #[test]
    fn retracted_extreme_label_leaves_no_error() {
        let estimate = Estimate { name: "level".to_owned(), mean: 1.0, low: 0.0, high: 2.0 };
        let forecast = Forecast::Regression { targets: vec![estimate] };
        let mut metrics = PredictionMetrics::default();
        for value in [1.25, 1e30, 1.75] {
            metrics.accumulate(&forecast, &Label::Targets(vec![value]), 1.0);
        }
        metrics.retract(&forecast, &Label::Targets(vec![1e30]));
        assert_eq!(metrics.mean_absolute_error(), Some(0.5));
    }
}
