//! Exponential backoff with jitter.

use std::time::Duration;

/// The bounds of a retry delay that doubles with each consecutive failure.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    /// The delay for a `failure_count` of 0, before jitter.
    pub min: Duration,
    /// The upper bound of the delay.
    pub max: Duration,
}

impl Backoff {
    /// Returns `min * 2^failure_count`, capped at `max` and multiplied by a random factor from 0.5
    /// to 1. The jitter keeps a fleet from retrying in lockstep.
    pub fn compute_delay(&self, failure_count: u32) -> Duration {
        let delay = self.min.saturating_mul(2_u32.saturating_pow(failure_count)).min(self.max);
        delay.mul_f64(0.5 + 0.5 * fastrand::f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delay_doubles_up_to_max() {
        let backoff = Backoff { min: Duration::from_secs(1), max: Duration::from_secs(10) };
        for (failure_count, seconds) in [(0, 1), (1, 2), (3, 8), (4, 10), (u32::MAX, 10)] {
            let upper_bound = Duration::from_secs(seconds);
            let delay = backoff.compute_delay(failure_count);
            assert!((upper_bound / 2..=upper_bound).contains(&delay), "{failure_count}: {delay:?}");
        }
    }
}
