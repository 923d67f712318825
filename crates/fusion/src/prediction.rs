//! A prediction as it is published and stored, and the values that components exchange about one.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use reticent_learn::CalibrationFeatures;
use reticent_model::{Evidence, Label, PredictiveDistribution, Predictor};
use reticent_protocol::{ModelVersion, Name, Round, RoundTiming};
use serde::{Deserialize, Serialize};

/// The number of smoothing variants, including the unsmoothed one.
pub const SMOOTHING_VARIANTS: usize = 5;

/// The fleet's prediction for one round: the JSON on `<fleet>/predictions`. It is stored under the
/// same keys.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Prediction {
    /// The predicted round.
    #[serde(rename = "round")]
    pub round: Round,
    /// The start of the round.
    #[serde(rename = "time")]
    pub time: Timestamp,
    /// The model that made the prediction.
    #[serde(rename = "model_version")]
    pub model_version: ModelVersion,
    /// The predicted class or target values.
    #[serde(flatten)]
    pub forecast: Forecast,
    /// Whether the predicted class is in the `alarms` setting.
    #[serde(rename = "alarm")]
    pub alarm: bool,
    /// Whether the round is unlike the training data, so that it may belong to no known class.
    #[serde(rename = "unfamiliar")]
    pub unfamiliar: bool,
    /// About 0 for a typical round, and at least 1 for an unfamiliar one.
    #[serde(rename = "novelty")]
    pub novelty: f32,
    /// Whether the confidence or the intervals are calibrated on recent labels.
    #[serde(rename = "calibration")]
    pub calibration: Calibration,
    /// The evidence that each device supplied.
    #[serde(rename = "devices")]
    pub devices: BTreeMap<Name, Contribution>,
    /// The largest fractions, by device, of the evidence or, if `unfamiliar`, of the novelty.
    #[serde(rename = "contributions", default)]
    pub contributions: BTreeMap<Name, f32>,
}

/// The state of calibration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Calibration {
    /// There are enough recent labels.
    #[serde(rename = "fresh")]
    Fresh,
    /// There are enough labels, but they are old.
    #[serde(rename = "stale")]
    Stale,
    /// There are too few labels.
    #[serde(rename = "absent")]
    Absent,
}

/// A predicted value with its uncertainty.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Forecast {
    /// The output of a fleet that predicts classes.
    Classification {
        /// The most probable class.
        #[serde(rename = "class")]
        class: Arc<str>,
        /// The probability of `class`.
        #[serde(rename = "confidence")]
        confidence: f32,
        /// The probability of every class.
        #[serde(rename = "probabilities")]
        probabilities: BTreeMap<Arc<str>, f32>,
    },
    /// The output of a fleet that predicts targets.
    Regression {
        /// One estimate per target, in the order of the `targets` setting.
        #[serde(rename = "targets")]
        targets: Vec<Estimate>,
    },
}

/// A target's predicted value and its 90% interval.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Estimate {
    /// The target's name.
    #[serde(rename = "name")]
    pub name: String,
    /// The expected value.
    #[serde(rename = "mean")]
    pub mean: f32,
    /// The lower bound of the interval.
    #[serde(rename = "low")]
    pub low: f32,
    /// The upper bound of the interval.
    #[serde(rename = "high")]
    pub high: f32,
}

/// The kind of evidence that a device supplied for a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Contribution {
    /// Its feature values.
    #[serde(rename = "slice")]
    Slice,
    /// The last slice that it reported, which it has not found misleading.
    #[serde(rename = "held")]
    Held,
    /// Only the summary of its head's output.
    #[serde(rename = "verdict")]
    Verdict,
    /// No evidence.
    #[serde(rename = "nothing")]
    Nothing,
}

impl From<&Evidence> for Contribution {
    fn from(evidence: &Evidence) -> Contribution {
        match evidence {
            Evidence { slice: Some(_), held_since: Some(_), .. } => Contribution::Held,
            Evidence { slice: Some(_), .. } => Contribution::Slice,
            Evidence { verdict: Some(_), .. } => Contribution::Verdict,
            _ => Contribution::Nothing,
        }
    }
}

impl Estimate {
    /// Whether the interval contains `value`.
    pub fn contains(&self, value: f32) -> bool {
        (self.low..=self.high).contains(&value)
    }
}

impl Forecast {
    /// The most probable class, or `None` for regression.
    pub fn class(&self) -> Option<&Arc<str>> {
        if let Forecast::Classification { class, .. } = self { Some(class) } else { None }
    }

    /// Returns the index, estimate and labelled value of each target that `label` has a value for.
    pub fn pair_with_label<'a>(
        &'a self,
        label: &'a Label,
    ) -> impl Iterator<Item = (usize, &'a Estimate, f32)> {
        let (targets, values) = match (self, label) {
            (Forecast::Regression { targets }, Label::Targets(values)) => {
                (&targets[..], &values[..])
            }
            _ => (&[][..], &[][..]),
        };
        let pairs = targets.iter().zip(values).enumerate();
        pairs
            .filter(|(_, (_, value))| value.is_finite())
            .map(|(index, (estimate, &value))| (index, estimate, value))
    }

    /// Whether `label` is a different class, or has a value outside its interval.
    pub fn is_contradicted_by(&self, label: &Label) -> bool {
        match (self, label) {
            (Forecast::Classification { class, .. }, Label::Class(labelled)) => class != labelled,
            _ => self.pair_with_label(label).any(|(_, estimate, value)| !estimate.contains(value)),
        }
    }
}

/// A stored prediction, with the intermediate values that are needed to learn from a late label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PredictionRecord {
    /// The prediction as it was published.
    #[serde(rename = "prediction")]
    pub prediction: Prediction,
    #[serde(rename = "workings")]
    pub(crate) context: PredictionContext,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PredictionContext {
    /// The trunk's output.
    #[serde(rename = "outlook")]
    pub distribution: PredictiveDistribution,
    #[serde(rename = "support")]
    pub features: CalibrationFeatures,
    /// The mean change level of the verdicts.
    #[serde(rename = "change")]
    pub change: f32,
    /// The most probable class under each smoothing variant.
    #[serde(rename = "guesses")]
    pub variant_classes: [u8; SMOOTHING_VARIANTS],
}

/// Everything that is stored about a past round that has a label.
#[derive(Clone)]
pub struct LabelledRound {
    pub round: Round,
    /// `None` if there was no model, or the coordinator was down.
    pub record: Option<PredictionRecord>,
    pub evidence: Vec<Evidence>,
    pub label: Label,
    /// `None` if the previous round has no label.
    pub equals_previous_label: Option<bool>,
}

/// A model that makes predictions, and the version that they carry.
#[derive(Clone, Debug)]
pub struct PublishedModel {
    pub version: ModelVersion,
    pub predictor: Arc<Predictor>,
}

/// The origin of a published model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelSource {
    /// The fleet's learner produced it.
    Trained,
    /// It was imported or rolled back to, so the stored learner does not match it.
    Installed,
}

/// Returns the start of `round` on the fleet's clock.
pub fn to_timestamp(timing: &RoundTiming, round: Round) -> Timestamp {
    Timestamp::from_millisecond(timing.start_of(round).as_millis() as i64).unwrap_or(Timestamp::MAX)
}
