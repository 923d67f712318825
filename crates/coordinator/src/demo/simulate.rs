//! `coordinator simulate`: replays a recording with the whole fleet in this process.

use anyhow::Result;
use reticent_lab::SimulatedDevices;

use super::replay::ReplayArgs;

/// Replay a recording through the fleet's state machines, with no sockets
#[derive(Debug, clap::Args)]
#[command(after_help = "With no --data, a simulated pump station is replayed.

Examples:
  coordinator simulate --data site.csv
  coordinator simulate --data site.csv --policy local --budget 0.3 --json
  coordinator simulate --data logs --labels spans.csv --period 1s --features mean,sd
  coordinator simulate --data rooms.csv --label People --time Date,Time \\
      --device 's1=S1_*' --device 's2=S2_*'")]
pub struct Args {
    #[command(flatten)]
    replay: ReplayArgs,
}

pub fn run(args: Args) -> Result<()> {
    args.replay.run_replay(|scenario| Ok(SimulatedDevices::new(scenario)))
}
