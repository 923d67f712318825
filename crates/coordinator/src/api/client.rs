//! Sends the requests of command-line commands to a site.
//!
//! If a daemon is running, the request and the reply are one line of JSON each, over a Unix socket
//! in the state directory, which only its owner can access. Otherwise the client opens the state.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use reticent_protocol::{ModelVersion, Name};
use reticent_service::storage::{self, ErrorKind};
use serde::de::DeserializeOwned;

use super::class::{ClassEdit, ClassEditResponse};
use super::dispatch::dispatch;
use super::label::{LabelRequest, LabelResponse};
use super::overview::Overview;
use super::recall::{RecallRequest, RecallResponse};
use super::request::{ApiError, Command, Query, Request, Responder, SiteCommand, SiteRequest};
use super::site_lock::{SiteLock, SocketPath};
use super::status::StatusResponse;
use crate::host::{Host, Rollback};
use crate::site::{STATE_DIRECTORY, Site};
use crate::storage::JOURNAL_DIRECTORY;

/// Longer than the daemon takes to start or stop.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

pub enum Connection {
    /// A connection to the daemon that holds the site's lock.
    Daemon(BufReader<UnixStream>),
    /// This process holds the site's lock.
    Local(Box<SiteLock>),
}

impl Connection {
    /// Waits while another command, or a daemon that is starting or stopping, holds the lock.
    pub fn open(site: &Site) -> Result<Self> {
        use io::ErrorKind::{ConnectionRefused, NotFound};
        retry_while_locked(|| {
            match SocketPath::new(site).and_then(UnixStream::connect) {
            Ok(stream) => Ok(Connection::Daemon(BufReader::new(stream))),
            Err(error) if matches!(error.kind(), NotFound | ConnectionRefused) => {
                Ok(Connection::Local(Box::new(SiteLock::acquire(site)?)))
            }
            Err(error) => Err(error).with_context(|| {
                let directory = site.directory.display();
                format!("cannot connect to the coordinator. Run this command as the owner of {directory}")
            }),
        }
        })
    }
}

/// Repeats `operation` for up to [`CONNECT_TIMEOUT`] while it fails on a locked directory.
pub fn retry_while_locked<T>(mut operation: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + CONNECT_TIMEOUT;
    let is_locked = |error: &anyhow::Error| {
        matches!(error.downcast_ref(), Some(storage::Error { kind: ErrorKind::InUse, .. }))
    };
    loop {
        match operation() {
            Err(error) if is_locked(&error) && Instant::now() < deadline => sleep(RETRY_INTERVAL),
            result => return result,
        }
    }
}

pub struct Client {
    site: Site,
    /// Without a daemon, the fleet of the last request. It is closed before `connection`.
    host: Option<Box<Host>>,
    connection: Connection,
}

impl Client {
    pub fn connect(site: &Site) -> Result<Self> {
        Ok(Client { site: site.clone(), host: None, connection: Connection::open(site)? })
    }

    pub fn is_daemon_running(&self) -> bool {
        matches!(self.connection, Connection::Daemon(_))
    }

    pub fn get_status(&mut self, fleet: &Name) -> Result<StatusResponse> {
        self.send_to_fleet(fleet, Request::Query(Query::Status))
    }

    pub fn get_overview(&mut self) -> Result<Overview> {
        if let Connection::Daemon(stream) = &mut self.connection {
            return send_to_daemon(stream, &SiteRequest::Overview);
        }
        let statuses = self.site.list_fleets()?.into_iter().map(|fleet| {
            let status = self.get_status(&fleet).map(Box::new).map_err(ApiError::from);
            (fleet, status)
        });
        Ok(statuses.collect())
    }

    pub fn store_labels(
        &mut self,
        fleet: &Name,
        requests: Vec<LabelRequest>,
    ) -> Result<LabelResponse> {
        self.send_to_fleet(fleet, Request::Command(Command::Label(requests)))
    }

    pub fn edit_class(&mut self, fleet: &Name, edit: ClassEdit) -> Result<ClassEditResponse> {
        self.send_to_fleet(fleet, Request::Command(Command::EditClass(edit)))
    }

    pub fn recall_span(&mut self, fleet: &Name, request: RecallRequest) -> Result<RecallResponse> {
        self.send_to_fleet(fleet, Request::Command(Command::Recall(request)))
    }

    pub fn roll_back(&mut self, fleet: &Name, version: Option<ModelVersion>) -> Result<Rollback> {
        self.send_to_fleet(fleet, Request::Command(Command::Rollback(version)))
    }

    pub fn retire_device(&mut self, fleet: &Name, device: Name) -> Result<()> {
        self.send_to_fleet(fleet, Request::Command(Command::RetireDevice(device)))
    }

    /// Prepares the database of `fleet` for reading. Without a journal, it does not connect.
    pub fn flush_journal(site: &Site, fleet: &Name) -> Result<()> {
        if !site.directory.join(STATE_DIRECTORY).join(JOURNAL_DIRECTORY).exists() {
            return Ok(());
        }
        Client::connect(site)?.flush_fleet(fleet)
    }

    /// Brings the database of `fleet` up to date with the journal.
    pub fn flush_fleet(&mut self, fleet: &Name) -> Result<()> {
        match &mut self.connection {
            Connection::Daemon(stream) => {
                send_to_daemon(stream, &SiteRequest::Flush(fleet.clone()))
            }
            Connection::Local(lock) => lock.flush_fleet(fleet),
        }
    }

    /// Makes a running daemon reload the members of `groups`, each a fleet or `None` for the
    /// applications of all fleets.
    pub fn reload_members(&mut self, groups: Vec<Option<Name>>) -> Result<()> {
        self.send_if_running(&SiteRequest::ReloadMembers(groups))
    }

    /// Sends `command` if a daemon is running. Otherwise the next start has the same effect.
    pub fn notify_daemon(&mut self, command: SiteCommand) -> Result<()> {
        self.send_if_running(&SiteRequest::Command(command))
    }

    fn send_if_running(&mut self, request: &SiteRequest) -> Result<()> {
        match &mut self.connection {
            Connection::Daemon(stream) => send_to_daemon(stream, request),
            Connection::Local(_) => Ok(()),
        }
    }

    /// `T` is the payload of the `Response` variant that answers `request`.
    fn send_to_fleet<T: DeserializeOwned>(&mut self, fleet: &Name, request: Request) -> Result<T> {
        let lock = match &mut self.connection {
            Connection::Daemon(stream) => {
                return send_to_daemon(stream, &SiteRequest::Fleet(fleet.clone(), request));
            }
            Connection::Local(lock) => lock,
        };
        let host = match self.host.take().filter(|host| host.fleet() == fleet) {
            Some(host) => host,
            None => Box::new(retry_while_locked(|| {
                lock.recover_fleet(fleet)?;
                Host::open(&self.site.open_fleet(Some(fleet))?)
            })?),
        };
        let (host, (responder, mut reply)) = (self.host.insert(host), Responder::channel());
        dispatch(&mut **host, request, responder);
        while host.has_queued_labels() {
            host.apply_queued_labels();
        }
        host.commit()?;
        parse_reply(&serde_json::to_string(&reply.try_recv()?)?)
    }
}

fn send_to_daemon<T: DeserializeOwned>(
    stream: &mut BufReader<UnixStream>,
    request: &SiteRequest,
) -> Result<T> {
    let request_line = serde_json::to_string(request)? + "\n";
    stream.get_mut().write_all(request_line.as_bytes())?;
    parse_reply(&stream.lines().next().ok_or(ApiError::shutting_down())??)
}

fn parse_reply<T: DeserializeOwned>(json: &str) -> Result<T> {
    Ok(serde_json::from_str::<Result<T, ApiError>>(json)??)
}
