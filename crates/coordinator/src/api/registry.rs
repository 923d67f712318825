//! The fleets that requests can be sent to.

use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;

use futures_util::future::{join_all, select_ok};
use reticent_protocol::Name;
use tokio::time::timeout;

use super::overview::FleetStatus;
use super::request::{ApiError, Query, Request, RequestSender, Response};
use crate::site::Scope;

/// How long a request for many fleets waits for each.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);
/// The number of fleets that a probe asks.
const MAX_PROBED_FLEETS: usize = 8;

#[derive(Clone, Debug)]
pub enum Endpoint {
    /// Requests wait while the fleet is starting.
    Running(RequestSender),
    /// The fleet has failed with this error, and will be started again.
    Failed(String),
    /// The fleet is not served for this reason, until an operator restarts it.
    Suspended(String),
}

impl Endpoint {
    pub fn into_sender(self) -> Result<RequestSender, ApiError> {
        match self {
            Endpoint::Running(sender) => Ok(sender),
            Endpoint::Failed(error) | Endpoint::Suspended(error) => {
                Err(ApiError::Unavailable(error))
            }
        }
    }
}

/// Clones share the same state.
#[derive(Clone, Debug, Default)]
pub struct FleetRegistry(Arc<RwLock<BTreeMap<Name, Endpoint>>>);

impl FleetRegistry {
    pub fn insert(&self, fleet: Name, endpoint: Endpoint) {
        self.write().insert(fleet, endpoint);
    }

    pub fn remove(&self, fleet: &Name) {
        self.write().remove(fleet);
    }

    pub fn find(&self, fleet: &Name) -> Option<Endpoint> {
        self.read().get(fleet).cloned()
    }

    pub fn count_fleets(&self) -> usize {
        self.read().len()
    }

    pub fn has_only_failed_fleets(&self) -> bool {
        self.read().values().all(|endpoint| matches!(endpoint, Endpoint::Failed(_)))
    }

    /// Returns the first `limit` fleets in `scope`.
    pub fn list_fleets(&self, scope: &Scope, limit: usize) -> Vec<(Name, Endpoint)> {
        let fleets = self.read();
        let entries = fleets.iter().filter(|(name, _)| scope.contains(name)).take(limit);
        entries.map(|(name, endpoint)| (name.clone(), endpoint.clone())).collect()
    }

    /// Returns the status of each fleet in `scope`.
    pub async fn collect_statuses(&self, scope: &Scope) -> Vec<FleetStatus> {
        let fleets = self.list_fleets(scope, usize::MAX).into_iter();
        join_all(fleets.map(async |(name, endpoint)| (name, request_status(endpoint).await))).await
    }

    /// Succeeds if any of the first running fleets answers `query`. If none is running, only
    /// [`Query::Health`] succeeds.
    pub async fn run_probe(&self, query: Query) -> Result<(), ApiError> {
        let senders = Vec::from_iter(
            (self.read().values())
                .filter_map(|endpoint| endpoint.clone().into_sender().ok())
                .take(MAX_PROBED_FLEETS),
        );
        match query {
            Query::Health if senders.is_empty() => Ok(()),
            _ if senders.is_empty() => Err(ApiError::unavailable("no fleet is being served")),
            _ => {
                let replies =
                    senders.iter().map(|sender| Box::pin(send_with_timeout(sender, query)));
                select_ok(replies).await.map(drop)
            }
        }
    }

    fn read(&self) -> RwLockReadGuard<'_, BTreeMap<Name, Endpoint>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, BTreeMap<Name, Endpoint>> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn send_with_timeout(sender: &RequestSender, query: Query) -> Result<Response, ApiError> {
    timeout(RESPONSE_TIMEOUT, sender.send(Request::Query(query))).await.map_err(|_| {
        ApiError::Unavailable(format!("the event loop did not respond within {RESPONSE_TIMEOUT:?}"))
    })?
}

async fn request_status(endpoint: Endpoint) -> Result<Box<super::StatusResponse>, ApiError> {
    Ok(send_with_timeout(&endpoint.into_sender()?, Query::Status).await?.into_status())
}
