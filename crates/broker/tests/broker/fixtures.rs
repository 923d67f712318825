//! Test brokers, and an MQTT 3.1.1 client that sends only the packets that a test specifies.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use reticent_broker::{Broker, Credentials, Limits, Listener, LocalClient, Permissions, allow_all};
use reticent_service::mqtt::{Address, Event, Options, Session};
use rumqttc::{
    Connect, ConnectReturnCode, LastWill, Login, Packet, PubAck, Publish, QoS, Subscribe,
    SubscribeReasonCode,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub const UNTHROTTLED: Limits =
    Limits { packet_bytes: 1 << 20, connections: 4096, messages_per_second: 0 };

/// Turns a hang into a failure. No test depends on the length of this timeout.
pub async fn with_timeout<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(120), future).await.expect("timed out")
}

pub async fn wait_until(mut condition: impl FnMut() -> bool) {
    with_timeout(async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    })
    .await;
}

pub fn start_open_broker() -> Broker {
    start_broker_with_limits(UNTHROTTLED)
}

pub fn start_broker_with_limits(limits: Limits) -> Broker {
    Broker::start([Listener::loopback()], allow_all, limits).unwrap()
}

/// Accepts `NAME` with the password `NAME-token`. It may write `up/NAME` and read `down/NAME`.
pub fn authenticate_device(credentials: &Credentials) -> Option<Permissions> {
    let login = credentials.login.as_ref()?;
    let name = &login.username;
    (login.password.expose() == format!("{name}-token")).then(|| Permissions {
        principal: name.clone(),
        publish: vec![format!("up/{name}")],
        subscribe: vec![format!("down/{name}")],
    })
}

pub fn start_device_broker() -> Broker {
    Broker::start([Listener::loopback()], authenticate_device, UNTHROTTLED).unwrap()
}

pub async fn connect_local(broker: &Broker, filter: &str) -> LocalClient {
    let mut local_client = broker.connect_local(&[filter.into()]).await.unwrap();
    assert_eq!(local_client.next_event().await.unwrap(), Event::Connected);
    local_client
}

pub async fn receive_event(local_client: &mut LocalClient) -> Event {
    with_timeout(local_client.next_event()).await.unwrap()
}

pub fn live_event(topic: &str, payload: impl Into<Bytes>) -> Event {
    Event::Message { topic: topic.into(), payload: payload.into(), retained: false }
}

pub fn retained_event(topic: &str, payload: impl Into<Bytes>) -> Event {
    Event::Message { topic: topic.into(), payload: payload.into(), retained: true }
}

pub fn build_options(address: SocketAddr, client_id: &str, filter: &str) -> Options {
    let subscriptions = vec![filter.into()];
    Options { subscriptions, ..Options::new(Address::from_socket(address, false), client_id) }
}

pub async fn connect_session(options: Options) -> Session {
    let mut session = Session::start(options).unwrap();
    assert_eq!(with_timeout(session.next_event()).await, Event::Connected);
    session
}

pub async fn assert_reconnects(session: &mut Session) {
    assert_eq!(with_timeout(session.next_event()).await, Event::Disconnected);
    assert_eq!(with_timeout(session.next_event()).await, Event::Connected);
}

pub fn build_connect(client_id: &str) -> Connect {
    Connect { keep_alive: 0, ..Connect::new(client_id) }
}

pub fn build_device_connect(name: &str) -> Connect {
    Connect { login: Some(Login::new(name, format!("{name}-token"))), ..build_connect(name) }
}

pub fn with_will(connect: Connect, topic: &str) -> Connect {
    Connect { last_will: Some(LastWill::new(topic, "gone", QoS::AtLeastOnce, false)), ..connect }
}

pub fn build_publish(topic: &str, qos: QoS, payload: impl Into<Vec<u8>>) -> Publish {
    Publish { pkid: 1, ..Publish::new(topic, qos, payload) }
}

pub struct RawClient {
    pub stream: TcpStream,
    input: BytesMut,
    pub bytes_sent: u64,
    pub bytes_received: u64,
}

impl RawClient {
    pub async fn open_socket(broker: &Broker) -> Self {
        Self::from_stream(TcpStream::connect(broker.addresses()[0]).await.unwrap())
    }

    pub fn from_stream(stream: TcpStream) -> Self {
        stream.set_nodelay(true).unwrap();
        Self { stream, input: BytesMut::new(), bytes_sent: 0, bytes_received: 0 }
    }

    pub async fn try_connect(broker: &Broker, connect: Connect) -> Result<Self, ConnectReturnCode> {
        let mut client = Self::open_socket(broker).await;
        client.send(Packet::Connect(connect)).await;
        match client.receive().await {
            Some(Packet::ConnAck(ack)) if ack.code == ConnectReturnCode::Success => Ok(client),
            Some(Packet::ConnAck(ack)) => Err(ack.code),
            other => panic!("expected a CONNACK, got {other:?}"),
        }
    }

    pub async fn connect(broker: &Broker, connect: Connect) -> Self {
        Self::try_connect(broker, connect).await.unwrap()
    }

    pub async fn send(&mut self, packet: Packet) {
        let mut bytes = BytesMut::new();
        packet.write(&mut bytes, usize::MAX).unwrap();
        self.stream.write_all(&bytes).await.unwrap();
        self.bytes_sent += bytes.len() as u64;
    }

    /// Returns `None` if the broker has closed the socket.
    pub async fn receive(&mut self) -> Option<Packet> {
        loop {
            match Packet::read(&mut self.input, usize::MAX) {
                Err(rumqttc::Error::InsufficientBytes(_)) => {}
                packet => return Some(packet.unwrap()),
            }
            let read = with_timeout(self.stream.read_buf(&mut self.input)).await;
            self.bytes_received += read.ok().filter(|&bytes| bytes > 0)? as u64;
        }
    }

    pub async fn request(&mut self, packet: Packet) -> Option<Packet> {
        self.send(packet).await;
        self.receive().await
    }

    /// Publishes at QoS 1, and returns whether that was acknowledged.
    pub async fn publish(&mut self, topic: &str, payload: impl Into<Vec<u8>>) -> bool {
        let publish = Packet::Publish(build_publish(topic, QoS::AtLeastOnce, payload));
        self.request(publish).await == Some(Packet::PubAck(PubAck::new(1)))
    }

    /// Returns whether the subscription was granted.
    pub async fn subscribe(&mut self, filter: &str, qos: QoS) -> bool {
        let subscribe = Subscribe { pkid: 1, ..Subscribe::new(filter, qos) };
        match self.request(Packet::Subscribe(subscribe)).await {
            Some(Packet::SubAck(ack)) => ack.return_codes != [SubscribeReasonCode::Failure],
            other => panic!("expected a SUBACK, got {other:?}"),
        }
    }

    /// Returns the next message, and acknowledges it if it has QoS 1.
    pub async fn receive_message(&mut self) -> Publish {
        let Some(Packet::Publish(message)) = self.receive().await else {
            panic!("expected a PUBLISH")
        };
        if message.qos == QoS::AtLeastOnce {
            self.send(Packet::PubAck(PubAck::new(message.pkid))).await;
        }
        message
    }

    pub async fn answers_ping(&mut self) -> bool {
        self.request(Packet::PingReq).await == Some(Packet::PingResp)
    }

    /// Ends the connection with a TCP reset.
    pub fn reset(self) {
        self.stream.set_zero_linger().unwrap();
    }
}
