//! The files of a fleet's TLS identity: its private CA, and the coordinator's certificate.
//!
//! The CA signs only the coordinator's certificates. Devices therefore do not verify the server
//! name, and accept a reissued certificate without any change on the device.

mod certificates;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256};
use reticent_service::tls::rustls::ServerConfig;
use reticent_service::tls::{self, CertificateFiles};
use reticent_service::{Secret, settings};

use self::certificates::{CertificateAuthority, is_server_name, list_host_names, read_dns_names};

/// The CA's certificate, which every client needs. It is public.
pub const CA_FILE: &str = "ca.pem";
/// The CA's private key. Only [`reissue`] reads it.
pub const CA_KEY_FILE: &str = "ca.key";
/// The coordinator's certificate.
pub const CERTIFICATE_FILE: &str = "server.pem";
/// The coordinator's private key.
pub const KEY_FILE: &str = "server.key";
/// If this certificate exists, the broker presents it instead of [`CERTIFICATE_FILE`]. After
/// [`add_ca`], it is the certificate that the enrolled devices trust.
pub const BROKER_CERTIFICATE_FILE: &str = "broker.pem";

/// The reason why a certificate could not be issued.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A new CA would lock out every device that trusts the existing one.
    #[error("{0} already exists; to replace the fleet's identity, move it away and enroll again")]
    Exists(PathBuf),
    /// The CA's private key is not in the directory.
    #[error("the CA key {0} does not exist")]
    CaKeyMissing(PathBuf),
    /// The CA's private key belongs to another CA.
    #[error("{0} is not the key of a CA in {CA_FILE}")]
    CaKeyMismatch(PathBuf),
    /// A requested name is invalid.
    #[error("`{0}` is neither a host name nor an IP address")]
    InvalidName(String),
    /// A certificate or key could not be read.
    #[error(transparent)]
    Read(#[from] settings::Error),
    /// A file or directory could not be written.
    #[error("cannot write {0}")]
    Write(PathBuf, #[source] io::Error),
    /// A key or certificate could not be generated.
    #[error("cannot generate the certificate")]
    Generate(#[from] rcgen::Error),
}

/// Writes a new CA and a new server certificate, with their keys, to `directory`. Fails if any of
/// these files exists.
///
/// The certificate lists localhost, this host's name and addresses, and `extra_names`.
pub fn create(directory: &Path, extra_names: &[String]) -> Result<(), Error> {
    let paths = [CA_FILE, CA_KEY_FILE, CERTIFICATE_FILE, KEY_FILE].map(|name| directory.join(name));
    if let Some(path) = paths.iter().find(|path| path.exists()) {
        return Err(Error::Exists(path.clone()));
    }
    let names = collect_names(extra_names)?;
    let (ca, server_key) = (CertificateAuthority::new(generate_key()?)?, generate_key()?);
    let certificate = ca.issue_server_certificate(&names, &server_key)?;

    let [ca_path, ca_key_path, certificate_path, key_path] = paths;
    fs::create_dir_all(directory).map_err(|error| Error::Write(directory.to_owned(), error))?;
    write_key(&key_path, &server_key)?;
    write_key(&ca_key_path, ca.key())?;
    write_atomically(&certificate_path, certificate.pem().as_bytes())?;
    write_atomically(&ca_path, ca.to_pem().as_bytes())
}

/// Replaces the server certificate in `directory` with one from the same CA, for the same key.
///
/// Returns the names that it lists: those that [`create`] would list now, and the DNS names of the
/// previous certificate.
pub fn reissue(directory: &Path, extra_names: &[String]) -> Result<BTreeSet<String>, Error> {
    let mut names = collect_names(extra_names)?;
    let ca_key_path = directory.join(CA_KEY_FILE);
    if !ca_key_path.exists() {
        return Err(Error::CaKeyMissing(ca_key_path));
    }
    let ca = CertificateAuthority::new(read_key(&ca_key_path)?)?;
    if !ca.is_trusted_by(&tls::load_roots(&directory.join(CA_FILE))?) {
        return Err(Error::CaKeyMismatch(ca_key_path));
    }
    let certificate_path = directory.join(CERTIFICATE_FILE);
    names.extend(read_dns_names(&tls::load_certificates(&certificate_path)?[0]));
    let certificate = ca.issue_server_certificate(&names, &read_key(&directory.join(KEY_FILE))?)?;
    write_atomically(&certificate_path, certificate.pem().as_bytes())?;
    Ok(names)
}

/// Adds a new CA to an identity whose CA key is lost, so that [`reissue`] can sign with it.
///
/// [`CA_FILE`] then contains the new CA and the previous ones. The current server certificate is
/// copied to [`BROKER_CERTIFICATE_FILE`], so devices that have only a previous CA still connect.
pub fn add_ca(directory: &Path) -> Result<(), Error> {
    let [ca_path, ca_key_path, certificate_path, broker_path] =
        [CA_FILE, CA_KEY_FILE, CERTIFICATE_FILE, BROKER_CERTIFICATE_FILE]
            .map(|name| directory.join(name));
    if ca_key_path.exists() {
        return Err(Error::Exists(ca_key_path));
    }
    let read =
        |path: &Path| fs::read(path).map_err(|error| settings::Error::new(path.display(), error));
    if !broker_path.exists() {
        write_atomically(&broker_path, &read(&certificate_path)?)?;
    }
    let ca = CertificateAuthority::new(generate_key()?)?;
    write_atomically(&ca_path, &[ca.to_pem().into_bytes(), read(&ca_path)?].concat())?;
    write_key(&ca_key_path, ca.key())
}

/// Returns the TLS configuration of the HTTP server, from the files in `directory`.
pub fn load_server_config(directory: &Path) -> Result<Arc<ServerConfig>, settings::Error> {
    load_config(directory, CERTIFICATE_FILE)
}

/// Returns the TLS configuration of the broker, from the files in `directory`.
pub fn load_broker_config(directory: &Path) -> Result<Arc<ServerConfig>, settings::Error> {
    let has_own_certificate = directory.join(BROKER_CERTIFICATE_FILE).exists();
    load_config(
        directory,
        if has_own_certificate { BROKER_CERTIFICATE_FILE } else { CERTIFICATE_FILE },
    )
}

fn load_config(directory: &Path, file_name: &str) -> Result<Arc<ServerConfig>, settings::Error> {
    let files =
        CertificateFiles { certificate: directory.join(file_name), key: directory.join(KEY_FILE) };
    let builder = ServerConfig::builder_with_provider(tls::build_crypto_provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| settings::Error::new("TLS", error))?;
    Ok(Arc::new(builder.with_no_client_auth().with_cert_resolver(files.load()?)))
}

/// Returns this host's names and `extra_names`.
fn collect_names(extra_names: &[String]) -> Result<BTreeSet<String>, Error> {
    match extra_names.iter().find(|name| !is_server_name(name)) {
        Some(name) => Err(Error::InvalidName(name.clone())),
        None => Ok(list_host_names().chain(extra_names.iter().cloned()).collect()),
    }
}

/// A handshake with rcgen's default, P-384, takes several times as long on both sides.
fn generate_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)
}

fn read_key(path: &Path) -> Result<KeyPair, settings::Error> {
    KeyPair::from_pem(Secret::read(path)?.expose())
        .map_err(|_| settings::Error::new(path.display(), "expected a PKCS #8 key in PEM format"))
}

fn write_key(path: &Path, key: &KeyPair) -> Result<(), Error> {
    let key = Secret::from(key.serialize_pem().trim_end());
    key.write(path).map_err(|error| Error::Write(path.to_owned(), error))
}

fn write_atomically(path: &Path, content: &[u8]) -> Result<(), Error> {
    let temporary_path = path.with_added_extension("new");
    let write = || {
        let mut file = File::create(&temporary_path)?;
        file.write_all(content)?;
        file.sync_all()?;
        fs::rename(&temporary_path, path)
    };
    write().map_err(|error| Error::Write(path.to_owned(), error))
}
