//! The codec between a slice's values and its levels.
//!
//! Each value is rounded to a grid of its own feature, which is uniform or logarithmic. Its level
//! is its index on that grid, less a prediction from the indices of earlier features. Prediction
//! uses integers and is lossless, so it affects only the size of the entropy code.

mod fit;
mod stored;

use reticent_protocol::{Level, Slice};
use serde::{Deserialize, Serialize};

/// The fractional bits of the weights of a [`Prediction`].
const FRACTION_BITS: u32 = 8;

/// Converts between values and levels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quantiser(Vec<FeatureQuantiser>);

#[derive(Clone, Debug, PartialEq)]
struct FeatureQuantiser {
    grid: Grid,
    prediction: Prediction,
}

/// The points `low + index * step`, after the optional logarithm.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Grid {
    low: f32,
    step: f32,
    /// With `Some`, the grid is uniform in `asinh(value / log_scale)`.
    log_scale: Option<f32>,
}

/// A sparse linear function of the indices of earlier features.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Prediction {
    #[serde(rename = "intercept")]
    intercept: i16,
    /// Each term's distance back from the predicted feature, and its weight in fixed point.
    #[serde(rename = "terms")]
    terms: Vec<(u8, i16)>,
}

impl Grid {
    /// The grid of a feature that had no values. Any value but 0 is sent exactly.
    const UNFITTED: Grid = Grid { low: 0.0, step: f32::MIN_POSITIVE, log_scale: None };

    fn transform(&self, value: f32) -> f32 {
        self.log_scale.map_or(value, |log_scale| (value / log_scale).asinh())
    }

    /// Returns the index of the point nearest to `value`, if it is in range and finite.
    fn find_index(&self, value: f32) -> Option<i16> {
        let index = ((self.transform(value) - self.low) / self.step).round();
        (index.abs() <= i16::MAX.into() && self.compute_value(index as i16).is_finite())
            .then_some(index as i16)
    }

    fn compute_value(&self, index: i16) -> f32 {
        let value = self.low + f32::from(index) * self.step;
        self.log_scale.map_or(value, |log_scale| log_scale * value.sinh())
    }
}

impl Prediction {
    /// Predicts the index of the feature that follows those of `indices`.
    fn predict_index(&self, indices: &[i16]) -> i16 {
        let products = self.terms.iter().filter_map(|&(distance, weight)| {
            let index = indices.get(indices.len().checked_sub(distance.into())?)?;
            Some(i64::from(*index) * i64::from(weight))
        });
        let sum = (products.sum::<i64>() + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS;
        self.intercept.wrapping_add(sum as i16)
    }
}

impl Quantiser {
    /// Returns the least number of steps in the range of each of `width` features.
    pub fn count_min_steps(width: usize) -> i16 {
        (1 << (48 / width.max(1)).clamp(4, 8)) - 2
    }

    /// Creates the coarsest uniform grids, from each feature's lower bound and the length of its range.
    pub fn from_ranges(ranges: impl ExactSizeIterator<Item = (f32, f32)>) -> Self {
        let step_count = Self::count_min_steps(ranges.len());
        let build_feature = |(low, range): (f32, f32)| FeatureQuantiser {
            grid: Grid { low, step: range / f32::from(step_count), log_scale: None },
            prediction: Prediction { intercept: step_count / 2, terms: Vec::new() },
        };
        Quantiser(ranges.map(build_feature).collect())
    }

    /// The number of features.
    pub fn width(&self) -> usize {
        self.0.len()
    }

    /// Quantises `values`. The error is at most half a step, also outside the range.
    pub fn quantise(&self, values: &[f32]) -> Slice {
        let mut indices = Vec::with_capacity(values.len());
        let quantise_value = |(&value, feature): (&f32, &FeatureQuantiser)| {
            let predicted = feature.prediction.predict_index(&indices);
            let index = feature.grid.find_index(value);
            indices.push(index.unwrap_or(predicted));
            match index {
                Some(index) => Level::Steps(index.wrapping_sub(predicted)),
                None if value.is_nan() => Level::Missing,
                None => Level::Exact(value),
            }
        };
        Slice::Levels(values.iter().zip(&self.0).map(quantise_value).collect())
    }

    /// Converts `levels` back to values.
    pub fn dequantise(&self, levels: &[Level]) -> impl Iterator<Item = f32> {
        let mut indices = Vec::with_capacity(levels.len());
        levels.iter().zip(&self.0).map(move |(&level, feature)| {
            let residual = if let Level::Steps(steps) = level { steps } else { 0 };
            let index = feature.prediction.predict_index(&indices).wrapping_add(residual);
            indices.push(index);
            match level {
                Level::Steps(_) => feature.grid.compute_value(index),
                Level::Exact(value) => value,
                Level::Missing => f32::NAN,
            }
        })
    }

    /// Returns the value of `feature` that is `index` steps above the lower end of its range.
    pub fn compute_value(&self, feature: usize, index: i16) -> f32 {
        self.0[feature].grid.compute_value(index)
    }

    /// Returns `value` of `feature` as it is after quantising and dequantising.
    pub fn round(&self, feature: usize, value: f32) -> f32 {
        let grid = &self.0[feature].grid;
        grid.find_index(value).map_or(value, |index| grid.compute_value(index))
    }

    /// Whether each feature of `left` is within one step of that of `right`, or both are missing.
    pub fn are_within_step(&self, left: &[f32], right: &[f32]) -> bool {
        left.iter().zip(right).zip(&self.0).all(
            |((&left, &right), FeatureQuantiser { grid, .. })| {
                left == right
                    || (grid.transform(left) - grid.transform(right)).abs() <= grid.step
                    || (left.is_nan() && right.is_nan())
            },
        )
    }

    /// Returns the grids of the features `sources`, with an unfitted one for `None`.
    pub(crate) fn select_features(&self, sources: &[Option<usize>]) -> Self {
        let select_feature = |source: &Option<usize>| FeatureQuantiser {
            grid: source.map_or(Grid::UNFITTED, |index| self.0[index].grid),
            prediction: Prediction::default(),
        };
        Quantiser(sources.iter().map(select_feature).collect())
    }
}
