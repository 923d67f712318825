//! Keep-alive on a slow network link. A ping is queued behind every unacknowledged message, so each
//! side must limit those to what the link transfers well within the keep-alive.

use reticent_service::mqtt::{Address, Options, Session};
use rumqttc::{ConnAck, ConnectReturnCode, Packet, PubAck, Publish, QoS};
use tokio::net::TcpListener;

use crate::fixtures::*;

/// Six seconds at 200 kbps, which leaves a margin under a keep-alive of ten seconds.
const MAX_BYTES_BEFORE_PING: usize = 150_000;
const CHUNK_BYTES: usize = 16 << 10;

/// One mebibyte in total.
fn build_chunks() -> Vec<Vec<u8>> {
    (0..64).map(|index| vec![index; CHUNK_BYTES]).collect()
}

/// Receives every chunk, acknowledging only after the sender has had 100 round trips to send more.
/// The sender answers each `probe` with one packet that is not a PUBLISH.
async fn assert_windowed_transfer(receiver: &mut RawClient, probe: Packet) {
    let mut payloads = Vec::new();
    while payloads.len() < build_chunks().len() {
        let mut unacknowledged = Vec::new();
        for _ in 0..100 {
            receiver.send(probe.clone()).await;
            while let Packet::Publish(publish) = receiver.receive().await.unwrap() {
                unacknowledged.push(publish);
            }
        }
        assert!(unacknowledged.len() * CHUNK_BYTES <= MAX_BYTES_BEFORE_PING);
        for Publish { pkid, payload, .. } in unacknowledged {
            receiver.send(Packet::PubAck(PubAck::new(pkid))).await;
            payloads.push(payload);
        }
    }
    assert!(payloads == build_chunks());
}

#[tokio::test]
async fn broker_limits_bytes_before_ping_response() {
    let broker = start_open_broker();
    let local_client = connect_local(&broker, "unused").await;
    let mut client = RawClient::connect(&broker, build_connect("a")).await;
    assert!(client.subscribe("down", QoS::AtLeastOnce).await);
    build_chunks().into_iter().for_each(|chunk| local_client.publish("down", chunk));
    with_timeout(assert_windowed_transfer(&mut client, Packet::PingReq)).await;
}

#[tokio::test]
async fn session_limits_bytes_before_ping_request() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = Address::from_socket(listener.local_addr().unwrap(), false);
    let session = Session::start(Options::new(address, "a")).unwrap();
    build_chunks().into_iter().for_each(|chunk| session.publish("up", chunk));

    let mut broker = RawClient::from_stream(listener.accept().await.unwrap().0);
    std::assert_matches!(broker.receive().await, Some(Packet::Connect(_)));
    broker.send(Packet::ConnAck(ConnAck::new(ConnectReturnCode::Success, false))).await;
    let probe = Packet::Publish(build_publish("probe", QoS::AtLeastOnce, ""));
    with_timeout(assert_windowed_transfer(&mut broker, probe)).await;
}
