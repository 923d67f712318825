//! Storage errors, each with the action that resolves it.

use std::io;
use std::path::{Path, PathBuf};

use rusqlite::ErrorCode;

/// A failure to open, read or write a database.
#[derive(Debug, thiserror::Error)]
#[error("{}: {kind}", path.display())]
pub struct Error {
    /// The path of the database file.
    pub path: PathBuf,
    /// The cause.
    pub kind: ErrorKind,
}

impl Error {
    /// Creates the error of the file or directory at `path`.
    pub fn new(path: &Path, kind: impl Into<ErrorKind>) -> Self {
        Self { path: path.to_owned(), kind: kind.into() }
    }
}

/// The cause of an [`Error`].
#[derive(Debug, thiserror::Error)]
pub enum ErrorKind {
    /// Another process holds the lock on the directory.
    #[error("another daemon is using this directory; stop it, or give each its own directory")]
    InUse,
    /// The file does not exist or has no schema.
    #[error("nothing is stored here yet; check the directory, or start the daemon first")]
    NotFound,
    /// The file has a different `application_id`.
    #[error("this is another program's database; move it away, or choose another directory")]
    Foreign,
    /// A later release wrote the file.
    #[error("format version is {version}, expected at most {max_version}; upgrade the program")]
    Newer {
        /// The format version of the file.
        version: usize,
        /// The latest format version of this release.
        max_version: usize,
    },
    /// The file needs migrations, which a read-only connection cannot run.
    #[error("the format is that of an earlier release; start the daemon once to migrate it")]
    Older,
    /// A page is corrupt, or a value cannot be decoded.
    #[error("the file is corrupt ({0}); restore a backup, or move it away to start with no state")]
    Corrupt(String),
    /// The file cannot grow.
    #[error("the disk is full; free some space")]
    Full,
    /// A system call failed.
    #[error("{0}; check the disk, and that this user may write to the directory")]
    Io(#[from] io::Error),
    /// Any other SQLite error.
    #[error("{0}")]
    Sqlite(rusqlite::Error),
}

impl From<rusqlite::Error> for ErrorKind {
    fn from(error: rusqlite::Error) -> Self {
        use ErrorCode::*;
        if let rusqlite::Error::FromSqlConversionFailure(..) = error {
            return Self::Corrupt(error.to_string());
        }
        match error.sqlite_error_code() {
            Some(DatabaseCorrupt | NotADatabase) => Self::Corrupt(error.to_string()),
            Some(DiskFull) => Self::Full,
            Some(SystemIoFailure | CannotOpen | ReadOnly) => Self::Io(io::Error::other(error)),
            _ => Self::Sqlite(error),
        }
    }
}
