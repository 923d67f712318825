//! Starting, querying and stopping a broker.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{DuplexStream, duplex};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::access::Authenticator;
use crate::discards::{DiscardCounters, DiscardReason};
use crate::dispatcher::Dispatcher;
use crate::error::Error;
use crate::handshake::serve_stream;
use crate::handshake_limiter::HandshakeLimiter;
use crate::limits::Limits;
use crate::listener::Listener;
use crate::local_client::LocalClient;
use crate::registry::{ClientRegistry, Traffic};
use crate::state::BrokerState;

const IN_MEMORY_BUFFER_BYTES: usize = 64 << 10;

/// A running broker. Dropping it closes every socket immediately.
pub struct Broker {
    state: Arc<BrokerState>,
    addresses: Vec<SocketAddr>,
    tasks: JoinSet<()>,
}

impl Broker {
    /// Binds all `listeners`, or none if one fails, and serves on the current tokio runtime.
    pub fn start(
        listeners: impl IntoIterator<Item = Listener>,
        authenticator: impl Authenticator,
        limits: Limits,
    ) -> Result<Self, Error> {
        let listeners = listeners.into_iter().map(Listener::bind).collect::<Result<Vec<_>, _>>()?;
        let addresses = listeners.iter().map(|listener| listener.address).collect();

        let discards = Arc::<DiscardCounters>::default();
        let (dispatcher, dispatcher_handle) = Dispatcher::new(discards.clone())?;
        let state = Arc::new(BrokerState {
            authenticator: Box::new(authenticator),
            limits,
            handshake_limiter: HandshakeLimiter::new(),
            registry: ClientRegistry::default(),
            dispatcher: dispatcher_handle,
            discards,
            reauthentication: watch::Sender::default(),
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(dispatcher.run());
        for listener in listeners {
            tasks.spawn(listener.run(state.clone()));
        }
        Ok(Self { state, addresses, tasks })
    }

    /// The bound addresses, in the order of the listeners. Port 0 is replaced by the assigned port.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// Returns an in-process client whose `subscriptions` are already active.
    ///
    /// Message order is preserved within each filter, but not between filters.
    pub async fn connect_local(&self, subscriptions: &[String]) -> Result<LocalClient, Error> {
        LocalClient::connect(self.state.clone(), subscriptions).await
    }

    /// Returns a byte stream that the broker serves like an accepted socket without TLS. It lets
    /// fuzzers open many connections without using up TCP ports.
    pub async fn connect_in_memory(&self) -> DuplexStream {
        let (client_stream, broker_stream) = duplex(IN_MEMORY_BUFFER_BYTES);
        let permit = self.state.handshake_limiter.acquire_permit().await;
        let peer = ([127, 0, 0, 1], 0).into();
        tokio::spawn(serve_stream(self.state.clone(), permit, broker_stream, peer, None));
        client_stream
    }

    /// Authenticates every client again, and disconnects those whose permissions have changed.
    pub fn reauthenticate_clients(&self) {
        self.state.reauthentication.send_replace(());
    }

    /// Returns the traffic of each principal since the start.
    pub fn traffic(&self) -> BTreeMap<String, Traffic> {
        self.state.registry.collect_traffic()
    }

    /// Returns the number of discarded messages for each reason that has occurred.
    pub fn discards(&self) -> BTreeMap<DiscardReason, u64> {
        self.state.discards.lock_counts().clone()
    }

    /// Closes the listeners, gives subscribers two seconds to receive their queued messages, and
    /// disconnects them. The counters remain readable, and are then final.
    pub async fn shutdown(&mut self) {
        self.state.dispatcher.stop().await;
        while self.tasks.join_next().await.is_some() {}
    }
}

/// Raises the process's soft limit on open files, whose default is too low for a large site.
pub fn raise_open_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this fails and the limit is reached, the event `accept_failed` reports it.
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
