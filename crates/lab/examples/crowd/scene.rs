//! The simulated scene of each fleet, and the description of a run.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use reticent_protocol::{Name, Round};
use serde::Deserialize;

/// The rounds between two changes of class.
pub const SPAN_ROUNDS: u64 = 40;

/// The JSON that a benchmark passes on standard input.
#[derive(Deserialize)]
pub struct Workload {
    pub broker: String,
    /// Has the directory `FLEET/DEVICE` of each device.
    pub boards: PathBuf,
    /// The directory of an application of all fleets.
    pub application: PathBuf,
    pub fleets: Vec<Name>,
    /// The mean of each device's features, in each class. The noise has unit variance.
    pub centres: BTreeMap<Name, Vec<Vec<f32>>>,
    pub period_milliseconds: u64,
    /// One span in this many is labelled.
    pub label_interval: u64,
    pub seconds: u64,
}

impl Workload {
    pub fn period(&self) -> Duration {
        Duration::from_millis(self.period_milliseconds)
    }

    pub fn to_start_time(&self, round: Round) -> Duration {
        Duration::from_millis(self.period_milliseconds * round.0)
    }

    pub fn to_round(&self, time: Duration) -> Round {
        Round::from_time(time, self.period())
    }

    /// Returns the number of the span that contains `round`, and the position of `round` in it. The
    /// spans of different fleets start at different rounds.
    pub fn locate_round(&self, fleet_index: usize, round: Round) -> (u64, u64) {
        let shifted_round = round.0 + 7 * fleet_index as u64;
        (shifted_round / SPAN_ROUNDS, shifted_round % SPAN_ROUNDS)
    }

    pub fn compute_class(&self, fleet_index: usize, round: Round) -> usize {
        let seed = self.locate_round(fleet_index, round).0 ^ (fleet_index as u64) << 48;
        let class_count = self.centres.values().next().map_or(1, Vec::len);
        Xoshiro256PlusPlus::seed_from_u64(seed).random_range(0..class_count)
    }
}
