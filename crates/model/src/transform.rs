//! The input transform of the linear experts: an optional logarithm, then standardisation.

use serde::{Deserialize, Serialize};

use crate::statistics::RobustStats;

/// A non-negative feature with a skewness above this is a candidate for the logarithm.
const MIN_SKEWNESS: f64 = 0.5;

/// Maps a feature value `x` to `(asinh(x / log_scale) - centre) / spread`, clipped.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FeatureTransform {
    /// The value above which the transform is logarithmic. With `None`, `asinh` is not applied.
    #[serde(rename = "log_scale")]
    pub log_scale: Option<f32>,
    /// The robust mean after the logarithm.
    #[serde(rename = "centre")]
    pub centre: f32,
    /// The robust standard deviation after the logarithm.
    #[serde(rename = "spread")]
    pub spread: f32,
}

impl FeatureTransform {
    /// The bound on transformed values. It is wider than the network's, because a linear model
    /// extrapolates.
    pub const CLIP_LIMIT: f32 = 50.0;

    /// Fits to the finite elements of `values`. The logarithm is used if it at least halves the
    /// skewness, with the 10th percentile of the positive values as `log_scale`.
    pub fn fit(values: impl Iterator<Item = f32>) -> Self {
        let values = Vec::from_iter(values.filter(|value| value.is_finite()));
        let (log_scale, values) = match try_logarithm(&values) {
            Some((log_scale, logarithms)) => (Some(log_scale), logarithms),
            None => (None, values),
        };
        let stats = RobustStats::new(values);
        FeatureTransform { log_scale, centre: stats.mean, spread: stats.spread() }
    }

    /// Transforms `value`. NaN stays NaN.
    pub fn apply(&self, value: f32) -> f32 {
        let value = self.log_scale.map_or(value, |log_scale| (value / log_scale).asinh());
        ((value - self.centre) / self.spread).clamp(-Self::CLIP_LIMIT, Self::CLIP_LIMIT)
    }

    /// Returns the value that [`Self::apply`] maps to `transformed`.
    pub fn invert(&self, transformed: f32) -> f32 {
        let value = self.centre + transformed * self.spread;
        self.log_scale.map_or(value, |log_scale| log_scale * value.sinh())
    }
}

/// Returns `log_scale` and the logarithms of `values`, if they qualify.
pub(crate) fn try_logarithm(values: &[f32]) -> Option<(f32, Vec<f32>)> {
    let skewness = compute_skewness(values);
    if skewness <= MIN_SKEWNESS || values.iter().any(|&value| value < 0.0) {
        return None;
    }
    let mut positive = Vec::from_iter(values.iter().copied().filter(|&value| value > 0.0));
    let rank = positive.len().checked_sub(1)? / 10;
    let log_scale = *positive.select_nth_unstable_by(rank, f32::total_cmp).1;
    let logarithms = Vec::from_iter(values.iter().map(|value| (value / log_scale).asinh()));
    (compute_skewness(&logarithms).abs() < skewness / 2.0).then_some((log_scale, logarithms))
}

fn compute_skewness(values: &[f32]) -> f64 {
    let count = values.len() as f64;
    let mean = values.iter().map(|&value| f64::from(value)).sum::<f64>() / count;
    let (mut squares, mut cubes) = (0.0, 0.0);
    for &value in values {
        let deviation = f64::from(value) - mean;
        squares += deviation * deviation;
        cubes += deviation * deviation * deviation;
    }
    cubes / count / (squares / count).powf(1.5)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logarithm_only_for_skewed_non_negative_features() {
        let uniform = || (0..200).map(|index| index as f32 / 25.0);
        assert!(FeatureTransform::fit(uniform().map(f32::exp)).log_scale.is_some());
        assert!(FeatureTransform::fit(uniform().map(|x| x.exp() - 2.0)).log_scale.is_none());
        assert!(FeatureTransform::fit(uniform()).log_scale.is_none());
    }

    #[test]
    fn degenerate_features_give_finite_values() {
        for values in [&[][..], &[0.0; 9], &[f32::NAN], &[1e-40, 1e-40, 1e-40, f32::MAX]] {
            let transform = FeatureTransform::fit(values.iter().copied());
            assert!([0.0, f32::MAX].iter().all(|&value| transform.apply(value).is_finite()));
        }
    }
}
