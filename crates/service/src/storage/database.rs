//! Opening a database, and its transactions.

use std::cell::RefCell;
use std::fs::File;
use std::ops::Deref;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags, Statement};

use super::error::{Error, ErrorKind};
use super::locks::{lock_directory, open_connection};
use super::schema::Schema;

/// The size of the WAL at which it is copied into the database.
const CHECKPOINT_BYTES: u32 = 4_120_000;
const WAL_FRAME_HEADER_BYTES: u32 = 24;

/// An open database. Dropping it rolls back uncommitted changes.
#[derive(Debug)]
pub struct Database {
    connection: Connection,
    path: PathBuf,
    first_error: RefCell<Option<rusqlite::Error>>,
    /// `None` if read-only. Declared last, so that it is released after `connection` is closed.
    directory_lock: Option<File>,
}

impl Database {
    /// Locks `directory`, then opens or creates the database in it and migrates it.
    ///
    /// A foreign, newer or corrupt file is not modified. The page cache takes at most
    /// `cache_kibibytes`.
    pub fn open(directory: &Path, schema: &Schema, cache_kibibytes: i32) -> Result<Self, Error> {
        let path = directory.join(schema.file_name);
        let open = || -> Result<Self, ErrorKind> {
            let directory_lock = lock_directory(directory)?;
            // SQLite copies the mode of this file to the WAL and the shared-memory file.
            if !path.exists() {
                File::options().write(true).create_new(true).mode(0o600).open(&path)?;
            }
            let mut connection = open_connection(&path, OpenFlags::default())?;
            // The checkpoint on close would modify a file that fails validation.
            connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
            let version = schema.read_version(&connection)?;
            connection.pragma_update(None, "cache_size", -cache_kibibytes)?;
            check_integrity(&connection)?;
            connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
            configure_writer(&connection, schema.page_bytes)?;
            schema.migrate(&mut connection, version)?;
            if read_page_bytes(&connection)? != schema.page_bytes {
                if let Err(error) = change_page_size(&connection, schema.page_bytes) {
                    let path = path.display().to_string();
                    tracing::warn!(
                        event = "database_not_converted",
                        path,
                        %error,
                        "cannot change the page size of {path}: {error}; commits write more until \
                         a later start has twice its size in free disk space"
                    );
                }
                configure_writer(&connection, schema.page_bytes)?;
            }
            Ok(Self::new(connection, &path, Some(directory_lock)))
        };
        open().map_err(|kind| Error::new(&path, kind))
    }

    /// Opens the database in `directory` for reading, whether or not its daemon is running.
    pub fn open_read_only(directory: &Path, schema: &Schema) -> Result<Self, Error> {
        Self::open_reader(directory, schema, schema.migrations.len())
    }

    /// Like [`open_read_only`](Self::open_read_only), but also accepts every older format.
    pub fn open_for_backup(directory: &Path, schema: &Schema) -> Result<Self, Error> {
        Self::open_reader(directory, schema, 1)
    }

    fn open_reader(directory: &Path, schema: &Schema, min_version: usize) -> Result<Self, Error> {
        let path = directory.join(schema.file_name);
        let open = || {
            if !path.try_exists()? {
                return Err(ErrorKind::NotFound);
            }
            let connection = open_connection(&path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
            match schema.read_version(&connection)? {
                0 => Err(ErrorKind::NotFound),
                version if version < min_version => Err(ErrorKind::Older),
                _ => Ok(Self::new(connection, &path, None)),
            }
        };
        open().map_err(|kind| Error::new(&path, kind))
    }

    fn new(connection: Connection, path: &Path, directory_lock: Option<File>) -> Self {
        Self { connection, path: path.to_owned(), first_error: RefCell::default(), directory_lock }
    }

    /// Runs `operation` in the open transaction, beginning one if necessary. After an error, this
    /// runs nothing and returns `None` until [`commit`](Self::commit) has reported the error.
    pub fn run_in_transaction<T>(
        &self,
        operation: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Option<T> {
        self.record_error(|| self.begin().and_then(|()| operation(self)))
    }

    /// Like [`run_in_transaction`](Self::run_in_transaction), for one cached statement. A writer
    /// begins no transaction for a statement that only reads, so an idle daemon holds no lock.
    pub(super) fn run_statement<T>(
        &self,
        sql: &str,
        operation: impl FnOnce(&mut Statement) -> rusqlite::Result<T>,
    ) -> Option<T> {
        self.record_error(|| {
            let mut statement = self.prepare_cached(sql)?;
            if !(self.is_writer() && statement.readonly()) {
                self.begin()?;
            }
            operation(&mut statement)
        })
    }

    /// Runs `operation` unless an error is pending, and saves its error for the next commit.
    pub(super) fn record_error<T>(
        &self,
        operation: impl FnOnce() -> rusqlite::Result<T>,
    ) -> Option<T> {
        if self.has_failed() {
            return None;
        }
        operation().map_err(|error| _ = self.first_error.borrow_mut().get_or_insert(error)).ok()
    }

    fn is_writer(&self) -> bool {
        self.directory_lock.is_some()
    }

    /// A writer takes the write lock at once, because SQLite fails without waiting when a read
    /// transaction is upgraded while another connection writes.
    fn begin(&self) -> rusqlite::Result<()> {
        if !self.is_autocommit() {
            return Ok(());
        }
        self.execute_batch(if self.is_writer() { "BEGIN IMMEDIATE" } else { "BEGIN" })
    }

    /// Returns whether an operation has failed since the last commit.
    pub fn has_failed(&self) -> bool {
        self.first_error.borrow().is_some()
    }

    /// Makes the open transaction durable. If any operation in it failed, rolls it back and
    /// returns the first error.
    pub fn commit(&self) -> Result<(), Error> {
        if !self.is_autocommit() {
            self.run_in_transaction(|connection| connection.execute_batch("COMMIT"));
        }
        let Some(error) = self.first_error.take() else { return Ok(()) };
        // This fails only if SQLite has already rolled back, as it may on a full disk.
        _ = self.execute_batch("ROLLBACK");
        Err(self.wrap_error(error))
    }

    /// Adds the database's path to an `error` from a statement that was run directly.
    pub fn wrap_error(&self, error: rusqlite::Error) -> Error {
        Error::new(&self.path, error)
    }
}

impl Deref for Database {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

fn check_integrity(connection: &Connection) -> Result<(), ErrorKind> {
    let report: String = connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    if report == "ok" { Ok(()) } else { Err(ErrorKind::Corrupt(report.replace('\n', " "))) }
}

fn read_page_bytes(connection: &Connection) -> rusqlite::Result<u32> {
    connection.query_row("PRAGMA page_size", [], |row| row.get(0))
}

/// Rewrites the database atomically. SQLite cannot change the page size in WAL mode.
fn change_page_size(connection: &Connection, page_bytes: u32) -> rusqlite::Result<()> {
    connection.pragma_update(None, "journal_mode", "DELETE")?;
    connection.pragma_update(None, "page_size", page_bytes)?;
    connection.execute_batch("VACUUM")
}

/// `page_bytes` takes effect only in an empty file.
fn configure_writer(connection: &Connection, page_bytes: u32) -> rusqlite::Result<()> {
    connection.pragma_update(None, "page_size", page_bytes)?;
    connection.set_prepared_statement_cache_capacity(64);
    // Otherwise SQLite compiles some statements again for each value of their parameters.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
    connection.pragma_update(None, "journal_mode", "WAL")?;
    connection.pragma_update(None, "synchronous", "FULL")?;
    let frame_bytes = read_page_bytes(connection)? + WAL_FRAME_HEADER_BYTES;
    connection.pragma_update(None, "wal_autocheckpoint", CHECKPOINT_BYTES / frame_bytes)?;
    // Without a limit, the WAL keeps the size of the largest transaction.
    connection.pragma_update(None, "journal_size_limit", 4 << 20)
}
