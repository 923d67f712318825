//! The settings of training.

use serde::{Deserialize, Serialize};

/// The optimiser's settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TrainingConfig {
    /// Adam's learning rate. A new network is trained at twice this.
    #[serde(rename = "rate")]
    pub rate: f32,
    /// The examples in each step.
    #[serde(rename = "step_examples")]
    pub step_examples: usize,
    /// The steps that train a new model.
    #[serde(rename = "first_steps")]
    pub first_steps: usize,
    /// The steps that follow each batch.
    #[serde(rename = "batch_steps")]
    pub batch_steps: usize,
    /// The memory for examples to replay, in megabytes.
    #[serde(rename = "replay_megabytes")]
    pub replay_megabytes: usize,
}

impl Default for TrainingConfig {
    fn default() -> Self {
        TrainingConfig {
            rate: 1.5e-3,
            step_examples: 64,
            first_steps: 1_500,
            batch_steps: 8,
            replay_megabytes: 128,
        }
    }
}

/// What replaces a slice that was not sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Imputation {
    /// A learned embedding of its verdict.
    #[serde(rename = "FromVerdicts")]
    FromVerdicts,
    /// In training, a slice synthesised from the other slices and the label. In prediction,
    /// nothing.
    #[serde(rename = "FromLabels")]
    FromLabels,
}
