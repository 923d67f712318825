//! Passwords, tokens and keys, each stored in a separate file and never logged.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::settings;

/// A string that has no `Display` or `Serialize` implementation, and a redacted `Debug` one.
#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    /// Reads the file at `path`, without its trailing line break.
    pub fn read(path: &Path) -> Result<Self, settings::Error> {
        let text = fs::read_to_string(path)
            .map_err(|error| settings::Error::new(path.display(), error))?;
        match text.trim_end_matches(['\r', '\n']) {
            "" => Err(settings::Error::new(path.display(), "the file is empty")),
            secret => Ok(secret.into()),
        }
    }

    /// Writes a new file with mode 600. Fails if `path` exists.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        writeln!(file, "{}", self.0)?;
        file.sync_all()
    }

    /// Returns the secret value.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl<T: Into<String>> From<T> for Secret {
    fn from(text: T) -> Self {
        Self(text.into())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Secret(..)")
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn secret_is_private_and_never_overwritten() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("token");
        Secret::from("hunter2").write(&file).unwrap();
        assert!(Secret::from("another").write(&file).is_err());

        let secret = Secret::read(&file).unwrap();
        assert_eq!(secret.expose(), "hunter2");
        assert_eq!(format!("{secret:?}"), "Secret(..)");
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}
