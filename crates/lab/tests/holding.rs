//! The default policy against sending every slice, on ordered and on shuffled simulated rounds.

mod common;

use ndarray::Axis;
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;
use reticent_fusion::{Contribution, Policy, SliceReason};
use reticent_lab::{Report, SimulationConfig, site};
use reticent_learn::TrainingConfig;
use reticent_signal::{Outcomes, Table};

use crate::common::run_simulation;

const ROW_COUNT: usize = 3_000;

fn build_config(policy: Policy) -> SimulationConfig {
    let training = TrainingConfig { first_steps: 200, rate: 5e-3, ..TrainingConfig::default() };
    let mut config = SimulationConfig { training, ..SimulationConfig::default() };
    config.sampling.policy = policy;
    config
}

fn generate_shuffled_table() -> Table {
    let table = site::generate_table(ROW_COUNT);
    let Outcomes::Classification(labels) = &table.outcomes else { panic!("expected classes") };
    let mut rows = Vec::from_iter(0..ROW_COUNT);
    rows.shuffle(&mut Xoshiro256PlusPlus::seed_from_u64(0));
    let outcomes = Outcomes::Classification(rows.iter().map(|&row| labels[row].clone()).collect());
    Table { values: table.values.select(Axis(0), &rows), outcomes, ..table }
}

/// Returns the report of `adaptive`, its live accuracy minus that of `passive-compact`, and the ratio
/// of their wire bytes.
fn compare_with_compact(table: &Table, frame_rounds: u32) -> (Report, f64, f64) {
    let [adaptive, compact] = [Policy::Adaptive, Policy::PassiveCompact].map(|policy| {
        run_simulation(table, SimulationConfig { frame_rounds, ..build_config(policy) }).0
    });
    let [accuracy, compact_accuracy] =
        [&adaptive, &compact].map(|report| report.live_accuracy.expect("it is scored"));
    let byte_ratio = adaptive.wire.bytes as f64 / compact.wire.bytes as f64;
    (adaptive, accuracy - compact_accuracy, byte_ratio)
}

#[test]
fn ordered_rounds_are_held() {
    let (_, accuracy_gain, byte_ratio) = compare_with_compact(&site::generate_table(ROW_COUNT), 4);
    assert!(accuracy_gain > -0.02 && byte_ratio < 0.6, "{accuracy_gain}, {byte_ratio}");
}

#[test]
fn shuffled_rounds_fall_back_to_sending_slices() {
    let (_, accuracy_gain, byte_ratio) = compare_with_compact(&generate_shuffled_table(), 4);
    assert!(accuracy_gain > -0.02 && byte_ratio <= 1.0, "{accuracy_gain}, {byte_ratio}");
}

#[test]
fn shuffled_rounds_in_long_frames_use_verdicts_and_recalls() {
    let (report, _, byte_ratio) = compare_with_compact(&generate_shuffled_table(), 50);
    assert!(
        report.sent_by_reason[&SliceReason::Doubt] > 0.0 && report.slices_sent < 0.3,
        "{report:?}"
    );
    assert!(byte_ratio < 1.0, "{byte_ratio}");
}

#[test]
fn zero_tolerance_sends_every_slice() {
    let mut config = build_config(Policy::Adaptive);
    config.sampling.tolerance = 0.0;
    let (_, predictions) = run_simulation(&site::generate_table(500), config);
    let mut contributions = predictions.iter().flat_map(|prediction| prediction.devices.values());
    assert!(contributions.all(|&contribution| contribution == Contribution::Slice));
}
