//! All limits of the broker, both configurable and fixed.

use std::time::Duration;

use reticent_service::mqtt::MAX_PACKET_BYTES;
use serde::{Deserialize, Serialize};

/// The configurable limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The maximum size of a packet, excluding its fixed header.
    pub packet_bytes: usize,
    /// The maximum number of concurrent clients.
    pub connections: usize,
    /// The packet rate above which a client is throttled. Zero disables the limit.
    pub messages_per_second: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self { packet_bytes: MAX_PACKET_BYTES, connections: 16_384, messages_per_second: 1000 }
    }
}

/// Concurrent connections of one principal, so that none can exhaust [`Limits::connections`].
pub const MAX_CONNECTIONS_PER_PRINCIPAL: usize = 64;
/// Principals with traffic counters. At this limit, those with no connection are removed.
pub const MAX_PRINCIPALS: usize = 65_536;
/// Concurrent connections that are not yet authenticated.
pub const MAX_HANDSHAKES: usize = 256;
/// The time from accepting a connection to its CONNECT, including the TLS handshake.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Replaces [`HANDSHAKE_TIMEOUT`] while new connections wait because of [`MAX_HANDSHAKES`].
pub const CONTENDED_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);
/// The size of a CONNECT, including its will.
pub const MAX_CONNECT_BYTES: usize = 16 << 10;
/// The length of a topic, filter or client id.
pub const MAX_NAME_BYTES: usize = 256;
/// Subscriptions of one client.
pub const MAX_SUBSCRIPTIONS: usize = 64;
/// Filters in one SUBSCRIBE or UNSUBSCRIBE.
pub const MAX_FILTERS_PER_PACKET: usize = 1024;
/// Distinct topics that were matched with the filters of [`MAX_FILTERS`]. The router never frees one.
pub const MAX_TOPICS: usize = 65_536;
/// Distinct filters with a wildcard other than a last `+`. The router never frees one.
pub const MAX_FILTERS: usize = 8192;
/// The total size of all retained messages.
pub const MAX_RETAINED_BYTES: usize = 32 << 20;
/// The total size of the messages queued for one client.
pub const MAX_BACKLOG_BYTES: u32 = 8 << 20;
/// The total size of the messages queued for a local client, and of those queued by it.
pub const MAX_LOCAL_BACKLOG_BYTES: u32 = 64 << 20;
