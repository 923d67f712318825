//! Encoding the packets that the broker sends.

use bytes::{BufMut, BytesMut};

use super::packet::{ReasonCode, ServerPacket, Version};
use super::properties;
use crate::message::Delivery;

/// The SUBACK return code for every failure in MQTT 3.1.1.
const V311_SUBSCRIBE_FAILURE: u8 = 0x80;

/// Appends `packet` to `buffer`. A DISCONNECT appends nothing in MQTT 3.1.1, where only clients
/// send one.
pub fn encode(packet: &ServerPacket, version: Version, buffer: &mut BytesMut) {
    let is_v5 = version == Version::V5;
    let mut write = |header, parts: &[&[u8]]| write_packet(buffer, header, parts);
    match *packet {
        ServerPacket::ConnAckSuccess { assigned_client_id, max_packet_bytes } if is_v5 => {
            write(
                0x20,
                &[&[0, 0], &encode_connack_properties(assigned_client_id, max_packet_bytes)],
            );
        }
        ServerPacket::ConnAckSuccess { .. } => write(0x20, &[&[0, 0]]),
        ServerPacket::ConnAckFailure(code) if is_v5 => write(0x20, &[&[0, code as u8, 0]]),
        ServerPacket::ConnAckFailure(code) => write(0x20, &[&[0, to_v311_return_code(code)]]),
        ServerPacket::Publish { delivery, packet_id } => {
            let Delivery { message, qos, retained, .. } = delivery;
            let packet_id = packet_id.map(u16::to_be_bytes);
            let parts: [&[u8]; _] = [
                &(message.topic.len() as u16).to_be_bytes(),
                message.topic.as_bytes(),
                packet_id.as_slice().as_flattened(),
                &if is_v5 { encode_publish_properties(delivery) } else { Vec::new() },
                &message.payload,
            ];
            write(0x30 | (*qos as u8) << 1 | u8::from(*retained), &parts);
        }
        ServerPacket::PubAck { packet_id, code } | ServerPacket::PubRec { packet_id, code } => {
            let header = if matches!(packet, ServerPacket::PubAck { .. }) { 0x40 } else { 0x50 };
            let code = (is_v5 && code != ReasonCode::Success).then_some(code as u8);
            write(header, &[&packet_id.to_be_bytes(), code.as_slice()]);
        }
        ServerPacket::PubComp { packet_id } => write(0x70, &[&packet_id.to_be_bytes()]),
        ServerPacket::SubAck { packet_id, ref codes } if is_v5 => {
            write(0x90, &[&packet_id.to_be_bytes(), &[0], &encode_codes(codes, u8::MAX)]);
        }
        ServerPacket::SubAck { packet_id, ref codes } => {
            write(0x90, &[&packet_id.to_be_bytes(), &encode_codes(codes, V311_SUBSCRIBE_FAILURE)]);
        }
        ServerPacket::UnsubAck { packet_id, ref codes } if is_v5 => {
            write(0xb0, &[&packet_id.to_be_bytes(), &[0], &encode_codes(codes, u8::MAX)]);
        }
        ServerPacket::UnsubAck { packet_id, .. } => write(0xb0, &[&packet_id.to_be_bytes()]),
        ServerPacket::PingResp => write(0xd0, &[]),
        ServerPacket::Disconnect(code) if is_v5 => write(0xe0, &[&[code as u8, 0]]),
        ServerPacket::Disconnect(_) => {}
    }
}

/// Writes a fixed header and the concatenation of `parts`.
fn write_packet(buffer: &mut BytesMut, header: u8, parts: &[&[u8]]) {
    buffer.put_u8(header);
    write_varint(buffer, parts.iter().map(|part| part.len()).sum());
    parts.iter().for_each(|part| buffer.put_slice(part));
}

fn write_varint(buffer: &mut impl BufMut, mut value: usize) {
    while value >= 0x80 {
        buffer.put_u8(value as u8 | 0x80);
        value >>= 7;
    }
    buffer.put_u8(value as u8);
}

/// Encodes `codes`, replacing any value above `max_code` with `max_code`.
fn encode_codes(codes: &[ReasonCode], max_code: u8) -> Vec<u8> {
    codes.iter().map(|&code| max_code.min(code as u8)).collect()
}

fn encode_connack_properties(assigned_client_id: Option<&str>, max_packet_bytes: u32) -> Vec<u8> {
    let mut encoded = vec![properties::SHARED_SUBSCRIPTION_AVAILABLE, 0];
    // An interval of 0 overrides the client's, and tells it that its session is not kept.
    encoded.put_u8(properties::SESSION_EXPIRY);
    encoded.put_u32(0);
    encoded.put_u8(properties::MAXIMUM_PACKET_SIZE);
    encoded.put_u32(max_packet_bytes);
    if let Some(client_id) = assigned_client_id {
        encoded.put_u8(properties::ASSIGNED_CLIENT_ID);
        encoded.put_u16(client_id.len() as u16);
        encoded.put_slice(client_id.as_bytes());
    }
    prefix_length(&encoded)
}

fn encode_publish_properties(delivery: &Delivery) -> Vec<u8> {
    let mut encoded = delivery.message.properties.to_vec();
    if let Some(time_to_live) = delivery.message.compute_time_to_live() {
        encoded.put_u8(properties::MESSAGE_EXPIRY);
        encoded.put_u32(time_to_live.as_secs_f64().ceil() as u32);
    }
    if let Some(subscription_id) = delivery.subscription_id {
        encoded.put_u8(properties::SUBSCRIPTION_ID);
        write_varint(&mut encoded, subscription_id as usize);
    }
    prefix_length(&encoded)
}

fn prefix_length(bytes: &[u8]) -> Vec<u8> {
    let mut encoded = Vec::new();
    write_varint(&mut encoded, bytes.len());
    encoded.put_slice(bytes);
    encoded
}

/// Converts `code` to a CONNACK return code of MQTT 3.1.1, section 3.2.2.3.
fn to_v311_return_code(code: ReasonCode) -> u8 {
    match code {
        ReasonCode::UnsupportedProtocolVersion => 1,
        ReasonCode::ClientIdNotValid => 2,
        ReasonCode::BadUsernameOrPassword => 4,
        ReasonCode::NotAuthorized => 5,
        _ => 3,
    }
}
