//! An alert as it is published and stored. Field names are JSON keys and stored keys.

use std::sync::Arc;

use jiff::Timestamp;
use reticent_protocol::{Name, Round};
use serde::{Deserialize, Serialize};

use crate::attribution::FeatureReading;

/// The condition that an alert reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AlertKind {
    /// An alarm class is predicted.
    Alarm,
    /// The readings are unlike the training data.
    Unfamiliar,
    /// A device has missed its heartbeat.
    DeviceLost,
    /// A device's readings are stuck, implausible or missing.
    SensorFault,
}

impl AlertKind {
    /// Every kind.
    pub const ALL: [Self; 4] = [Self::Alarm, Self::Unfamiliar, Self::DeviceLost, Self::SensorFault];
}

/// One occurrence of a condition that needs an operator's attention.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Alert {
    /// Counts the fleet's alerts from 1, in the order in which they were raised.
    pub id: u64,
    /// The condition.
    pub kind: AlertKind,
    /// The start time of `start_round`.
    pub start: Timestamp,
    /// The start time of `end_round`.
    pub end: Option<Timestamp>,
    /// The first round of the condition, which can be before the alert was raised.
    pub start_round: Round,
    /// The round after the last one of the condition. `None` while the alert is open.
    pub end_round: Option<Round>,
    /// The alarm class.
    pub class: Option<Arc<str>>,
    /// The lost or faulty device, or else the one with the largest contribution.
    pub device: Option<Name>,
    /// A sentence in plain text, which includes class and feature names.
    pub reason: String,
    /// The features that were furthest outside their usual range when the alert was raised.
    pub features: Vec<FeatureReading>,
}

/// What an alert is about. A subject has at most one open alert.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Alarm(Arc<str>),
    Unfamiliar,
    DeviceLost(Name),
    SensorFault(Name),
}

impl Subject {
    pub fn from_alert(alert: &Alert) -> Option<Self> {
        Some(match alert.kind {
            AlertKind::Alarm => Subject::Alarm(alert.class.clone()?),
            AlertKind::Unfamiliar => Subject::Unfamiliar,
            AlertKind::DeviceLost => Subject::DeviceLost(alert.device.clone()?),
            AlertKind::SensorFault => Subject::SensorFault(alert.device.clone()?),
        })
    }

    pub fn kind(&self) -> AlertKind {
        match self {
            Subject::Alarm(_) => AlertKind::Alarm,
            Subject::Unfamiliar => AlertKind::Unfamiliar,
            Subject::DeviceLost(_) => AlertKind::DeviceLost,
            Subject::SensorFault(_) => AlertKind::SensorFault,
        }
    }
}

/// The fields of an [`Alert`] that say why it was raised.
#[derive(Debug, Default)]
pub struct Explanation {
    pub device: Option<Name>,
    pub reason: String,
    pub features: Vec<FeatureReading>,
}
