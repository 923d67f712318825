//! Detects whether the device clock is continuous with that of the previous run.
//!
//! The device clock is a steady clock that starts at the system time. Two runs share it if they are
//! in the same boot, and the system clock was not stepped between their starts.

use std::fs;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// `/proc/uptime` has a resolution of 10 ms, and is not read atomically with the system clock.
const TOLERANCE_SECONDS: f64 = 0.25;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Boot {
    #[serde(rename = "id")]
    id: String,
    /// The system time minus the uptime, in seconds since the Unix epoch.
    #[serde(rename = "began")]
    start_time: f64,
}

impl Boot {
    /// Returns `None` if `/proc` is inaccessible. Every start then counts as a reboot.
    pub fn read_current() -> Option<Self> {
        let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let uptime = fs::read_to_string("/proc/uptime").ok()?;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).ok()?.as_secs_f64();
        Some(Boot { id, start_time: now - uptime.split(' ').next()?.parse::<f64>().ok()? })
    }

    pub fn is_continuous_with(&self, previous: &Boot) -> bool {
        self.id == previous.id && (self.start_time - previous.start_time).abs() <= TOLERANCE_SECONDS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reboot_or_clock_step_breaks_continuity() {
        let previous = Boot { id: "a".into(), start_time: 1000.0 };
        let boots = [("a", 1000.01), ("a", 400.0), ("a", 87_400.0), ("b", 1000.0)];
        let results = boots.map(|(id, start_time)| {
            Boot { id: id.into(), start_time }.is_continuous_with(&previous)
        });
        assert_eq!(results, [true, false, false, false]);
    }
}
