//! TLS configuration: trust anchors, certificates and keys.

mod diagnosis;
mod fleet_verifier;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, InconsistentKeys, RootCertStore};
pub use tokio_rustls::rustls;

pub(crate) use self::diagnosis::diagnose_error;
use self::fleet_verifier::FleetVerifier;
use crate::Secret;
use crate::settings::Error;

/// The trust anchors that a server's certificate is verified against.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Trust {
    /// The system's root certificates. The server name is verified.
    #[default]
    System,
    /// The CA certificates in a PEM file. The server name is verified.
    Ca(PathBuf),
    /// A fleet's private CA in a PEM file. It signs only the coordinator's certificates, so the
    /// server name is not verified and the coordinator can be reached at any address.
    Fleet(PathBuf),
}

impl Trust {
    /// Loads the trust anchors, and builds a client configuration that presents
    /// `client_certificate` if the server requests one.
    pub fn build_client_config(
        &self,
        client_certificate: Option<&CertificateFiles>,
    ) -> Result<ClientConfig, Error> {
        let provider = build_crypto_provider();
        let algorithms = provider.signature_verification_algorithms;
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| Error::new("TLS", error))?;
        let builder = match self {
            Self::System => builder.with_root_certificates(load_system_roots()?),
            Self::Ca(path) => builder.with_root_certificates(load_roots(path)?),
            Self::Fleet(path) => {
                let verifier = FleetVerifier { roots: load_roots(path)?, algorithms };
                builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier))
            }
        };
        Ok(match client_certificate {
            Some(files) => builder.with_client_cert_resolver(files.load()?),
            None => builder.with_no_client_auth(),
        })
    }
}

/// The PEM files of a certificate and its private key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CertificateFiles {
    /// The certificate, followed by any intermediate certificates.
    pub certificate: PathBuf,
    /// The unencrypted private key.
    pub key: PathBuf,
}

impl CertificateFiles {
    /// Loads both files as a certificate resolver for a client or a server.
    pub fn load(&self) -> Result<Arc<SingleCertAndKey>, Error> {
        let key_error = |message: &str| Error::new(self.key.display(), message);
        let chain = load_certificates(&self.certificate)?;
        // The parser's error is discarded, because it can quote a line of the key.
        let key = PrivateKeyDer::from_pem_slice(Secret::read(&self.key)?.expose().as_bytes())
            .map_err(|_| key_error("expected an unencrypted private key in PEM format"))?;
        let key = build_crypto_provider().key_provider.load_private_key(key);
        let key = key.map_err(|error| key_error(&error.to_string()))?;
        let certified_key = CertifiedKey::new(chain, key);
        // Other errors mean that rustls cannot parse the certificate. The peer may still accept
        // it, as Mosquitto accepts an X.509 version 1 client certificate.
        if certified_key.keys_match() == Err(InconsistentKeys::KeyMismatch.into()) {
            let certificate = self.certificate.display();
            return Err(key_error(&format!(
                "the key does not match the certificate {certificate}"
            )));
        }
        Ok(Arc::new(certified_key.into()))
    }
}

/// Returns the cryptography provider for both clients and servers.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but it cross-builds easily")]
pub fn build_crypto_provider() -> Arc<CryptoProvider> {
    use crypto::ring::kx_group::{SECP256R1, SECP384R1, X25519};
    // The provider's default prefers P-384, which takes many times as long.
    let kx_groups = vec![X25519, SECP256R1, SECP384R1];
    Arc::new(CryptoProvider { kx_groups, ..crypto::ring::default_provider() })
}

/// Loads the certificates in the PEM file `path`. The result is never empty.
pub fn load_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let certificates: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(|error| Error::new(path.display(), error))?;
    if certificates.is_empty() {
        return Err(Error::new(path.display(), "expected a certificate in PEM format"));
    }
    Ok(certificates)
}

/// Loads the CA certificates in the PEM file `path` as trust anchors.
pub fn load_roots(path: &Path) -> Result<RootCertStore, Error> {
    build_root_store(load_certificates(path)?)
        .ok_or_else(|| Error::new(path.display(), "expected a CA certificate in PEM format"))
}

fn load_system_roots() -> Result<RootCertStore, Error> {
    build_root_store(rustls_native_certs::load_native_certs().certs).ok_or_else(|| {
        let message = "found no root certificates; install ca-certificates, or set a CA file";
        Error::new("TLS", message)
    })
}

fn build_root_store(certificates: Vec<CertificateDer>) -> Option<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    (!roots.is_empty()).then_some(roots)
}
