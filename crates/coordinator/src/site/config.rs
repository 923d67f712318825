//! The settings in `coordinator.toml`. `configs/coordinator.toml` documents each key.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::Path;

use anyhow::{Result, ensure};
use reticent_broker::{Limits, requires_tls};
use reticent_fusion::Sampling;
use reticent_learn::{ModelConfig, TrainingConfig};
use reticent_protocol::Name;
use reticent_service::mqtt::BrokerSettings;
use reticent_service::{clock, settings};
use reticent_signal::HumanDuration;
use reticent_sources::SourceSettings;
use serde::{Deserialize, Serialize};

use super::EndpointSettings;
use super::fleet_config::{FleetConfig, Rounds, Storage};

/// The prefix of the environment variables that override settings.
pub const ENVIRONMENT_PREFIX: &str = "COORDINATOR";

/// The commented settings file that `init` starts from.
pub const CONFIG_TEMPLATE: &str = include_str!("../../../../configs/coordinator.toml");

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub fleet: Name,
    pub targets: Vec<String>,
    pub alarms: Vec<String>,
    pub rounds: Rounds,
    pub sampling: Sampling,
    pub model: ModelConfig,
    pub training: TrainingConfig,
    pub mqtt: Mqtt,
    pub http: Http,
    pub storage: Storage,
    pub memory: Memory,
    pub home_assistant: Option<HomeAssistant>,
    pub webhook: Vec<EndpointSettings>,
    pub influxdb: Option<EndpointSettings>,
    pub reference: Vec<SourceSettings>,
    pub clock: clock::Settings,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Mqtt {
    pub listen: SocketAddr,
    pub plain: Option<SocketAddr>,
    pub broker: Option<BrokerSettings>,
    pub limits: Limits,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Http {
    #[serde(default = "Http::default_address")]
    pub listen: SocketAddr,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Memory {
    pub megabytes: NonZeroU32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HomeAssistant {
    pub broker: BrokerSettings,
    pub discovery_prefix: Option<Name>,
    /// The duration, ending now, that a label from Home Assistant applies to.
    pub label_span: Option<HumanDuration>,
}

impl Default for Config {
    fn default() -> Self {
        Config {
            fleet: "home".parse().expect("a valid name"),
            targets: Vec::new(),
            alarms: Vec::new(),
            rounds: Rounds::default(),
            sampling: Sampling::default(),
            model: ModelConfig::default(),
            training: TrainingConfig::default(),
            mqtt: Mqtt::default(),
            http: Http { listen: Http::default_address() },
            storage: Storage::default(),
            memory: Memory::default(),
            home_assistant: None,
            webhook: Vec::new(),
            influxdb: None,
            reference: Vec::new(),
            clock: clock::Settings::default(),
        }
    }
}

impl Default for Mqtt {
    fn default() -> Self {
        Mqtt {
            listen: ([0, 0, 0, 0], 8883).into(),
            plain: None,
            broker: None,
            limits: Limits::default(),
        }
    }
}

impl Http {
    fn default_address() -> SocketAddr {
        ([127, 0, 0, 1], 8088).into()
    }
}

impl Default for Memory {
    fn default() -> Self {
        Memory { megabytes: 2_048.try_into().expect("2,048 is not zero") }
    }
}

impl Config {
    /// Reads the file at `path`, applies the environment's overrides, and validates the result.
    pub fn load(path: &Path) -> Result<Self, settings::Error> {
        let config: Config = settings::load(path, ENVIRONMENT_PREFIX)?;
        config.clock.validate()?;
        config.validate().map_err(|error| settings::Error::new(path.display(), error))?;
        Ok(config)
    }

    fn validate(&self) -> Result<()> {
        let Mqtt { plain, limits, .. } = &self.mqtt;
        if let Some(address) = *plain {
            ensure!(
                !requires_tls(address),
                "mqtt.plain is {address}, expected a loopback address, because it has no TLS"
            );
        }
        ensure!(limits.connections > 0, "mqtt.limits.connections is 0, expected at least 1");
        ensure!(limits.packet_bytes > 0, "mqtt.limits.packet_bytes is 0, expected at least 1");
        for (index, webhook) in self.webhook.iter().enumerate() {
            webhook.validate(&format!("webhook[{index}]"))?;
        }
        self.influxdb.iter().try_for_each(|influxdb| influxdb.validate("influxdb"))?;
        self.to_fleet_config().validate().map(drop)
    }

    /// Returns the settings of the site's own fleet.
    pub fn to_fleet_config(&self) -> FleetConfig {
        let Config {
            fleet,
            targets,
            alarms,
            rounds,
            sampling,
            model,
            training,
            storage,
            reference,
            ..
        } = self.clone();
        FleetConfig {
            fleet,
            targets,
            alarms,
            rounds,
            sampling,
            model,
            training,
            storage,
            reference,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn parse_config(text: &str) -> Result<Config, settings::Error> {
        let file = tempfile::NamedTempFile::with_suffix(".toml").unwrap();
        std::fs::write(&file, text).unwrap();
        Config::load(file.path())
    }

    /// Returns the template with `marker` removed from each setting that it comments out.
    fn uncomment_template(marker: &str) -> String {
        let is_setting = |rest: &&str| {
            rest.starts_with(|first: char| first.is_ascii_lowercase() || first == '[')
        };
        CONFIG_TEMPLATE
            .lines()
            .map(|line| {
                format!("{}\n", line.strip_prefix(marker).filter(is_setting).unwrap_or(line))
            })
            .collect()
    }

    #[test]
    fn template_matches_defaults_and_examples_load() {
        let mut documented = parse_config(&uncomment_template("#")).unwrap();
        assert_eq!(
            documented.sampling.budget.take(),
            Some(documented.sampling.policy.default_budget())
        );
        assert_eq!(format!("{documented:?}"), format!("{:?}", Config::default()));
        assert!(parse_config(&uncomment_template("##")).unwrap().home_assistant.is_some());
    }

    #[test]
    fn frame_timing_respects_max_delay() {
        for (period, delay) in [(1_000, 5_000), (100, 400), (60_000, 5_000), (1_000, 3_600_000)] {
            let config =
                parse_config(&format!("[rounds]\nperiod = '{period}ms'\nmax_delay = '{delay}ms'"))
                    .unwrap();
            let plan = config.to_fleet_config().validate().unwrap();
            let worst_case_delay =
                plan.timing.period * (plan.timing.frame_rounds - 1) + 2 * plan.grace;
            assert!(worst_case_delay <= Duration::from_millis(delay));
        }
    }

    #[test]
    fn error_names_invalid_setting() {
        for (text, key) in [
            ("[sampling]\nbudget = 2.0", "sampling.budget"),
            ("[rounds]\nperiod = '0s'", "rounds.period"),
            ("[model]\ndropout = 0.0", "model.dropout"),
            ("[rounds]\nmax_delay = '-1s'", "rounds.max_delay"),
            ("storage.megabytes = 0", "storage.megabytes"),
            ("mqtt.limits.connections = 0", "mqtt.limits.connections"),
            ("mqtt.plain = '0.0.0.0:1883'", "mqtt.plain"),
            ("clock.speed = 0", "clock.speed"),
            ("targets = ['co', 'CO']", "targets"),
            ("alarms = ['NA']", "alarms"),
            ("[[webhook]]\ntimeout = '1s'", "webhook[0]"),
            ("[[webhook]]\nurl = 'ntfy.sh/topic'", "url"),
            ("[influxdb]\nurl = 'http://hub/write'\ntimeout = '0s'", "influxdb.timeout"),
        ] {
            assert!(parse_config(text).unwrap_err().to_string().contains(key), "{key}");
        }
    }
}
