//! The server side of the MQTT 3.1.1 and MQTT 5 wire formats.
//!
//! rumqttd's codec is not used, because it accepts packets that both specifications forbid,
//! rejects a Mosquitto bridge's CONNECT, and panics on some MQTT 5 packets.

mod decode;
mod encode;
mod error;
mod packet;
mod properties;
mod reader;
#[cfg(test)]
mod tests;

pub use self::decode::{Decoder, count_packets};
pub use self::encode::encode;
pub use self::error::DecodeError;
pub use self::packet::{
    ClientPacket, Connect, ReasonCode, ServerPacket, SubscribeRequest, Version,
};
