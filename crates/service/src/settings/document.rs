//! Deserialising a settings file, with errors that give the line and column or the variable.

use std::path::Path;

use config::{Config, ConfigError, File, FileFormat};
use serde::de::DeserializeOwned;
use serde_path_to_error::Segment;
use toml::de::{DeTable, DeValue};

use super::error::Error;
use super::overrides::Override;

/// The Jaro-Winkler similarity from which a known key is suggested for an unknown one.
const MIN_SUGGESTION_SIMILARITY: f64 = 0.8;

/// A deserialisation error with the path of its key.
type KeyError = serde_path_to_error::Error<toml::de::Error>;

/// The content of a settings file.
pub struct Document<'a> {
    pub path: &'a Path,
    pub text: &'a str,
}

impl Document<'_> {
    /// Applies `overrides` and deserialises the result. An override whose TOML value has the wrong
    /// type is retried as a string.
    pub fn deserialize<T: DeserializeOwned>(
        &self,
        mut overrides: Vec<Override>,
    ) -> Result<T, Error> {
        let table = DeTable::parse(self.text).map_err(|error| {
            Error::new(self.format_location(error.span().map(|span| span.start)), error.message())
        })?;
        loop {
            let merged = self.merge_overrides(&overrides);
            let merged = merged.map_err(|error| Error::new(self.path.display(), error))?;
            // `config` only merges, because its own conversions would round `port = 1.6` to 2.
            let error: KeyError = match serde_path_to_error::deserialize(merged) {
                Ok(settings) => return Ok(settings),
                Err(error) => error,
            };
            let key = error.path().to_string();
            let is_type_error = error.inner().message().starts_with("invalid type");
            let matching_override = overrides.iter_mut().find(|entry| entry.key == key);
            if !(is_type_error && matching_override.is_some_and(Override::convert_to_string)) {
                return Err(self.locate_error(&error, table.into_inner(), &overrides));
            }
        }
    }

    fn merge_overrides(&self, overrides: &[Override]) -> Result<toml::Value, ConfigError> {
        let mut builder = Config::builder().add_source(File::from_str(self.text, FileFormat::Toml));
        for entry in overrides {
            builder = builder.set_override(&entry.key, entry.to_value())?;
        }
        builder.build()?.try_deserialize()
    }

    /// Attributes `error` to one of `overrides`, or else to a position in the file.
    fn locate_error(&self, error: &KeyError, table: DeTable, overrides: &[Override]) -> Error {
        let message = error.inner().message();
        let message = suggest_key(message).unwrap_or_else(|| message.to_owned());
        if error.path().iter().len() == 0 {
            return Error::new(self.path.display(), message);
        }
        let key = error.path().to_string();
        let offset = find_offset(error.path(), &DeValue::Table(table));
        let is_cause =
            |entry: &&Override| entry.key == key || (offset.is_none() && entry.overlaps(&key));
        let location = match overrides.iter().find(is_cause) {
            Some(entry) => entry.variable.clone(),
            None => self.format_location(offset),
        };
        Error::new(location, format_args!("`{key}`: {message}"))
    }

    /// Returns `path:line:column` for the byte `offset`, or only the path if there is no offset.
    fn format_location(&self, offset: Option<usize>) -> String {
        let path = self.path.display();
        let Some(prefix) = offset.and_then(|offset| self.text.get(..offset)) else {
            return path.to_string();
        };
        let line = 1 + prefix.matches('\n').count();
        let column = 1 + prefix.chars().rev().take_while(|&character| character != '\n').count();
        format!("{path}:{line}:{column}")
    }
}

/// Returns the byte offset of the value at `path`, if the file contains that value.
fn find_offset(path: &serde_path_to_error::Path, mut value: &DeValue) -> Option<usize> {
    let mut offset = None;
    for segment in path {
        let child = match segment {
            Segment::Seq { index } => value.get(*index)?,
            Segment::Map { key } | Segment::Enum { variant: key } => value.get(key.as_str())?,
            Segment::Unknown => break,
        };
        (offset, value) = (Some(child.span().start), child.get_ref());
    }
    offset
}

/// Rewrites serde's "unknown field `prot`, expected one of `port`, ..." to suggest the most
/// similar key. Returns `None` for any other `message`, or if no key is similar.
fn suggest_key(message: &str) -> Option<String> {
    let (prefix, expected) = message.split_once(", expected ")?;
    let unknown_key = prefix.strip_prefix("unknown ")?.split('`').nth(1)?;
    let known_keys = expected.split('`').skip(1).step_by(2);
    let scored_keys = known_keys.map(|key| (strsim::jaro_winkler(unknown_key, key), key));
    let (similarity, key) = scored_keys.max_by(|left, right| left.0.total_cmp(&right.0))?;
    (similarity >= MIN_SUGGESTION_SIMILARITY).then(|| format!("{prefix}; did you mean `{key}`?"))
}
