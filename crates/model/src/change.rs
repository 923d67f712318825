//! Ranks the distance between consecutive slices among the recent distances.

use std::collections::VecDeque;

/// The number of recent distances that a new one is ranked among.
const WINDOW_LENGTH: usize = 400;
/// The ranks above which the change level increases by one.
const LEVEL_THRESHOLDS: [f32; 3] = [0.75, 0.9, 0.97];

/// Tracks one device's scaled slices.
#[derive(Clone, Debug, Default)]
pub struct ChangeMeter {
    previous: Vec<f32>,
    distances: VecDeque<f32>,
}

impl ChangeMeter {
    /// Returns the fraction of recent distances that are shorter than the distance to `scaled`.
    pub fn rank(&mut self, scaled: &[f32]) -> f32 {
        let distance: f32 = scaled.iter().zip(&self.previous).map(|(a, b)| (a - b).powi(2)).sum();
        scaled.clone_into(&mut self.previous);
        if self.distances.len() == WINDOW_LENGTH {
            self.distances.pop_front();
        }
        self.distances.push_back(distance);
        self.distances.iter().filter(|&&other| other < distance).count() as f32
            / self.distances.len() as f32
    }

    /// Converts `rank` to a verdict's change level, from 0 to 3.
    pub fn quantise_rank(rank: f32) -> u8 {
        LEVEL_THRESHOLDS.iter().filter(|&&level| rank > level).count() as u8
    }
}
