//! Trained convolutional, residual and recurrent networks, against Monte Carlo dropout in PyTorch.
//! The tests need the directory that `RETICENT_SHARED` names, and `cargo test -- --ignored`.

use std::num::NonZeroUsize;

use reticent_nn::{DropoutMask, Method, Model, Predictor, SamplingReason};
use serde::Deserialize;

use crate::reference::{build_path, read_table};

const NETWORKS: [&str; 7] = ["cnn1d", "tcn", "dscnn", "gru", "convlstm", "resmlp", "two-input"];

#[derive(Deserialize)]
struct Expected {
    row: usize,
    output: usize,
    mc_mean: f32,
    mc_sd: f32,
    plain: f32,
}

fn read_network(name: &str) -> (Model, Vec<Vec<f32>>, Vec<Expected>) {
    let model = Model::read_onnx(&build_path(&format!("graphs/{name}.onnx"))).unwrap();
    (
        model,
        read_table(&format!("graphs/{name}.inputs.csv")),
        read_table(&format!("graphs/{name}.expected.csv")),
    )
}

/// Returns the mean and the sd of each output, for each input.
fn predict_rows(predictor: &mut Predictor, inputs: &[Vec<f32>]) -> Vec<Vec<(f32, f32)>> {
    let predict_row = |input: &Vec<f32>| {
        let moments = predictor.predict(input);
        moments
            .mean
            .iter()
            .zip(moments.variance)
            .map(|(&mean, variance)| (mean, variance.sqrt()))
            .collect()
    };
    inputs.iter().map(predict_row).collect()
}

/// Asserts that 95% of the outputs have an sd within 15% and a mean within 0.6 sd of `expected`.
fn assert_accurate(
    name: &str,
    predictor: &mut Predictor,
    inputs: &[Vec<f32>],
    expected: &[Expected],
) {
    let outputs = predict_rows(predictor, inputs);
    let (mut min_ratio, mut max_ratio, mut max_distance, mut pass_count) =
        (f32::INFINITY, 0f32, 0f32, 0);
    for &Expected { row, output, mc_mean, mc_sd, .. } in expected {
        let (mean, sd) = outputs[row][output];
        let (ratio, distance) = (sd / mc_sd, (mean - mc_mean).abs() / mc_sd);
        (min_ratio, max_ratio, max_distance) =
            (min_ratio.min(ratio), max_ratio.max(ratio), max_distance.max(distance));
        pass_count += usize::from((0.85..=1.15).contains(&ratio) && distance <= 0.6);
    }
    let count = expected.len();
    println!(
        "{name}: {pass_count} of {count}; sd {min_ratio:.2} to {max_ratio:.2} times; mean within {max_distance:.2} sd"
    );
    assert!(100 * pass_count >= 95 * count, "{name}");
}

#[test]
#[ignore = "needs RETICENT_SHARED"]
fn zero_dropout_matches_pytorch() {
    for name in NETWORKS {
        let (mut model, inputs, expected) = read_network(name);
        model.set_dropout(&[0.0]).unwrap();
        let outputs =
            predict_rows(&mut Predictor::new(&model, Method::Correlated).unwrap(), &inputs);
        for Expected { row, output, plain, .. } in expected {
            assert!(
                (outputs[row][output].0 - plain).abs() < 1e-3,
                "{name}, row {row}, output {output}"
            );
        }
    }
}

#[test]
#[ignore = "needs RETICENT_SHARED"]
fn correlated_matches_pytorch_without_sampling() {
    for name in NETWORKS {
        let (model, inputs, expected) = read_network(name);
        let mut predictor = Predictor::new(&model, Method::Correlated).unwrap();
        assert_accurate(name, &mut predictor, &inputs, &expected);
        for input in &inputs {
            predictor.predict(input);
            assert_eq!(predictor.sampling_reason(), None, "{name}");
        }
    }
}

#[test]
#[ignore = "needs RETICENT_SHARED"]
fn recurrent_classifier_without_final_dropout_is_sampled() {
    let (mut model, inputs, mut expected) = read_network("convlstm");
    let last_dropout = model
        .iter_tensors()
        .filter(|tensor| tensor.dropout.is_some())
        .last()
        .unwrap()
        .name
        .to_owned();
    model.set_dropout_at(&last_dropout, 0.0, DropoutMask::Elements).unwrap();
    let monte_carlo = Method::MonteCarlo { samples: NonZeroUsize::new(20_000).unwrap(), seed: 1 };
    let sampled = predict_rows(&mut Predictor::new(&model, monte_carlo).unwrap(), &inputs);
    for expected in &mut expected {
        (expected.mc_mean, expected.mc_sd) = sampled[expected.row][expected.output];
    }
    let mut predictor = Predictor::new(&model, Method::Correlated).unwrap();
    assert_eq!(predictor.sampling_reason(), Some(SamplingReason::GateWithoutDropout));
    assert_accurate("convlstm without its last dropout", &mut predictor, &inputs, &expected);
}
