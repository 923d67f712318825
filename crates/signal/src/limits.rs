//! Limits on input. Each is well above real use, and bounds memory or time.

/// The maximum length of a row, in bytes of UTF-8.
pub const MAX_ROW_BYTES: usize = 1 << 20;
/// The maximum number of columns in a file, or of keys in a long table.
pub const MAX_COLUMNS: usize = 1 << 14;
/// The maximum number of rows or rounds held in memory. Streamed rows do not count.
pub const MAX_ROWS: usize = 10_000_000;
/// The maximum number of values held in memory. Streamed values do not count.
pub const MAX_VALUES: usize = 1 << 26;
/// The maximum number of rounds for which a recording's value is held with no maximum age.
pub const MAX_HELD_ROUNDS: u64 = 1_000_000;
/// The maximum number of classes in a file, which is the maximum that a model supports.
pub const MAX_CLASSES: usize = 256;
/// The maximum length of a class name, in bytes.
pub const MAX_CLASS_BYTES: usize = 128;
/// The maximum magnitude of a target, whose square must not overflow an `f32` in training.
pub const MAX_TARGET: f64 = 1e15;

/// The limits on one row of a file.
#[derive(Clone, Copy)]
pub(crate) struct RowLimits {
    pub max_columns: usize,
    pub max_bytes: usize,
}

impl RowLimits {
    pub const DEFAULT: Self = Self { max_columns: MAX_COLUMNS, max_bytes: MAX_ROW_BYTES };
    /// NumPy's `savetxt` writes up to 26 bytes per value.
    const MAX_VALUE_BYTES: usize = 32;

    /// Raises the default limits to fit a row index and `value_count` numbers.
    pub fn for_value_count(value_count: usize) -> Self {
        let max_columns = MAX_COLUMNS.max(value_count.saturating_add(1));
        let max_bytes = MAX_ROW_BYTES.max(max_columns.saturating_mul(Self::MAX_VALUE_BYTES));
        Self { max_columns, max_bytes }
    }
}
