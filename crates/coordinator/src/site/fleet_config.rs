//! The settings of one fleet: those in `fleet.toml`, or a part of those in `coordinator.toml`.

use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reticent_fusion::{InvalidSetting, Plan, Sampling, Settings};
use reticent_learn::{ModelConfig, TrainingConfig};
use reticent_protocol::{Name, RoundTiming, Topics};
use reticent_signal::{HumanDuration, parse_class_name};
use reticent_sources::SourceSettings;
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use super::Config;

/// Longer frames reduce the per-message overhead only slightly.
const MAX_FRAME_ROUNDS: u32 = 50;
/// An upper bound on the delivery latency of a working network link.
const MAX_GRACE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FleetConfig {
    pub fleet: Name,
    pub targets: Vec<String>,
    pub alarms: Vec<String>,
    pub rounds: Rounds,
    pub sampling: Sampling,
    pub model: ModelConfig,
    pub training: TrainingConfig,
    pub storage: Storage,
    pub reference: Vec<SourceSettings>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rounds {
    pub period: HumanDuration,
    pub max_delay: HumanDuration,
    pub heartbeat: u16,
    pub batch: u32,
    pub first_labels: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Storage {
    pub megabytes: NonZeroU32,
}

impl Default for FleetConfig {
    fn default() -> Self {
        Config::default().to_fleet_config()
    }
}

impl Default for Rounds {
    fn default() -> Self {
        let [period, max_delay] = [1, 5].map(Duration::from_secs).map(HumanDuration);
        Rounds { period, max_delay, heartbeat: 60, batch: 50, first_labels: 100 }
    }
}

impl Default for Storage {
    fn default() -> Self {
        Storage { megabytes: 1_024.try_into().expect("1,024 is not zero") }
    }
}

impl FleetConfig {
    /// Returns the text of a `fleet.toml` with the name and the settings that are not defaults.
    pub fn format_toml(&self) -> Result<String> {
        let mut table = Table::try_from(self)?;
        let defaults = Table::try_from(FleetConfig::default())?;
        table.retain(|key, value| key == "fleet" || defaults.get(key) != Some(value));
        for (key, value) in &mut table {
            if let (Value::Table(section), Some(defaults)) = (value, defaults.get(key)) {
                section.retain(|key, value| defaults.get(key) != Some(value));
            }
        }
        Ok(format!(
            "# The keys are those of the site's coordinator.toml that describe a fleet.\n{table}"
        ))
    }

    pub fn validate(&self) -> Result<Plan> {
        for (index, target) in self.targets.iter().enumerate() {
            let is_duplicate =
                self.targets[..index].iter().any(|other| other.eq_ignore_ascii_case(target));
            ensure!(!is_duplicate, "targets has {target:?} twice");
        }
        Ok(self.build_plan(normalize_alarms(&self.alarms)?)?)
    }

    /// Divides `max_delay` among the three waits of a frame's first round: for the frame's other
    /// rounds, for the frame's delivery (`grace`), and for a recall (`grace`).
    fn build_plan(&self, alarms: Vec<String>) -> Result<Plan, InvalidSetting> {
        let Rounds { period: HumanDuration(period), max_delay: HumanDuration(max_delay), .. } =
            self.rounds;
        let grace = (max_delay / 5).min(MAX_GRACE);
        let waiting_rounds = (max_delay - 2 * grace).div_duration_f64(period) as u32;
        let frame_rounds = waiting_rounds.min(MAX_FRAME_ROUNDS - 1) + 1;
        Plan::try_from(Settings {
            sampling: self.sampling.clone(),
            timing: RoundTiming {
                period,
                frame_rounds,
                heartbeat_rounds: self.rounds.heartbeat.into(),
            },
            grace,
            batch_rounds: self.rounds.batch,
            first_labels: self.rounds.first_labels,
            targets: self.targets.clone(),
            alarms,
            topics: Topics(self.fleet.clone()),
            model_config: self.model.clone(),
            training_config: self.training.clone(),
        })
    }
}

/// Normalises `alarms` as class labels are normalised, so that the two can be compared.
pub fn normalize_alarms(alarms: &[String]) -> Result<Vec<String>> {
    let normalize = |alarm: &String| {
        parse_class_name(alarm)
            .with_context(|| format!("alarms has {alarm:?}, which means \"no label\""))
    };
    alarms.iter().map(normalize).collect()
}
