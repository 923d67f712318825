//! Stored and exported models compute the same outputs as in release 0.1.0.

use std::path::Path;

use reticent_fixtures::{FIXTURES, assert_preserved, list_files};
use reticent_nn::{Method, Model, Predictor};
use serde_json::Value;

use super::{copy_with_fixed_clock, read_json};
use crate::harness::run_ok;

fn compute_outputs(file: &Path) -> Vec<f32> {
    let model = Model::read_onnx(file).expect("a supported model");
    let mut predictor = Predictor::new(&model, Method::Diagonal).expect("a valid model");
    let input = Vec::from_iter((0..predictor.input_count()).map(|index| (index as f32).cos()));
    let output = predictor.predict(&input);
    [output.mean, output.variance].concat()
}

/// Compares two model directories that `export` wrote.
fn assert_same_model(expected_directory: &Path, actual_directory: &Path) {
    for expected_file in list_files(expected_directory) {
        let actual_file = actual_directory.join(expected_file.file_name().expect("a file name"));
        let location = actual_file.display().to_string();
        if expected_file.ends_with("model.json") {
            let [expected, actual] =
                [expected_file, actual_file].map(|file| read_json::<Value>(&file));
            assert_preserved(&location, &expected, &actual, &[]);
        } else {
            let [expected, actual] =
                [expected_file, actual_file].map(|file| compute_outputs(&file));
            let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-4 * a.abs().max(1.0);
            assert!(
                expected.len() == actual.len() && expected.iter().zip(&actual).all(is_close),
                "{location}: expected {expected:?}, got {actual:?}"
            );
        }
    }
}

#[test]
fn stored_and_imported_models_match_released_export() {
    for name in FIXTURES.into_iter().filter(|&name| name != "played") {
        let fixture = copy_with_fixed_clock(name);
        run_ok(fixture.path(), "init second --model export/model");
        for site in ["site", "second"] {
            run_ok(fixture.path(), &format!("export {site} --out {name}-{site}"));
            let exported = fixture.path().join(format!("{name}-{site}/model"));
            assert_same_model(&fixture.path().join("export/model"), &exported);
        }
    }
}
