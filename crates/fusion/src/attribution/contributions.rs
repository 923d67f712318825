//! Divides a prediction's evidence, or its novelty, among the devices.

use std::collections::BTreeMap;

use reticent_model::{
    DeviceId, Evidence, Predictor, attribute_distance, attribute_outputs, verdict,
};
use reticent_nn::Scratch;
use reticent_protocol::Name;

use crate::attribution::usual_ranges::{FeatureReading, UsualRanges};
use crate::devices::{Device, Fault};
use crate::prediction::Prediction;

/// Bounds the size of a prediction in a large fleet.
const MAX_CONTRIBUTIONS: usize = 5;
/// A feature that is this many widths outside its usual range explains a round's novelty by itself.
const EXTREME_DEVIATION: f64 = 1.0;

/// What the devices supplied for one round, and the ranges that it is compared with.
#[derive(Clone, Copy)]
pub struct RoundInput<'a> {
    pub evidence: &'a [Evidence],
    /// Indexed by [`DeviceId`].
    pub devices: &'a [Device],
    pub usual_ranges: &'a UsualRanges,
}

impl<'a> RoundInput<'a> {
    /// Iterates over each device's slice. For a device that sent only a verdict, or whose evidence
    /// was excluded as garbage, it is the latest one.
    fn iter_slices(self) -> impl Iterator<Item = (DeviceId, &'a Device, &'a [f32])> {
        (0..).map(DeviceId).zip(self.devices).filter_map(move |(id, device)| {
            let evidence = Evidence::get(self.evidence, id);
            let is_reporting = evidence.verdict.is_some() || device.fault() == Some(Fault::Garbage);
            let latest = device.latest_slice().filter(|_| is_reporting && !device.retired);
            Some((id, device, &evidence.slice.as_ref().or(latest)?[..]))
        })
    }

    /// Whether some device's readings of this round are far outside the training data.
    pub fn has_outlier(self) -> bool {
        let is_outlier = |(id, evidence): (DeviceId, &Evidence)| {
            let slice = evidence.slice.as_deref().unwrap_or_default();
            evidence.verdict.as_ref().is_some_and(verdict::is_outlier)
                || self.usual_ranges.compute_deviations(id, slice).any(|x| x >= EXTREME_DEVIATION)
        };
        (0..).map(DeviceId).zip(self.evidence).any(is_outlier)
            || self.devices.iter().any(|device| device.fault() == Some(Fault::Garbage))
    }

    /// Returns the features that are outside their usual range.
    pub fn list_unusual_features(self) -> Vec<FeatureReading> {
        let list_features =
            |(id, device, slice)| self.usual_ranges.list_unusual_features(id, device, slice);
        self.iter_slices().flat_map(list_features).collect()
    }

    /// Returns the sum of the squared deviations of each device that has an extreme one.
    fn score_extreme_devices(self) -> Vec<(DeviceId, f64)> {
        let score_device = |(id, _, slice)| {
            let deviations = || self.usual_ranges.compute_deviations(id, slice);
            (deviations().any(|deviation| deviation >= EXTREME_DEVIATION))
                .then(|| (id, deviations().map(|deviation| deviation * deviation).sum()))
        };
        self.iter_slices().filter_map(score_device).collect()
    }
}

/// Returns the value of [`Prediction::contributions`].
pub fn compute_contributions(
    predictor: &Predictor,
    prediction: &Prediction,
    input: RoundInput,
) -> BTreeMap<Name, f32> {
    let model = predictor.model();
    let class = prediction.forecast.class().and_then(|class| model.task.find_class(class));
    let scores = match prediction.unfamiliar.then(|| input.score_extreme_devices()) {
        None => attribute_outputs(predictor, input.evidence, class, &mut Scratch::default()),
        Some(scores) if scores.is_empty() => attribute_distance(model, input.evidence, class),
        Some(scores) => scores,
    };
    let to_entry = |(id, fraction): (DeviceId, f32)| {
        let device = input.devices.get(id.0).filter(|device| !device.retired)?;
        Some((device.name.clone(), fraction))
    };
    select_largest_fractions(scores).filter_map(to_entry).collect()
}

/// Normalises the positive `scores` to a sum of 1, and returns the largest, in whole percent.
fn select_largest_fractions(
    mut scores: Vec<(DeviceId, f64)>,
) -> impl Iterator<Item = (DeviceId, f32)> {
    scores.retain(|&(_, score)| score > 0.0 && score.is_finite());
    scores.sort_by(|(_, left), (_, right)| right.total_cmp(left));
    let total: f64 = scores.iter().map(|(_, score)| score).sum();
    (scores.into_iter().take(MAX_CONTRIBUTIONS))
        .map(move |(id, score)| (id, (100.0 * score / total).round() as f32 / 100.0))
        .filter(|&(_, fraction)| fraction > 0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_largest_positive_fractions_are_listed() {
        let select = |scores: &[f64]| {
            let scores = (0..).map(DeviceId).zip(scores.iter().copied()).collect();
            Vec::from_iter(select_largest_fractions(scores).map(|(id, share)| (id.0, share)))
        };
        assert_eq!(select(&[1.0, -5.0, 3.0, f64::NAN, 0.001]), [(2, 0.75), (0, 0.25)]);
        assert_eq!(select(&[1.0; 10]), [(0, 0.1), (1, 0.1), (2, 0.1), (3, 0.1), (4, 0.1)]);
        assert_eq!(select(&[0.0]), []);
    }
}
