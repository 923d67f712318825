//! The send rule of `adaptive`: report when the slice that the coordinator holds has become
//! misleading.
//!
//! A change is due `frame_rounds` rounds after it happened. The rounds in between confirm it, and
//! travel in the same message.

use std::collections::VecDeque;
use std::ops::Range;

use reticent_protocol::{FrameBody, FrameFlags, Round, RoundTiming, Slice};

/// The rounds that must confirm a change: their mean, and most of them.
const CONFIRMATION_ROUNDS: usize = 4;
/// A mean that is this many thresholds from the held slice confirms a change by itself.
const DECISIVE_DISTANCE: f32 = 30.0;
/// A report has another slice where a round is this many thresholds from the preceding ones' mean.
const SPLIT_DISTANCE: f32 = 2.5;

/// Returns the distance between two slices, in units of the gate's threshold.
pub trait Distance: FnMut(&[f32], &[f32]) -> f32 {}
impl<F: FnMut(&[f32], &[f32]) -> f32> Distance for F {}

/// One round's values, all NaN if it had no reading.
#[derive(Debug)]
pub struct Reading {
    pub values: Vec<f32>,
    /// Whether it is reported even if it is near the held slice, or later rounds do not confirm it.
    pub is_forced: bool,
}

/// The rounds that can still be reported in time, and what the coordinator has for them otherwise.
#[derive(Debug, Default)]
pub struct Holder {
    window: VecDeque<Reading>,
    /// The round of the first reading in `window`.
    first_round: Round,
    /// `None` if the coordinator may not have a slice.
    held: Option<Vec<f32>>,
    last_reported_round: Round,
}

impl Holder {
    /// The round that continues the window.
    pub fn next_round(&self) -> Round {
        self.first_round + self.window.len() as u64
    }

    /// Appends the `reading` of `round`. Follow with [`poll_report`](Self::poll_report).
    pub fn push_reading(&mut self, round: Round, reading: Reading) {
        if round != self.next_round() {
            *self = Holder { first_round: round, ..Holder::default() };
        }
        self.window.push_back(reading);
    }

    /// Makes the next full window due.
    pub fn forget_held_slice(&mut self) {
        self.held = None;
    }

    /// Decides on the oldest round of a full window: reports the window with up to `max_slices`
    /// slices, or leaves that round to the held slice.
    pub fn poll_report(
        &mut self,
        timing: &RoundTiming,
        max_slices: usize,
        distance: &mut impl Distance,
    ) -> Option<FrameBody> {
        if self.window.len() < timing.frame_rounds as usize {
            return None;
        }
        let is_heartbeat_due =
            self.next_round().since(self.last_reported_round) > timing.heartbeat_rounds.into();
        if is_heartbeat_due || (max_slices > 0 && self.is_misleading(distance)) {
            let starts = self.find_segments(self.window.len(), max_slices, distance);
            return Some(self.take_report(starts, self.window.len()));
        }
        self.window.pop_front();
        self.first_round = self.first_round + 1;
        None
    }

    /// Reports the window through `last_round` now, with that round's own slice.
    pub fn flush_through(
        &mut self,
        last_round: Round,
        max_slices: usize,
        distance: &mut impl Distance,
    ) -> Option<FrameBody> {
        let last_index = last_round.0.checked_sub(self.first_round.0)? as usize;
        self.window.get(last_index)?;
        let mut starts = self.find_segments(last_index, max_slices.saturating_sub(1), distance);
        starts.extend((max_slices > 0).then_some(last_index));
        Some(self.take_report(starts, last_index + 1))
    }

    fn is_misleading(&self, distance: &mut impl Distance) -> bool {
        let (Some(held), Some(oldest)) = (&self.held, self.window.front()) else { return true };
        oldest.is_forced
            || (distance(&oldest.values, held) > 1.0 && self.is_confirmed(held, distance))
    }

    /// Whether the change from `held` to the oldest reading lasts.
    fn is_confirmed(&self, held: &[f32], distance: &mut impl Distance) -> bool {
        let count = self.window.len().min(CONFIRMATION_ROUNDS);
        let mean_distance = distance(&self.compute_mean(0..count), held);
        let is_changed = |reading: &&Reading| distance(&reading.values, held) > 1.0;
        let later_changes = self.window.range(1..count).filter(is_changed);
        mean_distance > DECISIVE_DISTANCE
            || (mean_distance > 1.0 && later_changes.count() >= count / 2)
    }

    /// Divides the first `count` readings into up to `max_count` runs of similar ones, and returns
    /// the index at which each starts.
    fn find_segments(
        &self,
        count: usize,
        max_count: usize,
        distance: &mut impl Distance,
    ) -> Vec<usize> {
        let mut starts = Vec::new();
        for (index, reading) in self.window.iter().enumerate().take(count) {
            let is_new = |&start: &usize| {
                distance(&reading.values, &self.compute_mean(start..index)) > SPLIT_DISTANCE
            };
            if starts.len() < max_count && starts.last().is_none_or(is_new) {
                starts.push(index);
            }
        }
        starts
    }

    /// Removes `count` readings, and reports the mean of each segment that `starts` begins.
    fn take_report(&mut self, starts: Vec<usize>, count: usize) -> FrameBody {
        let ends = starts.iter().skip(1).copied().chain([count]);
        let mut slices = Vec::new();
        for (&start, end) in starts.iter().zip(ends) {
            let mean = self.held.insert(self.compute_mean(start..end));
            slices.push((self.first_round + start as u64, Slice::Exact(mean.clone())));
        }
        self.window.drain(..count);
        self.last_reported_round = self.first_round + (count as u64 - 1);
        self.first_round = self.last_reported_round + 1;
        FrameBody {
            version: None,
            last_round: self.last_reported_round,
            flags: FrameFlags { holds_slices: true, ..FrameFlags::default() },
            verdicts: vec![None; count],
            slices,
        }
    }

    /// Returns each feature's mean over the readings `indices` that have it, or NaN if none does.
    fn compute_mean(&self, indices: Range<usize>) -> Vec<f32> {
        let compute_feature = |feature: usize| {
            let values = self.window.range(indices.clone()).map(|reading| reading.values[feature]);
            let known = values.filter(|value| !value.is_nan()).map(f64::from);
            (known.clone().sum::<f64>() / known.count() as f64) as f32
        };
        (0..self.window[0].values.len()).map(compute_feature).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const TIMING: RoundTiming =
        RoundTiming { period: Duration::from_secs(1), frame_rounds: 4, heartbeat_rounds: 20 };

    fn compute_distance(left: &[f32], right: &[f32]) -> f32 {
        (left[0] - right[0]).abs()
    }

    /// Returns the round and the value of each slice.
    fn list_slices(report: FrameBody) -> Vec<(u64, f32)> {
        let unpack = |(round, slice): (Round, Slice)| match slice {
            Slice::Exact(values) => (round.0, values[0]),
            Slice::Levels(_) => panic!("expected Slice::Exact"),
        };
        report.slices.into_iter().map(unpack).collect()
    }

    /// Returns the last round and the slices of each report after the first, which holds 0.
    fn run_holder(values: &[f32], max_slices: usize) -> Vec<(u64, Vec<(u64, f32)>)> {
        let mut holder = Holder::default();
        let reports = (0..).zip([0.0; 4].iter().chain(values)).filter_map(|(round, &value)| {
            holder.push_reading(Round(round), Reading { values: vec![value], is_forced: false });
            let max_slices = if round < 4 { 1 } else { max_slices };
            holder.poll_report(&TIMING, max_slices, &mut compute_distance)
        });
        reports.skip(1).map(|report| (report.last_round.0, list_slices(report))).collect()
    }

    #[test]
    fn change_costs_one_report_with_the_mean_of_its_window() {
        let reports = run_holder(&[0.0, 5.0, 5.5, 4.5, 5.0, 5.0, 5.0, 5.0, 5.0], 4);
        assert_eq!(reports, [(8, vec![(5, 5.0)])]);
    }

    #[test]
    fn unconfirmed_change_is_not_reported() {
        assert_eq!(run_holder(&[0.0, 3.0, 0.0, 0.0, 0.0, 0.0], 4), []);
    }

    #[test]
    fn change_in_half_of_the_window_is_reported_only_if_it_is_large() {
        assert_eq!(run_holder(&[5.0, 5.0, 0.0, 0.0, 0.0, 0.0], 4), []);
        assert_eq!(run_holder(&[90.0, 90.0, 0.0, 0.0], 4), [(7, vec![(4, 90.0), (6, 0.0)])]);
    }

    #[test]
    fn window_is_split_within_the_budget() {
        let values = [10.0, 20.0, 30.0, 40.0];
        assert_eq!(run_holder(&values, 4)[0].1, [(4, 10.0), (5, 20.0), (6, 30.0), (7, 40.0)]);
        assert_eq!(run_holder(&values, 2)[0].1, [(4, 10.0), (5, 30.0)]);
        assert_eq!(run_holder(&values, 0), []);
    }

    #[test]
    fn heartbeat_is_sent_even_without_budget() {
        assert_eq!(run_holder(&[0.0; 40], 0), [(23, vec![]), (43, vec![])]);
    }

    #[test]
    fn flush_reports_the_last_round_alone() {
        let mut holder = Holder::default();
        for (round, value) in (0..).zip([1.0, 1.5, 1.0]) {
            holder.push_reading(Round(round), Reading { values: vec![value], is_forced: false });
        }
        assert_eq!(holder.flush_through(Round(3), 4, &mut compute_distance), None);
        let report = holder.flush_through(Round(2), 4, &mut compute_distance).unwrap();
        assert_eq!(list_slices(report), [(0, 1.25), (2, 1.0)]);
    }
}
