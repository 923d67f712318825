//! The rounds that were recorded after a reboot, before the fleet time was known.
//!
//! They get provisional numbers, one range per boot. Synchronisation dates the range of the current
//! boot exactly. An earlier boot's clock is gone, so its range keeps its numbers, and moves back
//! only as far as is needed to precede the next range.

use std::ops::Range;

use reticent_protocol::Round;

use crate::snapshot::v1::UnsyncedRangeRecord;

/// Renumbers the slices in `rounds`, and the frames in `sequences`, by `round_count`.
#[derive(Clone, Debug, PartialEq)]
pub struct Shift {
    pub rounds: Range<Round>,
    pub sequences: Range<u64>,
    pub round_count: i64,
}

/// The result of a synchronisation.
#[derive(Debug, PartialEq)]
pub struct Renumbering {
    /// To be applied in order, after the open report has been enqueued.
    pub shifts: Vec<Shift>,
    pub next_round: Round,
}

/// One range per boot, oldest first. A range ends at the `previous_end` of its successor, and the
/// last one at the device's next round.
#[derive(Debug, Default)]
pub struct UnsyncedRanges(Vec<UnsyncedRangeRecord>);

impl UnsyncedRanges {
    pub fn restore(records: impl IntoIterator<Item = UnsyncedRangeRecord>) -> Self {
        UnsyncedRanges(records.into_iter().collect())
    }

    pub fn records(&self) -> &[UnsyncedRangeRecord] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Deletes the last range if it holds no round. Returns the first unused round.
    pub fn pop_unused(&mut self, next_round: Round) -> Round {
        let unused = self.0.pop_if(|range| range.first_round == next_round);
        unused.map_or(next_round, |range| range.previous_end)
    }

    pub fn push_range(&mut self, previous_end: Round, first_round: Round, first_sequence: u64) {
        self.0.push(UnsyncedRangeRecord { previous_end, first_round, first_sequence });
    }

    /// The number of rounds between the ranges, which is the assumed downtime.
    pub fn count_skipped_rounds(&self) -> u64 {
        self.0.iter().map(|range| range.first_round.since(range.previous_end)).sum()
    }

    /// Assigns final numbers, given that the last range is off by `round_count`. No two rounds get
    /// the same number, and their order is preserved.
    pub fn resolve(self, round_count: i64, next_round: Round) -> Renumbering {
        let mut shifts: Vec<Shift> = Vec::new();
        let (mut end, mut end_sequence) = (next_round, u64::MAX);
        for range in self.0.iter().rev() {
            let round_count = shifts.last().map_or(round_count, |later| {
                let later_start = later.rounds.start.saturating_add_signed(later.round_count);
                -(end.since(later_start) as i64)
            });
            let sequences = range.first_sequence..end_sequence;
            shifts.push(Shift { rounds: range.first_round..end, sequences, round_count });
            (end, end_sequence) = (range.previous_end, range.first_sequence);
        }
        shifts.reverse();
        shifts.retain(|shift| !shift.rounds.is_empty());
        // `end` is now the end of the synchronised rounds, which no range may overlap.
        for shift in &mut shifts {
            shift.round_count = shift.round_count.max(-(shift.rounds.start.since(end) as i64));
            end = shift.rounds.end.saturating_add_signed(shift.round_count);
        }
        shifts.retain(|shift| shift.round_count != 0);
        Renumbering { shifts, next_round: end }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Resolves the ranges 200..210 and 300..305, which follow synchronised rounds up to 100.
    fn resolve_two_ranges(round_count: i64) -> (Vec<(u64, i64)>, u64) {
        let mut ranges = UnsyncedRanges::default();
        ranges.push_range(Round(100), Round(200), 0);
        ranges.push_range(Round(210), Round(300), 0);
        let Renumbering { shifts, next_round } = ranges.resolve(round_count, Round(305));
        let shifts = shifts.iter().map(|shift| (shift.rounds.start.0, shift.round_count));
        (shifts.collect(), next_round.0)
    }

    #[test]
    fn earlier_range_moves_only_to_avoid_overlap() {
        assert_eq!(resolve_two_ranges(0), (vec![], 305));
        assert_eq!(resolve_two_ranges(50), (vec![(300, 50)], 355));
        assert_eq!(resolve_two_ranges(-90), (vec![(300, -90)], 215));
        assert_eq!(resolve_two_ranges(-95), (vec![(200, -5), (300, -95)], 210));
    }

    #[test]
    fn ranges_never_overlap_synchronised_rounds() {
        assert_eq!(resolve_two_ranges(-1_000), (vec![(200, -100), (300, -190)], 115));
    }
}
