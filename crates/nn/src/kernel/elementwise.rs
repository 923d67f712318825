//! Elementwise kernels of the graph executor.
//!
//! In a name or a formula, `shared` is the part of a variance that is common to all positions of
//! a channel, and `noise` is the variance that an operator adds to what its slopes explain.

use fearless_simd::prelude::*;

use super::{
    batch::{Batch, map_batches},
    piecewise_linear::PiecewiseLinear,
    simd::InstructionSet,
};

/// `output = a + b`.
pub fn add(instruction_set: InstructionSet, a: Batch, b: Batch, output: &mut [f32]) {
    map_batches!(instruction_set, [a, b] => [output], [a + b]);
}

/// `output = a b`.
pub fn multiply(instruction_set: InstructionSet, a: Batch, b: Batch, output: &mut [f32]) {
    map_batches!(instruction_set, [a, b] => [output], [a * b]);
}

/// `output = a b + c`.
pub fn multiply_add(instruction_set: InstructionSet, [a, b, c]: [Batch; 3], output: &mut [f32]) {
    map_batches!(instruction_set, [a, b, c] => [output], [a.mul_add(b, c)]);
}

/// `output = max(a, b)`.
pub fn max(instruction_set: InstructionSet, a: Batch, b: Batch, output: &mut [f32]) {
    map_batches!(instruction_set, [a, b] => [output], [a.max(b)]);
}

/// `output = weight a + (1 - weight) b`.
pub fn interpolate(
    instruction_set: InstructionSet,
    [weight, a, b]: [Batch; 3],
    output: &mut [f32],
) {
    map_batches!(instruction_set, [weight, a, b] => [output], [weight.mul_add(a - b, b)]);
}

/// `output = (input - centre) scale factors`.
pub fn standardise(
    instruction_set: InstructionSet,
    [input, factors]: [&[f32]; 2],
    centre: f32,
    scale: f32,
    output: &mut [f32],
) {
    map_batches!(instruction_set, [input, factors] => [output], [(input - centre) * scale * factors]);
}

/// Splits `variance` into its independent part and the standard deviation of its `shared` part.
pub fn split_variance(
    instruction_set: InstructionSet,
    [variance, shared]: [&[f32]; 2],
    [independent, shared_sd]: [&mut [f32]; 2],
) {
    map_batches!(instruction_set, [variance, shared] => [independent, shared_sd], {
        [(variance - shared).max(0.0), shared.sqrt()]
    });
}

/// Writes the variance and the noise of a product of independent factors.
pub fn propagate_product(
    instruction_set: InstructionSet,
    [mean_a, variance_a, mean_b, variance_b]: [&[f32]; 4],
    [variance, noise]: [&mut [f32]; 2],
) {
    map_batches!(instruction_set, [mean_a, variance_a, mean_b, variance_b] => [variance, noise], {
        let noise = variance_a * variance_b;
        [mean_a * mean_a * variance_b + mean_b * mean_b * variance_a + noise, noise]
    });
}

/// Writes the variance of [`interpolate`], its noise, and its slopes on `weight` and on `b`.
pub fn propagate_interpolation(
    instruction_set: InstructionSet,
    [weight, a, b]: [&[f32]; 3],
    [variance_weight, variance_a, variance_b]: [&[f32]; 3],
    outputs: [&mut [f32]; 4],
) {
    map_batches!(instruction_set, [weight, a, b, variance_weight, variance_a, variance_b] => outputs, {
        let (difference, complement) = (a - b, -weight + 1.0);
        let noise = variance_weight * (variance_a + variance_b);
        let explained = difference * difference * variance_weight
            + weight * weight * variance_a
            + complement * complement * variance_b;
        [explained + noise, noise, difference, complement]
    });
}

/// Writes the mean, variance, shared variance, noise and two slopes of `max(a, b)`, by Clark's
/// formula `b + relu(a - b)`. `correlation` applies to the independent parts of the variances.
pub fn propagate_max(
    instruction_set: InstructionSet,
    [mean_a, variance_a, shared_a]: [&[f32]; 3],
    [mean_b, variance_b, shared_b]: [&[f32]; 3],
    correlation: &[f32],
    outputs: [&mut [f32]; 6],
) {
    map_batches!(
        instruction_set,
        [mean_a, variance_a, shared_a, mean_b, variance_b, shared_b, correlation] => outputs,
        {
            let (sd_a, sd_b) = (shared_a.sqrt(), shared_b.sqrt());
            let independent = (variance_a - shared_a) * (variance_b - shared_b);
            let covariance = correlation * independent.max(0.0).sqrt() + sd_a * sd_b;
            let difference_variance = (variance_a + variance_b - covariance * 2.0).max(0.0);
            let relu = PiecewiseLinear::RELU.compute_moments(mean_a - mean_b, difference_variance);
            let (slope_a, slope_b) = (relu.slope, -relu.slope + 1.0);
            let noise = (relu.variance - slope_a * slope_a * difference_variance).max(0.0);
            let explained = slope_a * slope_a * variance_a
                + slope_b * slope_b * variance_b
                + slope_a * slope_b * covariance * 2.0;
            let shared_sd = slope_a * sd_a + slope_b * sd_b;
            let variance = explained.max(0.0) + noise;
            [mean_b + relu.mean, variance, shared_sd * shared_sd, noise, slope_a, slope_b]
        }
    );
}

/// Writes the variance after dropout with these `odds`, and the noise that the input's variance
/// causes. The mask's effect on the input's mean, `odds mean^2`, is not part of that noise.
pub fn propagate_dropout(
    instruction_set: InstructionSet,
    [mean, variance]: [&[f32]; 2],
    odds: f32,
    outputs: [&mut [f32]; 2],
) {
    map_batches!(instruction_set, [mean, variance] => outputs, {
        [variance.mul_add(1.0 + odds, mean * odds * mean), variance * odds]
    });
}

/// Writes an activation's shared output variance, its independent noise, and the standard deviation
/// of its shared noise. The shared fraction of the noise is `(shared / variance)^2`.
pub fn propagate_shared_activation(
    instruction_set: InstructionSet,
    [variance, shared, slope, noise]: [&[f32]; 4],
    outputs: [&mut [f32]; 3],
) {
    map_batches!(instruction_set, [variance, shared, slope, noise] => outputs, {
        let fraction = (shared / variance.max(f32::MIN_POSITIVE)).min(1.0);
        let shared_noise = noise * fraction * fraction;
        [slope * slope * shared + shared_noise, noise - shared_noise, shared_noise.sqrt()]
    });
}
