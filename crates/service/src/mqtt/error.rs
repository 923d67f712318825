//! The reasons why a connection fails or ends.

use std::io;

use rumqttc::ConnectReturnCode;
use tokio::time::error::Elapsed;
use tokio_rustls::rustls;

use crate::tls::diagnose_error;

#[derive(Debug, thiserror::Error)]
pub enum ConnectionError {
    #[error(transparent)]
    Network(io::Error),
    #[error("{}", diagnose_error(.0))]
    Tls(io::Error),
    #[error(transparent)]
    Codec(rumqttc::Error),
    #[error("timed out waiting for the broker")]
    Timeout,
    #[error("the broker closed the connection")]
    Closed,
    #[error("the broker refused the connection: {0:?}")]
    Refused(ConnectReturnCode),
    #[error("a subscription was refused")]
    SubscriptionRefused,
    #[error("the link budget is exhausted")]
    BudgetExhausted,
}

impl ConnectionError {
    /// Returns whether the broker closed or reset the TCP connection.
    pub fn is_closed_by_broker(&self) -> bool {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match self {
            Self::Network(error) => {
                matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
            }
            _ => matches!(self, Self::Closed),
        }
    }
}

impl From<io::Error> for ConnectionError {
    /// Under TLS 1.3, the rejection of a client certificate arrives after the handshake, as a read
    /// error.
    fn from(error: io::Error) -> Self {
        let is_tls = error.get_ref().is_some_and(|source| source.is::<rustls::Error>());
        if is_tls { Self::Tls(error) } else { Self::Network(error) }
    }
}

impl From<rumqttc::Error> for ConnectionError {
    fn from(error: rumqttc::Error) -> Self {
        match error {
            rumqttc::Error::Io(error) => error.into(),
            error => Self::Codec(error),
        }
    }
}

impl From<Elapsed> for ConnectionError {
    fn from(_: Elapsed) -> Self {
        Self::Timeout
    }
}
