//! When a connection sends a ping, and when it times out.
//!
//! A client that publishes at QoS 0 needs no ping: its messages keep the connection open, and TCP
//! detects a dead peer. A ping is still needed for a broker or proxy that acknowledges segments but
//! has stopped serving.

use std::time::Duration;

use tokio::time::Instant;

/// The time for the broker to answer a ping, or both CONNECT and SUBSCRIBE.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);
/// The number of ping intervals without a packet from the broker, after which it is pinged.
const MAX_SILENT_INTERVALS: u32 = 10;

pub struct KeepAlive {
    sent_at: Instant,
    received_at: Instant,
    /// When the CONNECT or the unanswered ping was sent.
    requested_at: Option<Instant>,
}

impl KeepAlive {
    /// Starts the timeout of a CONNECT that was sent at `now`.
    pub fn new(now: Instant) -> Self {
        Self { sent_at: now, received_at: now, requested_at: Some(now) }
    }

    pub fn awaits_response(&self) -> bool {
        self.requested_at.is_some()
    }

    /// Returns when to ping or, if a response is awaited, to time out. `awaits_puback` is whether a
    /// QoS 1 message is in flight.
    pub fn compute_deadline(&self, ping_interval: Duration, awaits_puback: bool) -> Instant {
        if let Some(requested_at) = self.requested_at {
            // On a slow link, the response is queued behind other packets.
            return requested_at.max(self.received_at) + RESPONSE_TIMEOUT;
        }
        let max_silence = ping_interval * if awaits_puback { 1 } else { MAX_SILENT_INTERVALS };
        (self.sent_at + ping_interval).min(self.received_at + max_silence)
    }

    pub fn record_sent(&mut self, now: Instant) {
        self.sent_at = now;
    }

    pub fn record_received(&mut self, now: Instant) {
        self.received_at = now;
    }

    pub fn record_ping(&mut self, now: Instant) {
        self.requested_at = Some(now);
    }

    pub fn record_response(&mut self) {
        self.requested_at = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: Duration = Duration::from_secs(90);

    #[test]
    fn publishing_postpones_ping_until_broker_is_silent_too_long() {
        let start = Instant::now();
        let mut keep_alive = KeepAlive::new(start);
        keep_alive.record_response();
        for (sent_seconds, expected_seconds) in [(0, 90), (60, 150), (840, 900)] {
            keep_alive.record_sent(start + Duration::from_secs(sent_seconds));
            let expected = start + Duration::from_secs(expected_seconds);
            assert_eq!(keep_alive.compute_deadline(INTERVAL, false), expected);
        }
        assert_eq!(keep_alive.compute_deadline(INTERVAL, true), start + INTERVAL);
    }

    #[test]
    fn publishing_does_not_postpone_timeout() {
        let start = Instant::now();
        let mut keep_alive = KeepAlive::new(start);
        keep_alive.record_ping(start + INTERVAL);
        keep_alive.record_sent(start + INTERVAL + RESPONSE_TIMEOUT / 2);
        assert_eq!(
            keep_alive.compute_deadline(INTERVAL, false),
            start + INTERVAL + RESPONSE_TIMEOUT
        );
    }
}
