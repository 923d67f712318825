//! MQTT 5 properties, section 2.2.2.

use super::error::DecodeError;
use super::reader::Reader;
use crate::topic;

const PAYLOAD_FORMAT: u8 = 0x01;
pub const MESSAGE_EXPIRY: u8 = 0x02;
const CONTENT_TYPE: u8 = 0x03;
const RESPONSE_TOPIC: u8 = 0x08;
const CORRELATION_DATA: u8 = 0x09;
pub const SUBSCRIPTION_ID: u8 = 0x0B;
pub const SESSION_EXPIRY: u8 = 0x11;
pub const ASSIGNED_CLIENT_ID: u8 = 0x12;
pub const AUTHENTICATION_METHOD: u8 = 0x15;
const AUTHENTICATION_DATA: u8 = 0x16;
const REQUEST_PROBLEM_INFORMATION: u8 = 0x17;
const WILL_DELAY: u8 = 0x18;
const REQUEST_RESPONSE_INFORMATION: u8 = 0x19;
const SERVER_REFERENCE: u8 = 0x1C;
const REASON_STRING: u8 = 0x1F;
pub const RECEIVE_MAXIMUM: u8 = 0x21;
const TOPIC_ALIAS_MAXIMUM: u8 = 0x22;
const USER_PROPERTY: u8 = 0x26;
pub const MAXIMUM_PACKET_SIZE: u8 = 0x27;
pub const SHARED_SUBSCRIPTION_AVAILABLE: u8 = 0x2A;

/// A set of property identifiers. It always contains the user property, which any packet may have.
#[derive(Clone, Copy)]
pub struct PropertySet(u64);

impl PropertySet {
    /// The properties of a message that subscribers receive unchanged.
    const FORWARDED: Self =
        Self::UNSUBSCRIBE.with(&[PAYLOAD_FORMAT, CONTENT_TYPE, RESPONSE_TOPIC, CORRELATION_DATA]);
    /// Excludes the topic alias, because the broker's Topic Alias Maximum is 0.
    pub const PUBLISH: Self = Self::FORWARDED.with(&[MESSAGE_EXPIRY]);
    pub const WILL: Self = Self::PUBLISH.with(&[WILL_DELAY]);
    pub const ACK: Self = Self::UNSUBSCRIBE.with(&[REASON_STRING]);
    pub const SUBSCRIBE: Self = Self::UNSUBSCRIBE.with(&[SUBSCRIPTION_ID]);
    pub const UNSUBSCRIBE: Self = Self(1 << USER_PROPERTY);
    pub const DISCONNECT: Self = Self::ACK.with(&[SESSION_EXPIRY, SERVER_REFERENCE]);
    pub const CONNECT: Self = Self::UNSUBSCRIBE.with(&[
        SESSION_EXPIRY,
        AUTHENTICATION_METHOD,
        AUTHENTICATION_DATA,
        REQUEST_PROBLEM_INFORMATION,
        REQUEST_RESPONSE_INFORMATION,
        RECEIVE_MAXIMUM,
        TOPIC_ALIAS_MAXIMUM,
        MAXIMUM_PACKET_SIZE,
    ]);

    const fn with(self, ids: &[u8]) -> Self {
        match ids {
            [] => self,
            [id, remaining @ ..] => Self(self.0 | 1 << *id).with(remaining),
        }
    }

    fn contains(self, id: u8) -> bool {
        self.0.unbounded_shr(id.into()) & 1 == 1
    }
}

/// The validated properties of one packet.
#[derive(Default)]
pub struct Properties {
    /// Each property except the user properties, with its value if that is an integer.
    values: Vec<(u8, Option<u32>)>,
    /// The encoding of the properties that subscribers receive unchanged.
    pub forwarded: Vec<u8>,
}

impl Properties {
    /// Reads a property list whose identifiers must be in `allowed`.
    pub fn read(reader: &mut Reader, allowed: PropertySet) -> Result<Self, DecodeError> {
        let length = reader.read_varint()?;
        let mut reader = Reader(reader.read_bytes(length as usize)?);
        let mut properties = Self::default();
        while !reader.is_empty() {
            let encoded = reader.0;
            let id = reader.read_u8()?;
            if !allowed.contains(id) || properties.contains(id) {
                return Err(DecodeError::InvalidProperty(id));
            }
            let value = read_value(&mut reader, id)?;
            if id != USER_PROPERTY {
                properties.values.push((id, value));
            }
            if PropertySet::FORWARDED.contains(id) {
                properties.forwarded.extend(&encoded[..encoded.len() - reader.0.len()]);
            }
        }
        Ok(properties)
    }

    pub fn contains(&self, id: u8) -> bool {
        self.values.iter().any(|&(key, _)| key == id)
    }

    pub fn find_integer(&self, id: u8) -> Option<u32> {
        self.values.iter().find(|&&(key, _)| key == id)?.1
    }
}

/// Validates the value of the property `id`, and returns it if it is an integer.
fn read_value(reader: &mut Reader, id: u8) -> Result<Option<u32>, DecodeError> {
    let (value, range) = match id {
        PAYLOAD_FORMAT | REQUEST_PROBLEM_INFORMATION | REQUEST_RESPONSE_INFORMATION => {
            (reader.read_u8()?.into(), 0..=1)
        }
        TOPIC_ALIAS_MAXIMUM => (reader.read_u16()?.into(), 0..=u32::MAX),
        RECEIVE_MAXIMUM => (reader.read_u16()?.into(), 1..=u32::MAX),
        MESSAGE_EXPIRY | SESSION_EXPIRY | WILL_DELAY => (reader.read_u32()?, 0..=u32::MAX),
        MAXIMUM_PACKET_SIZE => (reader.read_u32()?, 1..=u32::MAX),
        SUBSCRIPTION_ID => (reader.read_varint()?, 1..=u32::MAX),
        CORRELATION_DATA | AUTHENTICATION_DATA => return reader.read_binary().and(Ok(None)),
        USER_PROPERTY => return reader.read_string().and(reader.read_string()).and(Ok(None)),
        RESPONSE_TOPIC => {
            let is_valid = !topic::has_wildcard(reader.read_string()?);
            return is_valid.then_some(None).ok_or(DecodeError::InvalidProperty(id));
        }
        _ => return reader.read_string().and(Ok(None)),
    };
    range.contains(&value).then_some(Some(value)).ok_or(DecodeError::InvalidProperty(id))
}
