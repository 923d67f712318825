//! A training job. It is slow, so the host runs it outside the event loop.

use std::sync::Arc;

use reticent_learn::{Candidate, Edit, Example, FitRequest, FitResult, Learner, Origin, Rejection};
use reticent_model::{DeviceId, Model, Predictor};

use crate::plan::{Plan, PolicyComponent};

/// The inputs of one training run.
#[derive(Debug)]
pub struct TrainingJob {
    plan: Plan,
    learner: Box<Learner>,
    examples: Vec<Example>,
    /// Applied before `examples` are added.
    pub(super) edits: Vec<Edit>,
    pub(super) retired_devices: Vec<DeviceId>,
    /// The length of the run, in batches. With 0, the examples are added without training.
    batch_count: usize,
    /// The published model, against which the result is validated.
    current: Option<Arc<Predictor>>,
}

/// The result of a [`TrainingJob`].
#[derive(Clone, Debug)]
pub struct TrainingResult {
    /// The learner after the run.
    pub learner: Box<Learner>,
    /// The examples to store, replacing any of the same origin.
    pub added: Vec<Example>,
    /// The examples to delete from storage: those that were evicted, or whose label was cleared.
    pub removed: Vec<Origin>,
    pub(crate) evicted_count: usize,
    /// `None` if no training step ran.
    pub(super) candidate: Option<Result<Candidate, Rejection>>,
}

impl TrainingResult {
    /// The trained model, if it passed validation.
    pub fn model(&self) -> Option<&Model> {
        Some(self.candidate.as_ref()?.as_ref().ok()?.predictor.model())
    }
}

impl TrainingJob {
    pub(super) fn new(
        plan: &Plan,
        learner: Box<Learner>,
        examples: Vec<Example>,
        batch_count: usize,
        current: Option<Arc<Predictor>>,
    ) -> Self {
        TrainingJob {
            plan: plan.clone(),
            learner,
            examples,
            edits: Vec::new(),
            retired_devices: Vec::new(),
            batch_count,
            current,
        }
    }

    /// Creates the job for a fleet's first model. The evidence of `examples` is in the order in
    /// which the devices were enrolled.
    pub fn from_examples(plan: &Plan, seed: u64, examples: Vec<Example>) -> Self {
        Self::new(plan, Box::new(Learner::new(seed)), examples, 1, None)
    }

    /// Starts from the weights of `model` instead of random ones.
    pub fn with_initial_model(mut self, model: Model) -> Self {
        let config = &self.plan.training_config;
        self.batch_count = config.first_steps.div_ceil(config.batch_steps);
        self.learner.load_model(model);
        self
    }

    /// Whether the job edits the learner's classes, devices or examples.
    pub fn has_edits(&self) -> bool {
        !self.edits.is_empty()
    }

    /// Trains, and validates the result.
    pub fn run(mut self) -> TrainingResult {
        let FitResult { added, deleted, evicted, candidate } = self.learner.fit(&FitRequest {
            model: &self.plan.model_config,
            training: &self.plan.training_config,
            imputation: self.plan.imputation(),
            is_quantised: self.plan.has(PolicyComponent::Compression),
            corrects_drift: self.plan.has(PolicyComponent::Correction),
            targets: &self.plan.targets,
            retired: &self.retired_devices,
            edits: &self.edits,
            examples: &self.examples,
            batch_count: self.batch_count,
            current: self.current.as_ref(),
        });
        let (evicted_count, removed) = (evicted.len(), [deleted, evicted].concat());
        TrainingResult { learner: self.learner, added, removed, evicted_count, candidate }
    }
}
