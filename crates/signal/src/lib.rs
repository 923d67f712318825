//! Converts text and readings to slices, with the same code for recordings and for live sources.
//!
//! - [`Recording::read`] joins one or more files into a [`Table`] with one row per round.
//! - [`LabelFile::read`] reads labelled time spans, and [`NumberReader`] reads rows of numbers.
//! - All three share one reader of delimited text and one set of [`TextOptions`]. Live sources
//!   share its [`ValueParser`] and [`TimeFormat`].
//! - [`Windows`] computes one slice per round from readings at any rate.

mod class;
mod duration;
mod error;
mod input;
mod label_file;
mod limits;
mod number;
mod number_reader;
mod options;
mod recording;
mod records;
mod summary;
mod table;
mod target;
mod text_columns;
mod time;
mod time_column;
mod value;
mod window;

pub use class::{ClassError, parse_class_name, validate_class_name};
pub use duration::{HumanDuration, InvalidDuration};
pub use error::{Error, ErrorKind};
pub use label_file::{LabelFile, LabelSpan, SpanLabel};
pub use limits::{
    MAX_CLASS_BYTES, MAX_CLASSES, MAX_COLUMNS, MAX_ROW_BYTES, MAX_ROWS, MAX_TARGET, MAX_VALUES,
};
pub use number::{DecimalMark, Notation, NumberError};
pub use number_reader::{NumberReader, NumberRow};
pub use options::{
    BackwardTime, ColumnOptions, DeviceGlobs, HeaderLine, RaggedRows, Scoped, TableOptions,
    TextOptions, TimeOptions, Word,
};
pub use recording::{Field, Recording};
pub use summary::TableSummary;
pub use table::{DeviceColumns, Outcomes, Split, Table};
pub use text_columns::{TextRow, read_text_columns};
pub use time::{
    DateOrder, ParsedTime, TimeError, TimeFormat, TimeKind, TimeUnit, parse_time, parse_time_zone,
};
pub use value::{Value, ValueParser};
pub use window::{
    Bands, Feature, InvalidFeature, LateReading, MAX_OPEN_ROUNDS, Sample, Slice, WindowConfig,
    Windows,
};
