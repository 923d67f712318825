//! Learning from labels: the network's training, the closed-form experts, and calibration.
//!
//! [`Learner::fit`] is the entry point.

mod calibration;
mod dataset;
mod ensemble;
mod example;
mod fit;
mod learner;
pub mod table;
mod train;

pub use calibration::{
    CalibrationFeatures, ConfidenceCalibrator, ConformalInterval, Outcome,
    estimate_representativeness, is_mostly_confirmed,
};
pub use dataset::{Edit, Replacement};
pub use example::{Example, Origin};
pub use fit::{Candidate, FitRequest, FitResult, OptimiserProgress};
pub use learner::Learner;
pub use train::architecture::ModelConfig;
pub use train::config::{Imputation, TrainingConfig};
pub use train::loss::{STUDENT_DEGREES, compute_student_nll};
pub use train::mlp::MlpTrainer;
pub use train::validation::Rejection;

/// A fast generator whose output is identical on every platform.
type Random = rand::rngs::Xoshiro256PlusPlus;

/// Runs a loop compiled for the best vector instructions of this processor.
macro_rules! vectorised {
    ($body:expr) => {
        fearless_simd::dispatch!(fearless_simd::Level::new(), _simd => $body)
    };
}
use vectorised;
