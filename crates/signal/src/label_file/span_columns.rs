//! Finds and parses the columns that give each label's time span.

use std::io::Read;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, ToSpan};

use super::span::LabelSpan;
use crate::duration::HumanDuration;
use crate::error::{Error, ErrorKind};
use crate::options::{ColumnOptions, TimeOptions};
use crate::records::{Record, RecordReader};
use crate::summary::{Note, RowCounter};
use crate::time::{ParsedTime, TimeError, TimeFormat, TimeKind, TimeUnit};
use crate::time_column::{
    TimeColumn, find_named_column, find_time_columns, find_unit_in_name, prepend_date_column,
};

const START_NAMES: [&str; 6] = ["from", "start", "starttime", "begin", "startdate", "started"];
const END_NAMES: [&str; 8] =
    ["to", "end", "endtime", "stop", "until", "enddate", "timeend", "ended"];

/// The columns of a span's start and end.
pub(super) struct SpanColumns {
    pub start: TimeColumn,
    end: SpanEnd,
    /// The rows that have no end, and so label one round.
    open_ended: RowCounter,
}

enum SpanEnd {
    /// Each row is a moment.
    None,
    Time(TimeColumn),
    Duration {
        column: usize,
        unit: TimeUnit,
    },
}

impl SpanColumns {
    pub fn detect(
        reader: &mut RecordReader<impl Read>,
        options: &ColumnOptions,
        time: &TimeOptions,
        default_zone: &TimeZone,
    ) -> Result<Self, Error> {
        let mut find = |option, lists: &[String], names: &[&str]| match (
            &reader.resolve_columns(option, lists)?[..],
            find_named_column(reader.header(), names),
        ) {
            (&[column], _) | (&[], Some(column)) => prepend_date_column(reader, column),
            (columns, _) => Ok(columns.to_vec()),
        };
        let start = match options.start.is_empty() && !options.time.is_empty() {
            true => find("--time", &options.time, &[])?,
            false => find("--start", &options.start, &START_NAMES)?,
        };
        let end = find("--end", &options.end, &END_NAMES)?;
        let duration = find_named_column(reader.header(), &["duration"]);
        let is_incomplete =
            !start.is_empty() && options.time.is_empty() && end.is_empty() && duration.is_none();
        let start = if start.is_empty() { find_time_columns(reader)? } else { start };
        if start.is_empty() || is_incomplete {
            return Err(
                ErrorKind::NoSpanColumns(reader.format_columns()).on_line(reader.header_line())
            );
        }
        let mut start = TimeColumn::detect(reader, start, time, default_zone)?;
        let end = match duration {
            _ if !end.is_empty() => {
                let mut end = TimeColumn::detect(reader, end, time, default_zone)?;
                let date_order = start.format.date_order.or(end.format.date_order);
                (start.format.date_order, end.format.date_order) = (date_order, date_order);
                SpanEnd::Time(end)
            }
            Some(column) => {
                let unit = find_unit_in_name(&reader.header()[column]);
                SpanEnd::Duration {
                    column,
                    unit: unit.or(start.format.unit).unwrap_or(TimeUnit::S),
                }
            }
            None => SpanEnd::None,
        };
        Ok(Self { start, end, open_ended: RowCounter::default() })
    }

    pub fn parse(&mut self, record: &Record) -> Result<(Timestamp, Timestamp), Error> {
        let start = parse_unambiguous(&self.start, record)?;
        let end = match &self.end {
            SpanEnd::None => start,
            SpanEnd::Time(end)
                if end.columns.last().is_some_and(|&column| record.text(column).is_empty()) =>
            {
                self.open_ended.add(record.line);
                start
            }
            SpanEnd::Time(end) => match parse_unambiguous(end, record)? {
                // With one date for both times of day, an earlier end is on the next day.
                time if time < start && end.columns[0] == self.start.columns[0] => {
                    add_day(time, &end.format.zone)
                }
                time if time < start => {
                    let [start, end] =
                        [&self.start, end].map(|column| column.join_cells(record).into());
                    return Err(ErrorKind::BackwardSpan { start, end }.on_line(record.line));
                }
                time => time,
            },
            &SpanEnd::Duration { column, unit } => {
                let text = record.text(column);
                let end = parse_duration(text, unit)
                    .and_then(|duration| start.checked_add(duration).ok());
                end.ok_or_else(|| record.build_error(column, TimeError::Malformed(text.into())))?
            }
        };
        Ok((start, end))
    }

    /// Applies the conventions that depend on all of `spans`, and reports them.
    pub fn finish(&self, spans: &mut [LabelSpan]) -> Vec<Note> {
        let mut notes = Vec::from_iter(self.start.note.clone());
        notes.extend(self.open_ended.describe("no end, so it labels one round").map(Note::Assumed));
        match &self.end {
            SpanEnd::Time(end) if end.kind == TimeKind::Date => {
                // A span from a date to the same date shows that the end dates are inclusive.
                let is_inclusive = spans.iter().any(|span| span.start == span.end);
                for span in spans.iter_mut().filter(|_| is_inclusive) {
                    span.end = add_day(span.end, &end.format.zone);
                }
                let verb = if is_inclusive { "includes" } else { "excludes" };
                notes.push(Note::Assumed(format!("a span {verb} the day in `{}`", end.name)));
            }
            SpanEnd::None => notes.push(Note::Assumed(
                "each row labels one round, since no column is an end; otherwise pass --end".into(),
            )),
            _ => {}
        }
        notes
    }

    pub fn list_roles(&self) -> Vec<(&'static str, Vec<usize>)> {
        let start = self.start.columns.clone();
        match &self.end {
            SpanEnd::None => vec![("time", start)],
            SpanEnd::Time(end) => vec![("start", start), ("end", end.columns.clone())],
            SpanEnd::Duration { column, .. } => vec![("start", start), ("duration", vec![*column])],
        }
    }
}

fn parse_unambiguous(column: &TimeColumn, record: &Record) -> Result<Timestamp, Error> {
    match column.parse(record)? {
        ParsedTime { later: None, time, .. } => Ok(time),
        _ => {
            Err(column
                .build_error(record, TimeError::RepeatedHour(column.join_cells(record).into())))
        }
    }
}

/// Parses `10m`, `00:10:00`, or a number of `unit`.
fn parse_duration(text: &str, unit: TimeUnit) -> Option<SignedDuration> {
    let duration = match text.parse() {
        Ok(HumanDuration(duration)) => duration.try_into().ok()?,
        Err(_) => TimeFormat { unit: Some(unit), ..TimeFormat::default() }
            .parse_any(text)
            .ok()?
            .time
            .as_duration(),
    };
    Some(duration).filter(|duration| !duration.is_negative())
}

fn add_day(time: Timestamp, zone: &TimeZone) -> Timestamp {
    time.to_zoned_datetime(zone.clone()).saturating_add(1.day()).timestamp()
}
