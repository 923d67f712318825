//! The state of one field: its last reading, its availability, and whether it has a value.

use std::time::Duration;

use reticent_signal::{HumanDuration, Sample};
use serde::{Deserialize, Serialize};

/// A field is reported as missing only after it has had no value for this long, and in this many
/// consecutive rounds.
const MISSING_TIMEOUT: Duration = Duration::from_secs(5);
const MIN_EMPTY_ROUNDS: u32 = 2;

/// The last reading of one field. An agent stores it, so that held values survive a restart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FieldState {
    /// The field's name.
    #[serde(rename = "name")]
    pub name: String,
    /// Identifies the input, topic and path that the reading came from.
    #[serde(rename = "origin")]
    pub origin: String,
    /// The last reading, if there has been one.
    #[serde(rename = "last_reading")]
    pub last_reading: Option<LastReading>,
    /// Whether the availability topic says that the sensor is offline.
    #[serde(rename = "is_offline")]
    pub is_offline: bool,
}

/// The latest reading of a field.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastReading {
    /// Its time on the fleet's clock.
    #[serde(rename = "time")]
    pub time: Duration,
    /// Its value, or `None` if the sensor stated that it has no value.
    #[serde(rename = "value")]
    pub value: Option<f64>,
}

impl FieldState {
    /// Formats the last reading and its age at `now`, such as `temp=21.5, 2s ago`.
    pub fn describe(&self, now: Duration) -> String {
        let (name, suffix) = (&self.name, if self.is_offline { " (offline)" } else { "" });
        let Some(LastReading { time, value }) = self.last_reading else {
            return format!("{name}: no reading{suffix}");
        };
        let age = HumanDuration(Duration::from_secs(now.saturating_sub(time).as_secs()));
        match value {
            Some(value) => format!("{name}={value}, {age} ago{suffix}"),
            None => format!("{name}: unavailable, {age} ago{suffix}"),
        }
    }

    /// The sample that the field holds for rounds with no reading.
    pub(crate) fn held_sample(&self) -> Option<Sample> {
        let LastReading { time, value } = self.last_reading?;
        Some(Sample { time, value: value? })
    }
}

/// Decides whether a field is missing, from which rounds had a value.
#[derive(Clone, Default)]
pub(crate) struct MissingDetector {
    empty_round_count: u32,
    /// The length of the previous run of empty rounds, so that a slow sensor is reported only once.
    previous_empty_round_count: u32,
    is_missing: bool,
}

impl MissingDetector {
    pub fn is_missing(&self) -> bool {
        self.is_missing
    }

    /// Records one closed round of `period`. Returns whether `is_missing` changed.
    pub fn record_round(&mut self, has_value: bool, period: Duration) -> bool {
        if has_value {
            self.previous_empty_round_count = std::mem::take(&mut self.empty_round_count);
        } else {
            self.empty_round_count = self.empty_round_count.saturating_add(1);
        }
        let is_missing = self.empty_round_count >= MIN_EMPTY_ROUNDS
            && self.empty_round_count / 2 > self.previous_empty_round_count
            && period.saturating_mul(self.empty_round_count) >= MISSING_TIMEOUT;
        std::mem::replace(&mut self.is_missing, is_missing) != is_missing
    }
}
