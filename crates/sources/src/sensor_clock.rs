//! Maps a sensor's timestamps to the fleet's clock.
//!
//! A sensor's clock may count from boot, be in another time zone, or drift. Arrival time minus
//! timestamp is the clock's offset plus a non-negative delay, so the minimum recent difference
//! estimates the offset, as in NTP. Readings that arrive in a burst keep their original spacing.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

/// The minimum is taken over the current and the previous window, so that it follows drift.
const WINDOW: Duration = Duration::from_secs(5);
/// A timestamp that goes back by more than this indicates a reboot, or a clock that was set.
const RESET_THRESHOLD: SignedDuration = SignedDuration::from_secs(1);

#[derive(Default)]
pub struct SensorClock(Option<OffsetEstimate>);

#[derive(Clone, Copy)]
struct OffsetEstimate {
    latest_timestamp: Timestamp,
    window_start: Duration,
    /// The minimum difference since `window_start`.
    current_min: SignedDuration,
    /// The minimum in the previous window. It survives an outage, so a backlog keeps its age.
    previous_min: SignedDuration,
}

impl SensorClock {
    /// Returns the fleet's time for `timestamp`, which is never later than `arrival_time`.
    pub fn map_timestamp(&mut self, timestamp: Timestamp, arrival_time: Duration) -> Duration {
        let arrival = SignedDuration::try_from(arrival_time).unwrap_or(SignedDuration::MAX);
        let difference = arrival.saturating_sub(timestamp.as_duration());
        let initial = OffsetEstimate {
            latest_timestamp: timestamp,
            window_start: arrival_time,
            current_min: difference,
            previous_min: difference,
        };
        let estimate = match self
            .0
            .filter(|old| old.latest_timestamp.duration_since(timestamp) <= RESET_THRESHOLD)
        {
            None => initial,
            Some(old) if arrival_time.abs_diff(old.window_start) > WINDOW => {
                OffsetEstimate { previous_min: old.current_min, ..initial }
            }
            Some(old) => OffsetEstimate {
                latest_timestamp: timestamp,
                current_min: old.current_min.min(difference),
                ..old
            },
        };
        self.0 = Some(estimate);
        let delay = difference.saturating_sub(estimate.current_min.min(estimate.previous_min));
        arrival_time.saturating_sub(delay.unsigned_abs())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Maps pairs of timestamp and arrival time, in seconds.
    fn map_all<const N: usize>(readings: [(i64, u64); N]) -> [u64; N] {
        let mut clock = SensorClock::default();
        readings.map(|(timestamp, arrival_time)| {
            let timestamp = Timestamp::from_second(timestamp).unwrap();
            clock.map_timestamp(timestamp, Duration::from_secs(arrival_time)).as_secs()
        })
    }

    #[test]
    fn backlog_keeps_spacing_for_any_offset() {
        for start in [0, 1000, 4600] {
            let readings =
                [(start, 1000), (start + 1, 1030), (start + 2, 1030), (start + 30, 1030)];
            assert_eq!(map_all(readings), [1000, 1001, 1002, 1030]);
        }
    }

    #[test]
    fn sensor_reboot_resets_offset() {
        assert_eq!(map_all([(500, 1000), (0, 1003), (1, 1005)]), [1000, 1003, 1004]);
    }

    #[test]
    fn follows_steps_of_fleet_clock() {
        let times = map_all([(0, 1000), (1, 401), (2, 86_802), (8, 86_808)]);
        assert_eq!(times, [1000, 401, 402, 86_808]);
    }
}
