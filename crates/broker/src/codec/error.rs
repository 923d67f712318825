//! Violations of the MQTT wire format.

/// The reason why the bytes from a client are not a valid MQTT packet.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    /// The CONNECT has another protocol name or level. The value is the level.
    #[error("the protocol is not MQTT at level 4 or 5 (the level is {0})")]
    UnsupportedVersion(u8),
    /// The packet exceeds the size limit.
    #[error("the packet has {bytes} bytes, expected at most {max_bytes}")]
    TooLarge {
        /// The remaining length in the fixed header.
        bytes: usize,
        /// The limit.
        max_bytes: usize,
    },
    /// The packet type is not allowed at this point, or its reserved flags are wrong.
    #[error("the packet type and flags {0:#04x} are not allowed here")]
    InvalidHeader(u8),
    /// The MQTT 5 property is unknown, repeated, out of range or not allowed in this packet.
    #[error("the property {0:#04x} is not allowed here, is repeated or has an invalid value")]
    InvalidProperty(u8),
    /// A field extends beyond the end of the packet.
    #[error("a field extends beyond the end of the packet")]
    Truncated,
    /// Any other violation. The value describes it.
    #[error("{0}")]
    Invalid(&'static str),
}

/// Returns [`DecodeError::Invalid`] with `violation` unless `condition` holds.
pub fn require(condition: bool, violation: &'static str) -> Result<(), DecodeError> {
    if condition { Ok(()) } else { Err(DecodeError::Invalid(violation)) }
}
