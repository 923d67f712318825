//! The rule by which exactly repeated readings indicate a stuck sensor.

use serde::{Deserialize, Serialize};

/// The number of changes that is needed to estimate how often a device repeats a slice.
const MIN_CHANGE_COUNT: u64 = 30;

/// How often a device's slice has equalled its predecessor, excluding the current run of repeats.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RepeatStatistics {
    #[serde(rename = "changes")]
    change_count: u64,
    #[serde(rename = "repeats")]
    repeat_count: u64,
}

impl RepeatStatistics {
    /// The number of consecutive repeats that can indicate a stuck sensor.
    pub const STUCK_RUN_LENGTH: u32 = 8;

    /// Records a change that ended a run of `repeat_count` repeats.
    pub fn record_run(&mut self, repeat_count: u32) {
        // The cap keeps one past fault from making repeats look normal.
        self.repeat_count += u64::from(repeat_count.min(Self::STUCK_RUN_LENGTH));
        self.change_count += 1;
    }

    /// Whether a current run of `repeat_count` repeats indicates a stuck sensor. It never does for a
    /// device that often repeats a slice, such as a door contact.
    pub fn is_stuck(&self, repeat_count: u32) -> bool {
        repeat_count >= Self::STUCK_RUN_LENGTH
            && self.change_count >= MIN_CHANGE_COUNT.max(10 * self.repeat_count)
    }
}
