//! The messages that the coordinator exchanges with Home Assistant's broker.

use reticent_broker::{Broker, Limits, Listener, allow_all};
use serde_json::json;

use crate::fleet::TestFleet;
use crate::mqtt_client::{MqttClient, build_runtime};

/// Runs `test` with a client of a new broker, and the settings that connect a site to that broker.
fn run_with_broker(test: impl FnOnce(MqttClient, &str)) {
    let runtime = build_runtime();
    let listener = Listener { address: ([127, 0, 0, 1], 0).into(), tls: None };
    let broker =
        runtime.block_on(async { Broker::start([listener], allow_all, Limits::default()) });
    let broker = broker.unwrap();
    let port = broker.addresses()[0].port();
    let client = MqttClient::connect(port, "", &["homeassistant/#", "reticent/#"]);
    test(client, &format!("[home_assistant]\nbroker.url = 'mqtt://127.0.0.1:{port}'"));
}

#[test]
fn entities_expire_reset_and_are_removed() {
    run_with_broker(|mut client, settings| {
        let obsolete_topic = "homeassistant/sensor/reticent_home/target_0/config";
        client.publish_retained(obsolete_topic, json!({ "name": "co" }));
        assert_ne!(client.wait_for_payload(obsolete_topic), "");
        let fleet = TestFleet::create(settings);
        fleet.run("label site busy --last 1m");
        let _daemon = fleet.start_daemon();

        let select = client.wait_for_json("homeassistant/select/reticent_home/label/config");
        assert_eq!(select["options"], json!(["busy"]));
        let sensor = client.wait_for_json("homeassistant/sensor/reticent_home/class/config");
        assert_eq!(sensor["expire_after"], 12);
        assert_eq!(client.wait_for_payload(obsolete_topic), "");

        let [command_topic, state_topic] =
            ["command_topic", "state_topic"].map(|key| select[key].as_str().unwrap());
        for _ in 0..2 {
            client.publish(command_topic, "busy");
            while client.wait_for_payload(state_topic) != "busy" {}
            assert_eq!(client.wait_for_payload(state_topic), "None");
        }
    });
}

#[test]
fn duplicate_fleet_name_is_reported_and_labels_refused() {
    run_with_broker(|client, settings| {
        let fleets = [(); 2].map(|()| TestFleet::create(settings));
        let daemons = fleets.each_ref().map(TestFleet::start_daemon);
        for daemon in &daemons {
            daemon.wait_for_log("home_assistant_name_clash");
        }
        client.publish("reticent/home/label", "busy");
        for (fleet, daemon) in fleets.iter().zip(&daemons) {
            daemon.wait_for_log("label_refused");
            assert_eq!(fleet.get_status()["labelled_rounds"], 0);
            assert!(!daemon.read_log().contains("mqtt_disconnected"));
        }
    });
}
