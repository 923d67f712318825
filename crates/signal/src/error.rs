//! Errors in input files, with their locations.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use crate::class::ClassError;
use crate::duration::HumanDuration;
use crate::limits::{MAX_HELD_ROUNDS, MAX_ROWS, MAX_TARGET, MAX_VALUES};
use crate::number::NumberError;
use crate::time::TimeError;

/// An [`ErrorKind`] and the known parts of its location.
#[derive(Debug, thiserror::Error)]
pub struct Error {
    /// The file that was being read.
    pub file: Option<PathBuf>,
    /// The line number, from 1.
    pub line: Option<u64>,
    /// The column's name, or its number if it has no name.
    pub column: Option<String>,
    /// The cause.
    pub kind: Box<ErrorKind>,
    /// Additional advice, displayed on its own line.
    pub hint: Option<String>,
}

impl Error {
    /// Sets the file, unless one is already set.
    pub(crate) fn in_file(self, path: &Path) -> Self {
        Self { file: self.file.or(Some(path.to_owned())), ..self }
    }

    /// Whether the cause is a cell that cannot be parsed, as a truncated one may be.
    pub(crate) fn is_in_cell(&self) -> bool {
        matches!(
            *self.kind,
            ErrorKind::Number(NumberError::Malformed(_) | NumberError::OtherUnit { .. })
                | ErrorKind::Time(TimeError::Malformed(_))
                | ErrorKind::Split(_)
        )
    }

    pub(crate) fn in_column(self, column: &str) -> Self {
        Self { column: Some(column.to_owned()), ..self }
    }
}

impl<K: Into<ErrorKind>> From<K> for Error {
    fn from(kind: K) -> Self {
        Self { file: None, line: None, column: None, kind: Box::new(kind.into()), hint: None }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = self.file.as_ref().map(|file| file.display().to_string());
        let line = self.line.map(|line| format!("line {line}"));
        let column = self.column.as_ref().map(|column| format!("column `{column}`"));
        let location = Vec::from_iter([file, line, column].into_iter().flatten());
        let location = if location.is_empty() { String::new() } else { location.join(", ") + ": " };
        // Cells are quoted in messages, and may contain terminal escape sequences.
        write!(f, "{}", escape_controls(&format!("{location}{}", self.kind)))?;
        self.hint.iter().try_for_each(|hint| write!(f, "\n{}", escape_controls(hint)))
    }
}

/// Replaces each control character in `text` with its Rust escape sequence.
pub(crate) fn escape_controls(text: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_debug().collect() } else { c.to_string() };
    text.chars().map(escape).collect()
}

/// The cause of an [`Error`]. A message names the option that resolves it, if there is one.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum ErrorKind {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("this is a binary file, such as a workbook or an archive; expected delimited text")]
    BinaryFile,
    #[error("the directory contains no .csv, .tsv, .txt, .dat or .log file, plain or gzipped")]
    EmptyDirectory,
    #[error("the row is longer than {0} bytes, or a quote is never closed")]
    RowTooLong(usize),
    #[error("a quote opens in this row and is not closed before the next row")]
    UnclosedQuote,
    #[error("{count} columns exceed the limit of {limit}")]
    TooManyColumns { count: usize, limit: usize },
    #[error(
        "the recording exceeds the limit of {MAX_ROWS} rows or {MAX_VALUES} values in memory; \
         pass a longer --period, which streams rows that are sorted oldest first"
    )]
    TooLarge,
    #[error(
        "expected {expected} cells in the row, but found {found}; to read the other rows, pass \
         --ragged-rows skip, or pad if only empty trailing cells are omitted"
    )]
    RowWidth { found: usize, expected: usize },
    #[error("the table has no rows")]
    NoRows,

    #[error(transparent)]
    Number(#[from] NumberError),
    #[error("the target {0:e} exceeds {MAX_TARGET:e}; if it marks a missing value, pass --missing")]
    TargetTooLarge(f64),
    #[error(transparent)]
    Class(#[from] ClassError),
    #[error("`{0}` is not a split; expected init, stream or test")]
    Split(String),

    #[error(transparent)]
    Time(#[from] TimeError),
    #[error(
        "the time is the same as on line {0}, and each row is one round; remove one of the two, \
         pass --period to aggregate rows, or pass --timezone if summer time ends here"
    )]
    DuplicateTime(u64),
    #[error(
        "the clock goes back by {0} here, so two runs of rows overlap in time. If summer time \
         ends here, pass --timezone, such as Europe/Berlin. If the clock was set, pass \
         --backward-time append. If the rows are only out of order, pass --backward-time sort"
    )]
    ClockStep(HumanDuration),
    #[error(
        "this row's value would be held for {0}, which exceeds the limit of {MAX_HELD_ROUNDS} \
         rounds; check its time, or pass --max-age or a longer --period"
    )]
    HeldTooLong(HumanDuration),
    #[error("the row belongs to a round that was already streamed; sort the rows oldest first")]
    LateRow,
    #[error("{0} needs the time of each row; name its column with --time")]
    NoTime(&'static str),
    #[error("{0} has dates and {1} has only elapsed times, so they cannot be joined by time")]
    MixedTimeKinds(String, String),
    #[error("the span ends at `{end}`, before it starts at `{start}`")]
    BackwardSpan { start: String, end: String },
    #[error(
        "expected a column `time`, or `from` and `to`; name others with --time, or with --start \
         and --end, from {0}"
    )]
    NoSpanColumns(String),
    #[error("none of its rows has a label")]
    NoLabels,
    #[error("no span overlaps the recording: the spans cover {spans}, and the rows {rows}")]
    DisjointSpans { spans: String, rows: String },

    #[error("{option} `{name}` matches no column; the columns are {columns}")]
    NoSuchColumn { option: &'static str, name: String, columns: String },
    #[error("two columns have this name")]
    DuplicateName,
    #[error("the column cannot be both {0} and {1}")]
    ConflictingRoles(String, String),
    #[error("no column is named `label` or `target`; choose one with --label or --target from {0}")]
    NoOutcome(String),
    #[error("there is both a label and a target; choose one with --label or --target")]
    TwoOutcomes,
    #[error(
        "no column is named like `device.feature`; assign columns with --device NAME=GLOB from {0}"
    )]
    NoDevices(String),
    #[error(
        "`{0}` cannot name a device, which takes 1 to 64 ASCII letters, digits, `_` or `-`; \
         choose a name with --device NAME=GLOB"
    )]
    DeviceName(String),
    #[error("{0}")]
    InvalidOption(String),
}

impl ErrorKind {
    pub(crate) fn on_line(self, line: u64) -> Error {
        Error { line: Some(line), ..self.into() }
    }
}
