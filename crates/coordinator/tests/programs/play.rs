//! `coordinator play`, with a real coordinator and real agents.

use std::fs;
use std::path::Path;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{
    Process, SMALL_MODEL_SETTINGS, agent_command, coordinator_command, reserve_port, run_failing,
    run_json, wait_until,
};

const PLAY: &str = "play site boards --data table.csv --speed 50 --host 127.0.0.1";

/// Neither device alone determines the outcome, and `left.gap` is mostly missing.
fn write_table(directory: &Path, outcome: &str) {
    let format_row = |row: usize| {
        let (left, right) = (row * 7 % 11, row * 5 % 13);
        let gap = if row.is_multiple_of(5) { row.to_string() } else { String::new() };
        format!("{left},{gap},{right},{}\n", (left + right) / 12)
    };
    let rows = String::from_iter((0..143).map(format_row));
    fs::write(directory.join("table.csv"), format!("left.x,left.gap,right.y,{outcome}\n{rows}"))
        .expect("the file is writable");
}

/// Plays a table, with one restart of the player, until the fleet's status satisfies `is_done`.
fn play_until(outcome: &str, is_done: impl Fn(&Value) -> Option<bool>) {
    let temporary = tempfile::tempdir().expect("a directory");
    let directory = temporary.path();
    write_table(directory, outcome);
    let (_reservation, port) = reserve_port();
    let address = format!("127.0.0.1:{port}");
    let start = |args: &str, log: &str| {
        let mut command = coordinator_command(directory, args);
        command.env("COORDINATOR_MQTT__LISTEN", &address);
        command.env("COORDINATOR_HTTP__LISTEN", "127.0.0.1:0");
        Process::start(command, directory.join(log))
    };
    let mut player = start(PLAY, "play.log");
    wait_until(|| player.read_log().contains("playing").then_some(()));
    assert!(player.stop(Signal::TERM));

    let rounds = "[rounds]\nperiod = '20ms'\nmax_delay = '1s'";
    let targets = if outcome == "label" { "[]" } else { "['sum']" };
    let settings = format!("fleet = 'lab'\ntargets = {targets}\n{rounds}\n{SMALL_MODEL_SETTINGS}");
    fs::write(directory.join("site/coordinator.toml"), settings).expect("the file is writable");
    let daemon = start("serve site", "serve.log");
    wait_until(|| daemon.read_log().contains("started").then_some(()));
    let _agents = ["left", "right"].map(|name| {
        Process::start(
            agent_command(&directory.join("boards").join(name)),
            directory.join(format!("{name}.log")),
        )
    });
    let _player = start(PLAY, "play.log");
    wait_until(|| is_done(&run_json(directory, "status site --json"))?.then_some(()));

    assert!(run_failing(directory, &format!("{PLAY} --agents 5")).contains("needs 2 agents"));
    assert!(run_failing(directory, "play site boards").contains("another recording"));
    assert!(run_failing(directory, "play other boards").contains("is not empty"));
}

#[test]
fn fleet_learns_played_classes() {
    play_until("label", |status| {
        let accuracy = status["live_accuracy"].as_f64()?;
        Some(status["labelled_rounds"].as_u64()? > 300 && accuracy > 0.75)
    });
}

#[test]
fn fleet_learns_played_targets() {
    play_until("target.sum", |status| {
        Some(status["labelled_rounds"].as_u64()? > 300 && status["live_mae"].as_f64()? < 0.35)
    });
}
