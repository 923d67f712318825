//! Each documented limit is enforced, and affects only the client that exceeds it.

use std::assert_matches;

use reticent_broker::limits::{
    MAX_CONNECTIONS_PER_PRINCIPAL, MAX_HANDSHAKES, MAX_NAME_BYTES, MAX_RETAINED_BYTES,
    MAX_SUBSCRIPTIONS, MAX_TOPICS,
};
use reticent_broker::{Broker, DiscardReason, Error, Limits, Listener, allow_all};
use rumqttc::{Connect, Packet, QoS};
use tokio::io::AsyncWriteExt;

use crate::fixtures::*;

#[tokio::test]
async fn invalid_listener_is_rejected() {
    let broker = start_open_broker();
    let start = |address| Broker::start([Listener { address, tls: None }], allow_all, UNTHROTTLED);
    assert_matches!(start(broker.addresses()[0]).err(), Some(Error::Bind { .. }));
    assert_matches!(start(([0, 0, 0, 0], 0).into()).err(), Some(Error::TlsRequired(_)));
}

#[tokio::test]
async fn oversized_packet_is_refused_by_header() {
    let broker = start_broker_with_limits(Limits { packet_bytes: 100, ..UNTHROTTLED });
    let mut client = RawClient::connect(&broker, build_connect("a")).await;
    assert!(client.publish("t", [0; 95]).await);
    client.stream.write_all(&[0x30, 101]).await.unwrap();
    assert_eq!(client.receive().await, None);
    assert_eq!(broker.discards(), [(DiscardReason::Oversized, 1)].into());
}

#[tokio::test]
async fn invalid_topics_are_refused() {
    let broker = start_open_broker();
    for topic in ["", "a/#", "a/+", "$SYS/a", &"a".repeat(MAX_NAME_BYTES + 1)] {
        assert!(
            !RawClient::connect(&broker, build_connect("a")).await.publish(topic, "").await,
            "{topic}"
        );
    }
    assert_eq!(broker.discards(), [(DiscardReason::BadTopic, 5)].into());
}

#[tokio::test]
async fn idle_sockets_do_not_block_handshakes() {
    let broker = start_open_broker();
    let mut idle_sockets = Vec::new();
    for _ in 0..MAX_HANDSHAKES {
        idle_sockets.push(RawClient::open_socket(&broker).await);
    }
    assert!(RawClient::connect(&broker, build_connect("a")).await.answers_ping().await);
}

#[tokio::test]
async fn connections_per_principal_are_limited() {
    let broker = start_device_broker();
    let build_connect_without_id =
        || Connect { client_id: String::new(), ..build_device_connect("a") };
    let mut clients = Vec::new();
    for _ in 0..MAX_CONNECTIONS_PER_PRINCIPAL {
        clients.push(RawClient::connect(&broker, build_connect_without_id()).await);
    }
    assert!(RawClient::try_connect(&broker, build_connect_without_id()).await.is_err());
    assert!(RawClient::try_connect(&broker, build_device_connect("b")).await.is_ok());
}

#[tokio::test]
async fn subscriptions_per_client_are_limited() {
    let broker = start_open_broker();
    let mut client = RawClient::connect(&broker, build_connect("a")).await;
    for index in 0..=MAX_SUBSCRIPTIONS {
        assert_eq!(
            client.subscribe(&index.to_string(), QoS::AtMostOnce).await,
            index < MAX_SUBSCRIPTIONS
        );
    }
}

#[tokio::test]
async fn known_topics_work_at_topic_limit() {
    let broker = start_open_broker();
    let mut local_client = connect_local(&broker, "0/#").await;
    (0..MAX_TOPICS + 3).for_each(|index| local_client.publish(index.to_string(), "first"));
    local_client.publish("0", "second");
    assert_eq!(receive_event(&mut local_client).await, live_event("0", "first"));
    assert_eq!(receive_event(&mut local_client).await, live_event("0", "second"));
    assert_eq!(broker.discards(), [(DiscardReason::TooManyTopics, 3)].into());
}

#[tokio::test]
async fn message_is_delivered_at_retained_limit() {
    let broker = start_open_broker();
    let mut local_client = connect_local(&broker, "63").await;
    let payload = vec![0; MAX_RETAINED_BYTES / 64];
    (0..64).for_each(|index| local_client.publish_retained(index.to_string(), payload.clone()));
    assert_eq!(receive_event(&mut local_client).await, live_event("63", payload));
    assert_eq!(broker.discards(), [(DiscardReason::NotRetained, 1)].into());
}

#[tokio::test]
async fn throttling_loses_no_message() {
    let broker = start_broker_with_limits(Limits { messages_per_second: 200, ..UNTHROTTLED });
    let mut local_client = connect_local(&broker, "t").await;
    let mut client = RawClient::connect(&broker, build_connect("a")).await;
    for index in 0..=255 {
        client.send(Packet::Publish(build_publish("t", QoS::AtMostOnce, [index]))).await;
    }
    for index in 0..=255 {
        assert_eq!(receive_event(&mut local_client).await, live_event("t", vec![index]));
    }
}
