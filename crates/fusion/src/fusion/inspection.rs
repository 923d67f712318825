//! Read-only access to a fleet: its status, devices and model.

use std::sync::Arc;
use std::time::Duration;

use reticent_learn::Learner;
use reticent_model::{DeviceId, Model, Predictor};
use reticent_protocol::{ModelVersion, Name, Round};

use super::Fusion;
use crate::alerts::Alert;
use crate::attribution::{DeviceValue, UsualRange};
use crate::devices::Device;
use crate::labels::LabelQuery;
use crate::plan::Plan;
use crate::status::Status;

impl Fusion {
    /// Returns the id of the active device `name`.
    pub fn find_device(&self, name: &Name) -> Option<DeviceId> {
        self.devices.find(name)
    }

    /// Returns the spans whose labels would be most informative, best first.
    pub fn list_label_queries(&self) -> Vec<LabelQuery> {
        self.labels.list_queries(&self.plan.timing)
    }

    /// Returns the open alerts, oldest first.
    pub fn list_open_alerts(&self) -> Vec<Alert> {
        self.alerts.list_open_alerts()
    }

    /// Returns the usual range of the feature at index `feature` of `device`.
    pub fn find_usual_range(&self, device: DeviceId, feature: usize) -> Option<UsualRange> {
        self.usual_ranges.get(device, feature)
    }

    /// Returns the effect of removing `device`, once enough labelled rounds have been compared.
    pub fn find_device_value(&self, device: DeviceId) -> Option<DeviceValue> {
        self.device_values.find_value(device, !self.plan.targets.is_empty())
    }

    /// Returns the configured alarms that are not classes of the model.
    pub fn list_unlearned_alarms(&self) -> Vec<String> {
        self.publisher.list_unlearned_alarms(&self.plan)
    }

    /// Returns the fleet's status at fleet time `now`.
    pub fn build_status(&self, now: Duration) -> Status {
        let (plan, metrics) = (&self.plan, self.labels.metrics());
        let model_version = self.model().map(|(version, _)| version);
        let waiting_for = self.training.describe_first_model_requirement(plan, &self.devices);
        let labels_are_selective = self.forecaster.are_labels_selective();
        let if_sampled = |metric: Option<f64>| metric.filter(|_| !labels_are_selective);
        Status {
            policy: plan.policy(),
            model_version,
            waiting_for: waiting_for.filter(|_| model_version.is_none()),
            unlearned_alarms: self.list_unlearned_alarms(),
            labelled_rounds: self.labels.labelled_round_count(),
            training_backlog: self.training.count_backlog(),
            optimizer: self.training.progress(),
            scored: metrics.scored_count(),
            labels_are_selective,
            live_accuracy: if_sampled(metrics.accuracy()),
            live_confidence: if_sampled(metrics.mean_confidence()),
            commonest_class_accuracy: if_sampled(metrics.majority_class_accuracy()),
            live_ece: if_sampled(metrics.calibration_error()),
            live_mae: if_sampled(metrics.mean_absolute_error()),
            live_coverage_90: if_sampled(metrics.coverage()),
            classes: metrics.classes().clone(),
            events: metrics.events(),
            label_queries: self.list_label_queries(),
            alerts: self.list_open_alerts(),
            alerts_raised: self.alerts.raised_counts().clone(),
            devices: self
                .devices
                .active()
                .map(|(id, device)| device.build_status(plan, now, self.find_device_value(id)))
                .collect(),
            dropped: self.drop_counts.clone(),
        }
    }

    /// Every device that ever joined, indexed by [`DeviceId`].
    pub fn devices(&self) -> &[Device] {
        self.devices.all()
    }

    /// The published model and its version.
    pub fn model(&self) -> Option<(ModelVersion, &Model)> {
        Some((self.publisher.version(), self.predictor()?.model()))
    }

    /// The published model, prepared for inference.
    pub fn predictor(&self) -> Option<&Predictor> {
        self.publisher.predictor().map(Arc::as_ref)
    }

    /// Returns the published model, for use on another thread.
    pub fn share_predictor(&self) -> Option<Arc<Predictor>> {
        self.publisher.predictor().cloned()
    }

    /// The learner, or `None` while a job is running.
    pub fn learner(&self) -> Option<&Learner> {
        self.training.learner()
    }

    /// The validated settings.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The first round whose prediction is not yet published.
    pub fn next_round(&self) -> Option<Round> {
        self.frames.next_round()
    }
}
