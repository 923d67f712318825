//! A site: the coordinator's directory, with its settings, certificates and fleets.
//!
//! The site's own fleet has its files in that directory, and each other fleet in `fleets/NAME`.

mod access;
mod config;
mod endpoint;
mod fleet;
mod fleet_config;
mod members;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use reticent_protocol::Name;
use reticent_service::settings;

pub use self::access::{AccessControl, Scope};
pub use self::config::{CONFIG_TEMPLATE, Config, ENVIRONMENT_PREFIX};
pub use self::endpoint::{EndpointSettings, HttpUrl};
pub use self::fleet::Fleet;
pub use self::fleet_config::{FleetConfig, normalize_alarms};
pub use self::members::{Member, Members, Role};

pub const CONFIG_FILE: &str = "coordinator.toml";
pub const FLEET_CONFIG_FILE: &str = "fleet.toml";
pub const TLS_DIRECTORY: &str = "tls";
pub const FLEETS_DIRECTORY: &str = "fleets";
pub const MEMBERS_DIRECTORY: &str = "members";
pub const ENROLLED_DIRECTORY: &str = "enrolled";
pub const SOURCES_DIRECTORY: &str = "sources";
pub const STATE_DIRECTORY: &str = "state";
/// The members that reach every fleet.
const APPLICATIONS_DIRECTORY: &str = "applications";

#[derive(Clone, Debug)]
pub struct Site {
    pub directory: PathBuf,
    pub config: Config,
}

impl Site {
    /// Loads the settings in `directory`. Fails if root opens another user's site, because that
    /// user could not read the files that root would create.
    pub fn open(directory: &Path) -> Result<Self> {
        const OWNER_HINT: &str =
            "Run the command as the directory's owner, or for the service with `sudo reticent`";
        let has_non_root_owner = directory.metadata().is_ok_and(|metadata| metadata.uid() != 0);
        ensure!(
            !(has_non_root_owner && rustix::process::geteuid().is_root()),
            "the owner of {} could not read what root writes there. {OWNER_HINT}",
            directory.display()
        );
        let path = directory.join(CONFIG_FILE);
        let exists = path.try_exists();
        if !exists.with_context(|| format!("cannot read {}. {OWNER_HINT}", path.display()))? {
            let message = if directory.join(FLEET_CONFIG_FILE).exists() {
                "there is no such file, because this is a fleet's directory. Give the site's directory and --fleet".to_owned()
            } else {
                let directory = directory.display();
                format!("there is no such file. Create it with `coordinator init {directory}`")
            };
            return Err(settings::Error::new(path.display(), message).into());
        }
        Ok(Site { directory: std::path::absolute(directory)?, config: Config::load(&path)? })
    }

    /// Returns the name of the site's own fleet, unless that has been removed.
    pub fn find_own_fleet(&self) -> Option<&Name> {
        let exists = |name| self.directory.join(name).exists();
        (exists(MEMBERS_DIRECTORY) || !exists(FLEETS_DIRECTORY)).then_some(&self.config.fleet)
    }

    /// Returns the name of each fleet, in order.
    pub fn list_fleets(&self) -> Result<Vec<Name>> {
        let (directory, mut names) = (self.directory.join(FLEETS_DIRECTORY), Vec::<Name>::new());
        if directory.exists() {
            let context = || format!("cannot read {}", directory.display());
            for entry in directory.read_dir().with_context(context)? {
                let entry = entry.with_context(context)?;
                let name = entry.file_name().to_str().and_then(|name| name.parse().ok());
                names.extend(name.filter(|_| entry.path().is_dir()));
            }
        }
        if let Some(name) = self.find_own_fleet() {
            let message =
                format!("fleet is \"{name}\", which is also the name of {FLEETS_DIRECTORY}/{name}");
            let path = self.directory.join(CONFIG_FILE);
            ensure!(!names.contains(name), settings::Error::new(path.display(), message));
            names.push(name.clone());
        }
        names.sort();
        Ok(names)
    }

    pub fn build_fleet_directory(&self, name: &Name) -> PathBuf {
        if self.find_own_fleet() == Some(name) {
            return self.directory.clone();
        }
        self.directory.join(FLEETS_DIRECTORY).join(name.as_str())
    }

    /// Returns `name` if that fleet exists. The default is the site's own fleet, or its only one.
    pub fn resolve_fleet(&self, name: Option<&Name>) -> Result<Name> {
        let name = match name.or(self.find_own_fleet()) {
            Some(name) => name.clone(),
            None => {
                let names = self.list_fleets()?;
                ensure!(
                    names.len() == 1,
                    "the site has {} fleets; choose one with --fleet",
                    names.len()
                );
                names[0].clone()
            }
        };
        ensure!(
            self.build_fleet_directory(&name).exists(),
            "there is no fleet called {name}. `coordinator status {}` lists the fleets",
            self.directory.display()
        );
        Ok(name)
    }

    /// Loads the settings of the fleet that [`resolve_fleet`](Self::resolve_fleet) returns.
    pub fn open_fleet(&self, name: Option<&Name>) -> Result<Fleet> {
        let name = self.resolve_fleet(name)?;
        if self.find_own_fleet() == Some(&name) {
            let (path, config) = (self.directory.join(CONFIG_FILE), self.config.to_fleet_config());
            return Fleet::new(path, config, &self.config.clock);
        }
        let fleet = Fleet::open(&self.build_fleet_directory(&name), &self.config.clock)?;
        let message =
            format!("fleet is \"{}\", expected the directory's name, \"{name}\"", fleet.name());
        ensure!(*fleet.name() == name, settings::Error::new(fleet.config_path.display(), message));
        Ok(fleet)
    }

    /// Returns the members of `fleet`, or with `None` the applications of all fleets.
    pub fn open_members(&self, fleet: Option<&Name>) -> Members {
        Members::new(match fleet {
            Some(name) => self.build_fleet_directory(name).join(MEMBERS_DIRECTORY),
            None => self.directory.join(APPLICATIONS_DIRECTORY),
        })
    }
}
