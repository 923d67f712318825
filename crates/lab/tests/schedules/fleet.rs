//! A small fleet in virtual time, its fault injection, and the invariants that must hold.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use reticent_edge::Event as DeviceEvent;
use reticent_fusion::{Archive, Event, Fusion, Policy};
use reticent_model::DeviceId;
use reticent_protocol::{FrameBody, Level, Round, Slice};

use crate::coordinator::SimulatedCoordinator;
use crate::device::SimulatedDevice;
use crate::network::{Network, NetworkMode, Route};
use crate::setup::{DEVICE_NAMES, Setup, build_label, build_reading, list_features};

/// A time in 2027. A coordinator treats a clock before 2020 as one that has never been set.
pub const START: Duration = Duration::from_secs(1_799_997_000);
const DEVICE_SKEWS: [i64; 6] = [0, 0, 1, -3_600, 3_600, -1_000_000];
/// A time reply may take 5 s, and half of that becomes the error of the device's offset.
const MAX_DATING_ERROR: f32 = 3.0;

pub struct Fleet {
    pub coordinator: SimulatedCoordinator,
    pub devices: Vec<SimulatedDevice>,
    /// The real time.
    pub now: Duration,
    pub rng: Xoshiro256PlusPlus,
    network: Network,
    seed: u64,
}

impl Fleet {
    pub fn new(setup: &Setup, seed: u64) -> Self {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut fusion = Fusion::new(setup.plan.clone(), seed);
        let devices = DEVICE_NAMES.map(|name| {
            let name = name.parse().unwrap();
            fusion.enroll_device(&name, list_features());
            SimulatedDevice::new(name, *DEVICE_SKEWS.choose(&mut rng).unwrap(), rng.random())
        });
        let coordinator = SimulatedCoordinator::new(fusion, START, seed);
        let network = Network::new(seed);
        let mut fleet =
            Fleet { coordinator, devices: devices.into(), now: START, rng, network, seed };
        fleet.handle_coordinator_event(Event::Trained(setup.first_model.clone()));
        fleet
    }

    /// Runs `round_count` rounds. In the middle of each, it labels the round 8 s earlier.
    pub fn run_labelled(&mut self, round_count: u64, mode: NetworkMode) {
        self.network.mode = mode;
        for _ in 0..round_count {
            if mode == NetworkMode::Faulty {
                self.inject_faults();
            }
            self.run_until(self.now + Duration::from_millis(500));
            let second = self.now.as_secs() - 8;
            self.handle_coordinator_event(Event::Labels(&[(Round(second), build_label(second))]));
            self.run_round();
        }
    }

    pub fn run_unlabelled(&mut self, round_count: u64) {
        (0..round_count).for_each(|_| self.run_round());
    }

    /// Runs `round_count` rounds while the coordinator is down, and then restarts it.
    pub fn run_outage(&mut self, round_count: u64) {
        for device in &mut self.devices {
            device.handle(self.now, DeviceEvent::Disconnected);
        }
        for _ in 0..round_count {
            self.now += Duration::from_secs(1);
            self.devices.iter_mut().for_each(|device| _ = device.record_second(self.now));
        }
        self.coordinator.restart(self.now);
    }

    /// Runs without faults until delayed messages have arrived, the frames enqueued until then are
    /// acknowledged, and every device has the expected weights.
    pub fn drain_outboxes(&mut self) {
        self.run_labelled(25, NetworkMode::Reliable);
        let ends = Vec::from_iter(self.devices.iter_mut().map(|device| device.outbox_range().end));
        // This outlasts two retransmission timeouts, of which the second is doubled.
        for _ in 0..7 * self.coordinator.fusion.plan().timing.max_ack_delay().as_secs() {
            let mut pairs = self.devices.iter_mut().zip(&ends);
            if pairs.all(|(device, &end)| device.outbox_range().start >= end)
                && self.has_expected_weights()
            {
                return;
            }
            self.run_round();
        }
        assert!(self.has_expected_weights(), "seed {}: a device has other weights", self.seed);
        panic!("seed {}: an outbox did not drain", self.seed);
    }

    /// Asserts that every frame was sent, and each of its slices is stored and counted once.
    pub fn assert_exactly_once(&mut self) {
        let (seed, fusion) = (self.seed, &self.coordinator.fusion);
        let (plan, status) = (fusion.plan(), fusion.build_status(self.now));
        for (index, device) in self.devices.iter_mut().enumerate() {
            let frame_count = device.outbox_range().end;
            let is_complete = device.sent_frames.keys().copied().eq(0..frame_count);
            assert!(is_complete, "seed {seed}: a frame was never sent");
            let bodies = device.sent_frames.values();
            let slices = BTreeMap::from_iter(bodies.flat_map(|body| {
                list_readings(body).map(|(round, is_mean, slice)| ((round, is_mean), slice))
            }));
            for (&(round, is_mean), slice) in &slices {
                let stored = self.coordinator.archive.load_device_evidence(round, DeviceId(index));
                assert!(
                    stored.held_since.is_none_or(|since| is_mean && since == round),
                    "seed {seed}: {round} is stale"
                );
                let stored = stored.slice.unwrap_or_else(|| panic!("seed {seed}: {round} is lost"));
                if let Slice::Exact(values) = slice {
                    assert!(
                        plan.policy() == Policy::Adaptive || *stored == values[..],
                        "seed {seed}"
                    );
                }
            }
            // A mean is not counted if the measured slices of its rounds overtake it.
            let measured_count = slices.keys().filter(|(_, is_mean)| !is_mean).count();
            let counted = status.devices[index].slices.values().sum::<u64>() as usize;
            assert!(
                (measured_count..=slices.len()).contains(&counted),
                "seed {seed}: {counted} slices are counted"
            );

            let budgeted = device.sent_frames.values().filter(|body| body.version.is_some());
            let budgeted_count: usize = budgeted.map(|body| body.slices.len()).sum();
            let (burst, refill) = if plan.alarms.is_empty() { (0.0, 0.0) } else { (10.0, 0.01) };
            let limit = burst + (plan.budget() + refill) * device.slice_count as f32;
            assert!(
                plan.policy() != Policy::Adaptive || budgeted_count as f32 <= limit,
                "seed {seed}"
            );
        }
    }

    /// Asserts that each exact slice is in the round in which it was read.
    pub fn assert_correct_rounds(&self) {
        for device in &self.devices {
            for (round, slice) in device.sent_frames.values().flat_map(|body| &body.slices) {
                let Slice::Exact(values) = slice else { continue };
                // The rounds of a boot that was never synchronised are estimated. The reboots on
                // either side of it each skip one round.
                let mut seconds = device.unsynchronised_boots.iter().cloned().flatten();
                let is_estimated = seconds.any(|second| build_reading(second)[1] == values[1]);
                let max_error = MAX_DATING_ERROR + if is_estimated { 2.0 } else { 0.0 };
                let (seed, error) = (self.seed, (values[1] - build_reading(round.0)[1]).abs());
                assert!(error <= max_error, "seed {seed}: round {round} is off by {error}");
            }
        }
    }

    /// Returns the number of devices whose measured slice of `round` the coordinator has stored.
    pub fn count_slices(&self, round: Round) -> usize {
        let evidence = self.coordinator.archive.load_evidence(round);
        evidence.iter().filter(|evidence| evidence.measured_slice().is_some()).count()
    }

    pub fn handle_coordinator_event(&mut self, event: Event) {
        for (name, message) in self.coordinator.handle(self.now, event) {
            let id = self.coordinator.fusion.find_device(&name).unwrap();
            self.network.send_message(self.now, Route::Downlink(id.0), message);
        }
    }

    /// `local` pushes every model, `adaptive` some of them, and `passive` none.
    fn has_expected_weights(&self) -> bool {
        let status = self.coordinator.fusion.build_status(self.now);
        self.devices.iter().zip(&status.devices).all(|(device, device_status)| {
            let version = device.edge.branch().map(|weights| weights.version);
            version == device_status.model_version
                && match status.policy {
                    Policy::Local => version == status.model_version,
                    policy => version.is_some() == (policy == Policy::Adaptive),
                }
        })
    }

    fn inject_faults(&mut self) {
        for device in &mut self.devices {
            let skew = *DEVICE_SKEWS.choose(&mut self.rng).unwrap();
            match self.rng.random_range(0..100) {
                0..3 => _ = device.handle(self.now, DeviceEvent::Disconnected),
                3..5 => device.restart(self.now, None, self.rng.random()),
                5 => device.restart(self.now, Some(skew), self.rng.random()),
                _ => {}
            }
        }
        if self.rng.random_bool(0.015) {
            self.coordinator.restart(self.now);
        }
    }

    fn run_round(&mut self) {
        for index in 0..self.devices.len() {
            let is_unreachable =
                self.network.mode == NetworkMode::Faulty && self.rng.random_bool(0.8);
            if !self.devices[index].is_connected && !is_unreachable {
                let hello = self.devices[index].handle(self.now, DeviceEvent::Connected);
                self.send_uplink(index, hello);
            }
        }
        let end = Duration::from_secs(self.now.as_secs() + 1);
        self.run_until(end);
        for index in 0..self.devices.len() {
            let messages = self.devices[index].record_second(end);
            self.send_uplink(index, messages);
        }
        self.run_until(end);
    }

    fn run_until(&mut self, end: Duration) {
        while let Some(next) = self.find_next_event().filter(|&next| next <= end) {
            self.now = self.now.max(next);
            self.process_next_event();
        }
        self.now = end;
    }

    fn find_next_event(&self) -> Option<Duration> {
        self.network.next_arrival().into_iter().chain(self.coordinator.poll_timeout()).min()
    }

    fn process_next_event(&mut self) {
        match self.network.receive_message(self.now) {
            None => self.handle_coordinator_event(Event::Tick),
            Some((Route::Uplink(index), message)) => {
                let name = self.devices[index].name.clone();
                self.handle_coordinator_event(Event::Message(&name, &message));
            }
            Some((Route::Downlink(index), message)) => {
                let replies = self.devices[index].handle(self.now, DeviceEvent::Message(&message));
                self.send_uplink(index, replies);
            }
        }
    }

    fn send_uplink(&mut self, index: usize, messages: Vec<Bytes>) {
        for message in messages {
            self.network.send_message(self.now, Route::Uplink(index), message);
        }
    }
}

/// Returns each slice of `body` that has a value, with its round and whether it is a mean of several.
fn list_readings(body: &FrameBody) -> impl Iterator<Item = (Round, bool, &Slice)> {
    let ends = body.slices.iter().skip(1).map(|&(round, _)| round).chain([body.last_round + 1]);
    let readings = body.slices.iter().zip(ends).filter(|((_, slice), _)| match slice {
        Slice::Exact(values) => !values[0].is_nan(),
        Slice::Levels(levels) => levels[0] != Level::Missing,
    });
    readings
        .map(|((round, slice), end)| (*round, body.flags.holds_slices && end > *round + 1, slice))
}
