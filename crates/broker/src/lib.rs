//! An embedded broker for MQTT 3.1.1 and 5, built around rumqttd's router.
//!
//! ```text
//! listener -> handshake -> connection -+-> dispatcher <-> router
//!                        local client -+       |
//!             connections and local clients <--+
//! ```
//!
//! A connection exchanges packets with one client, and checks each against that client's
//! [`Permissions`]. The dispatcher matches messages to filters, with an index or with rumqttd's
//! router, and queues them for their subscribers. A [`LocalClient`] is a client in the same process.
//! `docs/broker.md` specifies the behaviour and the limits.

mod access;
mod broker;
mod codec;
mod connection;
mod discards;
mod dispatcher;
mod error;
mod handshake;
mod handshake_limiter;
pub mod identity;
pub mod limits;
mod listener;
mod local_client;
mod message;
mod registry;
mod retained;
mod router;
mod state;
mod stream;
mod subscription;
pub mod token;
mod topic;
mod topic_index;

pub use access::{Authenticator, Credentials, Permissions, allow_all};
pub use broker::{Broker, raise_open_file_limit};
pub use codec::{DecodeError, count_packets};
pub use discards::DiscardReason;
pub use error::Error;
pub use limits::Limits;
pub use listener::{Listener, requires_tls};
pub use local_client::LocalClient;
pub use registry::Traffic;
