//! Calibrates the width of a target's interval.

use serde::{Deserialize, Serialize};

/// The half-width of an interval in units of the predicted scale. It tracks a quantile of the
/// errors, as in adaptive conformal inference.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ConformalInterval {
    #[serde(rename = "log_stretch")]
    log_factor: f32,
    #[serde(rename = "labels")]
    label_count: u32,
}

impl ConformalInterval {
    /// The fraction of targets that an interval contains.
    pub const COVERAGE: f32 = 0.9;
    /// The half-width without labels: that of Student's t with 4 degrees of freedom.
    pub const INITIAL_HALF_WIDTH: f32 = 2.13;
    /// The learning rate starts here, halves after `HALVING_LABELS` labels, and stops at `MIN_RATE`.
    const INITIAL_RATE: f32 = 0.05;
    const HALVING_LABELS: f32 = 80.0;
    const MIN_RATE: f32 = 0.01;

    /// Half the interval's width, in units of the predicted scale.
    pub fn half_width(&self) -> f32 {
        Self::INITIAL_HALF_WIDTH * self.log_factor.exp()
    }

    /// Takes one step on `error`, which is in units of the predicted scale. Only whether it exceeds
    /// the current half-width matters, so an extreme error moves the width by one step.
    pub fn update(&mut self, error: f32, representativeness: f32) {
        self.label_count = self.label_count.saturating_add(1);
        let rate = Self::INITIAL_RATE / (1.0 + self.label_count as f32 / Self::HALVING_LABELS);
        let gradient = Self::COVERAGE - f32::from(error.abs() <= self.half_width());
        let step = rate.max(Self::MIN_RATE) * representativeness * gradient;
        self.log_factor = (self.log_factor + step).clamp(-5.0, 5.0);
    }
}
