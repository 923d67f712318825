//! The configuration that the coordinator derives from its policy and sends to each device.

use serde::{Deserialize, Serialize};

use crate::round::RoundTiming;

/// The rules by which a device reports verdicts and selects slices.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceConfig {
    /// The length of rounds, frames and heartbeats.
    pub timing: RoundTiming,
    /// The maximum fraction of slices to send, including recalls and excluding alarms.
    pub hard_budget: Option<f32>,
    /// Whether to report a verdict for every slice.
    pub verdicts: bool,
    /// Whether to send slices as quantised levels instead of `f32` values.
    pub compact: bool,
    /// Selects slices independently of their values.
    pub random_sampling: RandomSampling,
    /// Selects slices by their values.
    pub gate: Option<Gate>,
}

impl DeviceConfig {
    /// Whether the device must run a branch of the model.
    pub fn needs_weights(&self) -> bool {
        self.verdicts || self.compact || self.gate.is_some()
    }
}

/// Selects each round with the given probability.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum RandomSampling {
    /// Each device draws independently.
    Independent(f32),
    /// All devices select the same rounds.
    Shared(f32),
}

/// How a device scores a slice. [`GateParameters`] holds the threshold for that score.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Gate {
    /// By the head's uncertainty.
    Uncertainty(Acquisition),
    /// By its distance from the slice that the coordinator holds.
    Change(ChangeWeights),
}

/// The weights of the terms of the distance between two slices.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChangeWeights {
    /// The squared Hellinger distance between the head's predictive distributions.
    pub head: f32,
    /// The largest squared change in the fleet's prediction, relative to its usual margin.
    pub fused: f32,
    /// The mean squared change of the scaled features.
    pub features: f32,
}

/// An uncertainty measure over class probabilities `p`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Acquisition {
    /// `1 - max(p)`.
    LeastConfident,
    /// One minus the difference between the two largest probabilities.
    Margin,
    /// `-sum(p ln p)`.
    Entropy,
    /// `sum(p (1 - p) v)`, where `v` is the variance of each logit.
    Variance,
}

/// A slice passes the gate if `score * balance > threshold`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GateParameters {
    /// Identical for all devices.
    pub threshold: f32,
    /// Greater than 1 for a device that has sent fewer slices than the others.
    pub balance: f32,
    /// Whether [`Gate::Change`] is in use. Otherwise the device reports verdicts in frames.
    pub holds_slices: bool,
}
