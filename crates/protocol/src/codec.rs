//! Message encoding: one version byte, followed by postcard.
//!
//! Postcard identifies fields and variants by position. Append new variants, and increment
//! `VERSION` for any other change.

use bytes::Bytes;
use postcard::{DeserializerError, UnexpectedEnd};
use serde::{Deserialize, Serialize};

use crate::frame::FrameBody;
use crate::message::UplinkMessage;
use crate::packing::v1;

const VERSION: u8 = 2;
/// Uplink messages share a payload up to this size.
const MAX_SHARED_PAYLOAD_BYTES: usize = 16 * 1024;

/// The reason why a payload is not a valid message.
#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    /// The sender uses another protocol version.
    #[error(
        "expected protocol version {VERSION}, got {0}; upgrade {side}",
        side = if *.0 < VERSION { "the program that sent it" } else { "this program" }
    )]
    Version(u8),
    /// Postcard rejected the payload.
    #[error("malformed payload: truncated, or not a Reticent message")]
    Malformed(#[from] DeserializerError<UnexpectedEnd, !>),
    /// This many bytes follow the message. Postcard itself ignores trailing bytes.
    #[error("expected the end of the payload, got {0} trailing bytes")]
    Trailing(usize),
    /// A stored frame of version 1 is invalid.
    #[error("malformed frame: {0}")]
    Frame(#[from] std::io::Error),
}

/// Encodes `message` in the current protocol version.
pub fn encode(message: &impl Serialize) -> Bytes {
    let mut bytes = vec![VERSION];
    postcard::to_extend(message, &mut bytes).expect("messages are serialisable");
    bytes.into()
}

/// Decodes a message of the current protocol version that occupies all of `bytes`.
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, DecodeError> {
    decode_payload(strip_version(bytes)?)
}

/// Concatenates `messages` into few payloads, because the overhead of a payload exceeds the size of
/// most messages. A clock claim always starts a payload.
pub fn encode_uplink(messages: impl IntoIterator<Item = UplinkMessage>) -> Vec<Bytes> {
    let mut payloads: Vec<Vec<u8>> = Vec::new();
    for message in messages {
        let bytes = encode(&message);
        match payloads.last_mut() {
            Some(payload)
                if payload.len() + bytes.len() <= MAX_SHARED_PAYLOAD_BYTES
                    && !matches!(message, UplinkMessage::ClockClaim(_)) =>
            {
                payload.extend(&bytes[1..]);
            }
            _ => payloads.push(bytes.into()),
        }
    }
    payloads.into_iter().map(Bytes::from).collect()
}

/// Iterates over the messages of an uplink payload. It ends after the first error.
pub fn decode_uplink(bytes: &[u8]) -> impl Iterator<Item = Result<UplinkMessage, DecodeError>> {
    let mut remainder = Some(strip_version(bytes));
    std::iter::from_fn(move || {
        Some(remainder.take()?.and_then(|bytes| {
            let (message, rest): (_, &[u8]) = postcard::take_from_bytes(bytes)?;
            remainder = (!rest.is_empty()).then_some(Ok(rest));
            Ok(message)
        }))
    })
}

/// Decodes an outbox row by its own version byte. A row outlives upgrades, so every released
/// version keeps an arm here when `VERSION` changes.
pub fn decode_stored_frame(bytes: &[u8]) -> Result<FrameBody, DecodeError> {
    match bytes {
        [1, payload @ ..] => Ok(v1::unpack_body(decode_payload(payload)?)?),
        _ => decode(bytes),
    }
}

fn strip_version(bytes: &[u8]) -> Result<&[u8], DecodeError> {
    match postcard::take_from_bytes(bytes)? {
        (VERSION, payload) => Ok(payload),
        (version, _) => Err(DecodeError::Version(version)),
    }
}

fn decode_payload<'a, T: Deserialize<'a>>(payload: &'a [u8]) -> Result<T, DecodeError> {
    match postcard::take_from_bytes(payload)? {
        (message, []) => Ok(message),
        (_, trailing) => Err(DecodeError::Trailing(trailing.len())),
    }
}
