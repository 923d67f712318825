//! Calibrates confidences and intervals on the labels of published predictions.
//!
//! Each fit starts from the prior and reads the latest labelled predictions, so the result depends
//! on the labels in force, and not on their order or on earlier corrections.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use reticent_learn::{
    CalibrationFeatures, ConfidenceCalibrator, ConformalInterval, estimate_representativeness,
    is_mostly_confirmed,
};
use reticent_protocol::Round;

use crate::forecast::scored::ScoredPrediction;
use crate::plan::Plan;
use crate::prediction::Calibration;
use crate::snapshot::v1::CalibrationRecord;

/// Calibration is fresh while this many labelled predictions are younger than `MAX_AGE`.
const MIN_LABEL_COUNT: usize = 30;
const MAX_AGE: Duration = Duration::from_hours(7 * 24);
/// With long rounds, the maximum age is at least this many batches.
const MIN_AGE_BATCHES: u64 = 10;
/// The number of labelled predictions that a fit reads.
const MAX_PREDICTIONS: usize = 2_000;
/// Below this representativeness, the labelled rounds are not taken for a random sample.
const MIN_REPRESENTATIVENESS: f32 = 0.5;

/// Rounds with similar evidence. Each bucket has its own interval, so that a width that was
/// calibrated with the whole fleet is not used when half of it is absent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct CalibrationBucket {
    target_index: usize,
    has_most_slices: bool,
    /// The absent fraction of the fleet in thirds, rounded up.
    absent_thirds: u8,
}

impl CalibrationBucket {
    fn new(target_index: usize, features: &CalibrationFeatures) -> Self {
        CalibrationBucket {
            target_index,
            has_most_slices: features.slice_fraction > 0.5,
            absent_thirds: (3.0 * features.absent_fraction).ceil() as u8,
        }
    }
}

#[derive(Debug)]
pub struct Calibrator {
    confidence: ConfidenceCalibrator,
    intervals: BTreeMap<CalibrationBucket, ConformalInterval>,
    /// The latest `MIN_LABEL_COUNT` rounds that were calibrated on.
    recent_rounds: BTreeSet<Round>,
    /// The latest labelled predictions. They are not stored, but loaded again from `window`.
    predictions: BTreeMap<Round, ScoredPrediction>,
    /// The rounds that `predictions` are a sample of. Empty until the first prediction.
    window: Range<Round>,
    are_labels_selective: bool,
}

impl Calibrator {
    pub fn restore(record: CalibrationRecord) -> Self {
        let CalibrationRecord {
            confidence,
            intervals,
            recent_rounds,
            window,
            are_labels_selective,
        } = record;
        let restore_interval = |((target_index, has_most_slices, absent_thirds), interval)| {
            (CalibrationBucket { target_index, has_most_slices, absent_thirds }, interval)
        };
        let intervals = intervals.into_iter().map(restore_interval).collect();
        Calibrator {
            confidence,
            intervals,
            recent_rounds,
            predictions: BTreeMap::new(),
            window,
            are_labels_selective,
        }
    }

    pub fn snapshot(&self) -> CalibrationRecord {
        let intervals = self.intervals.iter().map(|(bucket, &interval)| {
            ((bucket.target_index, bucket.has_most_slices, bucket.absent_thirds), interval)
        });
        CalibrationRecord {
            confidence: self.confidence.clone(),
            intervals: intervals.collect(),
            recent_rounds: self.recent_rounds.clone(),
            window: self.window.clone(),
            are_labels_selective: self.are_labels_selective,
        }
    }

    pub fn calibrate_probabilities(
        &self,
        features: &CalibrationFeatures,
        probabilities: &mut [f32],
    ) {
        self.confidence.apply(features, probabilities);
    }

    /// Returns the half width of a target's 90% interval, in units of its predicted scale.
    pub fn find_half_width(&self, target_index: usize, features: &CalibrationFeatures) -> f32 {
        let interval = self.intervals.get(&CalibrationBucket::new(target_index, features));
        interval.copied().unwrap_or_default().half_width()
    }

    /// Returns the state of calibration for a prediction of `round`.
    pub fn check_freshness(&self, plan: &Plan, round: Round) -> Calibration {
        let min_age = MIN_AGE_BATCHES * u64::from(plan.batch_rounds);
        let max_age = plan.timing.round_at(MAX_AGE).0.max(min_age);
        match self.recent_rounds.iter().nth_back(MIN_LABEL_COUNT - 1) {
            None => Calibration::Absent,
            Some(&oldest) if round.since(oldest) > max_age => Calibration::Stale,
            Some(_) => Calibration::Fresh,
        }
    }

    pub fn window(&self) -> Range<Round> {
        self.window.clone()
    }

    pub fn predictions(&self) -> impl Iterator<Item = &ScoredPrediction> + Clone {
        self.predictions.values()
    }

    /// Whether the labelled rounds are few and mostly mistakes, and so not a random sample.
    pub fn are_labels_selective(&self) -> bool {
        self.are_labels_selective
    }

    /// Records that `round` was predicted.
    pub fn record_prediction(&mut self, round: Round) {
        if self.window.is_empty() {
            self.window.start = round;
        }
        self.window.end = round + 1;
    }

    /// Replaces the labelled prediction of `round`, or with `None` removes it.
    pub fn set_prediction(&mut self, round: Round, prediction: Option<ScoredPrediction>) {
        let Some(prediction) = prediction else {
            self.predictions.remove(&round);
            return;
        };
        self.predictions.insert(round, prediction);
        self.window.start = self.window.start.min(round);
        if self.predictions.len() > MAX_PREDICTIONS
            && let Some((oldest, _)) = self.predictions.pop_first()
        {
            self.window.start = oldest + 1;
        }
    }

    /// Discards the target errors so far and the intervals fitted to them, because they are in the
    /// scales of a model that has been replaced.
    pub fn reset_intervals(&mut self) {
        self.predictions.values_mut().for_each(|scored| scored.target_errors.clear());
        self.intervals.clear();
    }

    /// Measures how representative the labelled predictions are and, if `is_enabled`, fits the
    /// confidence and the intervals to them. Returns whether they represent all rounds.
    pub fn fit(&mut self, is_enabled: bool) -> bool {
        let outcomes = Vec::from_iter(self.predictions().map(|scored| scored.outcome));
        let representativeness = estimate_representativeness(self.window.start.0, &outcomes);
        let is_representative = representativeness >= MIN_REPRESENTATIVENESS;
        self.are_labels_selective = !is_representative && !is_mostly_confirmed(&outcomes);
        if is_enabled {
            self.fit_calibration(representativeness);
        }
        is_representative
    }

    fn fit_calibration(&mut self, representativeness: f32) {
        self.recent_rounds = self.predictions.keys().rev().take(MIN_LABEL_COUNT).copied().collect();
        let classified = self.predictions().filter(|scored| scored.class.is_some());
        let samples = Vec::from_iter(classified.map(|scored| (scored.outcome, scored.features)));
        self.confidence = ConfidenceCalibrator::fit(&samples, representativeness);
        self.intervals.clear();
        for scored in self.predictions.values() {
            for &(index, error) in &scored.target_errors {
                let bucket = CalibrationBucket::new(index, &scored.features);
                self.intervals.entry(bucket).or_default().update(error, representativeness);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use reticent_learn::Outcome;

    use super::*;
    use crate::test_support::build_plan;

    #[test]
    fn one_span_is_selective_only_if_it_corrects_the_model() {
        for is_correct in [false, true] {
            let mut calibrator = Calibrator::restore(CalibrationRecord::default());
            (0..1_000).map(Round).for_each(|round| calibrator.record_prediction(round));
            for round in 900..950 {
                let scored = ScoredPrediction {
                    outcome: Outcome { round, is_correct },
                    features: CalibrationFeatures::default(),
                    class: None,
                    target_errors: Vec::new(),
                };
                calibrator.set_prediction(Round(round), Some(scored));
            }
            assert!(!calibrator.fit(true));
            assert_eq!(calibrator.are_labels_selective(), !is_correct);
        }
    }

    #[test]
    fn freshness_depends_on_label_count_and_age() {
        let check = |label_count: u64, round: u64| {
            let recent_rounds = (0..label_count).map(Round).collect();
            Calibrator::restore(CalibrationRecord { recent_rounds, ..Default::default() })
                .check_freshness(&build_plan(), Round(round))
        };
        assert_eq!(check(29, 100), Calibration::Absent);
        assert_eq!(check(30, 7 * 86_400), Calibration::Fresh);
        assert_eq!(check(30, 7 * 86_400 + 1), Calibration::Stale);
    }
}
