//! Frames: the verdicts and slices that a device sends.

use std::fmt;

use serde::{Deserialize, Serialize};
use tinyvec::ArrayVec;

use crate::round::Round;

/// The maximum number of features of one device.
pub const MAX_FEATURES: usize = 4_096;

/// The sequence number of a published model. A coordinator never reuses one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ModelVersion(pub u32);

impl fmt::Display for ModelVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A random identifier that an agent generates at each start. Acknowledgements include it, so one
/// addressed to an earlier run or to a cloned device cannot delete a frame from the outbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InstanceId(pub [u8; 4]);

/// An uplink message that the device stores and retransmits until it is acknowledged.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Frame {
    /// The agent run that sends the frame.
    pub instance: InstanceId,
    /// The frame's sequence number in the outbox.
    pub sequence: u64,
    /// The number of earlier frames in the outbox. Frames before those will never be sent.
    pub backlog: u64,
    /// Whether the frame is part of a backlog, which needs an immediate acknowledgement to advance.
    pub is_retransmission: bool,
    /// The verdicts and slices.
    pub body: FrameBody,
}

/// The content of a frame: a report if `verdicts` is non-empty, and otherwise a recall reply.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FrameBody {
    /// The version of the weights that produced the verdicts and the levels.
    pub version: Option<ModelVersion>,
    /// The last round that the report covers or the recall requested.
    pub last_round: Round,
    /// How to interpret a report.
    pub flags: FrameFlags,
    /// One entry per round covered, ending at `last_round`.
    pub verdicts: Vec<Option<Verdict>>,
    /// Slices of one width and encoding, in ascending round order, none after `last_round`.
    pub slices: Vec<(Round, Slice)>,
}

impl FrameBody {
    /// The round of the first entry of `verdicts`.
    pub fn first_round(&self) -> Round {
        Round((self.last_round + 1).0.saturating_sub(self.verdicts.len() as u64))
    }
}

/// The properties of a report.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FrameFlags {
    /// Each slice is the mean of the rounds from its own up to the next slice or the end of the
    /// report. The last one stands for later rounds too, until the next report.
    pub holds_slices: bool,
    /// The last round raised an alarm, and must be predicted immediately.
    pub is_alarm: bool,
    /// The readings repeat exactly, which this device's rarely do. Only set with `holds_slices`.
    pub is_stuck: bool,
}

/// A local head's output for one slice, as small integers. The model crate defines their meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict(pub ArrayVec<[u8; 18]>);

/// The wire representation of a device's feature values for one round.
#[derive(Clone, Debug, PartialEq)]
pub enum Slice {
    /// Unquantised values. NaN is a missing value.
    Exact(Vec<f32>),
    /// Values quantised with the scales of [`FrameBody::version`].
    Levels(Vec<Level>),
}

impl Slice {
    /// The number of features.
    pub fn width(&self) -> usize {
        match self {
            Slice::Exact(values) => values.len(),
            Slice::Levels(levels) => levels.len(),
        }
    }
}

/// One quantised value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Level {
    /// Quantisation steps above the value that the device's quantiser predicts.
    Steps(i16),
    /// A value whose step count does not fit in an `i16`.
    Exact(f32),
    /// A missing value.
    Missing,
}
