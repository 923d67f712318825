//! Builds the summary of a recording.

use std::collections::BTreeMap;

use super::join::JoinedRounds;
use super::loader::Loader;
use super::schema::Role;
use crate::duration::HumanDuration;
use crate::summary::{Note, TableSummary, format_list};
use crate::table::Outcomes;
use crate::time_column::{format_interval, from_nanos};
use crate::window::WindowConfig;

/// The period of a recording, and how it was determined.
pub(super) struct PeriodChoice {
    pub period: std::time::Duration,
    pub reason: &'static str,
}

/// Formats the interval from the start of the first round to the end of the last.
pub(super) fn format_span(joined: &JoinedRounds, choice: &PeriodChoice, is_dated: bool) -> String {
    let [first, last] = [joined.starts[0], joined.starts[joined.starts.len() - 1]].map(from_nanos);
    format_interval(first, last.checked_add(choice.period).unwrap_or(last), is_dated)
}

/// Describes the columns, the period and the span. The notes come last.
pub(super) fn build_summary(
    loader: &Loader,
    joined: &JoinedRounds,
    choice: &PeriodChoice,
    rounds: &[u64],
) -> TableSummary {
    let (schema, row_count) = (&loader.schema, joined.starts.len());
    let mut summary = loader.summary.clone();
    let mut notes = loader.notes.clone();
    schema.split_column.iter().for_each(|column| summary.add_entry("split", column.clone()));
    schema.label_column.iter().for_each(|column| summary.add_entry("label", column.clone()));
    if !schema.targets.is_empty() {
        summary.add_entry(
            "target",
            format_list(schema.targets.iter().map(|target| &target.column), 6),
        );
    }
    for (device, fields) in
        joined.devices.iter().zip(joined.fields.chunk_by(|a, b| a.device == b.device))
    {
        let has_value = |row: &usize| {
            device.columns.clone().any(|column| !joined.values[[*row, column]].is_nan())
        };
        let filled_count = (0..row_count).filter(has_value).count();
        let coverage = if filled_count < row_count {
            format!(" (in {filled_count} of {row_count} rounds)")
        } else {
            String::new()
        };
        let columns = format_list(fields.iter().map(|field| &field.column), 4);
        summary.add_entry(&format!("device {}", device.name), columns + &coverage);
        if 2 * filled_count < row_count && loader.series.len() > 1 {
            let advice =
                "check that the clocks agree, or hold a slow sensor's values with --max-age";
            notes.push(Note::Warning(format!(
                "{} has no value in most rounds; {advice}",
                device.name
            )));
        }
    }
    summary.add_entry("period", format!("{} ({})", HumanDuration(choice.period), choice.reason));
    summary.add_entry(
        "span",
        format_span(joined, choice, loader.series.iter().any(|series| series.clock.is_dated())),
    );
    let mut counts = format!("{row_count} from {} rows", loader.row_count);
    if loader.options.period.is_some() {
        counts += &format!(", {} with lost samples", joined.lossy_count);
    }
    let gap_count =
        rounds.array_windows().filter(|&&[previous, round]| round - previous > 1).count();
    if gap_count > 0 {
        counts += &format!(", {gap_count} gaps");
    }
    summary.add_entry("rounds", counts);
    if let Outcomes::Classification(labels) = &joined.outcomes {
        summary.add_class_counts(labels.iter().map(Option::as_deref));
    }

    if joined.fields.iter().any(|field| field.config.max_age == WindowConfig::UNLIMITED_AGE) {
        notes.push(Note::Assumed(
            "each key keeps its value until its next row; otherwise pass --max-age".into(),
        ));
    }
    if joined.conflict_count > 0 {
        let count = joined.conflict_count;
        notes.push(Note::Warning(format!(
            "files or keys disagree on {count} labels or values; the first is used"
        )));
    }
    notes.extend(loader.series.iter().flat_map(|series| series.list_notes()));
    summary.add_notes(notes.into_iter().chain(list_sentinel_warnings(loader)));
    summary
}

/// Returns one warning for each of the suspected sentinels that affect the most columns.
fn list_sentinel_warnings(loader: &Loader) -> impl Iterator<Item = Note> {
    let mut columns_by_value = BTreeMap::<String, Vec<&str>>::new();
    for &(value, role) in loader.series.iter().flat_map(|series| &series.sentinels) {
        let column = match role {
            Role::Field(index) => &loader.schema.fields[index].column,
            Role::Target { index, .. } => &loader.schema.targets[index].column,
            Role::Label { .. } | Role::Split => continue,
        };
        columns_by_value.entry((value as f32).to_string()).or_default().push(column);
    }
    let mut sentinels = Vec::from_iter(columns_by_value);
    sentinels.sort_by_key(|(_, columns)| std::cmp::Reverse(columns.len()));
    sentinels.into_iter().take(4).map(|(value, columns)| {
        Note::Warning(format!(
            "{value} repeats far from the other values of {}; if it marks a failed reading, pass --missing {value}",
            format_list(columns, 4)
        ))
    })
}
