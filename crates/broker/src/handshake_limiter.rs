//! The limit on connections that are not yet authenticated.

use std::sync::Arc;

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use crate::limits::{CONTENDED_HANDSHAKE_TIMEOUT, HANDSHAKE_TIMEOUT, MAX_HANDSHAKES};

/// Allows `MAX_HANDSHAKES` concurrent handshakes. At that limit, each new connection ends one slow
/// handshake early, so idle sockets cannot exclude real clients.
pub struct HandshakeLimiter {
    permits: Arc<Semaphore>,
    contention: Notify,
}

impl HandshakeLimiter {
    pub fn new() -> Self {
        Self { permits: Arc::new(Semaphore::new(MAX_HANDSHAKES)), contention: Notify::new() }
    }

    pub async fn acquire_permit(&self) -> OwnedSemaphorePermit {
        if self.permits.available_permits() == 0 {
            self.contention.notify_one();
        }
        self.permits.clone().acquire_owned().await.expect("the semaphore is never closed")
    }

    /// Completes when a handshake that starts now must be aborted.
    pub async fn wait_for_timeout(&self) {
        sleep(CONTENDED_HANDSHAKE_TIMEOUT).await;
        let remaining = HANDSHAKE_TIMEOUT - CONTENDED_HANDSHAKE_TIMEOUT;
        _ = timeout(remaining, self.contention.notified()).await;
    }
}
