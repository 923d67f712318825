//! Divides the range of a request into buckets that can be read in bounded time.

use std::ops::Range;

use reticent_protocol::Round;

use crate::storage::{Buckets, FAN_OUT};

pub const MAX_POINTS: u64 = 2_000;
/// The limit on the rows of single rounds that one request reads.
const MAX_ROUND_ROWS: u64 = 100_000;

/// Divides `rounds` into at most `max_points` buckets of at least `min_step` rounds.
///
/// Reading one round costs `rows_per_round`. If the rounds at the buckets' edges would cost too
/// much, the edges are moved to multiples of [`FAN_OUT`], where stored rollups start.
pub fn plan_buckets(
    mut rounds: Range<Round>,
    max_points: u64,
    min_step: u64,
    rows_per_round: u64,
) -> Buckets {
    let compute_step = |rounds: &Range<Round>| {
        let round_count = rounds.end.since(rounds.start).max(1);
        round_count.div_ceil(max_points).max(min_step.min(round_count))
    };
    let (round_count, mut step) = (rounds.end.since(rounds.start), compute_step(&rounds));
    let edge_round_count = round_count.min(round_count.div_ceil(step) * FAN_OUT);
    if edge_round_count * rows_per_round > MAX_ROUND_ROWS {
        rounds.start.0 -= rounds.start.0 % FAN_OUT;
        step = compute_step(&rounds).next_multiple_of(FAN_OUT);
    }
    Buckets { rounds, step }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_aligned_only_if_exact_edges_cost_too_much() {
        let plan = |max_points, min_step, rows_per_round| {
            let buckets =
                plan_buckets(Round(100)..Round(1_100), max_points, min_step, rows_per_round);
            (buckets.rounds.start.0, buckets.step, buckets.count())
        };
        assert_eq!(plan(500, 1, 3), (100, 2, 500));
        assert_eq!(plan(500, 8, 3), (100, 8, 125));
        assert_eq!(plan(500, u64::MAX, 1_000), (100, 1_000, 1));
        assert_eq!(plan(10, 1, 1_000), (96, 128, 8));
    }
}
