//! `device-agent run`.

use std::path::PathBuf;

use anyhow::Result;
use reticent_service::{logs, shutdown};
use tokio::runtime::Runtime;
use tracing::Level;

use crate::daemon::Daemon;
use crate::settings::Settings;

/// Read the sensors and report to the coordinator, until stopped
#[derive(clap::Args)]
#[command(after_help = "Examples:
  device-agent run kitchen
  DEVICE_AGENT_BROKER=mqtts://hub.local device-agent run kitchen")]
pub struct Args {
    /// The directory that `coordinator enroll` wrote
    #[arg(default_value = ".")]
    dir: PathBuf,
}

pub fn run(args: Args, runtime: &Runtime) -> Result<()> {
    // Logging starts before a settings error is returned, so that the error is logged.
    let settings = Settings::load(&args.dir);
    let log_fields = settings.iter().flat_map(|settings| {
        [("fleet", settings.fleet.as_str()), ("device", settings.name.as_str())]
    });
    logs::init(Level::INFO, &Vec::from_iter(log_fields))?;
    let settings = settings?;
    runtime.block_on(async {
        let shutdown_signal = shutdown::listen_for_signals()?;
        Daemon::start(settings)?.run(shutdown_signal).await
    })
}
