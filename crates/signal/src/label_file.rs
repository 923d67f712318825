//! Reads a file of labelled moments or time spans.

mod label_columns;
mod span;
mod span_columns;

use std::io::Read;
use std::path::Path;

use jiff::tz::TimeZone;

use self::label_columns::LabelColumns;
pub use self::span::{LabelSpan, SpanLabel};
use self::span_columns::SpanColumns;
use crate::error::{Error, ErrorKind};
use crate::input;
use crate::limits::MAX_ROWS;
use crate::options::{ColumnOptions, TextOptions, TimeOptions};
use crate::records::RecordReader;
use crate::summary::{Note, RowCounter, TableSummary, format_list};
use crate::time_column::format_interval;

/// The content of a label file.
#[derive(Clone, Debug, PartialEq)]
pub struct LabelFile {
    /// The labelled rows, in file order. There is at least one.
    pub spans: Vec<LabelSpan>,
    /// The names of the targets. The list is empty if the labels are classes.
    pub targets: Vec<String>,
    /// Whether the times are calendar times, as opposed to times since an unknown start.
    pub is_dated: bool,
    /// How the file was read.
    pub summary: TableSummary,
}

impl LabelFile {
    /// Reads the file at `path`. `targets` are those of the site, or `None` if the file defines
    /// them. `default_zone` applies to times with no offset, unless `time` has a zone.
    pub fn read(
        path: &Path,
        targets: Option<&[String]>,
        columns: &ColumnOptions,
        time: &TimeOptions,
        text: &TextOptions,
        default_zone: &TimeZone,
    ) -> Result<Self, Error> {
        let read = || {
            let mut reader = RecordReader::with_header(input::open(path)?, text)?;
            let spans = SpanColumns::detect(&mut reader, columns, time, default_zone)?;
            let labels = LabelColumns::resolve(&reader, targets, columns, text)?;
            Self::read_rows(reader, spans, labels)
        };
        read().map_err(|error: Error| error.in_file(path))
    }

    fn read_rows(
        mut reader: RecordReader<impl Read>,
        mut span_columns: SpanColumns,
        mut label_columns: LabelColumns,
    ) -> Result<Self, Error> {
        let (mut spans, mut unlabelled) = (Vec::new(), RowCounter::default());
        reader.for_each(|record| {
            let Some(label) = label_columns.parse(record)? else {
                unlabelled.add(record.line);
                return Ok(());
            };
            let (start, end) = span_columns.parse(record)?;
            spans.push(LabelSpan { line: record.line, start, end, label });
            if spans.len() > MAX_ROWS { Err(ErrorKind::TooLarge.into()) } else { Ok(()) }
        })?;
        if spans.is_empty() {
            return Err(ErrorKind::NoLabels.into());
        }
        let mut notes = span_columns.finish(&mut spans);
        notes.extend(reader.list_notes());
        notes.extend(unlabelled.describe("no label").map(Note::LeftOut));
        notes.extend(find_overlaps(&spans));

        let mut summary = TableSummary::default();
        let header = reader.header();
        let mut unused = Vec::from_iter(0..header.len());
        for (heading, columns) in
            span_columns.list_roles().into_iter().chain(label_columns.list_roles())
        {
            unused.retain(|column| !columns.contains(column));
            summary
                .add_entry(heading, format_list(columns.iter().map(|&column| &header[column]), 6));
        }
        let unused = Vec::from_iter(
            unused.iter().map(|&column| &header[column]).filter(|name| !name.is_empty()),
        );
        if !unused.is_empty() {
            let advice = "see --start, --end, --label and --target";
            notes.push(Note::LeftOut(format!("{} ({advice})", format_list(unused, 24))));
        }
        notes.extend(label_columns.list_warnings());
        let is_dated = span_columns.start.is_dated;
        let mut file = Self { spans, targets: label_columns.target_names(), is_dated, summary };
        file.summary
            .add_entry("spans", format!("{}, {}", file.spans.len(), file.format_interval()));
        if file.targets.is_empty() {
            file.summary.add_class_counts(file.spans.iter().map(|span| span.label.class()));
        }
        file.summary.add_notes(notes);
        Ok(file)
    }

    /// Formats the interval that contains all spans.
    pub(crate) fn format_interval(&self) -> String {
        let start = self.spans.iter().map(|span| span.start).min().unwrap_or_default();
        let end = self.spans.iter().map(|span| span.end).max().unwrap_or_default();
        format_interval(start, end, self.is_dated)
    }
}

fn find_overlaps(spans: &[LabelSpan]) -> Option<Note> {
    let mut sorted = Vec::from_iter(spans);
    sorted.sort_by_key(|span| span.start);
    let mut overlaps = RowCounter::default();
    for [earlier, later] in sorted.array_windows() {
        if later.start < earlier.end && earlier.label != later.label {
            overlaps.add(earlier.line.max(later.line));
        }
    }
    overlaps.describe("the span overlaps an earlier row's, and overrides it").map(Note::Warning)
}
