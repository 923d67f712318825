//! The `[sampling]` settings, and the device configuration that follows from them.

use std::collections::BTreeSet;

use reticent_protocol::{
    Acquisition, ChangeWeights, DeviceConfig, Gate, RandomSampling, RoundTiming,
};
use serde::{Deserialize, Serialize};

use crate::plan::policy::{Policy, PolicyComponent};

/// The weights of the terms of `adaptive`'s gate.
const CHANGE_WEIGHTS: ChangeWeights = ChangeWeights { head: 1.1, fused: 0.05, features: 0.02 };

/// The settings that select which slices are sent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sampling {
    /// The selection method.
    pub policy: Policy,
    /// The fraction of slices that may be sent. `None` selects the policy's default.
    pub budget: Option<f32>,
    /// The accuracy that `adaptive` may lose against sending every slice. For targets, the relative
    /// increase in the error.
    pub tolerance: f32,
    /// The measure of uncertainty of the paper's gates.
    pub acquisition: Acquisition,
    /// A fixed gate threshold. With `None`, the threshold is controlled to meet the tolerance
    /// and the budget.
    pub threshold: Option<f32>,
    /// The gain of load balancing between devices. Zero disables it.
    pub balance: f32,
    /// The components of the policy to disable.
    pub without: BTreeSet<PolicyComponent>,
}

impl Default for Sampling {
    fn default() -> Self {
        Sampling {
            policy: Policy::default(),
            budget: None,
            tolerance: 0.02,
            acquisition: Acquisition::Variance,
            threshold: None,
            balance: 1.0,
            without: BTreeSet::new(),
        }
    }
}

impl Sampling {
    pub(super) fn resolve_budget(&self) -> f32 {
        self.budget.filter(|_| self.policy.takes_budget()).unwrap_or(self.policy.default_budget())
    }

    pub(super) fn list_components(&self) -> BTreeSet<PolicyComponent> {
        &BTreeSet::from_iter(self.policy.components()) - &self.without
    }

    pub(super) fn build_device_config(&self, timing: RoundTiming) -> DeviceConfig {
        let (components, is_adaptive) = (self.list_components(), self.policy == Policy::Adaptive);
        let has = |component| components.contains(&component);
        let budget = self.resolve_budget();
        let rate = if has(PolicyComponent::Coin) { budget } else { 0.0 };
        let select_weight = |component, weight| if has(component) { weight } else { 0.0 };
        // Without a propagated variance, the margin is the closest measure.
        let acquisition = match self.acquisition {
            Acquisition::Variance if !has(PolicyComponent::Variance) => Acquisition::Margin,
            acquisition => acquisition,
        };
        DeviceConfig {
            timing,
            hard_budget: (is_adaptive && budget < 1.0).then_some(budget),
            verdicts: has(PolicyComponent::Verdicts),
            compact: has(PolicyComponent::Compression),
            random_sampling: match self.policy {
                Policy::Random => RandomSampling::Independent(rate),
                _ => RandomSampling::Shared(rate),
            },
            gate: has(PolicyComponent::Gate).then_some(match is_adaptive {
                true => Gate::Change(ChangeWeights {
                    head: select_weight(PolicyComponent::HeadChange, CHANGE_WEIGHTS.head),
                    fused: select_weight(PolicyComponent::FusedChange, CHANGE_WEIGHTS.fused),
                    features: select_weight(
                        PolicyComponent::FeatureChange,
                        CHANGE_WEIGHTS.features,
                    ),
                }),
                false => Gate::Uncertainty(acquisition),
            }),
        }
    }
}
