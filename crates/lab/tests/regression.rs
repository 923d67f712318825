//! Regression with few examples or late labels.

mod common;

use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use ndarray::{Array1, Array2, Axis, s};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use reticent_fusion::{Forecast, Prediction};
use reticent_lab::{LabelSchedule, SimulationConfig};
use reticent_signal::{DeviceColumns, Outcomes, Split, Table, TableOptions};

use crate::common::run_simulation;

/// The default of `rounds.first_labels`.
const INIT_ROWS: usize = 100;
const NOISE: f32 = 0.5;

/// Two devices, the second with the last three columns. Rows after `INIT_ROWS` are the stream.
fn table(values: Array2<f32>, targets: Array2<f32>) -> Table {
    let (rows, width) = values.dim();
    let device = |(name, columns): (&str, Range<usize>)| DeviceColumns {
        name: name.to_owned(),
        features: columns.clone().map(|column| format!("f{column}")).collect(),
        columns,
    };
    Table {
        devices: [("gas", 0..width - 3), ("climate", width - 3..width)].map(device).into(),
        values,
        outcomes: Outcomes::Regression { names: vec!["co".into()], values: targets },
        rounds: (0..rows as u64).collect(),
        period: Duration::from_secs(1),
        start: None,
        splits: (0..rows)
            .map(|row| if row < INIT_ROWS { Split::Init } else { Split::Stream })
            .collect(),
    }
}

/// The target is the first column plus noise, and is independent of the other columns.
fn generate_table(rows: usize, seed: u64) -> Table {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    let values = Array2::<f32>::from_shape_simple_fn((rows, 5), || rng.sample(StandardNormal));
    let targets =
        values.slice(s![.., ..1]).mapv(|x| x + NOISE * rng.sample::<f32, _>(StandardNormal));
    table(values, targets)
}

fn with_label_delay(delay: u64, seed: u64) -> SimulationConfig {
    let label_schedule = LabelSchedule { delay, ..LabelSchedule::default() };
    SimulationConfig { frame_rounds: 5, label_schedule, seed, ..SimulationConfig::default() }
}

#[test]
fn few_examples_ignore_irrelevant_features() {
    let error = |seed| {
        let mut table = generate_table(400, seed);
        let mut climate = table.values.slice_mut(s![.., 2..]);
        climate.accumulate_axis_inplace(Axis(0), |last, step| *step += last);
        run_simulation(&table, with_label_delay(50, seed)).0.live_mae.expect("it is scored")
    };
    // The noise alone gives an error of 0.4, and predicting the median 0.89.
    let errors = Array1::from_iter((0..10).map(error));
    assert!(errors.mean() < Some(0.65) && errors.iter().all(|&error| error < 0.89), "{errors}");
}

#[test]
fn late_labels_preserve_interval_width() {
    let (_, predictions) = run_simulation(&generate_table(6_000, 0), with_label_delay(2_000, 0));
    let half_width = |prediction: &Prediction| match &prediction.forecast {
        Forecast::Regression { targets } => targets[0].high - targets[0].mean,
        Forecast::Classification { .. } => panic!("a class"),
    };
    for span in predictions[2_500..].chunks(200) {
        let width_ratio =
            span.iter().map(half_width).sum::<f32>() / span.len() as f32 / (1.645 * NOISE);
        assert!((0.8..1.7).contains(&width_ratio), "{width_ratio}");
    }
}

#[test]
#[ignore = "needs RETICENT_SHARED"]
fn few_examples_of_air_withstand_drift() {
    let shared = PathBuf::from(std::env::var_os("RETICENT_SHARED").unwrap());
    let (air, _) = Table::read(&shared.join("data/air.csv.gz"), &TableOptions::default()).unwrap();
    let Outcomes::Regression { values: targets, .. } = &air.outcomes else { panic!() };
    for first in (0..300).step_by(20) {
        let rows = s![first..first + 500, ..];
        let table = table(air.values.slice(rows).to_owned(), targets.slice(rows).to_owned());
        let error = run_simulation(&table, with_label_delay(50, first as u64)).0.live_mae.unwrap();
        // Predicting the median gives an error of 1.0.
        assert!(error < 0.45, "from row {first}: {error}");
    }
}
