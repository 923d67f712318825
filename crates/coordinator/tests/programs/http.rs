//! The HTTP API of a site and of `demo --watch`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rustix::process::Signal;
use serde_json::Value;

use crate::fleet::{FIELDS, TestFleet};
use crate::harness::{
    Process, WAIT_TIMEOUT, coordinator_command, run_json, run_ok, send_http_request, wait_until,
};

#[test]
fn api_requires_application_token() {
    let fleet = TestFleet::create("");
    fleet.run("enroll site desk");
    let device_token = fs::read_to_string(fleet.path().join("site/enrolled/desk/token")).unwrap();
    let _daemon = fleet.start_daemon();
    let get_code =
        |request_line, token| send_http_request(&fleet.http_address, request_line, token, "").0;
    for token in ["wrong", device_token.trim()] {
        for request_line in ["GET /status", "GET /slices", "POST /labels"] {
            assert_eq!(get_code(request_line, token), 401, "{request_line}");
        }
    }
    for request_line in ["GET /health", "GET /", "GET /dashboard/main.js"] {
        assert_eq!(get_code(request_line, ""), 200, "{request_line}");
    }
    wait_until(|| (get_code("GET /ready", "") == 200).then_some(()));
}

#[test]
fn stalled_clients_are_evicted_or_time_out() {
    let fleet = TestFleet::create("");
    let _daemon = fleet.start_daemon();
    let headers = format!(
        "POST /labels HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {}\r\nContent-Length: 30\r\n\r\n",
        fleet.token
    );
    let streams = Vec::from_iter((0..257).map(|_| {
        let mut stream = TcpStream::connect(&fleet.http_address).unwrap();
        stream.write_all(headers.as_bytes()).unwrap();
        stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        stream
    }));
    assert_eq!(send_http_request(&fleet.http_address, "GET /health", "", "").0, 200);

    let read_status_line = |mut stream: &TcpStream| {
        let mut status_line = [0; 12];
        stream.read_exact(&mut status_line).ok().map(|()| status_line)
    };
    assert_eq!(read_status_line(&streams[0]), None);
    assert_eq!(read_status_line(&streams[256]), Some(*b"HTTP/1.1 408"));
}

#[test]
fn time_ranges_select_the_same_rounds_everywhere() {
    let (fleet, _daemon) = TestFleet::start("");
    let _agent = fleet.start_agent(0, FIELDS);
    fleet.train_classes(2);
    let get_array = |path: &str| fleet.get_json(path).as_array().unwrap().clone();
    let latest =
        wait_until(|| Some(get_array("/predictions?count=30")).filter(|all| all.len() == 30));
    let [from, to] = [20, 10].map(|index| latest[index]["time"].as_str().unwrap());

    assert_eq!(get_array(&format!("/predictions?from={from}&to={to}")), latest[11..=20]);
    assert_eq!(get_array(&format!("/predictions?to={to}&count=3")), latest[11..14]);
    assert!(
        fleet
            .run(&format!("export site --from {from} --to {to}"))
            .starts_with("Wrote 10 predictions")
    );
    let series = fleet.get_json(&format!("/slices?from={from}&to={to}"));
    assert_eq!((&series["step"], &series["times"][0]), (&1.into(), &from.into()));
    assert_eq!(series["rounds"]["end"], latest[10]["round"]);

    // The sensor reads 0 or 1, plus noise of at most 0.1.
    let series = fleet.get_json("/slices?from=2020-01-01T00:00:00Z&points=1&device=b0");
    let level = &series["devices"][0]["features"][0];
    let [min, max] = ["min", "max"].map(|key| level[key][0].as_f64().unwrap());
    assert!(level["name"] == "level" && min.abs() < 0.11 && (max - 1.0).abs() < 0.11, "{series}");
    assert_eq!(series["devices"][0]["states"][0], "reported");

    for path in [
        "/slices?points=0",
        "/slices?device=b9",
        "/slices?from=soon",
        &format!("/predictions?from={to}&to={from}"),
        "/predictions?cuont=1",
    ] {
        let (code, body) =
            send_http_request(&fleet.http_address, &format!("GET {path}"), &fleet.token, "");
        assert!(code == 400 && body["error"].is_string(), "{path}: {code} {body}");
    }
}

#[test]
fn watched_demo_serves_api_and_matches_simulation() {
    let directory = crate::replays::create_replay_directory();
    let options = "--data site.csv --config small.toml --json";
    let report_path = directory.path().join("report.json");
    let mut command =
        coordinator_command(directory.path(), &format!("demo --watch --speed 1000 {options}"));
    command.stdout(File::create(&report_path).unwrap());
    let mut demo = Process::start(command, directory.path().join("log"));
    wait_until(|| demo.read_log().contains("has been played").then_some(()));
    let log = demo.read_log();
    let url = log.lines().find_map(|line| line.split_once("http://")).unwrap().1;
    let (address, token) = url.split_once("/#token=").unwrap();
    let get = |path: &str| send_http_request(address, &format!("GET {path}"), token, "");

    let status = get("/status").1;
    assert_eq!((&status["replay"], &status["scored"]), (&"over".into(), &420.into()));
    let page = get("/timeline?start=0&end=100000000").1;
    assert!(page["start"].as_u64() > Some(99_000_000), "the page size must be bounded");
    let page = get("/timeline?start=400&end=500").1;
    assert_eq!(page["predictions"][19]["confidence"], status["prediction"]["confidence"]);
    let confidence = status["prediction"]["confidence"].to_string();
    assert_eq!(
        format!("{:?}", confidence.parse::<f32>().unwrap()),
        confidence,
        "expected f32 precision"
    );
    let count_rounds = |span: &Value| {
        span["rounds"]["end"].as_u64().unwrap() - span["rounds"]["start"].as_u64().unwrap()
    };
    let spans = get("/labels?start=0&end=500").1;
    assert_eq!(spans.as_array().unwrap().iter().map(count_rounds).sum::<u64>(), 420);
    for path in ["/labels?start=9&end=1", "/labels?start=0&end=99999", "/timeline?start=x"] {
        assert_eq!(get(path).0, 400, "{path}");
    }
    assert_eq!(send_http_request(address, "POST /labels", token, r#"{"label":"idle"}"#).0, 400);

    assert!(demo.stop(Signal::INT));
    let report: Value = serde_json::from_slice(&fs::read(report_path).unwrap()).unwrap();
    assert_eq!(report, run_json(directory.path(), &format!("simulate {options}")));
}

#[test]
fn unresponsive_broker_is_healthy_but_not_ready() {
    let directory = tempfile::tempdir().unwrap();
    let unresponsive_broker = TcpListener::bind("127.0.0.1:0").unwrap();
    run_ok(directory.path(), "init site");
    let mut command = coordinator_command(directory.path(), "serve site");
    command.env("COORDINATOR_HTTP__LISTEN", "127.0.0.1:0").env(
        "COORDINATOR_MQTT__BROKER__URL",
        format!("mqtt://{}", unresponsive_broker.local_addr().unwrap()),
    );
    let daemon = Process::start(command, directory.path().join("log"));
    let address = daemon.wait_for_log("http://");
    assert_eq!(send_http_request(&address, "GET /health", "", "").0, 200);
    assert_eq!(send_http_request(&address, "GET /ready", "", "").0, 503);
}
