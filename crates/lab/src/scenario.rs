//! A table and the validated settings of its replay.

use anyhow::{Result, ensure};
use reticent_fusion::{Plan, Sampling, Settings};
use reticent_learn::table;
use reticent_learn::{ModelConfig, TrainingConfig};
use reticent_model::{Label, is_same_class};
use reticent_protocol::{Name, RoundTiming};
use reticent_signal::{Split, Table};

use crate::LabelSchedule;

/// The settings of a replay that are not derived from its table.
#[derive(Clone, Debug, PartialEq)]
pub struct SimulationConfig {
    /// The policy that selects the slices to send.
    pub sampling: Sampling,
    /// The maximum number of rounds that a device buffers before it reports.
    pub frame_rounds: u32,
    /// The rounds between two training runs.
    pub batch_rounds: u32,
    /// Which labels arrive, and when.
    pub label_schedule: LabelSchedule,
    /// The alarm classes.
    pub alarms: Vec<String>,
    /// The model's layers.
    pub model: ModelConfig,
    /// The optimiser's settings.
    pub training: TrainingConfig,
    /// Seeds every random choice.
    pub seed: u64,
}

impl Default for SimulationConfig {
    fn default() -> Self {
        SimulationConfig {
            sampling: Sampling::default(),
            frame_rounds: 4,
            batch_rounds: 50,
            label_schedule: LabelSchedule::default(),
            alarms: Vec::new(),
            model: ModelConfig::default(),
            training: TrainingConfig::default(),
            seed: 0,
        }
    }
}

/// A validated replay.
#[derive(Clone, Debug)]
pub struct Scenario<'a> {
    pub(crate) table: &'a Table,
    pub(crate) plan: Plan,
    pub(crate) schedule: LabelSchedule,
    pub(crate) seed: u64,
    pub(crate) names: Vec<Name>,
    /// The table's row for each round. Gaps in the table's times are removed.
    pub(crate) stream: Vec<usize>,
}

impl<'a> Scenario<'a> {
    /// Validates `config` against `table`.
    pub fn new(table: &'a Table, config: SimulationConfig) -> Result<Self> {
        let SimulationConfig {
            sampling,
            frame_rounds,
            batch_rounds,
            label_schedule: schedule,
            alarms,
            model: model_config,
            training: training_config,
            seed,
        } = config;
        let fraction = schedule.fraction;
        ensure!(
            (0.0..=1.0).contains(&fraction),
            "label-share is {fraction}, but must be from 0 to 1"
        );
        let settings = Settings {
            topics: Scenario::topics(),
            alarms,
            sampling,
            timing: RoundTiming { period: table.period, frame_rounds, heartbeat_rounds: 60 },
            grace: table.period / 4,
            batch_rounds,
            first_labels: batch_rounds as usize,
            targets: table::list_targets(table),
            model_config,
            training_config,
        };
        let names = table::list_devices(table)?.into_iter().map(|(name, _)| name).collect();
        let mut scenario = Scenario {
            table,
            plan: settings.try_into()?,
            schedule,
            seed,
            names,
            stream: Vec::new(),
        };
        scenario.stream = scenario.rows(Split::Stream).collect();
        ensure!(!scenario.stream.is_empty(), "the table has no stream rows to play");
        ensure!(
            scenario.rows(Split::Init).any(|row| table::get_label(table, row).is_some()),
            "none of the table's init rows has a label or target to train the first model on"
        );
        for alarm in &scenario.plan.alarms {
            let has_alarm_label = |row| matches!(table::get_label(table, row), Some(Label::Class(class)) if is_same_class(&class, alarm));
            ensure!(
                (0..table.splits.len()).any(has_alarm_label),
                "no row has the label {alarm:?}, which is to be an alarm"
            );
        }
        Ok(scenario)
    }

    /// The coordinator's settings.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The number of rounds in the stream.
    pub fn round_count(&self) -> u64 {
        self.stream.len() as u64
    }

    /// The table's row of each round.
    pub fn stream_rows(&self) -> &[usize] {
        &self.stream
    }

    /// Iterates over each device's name, features and seed.
    pub fn devices(&self) -> impl Iterator<Item = (&Name, &[String], u64)> {
        let seeds = (0..).map(|device| self.seed.wrapping_mul(1 << 20).wrapping_add(device));
        let devices = self.names.iter().zip(&self.table.devices).zip(seeds);
        devices.map(|((name, device), seed)| (name, &device.features[..], seed))
    }

    pub(crate) fn rows(&self, split: Split) -> impl Iterator<Item = usize> {
        (0..self.table.splits.len()).filter(move |&row| self.table.splits[row] == split)
    }
}
