//! The status that operators see. Field names are JSON keys.

use std::collections::BTreeMap;
use std::sync::Arc;

use reticent_learn::OptimiserProgress;
use reticent_protocol::{ModelVersion, Name};
use serde::{Deserialize, Serialize};

use crate::alerts::{Alert, AlertKind};
use crate::attribution::DeviceValue;
use crate::devices::health::Fault;
use crate::labels::events::EventMetrics;
use crate::labels::metrics::ClassMetrics;
use crate::labels::queries::LabelQuery;
use crate::plan::{Policy, SliceReason};

/// The status of a fleet. The metrics cover every labelled prediction so far.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// The sampling policy.
    pub policy: Policy,
    /// The version of the published model.
    pub model_version: Option<ModelVersion>,
    /// What a fleet without a model needs before it trains one.
    pub waiting_for: Option<String>,
    /// The alarms that are not classes of the model, and so cannot be predicted.
    pub unlearned_alarms: Vec<String>,
    /// The number of rounds that have a label.
    pub labelled_rounds: u64,
    /// The number of labelled rounds that are queued for training or in the current job.
    pub training_backlog: u64,
    /// The progress of training, once there is a network.
    pub optimizer: Option<OptimiserProgress>,
    /// The number of predicted classes and target estimates that were scored against a label.
    pub scored: u64,
    /// Whether the labelled rounds are few and mostly mistakes. They are then not a random sample,
    /// and the `live_` metrics are `None`.
    pub labels_are_selective: bool,
    /// The fraction of predicted classes that were correct.
    pub live_accuracy: Option<f64>,
    /// The mean confidence of the same predictions.
    pub live_confidence: Option<f64>,
    /// The accuracy of always predicting the most frequent class.
    pub commonest_class_accuracy: Option<f64>,
    /// The expected calibration error.
    pub live_ece: Option<f64>,
    /// The mean absolute error of the target estimates.
    pub live_mae: Option<f64>,
    /// The fraction of target values that were inside their 90% interval.
    pub live_coverage_90: Option<f64>,
    /// The confusion counts of each class.
    pub classes: BTreeMap<Arc<str>, ClassMetrics>,
    /// The event metrics of each class.
    pub events: BTreeMap<Arc<str>, EventMetrics>,
    /// The spans whose labels would be most informative, best first.
    #[serde(rename = "wanted")]
    pub label_queries: Vec<LabelQuery>,
    /// The open alerts, oldest first.
    pub alerts: Vec<Alert>,
    /// The number of alerts that have been raised, by kind.
    pub alerts_raised: BTreeMap<AlertKind, u64>,
    /// Every device that is not retired.
    pub devices: Vec<DeviceStatus>,
    /// The counts of discarded items, by reason.
    pub dropped: BTreeMap<String, u64>,
}

/// The status of one device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceStatus {
    /// The device's name.
    pub name: Name,
    /// Whether a message has arrived from it within its heartbeat timeout.
    pub present: bool,
    /// The fault for which its readings are excluded.
    pub fault: Option<Fault>,
    /// The features for which its sources have no value.
    pub missing_features: Vec<String>,
    /// The version of its weights.
    pub model_version: Option<ModelVersion>,
    /// The number of rounds in which it was present.
    pub rounds: u64,
    /// The number of slices received from it, by reason.
    pub slices: BTreeMap<SliceReason, u64>,
    /// The modelled IP bytes in both directions, with TCP, TLS, acknowledgements and keep-alives.
    pub wire_bytes: u64,
    /// The messages in both directions.
    pub messages: u64,
    /// `wire_bytes` if every slice had been sent as f32.
    pub passive_wire_bytes: u64,
    /// The MQTT bytes from the device, without TCP, TLS or keep-alives.
    pub uplink_bytes: u64,
    /// The MQTT bytes to the device, counted in the same way.
    pub downlink_bytes: u64,
    /// The modelled MQTT bytes of both directions if every slice had been sent as f32.
    pub passive_bytes: u64,
    /// The device's clock minus the fleet's, in seconds.
    pub clock_skew: Option<f64>,
    /// The number of unacknowledged frames in its outbox.
    pub backlog: Option<u64>,
    /// The effect of removing it, once enough labelled rounds have been compared.
    pub value: Option<DeviceValue>,
}
