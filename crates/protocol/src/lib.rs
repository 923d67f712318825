//! The wire protocol between devices and the coordinator: topics, messages and their codecs.
//!
//! `docs/protocol.md` describes the exchanges, and `tests/golden.rs` pins the bytes.

pub mod bits;
mod codec;
mod config;
mod entropy;
mod frame;
mod message;
mod packing;
mod round;
mod topic;
mod traffic;

pub use codec::{DecodeError, decode, decode_stored_frame, decode_uplink, encode, encode_uplink};
pub use config::{Acquisition, ChangeWeights, DeviceConfig, Gate, GateParameters, RandomSampling};
pub use frame::{
    Frame, FrameBody, FrameFlags, InstanceId, Level, MAX_FEATURES, ModelVersion, Slice, Verdict,
};
pub use message::{
    CHUNK_BYTES, Chunk, ClockClaim, Command, DownlinkMessage, Hello, MAX_WEIGHTS_BYTES,
    UplinkMessage,
};
pub use round::{MAX_FRAME_ROUNDS, Round, RoundTiming, Rounds};
pub use topic::{Name, NameError, Topics};
pub use traffic::{MAX_PING_INTERVAL, MIN_PING_INTERVAL, MessageSize, Traffic, WireTraffic};
