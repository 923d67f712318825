//! `agent.toml`, and the files that it refers to.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use reticent_protocol::{MAX_PING_INTERVAL, Name, Topics};
use reticent_service::clock;
use reticent_service::mqtt::{Address, BrokerSettings, Options};
use reticent_service::settings::{self, Error};
use reticent_service::tls::Trust;
use reticent_signal::HumanDuration;
use reticent_sources::SourceSettings;
use serde::{Deserialize, Serialize};

use crate::data_quota::QuotaLimit;

const FILE_NAME: &str = "agent.toml";
/// The prefix of the environment variables that override settings.
pub const ENVIRONMENT_PREFIX: &str = "DEVICE_AGENT";

/// The contents of `agent.toml`. The field names are the documented keys.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The directory of the file, against which relative paths are resolved.
    #[serde(skip)]
    pub directory: PathBuf,
    pub fleet: Name,
    pub name: Name,
    pub broker: Address,
    username: Option<String>,
    token_file: Option<PathBuf>,
    ca_file: Option<PathBuf>,
    broker_ca_file: Option<PathBuf>,
    certificate_file: Option<PathBuf>,
    key_file: Option<PathBuf>,
    #[serde(default = "default_state_dir")]
    state_dir: PathBuf,
    #[serde(default)]
    pub storage: StorageSettings,
    #[serde(default)]
    pub link: LinkSettings,
    #[serde(default)]
    pub clock: clock::Settings,
    #[serde(default, rename = "source")]
    pub sources: Vec<SourceSettings>,
}

/// The `[link]` table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LinkSettings {
    pub budget: Option<QuotaLimit>,
}

/// The `[storage]` table.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StorageSettings {
    pub history: HumanDuration,
    pub megabytes: NonZeroU32,
}

impl Default for StorageSettings {
    fn default() -> Self {
        let megabytes = const { NonZeroU32::new(256).unwrap() };
        StorageSettings { history: HumanDuration(Duration::from_hours(7 * 24)), megabytes }
    }
}

impl Settings {
    pub fn load(directory: &Path) -> Result<Self, Error> {
        let path = directory.join(FILE_NAME);
        if !path.exists() {
            let message = "no such file; pass the directory that `coordinator enroll` wrote";
            return Err(Error::new(path.display(), message));
        }
        let loaded = settings::load(&path, ENVIRONMENT_PREFIX)?;
        let settings = Settings { directory: directory.to_owned(), ..loaded };
        if settings.storage.history.0.is_zero() {
            return Err(Error::new("storage.history", "expected a positive duration, got 0"));
        }
        Ok(settings)
    }

    pub fn feature_names(&self) -> Result<Vec<String>, Error> {
        reticent_sources::collect_feature_names(&self.sources)
    }

    pub fn state_dir(&self) -> PathBuf {
        self.directory.join(&self.state_dir)
    }

    pub fn uplink(&self) -> String {
        Topics(self.fleet.clone()).uplink(&self.name)
    }

    /// Returns the options that connect to the broker and subscribe to this device's downlink.
    pub fn build_mqtt_options(&self) -> Result<Options, Error> {
        let topics = Topics(self.fleet.clone());
        let username = self.username.clone().unwrap_or_else(|| self.name.to_string());
        let broker = BrokerSettings {
            url: self.broker.clone(),
            username: self.token_file.is_some().then_some(username),
            password_file: self.token_file.clone(),
            ca_file: None,
            certificate_file: self.certificate_file.clone(),
            key_file: self.key_file.clone(),
        };
        let defaults = broker.build_options(&self.directory, topics.client_id(&self.name))?;
        Ok(Options {
            trust: self.resolve_trust()?,
            // The outbox on disk holds the backlog, so this queue can be small.
            queue_bytes: 2 << 20,
            ..add_device_options(defaults, &topics, &self.name)
        })
    }

    /// Returns the certificate authorities that may sign the broker's certificate.
    pub fn resolve_trust(&self) -> Result<Trust, Error> {
        match (&self.ca_file, &self.broker_ca_file) {
            (None, None) => Ok(Trust::System),
            (Some(path), None) => Ok(Trust::Fleet(self.directory.join(path))),
            (None, Some(path)) => Ok(Trust::Ca(self.directory.join(path))),
            (Some(_), Some(_)) => Err(Error::new(
                FILE_NAME,
                "expected `ca_file` for the embedded broker or `broker_ca_file` for an external \
                 one, not both",
            )),
        }
    }
}

/// Adds the subscription, QoS and keep-alive of the device `name` to `options`.
pub fn add_device_options(options: Options, topics: &Topics, name: &Name) -> Options {
    Options {
        subscriptions: vec![topics.downlink(name)],
        qos_0_filters: vec![topics.uplink(name), topics.downlink(name)],
        // The ping interval depends on the heartbeat, which is unknown before the CONNECT.
        keep_alive: MAX_PING_INTERVAL,
        ..options
    }
}

fn default_state_dir() -> PathBuf {
    "state".into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn example_config_has_default_storage() {
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../configs");
        let settings = Settings::load(&directory).unwrap();
        assert_eq!(settings.feature_names().unwrap(), ["temperature"]);
        assert_eq!(format!("{:?}", settings.storage), format!("{:?}", StorageSettings::default()));
    }
}
