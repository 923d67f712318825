//! The settings of an HTTP server that the coordinator posts to: a webhook or InfluxDB.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hyper::Uri;
use reticent_service::Secret;
use reticent_signal::HumanDuration;
use serde::{Deserialize, Serialize};

const DEFAULT_TIMEOUT: HumanDuration = HumanDuration(Duration::from_secs(10));

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EndpointSettings {
    url: Option<HttpUrl>,
    /// A file that contains the URL, for a URL that is a secret.
    url_file: Option<PathBuf>,
    /// A file that contains the token for the `Authorization` header.
    pub token_file: Option<PathBuf>,
    /// The CA of the server's certificate. The default is the system's root certificates.
    pub ca_file: Option<PathBuf>,
    /// The time limit of one request, including the connection.
    #[serde(default = "get_default_timeout")]
    pub timeout: HumanDuration,
}

fn get_default_timeout() -> HumanDuration {
    DEFAULT_TIMEOUT
}

impl EndpointSettings {
    /// `key` is the name of the table, for errors.
    pub fn validate(&self, key: &str) -> Result<()> {
        ensure!(
            self.url.is_some() != self.url_file.is_some(),
            "{key}: expected exactly one of `url` and `url_file`"
        );
        ensure!(!self.timeout.0.is_zero(), "{key}.timeout is 0, expected a positive duration");
        Ok(())
    }

    /// A relative `url_file` is resolved against `directory`.
    pub fn load_url(&self, directory: &Path) -> Result<HttpUrl> {
        let Some(file) = &self.url_file else { return self.url.clone().context("expected `url`") };
        let path = directory.join(file);
        HttpUrl::try_from(Secret::read(&path)?.expose().trim().to_owned())
            .with_context(|| path.display().to_string())
    }
}

/// An `http://` or `https://` URL. Its path and query often hold a secret, so they are never
/// formatted or serialised.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HttpUrl {
    pub has_tls: bool,
    /// A host name or an IP address, without brackets.
    pub host: String,
    pub port: u16,
    /// The value of the `Host` header.
    pub authority: String,
    pub path_and_query: String,
}

impl TryFrom<String> for HttpUrl {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        const EXPECTED: &str = "expected http://host[:port]/path or https://host[:port]/path";
        let uri: Uri = text.parse().context(EXPECTED)?;
        let (has_tls, default_port, authority) = match (uri.scheme_str(), uri.authority()) {
            (Some("http"), Some(authority)) => (false, 80, authority),
            (Some("https"), Some(authority)) => (true, 443, authority),
            _ => bail!(EXPECTED),
        };
        ensure!(!authority.as_str().contains('@'), "{EXPECTED}, with no user; set `token_file`");
        let port = authority.port_u16().or((authority == authority.host()).then_some(default_port));
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        let query = uri.query().map_or_default(|query| format!("?{query}"));
        Ok(HttpUrl {
            has_tls,
            port: port.filter(|&port| port != 0 && !host.is_empty()).context(EXPECTED)?,
            host,
            authority: authority.to_string(),
            path_and_query: format!("{}{query}", uri.path()),
        })
    }
}

impl fmt::Display for HttpUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.has_tls { "https" } else { "http" };
        let path = if self.path_and_query == "/" { "/" } else { "/..." };
        write!(formatter, "{scheme}://{}{path}", self.authority)
    }
}

impl fmt::Debug for HttpUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl From<HttpUrl> for String {
    fn from(url: HttpUrl) -> Self {
        url.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn url_is_parsed_and_its_path_is_redacted() {
        let url = HttpUrl::try_from("https://[::1]/services/secret?a=b".to_owned()).unwrap();
        assert_eq!(
            (&*url.host, url.port, &*url.path_and_query),
            ("::1", 443, "/services/secret?a=b")
        );
        assert_eq!(format!("{url} {url:?}"), "https://[::1]/... https://[::1]/...");
    }

    #[test]
    fn invalid_url_is_rejected() {
        for text in ["", "hub/x", "ftp://hub", "http://", "http://hub:70000", "http://me:pw@hub/"] {
            assert!(HttpUrl::try_from(text.to_owned()).is_err(), "{text}");
        }
    }
}
