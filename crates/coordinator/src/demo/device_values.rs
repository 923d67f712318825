//! The table of what each device costs, and what is lost without it.

use reticent_lab::{DeviceReport, Report};

use crate::format::{format_bytes, format_device_value, format_table};

pub fn format_device_values(report: &Report) -> String {
    let format_row = |device: &DeviceReport| {
        vec![
            device.name.to_string(),
            format_bytes(device.wire.bytes as f64),
            device.value.map_or_default(format_device_value),
            device.value.map_or_default(|value| value.scored.to_string()),
        ]
    };
    let header = ["device", "wire bytes", "without it", "rounds compared"];
    format_table(header, report.devices.iter().map(format_row))
}
