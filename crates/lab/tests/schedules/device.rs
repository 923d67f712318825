//! A device with its own clock, and a record of everything that it has sent.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use reticent_edge::{Edge, Event, MemoryStore, Store};
use reticent_protocol::{
    Command, DownlinkMessage, FrameBody, Name, Round, UplinkMessage, decode, decode_uplink,
};

use crate::setup::{build_reading, list_features};

pub struct SimulatedDevice {
    pub name: Name,
    pub edge: Edge<MemoryStore>,
    pub is_connected: bool,
    pub drops_downlink: bool,
    /// The frames sent, by sequence number, whether or not they arrived.
    pub sent_frames: BTreeMap<u64, FrameBody>,
    pub recalled_rounds: Vec<Round>,
    /// The number of slices that were added to the history.
    pub slice_count: u64,
    /// The real seconds of each boot that ended before the device was told the time.
    pub unsynchronised_boots: Vec<Range<u64>>,
    /// The real second of the last reboot, until the device is accepted again.
    unsynchronised_since: Option<u64>,
    /// The device clock minus the real time, in seconds.
    skew: i64,
}

impl SimulatedDevice {
    pub fn new(name: Name, skew: i64, seed: u64) -> Self {
        SimulatedDevice {
            name,
            edge: Edge::new(list_features(), MemoryStore::default(), seed),
            is_connected: false,
            drops_downlink: false,
            sent_frames: BTreeMap::new(),
            recalled_rounds: Vec::new(),
            slice_count: 0,
            unsynchronised_boots: Vec::new(),
            unsynchronised_since: None,
            skew,
        }
    }

    pub fn handle(&mut self, now: Duration, event: Event) -> Vec<Bytes> {
        match event {
            Event::Connected => self.is_connected = true,
            Event::Disconnected => self.is_connected = false,
            Event::Message(_) if self.drops_downlink || !self.is_connected => return Vec::new(),
            Event::Message(payload) => {
                for command in decode::<DownlinkMessage>(payload).unwrap() {
                    if let Command::Recall(rounds) | Command::DeferredRecall(rounds) = command {
                        self.recalled_rounds.extend(rounds.iter());
                    }
                }
            }
            _ => {}
        }
        let messages = self.edge.handle(self.to_device_time(now), event);
        self.unsynchronised_since.take_if(|_| self.edge.is_accepted());
        for message in messages.iter().flat_map(|payload| decode_uplink(payload)) {
            if let UplinkMessage::Frame(frame) = message.unwrap() {
                let first = self.sent_frames.entry(frame.sequence).or_insert(frame.body.clone());
                assert_eq!(*first, frame.body, "sequence number {} was reused", frame.sequence);
            }
        }
        messages
    }

    /// Records the second that ends at `now`, in the round that the device's clock assigns to it.
    pub fn record_second(&mut self, now: Duration) -> Vec<Bytes> {
        let midpoint = self.to_device_time(now) - Duration::from_millis(500);
        let round = Round(self.edge.offset().fleet_time(midpoint).as_secs());
        self.slice_count +=
            u64::from(self.edge.timing().is_some() && round >= self.edge.next_round());
        let mut messages = self.handle(now, Event::Slice(round, &build_reading(now.as_secs() - 1)));
        messages.extend(self.handle(now, Event::Tick));
        messages
    }

    /// Kills and restarts the agent. With `new_skew`, the restart is a reboot.
    pub fn restart(&mut self, now: Duration, new_skew: Option<i64>, seed: u64) {
        self.edge = Edge::new(list_features(), std::mem::take(self.edge.store()), seed);
        self.is_connected = false;
        if let Some(skew) = new_skew {
            self.skew = skew;
            let previous_start = self.unsynchronised_since.replace(now.as_secs());
            self.unsynchronised_boots.extend(previous_start.map(|start| start..now.as_secs() + 1));
            self.handle(now, Event::Rebooted);
        }
    }

    /// The sequence numbers of the unacknowledged frames.
    pub fn outbox_range(&mut self) -> Range<u64> {
        self.edge.store().outbox_range()
    }

    fn to_device_time(&self, now: Duration) -> Duration {
        Duration::new(now.as_secs().saturating_add_signed(self.skew), now.subsec_nanos())
    }
}
