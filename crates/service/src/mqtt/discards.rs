//! Counters of the messages that a session has discarded.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The number of discarded messages, by reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Discards {
    /// Not sent, because the send queue was full or the topic was invalid.
    pub unsent: u64,
    /// Sent on a connection that broke before the broker acknowledged them.
    pub unacknowledged: u64,
    /// Received while the receive queue was full.
    pub unread: u64,
    /// Above the packet size limit, in either direction.
    pub oversized: u64,
}

/// The atomic form of [`Discards`], shared by a session and its driver task.
#[derive(Debug, Default)]
pub struct DiscardCounters {
    pub unsent: AtomicU64,
    pub unacknowledged: AtomicU64,
    pub unread: AtomicU64,
    oversized: AtomicU64,
}

impl DiscardCounters {
    pub fn load(&self) -> Discards {
        Discards {
            unsent: self.unsent.load(Relaxed),
            unacknowledged: self.unacknowledged.load(Relaxed),
            unread: self.unread.load(Relaxed),
            oversized: self.oversized.load(Relaxed),
        }
    }

    /// Counts and logs a message whose size `bytes` exceeds `limit`.
    pub fn report_oversized(&self, topic: &str, bytes: usize, limit: usize) {
        self.oversized.fetch_add(1, Relaxed);
        tracing::warn!(
            event = "mqtt_message_oversized",
            topic,
            bytes,
            limit,
            "skipped a message of {bytes} bytes on {topic:?}, above the limit of {limit}; make its \
             sender publish smaller messages"
        );
    }
}
