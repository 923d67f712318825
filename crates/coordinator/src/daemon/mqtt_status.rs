//! Encodes the messages of `<fleet>/status` and `<fleet>/alerts` within a size limit.
//!
//! A broker closes the connection of a client that exceeds its packet limit, and MQTT 3.1.1 has no
//! way to query that limit.

use std::collections::BTreeMap;

use anyhow::Result;
use reticent_fusion::Alert;
use serde_json::value::{RawValue, to_raw_value};

use crate::api::StatusResponse;

/// Half of the packet limit of AWS IoT Core.
const MAX_STATUS_BYTES: usize = 64_000;
/// The number of absent or faulty devices that an abridged status lists.
const MAX_LISTED_DEVICES: usize = 50;

/// Encodes `response` as JSON of at most [`MAX_STATUS_BYTES`]. If it has to be abridged, the key
/// `truncated` lists the keys that are incomplete or missing.
pub fn encode_status(mut response: StatusResponse) -> Result<Vec<u8>> {
    let payload = serde_json::to_vec(&response)?;
    if payload.len() <= MAX_STATUS_BYTES {
        return Ok(payload);
    }
    let devices = &mut response.status.devices;
    let device_count = devices.len();
    let present_count = devices.iter().filter(|device| device.present).count();
    devices.retain(|device| !device.present || device.fault.is_some());
    devices.truncate(MAX_LISTED_DEVICES);
    if let Some(prediction) = &mut response.prediction {
        prediction.devices.clear();
    }
    // Unlike `Value`, `RawValue` preserves the shortest decimal form of each f32.
    let mut fields: BTreeMap<String, Box<RawValue>> =
        serde_json::from_slice(&serde_json::to_vec(&response)?)?;
    fields.insert("device_count".to_owned(), to_raw_value(&device_count)?);
    fields.insert("present_count".to_owned(), to_raw_value(&present_count)?);
    let mut truncated_keys = vec!["devices".to_owned(), "prediction.devices".to_owned()];
    loop {
        fields.insert("truncated".to_owned(), to_raw_value(&truncated_keys)?);
        let payload = serde_json::to_vec(&fields)?;
        let largest_field = fields.iter().max_by_key(|(_, value)| value.get().len());
        match largest_field.map(|(key, _)| key.clone()) {
            Some(key) if payload.len() > MAX_STATUS_BYTES => {
                fields.remove(&key);
                truncated_keys.push(key);
            }
            _ => return Ok(payload),
        }
    }
}

/// Encodes as many of the open `alerts` as fit in [`MAX_STATUS_BYTES`], as a JSON array. Alarms come
/// first, and then each kind in order of age.
pub fn encode_alerts(mut alerts: Vec<Alert>) -> Result<Vec<u8>> {
    alerts.sort_by_key(|alert| (alert.kind, alert.id));
    loop {
        let payload = serde_json::to_vec(&alerts)?;
        if payload.len() <= MAX_STATUS_BYTES {
            return Ok(payload);
        }
        alerts.truncate(alerts.len() * MAX_STATUS_BYTES / payload.len());
    }
}

#[cfg(test)]
mod tests {
    use reticent_protocol::Name;
    use serde_json::{Value, json};

    use super::*;
    use crate::api::{Backend, build_status};
    use crate::host::Host;
    use crate::site::{CONFIG_FILE, Site};

    /// Returns the status of a fleet in which only the first device is absent.
    fn build_fleet_status(device_count: usize) -> StatusResponse {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join(CONFIG_FILE), "").unwrap();
        let fleet = Site::open(directory.path()).unwrap().open_fleet(None).unwrap();
        let mut host = Host::open(&fleet).unwrap();
        for index in 0..device_count {
            let name: Name = format!("board-{index:04}").parse().unwrap();
            host.enroll_device(&name, vec!["rms".to_owned()]);
        }
        let mut response = build_status(&host.view());
        response.status.devices[1..].iter_mut().for_each(|device| device.present = true);
        response
    }

    fn encode_within_limit(response: StatusResponse) -> Value {
        let payload = encode_status(response).unwrap();
        assert!(payload.len() <= MAX_STATUS_BYTES, "{} bytes", payload.len());
        serde_json::from_slice(&payload).unwrap()
    }

    #[test]
    fn small_status_is_complete() {
        let response = build_fleet_status(200);
        let expected = json!(response);
        assert_eq!(encode_within_limit(response), expected);
    }

    #[test]
    fn large_fleet_lists_only_unhealthy_devices() {
        let status = encode_within_limit(build_fleet_status(2_000));
        assert_eq!(
            (&status["device_count"], &status["present_count"]),
            (&json!(2_000), &json!(1_999))
        );
        assert_eq!(status["devices"].as_array().unwrap().len(), 1);
        assert_eq!(status["devices"][0]["name"], "board-0000");
    }

    #[test]
    fn oversized_field_is_omitted() {
        let mut response = build_fleet_status(2);
        response.task.targets = vec!["x".repeat(100); 1_000];
        let status = encode_within_limit(response);
        assert_eq!(status["truncated"], json!(["devices", "prediction.devices", "task"]));
        assert!(status["task"].is_null() && status["fleet"] == "home");
    }
}
