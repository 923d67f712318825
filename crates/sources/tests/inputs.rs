//! Each kind of input, with real files, processes, terminals and brokers.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use reticent_broker::{Broker, Credentials, Limits, Listener, allow_all};
use reticent_sources::{DiscardReason, MAX_LINE_BYTES, SourceSettings, Sources};
use rustix::pty::{self, OpenptFlags};
use tokio::time::{sleep, timeout};

const ROUND: u64 = 1000;
/// Only a failing test waits this long.
const READING_TIMEOUT: Duration = Duration::from_secs(60);
/// Set in a child process of this test program that acts as the agent.
const AGENT_VARIABLE: &str = "RUN_AS_AGENT";

fn start_sources(directory: &Path, sources: &[&str]) -> Sources {
    let parse = |text: &&str| toml::from_str::<SourceSettings>(text).expect("valid settings");
    let settings: Vec<_> = sources.iter().map(parse).collect();
    let clock = Arc::new(|| Duration::from_secs(ROUND));
    Sources::start(&settings, directory, Duration::from_secs(1), clock).expect("the sources start")
}

async fn receive_reading(sources: &mut Sources) -> String {
    let reading =
        timeout(READING_TIMEOUT, sources.next_reading()).await.expect("a reading arrives");
    reading.expect("the sources have not ended").to_string()
}

/// Calls `report` periodically, like a sensor, until the reading `expected` arrives.
async fn wait_for_reading(sources: &mut Sources, expected: &str, mut report: impl FnMut()) {
    let sensor = async {
        loop {
            report();
            sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::select! {
        () = async { while receive_reading(sources).await != expected {} } => {}
        () = sensor => {}
    }
}

fn append_text(path: &Path, text: &str) {
    let file = File::options().create(true).append(true).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes())).expect("the file is writable");
}

/// Returns a command that runs `test` in a child process, as the agent.
fn build_agent_command(test: &str) -> Command {
    let mut agent = Command::new(std::env::current_exe().expect("this program has a path"));
    agent
        .args(["--exact", test])
        .env(AGENT_VARIABLE, "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::null());
    agent
}

#[tokio::test]
async fn sources_combine_into_one_slice() {
    let directory = tempfile::tempdir().unwrap();
    let mut sources = start_sources(
        directory.path(),
        &[
            "file = 'absent'\nfields = ['a']",
            "command = 'echo 1; echo 3; sleep 600'\nfields = ['b']\nfeatures = ['mean', 'max']",
        ],
    );
    assert_eq!(sources.feature_names(), ["a", "b_mean", "b_max"]);
    assert_eq!(
        [receive_reading(&mut sources).await, receive_reading(&mut sources).await],
        ["b=1", "b=3"]
    );
    assert_eq!(format!("{:?}", sources.close_round(ROUND).unwrap().values), "[NaN, 2.0, 3.0]");
    assert_eq!(sources.close_round(ROUND + 1), None);
}

#[tokio::test]
async fn file_is_followed_through_truncation_and_rotation() {
    let directory = tempfile::tempdir().unwrap();
    let (log, rotated) = (directory.path().join("log"), directory.path().join("log.1"));
    append_text(&log, "1\n2");
    let mut sources = start_sources(directory.path(), &["file = 'log'\nfields = ['x']"]);
    append_text(&log, "2\n3\n");
    assert_eq!(receive_reading(&mut sources).await, "x=3");

    fs::write(&log, "4.000000000\n").unwrap();
    assert_eq!(receive_reading(&mut sources).await, "x=4");

    fs::rename(&log, &rotated).unwrap();
    append_text(&rotated, "5\n");
    append_text(&log, "6\n");
    assert_eq!(
        [receive_reading(&mut sources).await, receive_reading(&mut sources).await],
        ["x=5", "x=6"]
    );

    fs::remove_file(&log).unwrap();
    append_text(&log, "7\n");
    assert_eq!(receive_reading(&mut sources).await, "x=7");
}

#[tokio::test]
async fn file_is_followed_through_hard_link() {
    let [writer, directory] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let log = writer.path().join("log");
    append_text(&log, "");
    fs::hard_link(&log, directory.path().join("link")).unwrap();
    let mut sources = start_sources(directory.path(), &["file = 'link'\nfields = ['x']"]);
    for value in 1..=3 {
        append_text(&log, &format!("{value}\n"));
        assert_eq!(receive_reading(&mut sources).await, format!("x={value}"));
    }
}

#[tokio::test]
async fn log_messages_name_the_source_and_the_cause() {
    let directory = tempfile::tempdir().unwrap();
    let log = directory.path().join("agent.log");
    let subscriber = tracing_subscriber::fmt().json().with_writer(File::create(&log).unwrap());
    let _guard = tracing::subscriber::set_default(subscriber.finish());
    let settings = [
        "serial = 'ttyUSB9'\nfields = ['a']",
        "command = 'echo boot; echo 1; sleep 600'\nfields = ['b']",
    ];
    let mut sources = start_sources(directory.path(), &settings);
    receive_reading(&mut sources).await;
    (0..5).for_each(|round| _ = sources.close_round(ROUND + round));

    let parse = |line: &str| serde_json::from_str::<serde_json::Value>(line).unwrap();
    let log = fs::read_to_string(log).unwrap();
    let messages =
        String::from_iter(log.lines().map(|line| parse(line)["fields"]["message"].to_string()));
    for expected in [
        "cannot read the source ttyUSB9: No such file",
        "the source echo skipped text that is not a reading",
        "the field a of ttyUSB9 has no value: no reading has arrived",
    ] {
        assert!(messages.contains(expected), "{messages}");
    }
    assert_eq!(sources.list_missing_features(), [0]);
}

#[tokio::test]
async fn command_restarts_and_drops_partial_line_on_failure() {
    let directory = tempfile::tempdir().unwrap();
    let command = "if [ -e ran ]; then printf 3; else touch ran; echo 1; printf 2; exit 1; fi";
    let mut sources =
        start_sources(directory.path(), &[&format!("command = '{command}'\nfields = ['x']")]);
    for expected in ["x=1", "x=3", "x=3"] {
        assert_eq!(receive_reading(&mut sources).await, expected);
    }
}

#[tokio::test]
async fn pipeline_ends_when_agent_is_killed() {
    if std::env::var_os(AGENT_VARIABLE).is_some() {
        let pipeline = "trap '' TERM; (echo up >&2; sleep 120; echo outlived >&2) | cat";
        let source = format!("command = \"{pipeline}\"\nfields = ['x']");
        receive_reading(&mut start_sources(Path::new(""), &[&source])).await;
        return;
    }
    let mut agent = build_agent_command("pipeline_ends_when_agent_is_killed");
    let mut agent = agent.stderr(Stdio::piped()).spawn().unwrap();
    let mut shared_stderr = agent.stderr.take().unwrap();
    shared_stderr.read_exact(&mut [0; b"up\n".len()]).unwrap();
    agent.kill().unwrap();
    agent.wait().unwrap();
    // The pipe reaches its end when the last process that holds it exits.
    assert_eq!(io::read_to_string(shared_stderr).unwrap(), "");
}

#[tokio::test]
async fn standard_input_is_read_to_its_end() {
    if std::env::var_os(AGENT_VARIABLE).is_some() {
        let mut sources = start_sources(Path::new(""), &["stdin = true\nfields = ['x']"]);
        while let Some(reading) = sources.next_reading().await {
            writeln!(io::stderr(), "{reading}").unwrap();
        }
        return;
    }
    let mut agent = build_agent_command("standard_input_is_read_to_its_end")
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    agent.stdin.take().unwrap().write_all(b"1\n2").unwrap();
    assert_eq!(agent.wait_with_output().unwrap().stderr, b"x=1\nx=2\n");
}

#[tokio::test]
async fn serial_port_is_locked_and_reopened() {
    let directory = tempfile::tempdir().unwrap();
    let port = directory.path().join("ttyUSB0");
    let mut sources =
        start_sources(directory.path(), &["serial = 'ttyUSB0'\nfields = ['plugged', 'x']"]);
    for plugged in 1..=2 {
        let terminal =
            pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();

        pty::grantpt(&terminal).and_then(|()| pty::unlockpt(&terminal)).unwrap();
        let name = pty::ptsname(&terminal, []).unwrap();
        std::os::unix::fs::symlink(OsStr::from_bytes(name.as_bytes()), &port).unwrap();

        let mut sensor = File::from(terminal);
        let report = || write!(sensor, "{plugged},2.5\r\n").unwrap();
        wait_for_reading(&mut sources, &format!("plugged={plugged} x=2.5"), report).await;
        // Root is exempt from `TIOCEXCL`, but not from the lock.
        let flags = rustix::fs::OFlags::NOCTTY;
        let second_reader =
            rustix::fs::open(&port, flags, rustix::fs::Mode::empty()).map(File::from);
        assert_eq!(second_reader.is_ok(), rustix::process::geteuid().is_root());
        assert!(!second_reader.is_ok_and(|file| file.try_lock().is_ok()));
        fs::remove_file(&port).unwrap();
    }
}

#[tokio::test]
async fn mqtt_reads_retained_and_skips_oversized_messages() {
    let needs_password = |client: &Credentials| {
        let password = client.login.as_ref()?.password.expose();
        allow_all(client).filter(|_| password == "sesame")
    };
    let broker = Broker::start([Listener::loopback()], needs_password, Limits::default()).unwrap();
    let mut sensors = broker.connect_local(&["old".into()]).await.unwrap();
    sensors.publish_retained("old", "19");
    // The client receives `Connected` and then its own message, which is retained by then.
    for _ in 0..2 {
        sensors.next_event().await.unwrap();
    }

    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("password"), "sesame\n").unwrap();
    let source = format!(
        "mqtt = 'mqtt://{}'
         username = 'me'
         password_file = 'password'
         fields = [{{ name = 'a', topic = 'old' }}, {{ name = 'b', topic = 'hall/door' }}]",
        broker.addresses()[0]
    );
    let mut sources = start_sources(directory.path(), &[&source]);
    wait_for_reading(&mut sources, "b=1", || sensors.publish("hall/door", r#"{"b":"ON"}"#)).await;
    sensors.publish("hall/door", " ".repeat(MAX_LINE_BYTES));
    wait_for_reading(&mut sources, "b=0", || sensors.publish("hall/door", r#"{"b":"OFF"}"#)).await;

    assert_eq!(format!("{:?}", sources.close_round(ROUND).unwrap().values), "[19.0, 0.0]");
    assert_eq!(sources.count_discards(), [(DiscardReason::TooLong, 1)].into());
}
