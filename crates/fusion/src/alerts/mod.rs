//! Turns predictions and device health into alerts, each raised once and cleared once.

mod alert;
mod explanations;
mod monitor;
mod tracker;

pub use self::alert::{Alert, AlertKind};
pub use self::monitor::AlertMonitor;
pub use self::tracker::AlertsRecord;
