//! Estimates how much a device's noise moves the fleet's prediction.
//!
//! Devices drift together, so a change of far less than a margin on each can change the class. A
//! device with little noise can report such changes without reporting its noise too.

/// The most by which a quiet device raises the weight of the gate's fused term.
const MAX_GAIN: f32 = 6.0;
/// The gain is 1 if the median squared effect of one round's change is this or more.
const FULL_NOISE: f32 = 0.05;
/// The factor by which the estimate moves towards each observation.
const STEP: f32 = 1.1;

/// A running median of the squared effect of the change from one slice to the next.
#[derive(Clone, Copy, Debug)]
pub struct NoiseEstimate(f32);

impl Default for NoiseEstimate {
    fn default() -> Self {
        NoiseEstimate(FULL_NOISE)
    }
}

impl NoiseEstimate {
    /// Records the `effect` of the change between two consecutive slices, in margins.
    pub fn record_effect(&mut self, effect: f32) {
        let median = if effect * effect > self.0 { self.0 * STEP } else { self.0 / STEP };
        self.0 = median.clamp(FULL_NOISE / MAX_GAIN, FULL_NOISE);
    }

    /// The factor on the weight of the fused term.
    pub fn gain(self) -> f32 {
        FULL_NOISE / self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gain_follows_the_noise_and_ignores_rare_changes() {
        let compute_gain = |noise: f32| {
            let mut estimate = NoiseEstimate::default();
            let effects = (0..105).map(|round| if round % 10 == 0 { 2.0 } else { noise });
            effects.for_each(|effect| estimate.record_effect(effect));
            estimate.gain().round()
        };
        assert_eq!([0.01, 1.0].map(compute_gain), [MAX_GAIN, 1.0]);
    }
}
