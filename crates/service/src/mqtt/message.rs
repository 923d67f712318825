//! The values that pass between a session and its driver task.

use bytes::Bytes;

/// A change of a session's connection state, or a received message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// The broker has accepted the connection and answered the subscriptions.
    Connected,
    /// The connection has ended, and the session is reconnecting.
    Disconnected,
    /// A message on a subscribed topic.
    Message {
        /// The topic that it was published to.
        topic: String,
        /// The payload.
        payload: Bytes,
        /// Whether it is a retained message, published before the subscription.
        retained: bool,
    },
}

/// A message in the send queue.
#[derive(Debug)]
pub struct OutgoingMessage {
    pub topic: String,
    pub payload: Bytes,
    pub retained: bool,
}

/// Returns the size of a QoS 1 PUBLISH without its fixed header. Packet limits apply to this size.
pub fn packet_size(topic: &str, payload: &[u8]) -> usize {
    4 + topic.len() + payload.len()
}
