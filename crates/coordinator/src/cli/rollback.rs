//! `coordinator rollback`: publishes an earlier model again.

use std::path::PathBuf;

use anyhow::Result;
use reticent_protocol::ModelVersion;

use super::fleet_option::FleetOption;
use crate::host::Rollback;

/// Publish an earlier model again, and continue training from it
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  coordinator rollback site
  coordinator rollback site 40")]
pub struct Args {
    /// The site directory
    #[arg(value_name = "DIR")]
    site_directory: PathBuf,

    /// The model version to restore [default: the previous version]
    version: Option<u32>,

    #[command(flatten)]
    fleet: FleetOption,
}

pub fn run(args: Args) -> Result<()> {
    let (mut client, fleet) = args.fleet.connect(&args.site_directory)?;
    let Rollback { restored, model_version } =
        client.roll_back(&fleet, args.version.map(ModelVersion))?;
    println!("Model {restored} is in use again, as version {model_version}.");
    Ok(())
}
