//! `coordinator recall`: fetches a span's slices from the devices' history.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use reticent_signal::HumanDuration;

use super::fleet_option::FleetOption;
use crate::api::RecallRequest;

/// Fetch every slice of a time span from the boards' history, without labelling it
#[derive(Debug, clap::Args)]
#[command(after_help = "A time without a zone is in the system's time zone.

Examples:
  coordinator recall site --last 10m
  coordinator recall site --from 14:20 --to 14:30")]
pub struct Args {
    /// The site directory
    #[arg(value_name = "DIR", default_value = ".")]
    site_directory: PathBuf,

    /// The start of the span
    #[arg(long, value_name = "TIME", required_unless_present = "last", conflicts_with = "last")]
    from: Option<String>,

    /// The end of the span [default: now]
    #[arg(long, value_name = "TIME")]
    to: Option<String>,

    /// The duration of the span, such as 10m
    #[arg(long, value_name = "DURATION")]
    last: Option<HumanDuration>,

    #[command(flatten)]
    fleet: FleetOption,
}

pub fn run(Args { site_directory, from, to, last, fleet }: Args) -> Result<()> {
    let (mut client, fleet) = fleet.connect(&site_directory)?;
    ensure!(
        client.is_daemon_running(),
        "the coordinator is not running, so no board can be asked. Start `coordinator serve`"
    );
    let [from, to] = [from, to].map(|time| time.map(Into::into));
    let rounds = client.recall_span(&fleet, RecallRequest { from, to, last, rounds: None })?.rounds;
    let round_count = rounds.end.since(rounds.start);
    println!(
        "Asked the connected boards for {round_count} rounds. `coordinator export` includes the slices once they arrive."
    );
    Ok(())
}
