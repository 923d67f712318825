//! The moments of a piecewise-linear function of a Gaussian.
//!
//! `E[y^2] - E[y]^2` cancels catastrophically in `f32` when the mean is much larger than the standard
//! deviation. The function is therefore decomposed into its tangent at the mean, plus one hinge per
//! knot that is zero at the mean. In units of standard deviations, a hinge has the moments of the
//! [`Tail`] beyond its knot.

use std::iter::zip;

use fearless_simd::{mask32x16, prelude::*};

use super::{
    gaussian::Tail,
    simd::{ActivationMoments, Tangent, Wide},
};

/// A continuous piecewise-linear function with `K` knots.
#[derive(Clone, Copy, Debug)]
pub struct PiecewiseLinear<const K: usize> {
    knots: [Knot; K],
    step: Option<SmoothedStep>,
}

/// A breakpoint, with the slopes to its left and right.
#[derive(Clone, Copy, Debug)]
struct Knot {
    x: f32,
    y: f32,
    left: f32,
    right: f32,
}

impl PiecewiseLinear<1> {
    pub const RELU: Self = Self::hinge(0.0, 0.0, 1.0);

    /// Two lines with slopes `left` and `right` that intersect at `(knot, knot)`.
    pub const fn hinge(knot: f32, left: f32, right: f32) -> Self {
        Self { knots: [Knot { x: knot, y: knot, left, right }], step: None }
    }
}

impl<const K: usize> PiecewiseLinear<K> {
    /// Interpolates increasing points that are symmetric about their centre. Constant outside them.
    pub const fn bounded(x: [f32; K], y: [f32; K]) -> Self {
        let (span, floor, height) = (x[K - 1] - x[0], y[0], y[K - 1] - y[0]);
        let centre = x[0] + span / 2.0;
        let mut step =
            SmoothedStep { centre, floor, height, smoothing_variance: 0.0, overlap: 0.0 };
        let mut knots = [Knot { x: x[0], y: y[0], left: 0.0, right: 0.0 }; K];
        let mut k = 1;
        while k < K {
            let (run, rise) = (x[k] - x[k - 1], y[k] - y[k - 1]);
            knots[k - 1].right = rise / run;
            knots[k] = Knot { x: x[k], y: y[k], left: rise / run, right: 0.0 };
            let (offset, level) = (x[k] - run / 2.0 - centre, y[k] - rise / 2.0 - floor);
            step.smoothing_variance += rise / height * (offset * offset + run * run / 12.0);
            step.overlap += run * (level * (height - level) - rise * rise / 12.0);
            k += 1;
        }
        Self { knots, step: Some(step) }
    }

    /// Evaluates the function and its slope at `x`.
    #[inline(always)]
    pub(super) fn evaluate<S: Simd>(&self, x: Wide<S>) -> Tangent<S> {
        let (simd, first) = (x.token(), self.knots[0]);
        let mut slope = Wide::splat(simd, first.left);
        let mut intercept = Wide::splat(simd, first.y - first.left * first.x);
        for knot in &self.knots {
            let is_right_of_knot = (Wide::splat(simd, knot.x) - x).is_sign_negative();
            slope = is_right_of_knot.select(Wide::splat(simd, knot.right), slope);
            intercept =
                is_right_of_knot.select(Wide::splat(simd, knot.y - knot.right * knot.x), intercept);
        }
        Tangent { value: slope.mul_add(x, intercept), slope }
    }

    #[inline(always)]
    pub(super) fn compute_moments<S: Simd>(
        &self,
        mean: Wide<S>,
        variance: Wide<S>,
    ) -> ActivationMoments<S> {
        let sd = variance.sqrt();
        let inverse_sd = sd.max(f32::MIN_POSITIVE).recip();
        let Tangent { value, mut slope } = self.evaluate(mean);
        // The first two moments of f(x) - f(mean) are `sd first` and `sd^2 second + 2 sd cross`.
        let [mut first, mut cross] = [Wide::splat(sd.token(), 0.0); 2];
        let mut second = slope * slope;
        let mut distances = [mean; K];
        for (distance, knot) in zip(&mut distances, &self.knots) {
            *distance = (Wide::splat(sd.token(), knot.x) - mean) * inverse_sd;
        }
        for (k, tail) in Tail::beyond(distances).iter().enumerate() {
            let Knot { y, left, right, .. } = self.knots[k];
            let (distance, slope_change) = (distances[k], right - left);
            let hinge = tail.first * slope_change;
            first += hinge;
            cross = hinge.mul_add(-value + y, cross);
            second = tail.second.copysign(distance).mul_add(slope_change * (left + right), second);
            slope = tail.probability().copysign(distance).mul_add(slope_change, slope);
        }
        let hinge_moments = ActivationMoments {
            mean: sd.mul_add(first, value),
            variance: variance.mul_add(second - first * first, (sd + sd) * cross),
            slope,
        };
        match &self.step {
            Some(step) if step.is_accurate(variance).any_true() => ActivationMoments::select(
                step.is_accurate(variance),
                step.compute_moments(mean, variance),
                hinge_moments,
            ),
            _ => hinge_moments,
        }
    }
}

/// The approximation of a bounded function by a smoothed step, for very large input variances.
/// There each hinge grows with the standard deviation while their sum does not, so they cancel.
#[derive(Clone, Copy, Debug)]
struct SmoothedStep {
    centre: f32,
    floor: f32,
    height: f32,
    /// The variance of the distribution whose density is proportional to the function's slope.
    smoothing_variance: f32,
    /// The integral of `(f - floor) (ceiling - f)`: the variance deficit against a true step.
    overlap: f32,
}

impl SmoothedStep {
    /// The lanes in which the step is more accurate than the hinges.
    #[inline(always)]
    fn is_accurate<S: Simd>(&self, variance: Wide<S>) -> mask32x16<S> {
        variance.simd_gt(768.0 * self.smoothing_variance)
    }

    #[inline(always)]
    fn compute_moments<S: Simd>(&self, mean: Wide<S>, variance: Wide<S>) -> ActivationMoments<S> {
        let sd = (variance + self.smoothing_variance).sqrt();
        let [tail] = Tail::beyond([(mean - self.centre) / sd]);
        let (near_gap, density) = (tail.probability() * self.height, tail.density() / sd);
        let far_gap = -near_gap + self.height;
        ActivationMoments {
            mean: mean.simd_gt(self.centre).select(far_gap, near_gap) + self.floor,
            variance: near_gap * far_gap - density * self.overlap,
            slope: density * self.height,
        }
    }
}
