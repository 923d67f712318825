//! Tests that run `infer`, `inspect` and `bench` as processes.
#![allow(clippy::unwrap_used, reason = "a failing helper should fail its test")]

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
};

use ndarray::{Array2, array};
use reticent_nn::{Activation, Dense, Model};
use tempfile::TempDir;

const AGENT: &str = env!("CARGO_BIN_EXE_device-agent");

/// Creates a directory with `sum.onnx`, which adds its two inputs, and `inputs.csv`.
fn create_directory(dropout: f32, inputs: &str) -> TempDir {
    let directory = TempDir::new().unwrap();
    let (weights, bias) = (array![[1.0], [1.0]], array![0.0]);
    let model = Model::new(&[Dense { weights, bias, dropout, activation: Activation::Identity }]);
    fs::write(directory.path().join("sum.onnx"), model.to_onnx().unwrap()).unwrap();
    fs::write(directory.path().join("inputs.csv"), inputs).unwrap();
    directory
}

/// Returns the standard output if `infer` succeeds, and its standard error.
fn run_infer(directory: &TempDir, options: &[&str]) -> (Option<String>, String) {
    let mut command = Command::new(AGENT);
    command.current_dir(directory).args(["infer", "sum.onnx", "inputs.csv"]).args(options);
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    (output.status.success().then_some(stdout), stderr)
}

#[test]
fn infer_reads_csv_dialects() {
    for inputs in ["a,b\n3,4\n0,-1.5\n", "3,4,\n0,-1.5,", "a;b\r\n3;4\r\n\r\n0;-1,5\r\n"] {
        let (stdout, _) = run_infer(&create_directory(0.5, inputs), &[]);
        assert_eq!(
            stdout.unwrap(),
            "row,output,mean,sd\n0,0,7.0,5.0\n1,0,-1.5,1.5\n",
            "{inputs:?}"
        );
    }
}

#[test]
fn infer_reads_image_sized_rows() {
    let value_count = 3 * 224 * 224;
    // NumPy's default format makes the row longer than a table's may be.
    let row = vec!["-1.000000000000000000e+00"; value_count].join(",");
    let directory = create_directory(0.0, &format!("{row}\n{row}\n"));
    let (weights, bias) = (Array2::ones((value_count, 1)), array![0.0]);
    let layer = Dense { weights, bias, dropout: 0.0, activation: Activation::Identity };
    fs::write(directory.path().join("sum.onnx"), Model::new(&[layer]).to_onnx().unwrap()).unwrap();
    let (stdout, stderr) = run_infer(&directory, &["--dropout", "0"]);
    let expected = "row,output,mean,sd\n0,0,-150528.0,0.0\n1,0,-150528.0,0.0\n";
    assert_eq!(stdout.as_deref(), Some(expected), "{stderr}");
}

#[test]
fn missing_dropout_requires_a_rate() {
    let directory = create_directory(0.0, "3,4\n");
    let (stdout, stderr) = run_infer(&directory, &[]);
    assert!(stdout.is_none() && stderr.contains("--dropout 0.2"), "{stderr}");
    let (stdout, stderr) = run_infer(&directory, &["--dropout", "0.5"]);
    assert!(stdout.unwrap().ends_with("7.0,5.0\n"));
    assert_eq!(stderr, "dropout 0.5 on the input of layer 1 (2 to 1)\n");
}

#[test]
fn invalid_row_error_has_location() {
    for (inputs, line, cause) in [
        ("a,b\n1,2\n3,oops\n", "line 3", "`oops` is not a number"),
        ("a,b\n1,2\n,4\n", "line 3", "missing"),
        ("a,b,c\n1,2,3\n", "line 2", "the model takes 2"),
        ("a,b\n", "", "no rows"),
        ("1e30,1\n", "line 1", "overflow"),
    ] {
        let (stdout, stderr) = run_infer(&create_directory(0.5, inputs), &[]);
        let is_reported = ["inputs.csv", line, cause].iter().all(|text| stderr.contains(text));
        assert!(stdout.is_none() && is_reported, "{inputs:?}: {stderr}");
    }
}

#[test]
fn pipe_is_processed_per_row() {
    let directory = create_directory(0.5, "");
    let mut command = Command::new(AGENT);
    command.current_dir(&directory).args(["infer", "sum.onnx"]);
    let mut agent = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut rows = agent.stdin.take().unwrap();
    let mut outputs = BufReader::new(agent.stdout.take().unwrap()).lines().skip(1);
    for row in 0..3 {
        writeln!(rows, "3,4").unwrap();
        assert_eq!(outputs.next().unwrap().unwrap(), format!("{row},0,7.0,5.0"));
    }
    drop(outputs);
    writeln!(rows, "3,4").unwrap();
    drop(rows);
    assert!(agent.wait().unwrap().success());
}

#[test]
fn dropout_is_placed_at_an_inspected_tensor() {
    let directory = create_directory(0.0, "3,4\n");
    let output = Command::new(AGENT).current_dir(&directory).args(["inspect", "sum.onnx"]).output();
    let report = String::from_utf8(output.unwrap().stdout).unwrap();
    assert!(
        report.contains("input   Input     [1, 2]") && report.contains("no dropout"),
        "{report}"
    );
    for (placement, expected) in [("input=0.5", "7.0,5.0\n"), ("input=0.5:axis=0", "7.0,7.0\n")] {
        let (stdout, stderr) = run_infer(&directory, &["--dropout-at", placement]);
        assert!(stdout.is_some_and(|stdout| stdout.ends_with(expected)), "{placement}: {stderr}");
    }
    for (placement, cause) in
        [("x=0.5", "inspect"), ("input=1", "less than 1"), ("input", "TENSOR=P")]
    {
        let (stdout, stderr) = run_infer(&directory, &["--dropout-at", placement]);
        assert!(stdout.is_none() && stderr.contains(cause), "{placement}: {stderr}");
    }
}

#[test]
fn bench_reports_all_methods() {
    let output = Command::new(AGENT).args(["bench", "--json", "--seconds", "0"]).output().unwrap();
    let timings: Vec<serde_json::Value> = serde_json::from_slice(&output.stdout).unwrap();
    for method in ["diagonal", "correlated", "mc"] {
        let rows = timings.iter().filter(|row| row["method"] == method && row["micros"].is_f64());
        assert_eq!(rows.count(), 6, "{method}");
    }
}
