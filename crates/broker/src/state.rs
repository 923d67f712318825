//! The state that a broker's tasks share.

use std::sync::Arc;

use tokio::sync::watch;

use crate::access::Authenticator;
use crate::discards::DiscardCounters;
use crate::dispatcher::DispatcherHandle;
use crate::handshake_limiter::HandshakeLimiter;
use crate::limits::Limits;
use crate::registry::ClientRegistry;

pub struct BrokerState {
    pub authenticator: Box<dyn Authenticator>,
    pub limits: Limits,
    pub handshake_limiter: HandshakeLimiter,
    pub registry: ClientRegistry,
    pub dispatcher: DispatcherHandle,
    pub discards: Arc<DiscardCounters>,
    /// Signals every connection to call `authenticator` again.
    pub reauthentication: watch::Sender<()>,
}
