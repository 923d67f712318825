//! Selects the features that are most worth plotting for a range of rounds.

use std::ops::Range;

use reticent_protocol::Round;

use super::buckets::plan_buckets;
use super::history::{DeviceDescription, UsualRange};
use crate::storage::{History, Series, Statistics};

/// The limits on the buckets of one device and of all devices.
const MAX_DEVICE_BUCKETS: u64 = 16;
const MAX_FLEET_BUCKETS: u64 = 1_000;
/// Lower scores are noise. They count as 0, so that the ranking of a steady site does not change.
const MIN_SCORE: f32 = 0.4;

/// A feature of a device.
#[derive(Clone, Copy, Debug)]
pub struct FeatureRef<'a> {
    pub device: &'a DeviceDescription,
    pub index: usize,
}

/// Returns all features of `devices`, by descending score in `rounds`. Features with equal scores
/// alternate between the devices.
pub fn rank_features<'a>(
    history: &impl History,
    devices: &[&'a DeviceDescription],
    rounds: Range<Round>,
) -> Vec<FeatureRef<'a>> {
    let device_count = devices.len().max(1) as u64;
    let max_points = (MAX_FLEET_BUCKETS / device_count).clamp(1, MAX_DEVICE_BUCKETS);
    let buckets = plan_buckets(rounds, max_points, 1, device_count);
    let mut scores = Vec::new();
    for &device in devices {
        let rollups = history.load_rollups(Series::Evidence(device.id), &buckets).rollups;
        for (index, feature) in device.features.iter().enumerate() {
            let statistics = rollups.iter().map(|rollup| rollup.get_statistics(index));
            let score = compute_score(&Vec::from_iter(statistics), feature.usual);
            scores.push((score, FeatureRef { device, index }));
        }
    }
    scores.sort_by(|(left_score, left), (right_score, right)| {
        right_score.total_cmp(left_score).then(left.index.cmp(&right.index))
    });
    scores.into_iter().map(|(_, feature)| feature).collect()
}

/// Returns how far a feature's extremes lie outside `usual`, plus how far the means of its `buckets`
/// differ, both in widths of `usual`. Returns -1 if the feature has no values.
fn compute_score(buckets: &[Statistics], usual: Option<UsualRange>) -> f32 {
    let find_min = |get: fn(&Statistics) -> f32| buckets.iter().map(get).fold(f32::NAN, f32::min);
    let find_max = |get: fn(&Statistics) -> f32| buckets.iter().map(get).fold(f32::NAN, f32::max);
    let (min, max) = (find_min(|bucket| bucket.min), find_max(|bucket| bucket.max));
    if min.is_nan() {
        return -1.0;
    }
    let UsualRange { low, high } = usual.unwrap_or(UsualRange { low: min, high: max });
    let excess = (max - high).max(low - min).max(0.0);
    let shift = find_max(|bucket| bucket.mean) - find_min(|bucket| bucket.mean);
    let score = (excess + shift) / (high - low).max(f32::MIN_POSITIVE);
    if score >= MIN_SCORE { score } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_spike_outranks_shift_and_noise_scores_zero() {
        let usual = Some(UsualRange { low: 0.0, high: 2.0 });
        let score = |mean, max| {
            let first = Statistics { count: 1e6, mean: 0.5, min: 0.0, max: 2.0 };
            compute_score(&[first, Statistics::EMPTY, Statistics { mean, max, ..first }], usual)
        };
        assert_eq!([score(0.5, 10.0), score(1.5, 2.0), score(0.6, 2.1)], [4.0, 0.5, 0.0]);
        assert_eq!(compute_score(&[Statistics::EMPTY], usual), -1.0);
    }
}
