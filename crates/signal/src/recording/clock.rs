//! Puts the rows of one series in time order, and corrects or rejects the faults of its clock.
//!
//! Sorting alone would interleave two runs whose times overlap. So each point where the time goes
//! back is classified first: the end of summer time, midnight, a restarted counter, a clock that
//! was set, or rows that are merely out of order.

use std::time::Duration;

use jiff::tz::{AmbiguousOffset, TimeZone};

use super::buffer::{RowBuffer, RowError, RowInfo};
use crate::duration::HumanDuration;
use crate::error::ErrorKind;
use crate::options::BackwardTime;
use crate::summary::{Note, RowCounter};
use crate::time::TimeKind;
use crate::time_column::{TimeColumn, from_nanos, to_nanos};

const SECOND: i64 = 1_000_000_000;
const HOUR: i64 = 3_600 * SECOND;
const DAY: i64 = 24 * HOUR;
/// A smaller step back is jitter, and the rows are sorted.
const MIN_CLOCK_STEP: i64 = 2 * SECOND;
/// A row is an outlier if it is this far from the median, and 10 interquartile ranges too.
const MIN_OUTLIER_DISTANCE: u64 = 5 * 365 * DAY.cast_unsigned();

pub(super) struct ClockCorrector {
    kind: TimeKind,
    is_dated: bool,
    zone: TimeZone,
    action: Option<BackwardTime>,
    /// The total shift from restarts and midnights so far. It must be added to each new row's time.
    pub offset: i64,
    is_reversed: bool,
    outliers: RowCounter,
    max_outlier_distance: u64,
    restarts: RowCounter,
    midnights: RowCounter,
    unordered: RowCounter,
}

impl ClockCorrector {
    pub fn new(column: Option<&TimeColumn>, action: Option<BackwardTime>) -> Self {
        Self {
            kind: column.map_or(TimeKind::Count, |column| column.kind),
            is_dated: column.is_some_and(|column| column.is_dated),
            zone: column.map_or(TimeZone::UTC, |column| column.format.zone.clone()),
            action,
            offset: 0,
            is_reversed: false,
            outliers: RowCounter::default(),
            max_outlier_distance: 0,
            restarts: RowCounter::default(),
            midnights: RowCounter::default(),
            unordered: RowCounter::default(),
        }
    }

    pub fn is_dated(&self) -> bool {
        self.is_dated
    }

    /// Corrects the times in `buffer`, removes outliers, and sorts the rows.
    pub fn order_rows(&mut self, buffer: &mut RowBuffer) -> Result<(), RowError> {
        if self.is_dated {
            self.remove_outliers(buffer);
        }
        let mut steps = StepCounts::new(&buffer.rows);
        if steps.backward == 0 && self.kind != TimeKind::Local {
            return Ok(());
        }
        if steps.backward > 2 * steps.forward {
            buffer.select(&Vec::from_iter((0..buffer.rows.len()).rev()));
            (steps.forward, steps.backward, self.is_reversed) =
                (steps.backward, steps.forward, true);
        }
        if steps.is_mostly_forward()
            || self.kind == TimeKind::TimeOfDay && steps.forward > 2 * steps.backward
        {
            let run_starts = self.correct_times(&mut buffer.rows);
            check_runs_are_disjoint(&buffer.rows, &run_starts)?;
        }
        let mut is_sorted = true;
        for [_, row] in
            buffer.rows.array_windows().filter(|[previous, row]| row.time < previous.time)
        {
            self.unordered.add(row.line.into());
            is_sorted = false;
        }
        if !is_sorted {
            let mut indexes = Vec::from_iter(0..buffer.rows.len());
            indexes.sort_by_key(|&index| buffer.rows[index].time);
            buffer.select(&indexes);
        }
        Ok(())
    }

    /// Removes the rows that are years from the rest, such as those logged before a clock was set.
    fn remove_outliers(&mut self, buffer: &mut RowBuffer) {
        let times = buffer.rows.iter().map(|row| row.time);
        let (min, max) = times
            .clone()
            .fold((i64::MAX, i64::MIN), |(min, max), time| (min.min(time), max.max(time)));
        if buffer.rows.is_empty() || max.abs_diff(min) <= MIN_OUTLIER_DISTANCE {
            return;
        }
        let mut times = Vec::from_iter(times);
        times.sort_unstable();
        let [lower, median, upper] = [1, 2, 3].map(|quarter| times[quarter * times.len() / 4]);
        let max_distance = MIN_OUTLIER_DISTANCE.max(upper.abs_diff(lower).saturating_mul(10));
        let mut inliers = Vec::new();
        for (index, row) in buffer.rows.iter().enumerate() {
            match row.time.abs_diff(median) {
                distance if distance <= max_distance => inliers.push(index),
                distance => {
                    self.outliers.add(row.line.into());
                    self.max_outlier_distance = self.max_outlier_distance.max(distance);
                }
            }
        }
        buffer.select(&inliers);
    }

    /// Corrects each backward step that has a known cause. Returns the indexes of the other steps.
    fn correct_times(&mut self, rows: &mut [RowInfo]) -> Vec<usize> {
        let typical_step = compute_median_step(rows);
        let (mut shift, mut unexplained) = (0_i64, Vec::new());
        for index in 1..rows.len() {
            let (previous, time) = (rows[index - 1].time, rows[index].time.saturating_add(shift));
            rows[index].time = time;
            let (step_back, line) = (previous.saturating_sub(time), rows[index].line.into());
            // With hourly rows, the end of summer time repeats one time and never goes back.
            let is_repeat = step_back >= MIN_CLOCK_STEP || step_back == 0 && typical_step >= HOUR;
            if is_repeat
                && let Some(later) =
                    self.find_second_occurrence(time).filter(|&later| later >= previous)
            {
                rows[index].time = later;
                continue;
            }
            if step_back <= 0 {
                continue;
            }
            // One misplaced row is not a step: its neighbours on both sides stay in order.
            let next = rows.get(index + 1).map(|next| next.time.saturating_add(shift));
            let is_step = next.map_or(!self.is_dated, |next| next <= previous)
                && index.checked_sub(2).is_none_or(|before| time <= rows[before].time);
            let is_restart = !self.is_dated && step_back > time.saturating_sub(self.offset);
            let correction = match self.action {
                _ if self.kind == TimeKind::TimeOfDay && step_back > DAY / 2 => {
                    self.midnights.add(line);
                    DAY
                }
                Some(BackwardTime::Sort) => continue,
                _ if !is_step => continue,
                None if !is_restart => {
                    unexplained.extend((step_back >= MIN_CLOCK_STEP).then_some(index));
                    continue;
                }
                _ => {
                    self.restarts.add(line);
                    step_back.saturating_add(typical_step)
                }
            };
            rows[index].time = time.saturating_add(correction);
            shift = shift.saturating_add(correction);
            self.offset = self.offset.saturating_add(correction);
        }
        unexplained
    }

    /// Returns the later time that has the same local time as `time`, if summer time ends there.
    fn find_second_occurrence(&self, time: i64) -> Option<i64> {
        let ambiguous = self.zone.to_ambiguous_timestamp(self.zone.to_datetime(from_nanos(time)));
        let is_repeated = matches!(ambiguous.offset(), AmbiguousOffset::Fold { .. });
        ambiguous.later().ok().map(to_nanos).filter(|_| is_repeated && self.kind == TimeKind::Local)
    }

    pub fn list_notes(&self) -> impl Iterator<Item = Note> {
        let years = self.max_outlier_distance / (365 * DAY).cast_unsigned();
        let restart = "the clock restarts, and the later rows follow the earlier ones with no gap; \
                       otherwise pass --backward-time sort";
        let notes = [
            self.outliers
                .describe(&format!("the time is {years} years from the rest"))
                .map(Note::LeftOut),
            self.is_reversed
                .then(|| Note::Assumed("the rows are newest first, and were reversed".into())),
            self.restarts.describe(restart).map(Note::Assumed),
            self.midnights.describe("the time of day passes midnight").map(Note::Assumed),
            self.unordered
                .describe("the row is out of order, and was sorted by time")
                .map(Note::Assumed),
        ];
        notes.into_iter().flatten()
    }
}

/// The numbers of adjacent rows between which the time increases and decreases.
pub(super) struct StepCounts {
    forward: usize,
    backward: usize,
}

impl StepCounts {
    pub fn new(rows: &[RowInfo]) -> Self {
        let mut counts = Self { forward: 0, backward: 0 };
        for [previous, row] in rows.array_windows() {
            counts.forward += usize::from(row.time > previous.time);
            counts.backward += usize::from(row.time < previous.time);
        }
        counts
    }

    /// False for rows that are shuffled or newest first.
    pub fn is_mostly_forward(&self) -> bool {
        self.forward >= 4 * self.backward
    }
}

/// Returns the median of the positive steps between `rows`, or a second if there is none.
fn compute_median_step(rows: &[RowInfo]) -> i64 {
    let steps = rows.array_windows().map(|[previous, row]| row.time.saturating_sub(previous.time));
    let mut steps = Vec::from_iter(steps.filter(|&step| step > 0));
    let middle = steps.len() / 2;
    if steps.is_empty() { SECOND } else { *steps.select_nth_unstable(middle).1 }
}

/// Splits `rows` into runs at `run_starts`, and fails if two runs overlap in time. Disjoint runs
/// are files that were concatenated in the wrong order, and sorting is safe.
fn check_runs_are_disjoint(rows: &[RowInfo], run_starts: &[usize]) -> Result<(), RowError> {
    let bounds = [&[0], run_starts, &[rows.len()]].concat();
    let mut runs = Vec::from_iter(bounds.array_windows().map(|&[start, end]| start..end));
    runs.sort_by_key(|run| rows.get(run.start).map(|row| row.time));
    let mut pairs = runs.array_windows();
    let Some([first, second]) =
        pairs.find(|[first, second]| rows[second.start].time < rows[first.end - 1].time)
    else {
        return Ok(());
    };
    let index = first.start.max(second.start);
    let step_back = Duration::from_nanos(rows[index - 1].time.abs_diff(rows[index].time));
    Err(RowError::new(rows[index], ErrorKind::ClockStep(HumanDuration(step_back))))
}
