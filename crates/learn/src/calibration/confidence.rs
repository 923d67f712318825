//! Calibrates the confidence of a predicted class.

use reticent_nn::softmax;
use serde::{Deserialize, Serialize};

use super::softmax_regression::{SoftmaxPrior, SoftmaxSample};
use super::{Outcome, compute_span_weights};

const TERM_COUNT: usize = 6;
/// Without labels, the confidence is at most about 97%.
const PRIOR: SoftmaxPrior<TERM_COUNT> = SoftmaxPrior {
    mean: [0.0, 0.7, 0.4, 0.3, 0.0, 0.0],
    precision: 5.0,
    min_weight: f32::NEG_INFINITY,
};

/// The inputs from which the probability that a predicted class is correct is estimated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CalibrationFeatures {
    /// The class's probability after smoothing, before smoothing, and from the network alone.
    #[serde(rename = "probabilities")]
    pub probabilities: [f32; 3],
    /// The fraction of devices that sent a slice.
    #[serde(rename = "slices")]
    pub slice_fraction: f32,
    /// The fraction of devices that sent nothing.
    #[serde(rename = "absent")]
    pub absent_fraction: f32,
}

impl CalibrationFeatures {
    fn compute_terms(&self) -> [f32; TERM_COUNT] {
        // The log-odds are compressed, so that probabilities near 1 differ little.
        let [smoothed, unsmoothed, network] = self.probabilities.map(|probability| {
            let probability = probability.clamp(1e-5, 1.0 - 1e-5);
            let log_odds = (probability / (1.0 - probability)).ln();
            log_odds.abs().ln_1p().copysign(log_odds)
        });
        [1.0, smoothed, unsmoothed, network, self.slice_fraction, 3.0 * self.absent_fraction]
    }
}

/// A logistic regression from [`CalibrationFeatures`] to the probability of being correct.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConfidenceCalibrator {
    #[serde(rename = "weights")]
    weights: [f32; TERM_COUNT],
}

impl Default for ConfidenceCalibrator {
    fn default() -> Self {
        ConfidenceCalibrator { weights: PRIOR.mean }
    }
}

impl ConfidenceCalibrator {
    /// Fits to `predictions`, which are in order of round. `representativeness` is from
    /// [`estimate_representativeness`](super::estimate_representativeness).
    pub fn fit(predictions: &[(Outcome, CalibrationFeatures)], representativeness: f32) -> Self {
        let outcomes = Vec::from_iter(predictions.iter().map(|(outcome, _)| *outcome));
        let features = predictions.iter().map(|(_, features)| [[0.0; _], features.compute_terms()]);
        let features = Vec::from_iter(features);
        let weights = compute_span_weights(&outcomes);
        let samples = (0..outcomes.len()).map(|index| SoftmaxSample {
            features: &features[index],
            outcome: usize::from(outcomes[index].is_correct),
            weight: weights[index],
            representativeness,
        });
        ConfidenceCalibrator { weights: PRIOR.fit(&Vec::from_iter(samples)) }
    }

    /// Changes the temperature of `probabilities` until the largest equals the calibrated
    /// confidence. Their order is preserved.
    pub fn apply(&self, features: &CalibrationFeatures, probabilities: &mut [f32]) {
        let terms = features.compute_terms().into_iter().zip(self.weights);
        let confidence = 1.0 / (1.0 + (-terms.map(|(x, weight)| x * weight).sum::<f32>()).exp());
        let logits = Vec::from_iter(probabilities.iter().map(|p| p.max(f32::MIN_POSITIVE).ln()));
        // Confidence is monotonic in the exponent, so bisection finds its logarithm.
        let mut log_exponent = 0.0f32;
        for iteration in 0..14 {
            let exponent = log_exponent.exp();
            probabilities.iter_mut().zip(&logits).for_each(|(p, logit)| *p = exponent * logit);
            softmax(probabilities);
            let is_overconfident = probabilities.iter().any(|&p| p > confidence);
            log_exponent += if is_overconfident { -3.0 } else { 3.0 } / (1 << iteration) as f32;
        }
    }
}
