//! Message delivery in MQTT 3.1.1.

use std::assert_matches;

use reticent_broker::{Broker, DiscardReason, Error, Listener, Traffic, allow_all};
use reticent_service::mqtt::Event;
use rumqttc::{Connect, Packet, PubComp, PubRec, PubRel, QoS, UnsubAck, Unsubscribe};
use tokio::task::JoinSet;

use crate::fixtures::*;

#[tokio::test]
async fn delivery_qos_is_minimum_capped_at_1() {
    use QoS::{AtLeastOnce, AtMostOnce, ExactlyOnce};
    let broker = start_open_broker();
    for (published, subscribed, delivered) in [
        (AtMostOnce, AtLeastOnce, AtMostOnce),
        (AtLeastOnce, AtMostOnce, AtMostOnce),
        (AtLeastOnce, AtLeastOnce, AtLeastOnce),
        (ExactlyOnce, ExactlyOnce, AtLeastOnce),
    ] {
        let mut reader = RawClient::connect(&broker, build_connect("reader")).await;
        let mut writer = RawClient::connect(&broker, build_connect("writer")).await;
        assert!(reader.subscribe("a/+/c/#", subscribed).await);
        writer.send(Packet::Publish(build_publish("a/b/c", published, "x"))).await;
        assert_eq!(reader.receive_message().await.qos, delivered);
    }
}

#[tokio::test]
async fn duplicate_qos_2_message_is_delivered_once() {
    let broker = start_open_broker();
    let mut local_client = connect_local(&broker, "#").await;
    let mut client = RawClient::connect(&broker, build_connect("a")).await;
    for payload in ["first", "second"] {
        let publish = Packet::Publish(build_publish("t", QoS::ExactlyOnce, payload));
        assert_eq!(client.request(publish.clone()).await, Some(Packet::PubRec(PubRec::new(1))));
        assert_eq!(client.request(publish).await, Some(Packet::PubRec(PubRec::new(1))));
        let release = Packet::PubRel(PubRel::new(1));
        assert_eq!(client.request(release).await, Some(Packet::PubComp(PubComp::new(1))));
        assert_eq!(receive_event(&mut local_client).await, live_event("t", payload));
    }
}

#[tokio::test]
async fn retained_messages_are_replayed_until_cleared() {
    let broker = start_open_broker();
    let publisher = connect_local(&broker, "unused").await;
    for index in 0..150 {
        publisher.publish_retained(format!("r/{index:03}"), "old");
        publisher.publish_retained(format!("r/{index:03}"), "new");
    }
    publisher.publish_retained("r/000", "");
    publisher.publish("r/001", "");

    let mut session = connect_session(build_options(broker.addresses()[0], "late", "r/#")).await;
    for index in 1..150 {
        assert_eq!(
            with_timeout(session.next_event()).await,
            retained_event(&format!("r/{index:03}"), "new")
        );
    }
}

#[tokio::test]
async fn resubscribe_replaces_and_unsubscribe_removes() {
    let broker = start_open_broker();
    let local_client = connect_local(&broker, "unused").await;
    let mut client = RawClient::connect(&broker, build_connect("a")).await;
    for filter in ["twice", "twice", "dropped", "last"] {
        assert!(client.subscribe(filter, QoS::AtMostOnce).await);
    }
    let unsubscribe = Packet::Unsubscribe(Unsubscribe { pkid: 7, ..Unsubscribe::new("dropped") });
    assert_eq!(client.request(unsubscribe).await, Some(Packet::UnsubAck(UnsubAck::new(7))));
    for topic in ["twice", "dropped", "last"] {
        local_client.publish(topic, "");
    }
    let mut topics = [client.receive_message().await.topic, client.receive_message().await.topic];
    topics.sort();
    assert_eq!(topics, ["last", "twice"]);
    assert!(client.answers_ping().await);
}

#[tokio::test]
async fn will_is_published_only_on_connection_loss() {
    let broker = start_open_broker();
    let mut local_client = connect_local(&broker, "#").await;

    let mut graceful =
        RawClient::connect(&broker, with_will(build_connect("graceful"), "graceful")).await;
    assert_eq!(graceful.request(Packet::Disconnect).await, None);

    let mut replaced =
        RawClient::connect(&broker, with_will(build_connect("duplicate"), "replaced")).await;
    let mut successor =
        RawClient::connect(&broker, with_will(build_connect("duplicate"), "broken")).await;
    assert_eq!(replaced.receive().await, None);
    assert!(successor.answers_ping().await);
    successor.reset();
    assert_eq!(receive_event(&mut local_client).await, live_event("broken", "gone"));

    let idle = Connect { keep_alive: 1, ..with_will(build_connect("idle"), "idle") };
    let _idle = RawClient::connect(&broker, idle).await;
    assert_eq!(receive_event(&mut local_client).await, live_event("idle", "gone"));
}

#[tokio::test]
async fn traffic_is_exact_across_connections() {
    let mut broker = start_device_broker();
    let local_client = connect_local(&broker, "unused").await;
    let mut expected = Traffic::default();
    for size in [0, 200, 70_000] {
        let mut client = RawClient::connect(&broker, build_device_connect("a")).await;
        assert!(client.subscribe("down/a", QoS::AtLeastOnce).await);
        assert!(client.publish("up/a", vec![1; size]).await);
        local_client.publish("down/a", vec![2; size]);
        client.receive_message().await;
        assert_eq!(client.request(Packet::Disconnect).await, None);
        expected.bytes_read += client.bytes_sent;
        expected.bytes_written += client.bytes_received;
    }
    broker.shutdown().await;
    assert_eq!(broker.traffic(), [("a".to_owned(), expected)].into());
}

#[tokio::test(flavor = "multi_thread")]
async fn local_backlog_keeps_order_for_1000_devices() {
    const DEVICE_COUNT: usize = 1000;
    const MESSAGE_COUNT: u8 = 100;
    let broker = start_device_broker();
    let mut local_client = connect_local(&broker, "up/+").await;
    let mut devices = JoinSet::new();
    for device in 0..DEVICE_COUNT {
        let mut client =
            RawClient::connect(&broker, build_device_connect(&device.to_string())).await;
        assert!(client.subscribe(&format!("down/{device}"), QoS::AtLeastOnce).await);
        devices.spawn(async move {
            for index in 0..MESSAGE_COUNT {
                assert!(client.publish(&format!("up/{device}"), [index; 200]).await);
            }
            client
        });
    }
    let clients = devices.join_all().await;

    let mut counts = [0; DEVICE_COUNT];
    for _ in 0..DEVICE_COUNT * usize::from(MESSAGE_COUNT) {
        let Event::Message { topic, payload, .. } = receive_event(&mut local_client).await else {
            panic!()
        };
        let count = &mut counts[topic["up/".len()..].parse::<usize>().unwrap()];
        assert_eq!(payload[0], *count);
        *count += 1;
    }
    (0..DEVICE_COUNT).for_each(|device| local_client.publish(format!("down/{device}"), "ack"));
    for mut client in clients {
        assert_eq!(client.receive_message().await.payload, "ack");
        assert!(client.answers_ping().await);
    }
    assert_eq!(broker.discards(), [].into());
}

#[tokio::test]
async fn slow_subscriber_discards_are_counted() {
    const MESSAGE_COUNT: u64 = 200;
    let broker = start_open_broker();
    let mut local_client = connect_local(&broker, "end").await;
    let mut stalled = RawClient::connect(&broker, build_connect("stalled")).await;
    assert!(stalled.subscribe("t", QoS::AtLeastOnce).await);
    (0..MESSAGE_COUNT).for_each(|_| local_client.publish("t", vec![0; 100_000]));
    local_client.publish("end", "");
    receive_event(&mut local_client).await;

    let discard_count = broker.discards()[&DiscardReason::SlowSubscriber];
    for _ in discard_count..MESSAGE_COUNT {
        stalled.receive_message().await;
    }
    assert!(stalled.answers_ping().await, "no message is queued before the PINGRESP");
}

#[tokio::test]
async fn shutdown_flushes_messages_and_frees_port() {
    let mut broker = start_open_broker();
    let address = broker.addresses()[0];
    let mut local_client = connect_local(&broker, "unused").await;
    let mut session = connect_session(build_options(address, "a", "t")).await;
    (0..50).for_each(|index| local_client.publish("t", vec![index; 10_000]));
    broker.shutdown().await;

    for index in 0..50 {
        assert_eq!(with_timeout(session.next_event()).await, live_event("t", vec![index; 10_000]));
    }
    assert_eq!(with_timeout(session.next_event()).await, Event::Disconnected);
    assert_matches!(local_client.next_event().await, Err(Error::RouterStopped));
    assert!(Broker::start([Listener { address, tls: None }], allow_all, UNTHROTTLED).is_ok());
}
