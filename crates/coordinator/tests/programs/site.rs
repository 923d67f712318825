//! The life cycle of a site: first model, restarts, exports and stored state.

use std::fs::{self, File};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;

use crate::fleet::{CLASSES, FIELDS, TestFleet, count_present_devices};
use crate::harness::{Process, coordinator_command, run_failing, run_json, run_ok};

#[test]
fn site_trains_adds_device_and_survives_kill() {
    let (fleet, mut daemon) = TestFleet::start("");
    let mut agents = vec![fleet.start_agent(0, FIELDS), fleet.start_agent(1, FIELDS)];
    let status = fleet.wait_for_status(|status| count_present_devices(status) == 2);
    assert!(status["waiting_for"].as_str().unwrap().contains("0 of 40"));
    fleet.train_classes(2);

    agents.push(fleet.start_agent(2, FIELDS));
    fleet.train_classes(3);
    let before = fleet.wait_for_status(|status| {
        status["devices"][2]["model_version"].is_u64()
            && status["prediction"]["devices"]["b2"] == "held"
    });

    assert!(!daemon.stop(Signal::KILL));
    let mut daemon = fleet.start_daemon();
    let after = fleet.wait_for_status(|status| {
        count_present_devices(status) == 3
            && status["prediction"]["round"].as_u64() > before["prediction"]["round"].as_u64()
    });
    assert_eq!(after["labelled_rounds"], before["labelled_rounds"]);
    assert!(after["model_version"].as_u64() >= before["model_version"].as_u64());
    assert!(run_failing(fleet.path(), "serve site").contains("another"));

    assert!(fleet.run("rollback site 1").contains("Model 1 is in use again"));
    assert!(run_failing(fleet.path(), "rollback site 9999").contains("model 9999 is not stored"));

    // A device with changed features is accepted, and a revoked device is disconnected.
    assert!(agents[1].stop(Signal::TERM));
    let mut changed_agent = fleet.start_agent(1, "['level', 'hum']");
    daemon.wait_for_log("features_changed");
    assert!(changed_agent.stop(Signal::TERM));
    fleet.run("revoke site b0");
    agents[0].wait_for_log("mqtt_login_refused");
    fleet.wait_for_status(|status| {
        ["held", "slice"].iter().any(|contribution| {
            status["prediction"]["devices"] == json!({ "b1": "nothing", "b2": contribution })
        })
    });

    assert!(daemon.stop(Signal::TERM));
    let token = fs::read_to_string(fleet.path().join("b0/token")).unwrap();
    assert!(!daemon.read_log().contains(token.trim()));
    assert!(!agents[0].read_log().contains(token.trim()));
    fleet.run("export site");
    let slices = fs::read_to_string(fleet.path().join("export/slices.csv")).unwrap();
    assert!(slices.starts_with("time,label,b"));
    assert!(slices.contains(",'=party,") && !slices.contains(",=party"));
}

#[test]
fn changed_alarms_are_pushed_and_unknown_alarms_reported() {
    let (fleet, mut daemon) = TestFleet::start("");
    let _agent = fleet.start_agent(0, FIELDS);
    fleet.train_classes(2);
    assert!(daemon.stop(Signal::TERM));
    let version = fleet.get_status()["model_version"].as_u64().unwrap();
    let config_path = fleet.path().join("site/coordinator.toml");
    let alarms = format!("alarms = [' {}', 'laek']\n", CLASSES[1].to_uppercase());
    fs::write(&config_path, alarms + &fs::read_to_string(&config_path).unwrap()).unwrap();
    let _daemon = fleet.start_daemon();
    let status = fleet
        .wait_for_status(|status| status["devices"][0]["model_version"].as_u64() > Some(version));
    assert_eq!(status["unlearned_alarms"], json!(["laek"]));
}

#[test]
fn daemon_and_command_wait_for_state_lock() {
    let (fleet, mut daemon) = TestFleet::start("");
    assert!(daemon.stop(Signal::TERM));
    assert!(!fleet.path().join("site/state/control.sock").exists());
    let lock = File::open(fleet.path().join("site/state")).unwrap();
    lock.lock().unwrap();
    std::thread::scope(|scope| {
        let daemon_thread = scope.spawn(|| fleet.start_daemon());
        let status_thread = scope.spawn(|| fleet.get_status());
        std::thread::sleep(Duration::from_millis(500));
        lock.unlock().unwrap();
        let _daemon = daemon_thread.join().unwrap();
        assert_eq!(status_thread.join().unwrap()["fleet"], "home");
        assert_eq!(fleet.get_status()["running"], true);
    });
}

#[test]
fn control_socket_supports_long_paths() {
    let (directory, site) = (TempDir::new().unwrap(), "x".repeat(200));
    run_ok(directory.path(), &format!("init {site}"));
    let mut command = coordinator_command(directory.path(), &format!("serve {site}"));
    command
        .env("COORDINATOR_MQTT__LISTEN", "127.0.0.1:0")
        .env("COORDINATOR_HTTP__LISTEN", "127.0.0.1:0");
    let daemon = Process::start(command, directory.path().join("log"));
    daemon.wait_for_log("\"started");
    assert_eq!(run_json(directory.path(), &format!("status {site} --json"))["running"], true);
}

#[test]
fn exported_model_imports_unchanged() {
    let directory = crate::replays::create_replay_directory();
    let path = directory.path();
    let mut init = coordinator_command(path, "init first --data site.csv");
    assert!(init.env("COORDINATOR_TRAINING__FIRST_STEPS", "30").output().unwrap().status.success());
    for args in ["export first --out a", "init second --model a/model", "export second --out b"] {
        run_ok(path, args);
    }
    let read_file = |export: &str, file_name: &str| {
        fs::read(path.join(export).join("model").join(file_name)).unwrap()
    };
    for file_name in ["trunk.onnx", "motor.head.onnx", "model.json"] {
        assert!(read_file("a", file_name) == read_file("b", file_name), "{file_name}");
    }
    let [expected, actual] = ["a", "b"].map(|export| {
        let model = reticent_nn::Model::from_onnx(read_file(export, "network.onnx")).unwrap();
        let mut predictor =
            reticent_nn::Predictor::new(&model, reticent_nn::Method::Diagonal).unwrap();
        predictor.predict(&[0.5; 160]).mean.to_vec()
    });
    assert!(expected.iter().zip(actual).all(|(expected, actual)| (expected - actual).abs() < 1e-4));

    fs::copy(path.join("a/model/flow.branch.onnx"), path.join("a/model/motor.branch.onnx"))
        .unwrap();
    assert!(run_failing(path, "init third --model a/model").contains("motor.branch.onnx"));
}

#[test]
fn corrupt_database_is_reported_and_not_modified() {
    let directory = reticent_fixtures::copy_fixture("classes");
    let database_path = directory.path().join("site/state/coordinator.db");
    let mut database = fs::read(&database_path).unwrap();
    database[8_192..].fill(0x55);
    fs::write(&database_path, &database).unwrap();
    assert!(run_failing(directory.path(), "label site open").contains("coordinator.db"));
    assert!(fs::read(&database_path).unwrap() == database);
}
