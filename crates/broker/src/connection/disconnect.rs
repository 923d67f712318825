//! The reasons why a connection ends.

use std::io;

use tracing::{debug, info, warn};

use super::client::Client;
use crate::codec::{DecodeError, ReasonCode};
use crate::discards::DiscardReason;
use crate::error::Error;

#[derive(Debug, thiserror::Error)]
pub enum DisconnectReason {
    #[error("it sent DISCONNECT")]
    Graceful { publishes_will: bool },
    #[error("a new connection has the same client id")]
    Replaced,
    #[error("its permissions were revoked or changed")]
    Revoked,
    #[error("the broker stopped")]
    BrokerStopped(#[from] Error),
    #[error("its keep-alive timed out")]
    KeepAliveTimeout,
    #[error("it sent a message that was refused")]
    MessageRefused(DiscardReason),
    #[error("it acknowledged the packet id {0}, which is not in flight")]
    UnexpectedAck(u16),
    #[error("it sent a malformed packet: {0}")]
    Malformed(#[from] DecodeError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl DisconnectReason {
    /// A replaced client is already connected again, so its will would be wrong.
    pub fn publishes_will(&self) -> bool {
        !matches!(self, Self::Graceful { publishes_will: false } | Self::Replaced | Self::Revoked)
    }

    /// The code to send to an MQTT 5 client. `None` if the client ended the connection.
    pub fn reason_code(&self) -> Option<ReasonCode> {
        Some(match self {
            Self::Graceful { .. } | Self::Io(_) => return None,
            Self::Replaced => ReasonCode::SessionTakenOver,
            Self::BrokerStopped(_) => ReasonCode::ServerShuttingDown,
            Self::KeepAliveTimeout => ReasonCode::KeepAliveTimeout,
            Self::MessageRefused(DiscardReason::Oversized) => ReasonCode::PacketTooLarge,
            Self::MessageRefused(DiscardReason::BadTopic) => ReasonCode::TopicNameInvalid,
            Self::MessageRefused(_) | Self::Revoked => ReasonCode::NotAuthorized,
            Self::UnexpectedAck(_) => ReasonCode::ProtocolError,
            Self::Malformed(_) => ReasonCode::MalformedPacket,
        })
    }

    pub fn log(&self, client: &Client) {
        let (principal, client_id, peer) = (client.principal(), client.client_id(), client.peer);
        let message = format_args!("disconnected {principal} at {peer}: {self}");
        match self {
            Self::Replaced => warn!(
                event = "client_replaced",
                principal,
                client_id,
                %peer,
                "{message}, {client_id:?}; if this repeats, give each client its own id"
            ),
            Self::Revoked => info!(event = "client_revoked", principal, %peer, "{message}"),
            Self::UnexpectedAck(_) | Self::Malformed(_) => {
                warn!(event = "client_misbehaved", principal, %peer, "{message}; check the client");
            }
            _ => debug!(event = "client_disconnected", principal, client_id, %peer, "{message}"),
        }
    }
}
