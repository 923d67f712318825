//! A minimal HTTP client, which posts to one URL on a new connection for each request.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::body::{Body, to_bytes};
use bytes::Bytes;
use hyper::client::conn::http1;
use hyper::header::{AUTHORIZATION, HOST, HeaderMap, HeaderValue, USER_AGENT};
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use reticent_service::Secret;
use reticent_service::tls::Trust;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;

use crate::site::{EndpointSettings, HttpUrl};

const MAX_RESPONSE_BYTES: usize = 64 << 10;
const MAX_QUOTED_CHARACTERS: usize = 200;

#[derive(Debug, thiserror::Error)]
pub enum PostError {
    /// The same request may succeed later.
    #[error("{0:#}")]
    Transient(anyhow::Error),
    /// The server refused the request.
    #[error("{0:#}")]
    Permanent(anyhow::Error),
}

pub struct HttpClient {
    url: HttpUrl,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    headers: HeaderMap,
    timeout: Duration,
}

impl HttpClient {
    /// Reads the files of `settings`, relative to `directory`. Each request has `headers`, and the
    /// token after `token_scheme`.
    pub fn new(
        settings: &EndpointSettings,
        directory: &Path,
        token_scheme: &str,
        headers: &[(&'static str, &'static str)],
    ) -> Result<Self> {
        let url = settings.load_url(directory)?;
        let mut header_map = HeaderMap::new();
        header_map.insert(HOST, url.authority.parse()?);
        header_map.insert(USER_AGENT, concat!("reticent/", env!("CARGO_PKG_VERSION")).parse()?);
        for &(name, value) in headers {
            header_map.insert(name, HeaderValue::from_static(value));
        }
        if let Some(path) = settings.token_file.as_ref().map(|file| directory.join(file)) {
            let value = format!("{token_scheme} {}", Secret::read(&path)?.expose()).parse();
            let context = || format!("{}: expected a token on one line", path.display());
            header_map.insert(AUTHORIZATION, value.with_context(context)?);
        }
        let mut tls = None;
        if url.has_tls {
            let ca_path = settings.ca_file.as_ref().map(|file| directory.join(file));
            let config = ca_path.map_or(Trust::System, Trust::Ca).build_client_config(None)?;
            tls = Some((Arc::new(config).into(), url.host.clone().try_into()?));
        }
        Ok(HttpClient { url, tls, headers: header_map, timeout: settings.timeout.0 })
    }

    pub fn url(&self) -> &HttpUrl {
        &self.url
    }

    /// Posts `body`. Redirects are not followed, so the token reaches only the configured host.
    pub async fn post(&self, body: Bytes) -> Result<(), PostError> {
        let (status, text) = timeout(self.timeout, self.connect_and_send(body))
            .await
            .unwrap_or_else(|_| Err(anyhow!("no response within {:?}", self.timeout)))
            .map_err(PostError::Transient)?;
        let error = anyhow!("the response is {status}: {text:?}");
        match status.as_u16() {
            200..300 => Ok(()),
            408 | 429 | 500.. => Err(PostError::Transient(error)),
            _ => Err(PostError::Permanent(error)),
        }
    }

    async fn connect_and_send(&self, body: Bytes) -> Result<(StatusCode, String)> {
        let mut request = Request::post(&self.url.path_and_query).body(Body::from(body))?;
        *request.headers_mut() = self.headers.clone();
        let stream = TcpStream::connect((&*self.url.host, self.url.port)).await?;
        match &self.tls {
            Some((connector, name)) => {
                send_request(connector.connect(name.clone(), stream).await?, request).await
            }
            None => send_request(stream, request).await,
        }
    }
}

/// Returns the status, and the start of the body of an error response.
async fn send_request(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<Body>,
) -> Result<(StatusCode, String)> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    let exchange = async {
        let response = sender.send_request(request).await?;
        let (status, mut body) = (response.status(), Bytes::new());
        if !status.is_success() {
            body = to_bytes(Body::new(response.into_body()), MAX_RESPONSE_BYTES)
                .await
                .unwrap_or_default();
        }
        let text =
            String::from_utf8_lossy(&body).trim().chars().take(MAX_QUOTED_CHARACTERS).collect();
        Ok((status, text))
    };
    // The connection must be polled for the exchange to progress, and passes its errors to it.
    let drive_connection = async {
        _ = connection.await;
        std::future::pending().await
    };
    tokio::select! {
        result = exchange => result,
        result = drive_connection => result,
    }
}
