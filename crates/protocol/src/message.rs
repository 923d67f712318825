//! The messages of both directions. The order of fields and variants is part of the wire format.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::codec::decode_uplink;
use crate::config::{DeviceConfig, GateParameters};
use crate::frame::{Frame, InstanceId, ModelVersion};
use crate::round::{Round, Rounds};

/// The maximum size of a [`Chunk`]. On a 200 kbit/s link, two chunks in flight do not delay
/// keep-alives beyond their timeout.
pub const CHUNK_BYTES: usize = 16 * 1024;

/// The maximum encoded size of one weight update.
pub const MAX_WEIGHTS_BYTES: usize = 16 * 1024 * 1024;

/// A message from a device to the coordinator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum UplinkMessage {
    /// The first message of every connection.
    Hello(Hello),
    /// Verdicts and slices.
    Frame(Frame),
    /// Acknowledges weight chunks. `received` equals the update's size once it is applied.
    Progress {
        /// The version being transferred.
        version: ModelVersion,
        /// The number of contiguous bytes received.
        received: u32,
    },
    /// Requests the fleet time.
    Clock {
        /// The device clock when the request was sent.
        device_time: Duration,
    },
    /// Reports that the coordinator's time is too early. Answered by [`Command::FinalClock`].
    ClockClaim(ClockClaim),
    /// The indices into [`Hello::features`] of the features that have no value. It replaces the
    /// previous list, and a [`Hello`] clears it.
    MissingFeatures(Vec<u32>),
}

/// A device's request to join the fleet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    /// Identifies this run of the agent.
    pub instance: InstanceId,
    /// The feature names, in slice order.
    pub features: Vec<String>,
    /// The version and checksum of the device's weights.
    pub weights: Option<(ModelVersion, u32)>,
    /// The device clock when the message was sent.
    pub device_time: Duration,
}

/// A device's evidence that the fleet time is later than the coordinator reported, as after the
/// coordinator has restarted without a real-time clock.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClockClaim {
    /// The device clock when the message was sent.
    pub device_time: Duration,
    /// The device's estimate of the fleet time at `device_time`.
    pub fleet_time: Duration,
    /// The fleet time of the device's last synchronisation. `None` if it has rebooted since.
    pub synchronized_at: Option<Duration>,
}

impl ClockClaim {
    /// The postcard discriminant of [`UplinkMessage::ClockClaim`].
    const DISCRIMINANT: u8 = 4;

    /// Returns the claim that starts an uplink `payload`, without decoding messages of other kinds.
    pub fn from_payload(payload: &[u8]) -> Option<Self> {
        if let [_version, Self::DISCRIMINANT, ..] = payload
            && let Some(Ok(UplinkMessage::ClockClaim(claim))) = decode_uplink(payload).next()
        {
            return Some(claim);
        }
        None
    }
}

/// A message from the coordinator to a device. Commands are batched, because the overhead of a
/// message exceeds the size of most commands.
pub type DownlinkMessage = Vec<Command>;

/// One instruction from the coordinator to a device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    /// Accepts a [`Hello`].
    Accept(DeviceConfig),
    /// Rejects a [`Hello`], with the reason.
    Reject(String),
    /// Requests a [`Hello`].
    RequestHello,
    /// Answers a [`Hello`] or an [`UplinkMessage::Clock`].
    Clock {
        /// The `device_time` of the request.
        request_time: Duration,
        /// The fleet time when the request was handled.
        fleet_time: Duration,
    },
    /// Acknowledges stored frames, cumulatively.
    Ack {
        /// The agent run that sent the frames.
        instance: InstanceId,
        /// The first sequence number that is not acknowledged.
        below: u64,
    },
    /// Requests slices from the device's history, in a message of their own.
    Recall(Rounds),
    /// Updates the gate's parameters.
    SetGate(GateParameters),
    /// The contribution of the other devices' latest slices to the trunk's first layer.
    Context(Vec<f32>),
    /// One chunk of a weight update.
    Weights(Chunk),
    /// Requests an immediate report through this round, in which another device raised an alarm.
    FlushThrough(Round),
    /// Answers a [`ClockClaim`]. The device adopts `fleet_time` even if it is too early.
    FinalClock {
        /// The `device_time` of the claim.
        request_time: Duration,
        /// The fleet time after the claim was accepted or rejected.
        fleet_time: Duration,
    },
    /// Names weights that the coordinator does not know. A device that runs them deletes them, and
    /// encodes its queued slices again as [`Slice::Exact`](crate::Slice::Exact).
    DiscardWeights {
        /// The version from the [`Hello`].
        version: ModelVersion,
        /// The checksum from the [`Hello`].
        checksum: u32,
    },
    /// Requests slices from the device's history, with its next report.
    DeferredRecall(Rounds),
}

/// A contiguous part of an encoded weight update.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chunk {
    /// The version that results from the update.
    pub version: ModelVersion,
    /// The offset of `bytes` within the update.
    pub offset: u32,
    /// The size of the whole update, in bytes.
    pub total: u32,
    /// At most [`CHUNK_BYTES`] bytes.
    pub bytes: Bytes,
}
