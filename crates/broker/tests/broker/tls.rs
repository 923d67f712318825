//! A fleet's TLS identity, and its verification by clients.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{assert_matches, fs};

use reticent_broker::{Broker, Listener, identity};
use reticent_service::mqtt::{Address, Login, Options};
use reticent_service::tls::Trust;
use reticent_service::tls::rustls::ClientConfig;
use reticent_service::tls::rustls::pki_types::UnixTime;
use reticent_service::tls::rustls::time_provider::TimeProvider;
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::fixtures::*;

/// Starts a device broker with a new identity.
pub fn start_tls_broker() -> (Broker, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    identity::create(directory.path(), &["hub.example".into()]).unwrap();
    (start_broker_with_identity(directory.path()), directory)
}

/// The first listener has no TLS, and the second has.
fn start_broker_with_identity(directory: &Path) -> Broker {
    let tls = Some(identity::load_broker_config(directory).unwrap());
    let listeners = [Listener::loopback(), Listener { tls, ..Listener::loopback() }];
    Broker::start(listeners, authenticate_device, UNTHROTTLED).unwrap()
}

/// Returns whether a client with `config` accepts the broker's certificate for `name`.
async fn accepts_certificate(config: ClientConfig, broker: &Broker, name: &'static str) -> bool {
    let stream = TcpStream::connect(broker.addresses()[1]).await.unwrap();
    let connector = TlsConnector::from(Arc::new(config));
    with_timeout(connector.connect(name.try_into().unwrap(), stream)).await.is_ok()
}

#[tokio::test]
async fn tls_does_not_change_counted_traffic() {
    let (mut broker, directory) = start_tls_broker();
    let mut local_client = connect_local(&broker, "up/+").await;
    for (listener, name) in ["a", "b"].into_iter().enumerate() {
        let address = Address::from_socket(broker.addresses()[listener], listener == 1);
        let session = connect_session(Options {
            trust: Trust::Fleet(directory.path().join(identity::CA_FILE)),
            login: Some(Login { username: name.into(), password: format!("{name}-token").into() }),
            keep_alive: Duration::from_secs(3600),
            ..Options::new(address, name)
        })
        .await;
        session.publish(format!("up/{name}"), vec![1; 300_000]);
        session.close().await;
        assert_eq!(
            receive_event(&mut local_client).await,
            live_event(&format!("up/{name}"), vec![1; 300_000])
        );
    }
    wait_until(|| broker.traffic().values().all(|traffic| traffic.connections == 0)).await;
    broker.shutdown().await;
    assert_eq!(broker.traffic()["a"], broker.traffic()["b"]);
}

#[tokio::test]
async fn device_accepts_own_fleet_by_any_name_in_1970() {
    #[derive(Debug)]
    struct UnsetClock;
    impl TimeProvider for UnsetClock {
        fn current_time(&self) -> Option<UnixTime> {
            Some(UnixTime::since_unix_epoch(Duration::ZERO))
        }
    }
    let (broker, directory) = start_tls_broker();
    let (other_fleet, _) = start_tls_broker();
    let mut config =
        Trust::Fleet(directory.path().join(identity::CA_FILE)).build_client_config(None).unwrap();
    config.time_provider = Arc::new(UnsetClock);
    for name in ["192.0.2.7", "renamed.example"] {
        assert!(!accepts_certificate(config.clone(), &other_fleet, name).await);
        assert!(accepts_certificate(config.clone(), &broker, name).await);
    }
}

#[tokio::test]
async fn standard_client_verifies_names() {
    let (broker, directory) = start_tls_broker();
    let config =
        Trust::Ca(directory.path().join(identity::CA_FILE)).build_client_config(None).unwrap();
    for name in ["localhost", "127.0.0.1", "hub.example"] {
        assert!(accepts_certificate(config.clone(), &broker, name).await, "{name}");
    }
    assert!(!accepts_certificate(config, &broker, "renamed.example").await);
}

#[test]
fn identity_is_private_and_never_overwritten() {
    let directory = tempfile::tempdir().unwrap();
    identity::create(directory.path(), &[]).unwrap();
    let key = directory.path().join(identity::KEY_FILE);
    for path in [&key, &directory.path().join(identity::CA_KEY_FILE)] {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
    assert_matches!(identity::create(directory.path(), &[]), Err(identity::Error::Exists(_)));
    assert!(Trust::Fleet(key).build_client_config(None).is_err(), "a key is not a CA");
}

#[tokio::test]
async fn reissued_certificate_adds_name_under_same_ca() {
    let (_, directory) = start_tls_broker();
    let ca_path = directory.path().join(identity::CA_FILE);
    let configs = [Trust::Fleet(ca_path.clone()), Trust::Ca(ca_path)]
        .map(|trust| trust.build_client_config(None).unwrap());
    identity::reissue(directory.path(), &["new.example".into(), "192.0.2.7".into()]).unwrap();

    let broker = start_broker_with_identity(directory.path());
    for config in configs {
        for name in ["new.example", "192.0.2.7", "hub.example", "localhost"] {
            assert!(accepts_certificate(config.clone(), &broker, name).await, "{name}");
        }
    }
}

#[test]
fn reissue_rejects_invalid_input_without_changes() {
    use identity::Error::{CaKeyMismatch, CaKeyMissing, Exists, InvalidName};
    let directories = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [directory, other_directory] = directories.each_ref().map(TempDir::path);
    identity::create(directory, &[]).unwrap();
    identity::create(other_directory, &[]).unwrap();
    let read_certificate = || fs::read(directory.join(identity::CERTIFICATE_FILE)).unwrap();
    let (original, ca_key_path) = (read_certificate(), directory.join(identity::CA_KEY_FILE));

    assert_matches!(identity::reissue(directory, &["a b".into()]), Err(InvalidName(_)));
    assert_matches!(identity::add_ca(directory), Err(Exists(_)));
    fs::remove_file(&ca_key_path).unwrap();
    assert_matches!(identity::reissue(directory, &[]), Err(CaKeyMissing(_)));
    fs::copy(other_directory.join(identity::CA_KEY_FILE), &ca_key_path).unwrap();
    assert_matches!(identity::reissue(directory, &[]), Err(CaKeyMismatch(_)));
    assert_eq!(read_certificate(), original);
}

#[tokio::test]
async fn new_ca_keeps_enrolled_devices_connected() {
    let (_, directory) = start_tls_broker();
    let directory = directory.path();
    let ca_path = directory.join(identity::CA_FILE);
    let old_device = Trust::Fleet(ca_path.clone()).build_client_config(None).unwrap();
    fs::remove_file(directory.join(identity::CA_KEY_FILE)).unwrap();
    identity::add_ca(directory).unwrap();
    identity::reissue(directory, &["new.example".into()]).unwrap();
    let updated_device = Trust::Fleet(ca_path.clone()).build_client_config(None).unwrap();
    let application = Trust::Ca(ca_path).build_client_config(None).unwrap();

    let broker = start_broker_with_identity(directory);
    assert!(accepts_certificate(old_device, &broker, "new.example").await);
    assert!(accepts_certificate(updated_device.clone(), &broker, "new.example").await);

    fs::remove_file(directory.join(identity::BROKER_CERTIFICATE_FILE)).unwrap();
    let broker = start_broker_with_identity(directory);
    assert!(accepts_certificate(updated_device, &broker, "new.example").await);
    assert!(accepts_certificate(application, &broker, "new.example").await);
}
