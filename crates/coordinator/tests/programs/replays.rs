//! `demo`, `simulate` and `compare`.

use std::fmt::Write;
use std::fs;

use reticent_lab::site;
use reticent_service::mqtt::{Event, Options, Session};
use reticent_signal::Outcomes;
use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{
    Process, SMALL_MODEL_SETTINGS, coordinator_command, run_failing, run_json, run_ok, wait_until,
};

/// Creates a directory with a short table of the simulated site, and settings for a small model.
pub fn create_replay_directory() -> TempDir {
    let (table, directory) = (site::generate_table(600), TempDir::new().expect("a directory"));
    let Outcomes::Classification(labels) = &table.outcomes else { panic!() };
    let columns = table
        .devices
        .iter()
        .flat_map(|device| device.features.iter().map(|name| format!(",{}.{name}", device.name)));
    let mut text = format!("label{}\n", String::from_iter(columns));
    for (row, label) in table.values.rows().into_iter().zip(labels.iter().flatten()) {
        _ = writeln!(
            text,
            "{label}{}",
            String::from_iter(row.iter().map(|value| format!(",{value}")))
        );
    }
    fs::write(directory.path().join("site.csv"), text).expect("a table");
    fs::write(directory.path().join("small.toml"), SMALL_MODEL_SETTINGS).expect("settings");
    directory
}

#[test]
fn demo_report_equals_simulation() {
    let directory = create_replay_directory();
    // The default model's f32 weights take several chunks.
    fs::write(directory.path().join("wide.toml"), "[training]\nfirst_steps = 20").unwrap();
    for options in [
        "small.toml",
        "small.toml --frame-rounds 1",
        "small.toml --policy passive",
        "wide.toml --policy delayed-global",
    ] {
        let run_replay = |command| {
            run_json(
                directory.path(),
                &format!("{command} --data site.csv --json --config {options}"),
            )
        };
        assert_eq!(run_replay("demo"), run_replay("simulate"), "{options}");
    }
}

#[tokio::test]
async fn demo_publishes_predictions_and_stops_agents_on_sigint() {
    let directory = create_replay_directory();
    let command = coordinator_command(
        directory.path(),
        "demo --data site.csv --config small.toml --frame-rounds 1 --speed 5",
    );
    let mut demo = Process::start(command, directory.path().join("log"));
    let address = format!("mqtt://127.0.0.1:{}", demo.wait_for_log(" -p ")).parse().unwrap();
    let mut subscriber = Session::start(Options {
        subscriptions: vec!["demo/predictions".into()],
        ..Options::new(address, "subscriber")
    })
    .unwrap();
    let prediction: Value = loop {
        if let Event::Message { payload, .. } = subscriber.next_event().await {
            break serde_json::from_slice(&payload).unwrap();
        }
    };
    assert_eq!(
        prediction["confidence"],
        prediction["probabilities"][prediction["class"].as_str().unwrap()]
    );

    let listing =
        std::process::Command::new("ps").args(["-A", "-o", "pid=,ppid="]).output().unwrap().stdout;
    let parent = demo.child.id().to_string();
    let children = Vec::from_iter(str::from_utf8(&listing).unwrap().lines().filter_map(|line| {
        let (pid, ppid) = line.trim().split_once(' ')?;
        (ppid.trim() == parent).then(|| rustix::process::Pid::from_raw(pid.parse().ok()?))?
    }));
    assert_eq!(children.len(), 5);
    assert!(!demo.stop(Signal::INT));
    wait_until(|| {
        children.iter().all(|&pid| rustix::process::test_kill_process(pid).is_err()).then_some(())
    });
}

#[test]
fn summary_includes_passive_baseline() {
    let summary =
        run_ok(create_replay_directory().path(), "simulate --data site.csv --config small.toml");
    for expected in [
        "sending everything",
        "bytes up",
        "bytes down",
        "live accuracy",
        "vibration",
        "times fewer bytes",
    ] {
        assert!(summary.contains(expected), "{expected}: {summary}");
    }
}

#[test]
fn comparison_has_all_policies_plot_and_advice() {
    let directory = create_replay_directory();
    let table = run_ok(
        directory.path(),
        "compare --data site.csv --config small.toml --seeds 2 --budgets 0.1,0.4 --out out",
    );
    assert!(
        table.contains("passive-compact")
            && table.contains("modelled")
            && table.contains("Advice: --")
    );
    let read = |name: &str| fs::read_to_string(directory.path().join("out").join(name)).unwrap();
    let results: Value = serde_json::from_str(&read("comparison.json")).unwrap();
    assert_eq!(results["trials"].as_array().unwrap().len(), 5 * 2 + 3 + 3);
    let single_run = run_json(
        directory.path(),
        "simulate --data site.csv --config small.toml --budget 0.1 --seed 1 --json",
    );
    for metric in ["uplink_bytes", "live_accuracy", "test_accuracy"] {
        assert_eq!(results["trials"][0]["runs"][1][metric], single_run[metric]);
    }
    assert!(read("comparison.svg").contains("delayed-global"));
}

#[test]
fn invalid_input_is_named() {
    let directory = create_replay_directory();
    fs::write(
        directory.path().join("bad.csv"),
        "label,a.x,b.y\nup,1,2\nup,3,4\ndown,5,oops\nup,7,8\n",
    )
    .unwrap();
    fs::write(directory.path().join("bad.toml"), "[sampling]\nbugdet = 0.1\n").unwrap();
    for (args, expected) in [
        ("simulate --data bad.csv", &["bad.csv", "4", "b.y", "oops"][..]),
        ("simulate --data absent.csv", &["absent.csv"]),
        ("simulate --config bad.toml", &["bad.toml", "2", "bugdet", "budget"]),
        ("simulate --budget 7", &["budget", "7"]),
        ("demo --frame-rounds 0", &["frame-rounds"]),
    ] {
        let error = run_failing(directory.path(), args);
        assert!(expected.iter().all(|part| error.contains(part)), "{args}: {error}");
    }
}
