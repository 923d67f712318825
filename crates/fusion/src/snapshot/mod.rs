//! The state that a fleet resumes from, apart from its model, its learner and its rounds.

mod load;
mod round_ranges;
pub mod v1;

pub use self::load::Snapshot;
