//! The fused kernel between two matrix products: an activation, then the next layer's dropout.

use fearless_simd::{dispatch, prelude::*};

use super::{
    padded_matrix::{Gaussians, PaddedMatrix},
    piecewise_linear::PiecewiseLinear,
    simd::{ActivationMoments, InstructionSet, WIDE, Wide},
    tanh,
};
use crate::activation::{Activation, TANH_KNOTS};

const TANH_PIECES: PiecewiseLinear<6> = PiecewiseLinear::bounded(TANH_KNOTS.0, TANH_KNOTS.1);

/// An activation, in the form that the kernels evaluate.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ActivationKernel {
    Identity,
    Hinge(PiecewiseLinear<1>),
    Clip(PiecewiseLinear<2>),
    TanhPieces,
    /// `scale tanh(scale x) + 1 - scale`: tanh for a scale of 1, and the sigmoid for 1/2.
    Tanh {
        scale: f32,
    },
}

/// An operator's output as a linear function of its inputs, plus independent noise.
#[derive(Debug, Default)]
pub(crate) struct Linearisation {
    /// The expected derivative of each output element.
    pub slope: PaddedMatrix,
    /// The variance of each output element that the slopes do not explain.
    pub noise: PaddedMatrix,
}

impl From<Activation> for ActivationKernel {
    #[inline]
    fn from(activation: Activation) -> Self {
        let hinge = |knot, left, right| Self::Hinge(PiecewiseLinear::hinge(knot, left, right));
        match activation {
            Activation::Identity => Self::Identity,
            Activation::Relu => hinge(0.0, 0.0, 1.0),
            Activation::LeakyRelu(slope) => hinge(0.0, slope, 1.0),
            Activation::Clip { min, max } => match (min > f32::MIN, max < f32::MAX) {
                (true, true) => Self::Clip(PiecewiseLinear::bounded([min, max], [min, max])),
                (true, false) => hinge(min, 0.0, 1.0),
                (false, true) => hinge(max, 1.0, 0.0),
                (false, false) => Self::Identity,
            },
            Activation::Tanh => Self::Tanh { scale: 1.0 },
            Activation::Sigmoid => Self::Tanh { scale: 0.5 },
            Activation::TanhPieces => Self::TanhPieces,
        }
    }
}

impl ActivationKernel {
    /// Applies the activation to `values` in place.
    pub fn apply(&self, instruction_set: InstructionSet, values: &mut PaddedMatrix) {
        if matches!(self, Self::Identity) {
            return;
        }
        dispatch!(instruction_set.0, simd => {
            for vector in values.pad_to_wide().as_chunks_mut::<WIDE>().0 {
                self.evaluate(Wide::from_slice(simd, vector)).store_slice(vector);
            }
        });
    }

    #[inline(always)]
    pub(super) fn evaluate<S: Simd>(&self, x: Wide<S>) -> Wide<S> {
        match *self {
            Self::Identity => x,
            Self::Hinge(ref function) => function.evaluate(x).value,
            Self::Clip(ref function) => function.evaluate(x).value,
            Self::TanhPieces => TANH_PIECES.evaluate(x).value,
            Self::Tanh { scale } => tanh::evaluate(x * scale).value.mul_add(scale, 1.0 - scale),
        }
    }

    /// Propagates `units` in place through the activation and then through dropout, whose `odds`
    /// are `rate / (1 - rate)`. Records the `linearisation` if one is passed.
    pub fn propagate(
        &self,
        instruction_set: InstructionSet,
        odds: f32,
        units: &mut Gaussians,
        linearisation: Option<&mut Linearisation>,
    ) {
        if matches!(self, Self::Identity) && odds == 0.0 && linearisation.is_none() {
            return;
        }
        dispatch!(instruction_set.0, simd => self.propagate_with(simd, odds, units, linearisation));
    }

    #[inline(always)]
    fn propagate_with<S: Simd>(
        &self,
        simd: S,
        odds: f32,
        units: &mut Gaussians,
        linearisation: Option<&mut Linearisation>,
    ) {
        let (row_count, stride) = (units.mean.row_count(), units.mean.stride());
        let mut linearisation = linearisation.map(|Linearisation { slope, noise }| {
            slope.reshape(row_count, stride);
            noise.reshape(row_count, stride);
            (slope.pad_to_wide(), noise.pad_to_wide())
        });
        let means = units.mean.pad_to_wide().as_chunks_mut::<WIDE>().0.iter_mut();
        let variances = units.variance.pad_to_wide().as_chunks_mut::<WIDE>().0.iter_mut();
        for (i, (means, variances)) in means.zip(variances).enumerate() {
            let input_variance = Wide::from_slice(simd, variances);
            let ActivationMoments { mean, variance, slope } =
                self.compute_moments(Wide::from_slice(simd, means), input_variance);
            // Dropout adds `odds E[y^2]`. This form has no cancellation.
            let output_variance = variance.max(0.0).mul_add(1.0 + odds, mean * odds * mean);
            mean.store_slice(means);
            output_variance.store_slice(variances);
            if let Some((slopes, noises)) = &mut linearisation {
                let noise = (output_variance - slope * slope * input_variance).max(0.0);
                slope.store_slice(&mut slopes[i * WIDE..][..WIDE]);
                noise.store_slice(&mut noises[i * WIDE..][..WIDE]);
            }
        }
    }

    #[inline(always)]
    pub(super) fn compute_moments<S: Simd>(
        &self,
        mean: Wide<S>,
        variance: Wide<S>,
    ) -> ActivationMoments<S> {
        match *self {
            Self::Identity => {
                ActivationMoments { mean, variance, slope: Wide::splat(mean.token(), 1.0) }
            }
            Self::Hinge(ref function) => function.compute_moments(mean, variance),
            Self::Clip(ref function) => function.compute_moments(mean, variance),
            Self::TanhPieces => TANH_PIECES.compute_moments(mean, variance),
            Self::Tanh { scale } => {
                let square = scale * scale;
                let tanh = tanh::compute_moments(mean * scale, variance * square);
                ActivationMoments {
                    mean: tanh.mean.mul_add(scale, 1.0 - scale),
                    variance: tanh.variance * square,
                    slope: tanh.slope * square,
                }
            }
        }
    }
}
