//! Log messages give the cause of a fault and the values involved, without their other fields.

use reticent_broker::Limits;
use reticent_service::mqtt::{Address, Login, Options, Session};
use rumqttc::Connect;
use tokio::net::TcpSocket;

use crate::fixtures::*;
use crate::log_capture::LogCapture;

#[tokio::test]
async fn duplicate_client_id_is_logged_by_both_sides() {
    let (log, broker) = (LogCapture::start(), start_open_broker());
    let options = build_options(broker.addresses()[0], "porch", "t");
    let _sessions = [options.clone(), options].map(|options| Session::start(options).unwrap());
    log.assert_event("client_replaced", &["\"porch\"", "same client id"]).await;
    log.assert_event("mqtt_client_id_clash", &["\"porch\"", "mqtt://127.0.0.1"]).await;
}

#[tokio::test]
async fn refused_login_is_logged_without_token() {
    let (log, broker) = (LogCapture::start(), start_device_broker());
    let login = Some(Login { username: "porch".into(), password: "hunter2".into() });
    let options = Options { login, ..build_options(broker.addresses()[0], "id", "t") };
    let _session = Session::start(options).unwrap();
    log.assert_event("client_refused", &["\"id\"", "wrong or revoked"]).await;
    log.assert_event("mqtt_login_refused", &["porch", "mqtt://127.0.0.1"]).await;
    assert!(!log.read_text().contains("hunter2"));
}

#[tokio::test]
async fn unreachable_broker_is_logged_with_address_and_error() {
    let (log, bound_socket) = (LogCapture::start(), TcpSocket::new_v4().unwrap());
    bound_socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = Address::from_socket(bound_socket.local_addr().unwrap(), false);
    let _session = Session::start(Options::new(address.clone(), "a")).unwrap();
    log.assert_event("mqtt_unreachable", &[&address.to_string(), "Connection refused"]).await;
}

#[tokio::test]
async fn broker_packet_limit_is_not_reported_as_duplicate_id() {
    let log = LogCapture::start();
    let broker = start_broker_with_limits(Limits { packet_bytes: 1000, ..UNTHROTTLED });
    let mut session = connect_session(build_options(broker.addresses()[0], "a", "unused")).await;
    for _ in 0..4 {
        session.publish("status", vec![0; 1990]);
        assert_reconnects(&mut session).await;
    }
    log.assert_event("mqtt_message_rejected", &["2000 bytes", "\"status\"", "size limit"]).await;
    assert_eq!(log.find_message("mqtt_client_id_clash"), None);
}

#[tokio::test]
async fn persistent_session_request_is_logged() {
    let (log, broker) = (LogCapture::start(), start_open_broker());
    RawClient::connect(&broker, build_connect("clean")).await;
    assert_eq!(log.find_message("session_not_kept"), None);
    let connect = Connect { clean_session: false, ..build_connect("persistent") };
    RawClient::connect(&broker, connect).await;
    log.assert_event("session_not_kept", &["\"persistent\""]).await;
}
