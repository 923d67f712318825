//! The in-memory buffers of rows and of rounds, and the limit on their total size.

use crate::error::{Error, ErrorKind};
use crate::limits::{MAX_ROWS, MAX_VALUES};
use crate::value::Value;

/// Counts the rows and values in all buffers of a recording.
#[derive(Clone, Copy, Default)]
pub(super) struct MemoryUsage {
    pub row_count: usize,
    pub value_count: usize,
}

impl MemoryUsage {
    /// Adds `row_count` rows of `width` values, or fails if that exceeds a limit.
    #[inline]
    pub fn reserve(&mut self, row_count: usize, width: usize) -> Result<(), Error> {
        self.row_count += row_count;
        self.value_count = self.value_count.saturating_add(row_count.saturating_mul(width));
        let is_within_limits = self.row_count <= MAX_ROWS && self.value_count <= MAX_VALUES;
        if is_within_limits { Ok(()) } else { Err(ErrorKind::TooLarge.into()) }
    }

    pub fn release(&mut self, row_count: usize, width: usize) {
        self.row_count -= row_count;
        self.value_count -= row_count * width;
    }
}

/// The time and origin of a buffered row.
#[derive(Clone, Copy)]
pub(super) struct RowInfo {
    /// Nanoseconds since the Unix epoch.
    pub time: i64,
    /// The index of the input file.
    pub file: u32,
    pub line: u32,
}

/// An error in a buffered row, whose file is known only by index.
pub(super) struct RowError {
    pub row: Option<RowInfo>,
    pub error: Error,
}

impl RowError {
    pub fn new(row: RowInfo, kind: ErrorKind) -> Self {
        Self { row: Some(row), error: kind.on_line(row.line.into()) }
    }
}

impl From<Error> for RowError {
    fn from(error: Error) -> Self {
        Self { row: None, error }
    }
}

/// Parsed rows, in full precision so that values near 1e9 keep their variance.
pub(super) struct RowBuffer {
    pub rows: Vec<RowInfo>,
    /// `width` values per row.
    pub values: Vec<Value>,
    pub width: usize,
}

impl RowBuffer {
    pub fn new(width: usize) -> Self {
        Self { rows: Vec::new(), values: Vec::new(), width }
    }

    #[inline]
    pub fn row_values(&self, index: usize) -> &[Value] {
        &self.values[index * self.width..][..self.width]
    }

    /// Keeps the rows at `indexes`, in that order.
    pub fn select(&mut self, indexes: &[usize]) {
        self.values = indexes.iter().flat_map(|&index| self.row_values(index)).copied().collect();
        self.rows = indexes.iter().map(|&index| self.rows[index]).collect();
    }

    pub fn remove_first(&mut self, row_count: usize) {
        self.rows.drain(..row_count);
        self.values.drain(..row_count * self.width);
    }
}

/// The finished rounds of one series.
#[derive(Default)]
pub(super) struct RoundBuffer {
    pub rounds: Vec<RoundInfo>,
    /// The same number of values per round: the features, followed by the outcomes.
    pub values: Vec<f32>,
}

#[derive(Clone, Copy)]
pub(super) struct RoundInfo {
    /// Nanoseconds since the Unix epoch.
    pub start: i64,
    /// False if the round has only held values.
    pub has_rows: bool,
    pub lost_samples: bool,
}
