//! Stores labels, scores predictions against them, and selects the spans to ask labels for.

pub mod events;
pub mod metrics;
pub mod queries;
mod tracker;

pub use self::events::EventMetrics;
pub use self::metrics::{ClassMetrics, PredictionMetrics};
pub use self::queries::{LabelQuery, LabelQueryPool, QueryReason};
pub use self::tracker::LabelTracker;
