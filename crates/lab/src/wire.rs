//! The traffic of a replay at the network interface, and that of publishing JSON instead.

use reticent_learn::table;
use reticent_protocol::{MessageSize, WireTraffic};
use serde::Serialize;

use crate::Scenario;

/// The modelled IP traffic of one or more devices.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct WireReport {
    /// The bytes in both directions, after the devices have joined.
    #[serde(rename = "wire_bytes")]
    pub bytes: u64,
    /// `bytes`, divided by devices times rounds.
    #[serde(rename = "wire_bytes_per_device_round")]
    pub bytes_per_device_round: f64,
    /// The part of `bytes` that the devices sent.
    #[serde(rename = "wire_uplink_bytes")]
    pub uplink_bytes: u64,
    /// The part of `bytes` that the devices received.
    #[serde(rename = "wire_downlink_bytes")]
    pub downlink_bytes: u64,
    /// The messages in both directions, after the devices have joined.
    pub messages: u64,
    /// The bytes of joining: the hellos, their replies and the first weights.
    pub first_weight_bytes: u64,
    /// The bytes of publishing each slice as one JSON object instead.
    #[serde(rename = "json_wire_bytes")]
    pub json_bytes: u64,
    /// `json_bytes`, divided by devices times rounds.
    #[serde(rename = "json_wire_bytes_per_device_round")]
    pub json_bytes_per_device_round: f64,
    /// The number of those JSON objects.
    pub json_messages: u64,
}

/// The counts of one device.
pub struct DeviceCounts {
    first_weights: WireTraffic,
    stream: WireTraffic,
    json_bytes: u64,
    json_messages: u64,
}

impl DeviceCounts {
    /// `joined` is the traffic of the device `index` before the first round, and `total` after the
    /// last.
    pub fn new(scenario: &Scenario, index: usize, joined: WireTraffic, total: WireTraffic) -> Self {
        let device = &scenario.table.devices[index];
        let topic = Scenario::topics().uplink(&scenario.names[index]);
        let slices =
            scenario.stream.iter().filter_map(|&row| table::get_slice(scenario.table, row, device));
        let sizes = Vec::from_iter(slices.map(|slice| {
            MessageSize::new(&topic, compute_json_size(&device.features, slice)).wire_bytes()
        }));
        Self {
            first_weights: joined,
            stream: total.since(&joined),
            json_bytes: sizes.iter().sum(),
            json_messages: sizes.len() as u64,
        }
    }
}

impl WireReport {
    pub(crate) fn new(devices: &[DeviceCounts], round_count: u64) -> Self {
        let sum = |count: fn(&DeviceCounts) -> u64| devices.iter().map(count).sum::<u64>();
        let device_rounds = (round_count * devices.len() as u64) as f64;
        let bytes = sum(|device| device.stream.total_bytes());
        let json_bytes = sum(|device| device.json_bytes);
        Self {
            bytes,
            bytes_per_device_round: bytes as f64 / device_rounds,
            uplink_bytes: sum(|device| device.stream.uplink),
            downlink_bytes: sum(|device| device.stream.downlink),
            messages: sum(|device| device.stream.messages),
            first_weight_bytes: sum(|device| device.first_weights.total_bytes()),
            json_bytes,
            json_bytes_per_device_round: json_bytes as f64 / device_rounds,
            json_messages: sum(|device| device.json_messages),
        }
    }
}

/// Returns the length of `{"feature":value,...}`, with no whitespace or timestamp, and with the
/// shortest decimal form of each `f32`.
fn compute_json_size(features: &[String], values: &[f32]) -> usize {
    let members = features.iter().zip(values);
    let sizes = members.map(|(name, value)| name.len() + value.to_string().len() + r#""":,"#.len());
    1 + sizes.sum::<usize>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_size_matches_text() {
        let features = ["temperature", "lux"].map(String::from);
        let expected = r#"{"temperature":-21.53,"lux":300}"#.len();
        assert_eq!(compute_json_size(&features, &[-21.53, 300.0]), expected);
    }
}
