//! Finds a file's time columns, and detects the unit, date order and zone that their rows share.

use std::borrow::Cow;
use std::io::Read;
use std::ops::{ControlFlow, Range};

use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::error::{Error, ErrorKind};
use crate::number::Decimal;
use crate::options::TimeOptions;
use crate::records::{Record, RecordReader};
use crate::summary::Note;
use crate::time::{
    DateOrder, ParsedTime, TimeError, TimeFormat, TimeKind, TimeUnit, parse_number, parse_offset,
};

/// The conventional names of a time column, in order of preference, as normalised by `split_name`.
const TIME_NAMES: [&str; 14] = [
    "time",
    "timestamp",
    "datetime",
    "timeutc",
    "unixtime",
    "epoch",
    "ts",
    "lastchanged",
    "lastupdated",
    "createdat",
    "millis",
    "micros",
    "at",
    "date",
];
const UNIT_NAMES: [(TimeUnit, &[&str]); 4] = [
    (TimeUnit::S, &["seconds", "s", "sec", "secs"]),
    (TimeUnit::Ms, &["milliseconds", "ms", "msec", "millis"]),
    (TimeUnit::Us, &["microseconds", "us", "µs", "μs", "usec", "micros"]),
    (TimeUnit::Ns, &["nanoseconds", "ns", "nsec", "nanos"]),
];
/// The spreadsheet serial days from 1982 to 2064, which are also plausible counts of seconds.
const SERIAL_DAYS: Range<f64> = 30_000.0..60_000.0;
/// A number is a Unix time if it is in this range of seconds in some unit: 1973 to 2103.
const UNIX_SECONDS: Range<f64> = 1e8..4.2e9;
/// A counter that is too large to be seconds is assumed to be below this many: 116 days.
const MAX_COUNTER_SECONDS: f64 = 1e7;
const SAMPLE_ROWS: usize = 256;

/// Parses the time of each row of one file, from one column or from a date and a time of day.
#[derive(Clone)]
pub(crate) struct TimeColumn {
    pub columns: Vec<usize>,
    pub name: String,
    pub format: TimeFormat,
    /// How a typical row's time is written.
    pub kind: TimeKind,
    pub is_dated: bool,
    /// What was assumed about the unit or the zone.
    pub note: Option<Note>,
}

/// Returns the words of `name` in lower case: `["start", "time", "ms"]` for `Start_Time (ms)`.
fn split_name(name: &str) -> impl Iterator<Item = String> {
    name.split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
}

fn parse_unit_name(word: &str) -> Option<TimeUnit> {
    UNIT_NAMES.iter().find(|(_, names)| names.contains(&word)).map(|&(unit, _)| unit)
}

/// Returns the time unit that a column `name` such as `Time (ms)` states.
pub(crate) fn find_unit_in_name(name: &str) -> Option<TimeUnit> {
    split_name(name).find_map(|word| parse_unit_name(&word))
}

/// Returns the first column that has one of `names`, ignoring case, punctuation, and a unit or a
/// remark after the name. A column named like `device.feature` never matches.
pub(crate) fn find_named_column(header: &[String], names: &[&str]) -> Option<usize> {
    let is_match = |column: &str, name: &str| {
        let stem = column.split(['(', '[', ',']).next().unwrap_or(column);
        let mut words = Vec::from_iter(split_name(stem));
        let has_unit_suffix = words.len() > 1;
        words.pop_if(|word| has_unit_suffix && parse_unit_name(word).is_some());
        !stem.contains('.') && words.concat() == name
    };
    let find_exact =
        |name: &str| header.iter().position(|column| column.eq_ignore_ascii_case(name));
    let find_similar = |name: &str| header.iter().position(|column| is_match(column, name));
    names.iter().find_map(|name| find_exact(name).or_else(|| find_similar(name)))
}

/// Returns the conventionally named time column, preceded by the `date` column if it needs one.
pub(crate) fn find_time_columns(reader: &mut RecordReader<impl Read>) -> Result<Vec<usize>, Error> {
    let column = find_named_column(reader.header(), &TIME_NAMES);
    column.map_or(Ok(Vec::new()), |column| prepend_date_column(reader, column))
}

/// Returns `column`, preceded by the `date` column if there is one and `column` is a time of day.
pub(crate) fn prepend_date_column(
    reader: &mut RecordReader<impl Read>,
    column: usize,
) -> Result<Vec<usize>, Error> {
    let mut is_time_of_day = false;
    reader.peek(|record| {
        let text = record.text(column);
        let parsed = TimeFormat::default().parse_any(text);
        is_time_of_day = parsed.is_ok_and(|parsed| parsed.kind == TimeKind::TimeOfDay)
            || parse_number(text).is_some_and(|fraction| fraction < 1.0)
                && text.contains(['.', ',']);
        ControlFlow::Break(())
    })?;
    let date = find_named_column(reader.header(), &["date", "day"]);
    Ok(date.filter(|&date| is_time_of_day && date != column).into_iter().chain([column]).collect())
}

impl TimeColumn {
    /// Detects the format of `columns`, which must not be empty, by looking ahead in `reader`.
    /// `default_zone` applies if neither `options` nor the header gives a zone.
    pub fn detect(
        reader: &mut RecordReader<impl Read>,
        columns: Vec<usize>,
        options: &TimeOptions,
        default_zone: &TimeZone,
    ) -> Result<Self, Error> {
        let name =
            Vec::from_iter(columns.iter().map(|&column| &*reader.header()[column])).join(", ");
        let description = format!("{name} {}", reader.unit(columns[0]).unwrap_or_default());
        let header_zone = description.split([' ', ',', '(', ')', '[', ']']).find_map(parse_offset);
        let stated_zone =
            options.timezone.clone().or(header_zone.map(|offset| offset.to_time_zone()));
        let format = TimeFormat {
            date_order: options.date_order,
            unit: options.time_unit,
            zone: stated_zone.clone().unwrap_or(default_zone.clone()),
        };
        let mut column =
            Self { columns, name, format, kind: TimeKind::Count, is_dated: false, note: None };
        if options.date_order.is_none() {
            column.format.date_order = column.detect_date_order(reader)?;
        }
        let mut samples = Vec::new();
        reader.peek(|record| {
            samples.push((record.line, column.join_cells(record).into_owned()));
            if samples.len() < SAMPLE_ROWS {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        })?;
        if options.time_unit.is_none() {
            column.detect_unit(&samples, find_unit_in_name(&description))?;
        }
        let parsed = samples.iter().filter_map(|(_, text)| column.format.parse_any(text).ok());
        // The latest sample is typical even if the first rows were logged before the clock was set.
        if let Some(typical) = parsed.max_by_key(|parsed| parsed.time) {
            (column.kind, column.is_dated) = (typical.kind, typical.is_dated());
        }
        if matches!(column.kind, TimeKind::Local | TimeKind::Date) && stated_zone.is_none() {
            let zone = default_zone.iana_name().unwrap_or("the system's zone");
            let text = format!("times with no offset are in {zone}; otherwise pass --timezone");
            column.note = Some(Note::Assumed(text));
        }
        Ok(column)
    }

    /// Looks ahead until only one date order can parse all rows, such as at `31/01/2026`.
    fn detect_date_order(
        &self,
        reader: &mut RecordReader<impl Read>,
    ) -> Result<Option<DateOrder>, Error> {
        let (mut orders, mut previous_date) = (DateOrder::ALL.to_vec(), String::new());
        reader.peek(|record| {
            let text = self.join_cells(record);
            let date = text.split([' ', 'T']).next().unwrap_or_default();
            if date == previous_date {
                return ControlFlow::Continue(());
            }
            date.clone_into(&mut previous_date);
            let is_valid = |order: &DateOrder| {
                let format = TimeFormat { date_order: Some(*order), ..self.format.clone() };
                !matches!(format.parse_any(&text), Err(TimeError::Malformed(_)))
            };
            let valid_orders = Vec::from_iter(orders.iter().copied().filter(is_valid));
            let is_order_independent = valid_orders.len() == DateOrder::ALL.len()
                && date.split(['/', '-']).next().is_none_or(|part| part.len() > 2 || part == date);
            if valid_orders.is_empty() || is_order_independent {
                return ControlFlow::Break(());
            }
            orders = valid_orders;
            if orders.len() > 1 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        Ok(if let [order] = orders[..] { Some(order) } else { None })
    }

    /// Sets the unit of a numeric column from its header, or else from its magnitude.
    fn detect_unit(
        &mut self,
        samples: &[(u64, String)],
        header_unit: Option<TimeUnit>,
    ) -> Result<(), Error> {
        let Some((line, first)) = samples.first() else { return Ok(()) };
        let is_serial_day = |text: &str| {
            let day = text.split(' ').next().unwrap_or(text).replace(',', ".");
            day.parse().is_ok_and(|day| SERIAL_DAYS.contains(&day))
        };
        if header_unit.is_none() && samples.iter().all(|(_, text)| is_serial_day(text)) {
            let error = ErrorKind::from(TimeError::AmbiguousUnit(first.clone()));
            return Err(error.on_line(*line).in_column(&self.name));
        }
        let is_count = |text: &&String| {
            !self.format.parse_any(text).is_ok_and(|parsed| parsed.kind != TimeKind::Count)
        };
        let counts = samples.iter().map(|(_, text)| text).filter(is_count);
        let mut counts = Vec::from_iter(counts.filter_map(|text| parse_number(text)));
        counts.sort_by(f64::total_cmp);
        // A counter can be mistaken for a compact date in some rows, but not in most.
        let Some(&count) = counts.last().filter(|_| 2 * counts.len() > samples.len()) else {
            return Ok(());
        };
        let to_seconds =
            |unit: TimeUnit| count * 10_f64.powi(unit.exponent().unwrap_or(0) as i32 - 9);
        let unix_unit = TimeUnit::from_magnitude(count);
        let (unit, description) = match header_unit {
            Some(unit) => (unit, "as its header says"),
            None if UNIX_SECONDS.contains(&to_seconds(unix_unit)) => (unix_unit, "of Unix time"),
            None if count < UNIX_SECONDS.start => (TimeUnit::S, "since an unknown start"),
            None => {
                let mut units = UNIT_NAMES.iter().map(|&(unit, _)| unit);
                let unit = units.find(|&unit| to_seconds(unit) < MAX_COUNTER_SECONDS);
                (unit.unwrap_or(TimeUnit::Ns), "since an unknown start")
            }
        };
        self.format.unit = Some(unit);
        self.note = UNIT_NAMES.iter().find(|(named, _)| *named == unit).map(|(_, names)| {
            let (column, unit) = (&self.name, names[0]);
            Note::Assumed(format!(
                "`{column}` counts {unit} {description}; otherwise pass --time-unit"
            ))
        });
        Ok(())
    }

    /// Returns the time as written, with the date and the time of day separated by a space.
    pub fn join_cells<'a>(&self, record: &Record<'a>) -> Cow<'a, str> {
        match &self.columns[..] {
            &[column] => record.text(column).into(),
            columns => {
                Vec::from_iter(columns.iter().map(|&column| record.text(column))).join(" ").into()
            }
        }
    }

    pub fn parse(&self, record: &Record) -> Result<ParsedTime, Error> {
        self.format
            .parse_any(&self.join_cells(record))
            .map_err(|error| self.build_error(record, error))
    }

    /// Returns the time in nanoseconds since the Unix epoch. A local time that occurs twice gives
    /// the first occurrence.
    #[inline]
    pub fn parse_nanos(&self, record: &Record) -> Result<i64, Error> {
        if let (&[column], Some(unit)) = (&self.columns[..], self.format.unit)
            && let Some(count) = Decimal::parse(record.text(column), b'.')
            && let Some(nanos) = unit.to_exact_nanos(count)
        {
            return Ok(nanos);
        }
        self.parse(record).map(|parsed| to_nanos(parsed.time))
    }

    pub fn build_error(&self, record: &Record, kind: impl Into<ErrorKind>) -> Error {
        kind.into().on_line(record.line).in_column(&self.name)
    }
}

/// Converts `time` to nanoseconds since the Unix epoch, saturating before 1678 and after 2262.
pub(crate) fn to_nanos(time: Timestamp) -> i64 {
    time.as_nanosecond().clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

pub(crate) fn from_nanos(nanos: i64) -> Timestamp {
    Timestamp::from_nanosecond(nanos.into()).expect("the range of a timestamp exceeds that of i64")
}

/// Formats the interval from `start` to `end`, as timestamps if `is_dated` and else as seconds.
pub(crate) fn format_interval(start: Timestamp, end: Timestamp, is_dated: bool) -> String {
    let format = |time: Timestamp| match is_dated {
        true => time.to_string(),
        false => format!("{}s", time.as_nanosecond() as f64 / 1e9),
    };
    format!("{} to {} ({:#})", format(start), format(end), end.duration_since(start))
}
