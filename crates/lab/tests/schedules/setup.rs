//! The readings, labels, settings and first model that the schedules share.

use std::time::Duration;

use reticent_fusion::{Plan, Policy, Sampling, Settings, TrainingJob, TrainingResult};
use reticent_lab::{Scenario, SimulationConfig, site};
use reticent_learn::{Example, ModelConfig, Origin, TrainingConfig};
use reticent_model::{Evidence, Label};

pub const DEVICE_NAMES: [&str; 3] = ["a", "b", "c"];

pub fn list_features() -> Vec<String> {
    ["level", "second"].map(String::from).into()
}

/// The values that every device reads in `second`: a noisy copy of the label, and a timestamp.
pub fn build_reading(second: u64) -> [f32; 2] {
    [(second / 7 % 2) as f32 + (second * 37 % 10) as f32 / 8.0, (second % 1_000) as f32]
}

pub fn build_label(second: u64) -> Label {
    Label::Class(["off", "on"][(second / 7 % 2) as usize].into())
}

pub fn build_small_model() -> ModelConfig {
    ModelConfig { branch: vec![4], trunk: 4, ..ModelConfig::default() }
}

pub struct Setup {
    pub plan: Plan,
    pub first_model: TrainingResult,
}

impl Setup {
    pub fn new(policy: Policy, frame_rounds: u32) -> Self {
        Self::with_model(policy, frame_rounds, build_small_model())
    }

    pub fn with_model(policy: Policy, frame_rounds: u32, model: ModelConfig) -> Self {
        let config = SimulationConfig {
            sampling: Sampling { policy, budget: Some(0.5), ..Sampling::default() },
            training: TrainingConfig {
                first_steps: 30,
                batch_steps: 1,
                step_examples: 4,
                ..TrainingConfig::default()
            },
            batch_rounds: 20,
            frame_rounds,
            model,
            ..SimulationConfig::default()
        };
        let table = site::generate_table(20);
        let scenario = Scenario::new(&table, config).unwrap();
        Setup::from_plan(scenario.plan().clone(), 24)
    }

    /// Makes `on` an alarm class, and trains for long enough that the heads are confident of it.
    pub fn with_alarm(self) -> Self {
        let training_config =
            TrainingConfig { first_steps: 300, rate: 0.02, ..self.plan.training_config };
        let settings =
            Settings { alarms: vec!["on".into()], training_config, ..(*self.plan).clone() };
        Setup::from_plan(settings.try_into().unwrap(), 300)
    }

    pub fn with_grace(self, grace: Duration) -> Self {
        let settings = Settings { grace, ..(*self.plan).clone() };
        Setup { plan: settings.try_into().unwrap(), ..self }
    }

    fn from_plan(plan: Plan, example_count: u64) -> Self {
        let build_example = |row| {
            let evidence = Evidence::from_slice(build_reading(row * 41));
            let evidence = vec![evidence; DEVICE_NAMES.len()];
            Example { origin: Origin::Row(row), label: build_label(row * 41), evidence }
        };
        let examples = (0..example_count).map(build_example).collect();
        Setup { first_model: TrainingJob::from_examples(&plan, 0, examples).run(), plan }
    }
}
