//! The connected clients, and the traffic of each principal.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::oneshot;

use crate::limits::{MAX_CONNECTIONS_PER_PRINCIPAL, MAX_PRINCIPALS};

/// The bytes of a principal's MQTT packets over all its connections, excluding TCP and TLS.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// From the principal to the broker.
    pub bytes_read: u64,
    /// From the broker to the principal.
    pub bytes_written: u64,
    /// The current number of connections.
    pub connections: usize,
}

#[derive(Debug, Default)]
pub struct ByteCounters {
    pub read: AtomicU64,
    pub written: AtomicU64,
}

#[derive(Default)]
pub struct ClientRegistry(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    principals: HashMap<String, PrincipalEntry>,
    connection_count: usize,
    last_connection_id: u64,
}

#[derive(Default)]
struct PrincipalEntry {
    counters: Arc<ByteCounters>,
    /// Keyed by connection id.
    clients: HashMap<u64, ClientEntry>,
}

struct ClientEntry {
    client_id: String,
    /// Dropping it completes [`ClientSlot::eviction`].
    _eviction_sender: oneshot::Sender<()>,
}

/// A client's registration. Dropping it removes the client from the registry.
pub struct ClientSlot<'a> {
    registry: &'a ClientRegistry,
    principal: String,
    /// Unique since the start of the broker.
    pub connection_id: u64,
    pub counters: Arc<ByteCounters>,
    /// Completes when the same principal connects again with the same client id.
    pub eviction: oneshot::Receiver<()>,
}

impl ClientRegistry {
    /// Registers a client, and evicts any client with the same `principal` and `client_id`.
    /// Returns `None` at `max_connections` or `MAX_CONNECTIONS_PER_PRINCIPAL`.
    pub fn register(
        &self,
        principal: &str,
        client_id: &str,
        max_connections: usize,
    ) -> Option<ClientSlot<'_>> {
        let Entries { principals, connection_count, last_connection_id } = &mut *self.lock();
        if principals.len() >= MAX_PRINCIPALS && !principals.contains_key(principal) {
            principals.retain(|_, entry| !entry.clients.is_empty());
        }
        let PrincipalEntry { counters, clients } = principals.entry(principal.into()).or_default();
        *connection_count -= clients.extract_if(|_, client| client.client_id == client_id).count();
        if *connection_count >= max_connections || clients.len() >= MAX_CONNECTIONS_PER_PRINCIPAL {
            return None;
        }
        *connection_count += 1;
        *last_connection_id += 1;
        let (eviction_sender, eviction) = oneshot::channel();
        let entry = ClientEntry { client_id: client_id.into(), _eviction_sender: eviction_sender };
        clients.insert(*last_connection_id, entry);
        Some(ClientSlot {
            registry: self,
            principal: principal.into(),
            connection_id: *last_connection_id,
            counters: counters.clone(),
            eviction,
        })
    }

    pub fn collect_traffic(&self) -> BTreeMap<String, Traffic> {
        let read_traffic = |PrincipalEntry { counters, clients }: &PrincipalEntry| Traffic {
            bytes_read: counters.read.load(Relaxed),
            bytes_written: counters.written.load(Relaxed),
            connections: clients.len(),
        };
        let entries = self.lock();
        entries.principals.iter().map(|(name, entry)| (name.clone(), read_traffic(entry))).collect()
    }

    fn lock(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for ClientSlot<'_> {
    fn drop(&mut self) {
        let mut entries = self.registry.lock();
        let principal = entries.principals.get_mut(&self.principal);
        if principal.and_then(|entry| entry.clients.remove(&self.connection_id)).is_some() {
            entries.connection_count -= 1;
        }
    }
}
