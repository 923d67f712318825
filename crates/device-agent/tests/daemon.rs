//! The `device-agent` binary, against a real broker and a scripted coordinator.

use std::collections::BTreeMap;
use std::collections::VecDeque;
use std::fs;
use std::process::{Output, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use reticent_broker::{Broker, Credentials, Limits, Listener, allow_all};
use reticent_protocol::{
    Command, DeviceConfig, Frame, RandomSampling, RoundTiming, Slice, UplinkMessage, decode_uplink,
    encode,
};
use reticent_service::clock::Clock;
use reticent_service::mqtt::{Address, Event, Login, Options, Session};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::process::{self, Child};
use tokio::time::timeout;

const SOURCE: &str = "[[source]]\ncommand = 'echo 1.5,2'\nfields = ['x', 'y']\nmax_age = '1h'\n";
const TOKEN: &str = "open-sesame";
/// The fleet clock minus the board's clock.
const SKEW: Duration = Duration::from_hours(1);
/// Turns a hang into a failure. No test depends on its value.
const TIMEOUT: Duration = Duration::from_secs(120);

struct TestEnvironment {
    directory: TempDir,
    coordinator: Session,
    clock: Clock,
    timing: RoundTiming,
    /// The remaining messages of the last payload.
    inbox: VecDeque<UplinkMessage>,
    _broker: Broker,
}

impl TestEnvironment {
    async fn new() -> Result<Self> {
        let authenticator = |client: &Credentials| {
            client.login.as_ref().filter(|login| login.password.expose() == TOKEN)?;
            allow_all(client)
        };
        let broker = Broker::start([Listener::loopback()], authenticator, Limits::default())?;
        let address = Address::from_socket(broker.addresses()[0], false);
        let directory = tempfile::tempdir()?;
        let header = format!("fleet = 'home'\nname = 'porch'\nbroker = '{address}'");
        fs::write(
            directory.path().join("agent.toml"),
            [&header, "token_file = 'token'", SOURCE].join("\n"),
        )?;
        fs::write(directory.path().join("token"), TOKEN)?;
        let mut coordinator = Session::start(Options {
            login: Some(Login { username: "coordinator".into(), password: TOKEN.into() }),
            subscriptions: vec!["home/up/porch".into()],
            ..Options::new(address, "coordinator")
        })?;
        assert_eq!(timeout(TIMEOUT, coordinator.next_event()).await?, Event::Connected);
        let timing =
            RoundTiming { period: Duration::from_millis(50), frame_rounds: 1, heartbeat_rounds: 0 };
        Ok(TestEnvironment {
            inbox: VecDeque::new(),
            directory,
            coordinator,
            clock: Clock::new(&Default::default())?,
            timing,
            _broker: broker,
        })
    }

    fn build_command(&self, name: &str) -> process::Command {
        let mut command = process::Command::new(env!("CARGO_BIN_EXE_device-agent"));
        command.arg(name).arg(self.directory.path()).kill_on_drop(true);
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn edit_file(&self, file: &str, from: &str, to: &str) -> Result<()> {
        let file = self.directory.path().join(file);
        Ok(fs::write(&file, fs::read_to_string(&file)?.replace(from, to))?)
    }

    /// Returns the device's next message. It answers hellos and time requests, and sends no `Ack`.
    async fn receive_message(&mut self) -> Result<UplinkMessage> {
        let message = loop {
            if let Some(message) = self.inbox.pop_front() {
                break message;
            }
            match timeout(TIMEOUT, self.coordinator.next_event()).await? {
                Event::Message { payload, .. } => {
                    self.inbox = decode_uplink(&payload).collect::<Result<_, _>>()?;
                }
                _ => anyhow::bail!("lost the connection to the broker"),
            }
        };
        let build_time =
            |request_time| Command::Clock { request_time, fleet_time: self.clock.now() + SKEW };
        let config = DeviceConfig {
            timing: self.timing,
            hard_budget: None,
            verdicts: false,
            compact: false,
            random_sampling: RandomSampling::Shared(1.0),
            gate: None,
        };
        let commands = match &message {
            UplinkMessage::Hello(hello) => {
                vec![build_time(hello.device_time), Command::Accept(config)]
            }
            UplinkMessage::Clock { device_time } => vec![build_time(*device_time)],
            _ => return Ok(message),
        };
        self.coordinator.publish("home/down/porch", encode(&commands));
        Ok(message)
    }

    async fn wait_for_frame(&mut self, predicate: impl Fn(&Frame) -> bool) -> Result<Frame> {
        loop {
            match self.receive_message().await? {
                UplinkMessage::Frame(frame) if predicate(&frame) => return Ok(frame),
                _ => {}
            }
        }
    }

    /// Runs `check`, and returns its output and whether it succeeded.
    async fn run_check(&mut self) -> Result<(String, bool)> {
        let mut output = std::pin::pin!(self.build_command("check").output());
        loop {
            tokio::select! {
                output = &mut output => {
                    let Output { stdout, status, .. } = output?;
                    return Ok((String::from_utf8(stdout)?, status.success()));
                }
                message = self.receive_message() => assert!(!matches!(message?, UplinkMessage::Hello(_))),
            }
        }
    }
}

/// Sends SIGTERM to `agent`, and returns its log.
async fn terminate_agent(agent: Child) -> Result<String> {
    let pid = agent.id().and_then(|id| Pid::from_raw(id as i32)).context("the agent has exited")?;
    kill_process(pid, Signal::TERM)?;
    let output = agent.wait_with_output().await?;
    assert!(output.status.success(), "{output:?}");
    Ok(String::from_utf8(output.stderr)?)
}

#[tokio::test]
async fn skewed_board_uses_fleet_rounds_and_logs_no_secret() -> Result<()> {
    let mut environment = TestEnvironment::new().await?;
    let before = environment.timing.round_at(environment.clock.now() + SKEW);
    let agent = environment.build_command("run").spawn()?;
    let frame = environment.wait_for_frame(|frame| !frame.body.slices.is_empty()).await?;
    let (round, slice) = &frame.body.slices[0];
    assert_eq!(*slice, Slice::Exact(vec![1.5, 2.0]));
    // The offset's error is at most half of the longest accepted round trip: 2.5 s.
    let after = environment.timing.round_at(environment.clock.now() + SKEW);
    assert!((before.0 - 50..after.0 + 50).contains(&round.0));

    let log = terminate_agent(agent).await?;
    for expected in [r#""event":"clock_set""#, r#""event":"stopped""#, r#""device":"porch""#] {
        assert!(log.contains(expected), "{log}");
    }
    assert!(!log.contains(TOKEN));
    Ok(())
}

#[tokio::test]
async fn unacknowledged_frames_survive_kill() -> Result<()> {
    let mut environment = TestEnvironment::new().await?;
    let mut agent = environment.build_command("run").spawn()?;
    let mut published = BTreeMap::new();
    let first = environment.wait_for_frame(|_| true).await?;
    while published.len() < 5 {
        let frame = environment.wait_for_frame(|_| true).await?;
        published.insert(frame.sequence, frame.body);
    }
    agent.kill().await?;

    let _agent = environment.build_command("run").spawn()?;
    for (sequence, body) in published {
        let retransmitted = environment
            .wait_for_frame(|frame| frame.instance != first.instance && frame.sequence == sequence);
        assert_eq!(retransmitted.await?.body, body);
    }
    Ok(())
}

#[tokio::test]
async fn running_agent_survives_check_and_second_agent() -> Result<()> {
    let mut environment = TestEnvironment::new().await?;
    let agent = environment.build_command("run").spawn()?;
    environment.wait_for_frame(|frame| !frame.body.slices.is_empty()).await?;
    let (output, succeeded) = environment.run_check().await?;
    assert!(succeeded && output.contains("left to the running agent"), "{output}");

    let second = environment.build_command("run").output().await?;
    assert!(String::from_utf8(second.stderr)?.contains("another daemon is using this directory"));
    assert!(!terminate_agent(agent).await?.contains("mqtt_disconnected"));

    environment.edit_file("agent.toml", "'y'", "'z'")?;
    let (output, succeeded) = environment.run_check().await?;
    assert!(!succeeded && output.contains("accepted [x, y], and now they are [x, z]"), "{output}");
    Ok(())
}

#[tokio::test]
async fn check_shows_readings_and_reports_wrong_token() -> Result<()> {
    let mut environment = TestEnvironment::new().await?;
    let (output, succeeded) = environment.run_check().await?;
    assert!(succeeded && output.contains("reading  x=1.5 y=2"), "{output}");
    assert!(
        output.contains("slice    x=1.5 y=2")
            && !environment.directory.path().join("state").exists()
    );

    environment.edit_file("token", "open", "shut")?;
    let (output, succeeded) = environment.run_check().await?;
    assert!(!succeeded && output.contains("refused the login"), "{output}");
    Ok(())
}

#[tokio::test]
async fn missing_source_exits_with_config_error() -> Result<()> {
    let environment = TestEnvironment::new().await?;
    environment.edit_file("agent.toml", SOURCE, "")?;
    let output = environment.build_command("run").output().await?;
    assert_eq!(output.status.code(), Some(78));
    assert!(String::from_utf8(output.stderr)?.contains("command = "));
    Ok(())
}
