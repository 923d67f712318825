//! `coordinator init`: creates a site's directory, optionally from a recording or an ONNX model.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reticent_broker::identity;
use reticent_protocol::Name;
use reticent_signal::HumanDuration;
use toml_edit::{Array, DocumentMut, value};

use super::seed::{FleetSeed, SeedArgs};
use crate::host::Host;
use crate::site::{
    CONFIG_FILE, CONFIG_TEMPLATE, Fleet, MEMBERS_DIRECTORY, SOURCES_DIRECTORY, Site, TLS_DIRECTORY,
};

/// Create the directory that a coordinator runs from
#[derive(Debug, clap::Args)]
#[command(
    after_help = "With --data, the first model is trained on every labelled round of the recording.

Examples:
  coordinator init site
  coordinator init site --period 10s --target co2
  coordinator init site --data recording.csv
  coordinator init site --data logs --labels spans.csv --period 1s --features mean,sd"
)]
pub struct Args {
    /// The directory to create. It must not exist, or be empty
    dir: PathBuf,

    /// The fleet's name, which is the first level of its topics
    #[arg(long, value_name = "NAME", default_value = "home")]
    fleet: Name,

    /// An additional name or address of this machine, for clients other than agents
    #[arg(long = "host", value_name = "NAME")]
    hosts: Vec<String>,

    #[command(flatten)]
    seed: SeedArgs,
}

/// The settings of a new site that differ from the template.
pub struct SiteSettings {
    pub fleet: Name,
    pub targets: Vec<String>,
    pub alarms: Vec<String>,
    pub period: Option<Duration>,
    /// Additional names in the broker's certificate.
    pub hosts: Vec<String>,
}

pub fn run(args: Args) -> Result<()> {
    let Args { dir: directory, fleet, hosts, seed: seed_args } = args;
    ensure_empty_directory(&directory)?;
    let seed = FleetSeed::load(&seed_args)?;
    let (targets, alarms) = (seed.targets.clone(), seed.alarms.clone());
    let settings = SiteSettings { fleet, targets, alarms, period: seed.period, hosts };
    create_site(&directory, &settings, |fleet| seed.initialize_fleet(fleet))?;

    let directory = directory.display();
    println!("Created {directory}. Its settings are in {directory}/{CONFIG_FILE}.");
    if !seed_args.input.data.is_empty() {
        println!(
            "Each board's [[source]] for the same features is in {directory}/{SOURCES_DIRECTORY}."
        );
    }
    println!(
        "Next:\n  coordinator enroll {directory} NAME    for each board\n  coordinator serve {directory}"
    );
    Ok(())
}

/// Creates a site that has no devices and no model.
pub fn create_untrained_site(directory: &Path, settings: &SiteSettings) -> Result<Site> {
    ensure_empty_directory(directory)?;
    create_site(directory, settings, create_empty_state)
}

/// Creates the databases of a fleet that has no devices and no model.
pub fn create_empty_state(fleet: &Fleet) -> Result<()> {
    Host::open(fleet)?.commit().map(drop)
}

/// Fails if `directory` exists, unless it is an empty directory.
pub fn ensure_empty_directory(directory: &Path) -> Result<()> {
    let is_empty = !directory.exists()
        || directory.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    ensure!(is_empty, "{} is not empty; expected a new or empty directory", directory.display());
    Ok(())
}

/// Writes the settings and certificates, and calls `initialize`. After a failure, `directory` is
/// left empty so that the command can be repeated.
fn create_site(
    directory: &Path,
    settings: &SiteSettings,
    initialize: impl FnOnce(&Fleet) -> Result<()>,
) -> Result<Site> {
    let mut builder = DirBuilder::new();
    builder.recursive(true).mode(0o700);
    builder.create(directory).with_context(|| format!("cannot create {}", directory.display()))?;
    let populate = || {
        fs::write(directory.join(CONFIG_FILE), render_config(settings)?)?;
        builder.create(directory.join(MEMBERS_DIRECTORY))?;
        builder.create(directory.join(TLS_DIRECTORY))?;
        identity::create(&directory.join(TLS_DIRECTORY), &settings.hosts)?;
        let site = Site::open(directory)?;
        initialize(&site.open_fleet(None)?).map(|()| site)
    };
    populate().inspect_err(|_| {
        for path in directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()) {
            _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
        }
    })
}

/// Returns the commented template of `coordinator.toml`, with the values of `settings`.
fn render_config(settings: &SiteSettings) -> Result<String> {
    let mut document: DocumentMut = CONFIG_TEMPLATE.parse()?;
    document["fleet"] = value(settings.fleet.as_str());
    document["targets"] = value(Array::from_iter(&settings.targets));
    document["alarms"] = value(Array::from_iter(&settings.alarms));
    if let Some(period) = settings.period {
        document["rounds"]["period"] = value(HumanDuration(period).to_string());
    }
    Ok(document.to_string())
}
