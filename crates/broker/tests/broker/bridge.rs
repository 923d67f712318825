//! A Mosquitto broker that bridges to the embedded broker.

use bytes::BytesMut;
use reticent_broker::{Broker, DiscardReason};
use reticent_service::mqtt::Event;
use rumqttc::{Connect, Packet, QoS};
use tokio::io::AsyncWriteExt;

use crate::fixtures::*;
use crate::log_capture::LogCapture;
use crate::mosquitto::Mosquitto;
use crate::tls::start_tls_broker;

const STATE_TOPIC: &str = "$SYS/broker/connection/host.site/state";

/// Connects as Mosquitto does by default: with a persistent session, a will under `$SYS`, and the
/// high bit of the protocol level set.
async fn connect_bridge(broker: &Broker, connect: Connect) -> RawClient {
    let mut bytes = BytesMut::new();
    Connect { clean_session: false, ..with_will(connect, STATE_TOPIC) }.write(&mut bytes).unwrap();
    bytes[8] |= 0x80;
    let mut bridge = RawClient::open_socket(broker).await;
    bridge.stream.write_all(&bytes).await.unwrap();
    let Some(Packet::ConnAck(ack)) = bridge.receive().await else { panic!("expected a CONNACK") };
    assert_eq!((ack.code, ack.session_present), (rumqttc::ConnectReturnCode::Success, false));
    bridge
}

#[tokio::test]
async fn bridge_stays_connected_after_unpublished_messages() {
    let broker = start_device_broker();
    let mut local_client = connect_local(&broker, "#").await;
    let mut bridge = connect_bridge(&broker, build_device_connect("a")).await;
    for topic in [STATE_TOPIC, "up/b", "up/a"] {
        assert!(bridge.publish(topic, "1").await, "{topic}");
    }
    assert_eq!(receive_event(&mut local_client).await, live_event("up/a", "1"));
    assert_eq!(broker.discards(), [(DiscardReason::Forbidden, 1)].into());
}

#[tokio::test]
async fn bridge_gets_retain_flag_and_no_echo() {
    let broker = start_open_broker();
    let local_client = connect_local(&broker, "unused").await;
    let mut bridge = connect_bridge(&broker, build_connect("a")).await;
    assert!(bridge.subscribe("#", QoS::AtMostOnce).await);
    assert!(bridge.publish("t", "from bridge").await);
    local_client.publish_retained("t", "from broker");
    let message = bridge.receive_message().await;
    assert_eq!((&message.payload[..], message.retain), (&b"from broker"[..], true));
}

#[tokio::test]
#[ignore = "needs mosquitto"]
async fn mosquitto_bridge_forwards_both_ways() {
    for extra_setting in ["", "try_private false", "bridge_protocol_version mqttv50"] {
        let (log, (broker, directory)) = (LogCapture::start(), start_tls_broker());
        let mut local_client = connect_local(&broker, "up/a").await;
        local_client.publish_retained("down/a", "prediction");
        let settings = format!(
            "connection site\naddress {}\nbridge_cafile ca.pem\nremote_username a\n\
             remote_password a-token\ntopic down/# in 1\ntopic up/# out 1\n{extra_setting}",
            broker.addresses()[1]
        );
        let mosquitto = Mosquitto::start(directory.path(), &settings).await;
        let mut session = connect_session(build_options(mosquitto.address, "app", "down/#")).await;
        let Event::Message { payload, .. } = with_timeout(session.next_event()).await else {
            panic!("expected a message")
        };
        assert_eq!(payload, "prediction");
        session.publish("up/a", "label");
        assert_eq!(receive_event(&mut local_client).await, live_event("up/a", "label"));

        assert_eq!(broker.discards(), [].into(), "{extra_setting}");
        assert_eq!(log.find_message("client_refused"), None, "{extra_setting}");
        assert!(log.find_message("session_not_kept").is_some(), "{extra_setting}");
    }
}
