//! Connection options, and the settings that they are built from.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rumqttc::QoS;
use serde::{Deserialize, Serialize};
use tokio_rustls::TlsConnector;

use super::address::Address;
use super::meter::Meter;
use crate::Secret;
use crate::settings::Error;
use crate::tls::{CertificateFiles, Trust};

/// The default packet size limit, in bytes.
pub const MAX_PACKET_BYTES: usize = 1 << 20;

/// The configuration of a [`Session`](super::Session). Start from [`Options::new`] or
/// [`BrokerSettings::build_options`].
#[derive(Clone, Debug)]
pub struct Options {
    /// The broker's address.
    pub address: Address,
    /// Must be unique among the broker's clients.
    pub client_id: String,
    /// The trust anchors for an `mqtts://` broker.
    pub trust: Trust,
    /// The certificate for an `mqtts://` broker that authenticates clients by TLS.
    pub client_certificate: Option<CertificateFiles>,
    /// The username and password, if the broker requires them.
    pub login: Option<Login>,
    /// Topic filters, subscribed to on every connection.
    pub subscriptions: Vec<String>,
    /// The topics that are published and subscribed to at QoS 0, because the caller retransmits
    /// their messages.
    pub qos_0_filters: Vec<String>,
    /// Whether a refused subscription causes a reconnect. Otherwise it is only logged.
    pub requires_all_subscriptions: bool,
    /// The message that the broker publishes if the connection ends without a DISCONNECT.
    pub will: Option<Will>,
    /// The keep-alive interval in the CONNECT, and the idle time before a ping unless
    /// [`Session::set_ping_interval`](super::Session::set_ping_interval) shortens that.
    pub keep_alive: Duration,
    /// Counts and limits the bytes on the network link.
    pub meter: Option<Meter>,
    /// Larger messages are counted and skipped, in both directions.
    pub max_packet_bytes: usize,
    /// The capacity of the send queue, and of the receive queue.
    pub queue_bytes: u32,
}

impl Options {
    /// Returns the options of an anonymous client with no subscriptions.
    pub fn new(address: Address, client_id: impl Into<String>) -> Self {
        Self {
            address,
            client_id: client_id.into(),
            trust: Trust::System,
            client_certificate: None,
            login: None,
            subscriptions: Vec::new(),
            qos_0_filters: Vec::new(),
            requires_all_subscriptions: true,
            will: None,
            keep_alive: Duration::from_secs(30),
            meter: None,
            max_packet_bytes: MAX_PACKET_BYTES,
            queue_bytes: 8 << 20,
        }
    }

    /// Returns the QoS of `topic`, which may also be one of `qos_0_filters`.
    pub(super) fn select_qos(&self, topic: &str) -> QoS {
        let is_match = self.qos_0_filters.iter().any(|filter| rumqttc::matches(topic, filter));
        if is_match { QoS::AtMostOnce } else { QoS::AtLeastOnce }
    }

    /// Returns `None` for an `mqtt://` address.
    pub(super) fn build_tls_connector(&self) -> Result<Option<TlsConnector>, Error> {
        if !self.address.tls {
            return Ok(None);
        }
        let config = self.trust.build_client_config(self.client_certificate.as_ref())?;
        Ok(Some(Arc::new(config).into()))
    }
}

/// A client's credentials.
#[derive(Clone, Debug)]
pub struct Login {
    /// The MQTT user name.
    pub username: String,
    /// The password or token.
    pub password: Secret,
}

/// An MQTT will message.
#[derive(Clone, Debug)]
pub struct Will {
    /// The topic to publish it to.
    pub topic: String,
    /// The payload.
    pub payload: Bytes,
    /// Whether the broker retains it for later subscribers.
    pub retained: bool,
}

/// The settings that identify a broker and authenticate both ends of the connection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BrokerSettings {
    /// The broker's address.
    pub url: Address,
    /// Without it, the client is anonymous.
    pub username: Option<String>,
    /// The file that contains the password of `username`.
    pub password_file: Option<PathBuf>,
    /// The CA of the broker's certificate. The default is the system's root certificates.
    pub ca_file: Option<PathBuf>,
    /// The client certificate. Requires `key_file`.
    pub certificate_file: Option<PathBuf>,
    /// The private key of `certificate_file`.
    pub key_file: Option<PathBuf>,
}

impl BrokerSettings {
    /// Reads the password and builds the options. Relative paths are resolved against `directory`.
    pub fn build_options(&self, directory: &Path, client_id: String) -> Result<Options, Error> {
        let resolve = |path: &Option<PathBuf>| path.as_ref().map(|path| directory.join(path));
        let password = resolve(&self.password_file).map(|path| Secret::read(&path)).transpose()?;
        let password = password.unwrap_or_else(|| "".into());
        let client_certificate = match (resolve(&self.certificate_file), resolve(&self.key_file)) {
            (None, None) => None,
            (Some(_), None) => return Err(Error::new("certificate_file", "requires `key_file`")),
            (None, Some(_)) => return Err(Error::new("key_file", "requires `certificate_file`")),
            (Some(certificate), Some(key)) => Some(CertificateFiles { certificate, key }),
        };
        if client_certificate.is_some() && !self.url.tls {
            let message = format!("requires an mqtts:// broker, got {}", self.url);
            return Err(Error::new("certificate_file", message));
        }
        Ok(Options {
            login: self.username.clone().map(|username| Login { username, password }),
            trust: resolve(&self.ca_file).map_or(Trust::System, Trust::Ca),
            client_certificate,
            ..Options::new(self.url.clone(), client_id)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_options(url: &str, settings: &str) -> Result<Options, Error> {
        let settings: BrokerSettings =
            toml::from_str(&format!("url = '{url}'\n{settings}")).unwrap();
        settings.build_options(Path::new("/site"), "id".into())
    }

    #[test]
    fn paths_are_relative_to_directory() {
        let settings = "ca_file = 'ca.pem'\ncertificate_file = 'a.pem'\nkey_file = '/a.key'";
        let options = build_options("mqtts://hub", settings).unwrap();
        assert_eq!(options.trust, Trust::Ca("/site/ca.pem".into()));
        let expected = CertificateFiles { certificate: "/site/a.pem".into(), key: "/a.key".into() };
        assert_eq!(options.client_certificate, Some(expected));
    }

    #[test]
    fn client_certificate_requires_key_and_tls() {
        for (url, settings, expected) in [
            ("mqtts://hub", "certificate_file = 'a'", "requires `key_file`"),
            ("mqtts://hub", "key_file = 'b'", "requires `certificate_file`"),
            ("mqtt://hub", "certificate_file = 'a'\nkey_file = 'b'", "got mqtt://hub:1883"),
        ] {
            let error = build_options(url, settings).unwrap_err();
            assert!(error.to_string().ends_with(expected), "{error}");
        }
    }
}
