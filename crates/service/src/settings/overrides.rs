//! Environment variables that override settings.

use config::{Environment, Source};
use serde::Deserialize;

use super::error::Error;

pub const LOG_LEVEL_VARIABLE: &str = "RETICENT_LOG";
pub const LOG_FORMAT_VARIABLE: &str = "RETICENT_LOG_FORMAT";

/// One environment variable.
pub struct Override {
    pub variable: String,
    /// The dotted path of the setting, such as `mqtt.client_id`.
    pub key: String,
    text: String,
    /// `text` parsed as a TOML value. `None` if `text` is used as a string.
    parsed_value: Option<config::Value>,
}

impl Override {
    /// Returns the variables of `environment` named `{prefix}_*`, except those that configure logs.
    pub fn collect(prefix: &str, environment: Environment) -> Result<Vec<Self>, Error> {
        let environment = environment.prefix(prefix).prefix_separator("_").separator("__");
        let values = environment.collect().map_err(|error| Error::new("the environment", error))?;
        let overrides = values.into_iter().filter_map(|(key, value)| {
            let variable = format!("{prefix}_{}", key.replace('.', "__")).to_uppercase();
            let text = value.to_string();
            let parsed_value =
                toml::de::ValueDeserializer::parse(&text).and_then(config::Value::deserialize).ok();
            let is_setting =
                ![LOG_LEVEL_VARIABLE, LOG_FORMAT_VARIABLE].contains(&variable.as_str());
            is_setting.then_some(Self { variable, key, text, parsed_value })
        });
        Ok(overrides.collect())
    }

    pub fn to_value(&self) -> config::Value {
        self.parsed_value.clone().unwrap_or_else(|| self.text.as_str().into())
    }

    /// Makes the value a verbatim string. Returns `false` if it already was one.
    pub fn convert_to_string(&mut self) -> bool {
        self.parsed_value.take().is_some()
    }

    /// Returns whether this overrides `key`, one of its ancestors or one of its descendants.
    pub fn overlaps(&self, key: &str) -> bool {
        self.key.split('.').zip(key.split(['.', '['])).all(|(left, right)| left == right)
    }
}
