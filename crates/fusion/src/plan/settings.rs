//! The settings that affect a fleet's decisions, and their allowed ranges.

use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::time::Duration;

use reticent_learn::{ModelConfig, TrainingConfig};
use reticent_model::MAX_TARGETS;
use reticent_nn::Activation;
use reticent_protocol::{MAX_FRAME_ROUNDS, RoundTiming, Topics};

use crate::plan::sampling::Sampling;

const MAX_DURATION: Duration = Duration::from_hours(366 * 24);

/// Unvalidated settings. Convert them to a [`Plan`](crate::Plan).
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The fleet's topics. Their lengths count in its traffic.
    pub topics: Topics,
    /// Which slices are sent.
    pub sampling: Sampling,
    /// The lengths of rounds, frames and heartbeats.
    pub timing: RoundTiming,
    /// The timeout for reports after the end of a frame, and again for recall replies.
    pub grace: Duration,
    /// The number of rounds between two training jobs.
    pub batch_rounds: u32,
    /// The number of labelled rounds that the first model requires.
    pub first_labels: usize,
    /// The names of the regression targets. If it is empty, the fleet predicts classes.
    pub targets: Vec<String>,
    /// The classes that are reported immediately.
    pub alarms: Vec<String>,
    /// The model's architecture.
    pub model_config: ModelConfig,
    /// The training hyperparameters.
    pub training_config: TrainingConfig,
}

/// A setting outside its range.
#[derive(Debug, thiserror::Error)]
#[error("{key} is {value}, but must be {allowed}")]
pub struct InvalidSetting {
    key: &'static str,
    value: String,
    allowed: String,
}

fn check_range<T: PartialOrd + Debug>(
    key: &'static str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), InvalidSetting> {
    if range.contains(&value) {
        return Ok(());
    }
    let allowed = format!("from {:?} to {:?}", range.start(), range.end());
    Err(InvalidSetting { key, value: format!("{value:?}"), allowed })
}

impl Settings {
    pub(super) fn validate(&self) -> Result<(), InvalidSetting> {
        let Settings { sampling, timing, model_config: model, training_config: training, .. } =
            self;
        check_range("sampling.budget", sampling.budget.unwrap_or(1.0), 0.001..=1.0)?;
        check_range("sampling.tolerance", sampling.tolerance, 0.0..=0.5)?;
        check_range("sampling.threshold", sampling.threshold.unwrap_or(0.0), 0.0..=1e6)?;
        check_range("sampling.balance", sampling.balance, 0.0..=4.0)?;
        check_range("rounds.period", timing.period, Duration::from_millis(1)..=MAX_DURATION)?;
        let grace_range = Duration::from_micros(200)..=MAX_DURATION;
        check_range("a fifth of rounds.max_delay", self.grace, grace_range)?;
        check_range("frame-rounds", timing.frame_rounds, 1..=MAX_FRAME_ROUNDS)?;
        check_range("rounds.batch", self.batch_rounds, 1..=10_000)?;
        check_range("the number of targets", self.targets.len(), 0..=MAX_TARGETS)?;
        if !self.targets.is_empty() {
            check_range("the number of alarms in a fleet with targets", self.alarms.len(), 0..=0)?;
        }
        check_range("the number of layers in model.branch", model.branch.len(), 1..=8)?;
        for &width in &model.branch {
            check_range("a width in model.branch", width, 1..=512)?;
        }
        check_range("model.trunk", model.trunk, 1..=2_048)?;
        // Without dropout there is no variance to propagate.
        check_range("model.dropout", model.dropout, 0.001..=0.9)?;
        match model.activation {
            Activation::LeakyRelu(slope) => {
                check_range("the negative slope of model.activation", slope, 0.0..=1.0)?
            }
            Activation::Clip { min, max } => {
                check_range("max - min of model.activation", max - min, 0.001..=1e6)?
            }
            _ => {}
        }
        check_range("training.rate", training.rate, 1e-6..=1.0)?;
        check_range("training.step_examples", training.step_examples, 1..=4_096)?;
        check_range("training.first_steps", training.first_steps, 1..=1_000_000)?;
        check_range("training.batch_steps", training.batch_steps, 1..=10_000)?;
        check_range("training.replay_megabytes", training.replay_megabytes, 1..=2_048)
    }
}
