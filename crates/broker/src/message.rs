//! Application messages.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use reticent_service::mqtt::packet_size;

/// An MQTT quality of service level.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[expect(clippy::enum_variant_names, reason = "these are the specification's names")]
pub enum QoS {
    #[default]
    AtMostOnce,
    AtLeastOnce,
    ExactlyOnce,
}

/// A message as it was published.
#[derive(Clone, Debug)]
pub struct Message {
    pub topic: String,
    pub payload: Bytes,
    pub qos: QoS,
    pub retained: bool,
    /// The encoded MQTT 5 properties that subscribers receive unchanged, such as the content type.
    pub properties: Bytes,
    /// The MQTT 5 message expiry interval, which starts at `published_at`.
    pub expiry_interval: Option<Duration>,
    pub published_at: Instant,
    /// The connection that published it. `None` for a local client.
    pub connection_id: Option<u64>,
}

impl Message {
    /// Returns a message at QoS 1 with no properties.
    pub fn new(topic: String, payload: Bytes) -> Self {
        Self {
            topic,
            payload,
            qos: QoS::AtLeastOnce,
            retained: false,
            properties: Bytes::new(),
            expiry_interval: None,
            published_at: Instant::now(),
            connection_id: None,
        }
    }

    /// The size that counts against the broker's limits.
    pub fn size(&self) -> usize {
        packet_size(&self.topic, &self.payload) + self.properties.len()
    }

    /// Returns the time until the message expires, or `None` if it never does.
    pub fn compute_time_to_live(&self) -> Option<Duration> {
        self.expiry_interval.map(|interval| interval.saturating_sub(self.published_at.elapsed()))
    }

    pub fn is_expired(&self) -> bool {
        self.compute_time_to_live() == Some(Duration::ZERO)
    }
}

/// A message with the flags that one subscription receives it with.
#[derive(Debug)]
pub struct Delivery {
    pub message: Arc<Message>,
    pub qos: QoS,
    pub retained: bool,
    pub subscription_id: Option<u32>,
}
