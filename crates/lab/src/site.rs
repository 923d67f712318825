//! A simulated pump station, for trying Reticent without data.
//!
//! No device can distinguish all states by itself. The signals drift, so a model that stops
//! learning loses accuracy.

use std::sync::Arc;
use std::time::Duration;

use ndarray::Array2;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use reticent_signal::{DeviceColumns, Outcomes, Split, Table};

const STATES: [&str; 6] = ["idle", "pumping", "cavitating", "blocked", "leaking", "worn-bearing"];

/// Each device's name, its feature count, and the index of the pattern that it observes in each
/// state.
const DEVICES: [(&str, usize, [usize; STATES.len()]); 5] = [
    ("vibration", 48, [0, 1, 2, 1, 1, 2]),
    ("sound", 40, [0, 1, 2, 0, 2, 1]),
    ("motor", 24, [0, 1, 1, 2, 1, 2]),
    ("flow", 16, [0, 1, 1, 0, 2, 1]),
    ("thermal", 32, [0, 0, 1, 1, 0, 2]),
];

/// The number of rounds in the demo.
pub const DEFAULT_ROUND_COUNT: usize = 8_000;

/// The probability per round that the state is redrawn.
const SWITCH_PROBABILITY: f64 = 0.06;
/// The number of latent factors from which a device's features are generated.
const FACTOR_COUNT: usize = 4;
const FACTOR_NOISE: f32 = 0.5;
const SENSOR_NOISE: f32 = 0.5;
/// The rotation of each pattern by the end of the drift, in radians.
const MAX_DRIFT: f32 = 1.3;

/// Generates a table of `rounds` rows. The drift ends before the test rows.
pub fn generate_table(rounds: usize) -> Table {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(7);
    let mut state = 0;
    let states = Vec::from_iter((0..rounds).map(|_| {
        if rng.random_bool(SWITCH_PROBABILITY) {
            state = rng.random_range(0..STATES.len());
        }
        state
    }));
    let mut noise =
        |shape| Array2::<f32>::from_shape_simple_fn(shape, || rng.sample(StandardNormal));
    let mut values = Array2::zeros((rounds, DEVICES.iter().map(|device| device.1).sum()));
    let mut devices: Vec<DeviceColumns> = Vec::new();
    for (name, width, patterns) in DEVICES {
        let (initial, drifted) =
            (noise((STATES.len(), FACTOR_COUNT)), noise((STATES.len(), FACTOR_COUNT)));
        let mut factors = noise((rounds, FACTOR_COUNT)) * FACTOR_NOISE;
        for (round, (mut row, &state)) in factors.rows_mut().into_iter().zip(&states).enumerate() {
            let drift = MAX_DRIFT * (round as f32 / rounds as f32 / 0.7).min(1.0);
            row.scaled_add(drift.cos(), &initial.row(patterns[state]));
            row.scaled_add(drift.sin(), &drifted.row(patterns[state]));
        }
        let readings =
            factors.dot(&noise((FACTOR_COUNT, width))) + noise((rounds, width)) * SENSOR_NOISE;
        let start = devices.last().map_or(0, |device| device.columns.end);
        values.slice_mut(ndarray::s![.., start..start + width]).assign(&readings);
        let features = (0..width).map(|feature| format!("f{feature:02}")).collect();
        devices.push(DeviceColumns {
            name: name.to_owned(),
            features,
            columns: start..start + width,
        });
    }
    let split = |round| match 10 * round / rounds {
        0 => Split::Init,
        1..8 => Split::Stream,
        _ => Split::Test,
    };
    Table {
        devices,
        values,
        outcomes: Outcomes::Classification(
            states.iter().map(|&state| Some(Arc::from(STATES[state]))).collect(),
        ),
        rounds: (0..rounds as u64).collect(),
        period: Duration::from_secs(1),
        start: None,
        splits: (0..rounds).map(split).collect(),
    }
}
