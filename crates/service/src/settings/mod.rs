//! Settings from one TOML file. Environment variables can override any key.
//!
//! With the prefix `APP`, the variable `APP_MQTT__CLIENT_ID` sets `client_id` in the table `mqtt`.
//! Its value is parsed as TOML (`8883`, `true`, `["a", "b"]`), or used verbatim where a string is
//! expected. Mark settings types `#[serde(deny_unknown_fields)]`, so that a misspelt key is an
//! error.

mod document;
mod error;
mod overrides;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use config::Environment;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::document::Document;
pub use self::error::Error;
use self::overrides::Override;
pub(crate) use self::overrides::{LOG_FORMAT_VARIABLE, LOG_LEVEL_VARIABLE};

/// Reads the file at `path`, and applies the environment variables named `{prefix}_*`.
pub fn load<T: DeserializeOwned>(path: &Path, prefix: &str) -> Result<T, Error> {
    load_with_overrides(path, Override::collect(prefix, Environment::default())?)
}

/// Reads the file at `path`, and ignores the environment.
pub fn load_file<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    load_with_overrides(path, Vec::new())
}

fn load_with_overrides<T: DeserializeOwned>(
    path: &Path,
    overrides: Vec<Override>,
) -> Result<T, Error> {
    let text = fs::read_to_string(path).map_err(|error| Error::new(path.display(), error))?;
    Document { path, text: &text }.deserialize(overrides)
}

/// Formats `settings` as TOML, preceded by a comment for each variable that [`load`] applied.
pub fn format_toml(settings: &impl Serialize, prefix: &str) -> Result<String, Error> {
    let overrides = Override::collect(prefix, Environment::default())?;
    let comments: BTreeSet<_> = overrides
        .iter()
        .map(|Override { key, variable, .. }| format!("# {key} is set by {variable}\n"))
        .collect();
    let text = toml::to_string(settings).map_err(|error| Error::new("the settings", error))?;
    Ok(comments.into_iter().chain([text]).collect())
}
