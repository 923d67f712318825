//! Infrastructure shared by both daemons: settings, logs, signals, systemd notifications, the
//! clock, SQLite storage, TLS and the MQTT client.
//!
//! Everything runs on a current-thread tokio runtime and does not poll while idle.

mod backoff;
pub mod clock;
pub mod completions;
pub mod exit;
pub mod logs;
pub mod mqtt;
pub mod queue;
mod secret;
pub mod settings;
pub mod shutdown;
pub mod storage;
pub mod systemd;
pub mod tls;

pub use backoff::Backoff;
pub use secret::Secret;
pub use storage::Cbor;
