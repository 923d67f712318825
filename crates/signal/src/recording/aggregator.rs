//! Streams the ordered rows of one series through the same [`Windows`] that a device uses.

use std::cmp::Reverse;
use std::time::Duration;

use reticent_protocol::Round;

use super::buffer::{MemoryUsage, RoundBuffer, RoundInfo, RowBuffer, RowError, RowInfo};
use super::schema::{Field, Role};
use crate::duration::HumanDuration;
use crate::error::ErrorKind;
use crate::limits::MAX_HELD_ROUNDS;
use crate::window::{Feature, WindowConfig, Windows};

pub(super) struct Aggregator {
    period: Duration,
    /// The start of round 0 in nanoseconds. As on a device, it is a multiple of `period`.
    origin: i64,
    fields: Windows,
    field_count: usize,
    /// The label, targets and split. They are separate, so that they never count as lost samples.
    outcomes: Windows,
    /// Whether the first outcome is a label that is decided by majority.
    has_majority_label: bool,
    /// The classes in the open round, in order of first occurrence.
    votes: Vec<Vote>,
    /// Whether any value is held with no maximum age.
    has_unlimited_age: bool,
    last_row: Option<RowInfo>,
    open_round: Round,
    open_row_count: usize,
    /// Whether a feature needs several readings, and no round has had more than one so far.
    is_undersampled: bool,
    output: RoundBuffer,
}

struct Vote {
    class: f64,
    count: usize,
}

impl Aggregator {
    pub fn new(roles: &[Role], fields: &[Field], period: Duration, first_time: i64) -> Self {
        let field_count = roles.partition_point(|role| matches!(role, Role::Field(_)));
        let build_config = |&role: &Role| {
            let (feature, max_age) = match role {
                Role::Field(index) => return fields[index].config.clone(),
                Role::Target { max_age: Duration::ZERO, .. } => (Feature::Mean, Duration::ZERO),
                Role::Label { max_age } | Role::Target { max_age, .. } => (Feature::Last, max_age),
                // A round with any test row is a test round, so that no test row is trained on.
                Role::Split => (Feature::Max, Duration::ZERO),
            };
            WindowConfig { features: vec![feature], max_age, rate: None }
        };
        let configs = Vec::from_iter(roles[..field_count].iter().map(build_config));
        let period_nanos = i64::try_from(period.as_nanos()).unwrap_or(i64::MAX);
        Self {
            period,
            origin: first_time.saturating_sub(first_time.rem_euclid(period_nanos)),
            has_unlimited_age: roles
                .iter()
                .map(build_config)
                .any(|config| config.max_age == WindowConfig::UNLIMITED_AGE),
            last_row: None,
            is_undersampled: configs.iter().any(WindowConfig::uses_all_samples),
            fields: Windows::new(period, configs),
            field_count,
            outcomes: Windows::new(period, roles[field_count..].iter().map(build_config)),
            has_majority_label: roles.contains(&Role::Label { max_age: Duration::ZERO }),
            votes: Vec::new(),
            open_round: Round(0),
            open_row_count: 0,
            output: RoundBuffer::default(),
        }
    }

    pub fn is_undersampled(&self) -> bool {
        self.is_undersampled
    }

    /// Adds the first `row_count` rows of `buffer`, which are in order of time.
    pub fn add_rows(
        &mut self,
        buffer: &RowBuffer,
        row_count: usize,
        usage: &mut MemoryUsage,
    ) -> Result<(), RowError> {
        let (origin, mut start) = (self.origin, 0);
        let to_elapsed = |time: i64| Duration::from_nanos(time.abs_diff(origin));
        while let Some(&first) = buffer.rows[..row_count].get(start) {
            let round = Round::from_time(to_elapsed(first.time), self.period);
            let late = || RowError::new(first, ErrorKind::LateRow);
            if first.time < origin || round < self.open_round {
                return Err(late());
            }
            self.advance_to(round, usage)?;
            let round_end = (round + 1).start_time(self.period);
            let later_rows = &buffer.rows[start + 1..row_count];
            let end =
                start + 1 + later_rows.partition_point(|row| to_elapsed(row.time) < round_end);
            let fields = self.fields.open_round(round.0).ok_or_else(late)?;
            let outcomes = self.outcomes.open_round(round.0).ok_or_else(late)?;
            for index in start..end {
                let time = to_elapsed(buffer.rows[index].time);
                let (field_values, outcome_values) =
                    buffer.row_values(index).split_at(self.field_count);
                fields.push(time, field_values);
                outcomes.push(time, outcome_values);
                if self.has_majority_label
                    && let Some(class) = outcome_values[0].number()
                {
                    match self.votes.iter_mut().find(|vote| vote.class == class) {
                        Some(vote) => vote.count += 1,
                        None => self.votes.push(Vote { class, count: 1 }),
                    }
                }
            }
            self.open_row_count += end - start;
            self.last_row = Some(buffer.rows[end - 1]);
            start = end;
        }
        Ok(())
    }

    /// Closes all rounds up to the one that contains `end_time`, and returns them.
    pub fn finish(
        &mut self,
        end_time: i64,
        usage: &mut MemoryUsage,
    ) -> Result<RoundBuffer, RowError> {
        let last_round =
            Round::from_time(Duration::from_nanos(end_time.abs_diff(self.origin)), self.period);
        self.advance_to(last_round + 1, usage)?;
        Ok(std::mem::take(&mut self.output))
    }

    /// Closes the rounds before `round`. One with no rows is output only while a value is held.
    fn advance_to(&mut self, round: Round, usage: &mut MemoryUsage) -> Result<(), RowError> {
        let gap = Round(round.since(self.open_round));
        if let Some(row) =
            self.last_row.filter(|_| self.has_unlimited_age && gap.0 > MAX_HELD_ROUNDS)
        {
            let duration = HumanDuration(gap.start_time(self.period));
            return Err(RowError::new(row, ErrorKind::HeldTooLong(duration)));
        }
        for closed in self.open_round.until(round) {
            let row_count = std::mem::take(&mut self.open_row_count);
            let (fields, mut outcomes) =
                (self.fields.close_round(closed.0), self.outcomes.close_round(closed.0));
            if row_count == 0 && !fields.has_values() && !outcomes.has_values() {
                break;
            }
            if let Some(majority) = self.votes.drain(..).min_by_key(|vote| Reverse(vote.count)) {
                outcomes.values[0] = majority.class as f32;
            }
            self.is_undersampled &= row_count < 2;
            usage.reserve(1, fields.values.len() + outcomes.values.len())?;
            let start = self
                .origin
                .saturating_add_unsigned(closed.start_time(self.period).as_nanos() as u64);
            let has_rows = row_count > 0;
            self.output.rounds.push(RoundInfo {
                start,
                has_rows,
                lost_samples: has_rows && fields.lost_samples,
            });
            self.output.values.extend(fields.values.into_iter().chain(outcomes.values));
        }
        self.open_round = round;
        Ok(())
    }
}
