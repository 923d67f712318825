//! `coordinator demo`: replays a recording through real processes on one machine.

use anyhow::{Result, ensure};

use super::agents::AgentProcesses;
use super::replay::ReplayArgs;
use super::watch::WatchedDevices;

/// Speeds are in rounds per second.
const DEFAULT_WATCH_SPEED: f64 = 10.0;
const MIN_SPEED: f64 = 0.001;

/// Replay a recording through the embedded broker and one device-agent process per device
#[derive(Debug, clap::Args)]
#[command(after_help = "With no --data, a simulated pump station is replayed.

Examples:
  coordinator demo
  coordinator demo --watch
  coordinator demo --watch --label-share 0
  coordinator demo --data site.csv --json
  coordinator demo --port 1883 --speed 100 &
  mosquitto_sub -t demo/predictions")]
pub struct Args {
    /// Serve the dashboard, replay slowly, and keep running until Ctrl-C
    #[arg(long)]
    watch: bool,

    /// The dashboard's port on 127.0.0.1 [default: a free one]
    #[arg(
        long,
        value_name = "PORT",
        default_value_t = 0,
        hide_default_value = true,
        requires = "watch"
    )]
    http_port: u16,

    /// The broker's port on 127.0.0.1 [default: a free one]
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,

    /// The maximum number of rounds per second [default: 10 with --watch, otherwise no limit]
    #[arg(long, value_name = "ROUNDS")]
    speed: Option<f64>,

    #[command(flatten)]
    replay: ReplayArgs,
}

pub fn run(args: Args) -> Result<()> {
    let speed = args.speed.unwrap_or(DEFAULT_WATCH_SPEED);
    ensure!(speed >= MIN_SPEED, "--speed is {speed}; expected at least {MIN_SPEED}");
    if !args.watch {
        eprintln!("Add --watch to follow the replay on the dashboard.");
        return args
            .replay
            .run_replay(|scenario| AgentProcesses::start(scenario, args.port, args.speed));
    }
    args.replay.run_replay(|scenario| {
        let agents = AgentProcesses::start(scenario, args.port, None)?;
        WatchedDevices::start(scenario, agents, args.http_port, speed)
    })
}
