//! Measures the QoS 1 throughput of this broker and of Mosquitto, which must be installed.
//!
//! `scripts/bench mosquitto`
//!
//! Each broker is a separate process on loopback. 100 clients publish to one subscriber. Each
//! sends a new message when one of its messages arrives, so a lost message lowers the rate.

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use reticent_broker::{Broker, Limits, Listener, allow_all};
use reticent_service::mqtt::{Address, Event, Options, Session};
use tokio::process::{Child, Command};
use tokio::time::timeout;

const CLIENT_COUNT: usize = 100;
const PAYLOAD: &[u8] = &[0; 200];
const RUN_DURATION: Duration = Duration::from_millis(1500);
const RUN_COUNT: usize = 5;

struct Measurement {
    messages_per_second: f64,
    /// The broker's CPU time per message.
    cpu_micros: f64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    if let Some(address) = env::args().nth(1) {
        return run_broker(address.parse()?).await;
    }
    println!("| In flight per client | Broker | Messages a second | Range | CPU µs a message |");
    println!("|--:|---|--:|--:|--:|");
    for in_flight in [1, 16] {
        let (mut embedded_runs, mut mosquitto_runs) = (Vec::new(), Vec::new());
        // Interleaved, so that other load on the host affects both equally.
        for _ in 0..RUN_COUNT {
            embedded_runs.push(measure_throughput(start_embedded, in_flight).await?);
            mosquitto_runs.push(measure_throughput(start_mosquitto, in_flight).await?);
        }
        let ratio = print_medians(in_flight, "Ours", embedded_runs)
            / print_medians(in_flight, "Mosquitto", mosquitto_runs);
        println!("| {in_flight} | Ours, times as many | {ratio:.2} | | |");
    }
    Ok(())
}

/// Prints a row of medians, and returns the median rate.
fn print_medians(in_flight: usize, broker: &str, runs: Vec<Measurement>) -> f64 {
    let (mut rates, mut micros): (Vec<_>, Vec<_>) =
        runs.iter().map(|run| (run.messages_per_second, run.cpu_micros)).unzip();
    rates.sort_by(f64::total_cmp);
    micros.sort_by(f64::total_cmp);
    let (min, rate, max, cpu) =
        (rates[0], rates[RUN_COUNT / 2], rates[RUN_COUNT - 1], micros[RUN_COUNT / 2]);
    println!("| {in_flight} | {broker} | {rate:.0} | {min:.0} to {max:.0} | {cpu:.1} |");
    rate
}

async fn run_broker(address: SocketAddr) -> Result<()> {
    let limits = Limits { messages_per_second: 0, ..Limits::default() };
    let _broker = Broker::start([Listener { address, tls: None }], allow_all, limits)?;
    std::future::pending().await
}

fn start_embedded(address: SocketAddr, _: &Path) -> Result<Child> {
    Ok(Command::new(env::current_exe()?).arg(address.to_string()).kill_on_drop(true).spawn()?)
}

fn start_mosquitto(address: SocketAddr, directory: &Path) -> Result<Child> {
    let (ip, port) = (address.ip(), address.port());
    let settings = format!(
        "listener {port} {ip}\nallow_anonymous true\nlog_dest none\nset_tcp_nodelay true\n\
         max_inflight_messages 0\nmax_queued_messages 0\n"
    );
    let file = directory.join("mosquitto.conf");
    fs::write(&file, settings)?;
    let mosquitto = Command::new("mosquitto").arg("-c").arg(file).kill_on_drop(true).spawn();
    mosquitto.context("cannot start mosquitto")
}

async fn measure_throughput(
    start: fn(SocketAddr, &Path) -> Result<Child>,
    in_flight: usize,
) -> Result<Measurement> {
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let directory = tempfile::tempdir()?;
    let broker = start(address, directory.path())?;
    let mut subscriber = connect(address, "subscriber", &["up/+"]).await?;
    let mut clients = Vec::new();
    for client in 0..CLIENT_COUNT {
        clients.push(connect(address, &client.to_string(), &[]).await?);
    }

    let (started, cpu_before) = (Instant::now(), read_cpu_time(&broker)?);
    for client in (0..CLIENT_COUNT).cycle().take(CLIENT_COUNT * in_flight) {
        clients[client].publish(format!("up/{client}"), PAYLOAD);
    }
    let mut message_count = 0.0;
    while started.elapsed() < RUN_DURATION {
        let Event::Message { topic, .. } = receive_event(&mut subscriber).await? else {
            bail!("disconnected")
        };
        clients[topic["up/".len()..].parse::<usize>()?].publish(topic, PAYLOAD);
        message_count += 1.0;
    }
    let cpu = read_cpu_time(&broker)? - cpu_before;
    Ok(Measurement {
        messages_per_second: message_count / started.elapsed().as_secs_f64(),
        cpu_micros: cpu.as_micros() as f64 / message_count,
    })
}

async fn connect(address: SocketAddr, client_id: &str, filters: &[&str]) -> Result<Session> {
    let mut options = Options::new(Address::from_socket(address, false), client_id);
    options.subscriptions = filters.iter().map(ToString::to_string).collect();
    let mut session = Session::start(options)?;
    ensure!(receive_event(&mut session).await? == Event::Connected);
    Ok(session)
}

async fn receive_event(session: &mut Session) -> Result<Event> {
    timeout(Duration::from_secs(30), session.next_event())
        .await
        .context("timed out waiting for the broker")
}

/// Returns the sum of the scheduler's run times for all threads of `process`.
fn read_cpu_time(process: &Child) -> Result<Duration> {
    let id = process.id().context("the broker has exited")?;
    let mut nanos = 0;
    for thread in fs::read_dir(format!("/proc/{id}/task"))? {
        let statistics = fs::read_to_string(thread?.path().join("schedstat"))?;
        nanos += statistics.split(' ').next().unwrap_or_default().parse::<u64>()?;
    }
    Ok(Duration::from_nanos(nanos))
}
