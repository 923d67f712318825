//! The client session, against a real broker.

use std::time::Duration;

use reticent_broker::{Broker, Listener, allow_all};
use reticent_service::mqtt::{Discards, Event, Options, Session, Will};

use crate::fixtures::*;

#[tokio::test]
async fn session_resubscribes_and_flushes_after_restart() {
    let mut broker = start_open_broker();
    let address = broker.addresses()[0];
    let mut session = connect_session(build_options(address, "a", "t")).await;
    broker.shutdown().await;
    assert_eq!(with_timeout(session.next_event()).await, Event::Disconnected);
    session.publish("t", "queued");

    let _broker = Broker::start([Listener { address, tls: None }], allow_all, UNTHROTTLED).unwrap();
    assert_eq!(with_timeout(session.next_event()).await, Event::Connected);
    assert_eq!(with_timeout(session.next_event()).await, live_event("t", "queued"));
}

#[tokio::test]
async fn oversized_messages_are_skipped_without_reconnect() {
    let broker = start_open_broker();
    let local_client = connect_local(&broker, "unused").await;
    local_client.publish_retained("t/large", vec![0; 500_000]);
    let options =
        Options { max_packet_bytes: 1000, ..build_options(broker.addresses()[0], "a", "t/#") };
    let mut session = connect_session(options).await;
    session.publish("t/large", vec![0; 1000]);
    session.publish("t/small", "fits");
    assert_eq!(with_timeout(session.next_event()).await, live_event("t/small", "fits"));
    assert_eq!(session.discards(), Discards { oversized: 2, ..Discards::default() });
}

#[tokio::test]
async fn default_limits_allow_one_megabyte() {
    let broker = start_open_broker();
    let mut session = connect_session(build_options(broker.addresses()[0], "a", "t")).await;
    session.publish("t", vec![7; 1_000_000]);
    assert_eq!(with_timeout(session.next_event()).await, live_event("t", vec![7; 1_000_000]));
}

#[tokio::test]
async fn full_queues_count_discards() {
    let broker = start_open_broker();
    let local_client = connect_local(&broker, "unused").await;
    let options =
        Options { queue_bytes: 100_000, ..build_options(broker.addresses()[0], "a", "in") };
    let session = connect_session(options).await;
    for _ in 0..10 {
        session.publish("out", vec![0; 30_000]);
        local_client.publish("in", vec![0; 30_000]);
    }
    wait_until(|| session.discards().unread == 7).await;
    assert_eq!(session.discards().unsent, 7);
}

#[tokio::test]
async fn close_flushes_and_suppresses_will() {
    let broker = start_open_broker();
    let mut local_client = connect_local(&broker, "#").await;
    let build_will_options = |name: &str| {
        let will = Some(Will { topic: name.into(), payload: "gone".into(), retained: false });
        Options { will, ..build_options(broker.addresses()[0], name, "unused") }
    };
    let session = Session::start(build_will_options("closed")).unwrap();
    (0..=255).for_each(|index| session.publish("t", vec![index; 1000]));
    session.close().await;
    drop(connect_session(build_will_options("dropped")).await);

    for index in 0..=255 {
        assert_eq!(receive_event(&mut local_client).await, live_event("t", vec![index; 1000]));
    }
    assert_eq!(receive_event(&mut local_client).await, live_event("dropped", "gone"));
}

#[tokio::test]
async fn close_flushes_qos_0_messages_despite_unread_input() {
    let broker = start_open_broker();
    let mut local_client = connect_local(&broker, "t").await;
    let options = build_options(broker.addresses()[0], "a", "t");
    let session = connect_session(Options { qos_0_filters: vec!["t".into()], ..options }).await;
    (0..=255).for_each(|index| session.publish("t", vec![index; 20_000]));
    session.close().await;

    for index in 0..=255 {
        assert_eq!(receive_event(&mut local_client).await, live_event("t", vec![index; 20_000]));
    }
}

#[tokio::test]
async fn qos_0_messages_need_no_acknowledgement_or_ping() {
    const PUBLISH_BYTES: u64 = 6;
    let broker = start_open_broker();
    let options = build_options(broker.addresses()[0], "a", "t");
    let mut session = connect_session(Options { qos_0_filters: vec!["t".into()], ..options }).await;
    let count_bytes = || broker.traffic()["a"].bytes_read + broker.traffic()["a"].bytes_written;
    let expected_bytes = count_bytes() + 2 * 15 * PUBLISH_BYTES;
    session.set_ping_interval(Duration::from_secs(1));
    for _ in 0..15 {
        session.publish("t", "x");
        assert_eq!(with_timeout(session.next_event()).await, live_event("t", "x"));
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    assert_eq!(count_bytes(), expected_bytes);
    // An idle session sends a PINGREQ, and receives a PINGRESP.
    wait_until(|| count_bytes() == expected_bytes + 4).await;
}
