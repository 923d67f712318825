//! The history of the live metrics, downsampled to a bounded number of points.

use reticent_fusion::Status;
use reticent_protocol::Round;
use serde::{Deserialize, Serialize};

use crate::storage::Store;

const STORAGE_KEY: &str = "trend";
const MAX_POINTS: usize = 240;
/// The minimum number of scored rounds between two points. Fewer would show only noise.
const MIN_STEP: u64 = 20;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Trend {
    #[serde(rename = "points")]
    points: Vec<TrendPoint>,
    /// The number of scored rounds between two points. Each downsampling doubles it.
    #[serde(rename = "step")]
    step: u64,
}

/// Cumulative means over the predictions that had been scored at `round`. The mean between any two
/// points can be computed from them, so downsampling introduces no error.
///
/// The keys are both the stored format and the JSON of `GET /trend`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TrendPoint {
    #[serde(rename = "round")]
    round: Round,
    #[serde(rename = "scored")]
    scored_count: u64,
    #[serde(rename = "accuracy")]
    accuracy: Option<f64>,
    #[serde(rename = "confidence")]
    confidence: Option<f64>,
    #[serde(rename = "ece")]
    calibration_error: Option<f64>,
    #[serde(rename = "mae")]
    mean_absolute_error: Option<f64>,
    #[serde(rename = "coverage_90")]
    interval_coverage: Option<f64>,
}

impl TrendPoint {
    /// Returns `None` if the metrics are unknown because the labels are not a random sample.
    pub fn from_status(round: Round, status: &Status) -> Option<Self> {
        (!status.labels_are_selective).then_some(TrendPoint {
            round,
            scored_count: status.scored,
            accuracy: status.live_accuracy,
            confidence: status.live_confidence,
            calibration_error: status.live_ece,
            mean_absolute_error: status.live_mae,
            interval_coverage: status.live_coverage_90,
        })
    }
}

impl Trend {
    pub fn load(store: &Store) -> Self {
        store.load_value(STORAGE_KEY).unwrap_or_default()
    }

    pub fn save(&self, store: &Store) {
        store.save_value(STORAGE_KEY, self);
    }

    pub fn points(&self) -> &[TrendPoint] {
        &self.points
    }

    /// Appends `point` if it is at least one step after the last point, and returns whether it did.
    pub fn record_point(&mut self, point: TrendPoint) -> bool {
        let step = self.step.max(MIN_STEP);
        if point.scored_count < self.points.last().map_or(0, |last| last.scored_count) + step {
            return false;
        }
        self.points.push(point);
        if self.points.len() > MAX_POINTS {
            self.points = self.points.drain(..).step_by(2).collect();
            self.step = 2 * step;
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use reticent_fixtures::{Selector, assert_round_trip};

    use super::*;

    #[test]
    fn format_1_round_trips() {
        assert_round_trip::<Trend>(Selector::Part(STORAGE_KEY));
    }

    #[test]
    fn points_stay_bounded_and_evenly_spaced() {
        let mut trend = Trend::default();
        for scored_count in 0..1_000_000 {
            trend.record_point(TrendPoint { scored_count, ..TrendPoint::default() });
        }
        let counts = Vec::from_iter(trend.points.iter().map(|point| point.scored_count));
        assert!((MAX_POINTS / 2..=MAX_POINTS).contains(&counts.len()));
        assert!(counts[0] == MIN_STEP && counts.last() > Some(&990_000));
        assert!(counts.windows(2).all(|pair| pair[1] - pair[0] == trend.step));
    }
}
