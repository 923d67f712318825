//! Assigns a novelty to every round, although it can be measured only in rounds with slices.

use std::sync::Arc;

use reticent_protocol::Round;
use serde::{Deserialize, Serialize};

/// The maximum distance to a measurement. Random sampling provides one about every 15 rounds.
const MAX_DISTANCE_ROUNDS: u64 = 30;

/// One round of a frame.
#[derive(Clone, Copy, Debug)]
pub struct NoveltySample<'a> {
    pub round: Round,
    pub predicted_class: Option<&'a Arc<str>>,
    pub measured: Option<f32>,
}

/// Nearest-neighbour interpolation over time, among rounds with the same predicted class.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NoveltyInterpolator {
    /// The round, predicted class and novelty of the last measurement.
    #[serde(rename = "latest")]
    last_measurement: Option<(Round, Option<Arc<str>>, f32)>,
}

impl NoveltyInterpolator {
    /// Returns a novelty for each round of `frame`: 0 if no measurement is in range.
    pub fn interpolate(&mut self, frame: &[NoveltySample]) -> Vec<f32> {
        let new_measurements = frame.iter().filter_map(|sample| {
            Some((sample.round, sample.predicted_class.cloned(), sample.measured?))
        });
        let mut measurements =
            Vec::from_iter(self.last_measurement.take().into_iter().chain(new_measurements));
        let novelties = Vec::from_iter(frame.iter().map(|sample| {
            let distance_to = |round: &Round| round.0.abs_diff(sample.round.0);
            let start = measurements
                .partition_point(|&(round, ..)| round + MAX_DISTANCE_ROUNDS < sample.round);
            measurements[start..]
                .iter()
                .take_while(|(round, ..)| distance_to(round) <= MAX_DISTANCE_ROUNDS)
                .filter(|(_, class, _)| class.as_ref() == sample.predicted_class)
                .min_by_key(|(round, ..)| distance_to(round))
                .map_or(0.0, |&(.., novelty)| novelty)
        }));
        self.last_measurement = measurements.pop();
        novelties
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn measurement_applies_to_nearby_rounds_of_same_class() {
        let (idle, running) = (Arc::from("idle"), Arc::from("running"));
        let build_sample = |round, class, measured| NoveltySample {
            round: Round(round),
            predicted_class: Some(class),
            measured,
        };
        let mut interpolator = NoveltyInterpolator::default();
        let first = [build_sample(0, &idle, None), build_sample(1, &idle, Some(2.0))];
        assert_eq!(interpolator.interpolate(&first), [2.0, 2.0]);
        let second = [(2, &running), (31, &idle), (32, &idle)]
            .map(|(round, class)| build_sample(round, class, None));
        assert_eq!(interpolator.interpolate(&second), [0.0, 2.0, 0.0]);
    }
}
