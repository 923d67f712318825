//! The delay before a reconnect, and the likely cause of repeated disconnections.
//!
//! MQTT 3.1.1 does not tell a client why it was disconnected, so the cause is inferred from the
//! history of its connections.

use std::time::Duration;

use super::connection::{Connection, InflightMessage};
use super::error::ConnectionError;
use crate::Backoff;

const BACKOFF: Backoff = Backoff { min: Duration::from_millis(100), max: Duration::from_secs(15) };
/// A second client with the same id would have reconnected within this time.
const STABLE_DURATION: Duration = BACKOFF.max.saturating_mul(2);
const DUPLICATE_ID_THRESHOLD: u32 = 3;
const REJECTION_THRESHOLD: u32 = 2;

/// The inferred cause of repeated disconnections.
#[derive(Debug, PartialEq)]
pub enum LikelyCause {
    /// The broker closes the connection when it receives a message of this size.
    RejectedMessage { message: InflightMessage, max_acknowledged_bytes: usize },
    /// Two clients with the same id displace each other.
    DuplicateClientId,
}

/// Each count is of consecutive connections, up to and including the latest.
#[derive(Default)]
pub struct ReconnectPolicy {
    /// Connections that were never established.
    failure_count: u32,
    /// Connections that ended before `STABLE_DURATION`.
    short_connection_count: u32,
    /// Connections that the broker closed while a message above `max_acknowledged_bytes` was in
    /// flight.
    rejection_count: u32,
    /// Over all connections.
    max_acknowledged_bytes: usize,
}

impl ReconnectPolicy {
    /// Records that `connection` ended with `error`, and returns the cause if one is evident.
    pub fn record_disconnect(
        &mut self,
        connection: &Connection,
        error: &ConnectionError,
    ) -> Option<LikelyCause> {
        let duration = connection.established_at.map(|start| start.elapsed());
        (self.failure_count, self.short_connection_count) = match duration {
            None => (self.failure_count.saturating_add(1), 0),
            Some(duration) if duration >= STABLE_DURATION => (0, 0),
            Some(_) => (0, self.short_connection_count.saturating_add(1)),
        };
        let max_acknowledged_bytes =
            self.max_acknowledged_bytes.max(connection.max_acknowledged_bytes);
        self.max_acknowledged_bytes = max_acknowledged_bytes;

        let largest = connection.inflight.iter().max_by_key(|message| message.bytes);
        if let Some(message) = largest.cloned()
            && message.bytes > max_acknowledged_bytes
            && error.is_closed_by_broker()
        {
            self.rejection_count = self.rejection_count.saturating_add(1);
            return (self.rejection_count >= REJECTION_THRESHOLD)
                .then_some(LikelyCause::RejectedMessage { message, max_acknowledged_bytes });
        }
        self.rejection_count = 0;
        (self.short_connection_count >= DUPLICATE_ID_THRESHOLD)
            .then_some(LikelyCause::DuplicateClientId)
    }

    /// The time for which the next connection publishes every message at QoS 1. After a short
    /// connection, acknowledgements are needed to identify a message that the broker rejects.
    pub fn diagnosis_duration(&self) -> Duration {
        if self.short_connection_count > 0 { STABLE_DURATION } else { Duration::ZERO }
    }

    pub fn compute_delay(&self) -> Duration {
        BACKOFF.compute_delay(self.failure_count.max(self.short_connection_count))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    const SHORT: Option<Duration> = Some(Duration::from_secs(1));

    /// Records a connection on which the broker acknowledged 100 bytes before it closed.
    fn record(
        policy: &mut ReconnectPolicy,
        duration: Option<Duration>,
        inflight_sizes: &[usize],
    ) -> Option<LikelyCause> {
        let mut connection = Connection::new();
        connection.established_at = duration.map(|duration| Instant::now() - duration);
        connection.max_acknowledged_bytes = 100;
        let build_message = |&bytes| InflightMessage { topic: "t".into(), bytes };
        connection.inflight.extend(inflight_sizes.iter().map(build_message));
        policy.record_disconnect(&connection, &ConnectionError::Closed)
    }

    #[test]
    fn delay_grows_until_connection_is_stable() {
        for duration in [None, SHORT] {
            let mut policy = ReconnectPolicy::default();
            (0..8).for_each(|_| _ = record(&mut policy, duration, &[]));
            assert!(policy.compute_delay() >= BACKOFF.max / 2);
            record(&mut policy, Some(STABLE_DURATION), &[]);
            assert!(policy.compute_delay() <= BACKOFF.min);
        }
    }

    #[test]
    fn broker_restarts_do_not_suggest_duplicate_id() {
        let mut policy = ReconnectPolicy::default();
        for duration in [None, SHORT].repeat(5) {
            assert_eq!(record(&mut policy, duration, &[]), None);
        }
        assert_eq!(record(&mut policy, SHORT, &[100]), None);
        assert_eq!(record(&mut policy, SHORT, &[100]), Some(LikelyCause::DuplicateClientId));
    }

    #[test]
    fn unacknowledged_large_message_suggests_rejection() {
        let mut policy = ReconnectPolicy::default();
        assert_eq!(record(&mut policy, SHORT, &[5000]), None);
        for _ in 0..5 {
            let message = InflightMessage { topic: "t".into(), bytes: 5000 };
            let expected = LikelyCause::RejectedMessage { message, max_acknowledged_bytes: 100 };
            assert_eq!(record(&mut policy, SHORT, &[50, 5000, 50]), Some(expected));
        }
    }
}
