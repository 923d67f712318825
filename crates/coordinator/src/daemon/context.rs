//! The resources that the fleets of a daemon share, and each fleet's part of them.

use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};
use reticent_broker::Broker;
use reticent_protocol::Name;
use tokio::sync::{RwLock, Semaphore};

use super::history_reader::HistoryPool;
use super::outputs::HttpOutputs;
use super::training::TrainingPool;
use super::transport::start_broker;
use crate::api::{FleetRegistry, SiteLock};
use crate::site::{AccessControl, Site};

/// Opening a fleet reads all of its state.
const MAX_CONCURRENT_OPENS: usize = 4;
/// Each further fleet adds this to the time between a fleet's database commits, which bounds the
/// commits of the whole site to about 20 a second.
const COMMIT_INTERVAL_PER_FLEET: Duration = Duration::from_millis(50);
const MAX_COMMIT_INTERVAL: Duration = Duration::from_secs(60);
/// Up to this many fleets can all close a round at the same time, and publish within its delay.
const MAX_SIMULTANEOUS_FLEETS: usize = 64;

pub struct SiteContext {
    pub site: Site,
    pub fleets: FleetRegistry,
    pub access: AccessControl,
    /// `None` with an external broker. It is locked for writing only to shut it down.
    pub broker: Option<RwLock<Broker>>,
    pub outputs: HttpOutputs,
    pub training_pool: TrainingPool,
    pub history_pool: HistoryPool,
    pub open_permits: Semaphore,
    pub lock: SiteLock,
}

impl SiteContext {
    pub fn start(site: Site, lock: SiteLock) -> Result<Self> {
        let access = AccessControl::new(site.config.fleet.clone());
        access.set_members(None, site.open_members(None).load_all()?);
        for fleet in site.list_fleets()? {
            // A device that connects before its fleet has started must not be refused. The fleet
            // reports any error when it starts.
            let members = site.open_members(Some(&fleet)).load_all();
            access.set_members(Some(&fleet), members.unwrap_or_default());
        }
        Ok(SiteContext {
            outputs: HttpOutputs::start(&site)?,
            broker: start_broker(&site, access.clone())?.map(RwLock::new),
            fleets: FleetRegistry::default(),
            training_pool: TrainingPool::new(),
            history_pool: HistoryPool::new(),
            open_permits: Semaphore::new(MAX_CONCURRENT_OPENS),
            site,
            access,
            lock,
        })
    }

    /// Loads the members of `fleet`, or with `None` the applications of all fleets.
    pub fn load_members(&self, fleet: Option<&Name>) -> Result<()> {
        self.access.set_members(fleet, self.site.open_members(fleet).load_all()?);
        Ok(())
    }

    /// Disconnects the clients of the embedded broker whose permissions have changed.
    pub fn reauthenticate_clients(&self) {
        if let Some(Ok(broker)) = self.broker.as_ref().map(RwLock::try_read) {
            broker.reauthenticate_clients();
        }
    }

    /// Returns the time until a fleet's next database commit. It is random, so that the commits of
    /// different fleets do not coincide.
    pub fn sample_commit_interval(&self) -> Duration {
        let other_count = self.fleets.count_fleets().saturating_sub(1) as u32;
        let interval = (COMMIT_INTERVAL_PER_FLEET * other_count).min(MAX_COMMIT_INTERVAL);
        interval.mul_f32(0.5 + fastrand::f32())
    }

    /// Returns a fleet's [`close_lead`](reticent_fusion::Plan::close_lead), which spreads the work of
    /// many fleets over `grace`.
    pub fn sample_close_lead(&self, grace: Duration) -> Duration {
        let is_crowded = self.fleets.count_fleets() > MAX_SIMULTANEOUS_FLEETS;
        if is_crowded { grace.mul_f32(fastrand::f32()) } else { Duration::ZERO }
    }

    /// Returns the size above which a fleet's learner is unloaded between jobs.
    pub fn compute_learner_limit(&self) -> usize {
        self.get_memory_limit() / 2 / self.fleets.count_fleets().max(1)
    }

    /// Fails if there are other fleets, and the process has reached `memory.megabytes`.
    pub fn ensure_free_memory(&self) -> Result<()> {
        let (used, limit) = (read_resident_bytes().unwrap_or(0), self.get_memory_limit());
        ensure!(
            used < limit || self.fleets.count_fleets() == 1,
            "the daemon uses {} MiB, and memory.megabytes is {}; raise it, or move fleets to another coordinator",
            used >> 20,
            limit >> 20
        );
        Ok(())
    }

    fn get_memory_limit(&self) -> usize {
        (self.site.config.memory.megabytes.get() as usize).saturating_mul(1 << 20)
    }

    /// Delivers the queued messages and requests. Every fleet must have stopped.
    pub async fn close(&self) {
        if let Some(broker) = &self.broker {
            broker.write().await.shutdown().await;
        }
        self.outputs.close().await;
        self.lock.journal.close();
    }
}

fn read_resident_bytes() -> Option<usize> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.split_once("VmRSS:")?.1.split_whitespace().next()?;
    Some(kibibytes.parse::<usize>().ok()? << 10)
}
