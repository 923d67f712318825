//! The address of a broker.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use http::uri::Authority;
use serde::{Deserialize, Serialize};

/// `mqtt://host:port` or, with TLS, `mqtts://host:port`. The port defaults to 1883 or 8883.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address {
    /// Whether the scheme is `mqtts`.
    pub tls: bool,
    /// A host name or an IP address, without brackets.
    pub host: String,
    /// The TCP port.
    pub port: u16,
}

/// A string is not a valid [`Address`]. The message omits the string, which may contain a password.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected mqtt://host:port or mqtts://host:port, with no user, password or path")]
pub struct AddressError;

impl Address {
    /// Returns the address of a broker that listens on `socket`.
    pub fn from_socket(socket: SocketAddr, tls: bool) -> Self {
        Self { tls, host: socket.ip().to_string(), port: socket.port() }
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let (tls, default_port, suffix) = match text.split_once("://") {
            Some(("mqtt", suffix)) => (false, 1883, suffix),
            Some(("mqtts", suffix)) => (true, 8883, suffix),
            _ => return Err(AddressError),
        };
        let authority: Authority = suffix.trim_end_matches('/').parse().or(Err(AddressError))?;
        let host = authority.host().trim_matches(['[', ']']);
        let port = match authority.port_u16() {
            None if authority == authority.host() => default_port,
            port => port.ok_or(AddressError)?,
        };
        if host.is_empty() || port == 0 || suffix.contains('@') {
            return Err(AddressError);
        }
        Ok(Self { tls, host: host.to_owned(), port })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tls, host, port } = self;
        let scheme = if *tls { "mqtts" } else { "mqtt" };
        if host.contains(':') {
            write!(formatter, "{scheme}://[{host}]:{port}")
        } else {
            write!(formatter, "{scheme}://{host}:{port}")
        }
    }
}

impl TryFrom<String> for Address {
    type Error = AddressError;

    fn try_from(text: String) -> Result<Self, AddressError> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn display_includes_port() {
        for (input, expected) in [
            ("mqtt://hub", "mqtt://hub:1883"),
            ("mqtts://hub.local/", "mqtts://hub.local:8883"),
            ("mqtts://10.0.0.2:9", "mqtts://10.0.0.2:9"),
            ("mqtt://[::1]", "mqtt://[::1]:1883"),
        ] {
            assert_eq!(input.parse::<Address>().unwrap().to_string(), expected);
        }
    }

    #[test]
    fn invalid_address_is_rejected() {
        let suffixes = ["", ":1", "hub:0", "hub:70000", "hub:x", "me:pw@hub:1", "hub/path", "::1"];
        for suffix in suffixes {
            assert_eq!(
                format!("mqtt://{suffix}").parse::<Address>(),
                Err(AddressError),
                "{suffix}"
            );
        }
        assert_eq!("http://hub".parse::<Address>(), Err(AddressError));
    }
}
