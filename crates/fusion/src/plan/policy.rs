//! The sampling policies, their components, and the reasons for which a slice is sent.

use serde::{Deserialize, Serialize};

/// A method of selecting the slices that are sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum Policy {
    /// A report when the slice that the coordinator holds has become misleading, and recalls
    #[default]
    Adaptive,
    /// A verdict for every round, and the slices of random rounds that all devices share
    SharedRandom,
    /// The paper's local method: slices on which the device's head is uncertain, as f32
    Local,
    /// The paper's global method: each device runs the whole model, on the others' last slices
    DelayedGlobal,
    /// Slices that each device samples independently at random, as f32
    Random,
    /// All slices, as f32
    Passive,
    /// All slices, quantised
    PassiveCompact,
    /// No slices and no retraining: the first model predicts from verdicts
    Frozen,
}

/// A component of a policy, which can be disabled for an ablation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum PolicyComponent {
    /// The device's gate
    Gate,
    /// The gate's term for the change in the head's prediction
    HeadChange,
    /// The gate's term for the change in the fleet's prediction
    FusedChange,
    /// The gate's term for the change in the features. By itself, it is send-on-delta
    FeatureChange,
    /// Steering of the gate's threshold from audited rounds
    Audits,
    /// The propagated variance, in verdicts and in the gate
    Variance,
    /// Random sampling of rounds
    Coin,
    /// Recalls for uncertain predictions
    Doubt,
    /// Priority for recalls of rounds whose label contradicts the prediction
    Mistake,
    /// Verdicts, and everything that depends on them
    Verdicts,
    /// The linear expert of the newest examples, which corrects for drift
    Correction,
    /// Temporal smoothing
    Smoothing,
    /// Calibration on labels
    Calibration,
    /// Quantisation of slices
    Compression,
    /// Weight updates after the first model
    Pushes,
}

impl Policy {
    /// Every policy, with the default first.
    pub const ALL: [Policy; 8] = {
        use Policy::*;
        [Adaptive, SharedRandom, Local, DelayedGlobal, Random, Passive, PassiveCompact, Frozen]
    };

    /// The fraction of slices that may be sent if `sampling.budget` is not set.
    pub fn default_budget(self) -> f32 {
        match self {
            Policy::SharedRandom => 0.2,
            Policy::Local | Policy::DelayedGlobal | Policy::Random => 0.5,
            Policy::Adaptive | Policy::Passive | Policy::PassiveCompact => 1.0,
            Policy::Frozen => 0.0,
        }
    }

    /// Whether `sampling.budget` applies to this policy.
    pub fn takes_budget(self) -> bool {
        !matches!(self, Policy::Passive | Policy::PassiveCompact | Policy::Frozen)
    }

    /// Whether this is a policy of the active-sampling paper. Those use no verdicts and no codecs.
    pub fn is_from_paper(self) -> bool {
        matches!(self, Policy::Local | Policy::DelayedGlobal | Policy::Random)
    }

    /// The components of this policy.
    pub fn components(self) -> Vec<PolicyComponent> {
        use PolicyComponent::*;
        let specific: &[PolicyComponent] = match self {
            Policy::Adaptive => &[
                Gate,
                HeadChange,
                FusedChange,
                FeatureChange,
                Audits,
                Doubt,
                Mistake,
                Verdicts,
                Compression,
                Pushes,
            ],
            Policy::SharedRandom => &[Coin, Verdicts, Compression, Pushes],
            Policy::Local | Policy::DelayedGlobal => &[Gate, Pushes],
            Policy::Random | Policy::Passive => &[Coin],
            Policy::PassiveCompact => &[Coin, Compression],
            Policy::Frozen => return vec![Variance, Verdicts, Compression],
        };
        [specific, &[Variance, Correction, Smoothing, Calibration]].concat()
    }
}

/// Why a slice was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum SliceReason {
    /// The policy sends every slice, or the device had no weights.
    #[serde(rename = "always")]
    Always,
    /// It passed the device's gate.
    #[serde(rename = "gate")]
    Gate,
    /// It was sampled at random.
    #[serde(rename = "coin")]
    Coin,
    /// A verdict of the same round, on any device, changed to an alarm class.
    #[serde(rename = "alarm")]
    Alarm,
    /// It was far outside the training data.
    #[serde(rename = "unfamiliar")]
    Unfamiliar,
    /// It was recalled because the prediction was uncertain.
    #[serde(rename = "doubt")]
    Doubt,
    /// It was recalled because the label contradicted the prediction.
    #[serde(rename = "mistake")]
    Mistake,
    /// It was recalled because it has a label.
    #[serde(rename = "spare")]
    Spare,
    /// It was recalled to measure the accuracy that holding slices loses.
    #[serde(rename = "audit")]
    Audit,
    /// An operator recalled it.
    #[serde(rename = "requested")]
    Requested,
}
