//! Calibration of published confidences and intervals, from predictions whose labels are known.

mod confidence;
mod interval;
mod selection;
pub mod softmax_regression;

pub use confidence::{CalibrationFeatures, ConfidenceCalibrator};
pub use interval::ConformalInterval;
pub use selection::{
    Outcome, compute_span_weights, estimate_representativeness, is_mostly_confirmed,
    is_same_observation,
};
