//! The packets that a broker receives and sends, independent of the protocol version.

use std::time::Duration;

use crate::access::Credentials;
use crate::message::{Delivery, Message};
use crate::subscription::SubscriptionOptions;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Version {
    #[default]
    V311,
    V5,
}

/// A packet from a client. PUBREC and PUBCOMP are absent, because the broker never sends QoS 2.
#[derive(Debug)]
pub enum ClientPacket {
    Connect(Box<Connect>),
    Publish { message: Message, packet_id: Option<u16> },
    PubAck { packet_id: u16 },
    PubRel { packet_id: u16 },
    Subscribe { packet_id: u16, requests: Vec<SubscribeRequest> },
    Unsubscribe { packet_id: u16, filters: Vec<String> },
    PingReq,
    Disconnect { publishes_will: bool },
}

#[derive(Debug)]
pub struct Connect {
    pub version: Version,
    /// Whether the protocol level has the high bit set, as Mosquitto's `try_private` does.
    pub is_bridge: bool,
    pub credentials: Credentials,
    /// Zero disables the keep-alive.
    pub keep_alive: Duration,
    /// Whether the client asks to resume a session, or to keep one after the connection ends.
    pub requests_session: bool,
    pub will: Option<Message>,
    /// The number of unacknowledged messages that the client accepts.
    pub receive_maximum: u16,
    /// The size of the largest packet that the client accepts, including the fixed header.
    pub max_packet_bytes: usize,
    pub has_authentication_method: bool,
}

#[derive(Debug, PartialEq)]
pub struct SubscribeRequest {
    pub filter: String,
    pub options: SubscriptionOptions,
}

/// A packet to a client. The encoder omits whatever MQTT 3.1.1 cannot express.
#[derive(Debug)]
pub enum ServerPacket<'a> {
    ConnAckSuccess { assigned_client_id: Option<&'a str>, max_packet_bytes: u32 },
    ConnAckFailure(ReasonCode),
    Publish { delivery: &'a Delivery, packet_id: Option<u16> },
    PubAck { packet_id: u16, code: ReasonCode },
    PubRec { packet_id: u16, code: ReasonCode },
    PubComp { packet_id: u16 },
    SubAck { packet_id: u16, codes: Vec<ReasonCode> },
    UnsubAck { packet_id: u16, codes: Vec<ReasonCode> },
    PingResp,
    Disconnect(ReasonCode),
}

/// The reason codes of MQTT 5, section 2.4, that the broker sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum ReasonCode {
    /// In a SUBACK, this grants QoS 0.
    Success = 0x00,
    GrantedQoS1 = 0x01,
    NoSubscriptionExisted = 0x11,
    MalformedPacket = 0x81,
    ProtocolError = 0x82,
    UnsupportedProtocolVersion = 0x84,
    ClientIdNotValid = 0x85,
    BadUsernameOrPassword = 0x86,
    NotAuthorized = 0x87,
    ServerUnavailable = 0x88,
    ServerShuttingDown = 0x8B,
    BadAuthenticationMethod = 0x8C,
    KeepAliveTimeout = 0x8D,
    SessionTakenOver = 0x8E,
    TopicFilterInvalid = 0x8F,
    TopicNameInvalid = 0x90,
    PacketTooLarge = 0x95,
    QuotaExceeded = 0x97,
}
