//! MQTT 5 clients. rumqttc's codec is the independent implementation on the client side.

use bytes::BytesMut;
use reticent_broker::{Broker, DiscardReason, Limits};
use rumqttc::v5::mqttbytes::v5::*;
use rumqttc::v5::mqttbytes::{Error, QoS};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use crate::fixtures::{
    RawClient, UNTHROTTLED, build_connect, connect_local, live_event, receive_event,
    start_broker_with_limits, start_device_broker, start_open_broker, with_timeout,
};
use crate::log_capture::LogCapture;

/// The parts of a CONNECT that the tests vary. The login is always that of the device `a`.
#[derive(Default)]
struct ConnectOptions {
    client_id: &'static str,
    properties: Option<ConnectProperties>,
    will_topic: Option<&'static str>,
}

struct V5Client {
    stream: DuplexStream,
    input: BytesMut,
}

impl V5Client {
    async fn try_connect(broker: &Broker, options: ConnectOptions) -> (Self, ConnAck) {
        let ConnectOptions { client_id, properties, will_topic } = options;
        let connect =
            Connect { keep_alive: 0, client_id: client_id.into(), clean_start: true, properties };
        let will =
            will_topic.map(|topic| LastWill::new(topic, "gone", QoS::AtLeastOnce, false, None));
        let mut client = Self { stream: broker.connect_in_memory().await, input: BytesMut::new() };
        match client.request(Packet::Connect(connect, will, Some(Login::new("a", "a-token")))).await
        {
            Packet::ConnAck(ack) => (client, ack),
            other => panic!("expected a CONNACK, got {other:?}"),
        }
    }

    async fn connect(broker: &Broker, options: ConnectOptions) -> Self {
        let (client, ack) = Self::try_connect(broker, options).await;
        assert_eq!(ack.code, ConnectReturnCode::Success);
        client
    }

    async fn send(&mut self, packet: Packet) {
        let mut bytes = BytesMut::new();
        packet.write(&mut bytes, None).unwrap();
        self.stream.write_all(&bytes).await.unwrap();
    }

    async fn receive(&mut self) -> Packet {
        loop {
            match Packet::read(&mut self.input, None) {
                Err(Error::InsufficientBytes(_)) => {}
                packet => return packet.unwrap(),
            }
            assert_ne!(with_timeout(self.stream.read_buf(&mut self.input)).await.unwrap(), 0);
        }
    }

    async fn request(&mut self, packet: Packet) -> Packet {
        self.send(packet).await;
        self.receive().await
    }

    async fn publish(&mut self, publish: Publish) -> PubAckReason {
        match self.request(Packet::Publish(Publish { pkid: 1, ..publish })).await {
            Packet::PubAck(ack) => ack.reason,
            other => panic!("expected a PUBACK, got {other:?}"),
        }
    }

    async fn subscribe(&mut self, filter: Filter, id: Option<usize>) -> SubscribeReasonCode {
        let properties = Some(SubscribeProperties { id, user_properties: Vec::new() });
        let subscribe = Subscribe { pkid: 1, ..Subscribe::new(filter, properties) };
        match self.request(Packet::Subscribe(subscribe)).await {
            Packet::SubAck(ack) => ack.return_codes[0],
            other => panic!("expected a SUBACK, got {other:?}"),
        }
    }

    async fn receive_message(&mut self) -> Publish {
        match self.receive().await {
            Packet::Publish(publish) => publish,
            other => panic!("expected a PUBLISH, got {other:?}"),
        }
    }

    /// Asserts that the broker has sent nothing else.
    async fn assert_idle(&mut self) {
        assert_eq!(self.request(Packet::PingReq(PingReq)).await, Packet::PingResp(PingResp));
    }
}

fn build_publish(topic: &str, payload: impl Into<bytes::Bytes>) -> Publish {
    Publish::new(topic, QoS::AtLeastOnce, payload, None)
}

fn build_filter(filter: &str) -> Filter {
    Filter::new(filter, QoS::AtLeastOnce)
}

fn with_properties(properties: ConnectProperties) -> ConnectOptions {
    ConnectOptions { properties: Some(properties), ..ConnectOptions::default() }
}

#[tokio::test]
async fn connack_states_limits_and_assigns_client_id() {
    let (log, broker) = (LogCapture::start(), start_open_broker());
    let properties = ConnectProperties { session_expiry_interval: Some(60), ..Default::default() };
    let (_client, ack) = V5Client::try_connect(&broker, with_properties(properties)).await;
    assert_eq!((ack.code, ack.session_present), (ConnectReturnCode::Success, false));
    let properties = ack.properties.unwrap();
    assert_eq!(properties.session_expiry_interval, Some(0));
    assert_eq!(properties.max_packet_size, Some(1 << 20));
    assert_eq!(properties.shared_subscription_available, Some(0));
    log.assert_event("session_not_kept", &[&properties.assigned_client_identifier.unwrap()]).await;
}

#[tokio::test]
async fn enhanced_authentication_is_refused() {
    let authentication_method = Some("SCRAM-SHA-1".into());
    let options =
        with_properties(ConnectProperties { authentication_method, ..Default::default() });
    let (_, ack) = V5Client::try_connect(&start_open_broker(), options).await;
    assert_eq!(ack.code, ConnectReturnCode::BadAuthenticationMethod);
}

#[tokio::test]
async fn properties_reach_only_v5_subscribers() {
    let broker = start_open_broker();
    let mut v311_client = RawClient::connect(&broker, build_connect("v311")).await;
    assert!(v311_client.subscribe("t", rumqttc::QoS::AtLeastOnce).await);
    let mut client = V5Client::connect(&broker, ConnectOptions::default()).await;
    client.subscribe(build_filter("t"), Some(300)).await;
    let properties = PublishProperties {
        payload_format_indicator: Some(1),
        message_expiry_interval: Some(3600),
        response_topic: Some("reply".into()),
        correlation_data: Some("id".into()),
        user_properties: vec![("k".into(), "1".into()), ("k".into(), "2".into())],
        content_type: Some("text/plain".into()),
        ..Default::default()
    };
    client
        .publish(Publish { properties: Some(properties.clone()), ..build_publish("t", "x") })
        .await;

    assert_eq!(v311_client.receive_message().await.payload, "x");
    let message = client.receive_message().await;
    let received = message.properties.unwrap();
    let message_expiry_interval = received.message_expiry_interval;
    assert!((3000..=3600).contains(&message_expiry_interval.unwrap()));
    let subscription_identifiers = vec![300];
    let expected =
        PublishProperties { message_expiry_interval, subscription_identifiers, ..properties };
    assert_eq!((received, message.payload), (expected, "x".into()));
}

/// Home Assistant sets a will on `homeassistant/status`, publishes there and subscribes below it.
#[tokio::test]
async fn forbidden_topics_get_reason_codes_and_keep_connection() {
    let broker = start_device_broker();
    let mut local_client = connect_local(&broker, "#").await;
    let options = ConnectOptions { will_topic: Some("homeassistant/status"), ..Default::default() };
    let mut client = V5Client::connect(&broker, options).await;
    let code = client.subscribe(build_filter("homeassistant/#"), None).await;
    assert_eq!(code, SubscribeReasonCode::NotAuthorized);
    let birth = build_publish("homeassistant/status", "online");
    client.send(Packet::Publish(Publish { qos: QoS::AtMostOnce, ..birth.clone() })).await;
    assert_eq!(client.publish(birth).await, PubAckReason::NotAuthorized);
    client.stream.shutdown().await.unwrap();
    with_timeout(client.stream.read_to_end(&mut Vec::new())).await.unwrap();

    let mut client = V5Client::connect(&broker, ConnectOptions::default()).await;
    assert_eq!(client.publish(build_publish("up/a", "x")).await, PubAckReason::Success);
    assert_eq!(receive_event(&mut local_client).await, live_event("up/a", "x"));
    assert_eq!(broker.discards(), [(DiscardReason::Forbidden, 3)].into());
}

#[tokio::test]
async fn subscription_options_apply() {
    let broker = start_open_broker();
    let local_client = connect_local(&broker, "unused").await;
    local_client.publish_retained("t", "old");
    let mut client = V5Client::connect(&broker, ConnectOptions::default()).await;
    let filter = Filter { nolocal: true, preserve_retain: true, ..build_filter("t") };
    for (retain_forward_rule, expects_replay) in [
        (RetainForwardRule::OnNewSubscribe, true),
        (RetainForwardRule::OnNewSubscribe, false),
        (RetainForwardRule::OnEverySubscribe, true),
        (RetainForwardRule::Never, false),
    ] {
        client.subscribe(Filter { retain_forward_rule, ..filter.clone() }, None).await;
        if expects_replay {
            assert_eq!(client.receive_message().await.payload, "old");
        }
        client.assert_idle().await;
    }
    client.publish(build_publish("t", "own")).await;
    local_client.publish_retained("t", "new");
    let message = client.receive_message().await;
    assert_eq!((message.payload, message.retain), ("new".into(), true));

    for expected in [UnsubAckReason::Success, UnsubAckReason::NoSubscriptionExisted] {
        let unsubscribe = Unsubscribe { pkid: 2, ..Unsubscribe::new("t", None) };
        let ack = UnsubAck { pkid: 2, reasons: vec![expected], properties: None };
        assert_eq!(client.request(Packet::Unsubscribe(unsubscribe)).await, Packet::UnsubAck(ack));
    }
}

#[tokio::test]
async fn client_limits_and_expiry_are_respected() {
    let broker = start_open_broker();
    let limits = ConnectProperties {
        receive_maximum: Some(1),
        max_packet_size: Some(100),
        ..Default::default()
    };
    let mut subscriber = V5Client::connect(&broker, with_properties(limits)).await;
    subscriber.subscribe(build_filter("t"), None).await;
    let mut publisher = V5Client::connect(&broker, ConnectOptions::default()).await;
    let properties =
        Some(PublishProperties { message_expiry_interval: Some(0), ..Default::default() });
    publisher.publish(Publish { properties, ..build_publish("t", "expired") }).await;
    // The other fields of the PUBLISH take 8 bytes.
    for payload_size in [93, 92, 1] {
        publisher.publish(build_publish("t", vec![0; payload_size])).await;
    }
    // The SUBACK follows the routing of every earlier message.
    publisher.subscribe(build_filter("unused"), None).await;

    let first = subscriber.receive_message().await;
    assert_eq!(first.payload.len(), 92);
    subscriber.assert_idle().await;
    subscriber.send(Packet::PubAck(PubAck::new(first.pkid, None))).await;
    assert_eq!(subscriber.receive_message().await.payload.len(), 1);
    let expected = [(DiscardReason::Oversized, 1), (DiscardReason::Expired, 1)];
    assert_eq!(broker.discards(), expected.into());
}

#[tokio::test]
async fn disconnect_reason_selects_will() {
    let broker = start_open_broker();
    let mut local_client = connect_local(&broker, "#").await;
    for (will_topic, reason_code) in [("normal", 0x00), ("with-will", 0x04)] {
        let options = ConnectOptions { will_topic: Some(will_topic), ..Default::default() };
        let mut client = V5Client::connect(&broker, options).await;
        client.stream.write_all(&[0xe0, 1, reason_code]).await.unwrap();
        with_timeout(client.stream.read_to_end(&mut Vec::new())).await.unwrap();
    }
    assert_eq!(receive_event(&mut local_client).await, live_event("with-will", "gone"));
}

#[tokio::test]
async fn broker_sends_disconnect_reason() {
    use DisconnectReasonCode::*;
    let mut broker = start_broker_with_limits(Limits { packet_bytes: 100, ..UNTHROTTLED });
    let build_disconnect = |reason| Packet::Disconnect(Disconnect::new(reason));
    for (bytes, expected) in [
        (&[0xc1, 0][..], MalformedPacket),
        (&[0x40, 2, 0, 1], ProtocolError),
        (&[0x30, 101], PacketTooLarge),
        (&[0x30, 4, 0, 1, b'#', 0], TopicNameInvalid),
    ] {
        let mut client = V5Client::connect(&broker, ConnectOptions::default()).await;
        client.stream.write_all(bytes).await.unwrap();
        assert_eq!(client.receive().await, build_disconnect(expected));
    }
    let build_options = || ConnectOptions { client_id: "a", ..Default::default() };
    let mut first = V5Client::connect(&broker, build_options()).await;
    let mut second = V5Client::connect(&broker, build_options()).await;
    assert_eq!(first.receive().await, build_disconnect(SessionTakenOver));
    broker.shutdown().await;
    assert_eq!(second.receive().await, build_disconnect(ServerShuttingDown));
}
