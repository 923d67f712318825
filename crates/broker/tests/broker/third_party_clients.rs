//! Third-party clients. Run these with `cargo test -p reticent-broker -- --ignored`.

use std::path::Path;
use std::process::Output;

use reticent_broker::{Broker, identity};
use tokio::process::Command;

use crate::fixtures::*;
use crate::tls::start_tls_broker;

/// Runs one of Mosquitto's tools as device `a`, over TLS.
async fn run_mosquitto_client(command_line: &str, broker: &Broker, directory: &Path) -> Output {
    let port = broker.addresses()[1].port();
    let command_line = format!("{command_line} -h 127.0.0.1 -p {port} -u a -P a-token --cafile");
    let mut words = command_line.split(' ');
    let mut command = Command::new(words.next().unwrap());
    command.args(words).arg(directory.join(identity::CA_FILE)).kill_on_drop(true);
    with_timeout(command.output()).await.unwrap()
}

#[tokio::test]
#[ignore = "needs mosquitto-clients"]
async fn mosquitto_clients_work_at_every_version_and_qos() {
    let (broker, directory) = start_tls_broker();
    let mut local_client = connect_local(&broker, "up/a").await;
    local_client.publish_retained("down/a", "permitted");
    local_client.publish_retained("down/b", "forbidden");
    for (version, qos) in
        ["311", "5"].into_iter().flat_map(|version| ["0", "1", "2"].map(|qos| (version, qos)))
    {
        let publish = format!("mosquitto_pub -V {version} -t up/a -q {qos} -m {qos}");
        assert!(run_mosquitto_client(&publish, &broker, directory.path()).await.status.success());
        assert_eq!(receive_event(&mut local_client).await, live_event("up/a", qos));

        let subscribe = format!("mosquitto_sub -V {version} -t # -q {qos} -C 1 -v");
        assert_eq!(
            run_mosquitto_client(&subscribe, &broker, directory.path()).await.stdout,
            b"down/a permitted\n"
        );
    }
}

#[tokio::test]
#[ignore = "needs python3 with paho-mqtt 2"]
async fn paho_subscribes_publishes_and_sets_will() {
    let (broker, directory) = start_tls_broker();
    let mut local_client = connect_local(&broker, "up/a").await;
    local_client.publish_retained("down/a", "echo");
    for version in ["4", "5"] {
        let mut paho = Command::new("python3");
        paho.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/broker/paho_echo.py")).arg(version);
        paho.arg(broker.addresses()[1].port().to_string())
            .arg(directory.path().join(identity::CA_FILE));
        assert!(with_timeout(paho.kill_on_drop(true).status()).await.unwrap().success());
        assert_eq!(receive_event(&mut local_client).await, live_event("up/a", "echo"));
        assert_eq!(receive_event(&mut local_client).await, live_event("up/a", "gone"));
    }
}
