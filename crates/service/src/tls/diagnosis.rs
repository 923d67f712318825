//! The cause and the fix of a client's TLS error, in an operator's terms.

use std::io;

use tokio_rustls::rustls::{AlertDescription, CertificateError, Error};

const ISSUE_CERTIFICATE: &str = "sign a certificate for the broker with a separate CA and the \
    extension subjectAltName, as under \"Certificates for an external broker\" in docs/broker.md";

/// Describes an `error` from a TLS handshake or stream.
pub fn diagnose_error(error: &io::Error) -> String {
    use AlertDescription::*;
    match error.get_ref().and_then(|source| source.downcast_ref()) {
        Some(Error::InvalidCertificate(error)) => diagnose_certificate(error),
        Some(Error::AlertReceived(CertificateRequired)) => {
            "the broker requires a client certificate; set `certificate_file` and `key_file`".into()
        }
        Some(Error::AlertReceived(
            alert @ (BadCertificate
            | UnsupportedCertificate
            | CertificateRevoked
            | CertificateExpired
            | CertificateUnknown
            | UnknownCA
            | DecryptError),
        )) => format!(
            "the broker rejected the client certificate ({alert:?}); check that `certificate_file` \
             is valid and signed by a CA that the broker trusts"
        ),
        Some(Error::AlertReceived(alert)) => format!(
            "the broker ended the handshake ({alert:?}); check that it supports TLS 1.2 or 1.3, \
             and whether it requires a client certificate"
        ),
        _ => format!("{error}; check that the port uses TLS"),
    }
}

fn diagnose_certificate(error: &CertificateError) -> String {
    use CertificateError::*;
    let webpki_error = match error {
        Other(other) => other.0.downcast_ref(),
        _ => None,
    };
    match (error, webpki_error) {
        (_, Some(webpki::Error::UnsupportedCertVersion)) => format!(
            "the broker's certificate is X.509 version 1, expected version 3; {ISSUE_CERTIFICATE}"
        ),
        (_, Some(webpki::Error::CaUsedAsEndEntity)) => format!(
            "the broker's certificate is a self-signed or CA certificate (CA:TRUE), expected a \
             server certificate; {ISSUE_CERTIFICATE}"
        ),
        (NotValidForNameContext { expected, presented }, _) if presented.is_empty() => format!(
            "the broker's certificate has no subjectAltName, and its common name is not used to \
             verify {}; {ISSUE_CERTIFICATE}",
            expected.to_str()
        ),
        (NotValidForNameContext { .. }, _) => {
            format!("{error}; connect by a name that the certificate lists, or reissue it")
        }
        (ExpiredContext { .. } | NotValidYetContext { .. }, _) => {
            format!("{error}; check this machine's clock, or renew the broker's certificate")
        }
        (UnknownIssuer | BadSignature, _) => {
            "the broker's certificate is not signed by a trusted CA; set the CA file to the \
             certificate of the CA that signed it"
                .into()
        }
        _ => format!("the broker's certificate is invalid ({error}); {ISSUE_CERTIFICATE}"),
    }
}
