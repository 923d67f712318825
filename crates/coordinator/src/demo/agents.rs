//! The devices of `demo`: agent processes that connect to the embedded broker.

use std::collections::BTreeMap;
use std::io::BufReader;
use std::os::unix::process::CommandExt;
use std::pin::Pin;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use reticent_broker::{Broker, Credentials, Limits, Listener, LocalClient, Permissions};
use reticent_edge::replay::{ReplayInit, ReplayStep, read_item, write_item};
use reticent_fusion::Prediction;
use reticent_lab::{DeviceInput, Devices, Scenario, Traffic};
use reticent_protocol::{Name, Topics};
use reticent_service::mqtt::{Address, Event};
use reticent_service::shutdown;
use tokio::runtime::Runtime;
use tokio::time::{sleep, timeout};

/// On loopback, a message that has not arrived after this long is lost.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct AgentProcesses {
    /// Declared first, so that the agents are dropped before the broker.
    agents: Vec<Agent>,
    client: LocalClient,
    broker: Broker,
    topics: Topics,
    speed: Option<f64>,
    interrupted: Pin<Box<dyn Future<Output = ()>>>,
    runtime: Runtime,
}

struct Agent {
    name: Name,
    process: Child,
    stdin: ChildStdin,
    stdout: BufReader<ChildStdout>,
}

impl AgentProcesses {
    pub fn start(scenario: &Scenario, port: u16, speed: Option<f64>) -> Result<Self> {
        // The broker has its own thread, so that it keeps serving while this thread trains.
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let entered = runtime.enter();
        let interrupted = Box::pin(shutdown::listen_for_signals()?);
        let topics = Scenario::topics();
        let listener = Listener { address: ([127, 0, 0, 1], port).into(), tls: None };
        let limits = Limits { messages_per_second: 0, ..Limits::default() };
        let broker = Broker::start([listener], build_authenticator(scenario), limits)?;
        drop(entered);
        let client = runtime.block_on(broker.connect_local(&[topics.uplink_filter()]))?;
        let address = Address::from_socket(broker.addresses()[0], false);
        eprintln!(
            "The predictions: mosquitto_sub -h {} -p {} -t {}",
            address.host,
            address.port,
            topics.predictions()
        );
        let start_agent = |(name, features, seed): (&Name, &[String], u64)| {
            let (fleet, name) = (topics.0.clone(), name.clone());
            Agent::start(ReplayInit {
                broker: address.to_string(),
                fleet,
                name,
                features: features.to_vec(),
                seed,
            })
        };
        let agents = scenario.devices().map(start_agent).collect::<Result<_>>()?;
        Ok(AgentProcesses { agents, client, broker, topics, speed, interrupted, runtime })
    }

    /// Receives the `counts` of messages that the agents have sent, and then sleeps for `delay`.
    fn receive_messages(&mut self, counts: &[usize], delay: Duration) -> Result<Vec<Vec<Bytes>>> {
        let mut received: BTreeMap<Name, Vec<Bytes>> = BTreeMap::new();
        let receive_all = async {
            let mut remaining: usize = counts.iter().sum();
            while remaining > 0 {
                let event = timeout(MESSAGE_TIMEOUT, self.client.next_event())
                    .await
                    .context("timed out waiting for an agent's message")??;
                if let Event::Message { topic, payload, .. } = event {
                    received
                        .entry(
                            self.topics
                                .parse_uplink(&topic)
                                .context("received a message on an unexpected topic")?,
                        )
                        .or_default()
                        .push(payload);
                    remaining -= 1;
                }
            }
            if !delay.is_zero() {
                sleep(delay).await;
            }
            Ok(())
        };
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                () = &mut self.interrupted => bail!("interrupted"),
                result = receive_all => result,
            }
        })?;
        Ok(self
            .agents
            .iter()
            .map(|agent| received.remove(&agent.name).unwrap_or_default())
            .collect())
    }
}

/// Each agent may use its own two topics. Any other client may subscribe to the predictions.
fn build_authenticator(
    scenario: &Scenario,
) -> impl Fn(&Credentials) -> Option<Permissions> + use<> {
    let topics = Scenario::topics();
    let devices = BTreeMap::from_iter(
        scenario.devices().map(|(name, ..)| (topics.client_id(name), name.clone())),
    );
    move |credentials| {
        let (publish, subscribe) = match devices.get(&credentials.client_id) {
            Some(name) => (vec![topics.uplink(name)], vec![topics.downlink(name)]),
            None => (Vec::new(), vec![topics.predictions()]),
        };
        Some(Permissions { principal: credentials.client_id.clone(), publish, subscribe })
    }
}

impl Devices for AgentProcesses {
    fn step(&mut self, now: Duration, inputs: Vec<DeviceInput>) -> Result<Vec<Vec<Bytes>>> {
        let round_count = inputs.iter().map(|input| input.slices.len()).max().unwrap_or(0);
        for (agent, input) in self.agents.iter_mut().zip(inputs) {
            let slices =
                input.slices.iter().map(|&(round, values)| (round, values.to_vec())).collect();
            let step = ReplayStep { now, message_count: input.messages.len(), slices };
            input.messages.into_iter().for_each(|message| {
                self.client.publish(self.topics.downlink(&agent.name), message)
            });
            write_item(&mut agent.stdin, &step).with_context(|| agent.format_exit_error())?;
        }
        let read_count = |agent: &mut Agent| {
            read_item(&mut agent.stdout).with_context(|| agent.format_exit_error())
        };
        let counts = self.agents.iter_mut().map(read_count).collect::<Result<Vec<usize>>>()?;
        self.receive_messages(
            &counts,
            self.speed.map_or_default(|speed| Duration::from_secs_f64(round_count as f64 / speed)),
        )
    }

    fn publish(&mut self, prediction: &Prediction) -> Result<()> {
        self.client.publish(self.topics.predictions(), serde_json::to_vec(prediction)?);
        Ok(())
    }

    fn traffic(&mut self) -> Result<Vec<Traffic>> {
        let names = Vec::from_iter(self.agents.drain(..).map(|agent| agent.name.clone()));
        self.runtime.block_on(self.broker.shutdown());
        let traffic_by_client = self.broker.traffic();
        let get_traffic = |name| {
            let counters = traffic_by_client
                .get(&self.topics.client_id(name))
                .context("an agent never connected")?;
            Ok(Traffic::from_mqtt_bytes(counters.bytes_read, counters.bytes_written))
        };
        names.iter().map(get_traffic).collect()
    }
}

impl Agent {
    /// Starts the `device-agent` in the directory of this executable.
    fn start(init: ReplayInit) -> Result<Self> {
        let program = std::env::current_exe()?.with_file_name("device-agent");
        let mut command = Command::new(&program);
        // In its own process group, the agent gets no SIGINT from Ctrl-C. `Drop` stops it.
        command.arg("replay").stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let mut process = command.spawn().with_context(|| {
            format!(
                "cannot start {}: install both programs in one directory, or use scripts/demo",
                program.display()
            )
        })?;
        let (stdin, stdout) =
            process.stdin.take().zip(process.stdout.take()).context("the agent has no pipes")?;
        let mut agent =
            Agent { name: init.name.clone(), process, stdin, stdout: BufReader::new(stdout) };
        write_item(&mut agent.stdin, &init).with_context(|| agent.format_exit_error())?;
        Ok(agent)
    }

    fn format_exit_error(&self) -> String {
        format!("the agent of {} has stopped", self.name)
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        // The agent has no persistent state. An error means that it has already exited.
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
