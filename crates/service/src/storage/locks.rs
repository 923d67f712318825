//! The directory lock that excludes a second daemon, and waiting for SQLite's own locks.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::OnceLock;
use std::thread::sleep;
use std::time::Duration;

use rusqlite::{Connection, OpenFlags};

use super::error::ErrorKind;
use crate::systemd;

const RETRIES_PER_SECOND: u32 = 50;
const RETRY_INTERVAL: Duration = Duration::from_millis(1_000 / RETRIES_PER_SECOND as u64);
const LOG_INTERVAL_SECONDS: u32 = 30;

static LOCK_SLEEP: OnceLock<fn(Duration)> = OnceLock::new();

/// Sets the function that sleeps while another program holds a lock on a database, so that a
/// program with several databases can run its other tasks meanwhile. Only the first call applies.
pub fn set_lock_sleep(function: fn(Duration)) {
    LOCK_SLEEP.get_or_init(|| function);
}

/// Returns whether a daemon holds the lock on `directory`.
pub fn is_in_use(directory: &Path) -> bool {
    File::open(directory)
        .is_ok_and(|handle| matches!(handle.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// Creates `directory` and locks it until the returned file is closed. The kernel releases the
/// lock when the process exits, so a crash leaves no stale lock.
pub fn lock_directory(directory: &Path) -> Result<File, ErrorKind> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let handle = File::open(directory)?;
    match handle.try_lock() {
        Ok(()) => Ok(handle),
        Err(TryLockError::WouldBlock) => Err(ErrorKind::InUse),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

/// Opens a connection that waits for as long as another program, such as the `sqlite3` shell,
/// holds a conflicting lock. Exiting would not release that lock.
pub(super) fn open_connection(path: &Path, flags: OpenFlags) -> rusqlite::Result<Connection> {
    let mut connection = Connection::open_with_flags(path, flags)?;
    let path = path.display().to_string();
    connection.busy_handler(Some(move |retry_count: i32| {
        let retry_count = retry_count.unsigned_abs();
        if retry_count > 0 && retry_count.is_multiple_of(RETRIES_PER_SECOND) {
            report_wait(&path, retry_count / RETRIES_PER_SECOND);
        }
        LOCK_SLEEP.get().map_or(sleep as fn(Duration), |&function| function)(RETRY_INTERVAL);
        true
    }))?;
    Ok(connection)
}

/// Called once for each second of waiting.
fn report_wait(path: &str, seconds: u32) {
    systemd::notify_watchdog();
    if seconds % LOG_INTERVAL_SECONDS == 1 {
        tracing::warn!(
            event = "database_locked",
            path,
            seconds,
            "another program has held a lock on {path} for {seconds} s; waiting until it ends its \
             transaction"
        );
    }
}
