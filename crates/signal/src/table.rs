//! A recording in memory: the slices of all devices and the outcome, with one row per round.

use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use ndarray::Array2;

use crate::error::ErrorKind;

/// A recording with at least one row and one device.
#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    /// The devices, in the order of their columns in `values`.
    pub devices: Vec<DeviceColumns>,
    /// One row per round, and one column per feature. NaN is a missing value.
    pub values: Array2<f32>,
    /// The class or targets of each row.
    pub outcomes: Outcomes,
    /// The round of each row. They start at 0 and increase strictly, by more than 1 at a gap.
    pub rounds: Vec<u64>,
    /// The duration of a round.
    pub period: Duration,
    /// The time of round 0, if the recording has dates.
    pub start: Option<Timestamp>,
    /// The split of each row.
    pub splits: Vec<Split>,
}

/// The columns of one device in a [`Table`].
#[derive(Clone, Debug, PartialEq)]
pub struct DeviceColumns {
    /// A valid [`Name`](reticent_protocol::Name).
    pub name: String,
    /// The name of each column.
    pub features: Vec<String>,
    /// The range of the columns in [`Table::values`].
    pub columns: Range<usize>,
}

/// The values to predict, by row.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcomes {
    /// The class of each row, if it is labelled.
    Classification(Vec<Option<Arc<str>>>),
    /// One or more numeric targets.
    Regression {
        /// The name of each target: `co` for the column `target.co`.
        names: Vec<String>,
        /// One row per round, and one column per target. NaN is a missing value.
        values: Array2<f32>,
    },
}

impl Outcomes {
    pub(crate) fn is_labelled(&self, row: usize) -> bool {
        match self {
            Self::Classification(classes) => classes[row].is_some(),
            Self::Regression { values, .. } => values.row(row).iter().any(|value| !value.is_nan()),
        }
    }
}

/// The use of a row in a replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Split {
    /// The row trains the initial model.
    Init,
    /// The row is replayed, in order.
    Stream,
    /// The row is only used for scoring.
    Test,
}

impl Split {
    pub(crate) const ALL: [Self; 3] = [Self::Init, Self::Stream, Self::Test];

    /// Returns the default splits of `row_count` rows: the first 10%, the next 70% and the last 20%.
    pub fn assign_defaults(row_count: usize) -> Vec<Self> {
        (0..row_count).map(|row| Self::from_rank(row, row_count)).collect()
    }

    pub(crate) fn from_rank(rank: usize, count: usize) -> Self {
        match rank * 10 / count {
            0 => Self::Init,
            1..8 => Self::Stream,
            _ => Self::Test,
        }
    }
}

impl FromStr for Split {
    type Err = ErrorKind;

    fn from_str(text: &str) -> Result<Self, ErrorKind> {
        let index =
            ["init", "stream", "test"].iter().position(|name| name.eq_ignore_ascii_case(text));
        index.map(|index| Self::ALL[index]).ok_or_else(|| ErrorKind::Split(text.into()))
    }
}
