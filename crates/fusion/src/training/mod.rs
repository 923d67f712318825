//! Turns labelled rounds into training jobs, and their results into candidate models.

mod job;
mod scheduler;

pub use self::job::{TrainingJob, TrainingResult};
pub use self::scheduler::{TrainingOutcome, TrainingScheduler};
