//! The directory and the validated settings of one fleet.

use std::path::{Path, PathBuf};

use anyhow::Result;
use reticent_fusion::Plan;
use reticent_protocol::{Name, Topics};
use reticent_service::{clock, settings};

use super::{FLEET_CONFIG_FILE, FleetConfig, STATE_DIRECTORY};

#[derive(Clone, Debug)]
pub struct Fleet {
    pub directory: PathBuf,
    /// The file that has `config`.
    pub config_path: PathBuf,
    pub config: FleetConfig,
    pub plan: Plan,
    /// The site's clock.
    pub clock: clock::Settings,
}

impl Fleet {
    /// Loads the `fleet.toml` in `directory`.
    pub fn open(directory: &Path, clock: &clock::Settings) -> Result<Self> {
        let path = directory.join(FLEET_CONFIG_FILE);
        let config = settings::load_file(&path)?;
        Fleet::new(path, config, clock)
    }

    pub(super) fn new(
        config_path: PathBuf,
        config: FleetConfig,
        clock: &clock::Settings,
    ) -> Result<Self> {
        let plan = config
            .validate()
            .map_err(|error| settings::Error::new(config_path.display(), error))?;
        let directory = config_path.parent().map_or_default(Path::to_owned);
        Ok(Fleet { directory, config_path, config, plan, clock: clock.clone() })
    }

    pub fn name(&self) -> &Name {
        &self.config.fleet
    }

    pub fn topics(&self) -> Topics {
        Topics(self.name().clone())
    }

    pub fn state_directory(&self) -> PathBuf {
        self.directory.join(STATE_DIRECTORY)
    }
}
