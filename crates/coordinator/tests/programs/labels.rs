//! Labels from the command line, HTTP, MQTT and a reference sensor.

use std::fs;

use jiff::Timestamp;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fleet::{FIELDS, TestFleet};
use crate::harness::{run_failing, run_json, run_ok, wait_until};
use crate::mqtt_client::MqttClient;

const STORED_TOPIC: &str = "home/labels/stored";
const REFUSED_TOPIC: &str = "home/labels/refused";

fn connect_mqtt(fleet: &TestFleet) -> MqttClient {
    MqttClient::connect(fleet.plain_mqtt_port, &fleet.token, &[STORED_TOPIC, REFUSED_TOPIC])
}

#[test]
fn repeated_and_corrected_labels_are_scored_once() {
    let (fleet, _daemon) = TestFleet::start("");
    let _agent = fleet.start_agent(0, FIELDS);
    fleet.train_classes(2);
    let start_time = Timestamp::now();
    let is_unlabelled = |prediction: &Value| {
        prediction["time"].as_str().unwrap().parse::<Timestamp>().unwrap() > start_time
    };
    let prediction =
        wait_until(|| Some(fleet.get_json("/predictions")[0].clone()).filter(is_unlabelled));
    let (class, before) = (prediction["class"].as_str().unwrap(), fleet.get_status());
    let post_label = |label: &str| {
        fleet.post_json("/labels", &json!({ "label": label, "at": prediction["time"] })).1
    };
    let get_increases = || {
        let after = fleet.get_status();
        ["predicted", "right"].map(|key| {
            after["classes"][class][key].as_f64().unwrap()
                - before["classes"][class][key].as_f64().unwrap()
        })
    };

    let response = post_label("mistyped");
    assert_eq!([&response["rounds"], &response["reached"], &response["ahead"]], [1, 1, 0]);
    assert_eq!(response["new_classes"], json!(["mistyped"]));
    assert_eq!(get_increases(), [1.0, 0.0]);
    for expected_overwritten in [1, 0] {
        assert_eq!(post_label(class)["overwritten"], expected_overwritten);
        assert_eq!(get_increases(), [1.0, 1.0]);
    }
    assert_eq!(
        fleet.get_status()["labelled_rounds"],
        before["labelled_rounds"].as_u64().unwrap() + 1
    );
    assert_eq!(fleet.post_json("/labels", &json!({ "lable": "x" })).0, 400);
}

#[test]
fn command_reports_overwrites_new_classes_and_missing_data() {
    let fleet = TestFleet::create("");
    assert_eq!(
        fleet.run("label site ocupied --from 1700000000 --to 1700000060"),
        "Labelled 60 rounds: 0 with data, 0 still open, 60 with no data. Created the class \"ocupied\".\n"
    );
    let output = fleet.run("label site occupied --from 1700000000 --to 1700000100");
    assert!(output.contains("Overwrote a different label in 60 rounds."), "{output}");
    assert_eq!(fleet.get_status()["task"]["classes"], json!(["occupied"]));
}

#[test]
fn week_long_label_is_accepted() {
    let fleet = TestFleet::create("");
    let _daemon = fleet.start_daemon();
    assert!(fleet.run("label site normal --last 7d").starts_with("Labelled 604800 rounds"));
    assert_eq!(fleet.get_status()["labelled_rounds"], 604_800);
}

#[test]
fn round_limit_applies_to_every_interface() {
    let fleet = TestFleet::create("");
    let _daemon = fleet.start_daemon();
    let expected_error = "labels 2592000 rounds; expected at most 1000000";
    let build_day_label = |day: u64| {
        let rounds = json!({ "start": day * 86_400, "end": (day + 1) * 86_400 });
        json!({ "id": day, "label": "home", "rounds": rounds })
    };
    let labels = Value::from_iter((0..30).map(build_day_label));

    assert!(run_failing(fleet.path(), "label site home --last 30d").contains(expected_error));
    let (code, body) = fleet.post_json("/labels", &labels);
    assert!(code == 400 && body["error"].as_str().unwrap().contains(expected_error), "{body}");
    let mut client = connect_mqtt(&fleet);
    client.publish("home/labels", &labels);
    for day in 0..30 {
        assert_eq!(
            client.wait_for_json(REFUSED_TOPIC),
            json!({ "id": day, "error": body["error"] })
        );
    }
    let status = fleet.get_status();
    assert_eq!((&status["labelled_rounds"], &status["task"]["classes"]), (&json!(0), &json!([])));
}

#[test]
fn target_limit_applies_to_every_interface() {
    let fleet = TestFleet::create("targets = ['co']");
    let _daemon = fleet.start_daemon();
    let expected_error = "is 1e30; expected a magnitude of at most 1e15";

    assert!(run_failing(fleet.path(), "label site 1e30").contains(expected_error));
    let (code, body) = fleet.post_json("/labels", &json!({ "target": 1e30 }));
    assert!(code == 400 && body["error"].as_str().unwrap().contains(expected_error), "{body}");
    let mut client = connect_mqtt(&fleet);
    client
        .publish("home/labels", json!([{ "id": 1, "target": 1e30 }, { "id": 2, "target": 21.5 }]));
    assert_eq!(client.wait_for_json(REFUSED_TOPIC), json!({ "id": 1, "error": body["error"] }));
    assert_eq!(client.wait_for_json(STORED_TOPIC)["id"], 2);
    assert_eq!(fleet.get_status()["labelled_rounds"], 1);
}

#[test]
fn reference_sensor_supplies_targets() {
    let reference = "targets = ['co']\n[[reference]]\ncommand = 'while :; do echo 42; sleep 0.02; done'\nfields = ['co']\nmax_age = '1s'";
    let (fleet, _daemon) = TestFleet::start(reference);
    let _agent = fleet.start_agent(0, FIELDS);
    let status = fleet.wait_for_status(|status| status["live_mae"].is_f64());
    let estimate = &status["prediction"]["targets"][0];
    assert_eq!(estimate["name"], "co");
    assert!((estimate["mean"].as_f64().unwrap() - 42.0).abs() < 2.0, "{estimate}");
}

#[test]
fn label_file_is_atomic_without_daemon() {
    let directory = TempDir::new().unwrap();
    let path = directory.path();
    run_ok(path, "init site --period 1m");
    let rows = "Start;End;Label\r\n2026-03-01 10:00;2026-03-01 10:30;busy\r\n\r\n2026-03-01 11:00;2026-03-01 11:15;empty\r\n";
    fs::write(path.join("valid.csv"), rows).unwrap();
    fs::write(
        path.join("invalid.csv"),
        format!("{rows}2026-03-01 13:00;2026-03-01 12:00;empty\r\n"),
    )
    .unwrap();
    assert!(run_failing(path, "label site --file invalid.csv").contains("before it starts"));
    assert_eq!(run_json(path, "status site --json")["labelled_rounds"], 0);
    assert!(run_ok(path, "label site --file valid.csv").starts_with("Labelled 45 rounds"));

    let config_path = path.join("site/coordinator.toml");
    let config = fs::read_to_string(&config_path).unwrap();
    fs::write(&config_path, config.replace("\"1m\"", "\"2m\"")).unwrap();
    assert!(run_failing(path, "status site").contains("rounds.period"));
    assert!(run_failing(path, "init site").contains("empty"));
}
