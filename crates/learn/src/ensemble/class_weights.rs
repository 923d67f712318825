//! Fits the weights of the mixture of classifiers.
//!
//! Their proportions follow the number of errors, and only their sum follows the likelihood. Under
//! drift the best model is sometimes confidently wrong, so the likelihood would favour worse ones.

use reticent_model::OutputScores;

use crate::calibration::softmax_regression::{SoftmaxPrior, SoftmaxSample};

/// The weights without any sample.
pub const PRIOR_WEIGHTS: OutputScores = [0.5, 1.2, 0.3];
/// The inverse variance of each weight's fraction of the sum.
const FRACTION_PRECISION: f32 = 20.0;
/// The candidate fractions are multiples of one over this.
const GRID_STEPS: u8 = 8;
/// The prior of the factor on all weights.
const SCALE_PRIOR: SoftmaxPrior<1> = SoftmaxPrior { mean: [1.0], precision: 8.0, min_weight: 0.1 };

/// Returns the weight of each model, given out-of-sample `samples`.
pub fn fit_class_weights(samples: &[SoftmaxSample<3>]) -> OutputScores {
    let weights =
        fit_fractions(samples).map(|fraction| fraction * PRIOR_WEIGHTS.iter().sum::<f32>());
    let logits = Vec::from_iter(samples.iter().map(|sample| {
        Vec::from_iter(sample.features.iter().map(|scores| [combine_scores(&weights, scores)]))
    }));
    let samples = samples.iter().zip(&logits).map(|(sample, features)| SoftmaxSample {
        features,
        outcome: sample.outcome,
        weight: sample.weight,
        representativeness: sample.representativeness,
    });
    let [scale] = SCALE_PRIOR.fit(&Vec::from_iter(samples));
    weights.map(|weight| scale * weight)
}

/// Whether `weights` give no class of `scores` a higher logit than `class`.
pub fn is_classified_as(weights: &OutputScores, scores: &[OutputScores], class: usize) -> bool {
    let own = combine_scores(weights, &scores[class]);
    scores.iter().all(|other| combine_scores(weights, other) <= own)
}

fn combine_scores(weights: &OutputScores, scores: &OutputScores) -> f32 {
    weights.iter().zip(scores).map(|(weight, score)| weight * score).sum()
}

/// Returns the mean of a Gibbs posterior: each error divides a candidate's probability by `e`.
fn fit_fractions(samples: &[SoftmaxSample<3>]) -> OutputScores {
    let prior = PRIOR_WEIGHTS.map(|weight| weight / PRIOR_WEIGHTS.iter().sum::<f32>());
    let candidates = (0..=GRID_STEPS).flat_map(|first| {
        (0..=GRID_STEPS - first).map(move |second| {
            let steps = [first, second, GRID_STEPS - first - second];
            steps.map(|count| f32::from(count) / f32::from(GRID_STEPS))
        })
    });
    let losses = Vec::from_iter(candidates.map(|fractions| {
        let errors =
            samples.iter().filter(|s| !is_classified_as(&fractions, s.features, s.outcome));
        let error_count: f32 = errors.map(|sample| sample.weight * sample.representativeness).sum();
        let distance: f32 = fractions.iter().zip(prior).map(|(a, b)| (a - b).powi(2)).sum();
        (fractions, error_count + FRACTION_PRECISION / 2.0 * distance)
    }));
    let min_loss = losses.iter().map(|(_, loss)| *loss).fold(f32::INFINITY, f32::min);
    let sums: OutputScores = std::array::from_fn(|model| {
        losses.iter().map(|(fractions, loss)| fractions[model] * (min_loss - loss).exp()).sum()
    });
    sums.map(|sum| sum / sums.iter().sum::<f32>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accurate_model_leads_despite_confident_errors() {
        // Each model's score of the wrong class, less that of the right one.
        let margins = (0..300).map(|index| match index % 20 {
            0 => [-0.1, 9.0, -0.1],
            1..6 => [1.0, -1.0, 1.0],
            _ => [-1.0; 3],
        });
        let scores = Vec::from_iter(margins.map(|margins| [[0.0; 3], margins]));
        let samples = scores.iter().map(|features| SoftmaxSample {
            features,
            outcome: 0,
            weight: 1.0,
            representativeness: 1.0,
        });
        let [network, long_term, recent] = fit_class_weights(&Vec::from_iter(samples));
        assert!(long_term > network + recent, "{network}, {long_term}, {recent}");
    }
}
