//! Formats numbers and tables for terminal output.

use comfy_table::{CellAlignment, Table, presets};
use indicatif::DecimalBytes;
use reticent_fusion::DeviceValue;
use serde::Serialize;

pub fn format_percent(fraction: f64) -> String {
    format!("{:.1}%", 100.0 * fraction)
}

pub fn format_number(value: f64) -> String {
    format!("{value:.3}")
}

pub fn format_bytes(byte_count: f64) -> String {
    DecimalBytes(byte_count as u64).to_string()
}

/// Formats the change in accuracy or error if the device were absent.
pub fn format_device_value(value: DeviceValue) -> String {
    // Adding 0 turns a negative zero into a positive one.
    let accuracy = value.accuracy_loss.map(|loss| format!("{:+.1} points", -100.0 * loss + 0.0));
    accuracy
        .or(value.mae_increase.map(|increase| format!("{increase:+.3} MAE")))
        .unwrap_or_default()
}

/// Returns the serialised name of a unit enum `variant`.
pub fn format_variant(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}

/// Formats a Markdown table. All columns except the first are right-aligned.
pub fn format_table(
    header: impl IntoIterator<Item = impl ToString>,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN);
    table
        .set_header(Vec::from_iter(header.into_iter().map(|title| title.to_string())))
        .add_rows(rows);
    table
        .column_iter_mut()
        .skip(1)
        .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.to_string()
}
