//! Generating the X.509 certificates of a fleet.

use std::collections::BTreeSet;

use rcgen::{
    BasicConstraints, Certificate, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    Error, ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose, date_time_ymd,
};
use reticent_service::tls::rustls::RootCertStore;
use reticent_service::tls::rustls::pki_types::{CertificateDer, ServerName};

/// A fleet's CA. Its name and extensions are derived from its key alone.
pub struct CertificateAuthority(CertifiedIssuer<'static, KeyPair>);

impl CertificateAuthority {
    pub fn new(key: KeyPair) -> Result<Self, Error> {
        // Trust stores look a CA up by its name, so the names of two fleets must differ.
        let suffix = hex::encode(&CertificateParams::default().key_identifier(&key)[..4]);
        let mut params = build_params(&format!("Reticent fleet CA {suffix}"), Vec::new())?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        CertifiedIssuer::self_signed(params, key).map(Self)
    }

    pub fn key(&self) -> &KeyPair {
        self.0.key()
    }

    pub fn to_pem(&self) -> String {
        self.0.pem()
    }

    /// Returns whether `roots` contains a CA with the name and public key of this one.
    pub fn is_trusted_by(&self, roots: &RootCertStore) -> bool {
        webpki::anchor_from_trusted_cert(self.0.der())
            .is_ok_and(|anchor| roots.roots.contains(&anchor.to_owned()))
    }

    pub fn issue_server_certificate(
        &self,
        names: &BTreeSet<String>,
        server_key: &KeyPair,
    ) -> Result<Certificate, Error> {
        let mut params = build_params("Reticent coordinator", names.iter().cloned().collect())?;
        // rcgen derives the default serial number from the key, which a reissued certificate keeps.
        // Browsers reject two certificates with the same issuer and serial number.
        params.serial_number = Some(fastrand::u64(1..).into());
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        params.signed_by(server_key, &self.0)
    }
}

/// Certificates are valid from 1970, for devices that boot without a clock, and never expire.
/// Apple's limit of 825 days also exempts certificates that start before July 2019.
fn build_params(common_name: &str, names: Vec<String>) -> Result<CertificateParams, Error> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = date_time_ymd(1970, 1, 1);
    params.not_after = date_time_ymd(9999, 12, 31);
    Ok(params)
}

/// Returns the loopback names, and this host's name, mDNS name and IP addresses.
pub fn list_host_names() -> impl Iterator<Item = String> {
    let host_name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let mdns_name = format!("{}.local", host_name.split('.').next().unwrap_or_default());
    // A sandbox may hide the interfaces. That is not an error, because devices verify no name.
    let interfaces = if_addrs::get_if_addrs().into_iter().flatten();
    let names = ["localhost".into(), "127.0.0.1".into(), "::1".into(), host_name, mdns_name];
    let addresses = interfaces.map(|interface| interface.ip().to_string());
    names.into_iter().chain(addresses).filter(|name| is_server_name(name))
}

/// Returns the DNS names among the subject alternative names of `certificate`.
pub fn read_dns_names(certificate: &CertificateDer) -> Vec<String> {
    webpki::EndEntityCert::try_from(certificate)
        .map_or_default(|certificate| certificate.valid_dns_names().map(String::from).collect())
}

pub fn is_server_name(name: &str) -> bool {
    ServerName::try_from(name).is_ok()
}
