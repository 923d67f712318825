//! Fixtures for the components' unit tests. Rounds last one second, and frames ten rounds.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use reticent_learn::{Example, Origin, TrainingConfig};
use reticent_model::{Evidence, Label, Predictor};
use reticent_protocol::{
    FrameBody, Hello, InstanceId, Name, Round, RoundTiming, Topics, UplinkMessage, Verdict, encode,
};

use crate::devices::DeviceRegistry;
use crate::plan::{Plan, Sampling, Settings};
use crate::training::TrainingJob;

pub const INSTANCE: InstanceId = InstanceId([1; 4]);

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub fn build_settings() -> Settings {
    Settings {
        topics: Topics("home".parse().unwrap()),
        sampling: Sampling::default(),
        timing: RoundTiming { period: seconds(1), frame_rounds: 10, heartbeat_rounds: 10 },
        grace: seconds(1),
        batch_rounds: 50,
        first_labels: 100,
        targets: Vec::new(),
        alarms: Vec::new(),
        model_config: Default::default(),
        training_config: TrainingConfig { first_steps: 1, ..TrainingConfig::default() },
    }
}

pub fn build_plan() -> Plan {
    build_settings().try_into().unwrap()
}

pub fn build_name(index: usize) -> Name {
    format!("device{index}").parse().unwrap()
}

pub fn build_hello(instance: InstanceId, feature: &str) -> UplinkMessage {
    let features = vec![feature.to_owned()];
    UplinkMessage::Hello(Hello { instance, features, weights: None, device_time: Duration::ZERO })
}

/// A registry of `device_count` one-feature devices that connected at time zero.
pub fn connect_devices(plan: &Plan, device_count: usize) -> DeviceRegistry {
    let mut devices = DeviceRegistry::new(Vec::new());
    for index in 0..device_count {
        let hello = encode(&build_hello(INSTANCE, "x"));
        devices.handle_payload(plan, Duration::ZERO, &build_name(index), &hello);
    }
    devices
}

pub fn build_verdict() -> Verdict {
    Verdict([0, 1, 0, 3].into_iter().collect())
}

/// A report with a verdict for each of `rounds`, and no slices.
pub fn build_report(rounds: Range<u64>) -> FrameBody {
    FrameBody {
        version: None,
        last_round: Round(rounds.end - 1),
        flags: Default::default(),
        verdicts: rounds.map(|_| Some(build_verdict())).collect(),
        slices: Vec::new(),
    }
}

/// A barely trained model of one device and the classes `low` and `high`.
pub fn train_predictor(plan: &Plan) -> Arc<Predictor> {
    let build_example = |index: u16| Example {
        origin: Origin::Round(Round(index.into())),
        label: Label::Class(["low", "high"][usize::from(index >= 20)].into()),
        evidence: vec![Evidence::from_slice([index.into()])],
    };
    let result = TrainingJob::from_examples(plan, 0, (0..40).map(build_example).collect()).run();
    Arc::new(Predictor::new(result.model().unwrap().clone()).unwrap())
}
