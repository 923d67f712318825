//! Mergeable aggregates of consecutive rounds.
//!
//! A rollup has counts and extremes, so one unusual round remains visible in a range of any length.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use reticent_fusion::{Archive, Forecast, Prediction};
use reticent_model::{DeviceId, Evidence, Label};
use reticent_protocol::Round;
use serde::{Deserialize, Serialize};

/// The stored data that a rollup aggregates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Series {
    Predictions,
    Labels,
    Evidence(DeviceId),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rollup {
    pub counts: Counts,
    /// One entry per feature or target. Predicted classes have one entry, for the confidence.
    pub values: Vec<Statistics>,
}

/// Numbers of rounds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    /// Rounds with any data in the series.
    #[serde(rename = "total")]
    pub total: u64,
    #[serde(rename = "reported", skip_serializing_if = "is_zero")]
    pub reported: u64,
    #[serde(rename = "held", skip_serializing_if = "is_zero")]
    pub held: u64,
    #[serde(rename = "alarm", skip_serializing_if = "is_zero")]
    pub alarm: u64,
    #[serde(rename = "unfamiliar", skip_serializing_if = "is_zero")]
    pub unfamiliar: u64,
    /// An unfamiliar round counts for no class.
    #[serde(rename = "classes", skip_serializing_if = "BTreeMap::is_empty")]
    pub classes: BTreeMap<Arc<str>, u64>,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

/// The statistics of the finite values of one variable. Without values, all but `count` are NaN.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Statistics {
    #[serde(skip)]
    pub count: f32,
    pub mean: f32,
    pub min: f32,
    pub max: f32,
}

impl Statistics {
    pub const EMPTY: Self = Statistics { count: 0.0, mean: f32::NAN, min: f32::NAN, max: f32::NAN };

    fn from_value(value: f32) -> Self {
        Self::from_interval(value, value, value)
    }

    fn from_interval(mean: f32, min: f32, max: f32) -> Self {
        if mean.is_finite() { Statistics { count: 1.0, mean, min, max } } else { Self::EMPTY }
    }

    fn merge(&mut self, other: Statistics) {
        if self.count == 0.0 {
            *self = other;
        } else if other.count > 0.0 {
            self.count += other.count;
            let (mean, weight) = (f64::from(self.mean), f64::from(other.count / self.count));
            self.mean = (mean + weight * (f64::from(other.mean) - mean)) as f32;
            (self.min, self.max) = (self.min.min(other.min), self.max.max(other.max));
        }
    }
}

impl Rollup {
    /// Returns the statistics of the feature or target at `index`.
    pub fn get_statistics(&self, index: usize) -> Statistics {
        self.values.get(index).copied().unwrap_or(Statistics::EMPTY)
    }

    pub fn merge(&mut self, other: Rollup) {
        let Counts { total, reported, held, alarm, unfamiliar, classes } = other.counts;
        self.counts.total += total;
        self.counts.reported += reported;
        self.counts.held += held;
        self.counts.alarm += alarm;
        self.counts.unfamiliar += unfamiliar;
        classes.into_iter().for_each(|(class, count)| self.add_class(class, count));
        self.add_values(other.values);
    }

    /// Adds the data that `archive` has for `series` in `round`.
    pub fn add_round(&mut self, archive: &impl Archive, series: Series, round: Round) {
        match series {
            Series::Predictions => {
                if let Some(record) = archive.load_prediction(round) {
                    self.add_prediction(record.prediction);
                }
            }
            Series::Labels => {
                if let Some(label) = archive.load_label(round) {
                    self.add_label(label);
                }
            }
            Series::Evidence(device) => {
                self.add_evidence(&archive.load_device_evidence(round, device));
            }
        }
    }

    fn add_prediction(&mut self, Prediction { forecast, alarm, unfamiliar, .. }: Prediction) {
        self.counts.total += 1;
        self.counts.alarm += u64::from(alarm);
        self.counts.unfamiliar += u64::from(unfamiliar);
        match forecast {
            Forecast::Classification { .. } if unfamiliar => {}
            Forecast::Classification { class, confidence, .. } => {
                self.add_class(class, 1);
                self.add_values([Statistics::from_value(confidence)]);
            }
            Forecast::Regression { targets } => self.add_values(
                (targets.iter())
                    .map(|target| Statistics::from_interval(target.mean, target.low, target.high)),
            ),
        }
    }

    fn add_label(&mut self, label: Label) {
        self.counts.total += 1;
        match label {
            Label::Class(class) => self.add_class(class, 1),
            Label::Targets(values) => {
                self.add_values(values.iter().copied().map(Statistics::from_value));
            }
        }
    }

    fn add_evidence(&mut self, evidence: &Evidence) {
        self.counts.total += u64::from(!evidence.is_empty());
        if let Some(slice) = &evidence.slice {
            self.counts.reported += u64::from(evidence.held_since.is_none());
            self.counts.held += u64::from(evidence.held_since.is_some());
            self.add_values(slice.iter().copied().map(Statistics::from_value));
        }
    }

    fn add_class(&mut self, class: Arc<str>, round_count: u64) {
        *self.counts.classes.entry(class).or_default() += round_count;
    }

    fn add_values(&mut self, values: impl IntoIterator<Item = Statistics>) {
        for (index, statistics) in values.into_iter().enumerate() {
            match self.values.get_mut(index) {
                Some(total) => total.merge(statistics),
                None => self.values.push(statistics),
            }
        }
    }
}

/// `rounds`, divided into buckets of `step` rounds. The last bucket can be shorter.
#[derive(Clone, Debug, Serialize)]
pub struct Buckets {
    pub rounds: Range<Round>,
    pub step: u64,
}

impl Buckets {
    pub fn count(&self) -> usize {
        self.rounds.end.since(self.rounds.start).div_ceil(self.step) as usize
    }

    /// Returns the index of the bucket that contains `round`, which must be in `self.rounds`.
    pub fn find_index(&self, round: Round) -> usize {
        (round.since(self.rounds.start) / self.step) as usize
    }
}

/// One rollup per bucket.
#[derive(Debug)]
pub struct RollupSeries {
    pub rollups: Vec<Rollup>,
    /// False if rounds are omitted because their rollups are still being built.
    pub is_complete: bool,
}

impl RollupSeries {
    pub fn new(buckets: &Buckets) -> Self {
        RollupSeries { rollups: vec![Rollup::default(); buckets.count()], is_complete: true }
    }

    /// Reads every round of `buckets` from `archive`.
    pub fn from_rounds(archive: &impl Archive, series: Series, buckets: &Buckets) -> Self {
        let mut result = RollupSeries::new(buckets);
        for round in buckets.rounds.start.until(buckets.rounds.end) {
            result.rollups[buckets.find_index(round)].add_round(archive, series, round);
        }
        result
    }
}
