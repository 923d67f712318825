//! The records of format 1. Every key is explicit, and none may change. A new field needs a default
//! and is omitted while it has that value.

use std::sync::Arc;
use std::time::Duration;

use reticent_model::Branch;
use reticent_protocol::{
    Acquisition, ChangeWeights, DeviceConfig, Gate, GateParameters, ModelVersion, RandomSampling,
    Round, RoundTiming, Verdict,
};
use serde::{Deserialize, Serialize};

/// The state that survives a restart, except for the weights, the history and the outbox.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PersistentState {
    /// The features that the coordinator last accepted. The history holds their values.
    #[serde(rename = "features")]
    pub features: Arc<[String]>,
    /// The reason for the coordinator's rejection, if it has rejected the device since.
    #[serde(rename = "refusal")]
    pub rejection: Option<String>,
    #[serde(rename = "terms")]
    pub(crate) config: Option<ConfigRecord>,
    #[serde(rename = "gatekeeper")]
    pub(crate) send_policy: SendPolicyRecord,
    #[serde(rename = "reporter")]
    pub(crate) reporter: ReporterRecord,
    #[serde(rename = "offset")]
    pub(crate) offset: OffsetRecord,
    /// The range of the current boot. `None` if the clock is synchronised.
    #[serde(rename = "guess")]
    pub(crate) unsynced_range: Option<UnsyncedRangeRecord>,
    /// The ranges of earlier boots that were never synchronised, oldest first.
    #[serde(rename = "earlier_unsynced_ranges", default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) earlier_unsynced_ranges: Vec<UnsyncedRangeRecord>,
    #[serde(rename = "next_round")]
    pub(crate) next_round: Round,
}

impl PersistentState {
    /// The timing that numbers the stored rounds.
    pub fn timing(&self) -> Option<RoundTiming> {
        self.config.map(|config| DeviceConfig::from(config).timing)
    }
}

/// The weights that a device runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VersionedBranch {
    /// The version of the model that `branch` is part of.
    #[serde(rename = "version")]
    pub version: ModelVersion,
    /// The weights.
    #[serde(rename = "branch")]
    pub branch: Branch,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SendPolicyRecord {
    #[serde(rename = "steering")]
    pub gate_parameters: Option<GateParametersRecord>,
    #[serde(rename = "budget")]
    pub budget: SavedTokens,
    #[serde(rename = "alarms")]
    pub alarm_tokens: DrawnTokens,
    #[serde(rename = "curiosity")]
    pub outlier_tokens: DrawnTokens,
    #[serde(rename = "sounding")]
    pub active_alarm: Option<u8>,
}

/// The tokens in a bucket that starts empty.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct SavedTokens {
    #[serde(rename = "saved")]
    pub count: f64,
}

/// The tokens missing from a bucket that starts full.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct DrawnTokens {
    #[serde(rename = "drawn")]
    pub count: f32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReporterRecord {
    #[serde(rename = "gathering")]
    pub open_report: Option<ReportRecord>,
    /// The last reported round and its verdict.
    #[serde(rename = "standing")]
    pub last_report: Option<(Round, Option<Verdict>)>,
    #[serde(rename = "must_speak")]
    pub force_report: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReportRecord {
    #[serde(rename = "through")]
    pub last_round: Round,
    #[serde(rename = "verdicts")]
    pub verdicts: Vec<Option<Verdict>>,
    #[serde(rename = "sent")]
    pub selected_rounds: Vec<Round>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OffsetRecord {
    #[serde(rename = "own")]
    pub device_time: Duration,
    #[serde(rename = "fleet")]
    pub fleet_time: Duration,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UnsyncedRangeRecord {
    #[serde(rename = "free_from")]
    pub previous_end: Round,
    #[serde(rename = "first_round")]
    pub first_round: Round,
    #[serde(rename = "first_frame")]
    pub first_sequence: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GateParametersRecord {
    #[serde(rename = "threshold")]
    threshold: f32,
    #[serde(rename = "balance")]
    balance: f32,
    #[serde(rename = "holds_slices", default)]
    holds_slices: bool,
}

impl From<GateParameters> for GateParametersRecord {
    fn from(GateParameters { threshold, balance, holds_slices }: GateParameters) -> Self {
        Self { threshold, balance, holds_slices }
    }
}

impl From<GateParametersRecord> for GateParameters {
    fn from(record: GateParametersRecord) -> Self {
        let GateParametersRecord { threshold, balance, holds_slices } = record;
        Self { threshold, balance, holds_slices }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConfigRecord {
    #[serde(rename = "cadence")]
    timing: TimingRecord,
    #[serde(rename = "hard_budget")]
    hard_budget: Option<f32>,
    #[serde(rename = "verdicts")]
    verdicts: bool,
    #[serde(rename = "compact")]
    compact: bool,
    #[serde(rename = "coin", with = "RandomSamplingRecord")]
    random_sampling: RandomSampling,
    #[serde(rename = "gate")]
    uncertainty_gate: Option<GateRecord>,
    /// The fields of [`ChangeWeights`], in order.
    #[serde(rename = "change_gate", default, skip_serializing_if = "Option::is_none")]
    change_gate: Option<[f32; 3]>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct TimingRecord {
    #[serde(rename = "period")]
    period: Duration,
    #[serde(rename = "frame_rounds")]
    frame_rounds: u32,
    #[serde(rename = "heartbeat_rounds")]
    heartbeat_rounds: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "RandomSampling")]
enum RandomSamplingRecord {
    #[serde(rename = "Own")]
    Independent(f32),
    #[serde(rename = "Shared")]
    Shared(f32),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct GateRecord {
    #[serde(rename = "acquisition", with = "AcquisitionRecord")]
    acquisition: Acquisition,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Acquisition")]
enum AcquisitionRecord {
    #[serde(rename = "least-confident")]
    LeastConfident,
    #[serde(rename = "margin")]
    Margin,
    #[serde(rename = "entropy")]
    Entropy,
    #[serde(rename = "variance")]
    Variance,
}

impl From<DeviceConfig> for ConfigRecord {
    fn from(config: DeviceConfig) -> Self {
        let DeviceConfig { timing, hard_budget, verdicts, compact, random_sampling, gate } = config;
        let RoundTiming { period, frame_rounds, heartbeat_rounds } = timing;
        let timing = TimingRecord { period, frame_rounds, heartbeat_rounds };
        let (uncertainty_gate, change_gate) = match gate {
            Some(Gate::Uncertainty(acquisition)) => (Some(GateRecord { acquisition }), None),
            Some(Gate::Change(ChangeWeights { head, fused, features })) => {
                (None, Some([head, fused, features]))
            }
            None => (None, None),
        };
        Self {
            timing,
            hard_budget,
            verdicts,
            compact,
            random_sampling,
            uncertainty_gate,
            change_gate,
        }
    }
}

impl From<ConfigRecord> for DeviceConfig {
    fn from(record: ConfigRecord) -> Self {
        let ConfigRecord { timing, hard_budget, verdicts, compact, random_sampling, .. } = record;
        let TimingRecord { period, frame_rounds, heartbeat_rounds } = timing;
        let timing = RoundTiming { period, frame_rounds, heartbeat_rounds };
        let change_gate = record
            .change_gate
            .map(|[head, fused, features]| Gate::Change(ChangeWeights { head, fused, features }));
        let gate =
            change_gate.or(record.uncertainty_gate.map(|gate| Gate::Uncertainty(gate.acquisition)));
        Self { timing, hard_budget, verdicts, compact, random_sampling, gate }
    }
}
