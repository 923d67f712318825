//! `device-agent check`: tests the sensors and the connection to the coordinator.
//!
//! It changes no state and sends no hello. If an agent is running, it does not open the sensors or
//! disturb the agent's connection.

mod connection;
mod sensors;
mod warning_capture;

use std::num::NonZeroU16;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use reticent_edge::Store;
use reticent_service::storage::{self, ErrorKind};

use crate::settings::Settings;
use crate::store::SqliteStore;

/// Print a few readings and slices, and test the connection to the coordinator
#[derive(clap::Args)]
#[command(after_help = "Examples:
  device-agent check kitchen
  device-agent check kitchen --rounds 10")]
pub struct Args {
    /// The directory that `coordinator enroll` wrote
    #[arg(default_value = ".")]
    dir: PathBuf,
    /// The number of slices to print. Each takes one second
    #[arg(long, default_value = "3")]
    rounds: NonZeroU16,
}

pub async fn run(args: Args) -> Result<()> {
    let settings = Settings::load(&args.dir)?;
    let (features, round_count) = (settings.feature_names()?, args.rounds.get().into());
    let store = match SqliteStore::open_read_only(&settings.state_dir()) {
        Err(storage::Error { kind: ErrorKind::NotFound | ErrorKind::Older, .. }) => None,
        result => Some(result?),
    };
    let running_store = store.as_ref().filter(|_| storage::is_in_use(&settings.state_dir()));
    println!("{} of the fleet {}", settings.name, settings.fleet);
    let sensor_result = match running_store {
        Some(store) => sensors::print_history(store, round_count),
        None => sensors::sample_sources(&settings, round_count).await,
    };
    let results = [
        ("sensors", sensor_result),
        (
            "features",
            sensors::check_features(&features, store.as_ref().and_then(Store::load_state)),
        ),
        ("coordinator", connection::check_coordinator(&settings, running_store).await),
    ];
    println!();
    for (subject, result) in &results {
        match result {
            Ok(summary) => println!("ok      {subject}: {summary}"),
            Err(error) => println!("FAILED  {subject}: {error:#}"),
        }
    }
    ensure!(results.iter().all(|(_, result)| result.is_ok()), "the device is not ready");
    Ok(())
}
