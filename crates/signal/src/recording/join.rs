//! Joins the rounds of all series by time into the columns of one table.

use std::time::Duration;

use ndarray::Array2;

use super::buffer::{MemoryUsage, RoundBuffer};
use super::schema::{Field, Role, Schema};
use crate::class::ClassInterner;
use crate::error::Error;
use crate::label_file::{LabelFile, SpanLabel};
use crate::summary::RowCounter;
use crate::table::{DeviceColumns, Outcomes, Split};
use crate::time_column::to_nanos;

/// The rounds of one series, and the roles of its columns.
pub(super) struct JoinInput<'a> {
    pub roles: &'a [Role],
    pub buffer: RoundBuffer,
}

pub(super) struct JoinedRounds {
    /// The start of each row's round, in nanoseconds since the Unix epoch.
    pub starts: Vec<i64>,
    /// The fields, in the order of their columns in `values`.
    pub fields: Vec<Field>,
    pub devices: Vec<DeviceColumns>,
    pub values: Array2<f32>,
    pub outcomes: Outcomes,
    /// The splits, if any series has them.
    pub splits: Option<Vec<Split>>,
    pub lossy_count: usize,
    /// The number of cells for which two series have different values. The first one is used.
    pub conflict_count: usize,
}

/// Joins `inputs`. A round with only held values is a row only if `includes_held_rounds`.
pub(super) fn join_rounds(
    inputs: Vec<JoinInput>,
    includes_held_rounds: bool,
    schema: &Schema,
    classes: &ClassInterner,
) -> Result<JoinedRounds, Error> {
    let rounds = inputs.iter().flat_map(|input| &input.buffer.rounds);
    let mut starts = Vec::from_iter(
        rounds.filter(|round| round.has_rows || includes_held_rounds).map(|round| round.start),
    );
    starts.sort();
    starts.dedup();

    let ColumnOrder { fields, devices, first_columns } = ColumnOrder::new(&schema.fields);
    let feature_count = devices.last().map_or(0, |device| device.columns.end);
    // The other columns are the label or the targets, and then the split.
    let outcome_count = schema.targets.len().max(1);
    MemoryUsage::default().reserve(starts.len(), feature_count)?;
    let mut values = Array2::from_elem((starts.len(), feature_count), f32::NAN);
    let mut others = Array2::from_elem((starts.len(), outcome_count + 1), f32::NAN);
    let (mut is_lossy, mut conflict_count) = (vec![false; starts.len()], 0);
    for JoinInput { roles, buffer } in inputs {
        let columns = Vec::from_iter(roles.iter().flat_map(|&role| {
            let (first, width) = match role {
                Role::Field(index) => (first_columns[index], schema.fields[index].config.width()),
                Role::Label { .. } => (feature_count, 1),
                Role::Target { index, .. } => (feature_count + index, 1),
                Role::Split => (feature_count + outcome_count, 1),
            };
            first..first + width
        }));
        for (round, cells) in buffer.rounds.iter().zip(buffer.values.chunks(columns.len().max(1))) {
            let Ok(row) = starts.binary_search(&round.start) else { continue };
            is_lossy[row] |= round.lost_samples;
            for (&column, &cell) in columns.iter().zip(cells).filter(|(_, cell)| !cell.is_nan()) {
                let target = match column.checked_sub(feature_count) {
                    Some(column) => &mut others[[row, column]],
                    None => &mut values[[row, column]],
                };
                if target.is_nan() || column == feature_count + outcome_count {
                    *target = target.max(cell);
                } else {
                    conflict_count += usize::from(*target != cell);
                }
            }
        }
    }
    let to_index = |&cell: &f32| (!cell.is_nan()).then_some(cell as usize);
    let outcomes = match schema.targets.is_empty() {
        true => Outcomes::Classification(
            others
                .column(0)
                .iter()
                .map(|cell| Some(classes.name(to_index(cell)?).clone()))
                .collect(),
        ),
        false => Outcomes::Regression {
            names: schema.targets.iter().map(|target| target.name.clone()).collect(),
            values: Array2::from_shape_fn((starts.len(), outcome_count), |index| others[index]),
        },
    };
    let splits = schema.split_column.as_ref().map(|_| {
        // A round with no row of the split's series continues the previous split.
        let splits = others.column(outcome_count).into_iter().scan(Split::Init, |split, cell| {
            *split = to_index(cell).map_or(*split, |index| Split::ALL[index]);
            Some(*split)
        });
        splits.collect()
    });
    let lossy_count = is_lossy.into_iter().filter(|&is_lossy| is_lossy).count();
    Ok(JoinedRounds {
        starts,
        fields,
        devices,
        values,
        outcomes,
        splits,
        lossy_count,
        conflict_count,
    })
}

/// The arrangement of fields in a table: grouped by device, and otherwise by rank.
struct ColumnOrder {
    fields: Vec<Field>,
    devices: Vec<DeviceColumns>,
    /// The first column of each field, by its index in the schema.
    first_columns: Vec<usize>,
}

impl ColumnOrder {
    fn new(fields: &[Field]) -> Self {
        let mut indexes = Vec::from_iter(0..fields.len());
        indexes.sort_by_key(|&index| fields[index].rank);
        let mut groups: Vec<Vec<usize>> = Vec::new();
        for index in indexes {
            match groups
                .iter_mut()
                .rfind(|group| fields[group[0]].device.eq_ignore_ascii_case(&fields[index].device))
            {
                Some(group) => group.push(index),
                None => groups.push(vec![index]),
            }
        }
        let mut order =
            Self { fields: Vec::new(), devices: Vec::new(), first_columns: vec![0; fields.len()] };
        for group in groups {
            let name = fields[group[0]].device.clone();
            let start = order.devices.last().map_or(0, |device| device.columns.end);
            let mut features = Vec::new();
            for index in group {
                order.first_columns[index] = start + features.len();
                features.extend(fields[index].config.list_names(&fields[index].name));
                order.fields.push(Field { device: name.clone(), ..fields[index].clone() });
            }
            order.devices.push(DeviceColumns {
                name,
                columns: start..start + features.len(),
                features,
            });
        }
        order
    }
}

/// Labels the rounds that begin at `starts`, by the rule of `coordinator label`: a span covers the
/// rounds whose midpoints it contains, or else the round that contains its own midpoint. Also
/// returns the spans that cover no round.
pub(super) fn apply_spans(
    file: &LabelFile,
    starts: &[i64],
    period: Duration,
) -> (Outcomes, RowCounter) {
    let period = i64::try_from(period.as_nanos()).unwrap_or(i64::MAX);
    let count_midpoints_through =
        |time| starts.partition_point(|start| start.saturating_add(period / 2) <= time);
    let (mut labels, mut unused) = (vec![None; starts.len()], RowCounter::default());
    for span in &file.spans {
        let (start, end) = (to_nanos(span.start), to_nanos(span.end));
        let rows = count_midpoints_through(start)..count_midpoints_through(end);
        let midpoint = start.midpoint(end);
        let containing = starts.partition_point(|&start| start <= midpoint).checked_sub(1);
        match containing.filter(|&row| midpoint < starts[row].saturating_add(period)) {
            _ if !rows.is_empty() => labels[rows].fill(Some(&span.label)),
            Some(row) => labels[row] = Some(&span.label),
            None => unused.add(span.line),
        }
    }
    let outcomes = match file.targets.is_empty() {
        true => Outcomes::Classification(Vec::from_iter(labels.iter().map(|label| match label {
            Some(SpanLabel::Class(class)) => Some(class.clone()),
            _ => None,
        }))),
        false => Outcomes::Regression {
            names: file.targets.clone(),
            values: Array2::from_shape_fn((starts.len(), file.targets.len()), |(row, target)| {
                match labels[row] {
                    Some(SpanLabel::Targets(values)) => values[target],
                    _ => f32::NAN,
                }
            }),
        },
    };
    (outcomes, unused)
}
