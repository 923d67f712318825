//! ApDeepSense's comparison (Yao et al., 2018, section IV) on har, air and taxi, as Markdown.
//!
//! `cargo run --release -p reticent-lab --example dropout_study -- DATA_DIRECTORY`
//!
//! Each table and activation gets one trained network, on which every method is evaluated.
//! `docs/uncertainty.md` has the protocol and the results.

mod data;
mod estimator;
mod score;

use std::hint::black_box;
use std::iter::zip;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use reticent_learn::MlpTrainer;
use reticent_model::Task;
use reticent_nn::{Activation, InstructionSet};

use crate::data::{Dataset, Row};
use crate::estimator::Estimator;
use crate::score::Scores;

const TABLES: [&str; 3] = ["har", "air", "taxi"];
const ACTIVATIONS: [(&str, Activation); 2] =
    [("ReLU", Activation::Relu), ("tanh", Activation::Tanh)];

const BURST_COUNT: usize = 60;
const ROWS_PER_BURST: usize = 4;

fn main() -> Result<()> {
    let directory = std::env::args_os().nth(1).context("usage: dropout_study DATA_DIRECTORY")?;
    let directory = PathBuf::from(directory);
    println!("One thread, with {}.", InstructionSet::detect());
    for name in TABLES {
        let data = Dataset::read(&directory.join(format!("{name}.csv.gz")))?;
        let [training, held_out, test] = [&data.training, &data.held_out, &data.test].map(Vec::len);
        println!("\n**{name}**: {training} training, {held_out} held-out and {test} test rows\n");
        let error = if matches!(data.task, Task::Classification(_)) { "Accuracy" } else { "MAE" };
        println!("| Network | Method | {error} | NLL | Calibrated NLL | µs |");
        println!("|---|---|--:|--:|--:|--:|");
        for (network, activation) in ACTIVATIONS {
            compare_methods(&data, network, activation)?;
        }
    }
    Ok(())
}

/// Trains a network, and prints one table row per method.
fn compare_methods(data: &Dataset, network: &str, activation: Activation) -> Result<()> {
    let trainer = MlpTrainer {
        hidden: vec![512; 4],
        activation,
        dropout: 0.1,
        steps: 1000,
        batch_size: 64,
        learning_rate: 1e-3,
        seed: 0,
    };
    let layers = trainer.train(&data.task, &data.training);
    let mut estimators = Estimator::build_all(&layers, data.task.output_spec())?;
    let times = measure_min_times(&mut estimators, &data.test);
    for (estimator, time) in zip(&mut estimators, times) {
        let Scores { error, nll, calibrated_nll } = Scores::compute(estimator, data)?;
        let (method, micros) = (&estimator.name, time.as_secs_f64() * 1e6);
        println!(
            "| {network} | {method} | {error:.3} | {nll:.3} | {calibrated_nll:.3} | {micros:.0} |"
        );
    }
    Ok(())
}

/// Measures each estimator's minimum time per prediction, since other load can only add time. The
/// estimators alternate in short bursts, whose first row warms the cache.
fn measure_min_times(estimators: &mut [Estimator], rows: &[Row]) -> Vec<Duration> {
    let mut min_times = vec![Duration::MAX; estimators.len()];
    for burst in rows.chunks(ROWS_PER_BURST).take(BURST_COUNT) {
        for (estimator, min_time) in zip(&mut *estimators, &mut min_times) {
            for (features, _) in burst {
                let start = Instant::now();
                black_box(estimator.predict(features));
                *min_time = start.elapsed().min(*min_time);
            }
        }
    }
    min_times
}
