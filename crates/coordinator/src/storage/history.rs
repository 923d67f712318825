//! Range queries, which the API needs in addition to the lookups of an [`Archive`].

use std::ops::Range;

use reticent_fusion::{Archive, MemoryArchive, Prediction};
use reticent_protocol::Round;

use super::rollup::{Buckets, RollupSeries, Series};

/// The range of every possible round.
pub const ALL_ROUNDS: Range<Round> = Round(0)..Round(u64::MAX);

pub trait History: Archive {
    /// Aggregates the rounds of `series` in each of `buckets`.
    fn load_rollups(&self, series: Series, buckets: &Buckets) -> RollupSeries;

    /// Returns the first `limit` rounds in `rounds` that have evidence.
    fn list_recorded_rounds(&self, rounds: Range<Round>, limit: usize) -> Vec<Round>;

    /// Returns the newest `limit` predictions in `rounds`, newest first.
    fn load_latest_predictions(&self, rounds: Range<Round>, limit: usize) -> Vec<Prediction>;
}

/// These look up each round, so `rounds` must be bounded.
impl History for MemoryArchive {
    fn load_rollups(&self, series: Series, buckets: &Buckets) -> RollupSeries {
        RollupSeries::from_rounds(self, series, buckets)
    }

    fn list_recorded_rounds(&self, rounds: Range<Round>, limit: usize) -> Vec<Round> {
        let has_evidence = |&round: &Round| !self.load_evidence(round).is_empty();
        rounds.start.until(rounds.end).filter(has_evidence).take(limit).collect()
    }

    fn load_latest_predictions(&self, rounds: Range<Round>, limit: usize) -> Vec<Prediction> {
        let records =
            rounds.start.until(rounds.end).rev().filter_map(|round| self.load_prediction(round));
        records.map(|record| record.prediction).take(limit).collect()
    }
}
