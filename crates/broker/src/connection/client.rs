//! An authenticated client, and what happens to the messages that it publishes.

use std::net::SocketAddr;

use crate::access::Permissions;
use crate::codec::{Connect, Version};
use crate::discards::DiscardReason;
use crate::topic;

/// By default, a Mosquitto bridge publishes its state, and sets its will, under this prefix.
const BRIDGE_STATE_PREFIX: &str = "$SYS/broker/connection/";

pub struct Client {
    pub connect: Connect,
    pub permissions: Permissions,
    pub peer: SocketAddr,
}

/// The action for a message or will.
pub enum Authorization {
    Publish,
    /// Acknowledge and drop it, without a log event.
    Ignore,
    /// Drop it as forbidden, and keep the connection.
    Discard,
    /// Drop it and end the connection.
    Disconnect(DiscardReason),
}

impl Client {
    pub fn principal(&self) -> &str {
        &self.permissions.principal
    }

    pub fn client_id(&self) -> &str {
        &self.connect.credentials.client_id
    }

    /// An MQTT 3.1.1 client is disconnected for a forbidden `topic`, because that version has no
    /// other way to report a refusal. A bridge is not, because it would resend the message after
    /// every reconnect and block the messages behind it.
    pub fn authorize_topic(&self, topic: &str) -> Authorization {
        if topic.starts_with(BRIDGE_STATE_PREFIX) {
            Authorization::Ignore
        } else if !topic::is_valid_topic(topic) {
            Authorization::Disconnect(DiscardReason::BadTopic)
        } else if self.permissions.may_publish(topic) {
            Authorization::Publish
        } else if self.connect.version == Version::V5 || self.connect.is_bridge {
            Authorization::Discard
        } else {
            Authorization::Disconnect(DiscardReason::Forbidden)
        }
    }
}
