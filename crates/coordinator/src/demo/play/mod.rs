//! `coordinator play`: feeds a recording to real agents as readings, and posts its labels.

mod site;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use reticent_protocol::Round;
use reticent_service::clock::Clock;
use reticent_service::mqtt::Session;
use reticent_service::{logs, shutdown};
use reticent_signal::{Outcomes, Table};
use serde_json::{Value, json};
use tracing::{Level, info};

use self::site::{PlaybackSite, SiteArgs};
use super::options::read_or_simulate_recording;
use crate::cli::data::DataArgs;

/// Readings have timestamps and are written this early, so that none is late on a busy machine.
const WRITE_AHEAD: Duration = Duration::from_secs(1);
/// A file of readings is truncated at this size.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Create a site and its boards' directories for a recording, and replay it to them until stopped
#[derive(Debug, clap::Args)]
#[command(
    after_help = "The site starts with no model. Each row's label is posted after its prediction is published.
With no --data, a simulated pump station is replayed.

Examples:
  coordinator play site boards &
  until [ -e site/play.json ]; do sleep 1; done
  coordinator serve site &
  for board in boards/*; do device-agent run $board & done"
)]
pub struct Args {
    #[command(flatten)]
    site: SiteArgs,

    /// Fail unless the recording has this number of devices
    #[arg(long, value_name = "N")]
    agents: Option<usize>,

    #[command(flatten)]
    input: DataArgs,
}

pub fn run(args: Args) -> Result<()> {
    logs::init(Level::INFO, &[("fleet", site::FLEET)])?;
    let table = read_or_simulate_recording(&args.input)?.table;
    let device_count = table.devices.len();
    ensure!(
        args.agents.is_none_or(|agents| agents == device_count),
        "the table has {device_count} devices, so it needs {device_count} agents"
    );
    let playback = PlaybackSite::open(&args.site, &table)?;
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(play_table(playback, table))
}

async fn play_table(playback: PlaybackSite, table: Table) -> Result<()> {
    let mut stop = pin!(shutdown::listen_for_signals()?);
    let (config, timing) = (&playback.site.config, playback.fleets[0].plan.timing);
    let (mut clock, mut labeller) =
        (Clock::new(&config.clock)?, Session::start(playback.build_labeller_options()?)?);
    let rows = table.splits.len();
    // The fleets' first rows are evenly spaced.
    let get_row = |fleet_index: usize, round: Round| {
        let offset = fleet_index * rows / playback.fleets.len();
        ((round.since(playback.first_round) + offset as u64) % rows as u64) as usize
    };
    let get_midpoint = |round| Timestamp::UNIX_EPOCH + timing.start_of(round) + timing.period / 2;
    // A label is posted after its prediction, so that it cannot leak into it.
    let label_delay = timing.round_at(2 * WRITE_AHEAD + config.rounds.max_delay.0).0;
    info!(event = "playing", rows, "playing the {rows} rows of the recording in a loop");

    let mut start = timing.round_at(clock.now() + WRITE_AHEAD);
    let mut round = start;
    loop {
        tokio::select! {
            () = &mut stop => return Ok(()),
            _ = labeller.next_event() => continue,
            () = clock.sleep_until(Some(timing.start_of(round) - WRITE_AHEAD)) => {}
        }
        // The monotonic clock stops during a suspend, but the fleet follows the system clock.
        if clock.wall_time() > clock.now() + WRITE_AHEAD / 2 {
            clock = Clock::new(&config.clock)?;
            start = timing.round_at(clock.now() + WRITE_AHEAD);
            round = start;
        }
        let labelled_round = Round(round.0 - label_delay);
        for (index, fleet) in playback.fleets.iter().enumerate() {
            let values = table.values.row(get_row(index, round));
            for device in &table.devices {
                let cells = device.columns.clone().map(|column| format!(",{}", values[column]));
                let line = format!("{}{}\n", get_midpoint(round), String::from_iter(cells));
                let file = playback.build_readings_path(fleet.name(), &device.name);
                append_line(&file, &line)
                    .with_context(|| format!("cannot write {}", file.display()))?;
            }
            if labelled_round >= start
                && let Some(mut label) = build_label(&table, get_row(index, labelled_round))
            {
                label["at"] = json!(get_midpoint(labelled_round));
                labeller.publish(fleet.topics().labels(), label.to_string());
            }
        }
        round = round + 1;
    }
}

fn append_line(path: &Path, line: &str) -> io::Result<()> {
    let mut file = File::options().append(true).create(true).open(path)?;
    if file.metadata()?.len() > MAX_FILE_BYTES {
        file.set_len(0)?;
    }
    file.write_all(line.as_bytes())
}

fn build_label(table: &Table, row: usize) -> Option<Value> {
    match &table.outcomes {
        Outcomes::Classification(classes) => Some(json!({ "label": classes[row].as_ref()? })),
        Outcomes::Regression { names, values } => {
            let finite = names.iter().zip(values.row(row)).filter(|(_, value)| value.is_finite());
            let target = BTreeMap::from_iter(finite);
            (!target.is_empty()).then(|| json!({ "target": target }))
        }
    }
}
