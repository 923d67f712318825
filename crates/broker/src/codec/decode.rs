//! Decoding and validating the packets that a client sends.

use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use reticent_service::mqtt::{Login, MAX_PACKET_BYTES};

use super::error::{DecodeError, require};
use super::packet::{ClientPacket, Connect, SubscribeRequest, Version};
use super::properties::{self, Properties, PropertySet};
use super::reader::Reader;
use crate::access::Credentials;
use crate::limits::MAX_FILTERS_PER_PACKET;
use crate::message::{Message, QoS};
use crate::subscription::{RetainHandling, SubscriptionOptions};
use crate::topic;

type Result<T> = std::result::Result<T, DecodeError>;

const CONNECT_HEADER: u8 = 0x10;
/// Set in the protocol level by a Mosquitto bridge.
const BRIDGE_BIT: u8 = 0x80;

/// Decodes `bytes` as everything that one client has sent, starting with its CONNECT. Returns the
/// number of complete packets. This is the decoder's entry point for fuzzing.
pub fn count_packets(bytes: &[u8]) -> Result<usize> {
    let (mut decoder, mut buffer) = (Decoder::default(), BytesMut::from(bytes));
    std::iter::from_fn(|| decoder.decode(&mut buffer, MAX_PACKET_BYTES).transpose())
        .try_fold(0, |count, packet| packet.map(|_| count + 1))
}

/// The decoder of one connection. The first packet must be a CONNECT, which selects the version.
#[derive(Default)]
pub struct Decoder {
    version: Version,
    has_connect: bool,
}

impl Decoder {
    pub fn version(&self) -> Version {
        self.version
    }

    /// Removes the first packet from `buffer` and decodes it. Returns `None` if it is incomplete.
    /// A remaining length above `max_bytes` is an error as soon as the fixed header is complete.
    pub fn decode(
        &mut self,
        buffer: &mut BytesMut,
        max_bytes: usize,
    ) -> Result<Option<ClientPacket>> {
        let Some((&header, remaining)) = buffer.split_first() else { return Ok(None) };
        if (header == CONNECT_HEADER) == self.has_connect {
            return Err(DecodeError::InvalidHeader(header));
        }
        let mut reader = Reader(remaining);
        let bytes = match reader.read_varint() {
            Err(DecodeError::Truncated) => return Ok(None),
            length => length? as usize,
        };
        if bytes > max_bytes {
            return Err(DecodeError::TooLarge { bytes, max_bytes });
        }
        let Ok(mut body) = reader.read_bytes(bytes).map(Reader) else { return Ok(None) };
        let packet = self.read_packet(header, &mut body)?;
        require(body.is_empty(), "the packet has bytes after its last field")?;
        buffer.advance(buffer.len() - reader.0.len());
        Ok(Some(packet))
    }

    fn read_packet(&mut self, header: u8, body: &mut Reader) -> Result<ClientPacket> {
        Ok(match header {
            CONNECT_HEADER => ClientPacket::Connect(Box::new(self.read_connect(body)?)),
            0x30..=0x3f => self.read_publish(header, body)?,
            0x40 => ClientPacket::PubAck { packet_id: self.read_ack(body)? },
            0x62 => ClientPacket::PubRel { packet_id: self.read_ack(body)? },
            0x82 => self.read_subscribe(body)?,
            0xa2 => {
                let packet_id = body.read_packet_id()?;
                self.read_properties(body, PropertySet::UNSUBSCRIBE)?;
                ClientPacket::Unsubscribe { packet_id, filters: read_list(body, read_filter)? }
            }
            0xc0 => ClientPacket::PingReq,
            0xe0 => {
                let reason_code = self.read_reason_code(body, PropertySet::DISCONNECT)?;
                ClientPacket::Disconnect { publishes_will: reason_code != 0 }
            }
            _ => return Err(DecodeError::InvalidHeader(header)),
        })
    }

    fn read_connect(&mut self, body: &mut Reader) -> Result<Connect> {
        let (protocol_name, level) = (body.read_binary()?, body.read_u8()?);
        self.version = match (protocol_name, level & !BRIDGE_BIT) {
            (b"MQTT", 4) => Version::V311,
            (b"MQTT", 5) => Version::V5,
            _ => return Err(DecodeError::UnsupportedVersion(level)),
        };
        self.has_connect = true;

        let flags = body.read_u8()?;
        let [is_reserved_set, is_clean, has_will, is_will_retained, has_password, has_username] =
            [0, 1, 2, 5, 6, 7].map(|bit| flags >> bit & 1 == 1);
        let will_qos = parse_qos(flags >> 3)?;
        require(!is_reserved_set, "the reserved flag of CONNECT is set")?;
        require(
            has_will || (will_qos == QoS::AtMostOnce && !is_will_retained),
            "CONNECT has a will QoS or retain flag, but no will",
        )?;
        require(
            has_username || !has_password || self.version == Version::V5,
            "CONNECT has a password, but no username",
        )?;
        let keep_alive = Duration::from_secs(body.read_u16()?.into());
        let properties = self.read_properties(body, PropertySet::CONNECT)?;
        let client_id = body.read_string()?.to_owned();
        let mut will = None;
        if has_will {
            let properties = self.read_properties(body, PropertySet::WILL)?;
            let message = build_message(body.read_string()?, body.read_binary()?, properties);
            will = Some(Message { qos: will_qos, retained: is_will_retained, ..message });
        }
        let username = if has_username { body.read_string()? } else { "" };
        let password = if has_password { body.read_binary()? } else { b"" };
        let login = (!username.is_empty() || !password.is_empty()).then(|| Login {
            username: username.to_owned(),
            password: String::from_utf8_lossy(password).into(),
        });

        let find = |id| properties.find_integer(id);
        Ok(Connect {
            version: self.version,
            is_bridge: level & BRIDGE_BIT != 0,
            credentials: Credentials { client_id, login },
            keep_alive,
            requests_session: !is_clean || find(properties::SESSION_EXPIRY).unwrap_or(0) > 0,
            will,
            receive_maximum: find(properties::RECEIVE_MAXIMUM).map_or(u16::MAX, |max| max as u16),
            max_packet_bytes: find(properties::MAXIMUM_PACKET_SIZE).unwrap_or(u32::MAX) as usize,
            has_authentication_method: properties.contains(properties::AUTHENTICATION_METHOD),
        })
    }

    fn read_publish(&self, header: u8, body: &mut Reader) -> Result<ClientPacket> {
        let qos = parse_qos(header >> 1)?;
        let [retained, is_duplicate] = [0, 3].map(|bit| header >> bit & 1 == 1);
        require(qos > QoS::AtMostOnce || !is_duplicate, "a QoS 0 PUBLISH has the DUP flag")?;
        let topic = body.read_string()?;
        let packet_id = (qos > QoS::AtMostOnce).then(|| body.read_packet_id()).transpose()?;
        let properties = self.read_properties(body, PropertySet::PUBLISH)?;
        let message = build_message(topic, body.read_remaining(), properties);
        Ok(ClientPacket::Publish { message: Message { qos, retained, ..message }, packet_id })
    }

    /// Reads a PUBACK or PUBREL, and returns its packet id.
    fn read_ack(&self, body: &mut Reader) -> Result<u16> {
        let packet_id = body.read_packet_id()?;
        self.read_reason_code(body, PropertySet::ACK).and(Ok(packet_id))
    }

    fn read_subscribe(&self, body: &mut Reader) -> Result<ClientPacket> {
        let packet_id = body.read_packet_id()?;
        let properties = self.read_properties(body, PropertySet::SUBSCRIBE)?;
        let reserved_bits = if self.version == Version::V5 { 0b1100_0000 } else { 0b1111_1100 };
        let requests = read_list(body, |body| {
            let (filter, flags) = (read_filter(body)?, body.read_u8()?);
            require(flags & reserved_bits == 0, "a subscription has reserved option bits set")?;
            let options = SubscriptionOptions {
                max_qos: parse_qos(flags)?,
                no_local: flags & 0b100 != 0,
                retain_as_published: flags & 0b1000 != 0,
                retain_handling: match flags >> 4 {
                    0 => RetainHandling::Always,
                    1 => RetainHandling::IfNew,
                    2 => RetainHandling::Never,
                    _ => return Err(DecodeError::Invalid("Retain Handling is 3, expected 0 to 2")),
                },
                subscription_id: properties.find_integer(properties::SUBSCRIPTION_ID),
            };
            Ok(SubscribeRequest { filter, options })
        })?;
        Ok(ClientPacket::Subscribe { packet_id, requests })
    }

    /// Reads the optional reason code and properties that end some MQTT 5 packets. An absent
    /// reason code is 0.
    fn read_reason_code(&self, body: &mut Reader, allowed: PropertySet) -> Result<u8> {
        if self.version == Version::V311 || body.is_empty() {
            return Ok(0);
        }
        let reason_code = body.read_u8()?;
        if !body.is_empty() {
            Properties::read(body, allowed)?;
        }
        Ok(reason_code)
    }

    fn read_properties(&self, body: &mut Reader, allowed: PropertySet) -> Result<Properties> {
        match self.version {
            Version::V311 => Ok(Properties::default()),
            Version::V5 => Properties::read(body, allowed),
        }
    }
}

/// Copies `payload`, so that the message does not keep the read buffer allocated.
fn build_message(topic: &str, payload: &[u8], properties: Properties) -> Message {
    let expiry_seconds = properties.find_integer(properties::MESSAGE_EXPIRY);
    Message {
        expiry_interval: expiry_seconds.map(|seconds| Duration::from_secs(seconds.into())),
        properties: properties.forwarded.into(),
        ..Message::new(topic.to_owned(), Bytes::copy_from_slice(payload))
    }
}

/// Parses the two lowest bits of `flags`.
fn parse_qos(flags: u8) -> Result<QoS> {
    match flags & 0b11 {
        0 => Ok(QoS::AtMostOnce),
        1 => Ok(QoS::AtLeastOnce),
        2 => Ok(QoS::ExactlyOnce),
        _ => Err(DecodeError::Invalid("the QoS is 3, expected 0 to 2")),
    }
}

fn read_filter(body: &mut Reader) -> Result<String> {
    let filter = body.read_string()?;
    require(topic::is_valid_filter(filter), "a filter is empty or has a misplaced wildcard")?;
    Ok(filter.to_owned())
}

/// Reads the payload of a SUBSCRIBE or UNSUBSCRIBE.
fn read_list<T>(body: &mut Reader, read_item: impl Fn(&mut Reader) -> Result<T>) -> Result<Vec<T>> {
    require(!body.is_empty(), "the packet has no filter")?;
    let mut items = Vec::new();
    while !body.is_empty() {
        require(items.len() < MAX_FILTERS_PER_PACKET, "the packet has too many filters")?;
        items.push(read_item(body)?);
    }
    Ok(items)
}
