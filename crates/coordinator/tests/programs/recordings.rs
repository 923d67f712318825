//! Raw logs and label files on the command line: `simulate`, `init` and `label --file`.

use std::fs::{self, File};

use reticent_sources::SourceSettings;
use tempfile::TempDir;

use crate::harness::{SMALL_MODEL_SETTINGS, coordinator_command, run_failing, run_json, run_ok};

/// 2026-01-01T00:00:00Z.
const START: u64 = 1_767_225_600;
const OPTIONS: &str = "--data logs --labels spans.csv --period 1s --features motor=sd,bands:2 \
                       --rate motor=10 --max-age level=10s --missing -127";

/// Creates 200 s of logs at 10 Hz and 0.2 Hz, in which the class changes every 10 s.
fn create_logs() -> TempDir {
    let directory = TempDir::new().expect("a directory");
    let write = |name, header: &str, rows: String| {
        fs::write(directory.path().join(name), format!("{header}\n{rows}"))
            .expect("the file is writable");
    };
    fs::create_dir(directory.path().join("logs")).expect("a directory");
    let format_sample = |row: u64| {
        format!("{},{}\n", START * 1_000 + row * 100, (row % 3) * (1 + row / 100 % 2 * 4))
    };
    write("logs/motor.csv", "timestamp,x", (0..2_000).map(format_sample).collect());
    write(
        "logs/tank.csv",
        "time;level",
        (0..40).map(|row| format!("{};{},5\n", START + row * 5, row % 3)).collect(),
    );
    let format_span = |span: u64| {
        format!(
            "{},{},{}\n",
            START + span * 10,
            START + span * 10 + 10,
            ["idle", "busy"][span as usize % 2]
        )
    };
    write("spans.csv", "from,to,label", (0..20).map(format_span).collect());
    write("small.toml", SMALL_MODEL_SETTINGS, String::new());
    directory
}

#[test]
fn predictions_file_has_times_and_labels_of_recording() {
    let directory = create_logs();
    let args = format!("simulate {OPTIONS} --config small.toml --json --predictions out.csv");
    let report = run_json(directory.path(), &args);

    let text = fs::read_to_string(directory.path().join("out.csv")).unwrap();
    let rows = Vec::from_iter(text.lines().map(|line| Vec::from_iter(line.split(','))));
    let [time, class, label] = ["time", "class", "label"]
        .map(|name| rows[0].iter().position(|&column| column == name).unwrap());
    assert_eq!((rows.len(), rows[1][time], rows[1][label]), (141, "2026-01-01T00:00:20Z", "idle"));
    let correct_count = rows[1..].iter().filter(|row| row[class] == row[label]).count();
    assert!(
        (report["live_accuracy"].as_f64().unwrap() - correct_count as f64 / 140.0).abs() < 1e-6
    );
    assert!(correct_count > 120, "{correct_count}");
}

#[test]
fn data_may_come_from_standard_input() {
    let directory = create_logs();
    let mut command = coordinator_command(directory.path(), "simulate --data - --label x");
    let output = command
        .stdin(File::open(directory.path().join("logs/motor.csv")).unwrap())
        .output()
        .unwrap();
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("--device NAME=GLOB from timestamp, x")
    );
}

#[test]
fn init_writes_sources_with_the_features_of_the_recording() {
    #[derive(serde::Deserialize)]
    struct Template {
        source: [SourceSettings; 1],
    }
    let directory = create_logs();
    run_ok(directory.path(), &format!("init site {OPTIONS} --alarm busy"));

    let read = |name| fs::read_to_string(directory.path().join("site").join(name)).unwrap();
    assert!(read("coordinator.toml").contains("\nalarms = [\"busy\"]\n"));
    for (file, features, settings) in [
        (
            "sources/motor.toml",
            "x_sd x_band_1_of_2 x_band_2_of_2",
            "rate = 10.0\nmissing = [\"-127\"]",
        ),
        ("sources/tank.toml", "level", "max_age = \"10s\""),
    ] {
        let Template { source: [source] } = toml::from_str(&read(file)).unwrap();
        assert_eq!(Vec::from_iter(source.feature_names()).join(" "), features);
        assert!(read(file).contains(settings), "{}", read(file));
    }
}

#[test]
fn label_file_is_stored_or_rejected_by_line() {
    let directory = create_logs();
    run_ok(directory.path(), "init site");
    let output = run_ok(directory.path(), "label site --file spans.csv");
    assert!(output.contains("Labelled 200 rounds") && output.contains("\"busy\""), "{output}");

    fs::write(directory.path().join("year.csv"), "from,to,label\n2025-01-01,2026-01-01,idle\n")
        .unwrap();
    let error = run_failing(directory.path(), "label site --file year.csv");
    assert!(error.contains("year.csv, line 2: the span has 31536000 rounds"), "{error}");
}
