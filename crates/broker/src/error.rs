//! The errors of the broker as a whole.

use std::io;
use std::net::SocketAddr;

/// The reason why a broker cannot start or continue.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The address is in use, or does not belong to this host.
    #[error("cannot listen on {address}; stop the program that uses it, or choose another address")]
    Bind {
        /// The requested address.
        address: SocketAddr,
        /// The error from the operating system.
        source: io::Error,
    },
    /// A listener without TLS would be reachable from the network.
    #[error("{0} is not a loopback address, so it requires TLS")]
    TlsRequired(SocketAddr),
    /// A local client's filter is invalid, or exceeds the broker's limit on filters.
    #[error("cannot subscribe to `{0}`: it is invalid, or the broker has too many filters")]
    Subscribe(String),
    /// Routing has ended. Unless the broker was shut down, the process must exit and be restarted.
    #[error("the broker's router has stopped")]
    RouterStopped,
}
