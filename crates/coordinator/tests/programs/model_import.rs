//! `init --model` accepts a model only if the site reproduces its outputs and has its period.

use std::fs;

use ndarray::{Array1, Array2};
use reticent_model::{OutputSpec, verdict};
use reticent_nn::{Activation, Dense, OutputTransform, Sequential};
use serde_json::json;
use tempfile::TempDir;

use crate::harness::{run_failing, run_ok};

const EMBEDDING_WIDTH: usize = 2;

fn build_network(widths: &[usize]) -> Sequential {
    let build_layer = |&[input_count, output_count]: &[usize; 2]| Dense {
        weights: Array2::from_shape_fn((input_count, output_count), |(row, column)| {
            0.1 * (1 + row + 2 * column) as f32
        }),
        bias: Array1::zeros(output_count),
        dropout: 0.1,
        activation: Activation::Identity,
    };
    Sequential::new(&Vec::from_iter(widths.array_windows().map(build_layer)))
}

fn build_standardising_branch() -> Sequential {
    build_network(&[1, EMBEDDING_WIDTH]).with_input_scaling(&[700.0], &[0.01], f32::INFINITY)
}

/// Creates `model/`: a classifier of one CO2 reading between 400 and 1,000 ppm per minute.
fn create_model_directory(branch: &Sequential) -> TempDir {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("model");
    fs::create_dir(&path).unwrap();
    let row_count = verdict::count_sparse_features(OutputSpec::Classification(2));
    let embeddings = vec![[0.0; EMBEDDING_WIDTH]; row_count];
    let manifest = json!({
        "task": {"classes": ["empty", "occupied"]},
        "period": "PT1M",
        "devices": [{"name": "desk", "features": ["co2"], "quantiser": [[400.0, 2.36]], "stand_ins": embeddings}],
    });
    fs::write(path.join("model.json"), manifest.to_string()).unwrap();
    let trunk = Sequential {
        transform: OutputTransform::Softmax,
        ..build_network(&[EMBEDDING_WIDTH, 3, 2])
    };
    let head = build_network(&[EMBEDDING_WIDTH, 2]);
    for (file, network) in
        [("desk.branch.onnx", branch), ("desk.head.onnx", &head), ("trunk.onnx", &trunk)]
    {
        fs::write(path.join(file), network.to_onnx().unwrap()).unwrap();
    }
    directory
}

#[test]
fn unstandardised_branch_is_rejected() {
    let directory = create_model_directory(&build_network(&[1, EMBEDDING_WIDTH]));
    let error = run_failing(directory.path(), "init site --model model");
    assert!(error.contains("desk.branch.onnx") && error.contains("standardisation"), "{error}");
}

#[test]
fn branch_softmax_is_rejected() {
    let branch = Sequential { transform: OutputTransform::Softmax, ..build_standardising_branch() };
    let error = run_failing(create_model_directory(&branch).path(), "init site --model model");
    assert!(error.contains("desk.branch.onnx") && error.contains("Softmax"), "{error}");
}

#[test]
fn period_must_match_the_model() {
    let directory = create_model_directory(&build_standardising_branch());
    let error = run_failing(directory.path(), "init site --model model --period 1s");
    assert!(error.contains("--period '1m'"), "{error}");
    run_ok(directory.path(), "init site --model model --period 1m");
}
