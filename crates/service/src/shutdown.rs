//! Shutdown signals.

use std::io;

use tokio::signal::unix::{SignalKind, signal};

/// Returns a future that completes at the first SIGTERM or SIGINT.
///
/// This call installs the handlers, so a signal that arrives during start-up is reported at the
/// first poll. Pin the future once, outside the loop that selects on it.
pub fn listen_for_signals() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        let signal = tokio::select! {
            _ = terminate.recv() => "SIGTERM",
            _ = interrupt.recv() => "SIGINT",
        };
        tracing::info!(event = "stopping", signal, "received {signal}; stopping");
    })
}
