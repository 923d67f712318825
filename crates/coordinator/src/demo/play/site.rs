//! Creates or reopens the site and the boards' directories of `coordinator play`.

use std::fs::{self, File};
use std::io::Write;
use std::iter;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, ensure};
use reticent_broker::identity::CA_FILE;
use reticent_learn::table;
use reticent_protocol::{Name, Round};
use reticent_service::Secret;
use reticent_service::mqtt::{Address, Login, Options};
use reticent_service::tls::Trust;
use reticent_signal::Table;
use serde::{Deserialize, Serialize};

use crate::cli::member_files::AgentTemplate;
use crate::cli::{enroll, fleet, init};
use crate::site::{ENROLLED_DIRECTORY, Fleet, Site};

/// The site's own fleet. The others are `lab-2`, `lab-3` and so on.
pub const FLEET: &str = "lab";
/// The application that posts the labels, and one for the dashboard.
const APPLICATIONS: [&str; 2] = [LABELLER, "dashboard"];
const LABELLER: &str = "labeller";
/// Contains the [`PlaybackManifest`] and the first round. It is written last, and so marks a complete site.
const MANIFEST_FILE: &str = "play.json";
const READINGS_FILE: &str = "readings.csv";
/// Each row has a label, and the broker throttles a client at 1,000 packets a second.
const MAX_ROWS_PER_SECOND: u64 = 500;

#[derive(Debug, clap::Args)]
pub struct SiteArgs {
    /// The coordinator's directory: a new one, or one that this command created for the same recording
    dir: PathBuf,

    /// The parent of the boards' directories
    boards: PathBuf,

    /// Rows per second
    #[arg(long, value_name = "ROWS", default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..=50))]
    speed: u64,

    /// The number of fleets. Each replays the recording from a different row
    #[arg(long = "fleets", value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=100))]
    fleet_count: u8,

    /// The coordinator's name or address, for the agents
    #[arg(long, value_name = "NAME", default_value = "localhost")]
    host: String,
}

/// The properties that cannot change once a site has started. The field names are stored keys.
#[derive(PartialEq, Serialize, Deserialize)]
struct PlaybackManifest {
    devices: Vec<(Name, Vec<String>)>,
    targets: Vec<String>,
    period: Duration,
    /// The number of fleets besides the site's own.
    #[serde(default)]
    added_fleet_count: u8,
}

impl PlaybackManifest {
    /// Returns the name of each fleet, with the site's own first.
    fn list_fleets(&self) -> Result<Vec<Name>> {
        let added = (0..self.added_fleet_count).map(|index| format!("{FLEET}-{}", index + 2));
        iter::once(FLEET.to_owned()).chain(added).map(|name| Ok(name.parse()?)).collect()
    }
}

pub struct PlaybackSite {
    pub site: Site,
    /// The first is the site's own.
    pub fleets: Vec<Fleet>,
    /// The round of the table's first row.
    pub first_round: Round,
    boards: PathBuf,
    broker: Address,
}

impl PlaybackSite {
    /// Opens the site for `table`, and creates it on the first run.
    pub fn open(args: &SiteArgs, table: &Table) -> Result<Self> {
        let row_rate = u64::from(args.fleet_count) * args.speed;
        ensure!(
            row_rate <= MAX_ROWS_PER_SECOND,
            "--fleets times --speed is {row_rate}, expected at most {MAX_ROWS_PER_SECOND}"
        );
        let manifest = PlaybackManifest {
            devices: table::list_devices(table)?,
            targets: table::list_targets(table),
            period: Duration::from_millis(1_000 / args.speed),
            added_fleet_count: args.fleet_count - 1,
        };
        let manifest_path = args.dir.join(MANIFEST_FILE);
        if !manifest_path.exists() {
            let first_round = create_site(args, &manifest)?;
            fs::write(&manifest_path, serde_json::to_vec(&(&manifest, first_round))?)?;
        }
        let (stored, first_round): (PlaybackManifest, Round) =
            serde_json::from_slice(&fs::read(&manifest_path)?)?;
        ensure!(
            stored == manifest,
            "{} was created for another recording, speed or number of fleets. Empty it and {} to start again",
            args.dir.display(),
            args.boards.display()
        );
        let site = Site::open(&args.dir)?;
        let broker = enroll::resolve_broker_address(&site, Some(&args.host))?;
        let names = manifest.list_fleets()?;
        let fleets = names.iter().map(|name| site.open_fleet(Some(name))).collect::<Result<_>>()?;
        Ok(PlaybackSite { fleets, site, first_round, boards: args.boards.clone(), broker })
    }

    /// Returns the file that the agent of `device` in `fleet` follows.
    pub fn build_readings_path(&self, fleet: &Name, device: &str) -> PathBuf {
        build_board_directory(&self.boards, fleet, device).join(READINGS_FILE)
    }

    /// Returns the MQTT options of the application that posts the labels.
    pub fn build_labeller_options(&self) -> Result<Options> {
        let directory = get_application_directory(&self.site, LABELLER);
        let password = Secret::read(&directory.join("token"))?;
        Ok(Options {
            trust: Trust::Fleet(directory.join(CA_FILE)),
            login: Some(Login { username: LABELLER.to_owned(), password }),
            ..Options::new(self.broker.clone(), LABELLER)
        })
    }
}

/// Returns `boards/DEVICE` for the site's own fleet, and otherwise `boards/DEVICE.FLEET`.
fn build_board_directory(boards: &Path, fleet: &Name, device: &str) -> PathBuf {
    match fleet.as_str() {
        FLEET => boards.join(device),
        _ => boards.join(format!("{device}.{fleet}")),
    }
}

fn get_application_directory(site: &Site, name: &str) -> PathBuf {
    site.directory.join(ENROLLED_DIRECTORY).join(name)
}

/// Creates the site and enrols its members. Returns the current round.
fn create_site(args: &SiteArgs, manifest: &PlaybackManifest) -> Result<Round> {
    init::ensure_empty_directory(&args.boards)?;
    let settings = init::SiteSettings {
        fleet: FLEET.parse()?,
        targets: manifest.targets.clone(),
        alarms: Vec::new(),
        period: Some(manifest.period),
        hosts: vec![args.host.clone()],
    };
    let site = init::create_untrained_site(&args.dir, &settings)?;
    let broker = enroll::resolve_broker_address(&site, Some(&args.host))?;
    let fleets = manifest.list_fleets()?;
    let config = site.config.to_fleet_config();
    fleet::create_fleets(&site, &fleets[1..], &config, init::create_empty_state)?;
    for name in APPLICATIONS {
        let directory = get_application_directory(&site, name);
        enroll::enroll_application(&site, &[None], &name.parse()?, &directory)?;
    }
    for fleet in &fleets {
        enroll_boards(&site, &AgentTemplate::load(&site, fleet, &broker)?, &args.boards, manifest)?;
    }
    Ok(site.open_fleet(None)?.plan.timing.round_at(UNIX_EPOCH.elapsed()?))
}

/// Enrols each device in the fleet of `template`, with a source that follows its readings.
fn enroll_boards(
    site: &Site,
    template: &AgentTemplate,
    boards: &Path,
    manifest: &PlaybackManifest,
) -> Result<()> {
    for (name, features) in &manifest.devices {
        let directory = build_board_directory(boards, &template.fleet, name.as_str());
        enroll::enroll_device(site, template, name, &directory)?;
        let fields = serde_json::to_string(&[&["played_at".to_owned()], &features[..]].concat())?;
        writeln!(
            File::options().append(true).open(directory.join("agent.toml"))?,
            r#"
[[source]]
file = "{READINGS_FILE}"
fields = {fields}
time = "played_at"
trust_time = true"#
        )?;
    }
    Ok(())
}
