//! Sites that were stopped with frames in their outboxes resume with real processes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use reticent_fixtures::{copy_fixture, query_column};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{copy_with_fixed_clock, read_json};
use crate::harness::{
    Process, agent_command, coordinator_command, reserve_port, run_ok, send_http_request,
    wait_until,
};

/// Starts the agent in `directory`, with readings that the fixtures label `busy` or `co = 1`.
fn start_agent(directory: &Path, mqtt_port: u16) -> Process {
    let mut command = agent_command(directory);
    command.env("DEVICE_AGENT_BROKER", format!("mqtts://127.0.0.1:{mqtt_port}"));
    // A throttled agent would need a day to earn the bytes of its backlog.
    if fs::read_to_string(directory.join("agent.toml")).expect("settings").contains("[link]") {
        command.env("DEVICE_AGENT_LINK__BUDGET", "1 GB/day");
    }
    let mut agent = Process::start(command, directory.join("agent.log"));
    let mut input = agent.child.stdin.take().expect("a pipe");
    std::thread::spawn(move || {
        (0u32..).try_for_each(|index| {
            std::thread::sleep(Duration::from_millis(20));
            let noise = f64::from(index).sin() * 0.15;
            writeln!(input, "{},{noise}", 1.0 + noise)
        })
    });
    agent
}

/// Returns each stored verdict and slice as `COLUMN ROUND DEVICE HEX`.
fn query_evidence(fixture: &Path) -> BTreeSet<String> {
    let query = |column| {
        let sql = format!(
            "SELECT concat_ws(' ', '{column}', round, device, hex({column})) FROM evidence
             WHERE {column} IS NOT NULL"
        );
        query_column(&fixture.join("site/state/coordinator.db"), &sql)
    };
    ["verdict", "slice"].into_iter().flat_map(query).collect()
}

/// Returns the evidence in the fixture's outboxes, in the format of [`query_evidence`].
fn read_queued_evidence(fixture: &Path) -> BTreeSet<String> {
    let rows: Vec<(u64, u32, String, String)> = read_json(&fixture.join("queued.json"));
    let format_row = |(round, device, verdict, slice): (u64, u32, String, String)| {
        let columns = [("verdict", verdict), ("slice", slice)].into_iter();
        columns
            .filter(|(_, hex)| !hex.is_empty())
            .map(move |(column, hex)| format!("{column} {round} {device} {hex}"))
    };
    rows.into_iter().flat_map(format_row).collect()
}

/// Returns the slices in an agent's history. Their rounds change when its clock is synchronised.
fn query_history(directory: &Path) -> BTreeSet<Vec<u8>> {
    BTreeSet::from_iter(query_column(
        &directory.join("state/agent.db"),
        "SELECT slice FROM history",
    ))
}

/// Asserts that every non-empty cell of each row of `expected_file` is in a row of `actual_file`.
fn assert_rows_preserved(expected_file: &Path, actual_file: &Path) {
    let [expected_rows, actual_rows] = [expected_file, actual_file].map(|file| {
        let rows = csv::Reader::from_path(file).expect("a CSV file").into_deserialize();
        rows.collect::<Result<Vec<BTreeMap<String, String>>, _>>().expect("valid CSV")
    });
    assert!(!expected_rows.is_empty(), "{} has no rows", expected_file.display());
    for mut expected in expected_rows {
        expected.retain(|_, cell| !cell.is_empty());
        let mut candidates = actual_rows.iter().filter(|row| row["time"] == expected["time"]);
        assert!(
            candidates.any(|row| expected.iter().all(|(name, cell)| row.get(name) == Some(cell))),
            "{} lacks the row {expected:?}",
            actual_file.display()
        );
    }
}

/// Resumes fixture `name`, checks that it loses nothing, and trains it with `label`.
fn assert_site_resumes(name: &str, boards: &[&str], mut label: Value) {
    let fixture = copy_with_fixed_clock(name);
    let root = fixture.path();
    let boards = Vec::from_iter(boards.iter().map(|board| root.join("boards").join(board)));
    let histories = Vec::from_iter(boards.iter().map(|board| query_history(board)));
    let (stored, queued) = (query_evidence(root), read_queued_evidence(root));
    assert!(!queued.is_subset(&stored), "the outboxes hold no new evidence");

    let (_reservation, mqtt_port) = reserve_port();
    let mut command = coordinator_command(root, "serve site");
    command
        .env("COORDINATOR_MQTT__LISTEN", format!("127.0.0.1:{mqtt_port}"))
        .env("COORDINATOR_HTTP__LISTEN", "127.0.0.1:0");
    let mut coordinator = Process::start(command, root.join("coordinator.log"));
    let address = coordinator.wait_for_log("http://");
    let mut agents = Vec::from_iter(boards.iter().map(|board| start_agent(board, mqtt_port)));
    wait_until(|| queued.is_subset(&query_evidence(root)).then_some(()));

    let token = fs::read_to_string(root.join("site/enrolled/dashboard/token")).expect("a token");
    let send_request = |request: &str, body: &str| {
        let (code, response) = send_http_request(&address, request, token.trim(), body);
        assert_eq!(code, 200, "{request}: {response}");
        response
    };
    let initial_version = send_request("GET /status", "")["model_version"].as_u64();
    label["last"] = json!("3s");
    wait_until(|| {
        send_request("POST /labels", &label.to_string());
        let status = send_request("GET /status", "");
        (status["prediction"]["model_version"].as_u64() > initial_version).then_some(())
    });
    for process in agents.iter_mut().chain([&mut coordinator]) {
        assert!(process.stop(Signal::TERM));
    }

    assert!(stored.is_subset(&query_evidence(root)), "stored evidence was lost or changed");
    for (board, history) in boards.iter().zip(histories) {
        let lost_count = history.difference(&query_history(board)).count();
        assert_eq!(lost_count, 0, "{} lost slices", board.display());
    }
    run_ok(root, "export site --out resumed");
    for file in ["predictions.csv", "slices.csv"] {
        assert_rows_preserved(&root.join("export").join(file), &root.join("resumed").join(file));
    }
}

#[test]
fn classification_site_resumes() {
    let boards = ["desk", "hall", "attic", "door", "gate"];
    assert_site_resumes("classes", &boards, json!({ "label": "busy" }));
}

#[test]
fn regression_site_resumes() {
    let label = json!({ "target": { "co": 1, "nox": 100 } });
    assert_site_resumes("targets", &["north", "south"], label);
}

#[test]
fn local_policy_site_resumes() {
    assert_site_resumes("local", &["north"], json!({ "label": "busy" }));
}

#[test]
fn random_policy_site_resumes() {
    assert_site_resumes("random", &["north"], json!({ "label": "busy" }));
}

#[test]
fn playback_resumes() {
    let fixture = copy_fixture("played");
    let manifest: Value = read_json(&fixture.path().join("site/play.json"));
    let (_reservation, mqtt_port) = reserve_port();
    let mut command = coordinator_command(fixture.path(), "play site boards --data table.csv");
    command.env("COORDINATOR_MQTT__LISTEN", format!("127.0.0.1:{mqtt_port}"));
    let readings = fixture.path().join("boards/north/readings.csv");
    let count_readings = || fs::read_to_string(&readings).unwrap().lines().count();
    let initial_count = count_readings();

    let _player = Process::start(command, fixture.path().join("play.log"));
    wait_until(|| (count_readings() > initial_count).then_some(()));
    assert_eq!(read_json::<Value>(&fixture.path().join("site/play.json")), manifest);
}
