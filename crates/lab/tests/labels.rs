//! Confidence when users label only a few spans.

mod common;

use std::time::Duration;

use ndarray::Array2;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use reticent_fusion::Forecast;
use reticent_lab::SimulationConfig;
use reticent_signal::{DeviceColumns, Outcomes, Split, Table};

use crate::common::run_simulation;

const CLASSES: [&str; 3] = ["quiet", "busy", "overload"];
const SPAN_ROWS: usize = 70;
const INIT_ROWS: usize = 2 * SPAN_ROWS;
const ROW_COUNT: usize = 22 * SPAN_ROWS;

/// The third class first occurs in the ninth span.
fn get_class(row: usize) -> usize {
    let span = row / SPAN_ROWS;
    span % if span < 8 { 2 } else { 3 }
}

#[test]
fn labelling_one_new_event_keeps_confidence() {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(0);
    let values = Array2::from_shape_fn((ROW_COUNT, 2), |(row, _)| {
        20.0 * get_class(row) as f32 + rng.sample::<f32, _>(StandardNormal)
    });
    let get_label = |row: usize| {
        (row < INIT_ROWS || row / SPAN_ROWS == 8).then(|| CLASSES[get_class(row)].into())
    };
    let get_split = |row| if row < INIT_ROWS { Split::Init } else { Split::Stream };
    let features = vec!["a".to_owned(), "b".to_owned()];
    let table = Table {
        devices: vec![DeviceColumns { name: "desk".to_owned(), features, columns: 0..2 }],
        values,
        outcomes: Outcomes::Classification((0..ROW_COUNT).map(get_label).collect()),
        rounds: (0..ROW_COUNT as u64).collect(),
        period: Duration::from_secs(1),
        start: None,
        splits: (0..ROW_COUNT).map(get_split).collect(),
    };
    let (_, predictions) = run_simulation(&table, SimulationConfig::default());
    let (mut accuracy, mut mean_confidence) = (0.0, 0.0);
    for prediction in &predictions[predictions.len() - 420..] {
        let Forecast::Classification { class, confidence, .. } = &prediction.forecast else {
            panic!("expected a class")
        };
        let expected = CLASSES[get_class(INIT_ROWS + prediction.round.0 as usize)];
        accuracy += f32::from(**class == *expected) / 420.0;
        mean_confidence += confidence / 420.0;
    }
    assert!(accuracy > 0.9 && mean_confidence > 0.9, "{accuracy}, {mean_confidence}");
}
