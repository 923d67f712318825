//! `coordinator settings`: prints the effective settings.

use std::path::PathBuf;

use anyhow::Result;
use reticent_fusion::Sampling;
use reticent_service::settings;
use reticent_sources::SourceSettings;

use super::fleet_option::FleetOption;
use crate::site::{ENVIRONMENT_PREFIX, Site};

/// Validate the settings, and print them with defaults and environment overrides applied
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  coordinator settings site
  COORDINATOR_SAMPLING__BUDGET=0.1 coordinator settings site")]
pub struct Args {
    /// The site directory
    #[arg(value_name = "DIR", default_value = ".")]
    site_directory: PathBuf,

    #[command(flatten)]
    fleet: FleetOption,
}

pub fn run(args: Args) -> Result<()> {
    let mut site = Site::open(&args.site_directory)?;
    let added_fleet = args.fleet.name.as_ref().filter(|&name| site.find_own_fleet() != Some(name));
    let text = if added_fleet.is_some() {
        let mut config = site.open_fleet(added_fleet)?.config;
        prepare_for_display(&mut config.sampling, &mut config.reference);
        toml::to_string(&config)?
    } else {
        prepare_for_display(&mut site.config.sampling, &mut site.config.reference);
        settings::format_toml(&site.config, ENVIRONMENT_PREFIX)?
    };
    print!("{text}");
    Ok(())
}

fn prepare_for_display(sampling: &mut Sampling, reference: &mut [SourceSettings]) {
    sampling.budget.get_or_insert(sampling.policy.default_budget());
    reference.iter_mut().for_each(SourceSettings::redact_arguments);
}
