//! The text and the most deviant features of each kind of alert.

use reticent_model::DeviceId;
use reticent_protocol::Name;

use crate::alerts::alert::Explanation;
use crate::attribution::{FeatureReading, RoundInput, UsualRanges};
use crate::devices::{Device, Fault};
use crate::prediction::Prediction;

const MAX_FEATURES: usize = 3;
/// A feature that is fewer widths than this outside its usual range is not named. About 2% of
/// values are just outside it.
const MIN_DEVIATION: f64 = 0.25;
/// A saturated reading is a sensor fault only if it exceeds the magnitude of its usual range by this
/// factor. A smaller one may be a real event, and the `unfamiliar` alert reports it.
const IMPLAUSIBLE_RATIO: f32 = 100.0;

/// Returns the most deviant of `features`, in descending order.
fn select_most_deviant_features(mut features: Vec<FeatureReading>) -> Vec<FeatureReading> {
    features.sort_by(|left, right| right.compute_deviation().total_cmp(&left.compute_deviation()));
    let largest = features.first().map_or(0.0, FeatureReading::compute_deviation);
    features.retain(|feature| feature.compute_deviation() >= MIN_DEVIATION.max(largest / 10.0));
    features.truncate(MAX_FEATURES);
    features
}

fn format_features(features: &[FeatureReading]) -> String {
    Vec::from_iter(features.iter().map(ToString::to_string)).join("; ")
}

/// Explains an alarm, or an unfamiliar round if `alarm_class` is `None`.
pub fn explain_prediction(
    prediction: &Prediction,
    input: RoundInput,
    alarm_class: Option<&str>,
) -> Explanation {
    let features = select_most_deviant_features(input.list_unusual_features());
    let contributions = prediction.contributions.iter();
    let top_contributor = contributions.max_by(|(_, left), (_, right)| left.total_cmp(right));
    let device =
        top_contributor.map(|(name, _)| name).or(features.first().map(|first| &first.device));
    let reason = match (alarm_class, &features[..], device) {
        (Some(class), [_, ..], _) => {
            format!("{class} is predicted: {}", format_features(&features))
        }
        (Some(class), [], Some(device)) => format!("{class} is predicted, mainly from {device}"),
        (Some(class), [], None) => format!("{class} is predicted"),
        (None, [_, ..], _) => format_features(&features),
        (None, [], Some(device)) => {
            format!("the combination of readings is unlike the labelled rounds, mainly on {device}")
        }
        (None, [], None) => "the readings are unlike the labelled rounds".to_owned(),
    };
    Explanation { device: device.cloned(), reason, features }
}

pub fn explain_lost_device(name: &Name) -> Explanation {
    let reason = format!("{name} has stopped reporting; check its power and network");
    Explanation { device: Some(name.clone()), reason, features: Vec::new() }
}

/// Returns `None` if `device` has no sensor fault.
pub fn explain_sensor_fault(
    id: DeviceId,
    device: &Device,
    usual_ranges: &UsualRanges,
) -> Option<Explanation> {
    let is_implausible = |FeatureReading { value, usual, .. }: &FeatureReading| {
        value.abs() > IMPLAUSIBLE_RATIO * usual.low.abs().max(usual.high.abs())
    };
    let garbage = device.latest_slice().filter(|_| device.fault() == Some(Fault::Garbage));
    let unusual = garbage.into_iter().flat_map(|slice| {
        usual_ranges.list_unusual_features(id, device, slice).filter(is_implausible)
    });
    let features = select_most_deviant_features(unusual.collect());
    let (name, missing_features) = (&device.name, device.list_missing_features());
    let reason = match &missing_features[..] {
        _ if device.fault() == Some(Fault::Stuck) => {
            format!("the readings of {name} have stopped changing")
        }
        _ if !features.is_empty() => {
            format!("the readings of {name} are implausible: {}", format_features(&features))
        }
        [] => return None,
        [only] => format!("{name} has no value for {only}"),
        [first, others @ ..] => {
            format!("{name} has no value for {first} and {} more", others.len())
        }
    };
    Some(Explanation { device: Some(name.clone()), reason, features })
}
