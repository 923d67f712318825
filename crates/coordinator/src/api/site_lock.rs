//! Exclusive access to a site's state, and the socket of the daemon that has it.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use reticent_protocol::Name;
use reticent_service::storage::{self, ErrorKind, lock_directory};

use crate::site::{STATE_DIRECTORY, Site};
use crate::storage::Journal;

const SOCKET_FILE: &str = "control.sock";

/// The lock that the daemon holds, or a command while no daemon runs.
pub struct SiteLock {
    pub journal: Journal,
    site: Site,
    /// Declared last, so that it is released last.
    _directory_lock: File,
}

impl SiteLock {
    pub fn acquire(site: &Site) -> Result<Self> {
        let directory_lock = lock_directory(&site.directory)
            .map_err(|kind| storage::Error::new(&site.directory, kind))?;
        let journal = Journal::open(&site.directory.join(STATE_DIRECTORY), &site.list_fleets()?)?;
        Ok(SiteLock { journal, site: site.clone(), _directory_lock: directory_lock })
    }

    /// Applies the changes that `fleet` left in the journal. The fleet must not be open.
    pub fn recover_fleet(&self, fleet: &Name) -> Result<()> {
        self.journal.recover(fleet, &self.site.build_fleet_directory(fleet).join(STATE_DIRECTORY))
    }

    /// Like [`recover_fleet`](Self::recover_fleet), but accepts a corrupt database, to which no
    /// change can ever be applied.
    pub fn flush_fleet(&self, fleet: &Name) -> Result<()> {
        self.recover_fleet(fleet).or_else(|error| match error.downcast_ref() {
            Some(storage::Error { kind: ErrorKind::Corrupt(_), .. }) => Ok(()),
            _ => Err(error),
        })
    }
}

impl Drop for SiteLock {
    fn drop(&mut self) {
        self.journal.close();
    }
}

/// A path to a site's control socket that fits in the 108 bytes of a Unix socket address.
pub struct SocketPath {
    path: PathBuf,
    /// The directory that `path` refers to through `/proc`, if the direct path is too long.
    _directory: Option<File>,
}

impl SocketPath {
    pub fn new(site: &Site) -> io::Result<Self> {
        let state_directory = site.directory.join(STATE_DIRECTORY);
        let path = state_directory.join(SOCKET_FILE);
        if SocketAddr::from_pathname(&path).is_ok() {
            return Ok(SocketPath { path, _directory: None });
        }
        let directory = File::open(state_directory)?;
        let path = format!("/proc/self/fd/{}/{SOCKET_FILE}", directory.as_raw_fd()).into();
        Ok(SocketPath { path, _directory: Some(directory) })
    }
}

impl AsRef<Path> for SocketPath {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}
