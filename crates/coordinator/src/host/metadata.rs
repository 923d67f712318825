//! Maps the fleet's rounds and labels to wall-clock times, target names and class names.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use reticent_fusion::{Alert, FleetClock, Plan, Prediction};
use reticent_model::Model;
use reticent_protocol::Round;
use serde::{Deserialize, Serialize};

use crate::storage::Store;

const STORAGE_KEY: &str = "ledger";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FleetMetadata {
    #[serde(rename = "period")]
    pub period: Duration,
    #[serde(rename = "targets")]
    pub targets: Vec<String>,
    #[serde(rename = "timeline")]
    pub clock: FleetClock,
    /// The classes of the labels and of the model, in order of first use and as first spelled.
    #[serde(rename = "classes")]
    pub classes: Vec<Arc<str>>,
}

impl FleetMetadata {
    pub fn new(plan: &Plan) -> Self {
        FleetMetadata {
            period: plan.timing.period,
            targets: plan.targets.clone(),
            clock: FleetClock::default(),
            classes: Vec::new(),
        }
    }

    pub fn load(store: &Store) -> Option<Self> {
        store.load_value(STORAGE_KEY)
    }

    pub fn save(&self, store: &Store) {
        store.save_value(STORAGE_KEY, self);
    }

    /// Returns the wall-clock time at which `round` started.
    pub fn to_start_time(&self, round: Round) -> Timestamp {
        let nanoseconds = self.period.as_nanos() * u128::from(round.0);
        self.clock.to_wall_time(Duration::from_nanos(nanoseconds as u64))
    }

    /// Sets `prediction.time` to the wall-clock start time of its round.
    pub fn set_wall_time(&self, prediction: &mut Prediction) {
        prediction.time = self.to_start_time(prediction.round);
    }

    /// Sets the start and end of `alert` to the wall-clock times of its rounds.
    pub fn set_alert_times(&self, alert: &mut Alert) {
        alert.start = self.to_start_time(alert.start_round);
        alert.end = alert.end_round.map(|round| self.to_start_time(round));
    }

    /// Renames `from` in place, or removes it if `to` exists.
    pub fn rename_class(&mut self, from: &Arc<str>, to: &Arc<str>) {
        if self.classes.contains(to) {
            self.classes.retain(|class| class != from);
        } else if let Some(class) = self.classes.iter_mut().find(|class| *class == from) {
            *class = to.clone();
        }
    }

    /// Appends the classes of `model` that are not yet in `classes`.
    pub fn add_model_classes(&mut self, model: &Model) {
        for class in model.task.classes() {
            if !self.classes.contains(class) {
                self.classes.push(class.clone());
            }
        }
    }
}
