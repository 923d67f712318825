//! A limit on one client's packet rate, by the generic cell rate algorithm.

use std::time::Duration;

use tokio::time::Instant;

/// A client may send the packets allowed for this duration without a pause.
const BURST_DURATION: Duration = Duration::from_secs(1);

pub struct RateLimiter {
    packet_interval: Duration,
    /// When the next packet would arrive if every packet had arrived at the allowed rate.
    theoretical_arrival: Instant,
}

impl RateLimiter {
    /// A `packets_per_second` of zero disables the limit.
    pub fn new(packets_per_second: u32, now: Instant) -> Self {
        let packet_interval = Duration::from_secs(1).checked_div(packets_per_second);
        Self { packet_interval: packet_interval.unwrap_or_default(), theoretical_arrival: now }
    }

    pub fn record_packet(&mut self, now: Instant) {
        self.theoretical_arrival = self.theoretical_arrival.max(now) + self.packet_interval;
    }

    /// Returns when the next packet may be handled, or `None` if it may be handled `now`.
    pub fn compute_resume_time(&self, now: Instant) -> Option<Instant> {
        (self.theoretical_arrival >= now + BURST_DURATION)
            .then(|| self.theoretical_arrival - BURST_DURATION + self.packet_interval)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the duration of 1,000 packets that are each sent as early as allowed.
    fn simulate_burst(packets_per_second: u32) -> Duration {
        let start = Instant::now();
        let (mut limiter, mut now) = (RateLimiter::new(packets_per_second, start), start);
        for _ in 0..1000 {
            now = limiter.compute_resume_time(now).unwrap_or(now);
            limiter.record_packet(now);
        }
        now - start
    }

    #[test]
    fn rate_is_limited_after_initial_burst() {
        assert_eq!(simulate_burst(100), Duration::from_secs(9));
        assert_eq!(simulate_burst(1000), Duration::ZERO);
        assert_eq!(simulate_burst(0), Duration::ZERO);
    }
}
