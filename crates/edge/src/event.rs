//! The inputs of [`Edge`](crate::Edge).

use reticent_protocol::Round;
use serde::{Deserialize, Serialize};

/// An event on the device.
#[derive(Clone, Debug)]
pub enum Event<'a> {
    /// The device clock is not continuous with that of the previous run. Must be the first event.
    Rebooted,
    /// The connection to the broker was established.
    Connected,
    /// The connection to the broker was lost.
    Disconnected,
    /// A downlink payload arrived.
    Message(&'a [u8]),
    /// A round ended with these values. Must precede any `Tick` after the round's end.
    Slice(Round, &'a [f32]),
    /// The indices of the features that currently have no value.
    MissingFeatures(&'a [u32]),
    /// Time passed.
    Tick,
}

/// What a device withholds to stay within its data quota. Alarms are sent at every level.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ThrottleLevel {
    /// Nothing is withheld.
    #[default]
    #[serde(rename = "None")]
    None,
    /// Only verdicts and large changes are reported. The slices remain in the history.
    #[serde(rename = "Slices")]
    Slices,
    /// Slices and reports are withheld, so the coordinator considers the device absent.
    #[serde(rename = "Reports")]
    Reports,
}
