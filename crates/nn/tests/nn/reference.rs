//! Tests against external results: 30-digit quadrature, and trained networks sampled in
//! PyTorch. They need the directory that `RETICENT_SHARED` names, and `cargo test -- --ignored`.

use std::{env, iter::zip, num::NonZeroUsize, path::PathBuf};

use reticent_nn::{Activation, Method, Model, OutputTransform, Predictor, Sequential};
use serde::{Deserialize, de::DeserializeOwned};

use crate::moments::assert_activation_moments;

#[derive(Deserialize)]
struct Expected {
    row: usize,
    output: usize,
    diagonal_mean: f32,
    diagonal_sd: f32,
    mc_mean: f32,
    mc_sd: f32,
}

/// Each model's file, the prefix of its CSV files, and the dropout rate that its export omitted.
const MODELS: [(&str, &str, Option<f32>); 3] = [
    ("har-relu.onnx", "har-relu", None),
    ("har-relu-default-export.onnx", "har-relu", Some(0.2)),
    ("air-tanh.onnx", "air-tanh", None),
];

pub fn build_path(name: &str) -> PathBuf {
    let shared =
        env::var_os("RETICENT_SHARED").expect("RETICENT_SHARED names the shared directory");
    PathBuf::from(shared).join("reference").join(name)
}

pub fn read_table<T: DeserializeOwned>(name: &str) -> Vec<T> {
    let rows = csv::Reader::from_path(build_path(name)).unwrap().into_deserialize();
    let rows: Vec<T> = rows.map(Result::unwrap).collect();
    assert!(!rows.is_empty(), "{name} is empty");
    rows
}

/// Checks that on every model the ratio of sds is within `sd_tolerance` of 1, and that the means
/// differ by at most `mean_tolerance` sds.
fn assert_matches_reference(
    method: Method,
    select_expected: fn(&Expected) -> (f32, f32),
    sd_tolerance: f32,
    mean_tolerance: f32,
) {
    for (file, tables, dropout) in MODELS {
        let mut model = Model::read_onnx(&build_path(file)).unwrap();
        if let Some(rate) = dropout {
            model.set_dropout(&[rate]).unwrap();
        }
        let mut predictor = Predictor::new(&model, method).unwrap();
        let inputs: Vec<Vec<f32>> = read_table(&format!("{tables}.inputs.csv"));
        let (mut low, mut high, mut shift) = (f32::INFINITY, 0f32, 0f32);
        for expected in read_table::<Expected>(&format!("{tables}.expected.csv")) {
            let (actual, (mean, sd)) =
                (predictor.predict(&inputs[expected.row]), select_expected(&expected));
            let ratio = actual.variance[expected.output].sqrt() / sd;
            let distance = (actual.mean[expected.output] - mean).abs() / sd;
            assert!(
                (ratio - 1.0).abs() <= sd_tolerance && distance <= mean_tolerance,
                "{file}: {ratio}, {distance}"
            );
            (low, high, shift) = (low.min(ratio), high.max(ratio), shift.max(distance));
        }
        println!("{method:?} on {file}: sd {low} to {high} times, mean within {shift} sd");
    }
}

#[test]
#[ignore = "needs RETICENT_SHARED"]
fn correlated_matches_monte_carlo() {
    assert_matches_reference(Method::Correlated, |row| (row.mc_mean, row.mc_sd), 0.07, 0.15);
}

#[test]
#[ignore = "needs RETICENT_SHARED"]
fn probabilities_match_monte_carlo() {
    let model = Model::read_onnx(&build_path("har-relu.onnx")).unwrap();
    let model = Model::from(Sequential {
        transform: OutputTransform::Softmax,
        ..model.to_sequential().unwrap()
    });
    let samples = NonZeroUsize::new(200_000).unwrap();
    let [mut correlated, mut monte_carlo] =
        [Method::Correlated, Method::MonteCarlo { samples, seed: 0 }]
            .map(|method| Predictor::new(&model, method).unwrap());
    // Each probability's sd by Monte Carlo, the ratio of the computed sd to it, and the means' distance in sds.
    let mut results = Vec::new();
    for input in read_table::<Vec<f32>>("har-relu.inputs.csv") {
        let (actual, sampled) = (correlated.predict(&input), monte_carlo.predict(&input));
        for (i, (mean, variance)) in zip(sampled.mean, sampled.variance).enumerate() {
            let sd = variance.sqrt();
            results.push((sd, actual.variance[i].sqrt() / sd, (actual.mean[i] - mean).abs() / sd));
        }
    }
    // A smaller sd depends on fewer than five of the samples, so the reference is unreliable.
    for (sds, allowed) in [(0.02..1.0, 0.9..1.1), (0.005..0.02, 0.8..1.2)] {
        let (mut low, mut high, mut shift) = (f32::INFINITY, 0f32, 0f32);
        for &(_, ratio, distance) in results.iter().filter(|(sd, ..)| sds.contains(sd)) {
            (low, high, shift) = (low.min(ratio), high.max(ratio), shift.max(distance));
        }
        println!(
            "probabilities with sds of {sds:?}: {low} to {high} times, mean within {shift} sd"
        );
        assert!(allowed.contains(&low) && allowed.contains(&high) && shift < 0.15);
    }
}

#[test]
#[ignore = "needs RETICENT_SHARED"]
fn diagonal_matches_f64_on_trained_networks() {
    assert_matches_reference(
        Method::Diagonal,
        |row| (row.diagonal_mean, row.diagonal_sd),
        1e-3,
        1e-3,
    );
}

#[test]
#[ignore = "needs RETICENT_SHARED"]
fn activations_match_precise_quadrature() {
    for (name, mean, sd, mean_out, variance_out) in
        read_table::<(String, f32, f32, f64, f64)>("activation-moments.csv")
    {
        let activation = match name.as_str() {
            "relu" => Activation::Relu,
            "relu6" => Activation::Clip { min: 0.0, max: 6.0 },
            "tanh" => Activation::Tanh,
            "sigmoid" => Activation::Sigmoid,
            leaky => {
                Activation::LeakyRelu(leaky.trim_start_matches("leaky_relu_").parse().unwrap())
            }
        };
        assert_activation_moments(activation, mean, sd, (mean_out, variance_out));
    }
}
