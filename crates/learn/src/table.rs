//! Converts the rows of a table to training examples.

use reticent_model::{Evidence, Label};
use reticent_protocol::{Name, NameError};
use reticent_signal::{DeviceColumns, Outcomes, Table};

use crate::{Example, Origin};

/// Returns each device's name and feature names.
pub fn list_devices(table: &Table) -> Result<Vec<(Name, Vec<String>)>, NameError> {
    table.devices.iter().map(|device| Ok((device.name.parse()?, device.features.clone()))).collect()
}

/// Returns the target names, or none for classification.
pub fn list_targets(table: &Table) -> Vec<String> {
    match &table.outcomes {
        Outcomes::Classification(_) => Vec::new(),
        Outcomes::Regression { names, .. } => names.clone(),
    }
}

/// Builds an example of each of `rows` that has a label.
pub fn build_examples(table: &Table, rows: impl Iterator<Item = usize>) -> Vec<Example> {
    let example = |row| {
        Some(Example {
            origin: Origin::Row(row as u64),
            label: get_label(table, row)?,
            evidence: build_evidence(table, row),
        })
    };
    rows.filter_map(example).collect()
}

/// Returns the values of `device` in `row`, or `None` if all are missing.
pub fn get_slice<'a>(table: &'a Table, row: usize, device: &DeviceColumns) -> Option<&'a [f32]> {
    let values = &table.values.row(row).to_slice()?[device.columns.clone()];
    values.iter().any(|value| !value.is_nan()).then_some(values)
}

/// Returns every device's slice in `row`.
pub fn build_evidence(table: &Table, row: usize) -> Vec<Evidence> {
    let slices = table.devices.iter().map(|device| get_slice(table, row, device));
    slices
        .map(|slice| Evidence { slice: slice.map(Into::into), verdict: None, held_since: None })
        .collect()
}

/// Returns the label of `row`, if it has one.
pub fn get_label(table: &Table, row: usize) -> Option<Label> {
    match &table.outcomes {
        Outcomes::Classification(classes) => classes[row].clone().map(Label::Class),
        Outcomes::Regression { values, .. } => {
            let values = values.row(row).to_vec();
            values.iter().any(|value| value.is_finite()).then_some(Label::Targets(values))
        }
    }
}
