//! Parses one time in any common format. An ambiguous time is an error.

use jiff::civil::{Date, DateTime, Time};
use jiff::fmt::strtime::BrokenDownTime;
use jiff::fmt::temporal::Pieces;
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use jiff::{SignedDuration, Timestamp};

use crate::number::{Decimal, Notation, POWERS_OF_TEN};

/// A time before this Unix time (March 1973) counts from an unknown start, such as a boot.
const MIN_DATED_SECONDS: i64 = 100_000_000;
/// The spreadsheet serial day of 1970-01-01.
const UNIX_EPOCH_SERIAL_DAY: f64 = 25_569.0;

const UNAMBIGUOUS_DATE_FORMATS: &[&str] = &[
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d %b %Y",
    "%d %B %Y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%b %d, %Y",
    "%B %d, %Y",
    "%b %d %Y",
    "%a, %d %b %Y",
];
const TIME_OF_DAY_FORMATS: &[&str] =
    &["%I:%M:%S%.f %p", "%I:%M %p", "%H:%M:%S%.f", "%H.%M.%S%.f", "%H-%M-%S", "%H:%M"];

/// The order of the parts in a date such as `01/02/03`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum DateOrder {
    /// Day, month, year
    Dmy,
    /// Month, day, year
    Mdy,
    /// Year, month, day
    Ymd,
}

impl DateOrder {
    pub(crate) const ALL: [Self; 3] = [Self::Dmy, Self::Mdy, Self::Ymd];

    /// The formats in common use. For example, dots are not used with the month first.
    fn formats(self) -> &'static [&'static str] {
        match self {
            Self::Dmy => &["%d/%m/%Y", "%d-%m-%Y", "%d.%m.%Y", "%d/%m/%y", "%d-%m-%y", "%d.%m.%y"],
            Self::Mdy => &["%m/%d/%Y", "%m-%d-%Y", "%m/%d/%y", "%m-%d-%y"],
            Self::Ymd => &["%y-%m-%d", "%y/%m/%d"],
        }
    }
}

/// The unit of a time that is a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum TimeUnit {
    /// Seconds
    S,
    /// Milliseconds
    Ms,
    /// Microseconds
    Us,
    /// Nanoseconds
    Ns,
    /// Spreadsheet serial days
    Days,
}

impl TimeUnit {
    /// Returns the unit in which `count` is a Unix time after 1973, or seconds if it is smaller.
    pub(crate) fn from_magnitude(count: f64) -> Self {
        match count {
            ..1e11 => Self::S,
            ..1e14 => Self::Ms,
            ..1e17 => Self::Us,
            _ => Self::Ns,
        }
    }

    /// The base-10 logarithm of the unit in nanoseconds, if that is an integer.
    pub(crate) fn exponent(self) -> Option<usize> {
        match self {
            Self::S => Some(9),
            Self::Ms => Some(6),
            Self::Us => Some(3),
            Self::Ns => Some(0),
            Self::Days => None,
        }
    }

    /// Converts `count` to nanoseconds, if the result is exact and in range.
    #[inline]
    pub(crate) fn to_exact_nanos(self, count: Decimal) -> Option<i64> {
        count.mantissa.checked_mul(POWERS_OF_TEN[self.exponent()?.checked_sub(count.scale)?])
    }

    /// Converts `count` to a time. An `f64` resolves a present-day time to a microsecond, or in
    /// serial days to a millisecond, so the result is rounded to that precision.
    fn to_timestamp(self, count: f64) -> Option<Timestamp> {
        let micros = match self.exponent() {
            Some(exponent) => count * POWERS_OF_TEN[exponent] as f64 / 1e3,
            None => ((count - UNIX_EPOCH_SERIAL_DAY) * 864e5).round() * 1e3,
        };
        Timestamp::UNIX_EPOCH.checked_add(SignedDuration::from_micros(micros.round() as i64)).ok()
    }
}

/// The reason that text is not a time.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum TimeError {
    #[error("`{0}` is not a time; expected a format like 2026-01-31 18:00:00, or Unix time")]
    Malformed(String),
    #[error("`{0}` has no date")]
    Undated(String),
    #[error("`{0}` could be two different dates; pass --date-order dmy, mdy or ymd")]
    AmbiguousDate(String),
    #[error("`{0}` could be seconds or a spreadsheet's date; pass --time-unit s or days")]
    AmbiguousUnit(String),
    #[error("`{0}` occurs twice, because summer time ends; append its offset, such as +01:00")]
    RepeatedHour(String),
    #[error("`{0}` ends in a zone abbreviation; pass its --timezone, such as Europe/Berlin")]
    ZoneAbbreviation(String),
    #[error("`{0}` is not a time zone; expected a name such as Europe/Berlin, +01:00 or local")]
    UnknownZone(String),
}

/// How a time was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeKind {
    /// A number: Unix time, or time since an unknown start.
    Count,
    /// A time of day with no date.
    TimeOfDay,
    /// A date with no time of day.
    Date,
    /// A date and time with no offset.
    Local,
    /// A date and time with an offset.
    Absolute,
}

/// The result of [`TimeFormat::parse_any`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ParsedTime {
    /// The time. One with no date counts from the Unix epoch.
    pub time: Timestamp,
    /// The second occurrence of a local time in the hour that repeats when summer time ends.
    pub later: Option<Timestamp>,
    /// How it was written.
    pub kind: TimeKind,
}

impl ParsedTime {
    fn new(time: Timestamp, kind: TimeKind) -> Self {
        Self { time, later: None, kind }
    }

    /// Whether this is a calendar time, as opposed to time since an unknown start.
    pub fn is_dated(&self) -> bool {
        match self.kind {
            TimeKind::Count => self.time.as_second() >= MIN_DATED_SECONDS,
            kind => kind != TimeKind::TimeOfDay,
        }
    }
}

/// The settings that resolve ambiguous times.
#[derive(Clone, Debug, PartialEq)]
pub struct TimeFormat {
    /// If `None`, a date that differs between orders is an error.
    pub date_order: Option<DateOrder>,
    /// If `None`, the magnitude of a number determines its unit.
    pub unit: Option<TimeUnit>,
    /// The zone of a time with no offset. The default is UTC.
    pub zone: TimeZone,
}

impl Default for TimeFormat {
    fn default() -> Self {
        Self { date_order: None, unit: None, zone: TimeZone::UTC }
    }
}

/// Parses a time with the default [`TimeFormat`].
///
/// ```
/// # use reticent_signal::parse_time;
/// assert_eq!(parse_time("31/01/2026 6:00 PM"), parse_time("1769882400000"));
/// assert!(parse_time("01/02/2026").is_err());
/// ```
pub fn parse_time(text: &str) -> Result<Timestamp, TimeError> {
    TimeFormat::default().parse(text)
}

/// Parses an IANA zone name, an offset such as `+01:00`, or `local` for the system's zone.
pub fn parse_time_zone(text: &str) -> Result<TimeZone, TimeError> {
    match parse_offset(text) {
        Some(offset) => Ok(offset.to_time_zone()),
        None if text == "local" => Ok(TimeZone::system()),
        None => TimeZone::get(text).map_err(|_| TimeError::UnknownZone(text.into())),
    }
}

/// A date and time, and the text that follows them.
struct CivilTime<'a> {
    datetime: DateTime,
    has_time_of_day: bool,
    suffix: &'a str,
}

impl TimeFormat {
    /// Parses an unambiguous calendar time: a date with an optional time and offset, or Unix time.
    pub fn parse(&self, text: &str) -> Result<Timestamp, TimeError> {
        match self.parse_any(text)? {
            parsed if !parsed.is_dated() => Err(TimeError::Undated(text.into())),
            ParsedTime { later: Some(_), .. } => Err(TimeError::RepeatedHour(text.into())),
            parsed => Ok(parsed.time),
        }
    }

    /// Like [`parse`](Self::parse), but also accepts a time with no date, such as `12.5` or
    /// `18:00:00`, and a local time that occurs twice.
    pub fn parse_any(&self, text: &str) -> Result<ParsedTime, TimeError> {
        let text = text.trim();
        if let Some(parsed) = self.parse_iso(text).or_else(|| self.parse_count(text)) {
            return Ok(parsed);
        }
        let civil =
            self.parse_serial_day(text).or_else(|| parse_civil(text, UNAMBIGUOUS_DATE_FORMATS));
        if let Some(civil) = civil {
            return self.resolve_zone(&civil, text);
        }
        let orders = self.date_order.as_ref().map_or(&DateOrder::ALL[..], std::slice::from_ref);
        let mut candidates = orders.iter().filter_map(|order| parse_civil(text, order.formats()));
        match candidates.next() {
            Some(civil) if candidates.all(|other| other.datetime == civil.datetime) => {
                self.resolve_zone(&civil, text)
            }
            Some(_) => Err(TimeError::AmbiguousDate(text.into())),
            None => parse_undated(text).ok_or_else(|| TimeError::Malformed(text.into())),
        }
    }

    /// Parses an ISO 8601 date and time. This is the fast path for text.
    fn parse_iso(&self, text: &str) -> Option<ParsedTime> {
        let has_time = text.bytes().any(|byte| matches!(byte, b':' | b'T'));
        let pieces = has_time.then(|| Pieces::parse(text).ok())??;
        let datetime = pieces.date().to_datetime(pieces.time()?);
        match (pieces.to_numeric_offset(), pieces.to_time_zone().ok()?) {
            (Some(offset), _) => to_absolute(datetime, offset),
            (None, zone) => {
                to_local(datetime, zone.as_ref().unwrap_or(&self.zone), TimeKind::Local)
            }
        }
    }

    fn parse_count(&self, text: &str) -> Option<ParsedTime> {
        let count = parse_number(text)?;
        if self.unit.is_none()
            && let Some(datetime) = parse_compact(text)
        {
            let kind = if text.len() == 8 { TimeKind::Date } else { TimeKind::Local };
            return to_local(datetime, &self.zone, kind);
        }
        let unit = self.unit.unwrap_or(TimeUnit::from_magnitude(count));
        let nanos = Decimal::parse(text, b'.').and_then(|count| unit.to_exact_nanos(count));
        let exact = nanos.and_then(|nanos| Timestamp::from_nanosecond(nanos.into()).ok());
        let time = exact.or_else(|| unit.to_timestamp(count))?;
        match unit {
            TimeUnit::Days => to_local(Offset::UTC.to_datetime(time), &self.zone, TimeKind::Local),
            _ => Some(ParsedTime::new(time, TimeKind::Count)),
        }
    }

    /// Parses a serial day followed by a time of day, or by a fraction of a day: `46082 06:00`.
    fn parse_serial_day<'a>(&self, text: &'a str) -> Option<CivilTime<'a>> {
        let unit = self.unit.filter(|&unit| unit == TimeUnit::Days)?;
        let (day, time_of_day) = text.split_once(' ')?;
        let fraction = parse_number(time_of_day).filter(|fraction| (0.0..=1.0).contains(fraction));
        let time = unit.to_timestamp(parse_number(day)? + fraction.unwrap_or(0.0))?;
        let datetime = Offset::UTC.to_datetime(time);
        match fraction {
            Some(_) => Some(CivilTime { datetime, has_time_of_day: true, suffix: "" }),
            None => parse_time_of_day(datetime.date(), time_of_day),
        }
    }

    /// Applies the offset or zone abbreviation after `civil`, or else the default zone.
    fn resolve_zone(&self, civil: &CivilTime, text: &str) -> Result<ParsedTime, TimeError> {
        let malformed = || TimeError::Malformed(text.into());
        if let Some(offset) = parse_offset(civil.suffix) {
            return to_absolute(civil.datetime, offset).ok_or_else(malformed);
        }
        let kind = if civil.has_time_of_day { TimeKind::Local } else { TimeKind::Date };
        let local = to_local(civil.datetime, &self.zone, kind).ok_or_else(malformed)?;
        if civil.suffix.is_empty() {
            return Ok(local);
        }
        let has_suffix =
            |time: &Timestamp| self.zone.to_offset_info(*time).abbreviation() == civil.suffix;
        match [Some(local.time), local.later].into_iter().flatten().find(has_suffix) {
            Some(time) => Ok(ParsedTime::new(time, TimeKind::Absolute)),
            None if civil.suffix.bytes().all(|byte| byte.is_ascii_uppercase()) => {
                Err(TimeError::ZoneAbbreviation(text.into()))
            }
            None => Err(malformed()),
        }
    }
}

fn to_absolute(datetime: DateTime, offset: Offset) -> Option<ParsedTime> {
    Some(ParsedTime::new(offset.to_timestamp(datetime).ok()?, TimeKind::Absolute))
}

fn to_local(datetime: DateTime, zone: &TimeZone, kind: TimeKind) -> Option<ParsedTime> {
    let ambiguous = zone.to_ambiguous_timestamp(datetime);
    let is_repeated = matches!(ambiguous.offset(), AmbiguousOffset::Fold { .. });
    let later = is_repeated.then(|| ambiguous.later().ok()).flatten();
    Some(ParsedTime { time: ambiguous.compatible().ok()?, later, kind })
}

pub(crate) fn parse_number(text: &str) -> Option<f64> {
    let notation = Notation::LikelyPoint;
    let general = || (!text.contains([':', '/'])).then(|| notation.parse(text).ok())?;
    notation.parse_plain(text).or_else(general)
}

/// Parses `20260131`, `202601311800` or `20260131180000`.
fn parse_compact(text: &str) -> Option<DateTime> {
    let is_compact = matches!(text.len(), 8 | 12 | 14) && text.starts_with("20");
    DateTime::strptime("%Y%m%d%H%M%S", is_compact.then(|| format!("{text:0<14}"))?).ok()
}

/// Parses a date in one of `date_formats`, with an optional time of day.
fn parse_civil<'a>(text: &'a str, date_formats: &[&str]) -> Option<CivilTime<'a>> {
    date_formats.iter().find_map(|format| {
        let (parts, rest) = parse_prefix(format, text)?;
        // `%Y` would parse the `10` of `10/03/04` as a year.
        let date = parts.to_date().ok().filter(|date| date.year() >= 1900)?;
        if rest.is_empty() {
            return Some(CivilTime { datetime: date.into(), has_time_of_day: false, suffix: "" });
        }
        parse_time_of_day(date, rest.strip_prefix(['T', ' ', ',', '_'])?.trim_start())
    })
}

/// Parses a time of day on `date`. `24:00` is midnight at the end of `date`.
fn parse_time_of_day(date: Date, text: &str) -> Option<CivilTime<'_>> {
    let (datetime, suffix) =
        match text.strip_prefix("24").filter(|rest| rest.starts_with([':', '.'])) {
            Some(rest) => (date.tomorrow().ok()?.into(), rest.trim_start_matches([':', '.', '0'])),
            None => {
                let (parts, rest) =
                    TIME_OF_DAY_FORMATS.iter().find_map(|format| parse_prefix(format, text))?;
                let time: Time = parts.to_time().ok()?;
                (date.to_datetime(time), rest)
            }
        };
    Some(CivilTime { datetime, has_time_of_day: true, suffix: suffix.trim() })
}

fn parse_undated(text: &str) -> Option<ParsedTime> {
    let civil = parse_time_of_day(Date::constant(1970, 1, 1), text)?;
    let offset = if civil.suffix.is_empty() { Offset::UTC } else { parse_offset(civil.suffix)? };
    Some(ParsedTime::new(offset.to_timestamp(civil.datetime).ok()?, TimeKind::TimeOfDay))
}

/// Parses `Z`, `UTC`, `+01:00`, `-0500`, `+01`, `GMT-05:00` or `UTC+1`.
pub(crate) fn parse_offset(text: &str) -> Option<Offset> {
    if matches!(text, "Z" | "UTC" | "GMT") {
        return Some(Offset::UTC);
    }
    let text = text.strip_prefix("UTC").or(text.strip_prefix("GMT")).unwrap_or(text);
    let parse_with = |format| BrokenDownTime::parse(format, text).ok()?.offset();
    let parse_hours = || Offset::from_hours(text.parse().ok()?).ok();
    text.starts_with(['+', '-'])
        .then(|| ["%:z", "%z"].into_iter().find_map(parse_with).or_else(parse_hours))?
}

fn parse_prefix<'a>(format: &str, text: &'a str) -> Option<(BrokenDownTime, &'a str)> {
    let (parts, length) = BrokenDownTime::parse_prefix(format, text).ok()?;
    Some((parts, text.get(length..)?))
}
