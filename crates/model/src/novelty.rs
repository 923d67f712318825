//! Novelty: how far a round is from the training examples.
//!
//! It is computed from the long-term linear expert and the network, by three measures:
//! - The Mahalanobis distance to the nearest class, less that to all classes pooled (Ren and
//!   others, 2021). This detects a new class between the known ones.
//! - The distance to the nearest class. This detects a change in directions that do not separate
//!   the known classes, and works with one class or with targets.
//! - The network's uncertainty.

use faer::Mat;
use serde::{Deserialize, Serialize};

use crate::expert::Projection;
use crate::linalg::{compute_gram, invert_cholesky_factor, multiply};
use crate::{LinearExpert, PredictiveDistribution};

/// A round with at least this novelty is published as unfamiliar.
pub const NOVELTY_THRESHOLD: f32 = 1.0;

/// Added to the network's error probability before the logarithm.
const MIN_UNCERTAINTY: f32 = 1e-4;
/// The weight of the normalised uncertainty, which is at most 1, in the score.
const UNCERTAINTY_WEIGHT: f32 = 0.3;

/// Raises `novelty` to [`NOVELTY_THRESHOLD`] if a device reported its slice as an outlier.
pub fn apply_outlier_floor(novelty: f32, is_outlier: bool) -> f32 {
    if is_outlier { novelty.max(NOVELTY_THRESHOLD) } else { novelty }
}

/// The measures of one round, before normalisation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct NoveltyFeatures {
    /// The squared distance to the nearest class, less that to all classes pooled.
    #[serde(rename = "relative_distance")]
    pub relative_distance: f32,
    /// The index of the nearest class, or 0 for targets.
    #[serde(rename = "nearest_class")]
    pub nearest_class: usize,
    /// The logarithm of the squared distance to it, relative to the expected one.
    #[serde(rename = "log_distance")]
    pub log_distance: f32,
    /// The logarithm of the network's probability of error.
    #[serde(rename = "log_uncertainty")]
    pub log_uncertainty: f32,
}

impl NoveltyFeatures {
    /// Returns `None` if `projection` had no input.
    pub(crate) fn new(
        expert: &LinearExpert,
        projection: &Projection,
        network: &PredictiveDistribution,
    ) -> Option<Self> {
        let (products, last) = (&projection.products, expert.intercepts.len());
        let (mut nearest_class, mut distance) = (0, products[(last, last)]);
        let (mut pooled_distance, mut uncertainty) = (distance, 0.0);
        if let PredictiveDistribution::Classification(probabilities) = network {
            let distances = expert.compute_distances(projection).into_iter().enumerate();
            let distances = distances.filter_map(|(class, distance)| Some((class, distance?)));
            (nearest_class, distance) = distances.min_by(|a, b| a.1.total_cmp(&b.1))?;
            // The pooled covariance is the identity plus the centroids' scatter, which has low
            // rank, so the Woodbury identity gives the pooled distance from the inner products.
            let scores = products.submatrix(0, last, last, 1);
            let system = Mat::from_fn(last, last, |row, column| {
                products[(row, column)] + f64::from(row == column) * last as f64
            });
            let whitened = multiply(invert_cholesky_factor(system.as_ref())?.as_ref(), scores);
            pooled_distance -= compute_gram(whitened.as_ref())[(0, 0)];
            uncertainty = 1.0 - probabilities.iter().copied().fold(0.0, f32::max);
        }
        (projection.expected_distance > 0.0).then(|| NoveltyFeatures {
            relative_distance: (distance - pooled_distance) as f32,
            nearest_class,
            log_distance: ((distance.max(0.0) + 1.0) / (projection.expected_distance + 1.0)).ln()
                as f32,
            log_uncertainty: (uncertainty.max(0.0) + MIN_UNCERTAINTY).ln(),
        })
    }
}

/// Maps a measure linearly, so that `typical` becomes 0 and `unfamiliar` becomes 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct NoveltyScale {
    /// The median over labelled rounds.
    #[serde(rename = "typical")]
    pub typical: f32,
    /// The threshold.
    #[serde(rename = "unfamiliar")]
    pub unfamiliar: f32,
}

/// The distribution of [`NoveltyFeatures`] over labelled rounds that were not trained on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NoveltyModel {
    /// For each class, the typical `log_distance` of the rounds nearest to it.
    #[serde(rename = "class_distances")]
    pub class_distances: Vec<f32>,
    /// One for each of [`Self::compute_measures`].
    #[serde(rename = "scales")]
    pub scales: [NoveltyScale; 3],
}

impl NoveltyModel {
    /// Returns the three measures, given each class's typical `log_distance`.
    pub fn compute_measures(class_distances: &[f32], features: &NoveltyFeatures) -> [f32; 3] {
        let excess_distance = features.log_distance - class_distances[features.nearest_class];
        [features.relative_distance, excess_distance, features.log_uncertainty]
    }

    /// Returns about 0 for a typical round, and at least 1 for an unfamiliar one.
    pub fn compute_score(&self, features: &NoveltyFeatures) -> f32 {
        let measures = Self::compute_measures(&self.class_distances, features);
        let [relative, absolute, uncertainty] = std::array::from_fn(|index| {
            let NoveltyScale { typical, unfamiliar } = self.scales[index];
            (measures[index] - typical) / (unfamiliar - typical)
        });
        // Slices also vary in irrelevant directions, so a distance under the threshold counts little.
        let distance = relative.max(absolute.max(0.0).powi(8).min(absolute.max(0.0)));
        distance.asinh() / 1f32.asinh() + UNCERTAINTY_WEIGHT * uncertainty
    }
}
