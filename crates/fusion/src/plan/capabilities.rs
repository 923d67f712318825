//! What a policy means for each component. Components test these fields, never the policy.

use std::time::Duration;

use reticent_learn::Imputation;
use reticent_protocol::RoundTiming;

use crate::plan::policy::{Policy, PolicyComponent};
use crate::plan::sampling::Sampling;

#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// Whether labels retrain a model that already exists.
    pub learns_online: bool,
    pub imputation: Imputation,
    pub recalls_slices: bool,
    pub recalls_uncertain_rounds: bool,
    /// Whether the coordinator can hold a device's last slice.
    pub can_hold_slices: bool,
    /// How long new gate parameters may wait for a message to share.
    pub max_gate_delay: Duration,
    pub push_schedule: PushSchedule,
    pub push_encoding: PushEncoding,
    pub branch: BranchOptions,
}

/// Which trained models are pushed to the devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PushSchedule {
    FirstModelOnly,
    /// One after enough new labels.
    ByLabelCount,
    EveryModel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PushEncoding {
    /// All weights, as f32.
    Exact,
    /// Quantised differences from the device's weights.
    Quantised,
}

/// How a device's branch is derived from the published model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BranchOptions {
    /// Whether the device runs the trunk too, on a context from the other devices.
    pub includes_trunk: bool,
    pub propagates_variance: bool,
    pub has_sensitivity: bool,
    pub detects_outliers: bool,
    pub detects_alarms: bool,
}

impl Capabilities {
    pub fn resolve(sampling: &Sampling, timing: &RoundTiming) -> Self {
        let (policy, components) = (sampling.policy, sampling.list_components());
        let has = |component| components.contains(&component);
        let is_from_paper = policy.is_from_paper();
        let lacks_verdicts = is_from_paper || sampling.without.contains(&PolicyComponent::Verdicts);
        Capabilities {
            learns_online: policy != Policy::Frozen,
            imputation: if lacks_verdicts {
                Imputation::FromLabels
            } else {
                Imputation::FromVerdicts
            },
            recalls_slices: policy == Policy::Adaptive,
            recalls_uncertain_rounds: has(PolicyComponent::Doubt),
            can_hold_slices: policy == Policy::Adaptive && has(PolicyComponent::Gate),
            max_gate_delay: if is_from_paper { Duration::ZERO } else { timing.max_ack_delay() },
            push_schedule: match has(PolicyComponent::Pushes) {
                false => PushSchedule::FirstModelOnly,
                true if is_from_paper => PushSchedule::EveryModel,
                true => PushSchedule::ByLabelCount,
            },
            push_encoding: if is_from_paper {
                PushEncoding::Exact
            } else {
                PushEncoding::Quantised
            },
            branch: BranchOptions {
                includes_trunk: policy == Policy::DelayedGlobal,
                propagates_variance: has(PolicyComponent::Variance),
                has_sensitivity: has(PolicyComponent::Gate) && has(PolicyComponent::FusedChange),
                detects_outliers: policy == Policy::Adaptive,
                detects_alarms: policy != Policy::Frozen,
            },
        }
    }
}
