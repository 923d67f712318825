//! A table's labelled rows, split three ways and scaled by the training rows alone.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};
use reticent_model::{Label, Scaling, Target, Task};
use reticent_signal::{Outcomes, Split, Table, TableOptions};

/// The concatenated features of all devices, and the label.
pub type Row = (Vec<f32>, Label);

pub struct Dataset {
    pub task: Task,
    pub training: Vec<Row>,
    /// The last tenth of the `init` and `stream` rows, for calibration. Rows interleaved with the
    /// training rows would be correlated with them.
    pub held_out: Vec<Row>,
    pub test: Vec<Row>,
}

impl Dataset {
    pub fn read(path: &Path) -> Result<Self> {
        let (table, _) = Table::read(path, &TableOptions::default())?;
        let (mut training, mut test) = (Vec::new(), Vec::new());
        for (index, split) in table.splits.iter().enumerate() {
            let rows = if *split == Split::Test { &mut test } else { &mut training };
            rows.extend(get_labelled_row(&table, index));
        }
        let mut held_out = training.split_off(training.len() - training.len() / 10);
        ensure!(!held_out.is_empty() && !test.is_empty(), "{}: too few rows", path.display());

        let slices = training.iter().map(|(features, _)| &features[..]);
        let scaling = Scaling::fit(table.values.ncols(), slices);
        for (features, _) in training.iter_mut().chain(&mut held_out).chain(&mut test) {
            *features = scaling.apply(features).collect();
        }
        Ok(Dataset { task: infer_task(&training), training, held_out, test })
    }
}

/// Returns the row, unless it has no label or no feature. Only the first target is used.
fn get_labelled_row(table: &Table, index: usize) -> Option<Row> {
    let label = match &table.outcomes {
        Outcomes::Classification(classes) => Label::Class(classes[index].clone()?),
        Outcomes::Regression { values, .. } => {
            Label::Targets(vec![Some(values[[index, 0]]).filter(|value| value.is_finite())?])
        }
    };
    let features = table.values.row(index).to_vec();
    features.iter().any(|value| value.is_finite()).then_some((features, label))
}

fn infer_task(rows: &[Row]) -> Task {
    let (mut classes, mut targets) = (BTreeSet::new(), Vec::new());
    for (_, label) in rows {
        match label {
            Label::Class(name) => _ = classes.insert(name.clone()),
            Label::Targets(values) => targets.push(&values[..]),
        }
    }
    if targets.is_empty() {
        return Task::Classification(classes.into_iter().collect());
    }
    let Scaling { centres, spreads, .. } = Scaling::fit(1, targets.into_iter());
    Task::Regression(vec![Target { name: "target".into(), centre: centres[0], spread: spreads[0] }])
}
