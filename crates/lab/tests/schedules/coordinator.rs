//! A coordinator with its own wall clock, which checks each prediction that it publishes.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use reticent_fusion::{
    Action, Event, FleetClock, Fusion, MemoryArchive, Plan, Prediction, Snapshot,
};
use reticent_learn::Learner;
use reticent_model::Predictor;
use reticent_protocol::{Name, Round};

pub struct SimulatedCoordinator {
    pub fusion: Fusion,
    pub archive: MemoryArchive,
    pub clock: FleetClock,
    /// The wall clock minus the real time, in seconds.
    pub skew: i64,
    pub predictions: BTreeMap<Round, Prediction>,
    /// The fleet time of the last restart, clock jump or first report. Earlier frames may be late.
    running_since: Duration,
    /// The real time and the fleet time of the last event.
    last_event: (Duration, Duration),
    seed: u64,
}

impl SimulatedCoordinator {
    pub fn new(fusion: Fusion, now: Duration, seed: u64) -> Self {
        SimulatedCoordinator {
            fusion,
            archive: MemoryArchive::new(usize::MAX),
            clock: FleetClock::default(),
            skew: 0,
            predictions: BTreeMap::new(),
            running_since: now,
            last_event: (now, now),
            seed,
        }
    }

    /// Handles `event` at real time `now`, trains synchronously, and returns the downlink messages.
    pub fn handle(&mut self, now: Duration, event: Event) -> Vec<(Name, Bytes)> {
        let mut fleet_time = self.read_clock(now);
        if let Event::Message(_, payload) = event {
            fleet_time = self.clock.handle_uplink(payload);
        }
        let has_jumped = fleet_time + self.last_event.0 != self.last_event.1 + now;
        if has_jumped || self.fusion.next_round().is_none() {
            self.running_since = fleet_time;
        }
        self.last_event = (now, fleet_time);
        let mut actions = VecDeque::from(self.fusion.handle(fleet_time, event, &mut self.archive));
        let mut messages = Vec::new();
        while let Some(action) = actions.pop_front() {
            match action {
                Action::Send(name, message) => messages.push((name, message)),
                Action::Publish(prediction) => self.record_prediction(fleet_time, prediction),
                Action::Alert(_) => {}
                Action::Train(job) => {
                    let trained = Event::Trained(job.run());
                    actions.extend(self.fusion.handle(fleet_time, trained, &mut self.archive));
                }
            }
        }
        if let Some(message) = self.clock.poll_broadcast() {
            let devices = self.fusion.devices().iter();
            messages.extend(devices.map(|device| (device.name.clone(), message.clone())));
        }
        messages
    }

    /// Returns the fleet time at real time `now`.
    pub fn read_clock(&mut self, now: Duration) -> Duration {
        let wall =
            Duration::new(now.as_secs().saturating_add_signed(self.skew), now.subsec_nanos());
        self.clock.now(now, wall)
    }

    /// The real time at which the next tick is due.
    pub fn poll_timeout(&self) -> Option<Duration> {
        let (real_time, fleet_time) = self.last_event;
        Some(real_time + self.fusion.poll_timeout()?.saturating_sub(fleet_time))
    }

    /// Kills the coordinator, and resumes it from its stored state.
    pub fn restart(&mut self, now: Duration) {
        self.resume(now, self.fusion.plan().clone(), self.clone_learner());
    }

    pub fn clone_learner(&self) -> Learner {
        self.fusion.learner().expect("no training job is running").clone()
    }

    pub fn resume(&mut self, now: Duration, plan: Plan, learner: Learner) {
        self.fusion.save_snapshot(&mut self.archive);
        let snapshot = Snapshot::load(&self.archive).unwrap();
        let model = self.fusion.model().and_then(|(_, model)| Predictor::new(model.clone()).ok());
        self.fusion = Fusion::resume(plan, snapshot, model, learner);
        self.clock = serde_json::from_value(serde_json::json!(self.clock)).unwrap();
        self.running_since = self.read_clock(now);
        self.last_event = (now, self.running_since);
    }

    fn record_prediction(&mut self, fleet_time: Duration, prediction: Prediction) {
        let (plan, round, seed) = (self.fusion.plan(), prediction.round, self.seed);
        let due_at = plan.timing.start_of(round + plan.timing.frame_rounds.into());
        let deadline = due_at.max(self.running_since) + 2 * plan.grace;
        assert!(fleet_time <= deadline, "seed {seed}: round {round} was predicted late");
        let previous = self.predictions.insert(round, prediction);
        assert!(previous.is_none(), "seed {seed}: round {round} was predicted twice");
    }
}
