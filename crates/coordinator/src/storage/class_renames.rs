//! Applies class renames to stored predictions when they are loaded.
//!
//! Predictions are immutable and make up most of the database, so a rename does not rewrite them.

use std::sync::Arc;

use reticent_fusion::{Forecast, Prediction};
use reticent_protocol::Round;
use serde::{Deserialize, Serialize};

pub const STORAGE_KEY: &str = "class_renames";

#[derive(Debug, Serialize, Deserialize)]
pub struct ClassRename {
    #[serde(rename = "from")]
    pub from: Arc<str>,
    #[serde(rename = "to")]
    pub to: Arc<str>,
    /// The rename applies to earlier rounds only, because a new class can reuse the name `from`.
    #[serde(rename = "end_round")]
    pub end_round: Round,
}

impl ClassRename {
    /// If `prediction` has both classes, their probabilities are added.
    pub fn apply(&self, prediction: &mut Prediction) {
        if prediction.round < self.end_round
            && let Forecast::Classification { class, confidence, probabilities } =
                &mut prediction.forecast
            && let Some(probability) = probabilities.remove(&self.from)
        {
            let merged_probability = probabilities.entry(self.to.clone()).or_default();
            *merged_probability = f32::min(*merged_probability + probability, 1.0);
            if *class == self.from || *class == self.to {
                (*class, *confidence) = (self.to.clone(), *merged_probability);
            }
        }
    }
}
