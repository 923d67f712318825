//! Runs history queries on other threads, so that they do not delay the event loop.

use std::path::Path;
use std::sync::Arc;
use std::thread;

use tokio::sync::Semaphore;

use crate::api::{ApiError, HistoryContext, HistoryQuery, Reply, Responder};
use crate::site::Fleet;
use crate::storage::Store;

/// One fleet can take only a part of the site's permits, so its queries do not starve the others'.
const MAX_SITE_QUERIES: usize = 4;
const MAX_FLEET_QUERIES: usize = 2;

pub struct HistoryPool(Arc<Semaphore>);

impl HistoryPool {
    pub fn new() -> Self {
        HistoryPool(Arc::new(Semaphore::new(MAX_SITE_QUERIES)))
    }

    pub fn create_reader(&self, fleet: &Fleet) -> HistoryReader {
        HistoryReader {
            state_directory: fleet.state_directory().into(),
            fleet_permits: Arc::new(Semaphore::new(MAX_FLEET_QUERIES)),
            site_permits: self.0.clone(),
        }
    }
}

#[derive(Clone)]
pub struct HistoryReader {
    state_directory: Arc<Path>,
    fleet_permits: Arc<Semaphore>,
    site_permits: Arc<Semaphore>,
}

impl HistoryReader {
    /// Answers `query` from the database, unless its client disconnects while it is queued.
    pub fn spawn_query(
        &self,
        query: HistoryQuery,
        context: HistoryContext,
        mut responder: Responder,
    ) {
        let HistoryReader { state_directory, fleet_permits, site_permits } = self.clone();
        tokio::spawn(async move {
            let acquire_permits =
                async { (fleet_permits.acquire_owned().await, site_permits.acquire_owned().await) };
            let permits = tokio::select! {
                permits = acquire_permits => permits,
                () = responder.wait_for_disconnect() => return,
            };
            // If no thread can be started, dropping `responder` fails the request.
            _ = thread::Builder::new().name("history".into()).spawn(move || {
                responder.send(run_query(&state_directory, query, &context));
                drop(permits);
            });
        });
    }
}

fn run_query(state_directory: &Path, query: HistoryQuery, context: &HistoryContext) -> Reply {
    let store = Store::open_read_only(state_directory).map_err(ApiError::unavailable)?;
    let result = query.run(context, &store);
    // A database error takes precedence, because it makes reads return nothing.
    store.commit().map_err(ApiError::unavailable)?;
    Ok(result?)
}
