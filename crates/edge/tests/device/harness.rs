//! One device, connected to a minimal coordinator that acknowledges every frame.

use std::time::Duration;

use reticent_edge::{Edge, Event, MemoryStore};
use reticent_protocol::{
    Command, DeviceConfig, FrameBody, RandomSampling, Round, RoundTiming, Slice, UplinkMessage,
    decode_uplink, encode,
};

pub const HOUR: u64 = 3_600;
pub const DAY: u64 = 24 * HOUR;
pub const START: u64 = 1_000 * DAY;

/// Times are whole seconds. Each value of a slice is the real time of its reading, minus [`START`].
pub struct Harness {
    pub edge: Edge<MemoryStore>,
    pub config: DeviceConfig,
    pub feature_count: usize,
    pub device_time: u64,
    pub real_time: u64,
    /// The coordinator's clock minus the real time.
    pub coordinator_error: i64,
    pub accepts_claims: bool,
    /// The number of slices that the device has accepted.
    pub stored_count: usize,
    /// The messages that the device has sent.
    pub uplink: Vec<UplinkMessage>,
}

impl Harness {
    /// Returns a device that has been accepted at real time [`START`].
    pub fn join(device_time: u64, frame_rounds: u32, feature_count: usize) -> Self {
        let period = Duration::from_secs(1);
        let mut harness = Harness {
            edge: start_edge(feature_count, MemoryStore::default()),
            config: DeviceConfig {
                timing: RoundTiming { period, frame_rounds, heartbeat_rounds: 30 },
                hard_budget: None,
                verdicts: false,
                compact: false,
                random_sampling: RandomSampling::Shared(1.0),
                gate: None,
            },
            feature_count,
            device_time,
            real_time: START,
            coordinator_error: 0,
            accepts_claims: true,
            stored_count: 0,
            uplink: Vec::new(),
        };
        harness.handle(Event::Connected);
        harness
    }

    pub fn handle(&mut self, event: Event) {
        for payload in self.edge.handle(Duration::from_secs(self.device_time), event) {
            assert!(payload.len() < 1 << 20);
            for message in decode_uplink(&payload).map(Result::unwrap) {
                self.uplink.push(message.clone());
                let commands = self.build_reply(message);
                self.send_commands(commands);
            }
        }
    }

    pub fn send_commands(&mut self, commands: Vec<Command>) {
        self.handle(Event::Message(&encode(&commands)));
    }

    /// Records one slice per second.
    pub fn run(&mut self, seconds: u64) {
        for _ in 0..seconds {
            let fleet_time = self.edge.offset().fleet_time(Duration::from_secs(self.device_time));
            let values = vec![(self.real_time - START) as f32; self.feature_count];
            (self.device_time, self.real_time) = (self.device_time + 1, self.real_time + 1);
            let round = Round(fleet_time.as_secs());
            self.stored_count += usize::from(round >= self.edge.next_round());
            self.handle(Event::Slice(round, &values));
            self.handle(Event::Tick);
        }
    }

    pub fn restart(&mut self) {
        self.edge = start_edge(self.feature_count, self.edge.store().clone());
    }

    /// Restarts after 60 s of downtime, with the device clock at `device_time`.
    pub fn reboot(&mut self, device_time: u64) {
        (self.device_time, self.real_time) = (device_time, self.real_time + 60);
        self.restart();
        self.handle(Event::Rebooted);
    }

    pub fn iter_frames(&self) -> impl Iterator<Item = &FrameBody> {
        self.uplink.iter().filter_map(|message| match message {
            UplinkMessage::Frame(frame) => Some(&frame.body),
            _ => None,
        })
    }

    /// Returns the round minus the real time of each slice sent, in the order of the readings.
    /// Asserts that no reading was sent twice.
    pub fn list_dating_errors(&self) -> Vec<i64> {
        let slices = self.iter_frames().flat_map(|body| &body.slices);
        let slices = slices.map(|(round, slice)| (get_reading(slice) as i64, round.0 as i64));
        let mut slices = Vec::from_iter(slices);
        slices.sort_unstable();
        assert!(slices.is_sorted_by(|left, right| left.0 < right.0), "{slices:?}");
        slices.iter().map(|(real_time, round)| round - real_time).collect()
    }

    /// Asserts that `count` slices were sent, each once and in the round of its reading.
    #[track_caller]
    pub fn assert_sent(&self, count: usize) {
        assert_eq!(self.list_dating_errors(), vec![0; count]);
    }

    fn build_reply(&mut self, message: UplinkMessage) -> Vec<Command> {
        if let UplinkMessage::ClockClaim(claim) = &message
            && self.accepts_claims
        {
            self.coordinator_error = claim.fleet_time.as_secs() as i64 - self.real_time as i64;
        }
        let fleet_time =
            Duration::from_secs(self.real_time.saturating_add_signed(self.coordinator_error));
        match message {
            UplinkMessage::Hello(hello) => vec![
                Command::Clock { request_time: hello.device_time, fleet_time },
                Command::Accept(self.config),
            ],
            UplinkMessage::Clock { device_time } => {
                vec![Command::Clock { request_time: device_time, fleet_time }]
            }
            UplinkMessage::ClockClaim(claim) => {
                vec![Command::FinalClock { request_time: claim.device_time, fleet_time }]
            }
            UplinkMessage::Frame(frame) => {
                vec![Command::Ack { instance: frame.instance, below: frame.sequence + 1 }]
            }
            _ => Vec::new(),
        }
    }
}

fn start_edge(feature_count: usize, store: MemoryStore) -> Edge<MemoryStore> {
    Edge::new((0..feature_count).map(|index| index.to_string()).collect(), store, 0)
}

/// The real time at which `slice` was read.
pub fn get_reading(slice: &Slice) -> u64 {
    let Slice::Exact(values) = slice else { panic!("expected exact values, got {slice:?}") };
    START + values[0] as u64
}
