//! Runs training jobs. The daemon calls it on a separate thread.

use anyhow::Result;
use reticent_fusion::{TrainingJob, TrainingResult};
use reticent_learn::{Example, Learner};
use reticent_model::Model;

use crate::storage::{LearnerStore, encode_model};

#[derive(Clone, Debug)]
pub struct Trainer {
    pub(super) learner_store: LearnerStore,
}

pub struct CompletedJob {
    pub(super) result: TrainingResult,
    /// The candidate model in its stored form. Encoding a large model would delay the event loop.
    pub(super) encoded_model: Option<Vec<u8>>,
}

impl Trainer {
    /// Loads an unloaded learner, which continues from the `published` model.
    pub fn load_learner(&self, published: &Model) -> Result<Learner> {
        self.learner_store.load_learner(Some(published))
    }

    /// Stores the `examples` on which `model` was trained, for the next [`Host::open`](super::Host::open).
    pub fn save_import(&self, model: &Model, examples: &[Example]) -> Result<()> {
        self.learner_store.save_import(model, examples)
    }

    /// Runs `job` and commits the resulting learner.
    pub fn run(&self, job: TrainingJob) -> Result<CompletedJob> {
        let has_edits = job.has_edits();
        let result = job.run();
        self.learner_store.save_result(&result, has_edits)?;
        let encoded_model = result.model().map(encode_model).transpose()?;
        Ok(CompletedJob { result, encoded_model })
    }
}
