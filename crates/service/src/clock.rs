//! The clock that a daemon passes to its state machine. Demos and tests can accelerate it.

use std::future::pending;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::settings::Error;

const MAX_SPEED: f64 = 100_000.0;

/// The `[clock]` table. The time is `start + (wall - start) * speed`, so daemons that share these
/// settings agree on it regardless of when each was started.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Clock seconds per real second.
    pub speed: f64,
    /// The time at which this clock equals the system clock.
    pub start: Option<Timestamp>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { speed: 1.0, start: None }
    }
}

impl Settings {
    /// Checks that `speed` is in range, and that an accelerated clock has a `start`.
    pub fn validate(&self) -> Result<(), Error> {
        let speed = self.speed;
        if !(1.0..=MAX_SPEED).contains(&speed) {
            let message = format!("expected a value from 1 to {MAX_SPEED}, got {speed}");
            return Err(Error::new("clock.speed", message));
        }
        if speed > 1.0 && self.start.is_none() {
            let message = "required when `clock.speed` is above 1; set it on every daemon to the \
                           same current time, such as \"2030-01-31T12:00:00Z\"";
            return Err(Error::new("clock.start", message));
        }
        Ok(())
    }
}

/// A clock whose times are durations since the Unix epoch.
#[derive(Clone, Debug)]
pub struct Clock {
    speed: f64,
    start: Duration,
    created_at: Instant,
    /// The clock's time at `created_at`.
    initial_time: Duration,
}

impl Clock {
    /// Returns a clock whose initial time is [`wall_time`](Self::wall_time).
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        settings.validate()?;
        let speed = settings.speed;
        let start = settings.start.unwrap_or_default().as_duration().try_into().unwrap_or_default();
        let mut clock =
            Self { speed, start, created_at: Instant::now(), initial_time: Duration::ZERO };
        clock.initial_time = clock.wall_time();
        Ok(clock)
    }

    /// Returns the monotonic time, which steps of the system clock do not affect.
    pub fn now(&self) -> Duration {
        self.initial_time + self.created_at.elapsed().mul_f64(self.speed)
    }

    /// Returns the time derived from the system clock, which may step in either direction.
    pub fn wall_time(&self) -> Duration {
        self.scale_time(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default())
    }

    /// Waits until [`now`](Self::now) has reached `time`, or forever if `time` is `None`.
    pub async fn sleep_until(&self, time: Option<Duration>) {
        let Some(time) = time else { return pending().await };
        while let Some(remaining) =
            time.checked_sub(self.now()).filter(|remaining| !remaining.is_zero())
        {
            sleep(remaining.div_f64(self.speed)).await;
        }
    }

    fn scale_time(&self, real: Duration) -> Duration {
        match real.checked_sub(self.start) {
            Some(elapsed) => real + elapsed.mul_f64(self.speed - 1.0),
            None => real.saturating_sub((self.start - real).mul_f64(self.speed - 1.0)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accelerated_clock_scales_from_start() {
        let start = Timestamp::from_second(1_000).ok();
        let clock = Clock::new(&Settings { speed: 60.0, start }).unwrap();
        let times = [999, 1_000, 1_002].map(|real| clock.scale_time(Duration::from_secs(real)));
        assert_eq!(times, [940, 1_000, 1_120].map(Duration::from_secs));
    }

    #[test]
    fn invalid_speed_is_rejected() {
        for (speed, key) in [(0.0, "clock.speed"), (f64::NAN, "clock.speed"), (2.0, "clock.start")]
        {
            let error = Clock::new(&Settings { speed, start: None }).unwrap_err();
            assert!(error.to_string().starts_with(key), "{error}");
        }
    }
}
