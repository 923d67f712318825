//! The moments of the hyperbolic tangent of a Gaussian.
//!
//! Two rules are needed: quadrature is inaccurate for a large input variance, and the closed form
//! loses a small variance to rounding.

use std::f32::consts::LOG2_E;

use fearless_simd::prelude::*;

use super::{
    gaussian::{Tail, exp2},
    simd::{ActivationMoments, Tangent, Wide},
};

/// The input variance at which the two rules are about equally accurate.
const MAX_QUADRATURE_VARIANCE: f32 = 0.0625;

/// The positive nodes of five-point Gauss-Hermite quadrature, with their weights.
const NODES: [(f32, f32); 2] = [(1.355_626_2, 0.222_075_92), (2.856_97, 0.011_257_411)];

/// Weights and variances of a least-squares fit of `tanh x` by `sum weight erf(x / sqrt(2 var))`.
/// Value and slope are both within 1.5e-5.
const MIXTURE: [(f32, f32); 5] = [
    (0.024_033_207, 2.920_686_2),
    (0.206_771_36, 1.476_836_2),
    (0.425_710_56, 0.755_719_9),
    (0.297_178_87, 0.389_952_18),
    (0.046_306_007, 0.200_222_6),
];

/// Evaluates tanh and its slope at `x`.
#[inline(always)]
pub fn evaluate<S: Simd>(x: Wide<S>) -> Tangent<S> {
    // Clamping at 2^-32 avoids subnormals. The comparison preserves NaN.
    let power = x.abs() * (-2.0 * LOG2_E);
    let exponential = exp2(power.simd_lt(-32.0).select(Wide::splat(x.token(), -32.0), power));
    let scale = (exponential + 1.0).recip();
    Tangent {
        value: ((-exponential + 1.0) * scale).copysign(x),
        slope: exponential * 4.0 * scale * scale,
    }
}

#[inline(always)]
pub fn compute_moments<S: Simd>(mean: Wide<S>, variance: Wide<S>) -> ActivationMoments<S> {
    let is_large = variance.simd_gt(MAX_QUADRATURE_VARIANCE);
    if is_large.all_true() {
        integrate_mixture(mean, variance)
    } else if is_large.any_true() {
        ActivationMoments::select(
            is_large,
            integrate_mixture(mean, variance),
            integrate_numerically(mean, variance),
        )
    } else {
        integrate_numerically(mean, variance)
    }
}

/// Quadrature of `tanh(m + d) - tanh m = sech^2 m tanh d / (1 + tanh m tanh d)`, with no cancellation.
#[inline(always)]
fn integrate_numerically<S: Simd>(mean: Wide<S>, variance: Wide<S>) -> ActivationMoments<S> {
    let (Tangent { value, slope }, sd) = (evaluate(mean), variance.sqrt());
    let [mut first, mut second] = [Wide::splat(mean.token(), 0.0); 2];
    for (node, weight) in NODES {
        // tanh d = odd / even, a Padé approximant.
        let square = variance * (node * node);
        let odd = sd * node * square.mul_add(10.0, 105.0);
        let even = (square + 45.0).mul_add(square, 105.0);
        let (up, down) = (slope * odd / (even + value * odd), slope * odd / (even - value * odd));
        first += (up - down) * weight;
        second += (up * up + down * down) * weight;
    }
    ActivationMoments {
        mean: value + first,
        variance: second - first * first,
        // tanh' = 1 - tanh^2
        slope: slope - value * first * 2.0 - second,
    }
}

/// Gaussian smoothing adds the input variance to that of each erf in [`MIXTURE`], and
/// `E[tanh^2] = 1 - E[tanh']`.
#[inline(always)]
fn integrate_mixture<S: Simd>(mean: Wide<S>, variance: Wide<S>) -> ActivationMoments<S> {
    // `gap` is 1 - |E[tanh]|.
    let [mut gap, mut slope] = [Wide::splat(mean.token(), 0.0); 2];
    let [mut inverse_sds, mut distances] = [[mean; MIXTURE.len()]; 2];
    for (k, (_, erf_variance)) in MIXTURE.iter().enumerate() {
        inverse_sds[k] = (variance + *erf_variance).sqrt().recip();
        distances[k] = mean * inverse_sds[k];
    }
    for (k, tail) in Tail::beyond(distances).iter().enumerate() {
        let ((weight, _), inverse_sd) = (MIXTURE[k], inverse_sds[k]);
        gap = tail.probability().mul_add(2.0 * weight, gap);
        slope = (tail.density() * inverse_sd).mul_add(2.0 * weight, slope);
    }
    ActivationMoments {
        mean: (-gap + 1.0).copysign(mean),
        variance: gap * (-gap + 2.0) - slope,
        slope,
    }
}
