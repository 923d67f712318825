//! The learner and the calibration, through their public interface, on simulated data.

mod calibration;
mod edits;
mod harness;
mod histories;
mod robustness;
