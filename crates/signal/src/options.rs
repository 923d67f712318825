//! The options that describe input files. With the `clap` feature, they are command-line options.

use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use encoding_rs::Encoding;
use jiff::tz::TimeZone;

use crate::duration::HumanDuration;
use crate::number::DecimalMark;
use crate::time::{DateOrder, TimeUnit};
use crate::window::Feature;

/// How to read delimited text. Tables, label files and `infer` inputs share these options.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, long_about = None))]
pub struct TextOptions {
    /// A number or word that marks a missing value, such as -200 (repeatable)
    #[cfg_attr(feature = "clap", arg(long, value_name = "VALUE", allow_hyphen_values = true))]
    pub missing: Vec<String>,

    /// The number for a word, such as open=1,closed=0 (repeatable)
    #[cfg_attr(
        feature = "clap",
        arg(long = "word", value_name = "WORD=NUMBER", value_delimiter = ',')
    )]
    pub words: Vec<Word>,

    /// The decimal mark [default: detected]
    #[cfg_attr(feature = "clap", arg(long, value_name = "MARK"))]
    pub decimal: Option<DecimalMark>,

    /// The character between cells [default: detected]
    #[cfg_attr(feature = "clap", arg(long, value_name = "CHAR", value_parser = parse_separator))]
    pub separator: Option<u8>,

    /// The line number of the header, or none [default: detected]
    #[cfg_attr(feature = "clap", arg(long, value_name = "LINE"))]
    pub header: Option<HeaderLine>,

    /// The text encoding, such as windows-1252 [default: UTF-8, or that of the byte-order mark]
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME", value_parser = parse_encoding))]
    pub encoding: Option<&'static Encoding>,

    /// What to do with rows that have the wrong number of cells [default: stop with an error]
    #[cfg_attr(feature = "clap", arg(long, value_name = "ACTION"))]
    pub ragged_rows: Option<RaggedRows>,
}

/// How to read times. Tables and label files share these options.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, long_about = None))]
pub struct TimeOptions {
    /// The order of day, month and year [default: detected]
    #[cfg_attr(feature = "clap", arg(long, value_name = "ORDER"))]
    pub date_order: Option<DateOrder>,

    /// The unit of a time that is a number [default: from the header, or from its magnitude]
    #[cfg_attr(feature = "clap", arg(long, value_name = "UNIT"))]
    pub time_unit: Option<TimeUnit>,

    /// The zone of times with no offset: a name such as Europe/Berlin, an offset, or local
    #[cfg_attr(
        feature = "clap",
        arg(long, value_name = "ZONE", allow_hyphen_values = true),
        arg(value_parser = crate::time::parse_time_zone)
    )]
    pub timezone: Option<TimeZone>,
}

/// The columns of the time and of the outcome. Tables and label files share these options.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, long_about = None))]
pub struct ColumnOptions {
    /// The column of classes
    #[cfg_attr(feature = "clap", arg(long, value_name = "COLUMN", conflicts_with = "targets"))]
    pub label: Option<String>,

    /// A column of numbers to predict (repeatable)
    #[cfg_attr(feature = "clap", arg(long = "target", value_name = "COLUMN"))]
    pub targets: Vec<String>,

    /// The column of times, or the columns of the date and of the time of day
    #[cfg_attr(feature = "clap", arg(long, value_name = "COLUMN[,COLUMN]"))]
    pub time: Vec<String>,

    /// In a label file, the column of each span's start
    #[cfg_attr(feature = "clap", arg(long, value_name = "COLUMN[,COLUMN]"))]
    pub start: Vec<String>,

    /// In a label file, the column of each span's end
    #[cfg_attr(feature = "clap", arg(long, value_name = "COLUMN[,COLUMN]"))]
    pub end: Vec<String>,
}

/// How to read a recording. The default reads the columns `device.feature`, `label` or `target`,
/// `time` and `split`.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, long_about = None))]
pub struct TableOptions {
    /// A file of labelled time spans, as for `coordinator label --file`
    #[cfg_attr(feature = "clap", arg(long, value_name = "FILE"))]
    pub labels: Option<PathBuf>,

    /// The columns of the time and of the outcome.
    #[cfg_attr(feature = "clap", command(flatten))]
    pub columns: ColumnOptions,

    /// A device and its columns, such as 's1=S1_*' (repeatable)
    #[cfg_attr(feature = "clap", arg(long = "device", value_name = "NAME=GLOB[,GLOB]"))]
    pub devices: Vec<DeviceGlobs>,

    /// In a long table, the column that names each row's device or, with --value, its sensor
    #[cfg_attr(feature = "clap", arg(long, value_name = "COLUMN[,COLUMN]"))]
    pub key: Vec<String>,

    /// In a long table with one reading per row, the column of the reading
    #[cfg_attr(feature = "clap", arg(long, value_name = "COLUMN", requires = "key"))]
    pub value: Option<String>,

    /// Aggregate rows into rounds of this duration, such as 1s or 5m
    #[cfg_attr(feature = "clap", arg(long, value_name = "DURATION", value_parser = parse_period))]
    pub period: Option<Duration>,

    /// The features per round: last (default), mean, sd, min, max, rms, peak-to-peak, crest,
    /// skewness, kurtosis, band:LOW-HIGH, bands:N, envelope:LOW-HIGH, envelope:N, velocity.
    /// GLOB= limits them to matching devices or columns (repeatable)
    #[cfg_attr(
        feature = "clap",
        arg(long, value_name = "[GLOB=]LIST", requires = "period", value_parser = parse_features)
    )]
    pub features: Vec<Scoped<Vec<Feature>>>,

    /// How long a reading remains a column's last value (repeatable)
    #[cfg_attr(feature = "clap", arg(long, value_name = "[GLOB=]DURATION"))]
    pub max_age: Vec<Scoped<HumanDuration>>,

    /// The sampling rate, for spectral features and for detecting lost samples (repeatable)
    #[cfg_attr(feature = "clap", arg(long, value_name = "[GLOB=]HERTZ", requires = "period"))]
    pub rate: Vec<Scoped<f64>>,

    /// What to do where the time goes back [default: detected]
    #[cfg_attr(feature = "clap", arg(long, value_name = "ACTION"))]
    pub backward_time: Option<BackwardTime>,

    /// How to read times.
    #[cfg_attr(feature = "clap", command(flatten))]
    pub time: TimeOptions,

    /// How to read text.
    #[cfg_attr(feature = "clap", command(flatten))]
    pub text: TextOptions,
}

/// The action for a row with the wrong number of cells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum RaggedRows {
    /// Leave them out
    Skip,
    /// Treat omitted trailing cells as empty
    Pad,
}

/// The action where a row's time is before that of the previous row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum BackwardTime {
    /// The times are correct: sort the rows
    Sort,
    /// The clock was reset: shift later rows to follow the earlier ones
    Append,
}

/// The position of the header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeaderLine {
    /// There is no header.
    None,
    /// The header's line number, from 1.
    Number(usize),
}

impl FromStr for HeaderLine {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(number @ 1..) => Ok(Self::Number(number)),
            _ if text == "none" => Ok(Self::None),
            _ => Err("expected a line number from 1, or none".into()),
        }
    }
}

/// A word and its numeric value, written `WORD=NUMBER`.
#[derive(Clone, Debug, PartialEq)]
pub struct Word {
    /// The word, which is case-insensitive.
    pub text: String,
    /// Its value.
    pub number: f64,
}

impl FromStr for Word {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (word, number) = text.rsplit_once('=')?;
            let number = number.trim().parse().ok().filter(|&n: &f64| (n as f32).is_finite())?;
            Some(Self { text: word.trim().into(), number })
        };
        parse().ok_or_else(|| "expected WORD=NUMBER, such as open=1".into())
    }
}

/// A device and the patterns of its columns, written `NAME=GLOB[,GLOB]`.
#[derive(Clone, Debug, PartialEq)]
pub struct DeviceGlobs {
    /// The device's name.
    pub name: String,
    /// Column names or shell patterns, separated by commas and case-insensitive.
    pub globs: String,
}

impl FromStr for DeviceGlobs {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, globs) = text.split_once('=').ok_or("expected NAME=GLOB[,GLOB]")?;
        Ok(Self { name: name.into(), globs: globs.into() })
    }
}

/// An option value for all columns, or for some devices or columns, written `[GLOB=]VALUE`.
#[derive(Clone, Debug, PartialEq)]
pub struct Scoped<T> {
    /// Names or shell patterns of devices or columns, separated by commas. `None` matches all.
    pub globs: Option<String>,
    /// The value.
    pub value: T,
}

impl<T> Scoped<T> {
    fn parse_with<E: Display>(
        text: &str,
        parse_value: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Self, String> {
        let scoped = text.rsplit_once('=').map(|(globs, value)| (Some(globs.into()), value));
        let (globs, value) = scoped.unwrap_or((None, text));
        Ok(Self { globs, value: parse_value(value).map_err(|error| error.to_string())? })
    }
}

impl<T> From<T> for Scoped<T> {
    fn from(value: T) -> Self {
        Self { globs: None, value }
    }
}

impl<T: FromStr<Err: Display>> FromStr for Scoped<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse_with(text, str::parse)
    }
}

#[cfg(feature = "clap")]
fn parse_features(text: &str) -> Result<Scoped<Vec<Feature>>, String> {
    Scoped::parse_with(text, |list| list.split(',').map(str::parse::<Feature>).collect())
}

#[cfg(feature = "clap")]
fn parse_period(text: &str) -> Result<Duration, crate::duration::InvalidDuration> {
    text.parse().map(|HumanDuration(period)| period)
}

#[cfg(feature = "clap")]
fn parse_separator(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        &[separator] if separator != b'"' => Ok(separator),
        _ => Err("expected one ASCII character other than a quote, or tab"),
    }
}

#[cfg(feature = "clap")]
fn parse_encoding(text: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(text.as_bytes())
        .ok_or("expected an encoding such as utf-8, utf-16le, windows-1252 or shift_jis")
}
