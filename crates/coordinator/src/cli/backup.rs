//! `coordinator backup`: copies a site or one fleet consistently while the daemon may be running.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use reticent_protocol::Name;

use super::files::{copy_files, create_atomically};
use crate::api::Client;
use crate::site::{FLEET_CONFIG_FILE, MEMBERS_DIRECTORY, SOURCES_DIRECTORY, STATE_DIRECTORY, Site};
use crate::storage::copy_databases;

/// Copy the site's settings, credentials and state, whether or not the daemon is running
#[derive(Debug, clap::Args)]
#[command(
    after_help = "The backup is a complete site directory, and contains the site's private key.
To restore it, stop the daemon and replace the site directory with a copy of the backup.
The backup of one fleet is restored with `coordinator fleet DIR restore`.

Examples:
  coordinator backup site /mnt/backups/site-2027-01-08"
)]
pub struct Args {
    /// The site directory
    #[arg(value_name = "DIR")]
    site_directory: PathBuf,

    /// The directory to create. It must not exist, and must be outside DIR
    #[arg(value_name = "OUTPUT")]
    output_directory: PathBuf,

    /// Copy only this fleet
    #[arg(long, value_name = "NAME")]
    fleet: Option<Name>,
}

pub fn run(Args { site_directory, output_directory, fleet }: Args) -> Result<()> {
    let site = Site::open(&site_directory)?;
    let (output_name, mut failures) = (output_directory.display(), Vec::new());
    let populate = |output: &Path| match &fleet {
        Some(fleet) => {
            copy_state(&site, &site.resolve_fleet(Some(fleet))?, output)?;
            copy_fleet_files(&site, fleet, output)
        }
        None => copy_site(&site, output).map(|errors| failures = errors),
    };
    validate_output(&site, &output_directory)
        .and_then(|()| create_atomically(&output_directory, populate))
        .with_context(|| format!("cannot back up to {output_name}"))?;
    ensure!(
        failures.is_empty(),
        "{output_name} lacks the state of these fleets:\n{}",
        failures.join("\n")
    );
    let subject = fleet.map_or(site_directory.display().to_string(), |fleet| fleet.to_string());
    println!("Backed up {subject} to {output_name}.");
    Ok(())
}

/// Fails unless `output_directory` is a new path outside the site.
pub fn validate_output(site: &Site, output_directory: &Path) -> Result<()> {
    ensure!(!output_directory.try_exists()?, "the path exists; expected a new directory");
    let output_directory = std::path::absolute(output_directory)?;
    let existing_ancestor = output_directory.ancestors().find(|path| path.exists());
    ensure!(
        !(existing_ancestor.unwrap_or(&output_directory).canonicalize()?)
            .starts_with(site.directory.canonicalize()?),
        "the path is inside the site directory {}; expected a path outside it",
        site.directory.display()
    );
    Ok(())
}

/// Returns the error of each fleet whose state could not be copied, or fails if that is all of them.
fn copy_site(site: &Site, output_directory: &Path) -> Result<Vec<String>> {
    let (fleets, mut errors) = (site.list_fleets()?, Vec::new());
    for fleet in &fleets {
        let directory = site.build_fleet_directory(fleet);
        let output = output_directory.join(directory.strip_prefix(&site.directory)?);
        errors.extend(
            copy_state(site, fleet, &output).err().map(|error| format!("{fleet}: {error:#}")),
        );
    }
    ensure!(errors.is_empty() || errors.len() < fleets.len(), "{}", errors.join("\n"));
    // The members are copied after the databases, so they include every device in the state.
    copy_files(&site.directory, output_directory)?;
    Ok(errors)
}

fn copy_state(site: &Site, fleet: &Name, output_directory: &Path) -> Result<()> {
    Client::flush_journal(site, fleet)?;
    let state_directory = site.build_fleet_directory(fleet).join(STATE_DIRECTORY);
    copy_databases(&state_directory, &output_directory.join(STATE_DIRECTORY))
}

/// Copies all of `fleet` but its state, in the layout of a directory of `fleets`.
pub fn copy_fleet_files(site: &Site, fleet: &Name, output_directory: &Path) -> Result<()> {
    if site.find_own_fleet() != Some(fleet) {
        return copy_files(&site.build_fleet_directory(fleet), output_directory);
    }
    fs::write(
        output_directory.join(FLEET_CONFIG_FILE),
        site.config.to_fleet_config().format_toml()?,
    )?;
    let names = [MEMBERS_DIRECTORY, SOURCES_DIRECTORY].into_iter();
    names
        .filter(|name| site.directory.join(name).exists())
        .try_for_each(|name| copy_files(&site.directory.join(name), &output_directory.join(name)))
}
