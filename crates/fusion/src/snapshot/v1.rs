//! The stored records of format 1. Their keys are released: never change a `rename`.
//!
//! [`FleetRecord`] is written at every commit. The larger parts have their own keys, and are
//! written only when they change.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use reticent_learn::{ConfidenceCalibrator, ConformalInterval, Edit};
use reticent_model::Quantiser;
use reticent_protocol::{ModelVersion, Name, Round, Traffic};
use serde::{Deserialize, Serialize};

use crate::archive::SnapshotPart;
use crate::devices::health::{Fault, Health};
use crate::devices::pending_recalls::PendingRecalls;
use crate::forecast::novelty::NoveltyInterpolator;
use crate::forecast::smoothing::Smoother;
use crate::gate_controller::{GateController, GateUsage};
use crate::labels::metrics::PredictionMetrics;
use crate::labels::queries::{LabelQueryPool, SpanBuilder};
use crate::plan::SliceReason;

impl SnapshotPart for FleetRecord {
    const KEY: &'static str = "fusion";
}

impl SnapshotPart for ProfilesRecord {
    const KEY: &'static str = "profiles";
}

impl SnapshotPart for PredictionMetrics {
    const KEY: &'static str = "score";
}

impl SnapshotPart for LabelQueryPool {
    const KEY: &'static str = "wishes";
}

/// One flat map with the keys of every component.
#[derive(Debug, Serialize, Deserialize)]
pub struct FleetRecord {
    #[serde(rename = "devices")]
    pub devices: Vec<DeviceRecord>,
    #[serde(flatten)]
    pub frames: FramesRecord,
    #[serde(rename = "forecaster")]
    pub forecaster: ForecasterRecord,
    #[serde(flatten)]
    pub recalls: RecallsRecord,
    #[serde(rename = "balance")]
    pub gate: GateController,
    /// Added after release 0.1.
    #[serde(rename = "audit_excess_loss", default)]
    pub audit_excess_loss: Option<f32>,
    #[serde(rename = "labelled_rounds")]
    pub labelled_round_count: u64,
    #[serde(flatten)]
    pub training: TrainingRecord,
    #[serde(flatten)]
    pub publisher: PublisherRecord,
    #[serde(rename = "dropped")]
    pub drop_counts: BTreeMap<String, u64>,
}

impl FleetRecord {
    pub fn new(seed: u64) -> Self {
        FleetRecord {
            devices: Vec::new(),
            frames: FramesRecord::default(),
            forecaster: ForecasterRecord::default(),
            recalls: RecallsRecord::new(seed),
            gate: GateController::default(),
            audit_excess_loss: None,
            labelled_round_count: 0,
            training: TrainingRecord::default(),
            publisher: PublisherRecord::default(),
            drop_counts: BTreeMap::new(),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DeviceRecord {
    #[serde(rename = "name")]
    pub name: Name,
    #[serde(rename = "retired")]
    pub is_retired: bool,
    #[serde(rename = "rounds")]
    pub round_count: u64,
    #[serde(rename = "sent")]
    pub slice_counts: BTreeMap<SliceReason, u64>,
    #[serde(rename = "traffic")]
    pub traffic: Traffic,
    #[serde(rename = "recalls")]
    pub recalls: PendingRecalls,
    #[serde(rename = "load")]
    pub gate_usage: GateUsage,
    #[serde(rename = "courier")]
    pub weights: WeightSyncRecord,
    #[serde(rename = "health")]
    pub health: Health,
    #[serde(rename = "fault")]
    pub fault: Option<Fault>,
}

impl DeviceRecord {
    pub fn new(name: Name) -> Self {
        DeviceRecord {
            name,
            is_retired: false,
            round_count: 0,
            slice_counts: BTreeMap::new(),
            traffic: Traffic::default(),
            recalls: PendingRecalls::default(),
            gate_usage: GateUsage::default(),
            weights: WeightSyncRecord::default(),
            health: Health::default(),
            fault: None,
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WeightSyncRecord {
    /// The version and checksum of the device's weights.
    #[serde(rename = "holds")]
    pub acknowledged: Option<(ModelVersion, u32)>,
    #[serde(rename = "dispatched")]
    pub last_sent_version: Option<ModelVersion>,
    #[serde(rename = "is_stale")]
    pub is_stale: bool,
    /// The versions and checksums of the latest pushes, newest first.
    #[serde(rename = "sent_fingerprints", default, skip_serializing_if = "Vec::is_empty")]
    pub sent_fingerprints: Vec<(ModelVersion, u32)>,
}

/// The quantisers that a device has been sent, each under the first version that had it.
pub type QuantiserHistory = BTreeMap<ModelVersion, Quantiser>;

/// A device's feature names and quantisers.
#[derive(Debug, Serialize, Deserialize)]
pub struct ProfileRecord(pub Vec<String>, pub QuantiserHistory);

/// The profiles, in the order of [`FleetRecord::devices`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ProfilesRecord(pub Vec<ProfileRecord>);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct FramesRecord {
    #[serde(rename = "next_round")]
    pub next_round: Option<Round>,
    #[serde(rename = "next_to_credit")]
    pub first_uncredited_round: Round,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ForecasterRecord {
    #[serde(rename = "lookout")]
    pub novelty: NoveltyInterpolator,
    #[serde(rename = "gathering")]
    pub span_builder: SpanBuilder,
    #[serde(rename = "smoother")]
    pub smoother: Smoother,
    #[serde(flatten)]
    pub calibration: CalibrationRecord,
    #[serde(rename = "fresh_start")]
    pub reset_version: Option<ModelVersion>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct CalibrationRecord {
    #[serde(rename = "reliability")]
    pub confidence: ConfidenceCalibrator,
    /// Keyed by target index, whether most devices sent slices, and the absent thirds of the fleet.
    #[serde(rename = "coverages")]
    pub intervals: BTreeMap<(usize, bool, u8), ConformalInterval>,
    #[serde(rename = "calibrated")]
    pub recent_rounds: BTreeSet<Round>,
    /// The rounds from which the labelled predictions are loaded again. Added after release 0.1.
    #[serde(rename = "window", default)]
    pub window: Range<Round>,
    /// Added after release 0.1.
    #[serde(rename = "are_labels_selective", default)]
    pub are_labels_selective: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RecallsRecord {
    #[serde(rename = "doubt_savings")]
    pub allowance: f32,
    /// Each round with its remaining attempts.
    #[serde(rename = "owed")]
    pub mistakes: Vec<(Round, u8)>,
    #[serde(rename = "rng")]
    pub rng: Xoshiro256PlusPlus,
}

impl RecallsRecord {
    pub fn new(seed: u64) -> Self {
        // The complement gives a stream that differs from the learner's.
        let rng = Xoshiro256PlusPlus::seed_from_u64(!seed);
        RecallsRecord { allowance: 0.0, mistakes: Vec::new(), rng }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct TrainingRecord {
    #[serde(rename = "unreviewed", with = "super::round_ranges")]
    pub new_rounds: BTreeSet<Round>,
    #[serde(rename = "reviewed_at")]
    pub last_batch_round: Round,
    #[serde(rename = "untrained", with = "super::round_ranges")]
    pub queued_rounds: BTreeSet<Round>,
    #[serde(rename = "in_training", with = "super::round_ranges")]
    pub job_rounds: BTreeSet<Round>,
    /// Added after release 0.1.
    #[serde(rename = "edits", default)]
    pub edits: Vec<Edit>,
    #[serde(rename = "idle_batches")]
    pub idle_batches: usize,
    /// The counts of examples and classes for the first model.
    #[serde(rename = "gathered")]
    pub initial_counts: (usize, usize),
    #[serde(rename = "labels_learned")]
    pub learned_label_count: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct PublisherRecord {
    #[serde(rename = "version")]
    pub version: ModelVersion,
    #[serde(rename = "is_installed")]
    pub is_installed: bool,
    #[serde(rename = "alarms")]
    pub pushed_alarms: Vec<String>,
    /// `None` in state that version 0.1.0 wrote.
    #[serde(rename = "policy", default)]
    pub pushed_policy: Option<String>,
    #[serde(rename = "labels_pushed")]
    pub pushed_label_count: u64,
    /// Added after release 0.1.
    #[serde(rename = "examples_pushed", default)]
    pub pushed_example_count: u64,
    /// Added after release 0.1.
    #[serde(rename = "reordered_version", default)]
    pub reordered_version: Option<ModelVersion>,
}
