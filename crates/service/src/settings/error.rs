//! The error for invalid settings.

use std::fmt::Display;

/// An error in the settings, or in a file that they refer to. Restarting does not resolve it.
#[derive(Debug, thiserror::Error)]
#[error("{location}: {message}")]
pub struct Error {
    location: String,
    message: String,
}

impl Error {
    /// Returns an error at `location`, which is a file, a key or an environment variable.
    pub fn new(location: impl Display, message: impl Display) -> Self {
        Self { location: location.to_string(), message: message.to_string() }
    }
}
