//! `device-agent settings`.

use std::path::PathBuf;

use reticent_service::settings::format_toml;
use reticent_sources::SourceSettings;

use crate::settings::{ENVIRONMENT_PREFIX, Settings};

/// Validate the settings, and print them with defaults and environment overrides applied
#[derive(clap::Args)]
#[command(after_help = "Examples:
  device-agent settings kitchen
  DEVICE_AGENT_STORAGE__MEGABYTES=64 device-agent settings kitchen")]
pub struct Args {
    /// The directory that `coordinator enroll` wrote
    #[arg(default_value = ".")]
    dir: PathBuf,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut settings = Settings::load(&args.dir)?;
    settings.feature_names()?;
    settings.resolve_trust()?;
    settings.clock.validate()?;
    settings.sources.iter_mut().for_each(SourceSettings::redact_arguments);
    print!("{}", format_toml(&settings, ENVIRONMENT_PREFIX)?);
    Ok(())
}
