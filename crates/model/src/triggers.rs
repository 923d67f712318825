//! The conditions under which a device reports: alarms, outliers and changes that matter.

use serde::{Deserialize, Serialize};

use crate::{PredictiveDistribution, Scaling, Sensitivity};

/// The probability above which a head raises an alarm. Each alarm costs every device a report and a
/// recall.
const ALARM_PROBABILITY: f32 = 0.7;
/// A slice is an outlier if its squared norm exceeds the training maximum by this factor.
const MAX_NORM_RATIO: f32 = 1.5;

/// The part of a branch that needs no network.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Triggers {
    /// The indices of the alarm classes.
    #[serde(rename = "alarms")]
    pub alarms: Vec<u8>,
    /// The range of the training slices.
    #[serde(rename = "envelope")]
    pub bounds: TrainingBounds,
    /// The effect of the device's features on the fleet's prediction.
    #[serde(rename = "sensitivity", default)]
    pub sensitivity: Sensitivity,
}

impl Triggers {
    /// Returns the alarm class that `distribution` predicts, if any.
    pub fn detect_alarm(&self, distribution: &PredictiveDistribution) -> Option<u8> {
        let PredictiveDistribution::Classification(probabilities) = distribution else {
            return None;
        };
        self.alarms
            .iter()
            .copied()
            .find(|&class| probabilities.get(usize::from(class)) > Some(&ALARM_PROBABILITY))
    }
}

/// The range of a set of scaled slices. With empty bounds, nothing is an outlier.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TrainingBounds {
    /// Each feature's minimum and maximum, in units of `BOUND_STEP`. They detect a large excess in
    /// a few features.
    #[serde(rename = "bounds")]
    bounds: Vec<(i8, i8)>,
    /// The maximum squared norm. It detects a small excess in many features.
    #[serde(rename = "reach")]
    max_squared_norm: u32,
}

fn compute_squared_norm(values: impl Iterator<Item = f32>) -> f32 {
    values.map(|value| value * value).sum()
}

/// The resolution of the bounds. It is coarse so that they rarely change and need sending.
const BOUND_STEP: f32 = 0.25;

impl TrainingBounds {
    /// Extends the bounds to include the slice `scaled`.
    pub fn extend(&mut self, scaled: &[f32]) {
        self.max_squared_norm =
            self.max_squared_norm.max(compute_squared_norm(scaled.iter().copied()).ceil() as u32);
        self.bounds.resize(scaled.len(), (i8::MAX, i8::MIN));
        for ((low, high), value) in self.bounds.iter_mut().zip(scaled) {
            *low = (*low).min((value / BOUND_STEP).floor() as i8);
            *high = (*high).max((value / BOUND_STEP).ceil() as i8);
        }
    }

    /// Returns the bounds of the features `sources`, with bounds of 0 for `None`.
    pub fn select_features(&self, sources: &[Option<usize>]) -> Self {
        let select = |source: &Option<usize>| {
            source.map_or(Some((0, 0)), |index| self.bounds.get(index).copied())
        };
        let bounds = sources.iter().map(select).collect::<Option<_>>().unwrap_or_default();
        TrainingBounds { bounds, ..*self }
    }

    /// Whether `scaled` is far outside the bounds. The margin grows with the number of features.
    pub fn is_outlier(&self, scaled: &[f32]) -> bool {
        let margin = 4.0 + self.bounds.len() as f32 / 4.0;
        let is_norm_excessive = compute_squared_norm(scaled.iter().copied())
            > MAX_NORM_RATIO * self.max_squared_norm as f32 + margin;
        !self.bounds.is_empty()
            && (is_norm_excessive || compute_squared_norm(self.compute_excess(scaled)) > margin)
    }

    /// Whether most features of `scaled` are both outside the bounds and clipped.
    pub fn is_saturated(&self, scaled: &[f32]) -> bool {
        let is_clipped =
            |&(excess, value): &(f32, &f32)| excess > 0.0 && value.abs() >= Scaling::CLIP_LIMIT;
        2 * self.compute_excess(scaled).zip(scaled).filter(is_clipped).count() > scaled.len()
    }

    fn compute_excess(&self, scaled: &[f32]) -> impl Iterator<Item = f32> {
        self.bounds.iter().zip(scaled).map(|(&(low, high), value)| {
            (f32::from(low) * BOUND_STEP - value).max(value - f32::from(high) * BOUND_STEP).max(0.0)
        })
    }
}
