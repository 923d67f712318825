//! Class probabilities from uncertain logits, and uncertainty scores from those probabilities.

use std::f32::consts::FRAC_PI_8;

use serde::{Deserialize, Serialize};

use crate::{
    kernel::{InstructionSet, exp_in_place},
    moments::Moments,
};

/// A function of a whole output row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputTransform {
    /// The identity.
    None,
    /// Converts logits to probabilities.
    Softmax,
    /// Converts logits to log probabilities.
    LogSoftmax,
}

impl OutputTransform {
    pub(crate) fn apply(self, values: &mut [f32]) {
        match self {
            Self::None => {}
            Self::Softmax => softmax(values),
            Self::LogSoftmax => {
                let max = find_max(values);
                let log_total = values.iter().map(|x| (x - max).exp()).sum::<f32>().ln();
                values.iter_mut().for_each(|x| *x = *x - max - log_total);
            }
        }
    }
}

/// Converts logits to probabilities, in place.
pub fn softmax(values: &mut [f32]) {
    softmax_rows(values, values.len().max(1));
}

/// Like [`softmax`] for concatenated rows of `class_count` logits, and faster per row.
pub fn softmax_rows(values: &mut [f32], class_count: usize) {
    for row in values.chunks_mut(class_count) {
        let max = find_max(row);
        row.iter_mut().for_each(|value| *value -= max);
    }
    exp_in_place(InstructionSet::detect(), values);
    for row in values.chunks_mut(class_count) {
        let total: f32 = row.iter().sum();
        row.iter_mut().for_each(|value| *value /= total);
    }
}

/// Writes the expected probability of each class. Variance moves them towards uniform.
///
/// This is the probit approximation `E[sigmoid(x)] = sigmoid(mean / sqrt(1 + pi var / 8))`, applied
/// to each logit's distance from the maximum, so the result is invariant to a common shift.
///
/// # Panics
/// If `output` and `logits` differ in length.
pub fn compute_class_probabilities(logits: Moments<'_>, output: &mut [f32]) {
    assert_eq!(output.len(), logits.mean.len(), "expected one probability per logit");
    let classes = || logits.mean.iter().zip(logits.variance);
    let Some((top, top_variance)) = classes().max_by(|a, b| a.0.total_cmp(b.0)) else { return };
    for (output, (mean, variance)) in output.iter_mut().zip(classes()) {
        *output = (mean - top) / (1.0 + FRAC_PI_8 * (variance + top_variance)).sqrt();
    }
    softmax(output);
}

/// An uncertainty score for a classification.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Acquisition {
    /// One minus the largest probability.
    LeastConfident,
    /// One minus the gap between the two largest probabilities.
    Margin,
    /// `-sum p ln p`.
    Entropy,
    /// `sum p (1 - p) var`: the logit variances, weighted by the softmax's slopes.
    Variance,
}

impl Acquisition {
    /// Computes the score, which is zero for a certain prediction and grows with uncertainty.
    pub fn compute_score(self, probabilities: &[f32], logit_variance: &[f32]) -> f32 {
        let values = probabilities.iter().copied();
        match self {
            Self::LeastConfident => 1.0 - find_max(probabilities),
            Self::Margin => {
                let (first, second) = values.fold((0.0, 0.0), |(first, second): (f32, f32), p| {
                    (first.max(p), second.max(first.min(p)))
                });
                1.0 - (first - second)
            }
            Self::Entropy => values.filter(|&p| p > 0.0).fold(0.0, |sum, p| sum - p * p.ln()),
            Self::Variance => values.zip(logit_variance).map(|(p, var)| p * (1.0 - p) * var).sum(),
        }
    }
}

fn find_max(values: &[f32]) -> f32 {
    values
        .iter()
        .copied()
        .fold(f32::NEG_INFINITY, |max, value| if value > max { value } else { max })
}

#[cfg(test)]
mod tests {
    use super::{Acquisition::*, *};

    fn compute_probabilities(mean: [f32; 3], variance: [f32; 3]) -> [f32; 3] {
        let mut output = [0.0; 3];
        compute_class_probabilities(Moments { mean: &mean, variance: &variance }, &mut output);
        output
    }

    #[test]
    fn softmax_does_not_overflow() {
        let mut values = [1e30, 1e30, -1e30];
        softmax(&mut values);
        assert_eq!(values, [0.5, 0.5, 0.0]);
    }

    #[test]
    fn softmax_rows_are_independent() {
        let logits = Vec::from_iter((0..7 * 11).map(|i| (i * 37 % 101) as f32 * 0.3 - 15.0));
        let mut actual = logits.clone();
        softmax_rows(&mut actual, 11);
        for (logits, actual) in logits.chunks(11).zip(actual.chunks(11)) {
            let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
            for (&logit, &actual) in logits.iter().zip(actual) {
                assert!((f64::from(actual) * total / f64::from(logit).exp() - 1.0).abs() < 1e-5);
            }
        }
    }

    #[test]
    fn variance_lowers_confidence() {
        let mut plain = [3.0, 1.0, 0.0];
        let (certain, uncertain) =
            (compute_probabilities(plain, [0.0; 3]), compute_probabilities(plain, [4.0; 3]));
        softmax(&mut plain);
        assert_eq!(certain, plain);
        assert!(uncertain[0] < certain[0] - 0.1);
    }

    #[test]
    fn probabilities_are_shift_invariant() {
        let variance = [9.0, 0.5, 2.0];
        let shifted = compute_probabilities([103.0, 101.0, 100.0], variance);
        assert_eq!(compute_probabilities([3.0, 1.0, 0.0], variance), shifted);
    }

    #[test]
    fn scores_increase_from_zero_with_uncertainty() {
        for acquisition in [LeastConfident, Margin, Entropy, Variance] {
            let score = |p: &[f32]| acquisition.compute_score(p, &[1.0; 3][..p.len()]);
            assert_eq!((score(&[1.0]), score(&[0.0, 1.0, 0.0])), (0.0, 0.0), "{acquisition:?}");
            assert!(score(&[0.3, 0.4, 0.3]) > score(&[0.1, 0.8, 0.1]), "{acquisition:?}");
        }
    }
}
