//! Combines the network with two linear experts: one of all examples, and one of the newest.

use std::sync::Arc;

use reticent_nn::softmax;
use serde::{Deserialize, Serialize};

use crate::{LinearExpert, NoveltyModel, OutputSpec, PredictiveDistribution};

/// The number of models in an [`Ensemble`]: the network, then each linear expert.
pub const ENSEMBLE_SIZE: usize = 3;

/// What each model of the ensemble gives for one output: a class score or a standardised mean.
pub type OutputScores = [f32; ENSEMBLE_SIZE];

/// The part of a model that runs only on the coordinator, in rounds where most slices arrived.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ensemble {
    /// The expert of all examples, then the expert of the newest ones.
    #[serde(rename = "experts")]
    pub experts: [Arc<LinearExpert>; ENSEMBLE_SIZE - 1],
    /// One mixture for all classes, or one per target.
    #[serde(rename = "mixtures")]
    pub mixtures: Vec<Mixture>,
    /// Normalises the distances of the first expert.
    #[serde(rename = "novelty")]
    pub novelty: Option<NoveltyModel>,
}

/// A weighted sum of [`OutputScores`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mixture {
    /// Non-negative. For a target they sum to 1.
    #[serde(rename = "weights")]
    pub weights: [f32; ENSEMBLE_SIZE],
    /// For a target, the ratio of the mixture's error scale to the network's predicted one.
    #[serde(rename = "scale_factor")]
    pub scale_factor: f32,
}

impl Mixture {
    /// Returns the weighted sum of `scores`.
    pub fn combine(&self, scores: &OutputScores) -> f32 {
        self.weights.iter().zip(scores).map(|(weight, score)| weight * score).sum()
    }
}

/// Converts `logits` to class scores, `-ln(1 + max - logit)`. The compression bounds the influence
/// of a model that is confidently wrong. A class without a logit scores 0, like the best one.
pub(crate) fn compress_logits(logits: &[Option<f64>]) -> Vec<f32> {
    let max = logits.iter().flatten().copied().fold(f64::NEG_INFINITY, f64::max);
    logits.iter().map(|logit| logit.map_or(0.0, |logit| -(max - logit).ln_1p() as f32)).collect()
}

impl Ensemble {
    /// Whether the shapes agree with `output_spec`.
    pub fn is_consistent(&self, output_spec: OutputSpec) -> bool {
        let (output_count, mixture_count, centroid_count) = match output_spec {
            OutputSpec::Classification(class_count) => (class_count, 1, class_count),
            OutputSpec::Regression(target_count) => (target_count, target_count, 1),
        };
        self.mixtures.len() == mixture_count
            && self.experts.iter().all(|expert| expert.is_consistent(output_count))
            && self.novelty.iter().all(|novelty| novelty.class_distances.len() == centroid_count)
    }

    /// Combines `scores` into a distribution of the same kind as the `network`'s.
    pub fn combine(
        &self,
        network: &PredictiveDistribution,
        scores: &[OutputScores],
    ) -> PredictiveDistribution {
        match network {
            PredictiveDistribution::Classification(_) => {
                let mut logits = Vec::from_iter(scores.iter().map(|s| self.mixtures[0].combine(s)));
                softmax(&mut logits);
                PredictiveDistribution::Classification(logits)
            }
            PredictiveDistribution::Regression(estimates) => {
                let targets = self.mixtures.iter().zip(scores).zip(estimates);
                let estimates = targets.map(|((mixture, scores), (_, scale))| {
                    (mixture.combine(scores), mixture.scale_factor * scale)
                });
                PredictiveDistribution::Regression(estimates.collect())
            }
        }
    }
}
