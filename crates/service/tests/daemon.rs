//! Logs, signals and systemd notifications are process-wide, so this test starts a child process.
#![allow(clippy::unwrap_used, reason = "a fixture that fails should fail its test")]

use std::env;
use std::os::unix::net::UnixDatagram;
use std::pin::pin;
use std::process::{Command, Stdio};
use std::time::Duration;

use reticent_service::{exit, logs, shutdown, systemd};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

const TEST_NAME: &str = "daemon_notifies_systemd_limits_logs_and_stops_on_sigterm";
const DAEMON_VARIABLE: &str = "RUN_AS_DAEMON";

#[tokio::main(flavor = "current_thread")]
async fn run_daemon() -> anyhow::Result<()> {
    logs::init(logs::Level::ERROR, &[("fleet", "home")])?;
    let mut stop = pin!(shutdown::listen_for_signals()?);
    let mut watchdog = systemd::Watchdog::from_environment();
    tracing::error!(target: "rumqttd::router", "disabled target");
    for _ in 0..25 {
        tracing::info!(event = "lost", device = "porch");
    }
    systemd::notify_ready();
    loop {
        tokio::select! {
            () = watchdog.send_keepalive() => {}
            () = &mut stop => anyhow::bail!("final error"),
        }
    }
}

#[test]
fn daemon_notifies_systemd_limits_logs_and_stops_on_sigterm() {
    if env::var_os(DAEMON_VARIABLE).is_some() {
        _ = exit::report_result(run_daemon());
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("notify");
    let systemd = UnixDatagram::bind(&socket).unwrap();
    systemd.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    // The shell sets WATCHDOG_PID to the process id that the daemon will have.
    let daemon = Command::new("sh")
        .args(["-c", r#"WATCHDOG_PID=$$ exec "$@""#, "sh"])
        .arg(env::current_exe().unwrap())
        .args(["--exact", TEST_NAME])
        .envs([(DAEMON_VARIABLE, "1"), ("RETICENT_LOG", "info"), ("WATCHDOG_USEC", "1000000")])
        .env("NOTIFY_SOCKET", &socket)
        .env_remove("RETICENT_LOG_FORMAT")
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();

    let notifications = [(); 2].map(|()| {
        let mut buffer = [0; 64];
        systemd.recv(&mut buffer).map(|length| buffer[..length].to_vec()).ok()
    });
    kill_process(Pid::from_child(&daemon), Signal::TERM).unwrap();
    let log = String::from_utf8(daemon.wait_with_output().unwrap().stderr).unwrap();
    assert_eq!(notifications, [Some(b"READY=1\n".to_vec()), Some(b"WATCHDOG=1\n".to_vec())]);

    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let events: Vec<_> = lines.iter().map(|line| line["event"].as_str().unwrap()).collect();
    assert_eq!(events, [&["lost"; 10][..], &["stopping", "logs_held_back", "failed"]].concat());
    assert_eq!(lines[11]["count"], 15);
    assert!(lines.iter().all(|line| line["fleet"] == "home"), "{log}");
}
