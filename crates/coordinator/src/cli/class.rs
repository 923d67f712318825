//! `coordinator class`: renames, merges and deletes classes.

use std::path::PathBuf;

use anyhow::Result;

use super::fleet_option::FleetOption;
use crate::api::ClassEdit;

/// Rename, merge or delete a class
#[derive(Debug, clap::Args)]
#[command(after_help = "Merging and deleting cannot be undone.

Examples:
  coordinator class site rename ocupied occupied
  coordinator class site merge party occupied
  coordinator class site delete test")]
pub struct Args {
    /// The site directory
    #[arg(value_name = "DIR")]
    site_directory: PathBuf,

    #[command(flatten)]
    fleet: FleetOption,

    #[command(subcommand)]
    edit: ClassEdit,
}

pub fn run(args: Args) -> Result<()> {
    let (mut client, fleet) = args.fleet.connect(&args.site_directory)?;
    let round_count = client.edit_class(&fleet, args.edit.clone())?.rounds;
    let description = match args.edit {
        ClassEdit::Rename { from, to } => format!("Renamed {from:?} to {to:?}"),
        ClassEdit::Merge { from, into } => format!("Merged {from:?} into {into:?}"),
        ClassEdit::Delete { class } => format!("Deleted {class:?}"),
    };
    println!("{description}: {round_count} labelled rounds changed.");
    Ok(())
}
