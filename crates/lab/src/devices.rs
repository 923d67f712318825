//! The coordinator's transport to the devices of a replay.

use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use reticent_edge::{Edge, Event, MemoryStore};
use reticent_fusion::{Fusion, MemoryArchive, Prediction};
use reticent_model::Label;
use reticent_protocol::{Name, Round, Traffic};

use crate::Scenario;

/// The input of one device at one instant of virtual time, in field order.
#[derive(Clone, Debug, Default)]
pub struct DeviceInput<'a> {
    /// Messages from the coordinator.
    pub messages: Vec<Bytes>,
    /// The device's slices of the rounds that have ended.
    pub slices: Vec<(Round, &'a [f32])>,
}

/// The coordinator's state between two frames.
#[derive(Clone, Copy, Debug)]
pub struct FrameSnapshot<'a> {
    /// The state machine.
    pub fusion: &'a Fusion,
    /// The stored rounds.
    pub archive: &'a MemoryArchive,
    /// The first round that has not been replayed.
    pub next_round: Round,
    /// Whether the stream and its labels have ended.
    pub is_last: bool,
}

/// A fleet's devices, in the order of the table.
pub trait Devices {
    /// Advances every device to `now`, delivers its input, and returns the messages that each sent.
    fn step(&mut self, now: Duration, steps: Vec<DeviceInput>) -> Result<Vec<Vec<Bytes>>>;

    /// Publishes `prediction` to subscribers.
    fn publish(&mut self, prediction: &Prediction) -> Result<()>;

    /// Returns the bytes that each device has sent and received.
    fn traffic(&mut self) -> Result<Vec<Traffic>>;

    /// The number of past rounds that an observer may query.
    fn history_rounds(&self) -> usize {
        0
    }

    /// Blocks while an observer inspects the coordinator. If it returns labels, they are applied
    /// and it is called again.
    fn pause(&mut self, _: FrameSnapshot) -> Result<Vec<(Round, Label)>> {
        Ok(Vec::new())
    }
}

/// Devices in this process, whose bytes are counted from the sizes of MQTT 3.1.1 packets.
#[derive(Debug)]
pub struct SimulatedDevices {
    devices: Vec<Device>,
    /// If `Some`, every published prediction is appended.
    pub predictions: Option<Vec<Prediction>>,
}

#[derive(Debug)]
struct Device {
    edge: Edge<MemoryStore>,
    is_connected: bool,
    up_topic: String,
    down_topic: String,
    traffic: Traffic,
}

impl SimulatedDevices {
    /// Creates the devices of `scenario`, not yet connected.
    pub fn new(scenario: &Scenario) -> Self {
        let topics = Scenario::topics();
        let device = |(name, features, seed): (&Name, &[String], u64)| Device {
            edge: Edge::new(features.to_vec(), MemoryStore::default(), seed),
            is_connected: false,
            up_topic: topics.uplink(name),
            down_topic: topics.downlink(name),
            traffic: Traffic::from_handshake(&topics.client_id(name), &topics.downlink(name)),
        };
        SimulatedDevices { devices: scenario.devices().map(device).collect(), predictions: None }
    }
}

impl Device {
    fn step(&mut self, now: Duration, step: DeviceInput) -> Vec<Bytes> {
        let connection =
            (!std::mem::replace(&mut self.is_connected, true)).then_some(Event::Connected);
        let messages = step.messages.iter().map(|message| Event::Message(message));
        let slices = step.slices.iter().map(|&(round, values)| Event::Slice(round, values));
        let events = connection.into_iter().chain(messages).chain(slices).chain([Event::Tick]);
        let sent = Vec::from_iter(events.flat_map(|event| self.edge.handle(now, event)));
        step.messages
            .iter()
            .for_each(|message| self.traffic.record_downlink(&self.down_topic, message.len()));
        sent.iter().for_each(|message| self.traffic.record_uplink(&self.up_topic, message.len()));
        sent
    }
}

impl Devices for SimulatedDevices {
    fn step(&mut self, now: Duration, steps: Vec<DeviceInput>) -> Result<Vec<Vec<Bytes>>> {
        Ok(self
            .devices
            .iter_mut()
            .zip(steps)
            .map(|(device, step)| device.step(now, step))
            .collect())
    }

    fn publish(&mut self, prediction: &Prediction) -> Result<()> {
        self.predictions.iter_mut().for_each(|predictions| predictions.push(prediction.clone()));
        Ok(())
    }

    fn traffic(&mut self) -> Result<Vec<Traffic>> {
        Ok(self.devices.iter().map(|device| device.traffic).collect())
    }
}
