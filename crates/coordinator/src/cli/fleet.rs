//! `coordinator fleet`: adds, removes and restores the fleets of a site.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use reticent_protocol::Name;
use reticent_service::storage::{self, lock_directory};
use reticent_signal::{HumanDuration, TableOptions};
use toml_edit::{DocumentMut, value};

use super::backup::{copy_fleet_files, validate_output};
use super::files::{copy_files, create_atomically};
use super::seed::{FleetSeed, SeedArgs};
use super::warm_start::WarmStart;
use crate::api::{Client, SiteCommand};
use crate::host::Host;
use crate::site::{
    CONFIG_FILE, FLEET_CONFIG_FILE, FLEETS_DIRECTORY, Fleet, FleetConfig, MEMBERS_DIRECTORY,
    STATE_DIRECTORY, Site,
};
use crate::storage::{copy_closed_databases, delete_databases};

/// Add, remove or restore a fleet, whether or not the daemon is running
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  coordinator fleet site add kitchen hall
  coordinator fleet site add press-2 --from press-1
  coordinator fleet site remove press-2 /mnt/backups/press-2
  coordinator fleet site restore /srv/kitchen-site --name kitchen")]
pub struct Args {
    /// The site directory
    #[arg(value_name = "DIR")]
    site_directory: PathBuf,

    #[command(subcommand)]
    operation: Operation,
}

#[derive(Debug, clap::Subcommand)]
enum Operation {
    /// Create fleets, each with its own members, model and state
    Add {
        /// The names, which are the first level of their topics
        #[arg(value_name = "NAME", required = true)]
        names: Vec<Name>,

        /// Start from the settings, devices, model and examples of this fleet
        #[arg(long, value_name = "FLEET", conflicts_with_all = ["model", "alarms", "data"])]
        from: Option<Name>,

        #[command(flatten)]
        seed: Box<SeedArgs>,
    },
    /// Stop a fleet, write its final backup, and delete it from the site
    Remove {
        /// The fleet
        name: Name,

        /// The backup to create. It must not exist, and must be outside DIR
        #[arg(value_name = "OUTPUT")]
        output_directory: PathBuf,
    },
    /// Add the fleet of a backup, or the own fleet of a stopped site
    Restore {
        /// The directory of the backup or of the site. It is not changed
        #[arg(value_name = "BACKUP")]
        backup_directory: PathBuf,

        /// A new name for the fleet, which its boards must then use
        #[arg(long)]
        name: Option<Name>,
    },
    /// Restart a fleet, with the current content of its fleet.toml
    Restart {
        /// The fleet
        name: Name,
    },
}

pub fn run(Args { site_directory, operation }: Args) -> Result<()> {
    let site = Site::open(&site_directory)?;
    match operation {
        Operation::Add { names, from, seed } => add_fleets(&site, &names, from.as_ref(), &seed),
        Operation::Remove { name, output_directory } => {
            remove_fleet(&site, &name, &output_directory)
        }
        Operation::Restore { backup_directory, name } => {
            restore_fleet(&site, &backup_directory, name)
        }
        Operation::Restart { name } => {
            site.open_fleet(Some(&name))?;
            let mut client = Client::connect(&site)?;
            ensure!(
                client.is_daemon_running(),
                "the coordinator is not running. Start `coordinator serve`"
            );
            client.notify_daemon(SiteCommand::RestartFleets(vec![name.clone()]))?;
            client.get_status(&name)?;
            println!("Restarted {name}.");
            Ok(())
        }
    }
}

fn add_fleets(site: &Site, names: &[Name], from: Option<&Name>, seed: &SeedArgs) -> Result<()> {
    ensure_names_are_free(site, names)?;
    if let Some(source) = from {
        ensure!(
            seed.input.options == TableOptions::default(),
            "--from copies the targets and the period, and takes no other option"
        );
        let warm_start = WarmStart::load(site, source)?;
        create_fleets(site, names, &warm_start.config, |fleet| warm_start.initialize_fleet(fleet))?;
    } else {
        let seed = FleetSeed::load(seed)?;
        let mut config = FleetConfig {
            targets: seed.targets.clone(),
            alarms: seed.alarms.clone(),
            ..FleetConfig::default()
        };
        config.rounds.period = seed.period.map_or(config.rounds.period, HumanDuration);
        create_fleets(site, names, &config, |fleet| seed.initialize_fleet(fleet))?;
    }
    let (directory, name) = (site.directory.display(), &names[0]);
    let subject =
        if names.len() == 1 { name.to_string() } else { format!("{} fleets", names.len()) };
    println!(
        "Added {subject}. Settings are in {directory}/{FLEETS_DIRECTORY}/{name}/{FLEET_CONFIG_FILE}.\nNext:\n  coordinator enroll {directory} NAME --fleet {name}    for each board"
    );
    Ok(())
}

fn ensure_names_are_free(site: &Site, names: &[Name]) -> Result<()> {
    let mut used_names = BTreeSet::from_iter(site.list_fleets()?);
    names.iter().try_for_each(|name| {
        ensure!(used_names.insert(name.clone()), "the site already has a fleet called {name}");
        Ok(())
    })
}

/// Creates each fleet with `config`, and starts those that were created. `initialize` writes a
/// template, of which they are copies.
pub fn create_fleets(
    site: &Site,
    names: &[Name],
    config: &FleetConfig,
    initialize: impl FnOnce(&Fleet) -> Result<()>,
) -> Result<()> {
    config.validate()?;
    let template = tempfile::tempdir_in(create_fleets_directory(site)?)?;
    fs::write(template.path().join(FLEET_CONFIG_FILE), config.format_toml()?)?;
    initialize(&Fleet::open(template.path(), &site.config.clock)?)?;
    let mut created = Vec::new();
    let result = names.iter().try_for_each(|name| {
        create_atomically(
            &site.directory.join(FLEETS_DIRECTORY).join(name.as_str()),
            |directory| {
                copy_fleet_directory(template.path(), directory)?;
                set_fleet_name(directory, name)
            },
        )
        .with_context(|| format!("cannot create the fleet {name}"))?;
        created.push(name.clone());
        Ok(())
    });
    result.and(Client::connect(site)?.notify_daemon(SiteCommand::RestartFleets(created)))
}

fn create_fleets_directory(site: &Site) -> Result<PathBuf> {
    let directory = site.directory.join(FLEETS_DIRECTORY);
    DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
    Ok(directory)
}

/// Copies a directory with a `fleet.toml`, whose databases are closed.
fn copy_fleet_directory(source: &Path, destination: &Path) -> Result<()> {
    copy_closed_databases(&source.join(STATE_DIRECTORY), &destination.join(STATE_DIRECTORY))?;
    copy_files(source, destination)
}

fn set_fleet_name(directory: &Path, name: &Name) -> Result<()> {
    let path = directory.join(FLEET_CONFIG_FILE);
    let mut document: DocumentMut = fs::read_to_string(&path)?.parse()?;
    document["fleet"] = value(name.as_str());
    Ok(fs::write(path, document.to_string())?)
}

fn remove_fleet(site: &Site, name: &Name, output_directory: &Path) -> Result<()> {
    let directory = site.build_fleet_directory(&site.resolve_fleet(Some(name))?);
    let context = || format!("cannot back up to {}", output_directory.display());
    validate_output(site, output_directory).with_context(context)?;
    let mut client = Client::connect(site)?;
    client.notify_daemon(SiteCommand::StopFleet(name.clone()))?;
    let state_directory = directory.join(STATE_DIRECTORY);
    let mut back_up = || {
        client.flush_fleet(name)?;
        let lock = lock_directory(&state_directory)
            .map_err(|kind| storage::Error::new(&state_directory, kind))?;
        create_atomically(output_directory, |output| copy_stopped_fleet(site, name, output))?;
        anyhow::Ok(lock)
    };
    let _state_lock = back_up()
        .inspect_err(|_| _ = client.notify_daemon(SiteCommand::RestartFleets(vec![name.clone()])))
        .with_context(context)?;

    // One rename removes the fleet, so that an interruption leaves it whole or absent.
    let trash = tempfile::tempdir_in(create_fleets_directory(site)?)?;
    if directory == site.directory {
        fs::rename(directory.join(MEMBERS_DIRECTORY), trash.path().join(MEMBERS_DIRECTORY))?;
        delete_databases(&state_directory)?;
    } else {
        fs::rename(&directory, trash.path().join(name.as_str()))?;
    }
    println!("Removed {name}. Its backup is {}.", output_directory.display());
    Ok(())
}

fn copy_stopped_fleet(site: &Site, name: &Name, output_directory: &Path) -> Result<()> {
    let state_directory = site.build_fleet_directory(name).join(STATE_DIRECTORY);
    copy_closed_databases(&state_directory, &output_directory.join(STATE_DIRECTORY))?;
    copy_fleet_files(site, name, output_directory)
}

fn restore_fleet(site: &Site, source: &Path, new_name: Option<Name>) -> Result<()> {
    let source_state = source.join(STATE_DIRECTORY);
    ensure!(
        source_state.is_dir(),
        "{} has no `{STATE_DIRECTORY}`; expected a backup or a site",
        source.display()
    );
    ensure!(
        !storage::is_in_use(&source_state),
        "a coordinator is serving {}. Stop it first, or what it stores later would be lost",
        source.display()
    );
    // The directory of a fleet inside a site that has crashed is complete only with that site's journal.
    let absolute_source = source.canonicalize()?;
    if let Some(directory) = absolute_source.ancestors().nth(2)
        && absolute_source.parent() == Some(&directory.join(FLEETS_DIRECTORY))
        && directory.join(CONFIG_FILE).exists()
        && let Some(name) = absolute_source.file_name().and_then(|name| name.to_str()?.parse().ok())
    {
        Client::flush_journal(&Site::open(directory)?, &name)?;
    }
    let source_site =
        (!source.join(FLEET_CONFIG_FILE).exists()).then(|| Site::open(source)).transpose()?;
    let old_name = match &source_site {
        Some(source_site) => source_site.resolve_fleet(None)?,
        None => Fleet::open(source, &site.config.clock)?.config.fleet,
    };
    let name = new_name.unwrap_or(old_name.clone());
    ensure_names_are_free(site, std::slice::from_ref(&name))
        .context("choose another name with --name")?;

    create_atomically(&site.directory.join(FLEETS_DIRECTORY).join(name.as_str()), |directory| {
        if let Some(source_site) = &source_site {
            Client::flush_journal(source_site, &old_name)?;
            copy_stopped_fleet(source_site, &old_name, directory)?;
        } else {
            copy_fleet_directory(source, directory)?;
        }
        set_fleet_name(directory, &name)?;
        Host::open(&Fleet::open(directory, &site.config.clock)?).map(drop)
    })
    .with_context(|| format!("cannot restore {}", source.display()))?;
    Client::connect(site)?.notify_daemon(SiteCommand::RestartFleets(vec![name.clone()]))?;
    println!(
        "Restored {name}. Its boards keep their tokens, and need `fleet = \"{name}\"` and this site's broker and CA."
    );
    Ok(())
}
