//! Clearing labels, and renaming, merging and deleting classes.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::fleet::{FIELDS, TestFleet};
use crate::harness::run_failing;

fn list_model_classes(status: &Value) -> Vec<&str> {
    let probabilities = status["prediction"]["probabilities"].as_object();
    probabilities.into_iter().flat_map(|map| map.keys().map(String::as_str)).collect()
}

#[test]
fn labels_and_classes_are_edited_without_daemon() {
    let fleet = TestFleet::create("");
    for (class, start) in [("a", 1_700_000_000), ("b", 1_700_010_000), ("c", 1_700_020_000)] {
        fleet.run(&format!("label site {class} --from {start} --to {}", start + 5_000));
    }
    for (args, expected_output, expected_classes) in [
        (
            "label site --clear --from 1700004000 --to 1700006000",
            "Cleared 1000 labels",
            json!(["a", "b", "c"]),
        ),
        ("class site rename a d", "4000 labelled rounds", json!(["d", "b", "c"])),
        ("class site merge b d", "5000 labelled rounds", json!(["d", "c"])),
        ("class site delete d", "9000 labelled rounds", json!(["c"])),
        ("label site --clear --from 1700000000 --to 1700030000", "Cleared 5000 labels", json!([])),
    ] {
        let output = fleet.run(args);
        assert!(output.contains(expected_output), "{args}: {output}");
        assert_eq!(fleet.get_status()["task"]["classes"], expected_classes, "{args}");
    }
    assert!(run_failing(fleet.path(), "class site delete d").contains("unknown class"));
}

#[test]
fn class_edits_reach_the_model_and_stored_predictions() {
    let (fleet, mut daemon) = TestFleet::start("");
    let _agents = [0, 1].map(|index| fleet.start_agent(index, FIELDS));
    fleet.train_classes(3);
    let before = fleet.get_status();
    let rename_time = before["prediction"]["time"].as_str().unwrap();

    let (code, body) =
        fleet.post_json("/classes/rename", &json!({ "from": "busy", "to": "occupied" }));
    assert!(code == 200 && body["rounds"].as_u64() >= Some(50), "{code} {body}");
    assert!(!daemon.stop(Signal::KILL));
    let _daemon = fleet.start_daemon();
    // Stored predictions are renamed at once, so only a newer one shows the model's classes.
    let restart_round = fleet.get_status()["clock"]["round"].as_u64();
    let status = fleet.wait_for_status(|status| {
        list_model_classes(status) == ["=party", "empty", "occupied"]
            && status["prediction"]["round"].as_u64() >= restart_round
            && status["task"]["classes"].as_array().unwrap().len() == 3
    });
    assert_eq!(status["task"]["classes"], json!(["empty", "occupied", "=party"]));
    assert!(status["classes"]["busy"].is_null(), "{status}");
    fleet.run(&format!("export site --to {rename_time}"));
    for file_name in ["predictions.csv", "slices.csv", "model/model.json"] {
        let text = fs::read_to_string(fleet.path().join("export").join(file_name)).unwrap();
        assert!(text.contains("occupied") && !text.contains("busy"), "{file_name}");
    }

    let merge = json!({ "from": "=party", "into": "occupied" });
    assert_eq!(fleet.post_json("/classes/merge", &merge).0, 200);
    let status = fleet.wait_for_status(|status| {
        list_model_classes(status) == ["empty", "occupied"]
            && status["prediction"]["class"] == "occupied"
    });
    assert_eq!(status["labelled_rounds"], before["labelled_rounds"]);

    fleet.train_classes(1);
    fleet.label_class(2);
    fleet.wait_for_status(|status| list_model_classes(status).contains(&"=party"));
    assert_eq!(fleet.post_json("/classes/delete", &json!({ "class": "=party" })).0, 200);
    fleet.wait_for_status(|status| {
        list_model_classes(status) == ["empty", "occupied"]
            && status["task"]["classes"] == json!(["empty", "occupied"])
    });
    assert_eq!(fleet.post_json("/classes/split", &json!({ "class": "empty" })).0, 400);
}
