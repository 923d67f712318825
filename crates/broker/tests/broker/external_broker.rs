//! The client session against Mosquitto, with certificates from OpenSSL.

use std::path::Path;
use std::process::Command;

use reticent_service::mqtt::{Address, BrokerSettings, Options, Session};
use tempfile::TempDir;

use crate::fixtures::*;
use crate::log_capture::LogCapture;
use crate::mosquitto::Mosquitto;

/// `version_1.crt` and `client.crt` are signed as in mosquitto-tls(7), and `server.crt` as in
/// docs/broker.md. `-x509v1` is needed from OpenSSL 3.2 on, and unknown before.
const GENERATE_CERTIFICATES: &str = r"
    new_key='-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes'
    sign='openssl x509 -req -CA ca.crt -CAkey ca.key -CAcreateserial -days 2'
    openssl req -new -x509 $new_key -keyout ca.key -out ca.crt -subj /CN=CA
    for name in server client; do
        openssl req -new $new_key -keyout $name.key -out $name.csr -subj /CN=127.0.0.1
    done
    openssl req -in server.csr -x509v1 -CA ca.crt -CAkey ca.key -out version_1.crt ||
        $sign -in server.csr -out version_1.crt
    $sign -in client.csr -out client.crt
    echo basicConstraints=CA:FALSE | $sign -in server.csr -out common_name.crt -extfile /dev/stdin
    echo subjectAltName=DNS:hub | $sign -in server.csr -out other_name.crt -extfile /dev/stdin
    echo subjectAltName=IP:127.0.0.1 | $sign -in server.csr -out server.crt -extfile /dev/stdin
    openssl req -new -x509 -key server.key -out self_signed.crt -subj /CN=127.0.0.1
";

fn generate_certificates() -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    let mut shell = Command::new("sh");
    let output =
        shell.args(["-ec", GENERATE_CERTIFICATES]).current_dir(&directory).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    directory
}

fn build_tls_options(
    mosquitto: &Mosquitto,
    directory: &Path,
    ca_file: &str,
    certificate_and_key: Option<[&str; 2]>,
) -> Options {
    let settings = BrokerSettings {
        url: Address::from_socket(mosquitto.address, true),
        username: None,
        password_file: None,
        ca_file: Some(ca_file.into()),
        certificate_file: certificate_and_key.map(|[certificate, _]| certificate.into()),
        key_file: certificate_and_key.map(|[_, key]| key.into()),
    };
    settings.build_options(directory, "a".into()).unwrap()
}

#[tokio::test]
#[ignore = "needs mosquitto and openssl"]
async fn rejected_server_certificate_is_diagnosed() {
    let directory = generate_certificates();
    for (certificate, ca_file, expected) in [
        ("version_1.crt", "ca.crt", ["version 1", "subjectAltName"]),
        ("common_name.crt", "ca.crt", ["has no subjectAltName", "127.0.0.1"]),
        ("self_signed.crt", "self_signed.crt", ["self-signed", "separate CA"]),
        ("other_name.crt", "ca.crt", ["hub", "connect by a name"]),
        ("server.crt", "self_signed.crt", ["not signed by a trusted CA", "CA file"]),
    ] {
        let log = LogCapture::start();
        let settings = format!("certfile {certificate}\nkeyfile server.key");
        let mosquitto = Mosquitto::start(directory.path(), &settings).await;
        let options = build_tls_options(&mosquitto, directory.path(), ca_file, None);
        let _session = Session::start(options).unwrap();
        log.assert_event("mqtt_tls_failed", &expected).await;
    }
}

#[tokio::test]
#[ignore = "needs mosquitto and openssl"]
async fn client_certificate_authenticates_session() {
    let directory = generate_certificates();
    let settings =
        "cafile ca.crt\ncertfile server.crt\nkeyfile server.key\nrequire_certificate true";
    let mosquitto = Mosquitto::start(directory.path(), settings).await;
    let build = |files| build_tls_options(&mosquitto, directory.path(), "ca.crt", files);
    drop(connect_session(build(Some(["client.crt", "client.key"]))).await);

    let error = Session::start(build(Some(["server.crt", "client.key"]))).unwrap_err();
    assert!(error.to_string().contains("the key does not match"), "{error}");
    for (files, expected) in [
        (None, "requires a client certificate"),
        (Some(["self_signed.crt", "server.key"]), "rejected the client certificate"),
    ] {
        let log = LogCapture::start();
        let _session = Session::start(build(files)).unwrap();
        log.assert_event("mqtt_tls_failed", &[expected]).await;
    }
}

#[tokio::test]
#[ignore = "needs mosquitto"]
async fn mosquitto_packet_limit_is_diagnosed() {
    let (log, directory) = (LogCapture::start(), tempfile::tempdir().unwrap());
    let mosquitto = Mosquitto::start(directory.path(), "max_packet_size 1000").await;
    let options = build_options(mosquitto.address, "a", "unused");
    let mut session = connect_session(Options { qos_0_filters: vec!["#".into()], ..options }).await;
    for _ in 0..4 {
        session.publish("status", vec![0; 199_990]);
        assert_reconnects(&mut session).await;
    }
    log.assert_event("mqtt_message_rejected", &["200000 bytes", "size limit"]).await;
    assert_eq!(log.find_message("mqtt_client_id_clash"), None);
}
