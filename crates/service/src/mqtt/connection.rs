//! The protocol state of one connection: its in-flight window, packet ids and keep-alive timer.

use std::collections::VecDeque;

use tokio::time::Instant;

use super::keep_alive::KeepAlive;

/// A ping is queued behind the in-flight messages. At 200 kbps, these take under three seconds.
const MAX_INFLIGHT_BYTES: usize = 64 << 10;
const MAX_INFLIGHT_MESSAGES: usize = 64;

/// A message that was sent and awaits its PUBACK.
#[derive(Clone, Debug, PartialEq)]
pub struct InflightMessage {
    pub topic: String,
    pub bytes: usize,
}

pub struct Connection {
    /// When the broker had accepted the connection and answered the subscriptions.
    pub established_at: Option<Instant>,
    /// Oldest first.
    pub inflight: VecDeque<InflightMessage>,
    /// The size of the largest message that the broker has acknowledged.
    pub max_acknowledged_bytes: usize,
    pub keep_alive: KeepAlive,
    /// Whether a QoS 0 message was sent after the last ping. The response to a ping confirms that
    /// the broker has read every earlier message.
    pub has_unconfirmed_messages: bool,
    last_packet_id: u16,
}

impl Connection {
    pub fn new() -> Self {
        Self {
            established_at: None,
            inflight: VecDeque::new(),
            max_acknowledged_bytes: 0,
            keep_alive: KeepAlive::new(Instant::now()),
            has_unconfirmed_messages: false,
            last_packet_id: 0,
        }
    }

    pub fn can_send(&self) -> bool {
        self.established_at.is_some()
            && self.inflight.len() < MAX_INFLIGHT_MESSAGES
            && self.inflight.iter().map(|message| message.bytes).sum::<usize>() < MAX_INFLIGHT_BYTES
    }

    pub fn next_packet_id(&mut self) -> u16 {
        self.last_packet_id = self.last_packet_id % u16::MAX + 1;
        self.last_packet_id
    }

    /// MQTT requires PUBACKs in the order of their messages.
    pub fn acknowledge_oldest(&mut self) {
        let bytes = self.inflight.pop_front().map_or(0, |message| message.bytes);
        self.max_acknowledged_bytes = self.max_acknowledged_bytes.max(bytes);
    }
}
