//! Accepting connections on one address.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use reticent_service::tls::rustls::ServerConfig;
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::error::Error;
use crate::handshake::serve_stream;
use crate::state::BrokerState;

/// Large enough for a whole fleet that reconnects when the broker starts.
const ACCEPT_BACKLOG: u32 = 4096;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(250);
/// The time for subscribers to receive their queued messages when the broker stops.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

/// Returns whether a listener on `address` is reachable from other hosts.
pub fn requires_tls(address: SocketAddr) -> bool {
    !address.ip().to_canonical().is_loopback()
}

/// The configuration of one listening socket.
#[derive(Clone, Debug)]
pub struct Listener {
    /// Port 0 selects a free port, which [`Broker::addresses`](crate::Broker::addresses) reports.
    pub address: SocketAddr,
    /// Required unless `address` is a loopback address.
    pub tls: Option<Arc<ServerConfig>>,
}

impl Listener {
    /// Returns a listener without TLS on a free port of 127.0.0.1.
    pub fn loopback() -> Self {
        Self { address: ([127, 0, 0, 1], 0).into(), tls: None }
    }

    pub(crate) fn bind(self) -> Result<BoundListener, Error> {
        let Self { address, tls } = self;
        if tls.is_none() && requires_tls(address) {
            return Err(Error::TlsRequired(address));
        }
        let listen = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            let socket = socket.listen(ACCEPT_BACKLOG)?;
            let tls = tls.map(TlsAcceptor::from);
            Ok(BoundListener { address: socket.local_addr()?, socket, tls })
        };
        listen().map_err(|source| Error::Bind { address, source })
    }
}

pub(crate) struct BoundListener {
    pub address: SocketAddr,
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
}

impl BoundListener {
    pub async fn run(self, state: Arc<BrokerState>) {
        let mut connections = JoinSet::new();
        tokio::select! {
            () = self.accept_connections(&state, &mut connections) => {}
            () = state.dispatcher.wait_until_stopped() => {}
        }
        drop(self);
        let all_closed = async { while connections.join_next().await.is_some() {} };
        _ = timeout(SHUTDOWN_TIMEOUT, all_closed).await;
        connections.shutdown().await;
    }

    async fn accept_connections(&self, state: &Arc<BrokerState>, connections: &mut JoinSet<()>) {
        loop {
            match self.socket.accept().await {
                Ok((stream, peer)) => {
                    // This fails only for a connection that is already broken.
                    _ = stream.set_nodelay(true);
                    let permit = state.handshake_limiter.acquire_permit().await;
                    let tls = self.tls.clone();
                    connections.spawn(serve_stream(state.clone(), permit, stream, peer, tls));
                    while connections.try_join_next().is_some() {}
                }
                Err(error) => {
                    let address = self.address;
                    tracing::error!(
                        event = "accept_failed",
                        %address,
                        %error,
                        "cannot accept a connection on {address}: {error}; check the limit on open \
                         files"
                    );
                    sleep(ACCEPT_RETRY_DELAY).await;
                }
            }
        }
    }
}
