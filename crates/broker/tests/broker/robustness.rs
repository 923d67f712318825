//! The broker keeps serving after client faults. The first four cases crash rumqttd's own server.

use bytes::BytesMut;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use reticent_broker::{Broker, Limits};
use rumqttc::{Connect, ConnectReturnCode, Packet, PubAck, PubRel, QoS, Subscribe, Unsubscribe};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::fixtures::*;

async fn assert_serving(broker: &Broker) {
    let mut client = RawClient::connect(broker, build_connect("probe")).await;
    assert!(client.subscribe("probe", QoS::AtLeastOnce).await);
    assert!(client.publish("probe", "alive").await);
    assert_eq!(client.receive_message().await.payload, "alive");
}

fn encode_packets(packets: impl IntoIterator<Item = Packet>) -> BytesMut {
    let mut bytes = BytesMut::new();
    packets.into_iter().for_each(|packet| _ = packet.write(&mut bytes, usize::MAX).unwrap());
    bytes
}

#[tokio::test(flavor = "multi_thread")]
async fn reset_before_connack_is_harmless() {
    let broker = start_open_broker();
    for _ in 0..200 {
        let mut client = RawClient::open_socket(&broker).await;
        client.send(Packet::Connect(with_will(build_connect("resetting"), "will"))).await;
        client.reset();
    }
    assert_serving(&broker).await;
}

#[tokio::test]
async fn topic_may_start_with_non_ascii_character() {
    let broker = start_open_broker();
    let mut local_client = connect_local(&broker, "é/+").await;
    assert!(RawClient::connect(&broker, build_connect("a")).await.publish("é/x", "ça va").await);
    assert_eq!(receive_event(&mut local_client).await, live_event("é/x", "ça va"));
}

#[tokio::test]
async fn refused_client_may_retry_with_any_id() {
    let broker = start_broker_with_limits(Limits { connections: 1, ..UNTHROTTLED });
    let _stale = RawClient::connect(&broker, build_connect("$a/+/#")).await;
    for _ in 0..20 {
        let refusal = RawClient::try_connect(&broker, build_connect("late")).await.err();
        assert_eq!(refusal, Some(ConnectReturnCode::ServiceUnavailable));
    }
    let mut reconnected = RawClient::connect(&broker, build_connect("$a/+/#")).await;
    assert_eq!(reconnected.request(Packet::Disconnect).await, None);
    assert_serving(&broker).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn qos_0_subscriber_may_reset_with_backlog() {
    let broker = start_open_broker();
    let local_client = connect_local(&broker, "unused").await;
    for _ in 0..50 {
        let mut client = RawClient::connect(&broker, build_connect("a")).await;
        assert!(client.subscribe("flood", QoS::AtMostOnce).await);
        (0..1000).for_each(|_| local_client.publish("flood", &[0; 500][..]));
        client.receive_message().await;
        client.reset();
    }
    assert_serving(&broker).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn reconnects_leak_no_connections() {
    let broker = start_open_broker();
    for index in 0..5000 {
        let mut client =
            RawClient::connect(&broker, build_connect(&format!("client-{}", index % 7))).await;
        assert!(client.subscribe("t/#", QoS::AtLeastOnce).await);
        assert!(client.publish("t/x", "x").await);
        client.reset();
    }
    wait_until(|| broker.traffic().values().all(|traffic| traffic.connections == 0)).await;
    assert_serving(&broker).await;
}

#[tokio::test]
async fn packets_sent_with_connect_are_handled() {
    let broker = start_open_broker();
    let mut local_client = connect_local(&broker, "t").await;
    let publish = Packet::Publish(build_publish("t", QoS::AtMostOnce, "pipelined"));
    let mut client = RawClient::open_socket(&broker).await;
    client
        .stream
        .write_all(&encode_packets([Packet::Connect(build_connect("a")), publish]))
        .await
        .unwrap();
    assert_eq!(receive_event(&mut local_client).await, live_event("t", "pipelined"));
}

#[tokio::test]
async fn corrupt_packets_end_only_their_connection() {
    let valid = encode_packets([
        Packet::Connect(with_will(build_connect("a"), "will")),
        Packet::Subscribe(Subscribe { pkid: 1, ..Subscribe::new("a/+", QoS::AtLeastOnce) }),
        Packet::Publish(build_publish("a/b", QoS::ExactlyOnce, "x")),
        Packet::PubRel(PubRel::new(1)),
        Packet::Unsubscribe(Unsubscribe { pkid: 2, ..Unsubscribe::new("a/+") }),
        Packet::PubAck(PubAck::new(1)),
    ]);
    let broker = start_open_broker();
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    for _ in 0..2000 {
        let mut corrupt = valid.clone();
        for _ in 0..2 {
            corrupt[random.random_range(..valid.len())] = random.random();
        }
        let mut client = RawClient::open_socket(&broker).await;
        client.stream.write_all(&corrupt).await.unwrap();
        client.stream.shutdown().await.unwrap();
        while client.receive().await.is_some() {}
    }
    assert_serving(&broker).await;
}

#[tokio::test]
async fn malformed_packet_ends_connection() {
    let broker = start_open_broker();
    let (reserved_flag, packet_id_0) = ([0xc1, 0], [0x82, 6, 0, 0, 0, 1, b't', 0]);
    let (empty_unsubscribe, nul_in_topic) = ([0xa2, 2, 0, 1], [0x30, 3, 0, 1, 0]);
    for packet in [&reserved_flag[..], &packet_id_0, &empty_unsubscribe, &nul_in_topic] {
        let mut client = RawClient::connect(&broker, build_connect("a")).await;
        client.stream.write_all(packet).await.unwrap();
        assert_eq!(client.receive().await, None, "{packet:02x?}");
    }
    let mut client = RawClient::open_socket(&broker).await;
    assert_eq!(client.request(Packet::Connect(build_connect("a\0b"))).await, None);
}

#[tokio::test]
async fn persistent_session_requires_client_id() {
    let connect = Connect { clean_session: false, ..build_connect("") };
    let refusal = RawClient::try_connect(&start_open_broker(), connect).await.err();
    assert_eq!(refusal, Some(ConnectReturnCode::BadClientId));
}

#[tokio::test]
async fn mqtt_3_1_is_refused_with_version_code() {
    let broker = start_open_broker();
    let (mut stream, mut response) = (broker.connect_in_memory().await, Vec::new());
    stream.write_all(b"\x10\x0f\0\x06MQIsdp\x03\x02\0\0\0\x01a").await.unwrap();
    with_timeout(stream.read_to_end(&mut response)).await.unwrap();
    assert_eq!(response, [0x20, 2, 0, 1]);
}
