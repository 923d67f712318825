//! The rows of one set of columns on one clock, and their aggregation into rounds.
//!
//! A wide file is one series, and so are several files with the same columns. A long table has one
//! series per key.

use std::time::Duration;

use super::aggregator::Aggregator;
use super::buffer::{MemoryUsage, RoundBuffer, RoundInfo, RowBuffer, RowError, RowInfo};
use super::clock::{ClockCorrector, StepCounts};
use super::schema::{Role, Schema};
use super::sentinel::find_sentinels;
use crate::error::ErrorKind;
use crate::summary::Note;
use crate::table::Split;
use crate::value::Value;

/// While streaming, this many rows stay buffered, so that a slightly late row can be sorted in.
const REORDER_ROWS: usize = 4_096;

pub(super) struct Series {
    /// The file or key, for notes. It is empty if the recording has only one series.
    pub name: String,
    /// The role of each value in a row, in ascending order.
    pub roles: Vec<Role>,
    pub buffer: RowBuffer,
    pub clock: ClockCorrector,
    /// Created by the first flush.
    aggregator: Option<Aggregator>,
    /// Each suspected sentinel, with the role of its column.
    pub sentinels: Vec<(f64, Role)>,
}

impl Series {
    pub fn new(name: String, roles: Vec<Role>, clock: ClockCorrector) -> Self {
        Self {
            name,
            buffer: RowBuffer::new(roles.len()),
            roles,
            clock,
            aggregator: None,
            sentinels: Vec::new(),
        }
    }

    #[inline]
    pub fn push(&mut self, row: RowInfo, values: &[Value]) {
        self.buffer.rows.push(RowInfo { time: row.time.saturating_add(self.clock.offset), ..row });
        self.buffer.values.extend_from_slice(values);
    }

    /// Sorts the buffered rows. On the first block of rows, it also looks for sentinels.
    pub fn order_rows(&mut self, usage: &mut MemoryUsage) -> Result<(), RowError> {
        let row_count = self.buffer.rows.len();
        self.clock.order_rows(&mut self.buffer)?;
        usage.release(row_count - self.buffer.rows.len(), self.buffer.width);
        if self.aggregator.is_none() {
            // The sample bounds the cost for very wide tables.
            let stride = self.buffer.width * self.buffer.values.len().div_ceil(1 << 21).max(1);
            let numeric = self
                .roles
                .iter()
                .enumerate()
                .filter(|(_, role)| matches!(role, Role::Field(_) | Role::Target { .. }));
            self.sentinels = Vec::from_iter(numeric.flat_map(|(column, &role)| {
                let values = self.buffer.values.iter().copied().skip(column).step_by(stride);
                find_sentinels(values).into_iter().map(move |sentinel| (sentinel, role))
            }));
        }
        Ok(())
    }

    /// Aggregates all but the latest rows, unless they are not in ascending order of time.
    pub fn stream_rows(
        &mut self,
        period: Duration,
        schema: &Schema,
        usage: &mut MemoryUsage,
    ) -> Result<(), RowError> {
        if self.buffer.rows.len() > REORDER_ROWS
            && StepCounts::new(&self.buffer.rows).is_mostly_forward()
        {
            self.order_rows(usage)?;
            self.aggregate_rows(
                self.buffer.rows.len().saturating_sub(REORDER_ROWS),
                period,
                schema,
                usage,
            )?;
        }
        Ok(())
    }

    fn aggregate_rows(
        &mut self,
        row_count: usize,
        period: Duration,
        schema: &Schema,
        usage: &mut MemoryUsage,
    ) -> Result<(), RowError> {
        let Some(first) = self.buffer.rows.first() else { return Ok(()) };
        usage.release(row_count, self.buffer.width);
        let aggregator = self.aggregator.get_or_insert_with(|| {
            Aggregator::new(&self.roles, &schema.fields, period, first.time)
        });
        aggregator.add_rows(&self.buffer, row_count, usage)?;
        self.buffer.remove_first(row_count);
        Ok(())
    }

    /// Aggregates the remaining rows, which must be ordered, and holds values until `end_time`.
    pub fn finish_aggregated(
        &mut self,
        period: Duration,
        end_time: i64,
        schema: &Schema,
        usage: &mut MemoryUsage,
    ) -> Result<RoundBuffer, RowError> {
        self.aggregate_rows(self.buffer.rows.len(), period, schema, usage)?;
        self.buffer = RowBuffer::new(self.buffer.width);
        self.aggregator
            .as_mut()
            .map_or(Ok(RoundBuffer::default()), |aggregator| aggregator.finish(end_time, usage))
    }

    /// Converts each row to a round. The rows must be ordered.
    pub fn finish_unaggregated(&mut self) -> Result<RoundBuffer, RowError> {
        let RowBuffer { rows, values, .. } =
            std::mem::replace(&mut self.buffer, RowBuffer::new(self.roles.len()));
        if let Some([first, second]) =
            rows.array_windows().find(|[first, second]| first.time == second.time)
        {
            return Err(RowError::new(*second, ErrorKind::DuplicateTime(first.line.into())));
        }
        let rounds = rows.iter().map(|row| RoundInfo {
            start: row.time,
            has_rows: true,
            lost_samples: false,
        });
        let values =
            values.iter().map(|value| value.number().map_or(f32::NAN, |number| number as f32));
        Ok(RoundBuffer { rounds: rounds.collect(), values: values.collect() })
    }

    /// Returns the times of the buffered rows that are not for testing.
    pub fn list_training_times(&self) -> Vec<i64> {
        let rows = &self.buffer.rows;
        let get_split = |index: usize| match self.roles.last() {
            Some(Role::Split) => self.buffer.row_values(index)[self.roles.len() - 1]
                .number()
                .map(|split| Split::ALL[split as usize]),
            _ => Some(Split::from_rank(index, rows.len())),
        };
        (0..rows.len())
            .filter(|&index| get_split(index) != Some(Split::Test))
            .map(|index| rows[index].time)
            .collect()
    }

    pub fn list_notes(&self) -> impl Iterator<Item = Note> {
        let sparse = self.aggregator.as_ref().filter(|aggregator| aggregator.is_undersampled()).map(|_| {
            Note::Warning(
                "no round has two rows, so its features describe one reading; check --period and --time-unit".into(),
            )
        });
        let prefix = if self.name.is_empty() { String::new() } else { format!("{}: ", self.name) };
        self.clock.list_notes().chain(sparse).map(move |note| note.with_prefix(&prefix))
    }
}
