//! Exponential tilting of the dropout masks, which approximates the tails of the outputs.
//!
//! A tilt multiplies the probability of a mask by `exp(s)`, where `s` is the sum of one log-odds
//! shift per retained unit. Units stay independent, so moments propagate as before, but through the
//! slopes that hold in the tail. With `s` and the outputs taken as jointly Gaussian, the tilt is
//! then inverted in closed form. This is a saddlepoint approximation: a scaled Gaussian that fits
//! the density of the outputs in that tail.

use std::iter::zip;

use ndarray::aview1;

use crate::kernel::{Gaussians, Linearisation, PaddedMatrix};

/// The bound on a log-odds shift. The keep probability saturates before it, and `exp` stays finite.
const MAX_TILT: f32 = 30.0;

/// A change to each unit's keep probability. Call `set_direction`, `apply` per layer, then `invert`.
#[derive(Debug, Default)]
pub(super) struct Tilt {
    /// Per layer input and unit: before `apply`, the log-odds shift per unit of activation; after
    /// it, the unit's covariance with `s`.
    layers: Vec<Vec<f32>>,
    /// The logarithm of the factor on the fitted Gaussian. It is zero for a Gaussian `s`.
    pub log_scale: f32,
}

impl Tilt {
    /// Weights each mask by `exp(strength * (output[raised] - output[lowered]))`.
    pub fn set_direction<'j>(
        &mut self,
        jacobians: impl Iterator<Item = (usize, &'j PaddedMatrix)>,
        [raised, lowered]: [usize; 2],
        strength: f32,
    ) {
        self.log_scale = 0.0;
        for (depth, jacobian) in jacobians {
            self.layers.resize_with(self.layers.len().max(depth + 1), Vec::new);
            let slopes = zip(jacobian.row(raised), jacobian.row(lowered));
            self.layers[depth].clear();
            self.layers[depth]
                .extend(slopes.map(|(raised, lowered)| strength * (raised - lowered)));
        }
    }

    /// Tilts the dropout with these `odds` that was applied to `units`, the input of layer `depth`.
    pub fn apply(
        &mut self,
        depth: usize,
        odds: f32,
        units: &mut Gaussians,
        linearisation: &mut Linearisation,
    ) {
        let moments = zip(units.mean.row_mut(0), units.variance.row_mut(0));
        let coefficients = zip(linearisation.slope.row_mut(0), linearisation.noise.row_mut(0));
        for (coefficient, ((mean, variance), (slope, noise))) in
            zip(&mut self.layers[depth], zip(moments, coefficients))
        {
            let value_if_kept = *mean * (1.0 + odds);
            let shift = (*coefficient * value_if_kept).clamp(-MAX_TILT, MAX_TILT);
            let keep_probability = (1.0 + odds * (-shift).exp()).recip();
            let (gain, mask_variance) =
                (keep_probability * (1.0 + odds), keep_probability * (1.0 - keep_probability));
            self.log_scale +=
                shift * (1.0 - keep_probability) - gain.ln() + shift * shift * mask_variance / 2.0;
            *coefficient = value_if_kept * shift * mask_variance;

            // The gain multiplies both the mean and the mean square.
            let explained = gain * gain * (*variance - *noise);
            *variance = (gain * (*variance + (1.0 - gain) * *mean * *mean)).max(0.0);
            *noise = (*variance - explained).max(0.0);
            *mean *= gain;
            *slope *= gain;
        }
    }

    /// Shifts the output `means` back to the untilted distribution, along the tilted `jacobians`.
    pub fn invert<'j>(
        &self,
        jacobians: impl Iterator<Item = (usize, &'j PaddedMatrix)>,
        means: &mut [f32],
    ) {
        for (depth, jacobian) in jacobians {
            for (mean, slopes) in zip(&mut *means, jacobian.iter_rows()) {
                *mean -= aview1(slopes).dot(&aview1(&self.layers[depth]));
            }
        }
    }
}
