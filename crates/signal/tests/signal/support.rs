//! Helpers that read text with command-line options.

use std::fs;
use std::path::PathBuf;

use clap::Parser;
use reticent_signal::{Outcomes, Recording, Table, TableOptions};
use tempfile::TempDir;

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: TableOptions,
}

/// Parses `arguments`, in which an option's value extends to the next ` --`.
pub fn parse_options(arguments: &str) -> TableOptions {
    let arguments = format!(" {arguments}");
    let options = arguments.split(" --").skip(1);
    let options = options.map(|option| format!("--{}", option.replacen(' ', "=", 1)));
    Arguments::try_parse_from(["test".to_owned()].into_iter().chain(options)).unwrap().options
}

/// Returns the table and the summary of `text`, or the error message.
pub fn try_read(text: impl AsRef<[u8]>, arguments: &str) -> Result<(Table, String), String> {
    let result = Table::from_reader(text.as_ref(), &parse_options(arguments));
    result.map(|(table, summary)| (table, summary.to_string())).map_err(|error| error.to_string())
}

#[track_caller]
pub fn read_table(text: impl AsRef<[u8]>, arguments: &str) -> Table {
    try_read(text, arguments).unwrap().0
}

#[track_caller]
pub fn read_summary(text: impl AsRef<[u8]>, arguments: &str) -> String {
    try_read(text, arguments).unwrap().1
}

#[track_caller]
pub fn read_error(text: impl AsRef<[u8]>, arguments: &str) -> String {
    try_read(text, arguments).unwrap_err()
}

/// Writes `files` as pairs of name and content to a new directory.
pub fn write_files(files: &[(&str, &str)]) -> TempDir {
    let directory = TempDir::new().unwrap();
    files.iter().for_each(|(name, text)| fs::write(directory.path().join(name), text).unwrap());
    directory
}

/// Reads the directory of `files`, in which `labels.csv` is passed to `--labels`.
pub fn read_files(files: &[(&str, &str)], arguments: &str) -> Result<Recording, String> {
    let directory = write_files(files);
    let labels = Some(directory.path().join("labels.csv")).filter(|path| path.exists());
    let options = TableOptions { labels, ..parse_options(arguments) };
    Recording::read(&[PathBuf::from(directory.path())], &options).map_err(|error| error.to_string())
}

/// Returns a table with a row at each of `times`, whose only feature is the row's index.
pub fn build_timed_table(times: impl IntoIterator<Item: std::fmt::Display>) -> String {
    let rows = times.into_iter().enumerate().map(|(row, time)| format!("{time},a,{row}\n"));
    format!("time,label,d.x\n{}", String::from_iter(rows))
}

/// Formats the values by row, so that NaN compares equal to itself.
pub fn format_values(table: &Table) -> String {
    let rows = table
        .values
        .outer_iter()
        .map(|row| Vec::from_iter(row.iter().map(f32::to_string)).join(" "));
    Vec::from_iter(rows).join(", ")
}

pub fn format_classes(table: &Table) -> String {
    let Outcomes::Classification(classes) = &table.outcomes else { panic!("expected classes") };
    Vec::from_iter(classes.iter().map(|class| class.as_deref().unwrap_or("-"))).join(" ")
}

pub fn format_devices(table: &Table) -> String {
    let devices = table
        .devices
        .iter()
        .map(|device| format!("{}: {}", device.name, device.features.join(" ")));
    Vec::from_iter(devices).join(", ")
}

#[track_caller]
pub fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in:\n{text}");
}

#[track_caller]
pub fn assert_same_table(actual: &Table, expected: &Table) {
    assert_eq!(format!("{actual:?}"), format!("{expected:?}"));
    assert_eq!(format_values(actual), format_values(expected));
}
