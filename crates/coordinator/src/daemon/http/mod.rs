//! The HTTP server: the API, the Prometheus metrics and the dashboard.

mod assets;
mod extractors;
mod metrics;
mod routes;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use reticent_broker::{identity, requires_tls};
use reticent_service::Secret;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::AbortHandle;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tracing::info;

pub use self::extractors::ServerState;
pub use self::routes::build_router;
use crate::api::FleetRegistry;
use crate::site::{AccessControl, Site, TLS_DIRECTORY};

const MAX_CONNECTIONS: usize = 256;
/// The timeout of the TLS handshake, of a request's headers, and of an idle connection.
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a client may leave response data unacknowledged.
const SEND_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns the URL origin of the listener at `address`, for clients that reach it as `host`.
fn format_origin(address: SocketAddr, host: &str) -> String {
    let scheme = if requires_tls(address) { "https" } else { "http" };
    let host = if host.contains(':') { &format!("[{host}]") } else { host };
    format!("{scheme}://{host}:{}", address.port())
}

/// Returns a sign-in URL. `token` is in the fragment, which browsers do not send to the server.
pub fn format_dashboard_url(address: SocketAddr, host: &str, token: &Secret) -> String {
    format!("{}/#token={}", format_origin(address, host), token.expose())
}

pub struct HttpListener {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
}

impl HttpListener {
    pub async fn bind(site: &Site) -> Result<Self> {
        let address = site.config.http.listen;
        let tls_config = requires_tls(address)
            .then(|| identity::load_server_config(&site.directory.join(TLS_DIRECTORY)))
            .transpose()?;
        let listener = TcpListener::bind(address).await.with_context(|| {
            format!("cannot listen on {address}. Free the port, or set http.listen")
        })?;
        let address = format_origin(listener.local_addr()?, &address.ip().to_string());
        info!(
            event = "listening",
            address, "the dashboard and the HTTP API are listening on {address}"
        );
        Ok(HttpListener { listener, tls: tls_config.map(TlsAcceptor::from) })
    }

    pub fn serve(self, site: &Site, access: AccessControl, fleets: FleetRegistry) {
        let find_scope = Arc::new(move |token: &Secret| access.find_scope(token));
        let state = ServerState { fleets, own_fleet: site.config.fleet.clone(), find_scope };
        tokio::spawn(accept_connections(self.listener, self.tls, build_router(state)));
    }
}

/// Serves connections indefinitely. At [`MAX_CONNECTIONS`], a new connection evicts the oldest, so
/// stalled clients cannot lock out other clients or health checks.
pub async fn accept_connections(
    mut listener: TcpListener,
    tls: Option<TlsAcceptor>,
    router: Router,
) {
    let mut connections = VecDeque::<AbortHandle>::new();
    loop {
        let (stream, _) = Listener::accept(&mut listener).await;
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= MAX_CONNECTIONS
            && let Some(oldest_connection) = connections.pop_front()
        {
            oldest_connection.abort();
        }
        let task = tokio::spawn(serve_connection(stream, tls.clone(), router.clone()));
        connections.push_back(task.abort_handle());
    }
}

async fn serve_connection(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    router: Router,
) -> Result<()> {
    SockRef::from(&stream).set_tcp_user_timeout(Some(SEND_TIMEOUT))?;
    match tls {
        Some(tls) => serve_http(timeout(HEADER_TIMEOUT, tls.accept(stream)).await??, router).await,
        None => serve_http(stream, router).await,
    }
}

async fn serve_http(stream: impl AsyncRead + AsyncWrite + Unpin, router: Router) -> Result<()> {
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
    Ok(builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)).await?)
}
