//! Turns a frame's evidence into predictions: inference, smoothing and calibration.

mod calibration;
mod forecaster;
mod inference;
pub mod novelty;
mod scored;
pub mod smoothing;

pub use self::forecaster::{DraftForecast, FinalForecast, Forecaster};
pub use self::inference::RoundInference;
