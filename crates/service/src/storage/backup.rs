//! Online backup.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{self, Path};

use rusqlite::Connection;
use rusqlite::backup::{Backup, StepResult};

use super::database::Database;
use super::error::{Error, ErrorKind};

impl Database {
    /// Copies the database to the new file `destination`: the snapshot of the open read
    /// transaction if there is one, and otherwise the latest commit.
    ///
    /// Call this on a read-only database. The daemon may be running and is not blocked. The copy is
    /// one durable file with mode 600. On failure, no partial copy remains.
    pub fn back_up(&self, destination: &Path) -> Result<(), Error> {
        let file = File::options().write(true).create_new(true).mode(0o600).open(destination);
        let file = file.map_err(|error| Error::new(destination, error))?;
        let copy = || -> Result<(), ErrorKind> {
            // SQLite would parse a relative path that starts with `file:` as a URI.
            let path = path::absolute(destination)?;
            let step_result = Backup::new(self, &mut Connection::open(&path)?)?.step(-1)?;
            if step_result != StepResult::Done {
                return Err(io::Error::from(io::ErrorKind::ResourceBusy).into());
            }
            file.sync_all()?;
            Ok(File::open(path.parent().unwrap_or(&path))?.sync_all()?)
        };
        copy().map_err(|kind| {
            _ = fs::remove_file(destination);
            Error::new(destination, kind)
        })
    }
}
