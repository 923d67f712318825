//! The coordinator's decisions: when a frame closes, what to predict, which slices to recall, when
//! to train, and what to send to each device.
//!
//! [`Fusion`] is a sans-IO state machine. It takes a time and an [`Event`], and returns
//! [`Action`]s. It has no socket, clock or thread, and reaches storage only through an [`Archive`].
//!
//! `Fusion` only sequences its components. Each component owns its state and returns values. None
//! calls another, except the `DeviceRegistry` that is passed to it.

mod alerts;
mod archive;
mod attribution;
mod audit;
mod clock;
mod devices;
mod dirty;
mod forecast;
mod frames;
mod fusion;
mod gate_controller;
mod labels;
mod plan;
mod prediction;
mod publisher;
mod recall;
mod snapshot;
mod status;
#[cfg(test)]
mod test_support;
mod training;

pub use crate::alerts::{Alert, AlertKind};
pub use crate::archive::{Archive, MemoryArchive, SnapshotPart};
pub use crate::attribution::{DeviceValue, FeatureReading, UsualRange};
pub use crate::clock::FleetClock;
pub use crate::devices::{Device, Fault, MAX_DEVICES, MAX_RECALL_ROUNDS};
pub use crate::fusion::{Action, Event, Fusion};
pub use crate::labels::{ClassMetrics, EventMetrics, LabelQuery, PredictionMetrics, QueryReason};
pub use crate::plan::{
    InvalidSetting, Plan, Policy, PolicyComponent, Sampling, Settings, SliceReason,
};
pub use crate::prediction::{
    Calibration, Contribution, Estimate, Forecast, Prediction, PredictionRecord,
};
pub use crate::snapshot::Snapshot;
pub use crate::status::{DeviceStatus, Status};
pub use crate::training::{TrainingJob, TrainingResult};

/// Implements `Display` for unit enums with their serialised variant names.
macro_rules! display_as_serialised {
    ($($type:ty),*) => {$(
        impl std::fmt::Display for $type {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                serde::Serialize::serialize(self, formatter)
            }
        }
    )*};
}
display_as_serialised!(
    AlertKind,
    Policy,
    PolicyComponent,
    SliceReason,
    Contribution,
    Calibration,
    QueryReason
);
