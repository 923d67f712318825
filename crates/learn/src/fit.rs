//! The inputs and results of a training run.

use std::sync::Arc;

use reticent_model::{DeviceId, Predictor};
use serde::{Deserialize, Serialize};

use crate::{Edit, Example, Imputation, ModelConfig, Origin, Rejection, TrainingConfig};

/// The inputs of [`Learner::fit`](crate::Learner::fit).
#[derive(Clone, Copy, Debug)]
pub struct FitRequest<'a> {
    /// The layers of a new model.
    pub model: &'a ModelConfig,
    /// The optimiser's settings.
    pub training: &'a TrainingConfig,
    /// What replaces a slice that was not sent.
    pub imputation: Imputation,
    /// Whether slices arrive quantised.
    pub is_quantised: bool,
    /// Whether to fit the linear expert of the newest examples, which corrects for drift.
    pub corrects_drift: bool,
    /// The names of the targets, or none for classes.
    pub targets: &'a [String],
    /// The devices that have left the fleet.
    pub retired: &'a [DeviceId],
    /// Applied in order, before `examples` are added.
    pub edits: &'a [Edit],
    /// New and relabelled examples.
    pub examples: &'a [Example],
    /// The training to do, in batches. With 0, the examples are only stored.
    pub batch_count: usize,
    /// The published model, against which the result is validated.
    pub current: Option<&'a Arc<Predictor>>,
}

impl<'a> FitRequest<'a> {
    /// Creates a request for one batch of classification training on exact slices, with no new
    /// examples and no model to validate against.
    pub fn new(model: &'a ModelConfig, training: &'a TrainingConfig) -> Self {
        FitRequest {
            model,
            training,
            imputation: Imputation::FromVerdicts,
            is_quantised: false,
            corrects_drift: true,
            targets: &[],
            retired: &[],
            edits: &[],
            examples: &[],
            batch_count: 1,
            current: None,
        }
    }
}

/// The result of [`Learner::fit`](crate::Learner::fit).
#[derive(Clone, Debug)]
pub struct FitResult {
    /// The examples to store, replacing any of the same origin.
    pub added: Vec<Example>,
    /// The examples to delete from storage, because of an edit.
    pub deleted: Vec<Origin>,
    /// The examples to delete from storage, because the replay buffer is full.
    pub evicted: Vec<Origin>,
    /// `None` if nothing was trained.
    pub candidate: Option<Result<Candidate, Rejection>>,
}

/// How far training has come. The field names are JSON keys of the status.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct OptimiserProgress {
    /// The number of examples when the network was last built.
    pub initial_examples: usize,
    /// The total number of steps.
    pub steps: u64,
}

/// A validated model.
#[derive(Clone, Debug)]
pub struct Candidate {
    /// The model, ready to run.
    pub predictor: Arc<Predictor>,
    /// The mean loss of the last training steps.
    pub loss: f32,
}
