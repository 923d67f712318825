//! Feature values over a time range, downsampled to buckets of equal length.

use std::ops::Range;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use reticent_protocol::{Name, Round};
use serde::{Deserialize, Serialize};

use super::buckets::{MAX_POINTS, plan_buckets};
use super::feature_ranking::{FeatureRef, rank_features};
use super::history::{DeviceDescription, FeatureDescription, HistoryContext};
use super::time::TimeRange;
use crate::storage::{Buckets, Counts, History, Rollup, Series, Statistics};

const DEFAULT_POINTS: u64 = 500;
/// The limits on points times devices, and on points times features.
const MAX_DEVICE_POINTS: u64 = 10_000;
const MAX_FEATURE_POINTS: u64 = 100_000;

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SliceQuery {
    /// The default is `points` rounds before `to`.
    from: Option<String>,
    /// The default is the current time.
    to: Option<String>,
    /// Instead of `from`.
    start: Option<Round>,
    /// Instead of `to`.
    end: Option<Round>,
    /// The maximum number of buckets.
    points: Option<u64>,
    /// The minimum number of rounds in a bucket.
    #[serde(default)]
    step: u64,
    /// The default is all devices.
    device: Option<Name>,
    /// Returns only this number of the highest-ranked features.
    top: Option<usize>,
}

#[derive(Debug, Serialize)]
pub struct SliceSeries {
    #[serde(flatten)]
    buckets: Buckets,
    #[serde(rename = "complete")]
    is_complete: bool,
    /// The number of features of the selected devices, including those that `top` omits.
    feature_count: usize,
    /// The start time of each bucket.
    times: Vec<Timestamp>,
    devices: Vec<DeviceSeries>,
}

#[derive(Debug, Serialize)]
struct DeviceSeries {
    name: Name,
    states: Vec<BucketState>,
    features: Vec<FeatureSeries>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum BucketState {
    /// At least one slice was measured in the bucket.
    Reported,
    /// The values are those of an earlier slice, which the coordinator held.
    Held,
    /// The device sent only verdicts, so there are no values.
    Verdict,
    /// The device sent nothing.
    Absent,
}

/// One value per bucket. NaN means unknown, and serialises as `null`.
#[derive(Debug, Serialize)]
struct FeatureSeries {
    #[serde(flatten)]
    description: FeatureDescription,
    mean: Vec<f32>,
    min: Vec<f32>,
    max: Vec<f32>,
}

impl From<&Rollup> for BucketState {
    fn from(rollup: &Rollup) -> Self {
        match rollup.counts {
            Counts { reported: 1.., .. } => BucketState::Reported,
            Counts { held: 1.., .. } => BucketState::Held,
            Counts { total: 1.., .. } => BucketState::Verdict,
            _ => BucketState::Absent,
        }
    }
}

impl FeatureSeries {
    fn new(FeatureRef { device, index }: FeatureRef, rollups: &[Rollup]) -> Self {
        let collect = |get: fn(Statistics) -> f32| {
            rollups.iter().map(|rollup| get(rollup.get_statistics(index))).collect()
        };
        FeatureSeries {
            description: device.features[index].clone(),
            mean: collect(|statistics| statistics.mean),
            min: collect(|statistics| statistics.min),
            max: collect(|statistics| statistics.max),
        }
    }
}

impl SliceQuery {
    /// Without a lower bound, the range has `default_length` rounds.
    fn resolve_rounds(
        &self,
        context: &HistoryContext,
        default_length: u64,
    ) -> Result<Range<Round>> {
        let time_range = TimeRange { from: self.from.clone(), to: self.to.clone() };
        let has_times = self.from.is_some() || self.to.is_some();
        ensure!(
            !has_times || self.start.or(self.end).is_none(),
            "expected either `from` and `to`, or `start` and `end`, but not both"
        );
        let rounds = time_range.to_rounds(&context.metadata, context.now)?;
        let (start, end) = (self.start.unwrap_or(rounds.start), self.end.unwrap_or(rounds.end));
        ensure!(start <= end, "`end` is {end}; expected at least `start`, which is {start}");
        let end = end.min(context.current_round);
        Ok(match self.from.is_some() || self.start.is_some() {
            true => start.min(end)..end,
            false => Round(end.0.saturating_sub(default_length))..end,
        })
    }

    fn select_devices<'a>(
        &self,
        context: &'a HistoryContext,
    ) -> Result<Vec<&'a DeviceDescription>> {
        let mut devices = Vec::from_iter(&context.devices);
        if let Some(name) = &self.device {
            devices.retain(|device| device.name == *name);
            ensure!(
                !devices.is_empty(),
                "`device` is {name}; expected the name of an active device"
            );
        }
        Ok(devices)
    }
}

pub fn load_series(
    context: &HistoryContext,
    history: &impl History,
    query: SliceQuery,
) -> Result<SliceSeries> {
    let points = query.points.unwrap_or(DEFAULT_POINTS);
    ensure!((1..=MAX_POINTS).contains(&points), "`points` is {points}; expected 1 to {MAX_POINTS}");
    let rounds = query.resolve_rounds(context, points)?;
    let devices = query.select_devices(context)?;
    let mut features = match query.top {
        Some(_) => rank_features(history, &devices, rounds.clone()),
        None => devices.into_iter().flat_map(list_features).collect(),
    };
    let feature_count = features.len();
    features.truncate(query.top.unwrap_or(feature_count));
    let points = points.min(MAX_FEATURE_POINTS / features.len().max(1) as u64);
    let groups = group_by_device(features);
    let device_count = groups.len().max(1) as u64;
    let points = points.min(MAX_DEVICE_POINTS / device_count).max(1);
    let buckets = plan_buckets(rounds, points, query.step, device_count);

    let mut is_complete = true;
    let load_device = |features: Vec<FeatureRef>| {
        let device = features[0].device;
        let series = history.load_rollups(Series::Evidence(device.id), &buckets);
        is_complete &= series.is_complete;
        let to_series = |feature| FeatureSeries::new(feature, &series.rollups);
        DeviceSeries {
            name: device.name.clone(),
            states: series.rollups.iter().map(BucketState::from).collect(),
            features: features.into_iter().map(to_series).collect(),
        }
    };
    let devices = groups.into_iter().map(load_device).collect();
    let to_time =
        |index| context.metadata.to_start_time(buckets.rounds.start + index * buckets.step);
    let times = (0..buckets.count() as u64).map(to_time).collect();
    Ok(SliceSeries { buckets, is_complete, feature_count, times, devices })
}

fn list_features(device: &DeviceDescription) -> impl Iterator<Item = FeatureRef<'_>> {
    (0..device.features.len()).map(move |index| FeatureRef { device, index })
}

/// Keeps the order of the devices' first features, and the order of the features in each group.
fn group_by_device(features: Vec<FeatureRef>) -> Vec<Vec<FeatureRef>> {
    let mut groups = Vec::<Vec<FeatureRef>>::new();
    for feature in features {
        match groups.iter_mut().rfind(|group| group[0].device.id == feature.device.id) {
            Some(group) => group.push(feature),
            None => groups.push(vec![feature]),
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use reticent_fusion::{Archive, MemoryArchive};
    use reticent_model::{DeviceId, Evidence};
    use reticent_protocol::Verdict;
    use serde_json::json;

    use super::*;
    use crate::api::history::UsualRange;
    use crate::host::{FleetClock, FleetMetadata};

    #[test]
    fn top_feature_is_aggregated_and_buckets_are_marked() {
        let slice = |value: f32, held_since| Evidence {
            slice: Some([1.0, value].into()),
            held_since,
            ..Evidence::default()
        };
        let verdict =
            Evidence { verdict: Some(Verdict(Default::default())), ..Evidence::default() };
        let mut archive = MemoryArchive::new(100);
        for (round, evidence) in [
            (0, slice(9.0, None)),
            (1, slice(f32::NAN, None)),
            (2, slice(1.0, None)),
            (3, slice(1.0, Some(Round(2)))),
            (6, verdict),
        ] {
            archive.save_evidence(Round(round), DeviceId(0), &evidence);
        }
        let usual = Some(UsualRange { low: 0.5, high: 1.5 });
        let features = ["speed", "rms"].map(|name| FeatureDescription { name: name.into(), usual });
        let (id, name) = (DeviceId(0), "pump".parse().unwrap());
        let period = std::time::Duration::from_secs(1);
        let context = HistoryContext {
            metadata: FleetMetadata {
                period,
                targets: Vec::new(),
                clock: FleetClock::default(),
                classes: Vec::new(),
            },
            now: 12 * period,
            current_round: Round(12),
            end_round: Round(12),
            devices: vec![DeviceDescription { id, name, features: features.into() }],
        };
        let query = serde_json::from_value(json!({ "start": 0, "step": 3, "top": 1 })).unwrap();
        let series = json!(load_series(&context, &archive, query).unwrap());
        let expected = json!([{
            "name": "pump",
            "states": ["reported", "held", "verdict", "absent"],
            "features": [{
                "name": "rms",
                "usual": { "low": 0.5, "high": 1.5 },
                "mean": [5.0, 1.0, null, null],
                "min": [1.0, 1.0, null, null],
                "max": [9.0, 1.0, null, null],
            }],
        }]);
        assert_eq!((&series["devices"], &series["feature_count"]), (&expected, &json!(2)));
    }
}
