//! A device's decisions: which slices to send, which verdicts to report, and when to transmit.
//!
//! [`Edge`] is a sans-IO state machine: it takes a time and an [`Event`], and returns the messages
//! to publish. It has no socket, clock or thread, and reaches storage only through a [`Store`].

mod clock;
mod connection;
mod edge;
mod event;
mod outbox;
pub mod replay;
mod reporting;
mod rewrite;
mod snapshot;
mod store;
mod weights;

pub use crate::clock::Offset;
pub use crate::edge::Edge;
pub use crate::event::{Event, ThrottleLevel};
pub use crate::snapshot::{PersistentState, VersionedBranch};
pub use crate::store::{MemoryStore, Store};
