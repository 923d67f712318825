//! The stored form of a device's state, independent of the types that hold it in memory.

pub(crate) mod v1;

pub use v1::{PersistentState, VersionedBranch};
