//! The elementwise functions of a graph: their values, and their moments for a Gaussian input.

use std::f32::consts::{LOG2_E, SQRT_2};
use std::iter::zip;

use fearless_simd::prelude::*;

use super::{
    activation::ActivationKernel,
    batch::{Batch, map_batches},
    gaussian::{Tail, exp2},
    piecewise_linear::PiecewiseLinear,
    simd::{ActivationMoments, InstructionSet, Wide},
    tanh,
};
use crate::activation::Activation;

/// An elementwise function, classified by how its moments are computed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Function {
    /// Closed-form moments.
    Activation(Activation),
    /// Moments by quadrature.
    Smooth(SmoothFunction),
    /// First-order moments only, because the function is unbounded in slope or restricted in domain.
    Scalar(ScalarFunction),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SmoothFunction {
    Gelu,
    GeluTanh,
    Silu,
    HardSwish,
    Elu { alpha: f32 },
    Erf,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ScalarFunction {
    Power(f32),
    Exp,
    Log,
    Softplus,
}

impl Function {
    /// Writes the function of each value of `input`.
    pub fn evaluate(self, instruction_set: InstructionSet, input: Batch, output: &mut [f32]) {
        match self {
            Self::Activation(Activation::Relu) => {
                // `x - min(x, 0)` preserves NaN on every instruction set; `max(x, 0)` does not.
                map_batches!(instruction_set, [input] => [output], [input - input.min(0.0)]);
            }
            Self::Activation(activation) => {
                let kernel = ActivationKernel::from(activation);
                map_batches!(instruction_set, [input] => [output], [kernel.evaluate(input)]);
            }
            Self::Smooth(function) => {
                map_batches!(instruction_set, [input] => [output], [function.evaluate(input)]);
            }
            Self::Scalar(function) => {
                for (index, output) in output.chunks_exact_mut(input.len).enumerate() {
                    zip(output, input.sample(index)).for_each(|(y, &x)| *y = function.evaluate(x));
                }
            }
        }
    }

    /// Writes the output's mean and variance, the expected slope, and the noise.
    pub fn propagate(
        self,
        instruction_set: InstructionSet,
        [mean, variance]: [&[f32]; 2],
        outputs: [&mut [f32]; 4],
    ) {
        match self {
            Self::Activation(Activation::Relu) => {
                map_batches!(instruction_set, [mean, variance] => outputs, {
                    split_noise(PiecewiseLinear::RELU.compute_moments(mean, variance), variance)
                });
            }
            Self::Activation(activation) => {
                let kernel = ActivationKernel::from(activation);
                map_batches!(instruction_set, [mean, variance] => outputs, {
                    split_noise(kernel.compute_moments(mean, variance), variance)
                });
            }
            Self::Smooth(function) => map_batches!(instruction_set, [mean, variance] => outputs, {
                split_noise(function.compute_moments(mean, variance), variance)
            }),
            Self::Scalar(function) => {
                let [output_mean, output_variance, slopes, noise] = outputs;
                noise.fill(0.0);
                for (i, (&mean, variance)) in zip(mean, variance).enumerate() {
                    let slope = function.differentiate(mean);
                    (output_mean[i], slopes[i]) = (function.evaluate(mean), slope);
                    output_variance[i] = slope * slope * variance;
                }
            }
        }
    }

    /// Whether the function never decreases, so that it commutes with a maximum.
    pub fn is_monotonic(self) -> bool {
        match self {
            Self::Activation(Activation::LeakyRelu(slope))
            | Self::Smooth(SmoothFunction::Elu { alpha: slope }) => slope >= 0.0,
            Self::Activation(_) => true,
            Self::Smooth(_) | Self::Scalar(_) => false,
        }
    }
}

#[inline(always)]
fn split_noise<S: Simd>(moments: ActivationMoments<S>, input_variance: Wide<S>) -> [Wide<S>; 4] {
    let (variance, slope) = (moments.variance.max(0.0), moments.slope);
    [moments.mean, variance, slope, (variance - slope * slope * input_variance).max(0.0)]
}

/// The positive nodes of a 12-point trapezoid rule for the standard normal distribution, with their
/// weights. At the bend of a rectifier, equal spacing is more accurate than Gauss-Hermite's.
const QUADRATURE: [(f32, f32); 6] = [
    (0.35, 0.262_668_2),
    (1.05, 0.160_917_9),
    (1.75, 0.060_394_1),
    (2.45, 0.013_886_1),
    (3.15, 0.001_956),
    (3.85, 0.000_177_7),
];

impl SmoothFunction {
    #[inline(always)]
    fn evaluate<S: Simd>(self, x: Wide<S>) -> Wide<S> {
        match self {
            Self::Gelu | Self::Erf => {
                let z = if matches!(self, Self::Erf) { x * SQRT_2 } else { x };
                let [tail] = Tail::beyond([z]);
                let probability = tail.probability();
                if matches!(self, Self::Erf) {
                    // The product with zero preserves NaN.
                    x.mul_add(0.0, probability.mul_add(-2.0, 1.0).copysign(x))
                } else {
                    x * x.simd_gt(0.0).select(-probability + 1.0, probability)
                }
            }
            Self::GeluTanh | Self::Silu => {
                let argument = match self {
                    Self::Silu => x * 0.5,
                    _ => x * (x * x).mul_add(0.035_677_408, 0.797_884_6),
                };
                x * tanh::evaluate(argument).value.mul_add(0.5, 0.5)
            }
            Self::HardSwish => x * x.mul_add(1.0 / 6.0, 0.5).max(0.0).min(1.0),
            Self::Elu { alpha } => {
                let exponential = exp2((x * LOG2_E).max(-100.0).min(0.0));
                x.simd_lt(0.0).select((exponential - 1.0) * alpha, x)
            }
        }
    }

    /// Integrates the deviation from `f(mean)`. The slope follows from Stein's lemma.
    #[inline(always)]
    fn compute_moments<S: Simd>(self, mean: Wide<S>, variance: Wide<S>) -> ActivationMoments<S> {
        // Rounding would dominate smaller deviations, so the result is rescaled from this minimum.
        let sd = variance.sqrt().max(mean.abs().mul_add(1e-3, 0.02));
        let (centre, scale) = (self.evaluate(mean), variance / (sd * sd));
        let [mut first, mut second, mut cross] = [Wide::splat(mean.token(), 0.0); 3];
        for index in 0..2 * QUADRATURE.len() {
            let (node, weight) = QUADRATURE[index / 2];
            let node = if index % 2 == 0 { node } else { -node };
            let deviation = self.evaluate(sd.mul_add(node, mean)) - centre;
            first = deviation.mul_add(weight, first);
            second = (deviation * weight).mul_add(deviation, second);
            cross = deviation.mul_add(weight * node, cross);
        }
        ActivationMoments {
            mean: first.mul_add(scale, centre),
            variance: (second - first * first) * scale,
            slope: cross / sd,
        }
    }
}

impl ScalarFunction {
    fn evaluate(self, x: f32) -> f32 {
        match self {
            Self::Power(-1.0) => x.recip(),
            Self::Power(0.5) => x.sqrt(),
            Self::Power(2.0) => x * x,
            Self::Power(exponent) => x.powf(exponent),
            Self::Exp => x.exp(),
            Self::Log => x.ln(),
            Self::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
        }
    }

    fn differentiate(self, x: f32) -> f32 {
        match self {
            Self::Power(exponent) => exponent * x.powf(exponent - 1.0),
            Self::Exp => x.exp(),
            Self::Log => x.recip(),
            Self::Softplus => Activation::Sigmoid.apply(x),
        }
    }
}
