//! The pipe protocol with which the demo runs an agent in virtual time. It uses the agent's standard
//! input and output, and adds no MQTT traffic.
//!
//! The demo writes one [`ReplayInit`] and then [`ReplayStep`]s. The agent answers each step with the
//! number of messages that it published.

use std::io::{self, Read, Write};
use std::time::Duration;

use reticent_protocol::{Name, Round, decode, encode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The device that an agent simulates.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReplayInit {
    /// The broker's address.
    pub broker: String,
    /// The fleet's name.
    pub fleet: Name,
    /// The device's name.
    pub name: Name,
    /// The device's feature names.
    pub features: Vec<String>,
    /// The seed of the device's random number generator.
    pub seed: u64,
}

/// One step of virtual time.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReplayStep {
    /// The virtual time.
    pub now: Duration,
    /// The number of downlink messages to receive from the broker in this step.
    pub message_count: usize,
    /// The device's slices of the rounds that have ended.
    pub slices: Vec<(Round, Vec<f32>)>,
}

/// Writes `item`, prefixed by its length as a little-endian `u32`.
pub fn write_item(pipe: &mut impl Write, item: &impl Serialize) -> io::Result<()> {
    let bytes = encode(item);
    pipe.write_all(&[&(bytes.len() as u32).to_le_bytes(), &bytes[..]].concat())?;
    pipe.flush()
}

/// Reads an item that [`write_item`] wrote.
pub fn read_item<T: DeserializeOwned>(pipe: &mut impl Read) -> io::Result<T> {
    let (mut length, mut bytes) = ([0; 4], Vec::new());
    pipe.read_exact(&mut length)?;
    pipe.take(u32::from_le_bytes(length).into()).read_to_end(&mut bytes)?;
    decode(&bytes).map_err(io::Error::other)
}
