//! A live site with simulated sensors, as a test fixture.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::sleep;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;
use tempfile::TempDir;
use tokio::net::TcpSocket;

use crate::harness::{
    Process, SMALL_MODEL_SETTINGS, agent_command, coordinator_command, reserve_port, run_json,
    run_ok, send_http_request, wait_until,
};

pub const CLASSES: [&str; 3] = ["empty", "busy", "=party"];
/// The mean reading by class and device. No single device separates all three classes.
const LEVELS: [[f32; 3]; 3] = [[0.0, 0.0, 0.0], [1.0, 0.0, 1.0], [1.0, 1.0, 0.0]];
pub const FIELDS: &str = "['level', 'noise']";
const FAST_ROUND_SETTINGS: &str =
    "[rounds]\nperiod = '20ms'\nmax_delay = '1s'\nbatch = 25\nfirst_labels = 40";

pub struct TestFleet {
    directory: TempDir,
    /// The index in [`CLASSES`] that the sensors currently simulate.
    class_index: Arc<AtomicUsize>,
    mqtt_port: u16,
    pub plain_mqtt_port: u16,
    pub http_address: String,
    /// The token of the application `app`.
    pub token: String,
    _reserved_sockets: [TcpSocket; 3],
}

impl TestFleet {
    /// Creates the site `site`, with `settings` as its coordinator.toml.
    pub fn create(settings: &str) -> Self {
        let directory = TempDir::new().unwrap();
        run_ok(directory.path(), "init site");
        fs::write(directory.path().join("site/coordinator.toml"), settings).unwrap();
        run_ok(directory.path(), "enroll site app --application");
        let token = fs::read_to_string(directory.path().join("site/enrolled/app/token")).unwrap();
        let ports = [(); 3].map(|()| reserve_port());
        let [mqtt_port, plain_mqtt_port, http_port] = ports.each_ref().map(|(_, port)| *port);
        TestFleet {
            directory,
            class_index: Arc::default(),
            mqtt_port,
            plain_mqtt_port,
            http_address: format!("127.0.0.1:{http_port}"),
            token: token.trim().to_owned(),
            _reserved_sockets: ports.map(|(socket, _)| socket),
        }
    }

    /// Creates a site with 20 ms rounds and a small model, and starts its daemon.
    pub fn start(settings: &str) -> (Self, Process) {
        let fleet =
            Self::create(&format!("{settings}\n{FAST_ROUND_SETTINGS}\n{SMALL_MODEL_SETTINGS}"));
        let daemon = fleet.start_daemon();
        (fleet, daemon)
    }

    /// The parent of the site directory.
    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    pub fn start_daemon(&self) -> Process {
        let mut command = coordinator_command(self.path(), "serve site");
        command
            .env("COORDINATOR_MQTT__LISTEN", format!("127.0.0.1:{}", self.mqtt_port))
            .env("COORDINATOR_MQTT__PLAIN", format!("127.0.0.1:{}", self.plain_mqtt_port))
            .env("COORDINATOR_HTTP__LISTEN", &self.http_address);
        let daemon = Process::start(command, self.path().join("coordinator.log"));
        daemon.wait_for_log("\"started");
        daemon
    }

    /// Starts the agent of the device `b{index}` in the directory of that name, enrolling it first
    /// if necessary.
    pub fn start_agent(&self, index: usize, fields: &str) -> Process {
        let directory = self.path().join(format!("b{index}"));
        if !directory.exists() {
            run_ok(self.path(), &format!("enroll site b{index} --out b{index}"));
        }
        let settings = fs::read_to_string(directory.join("agent.toml")).unwrap();
        let settings = settings.split("[[source]]").next().unwrap().trim_end_matches('#');
        let source = format!("[[source]]\nstdin = true\nmax_age = '1s'\nfields = {fields}\n");
        fs::write(directory.join("agent.toml"), format!("{settings}{source}")).unwrap();
        let mut command = agent_command(&directory);
        command.env("DEVICE_AGENT_BROKER", format!("mqtts://127.0.0.1:{}", self.mqtt_port));
        let mut agent = Process::start(command, self.path().join(format!("b{index}.log")));
        let (mut stdin, class_index) =
            (agent.child.stdin.take().unwrap(), self.class_index.clone());
        std::thread::spawn(move || {
            (0u32..).try_for_each(|tick| {
                sleep(Duration::from_millis(5));
                let noise = (f64::from(tick) * 1.7).sin() as f32 * 0.1;
                let level = LEVELS[class_index.load(Ordering::Relaxed)][index];
                writeln!(stdin, "{},{noise}", level + noise)
            })
        });
        agent
    }

    #[track_caller]
    pub fn run(&self, args: &str) -> String {
        run_ok(self.path(), args)
    }

    pub fn get_status(&self) -> Value {
        run_json(self.path(), "status site --json")
    }

    #[track_caller]
    pub fn wait_for_status(&self, predicate: impl Fn(&Value) -> bool) -> Value {
        wait_until(|| Some(self.get_status()).filter(&predicate))
    }

    /// Asserts that a GET request succeeds, and returns its body.
    #[track_caller]
    pub fn get_json(&self, path: &str) -> Value {
        let (code, body) =
            send_http_request(&self.http_address, &format!("GET {path}"), &self.token, "");
        assert_eq!(code, 200, "{path}: {body}");
        body
    }

    /// Returns the status code and the body.
    pub fn post_json(&self, path: &str, body: &Value) -> (u16, Value) {
        send_http_request(
            &self.http_address,
            &format!("POST {path}"),
            &self.token,
            &body.to_string(),
        )
    }

    /// Simulates the class with `class_index` for one second, and labels that second.
    pub fn label_class(&self, class_index: usize) {
        self.class_index.store(class_index, Ordering::Relaxed);
        sleep(Duration::from_millis(300));
        let from = Timestamp::now();
        sleep(Duration::from_secs(1));
        self.run(&format!(
            "label site {} --from {from} --to {}",
            CLASSES[class_index],
            Timestamp::now()
        ));
    }

    /// Labels the first `class_count` classes repeatedly, until each is predicted correctly.
    pub fn train_classes(&self, class_count: usize) {
        let is_predicted = |&class_index: &usize| {
            self.label_class(class_index);
            self.get_status()["prediction"]["class"] == CLASSES[class_index]
        };
        wait_until(|| ((0..class_count).filter(is_predicted).count() == class_count).then_some(()));
    }
}

pub fn count_present_devices(status: &Value) -> usize {
    status["devices"].as_array().unwrap().iter().filter(|device| device["present"] == true).count()
}
