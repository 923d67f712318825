//! The moments of a final softmax, which have no closed form and are integrated over fixed points.
//!
//! The variance of a confident classifier's probabilities comes from rare masks under which another
//! class approaches the top class. Those masks activate other units than typical masks do, so one
//! Gaussian cannot fit the logits both in that tail and in the bulk. Each of the closest classes
//! therefore gets its own Gaussian from a [`Tilt`], weighted by multiple importance sampling.

use std::iter::zip;

use ndarray::{Array1, Array2, Axis, aview_mut1, aview1};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use rand_distr::StandardNormal;

use super::{Network, Scratch, tilt::Tilt};
use crate::{
    classes::{OutputTransform, softmax},
    kernel::PaddedMatrix,
    moments::Moments,
};

/// The maximum number of classes, which bounds the size of the point table.
pub(crate) const MAX_CLASSES: usize = 4096;
/// The number of antithetic pairs of points per Gaussian.
const POINT_PAIR_COUNT: usize = 256;
/// The number of classes whose tails get their own Gaussian.
const TAIL_CLASS_COUNT: usize = 3;
/// The maximum shift of a tilt, in standard deviations. About one mask in 30,000 lies beyond it.
const MAX_TILT_SDS: f32 = 4.0;

/// Integrates an output transform over the distribution of a network's logits.
#[derive(Debug)]
pub(crate) struct Quadrature {
    transform: OutputTransform,
    /// Concatenated standard normal points, each with two coordinates per class.
    points: Vec<f32>,
    tails: Vec<LogitGap>,
    tilts: [Tilt; TAIL_CLASS_COUNT],
    weights: Vec<f64>,
}

impl Quadrature {
    pub fn new(transform: OutputTransform, class_count: usize) -> Self {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(0);
        let points = Array2::from_shape_simple_fn((POINT_PAIR_COUNT, 2 * class_count), || {
            rng.sample(StandardNormal)
        });
        let mean_squares: Array1<f32> = points.pow2().sum_axis(Axis(0)) / POINT_PAIR_COUNT as f32;
        let points = (points / mean_squares.sqrt()).into_iter().collect();
        Self {
            transform,
            points,
            tails: Vec::new(),
            tilts: Default::default(),
            weights: Vec::new(),
        }
    }

    /// Treats the logits as independent Gaussians.
    pub fn predict_diagonal<'s>(
        &mut self,
        network: &Network,
        input: &[f32],
        scratch: &'s mut Scratch,
    ) -> Moments<'s> {
        network.propagate_to_logits(input, &[], 1, scratch);
        scratch.sweep.loadings.reshape(0, 0);
        self.tails.clear();
        scratch.running_moments.reset(network.output_count());
        self.add_points(network, scratch, 0, |_| 0.0);
        scratch.running_moments.compute_moments()
    }

    /// Includes the logits' correlations and, if each logit is swept exactly, their tails.
    pub fn predict_correlated<'s>(
        &mut self,
        network: &Network,
        input: &[f32],
        scratch: &'s mut Scratch,
    ) -> Moments<'s> {
        network.factorise_logits(input, None, scratch);
        self.tails.clear();
        if network.is_swept_exactly() {
            self.select_tails(network, scratch);
        }
        scratch.running_moments.reset(network.output_count());
        self.add_points(network, scratch, 0, |_| 0.0);
        for index in 0..self.tails.len() {
            self.add_tail(network, input, scratch, index);
        }
        scratch.running_moments.compute_moments()
    }

    /// Directs a tilt at each of the classes whose probabilities have the largest mean squares.
    fn select_tails(&mut self, network: &Network, scratch: &Scratch) {
        let means = &scratch.outputs.mean.row(0)[..network.output_count()];
        let classes = 0..means.len();
        let top_class = classes.clone().max_by(|&a, &b| means[a].total_cmp(&means[b])).unwrap_or(0);
        let gaps = classes.map(|class| LogitGap::new([class, top_class], scratch));
        self.tails.extend(gaps.filter(|gap| gap.variance > 0.0));
        // The ratio at a tie is Chernoff's bound on the reciprocal of that mean square.
        self.tails
            .sort_unstable_by(|a, b| a.compute_log_ratio(0.0).total_cmp(&b.compute_log_ratio(0.0)));
        self.tails.truncate(TAIL_CLASS_COUNT);
        for (gap, tilt) in zip(&self.tails, &mut self.tilts) {
            tilt.set_direction(network.iter_jacobians(&scratch.sweep), gap.classes, gap.strength);
        }
    }

    /// Fits a Gaussian to the tail `self.tails[index]`, and accumulates its points.
    fn add_tail(&mut self, network: &Network, input: &[f32], scratch: &mut Scratch, index: usize) {
        let (classes, tilt) = (self.tails[index].classes, &mut self.tilts[index]);
        network.factorise_logits(input, Some(tilt), scratch);
        tilt.invert(network.iter_jacobians(&scratch.sweep), scratch.outputs.mean.row_mut(0));
        let (gap, log_scale) = (LogitGap::new(classes, scratch), tilt.log_scale);
        // Importance sampling: the points are shifted into the tail, and reweighted.
        let mut centre = aview_mut1(scratch.outputs.mean.row_mut(0));
        for loadings in scratch.sweep.loadings.iter_rows() {
            centre.scaled_add(gap.strength * gap.evaluate(loadings), &aview1(loadings));
        }
        self.add_points(network, scratch, 1 + index, |logits| {
            log_scale - gap.compute_log_ratio(gap.evaluate(logits))
        });
    }

    /// Accumulates the points of the Gaussian in `scratch`, weighted by their membership of `region`.
    /// Region 0 is the bulk, and region `1 + i` is `self.tails[i]`.
    fn add_points(
        &mut self,
        network: &Network,
        scratch: &mut Scratch,
        region: usize,
        log_weight: impl Fn(&[f32]) -> f32,
    ) {
        let Scratch { units, outputs, sweep, running_moments } = scratch;
        let samples = &mut units.mean;
        let sd = outputs.variance.row_mut(0);
        sd.iter_mut().for_each(|variance| *variance = variance.sqrt());
        self.map_points(outputs.mean.row(0), sd, &sweep.loadings, samples);
        self.weights.clear();
        self.weights.extend(samples.iter_rows().map(|logits| {
            let memberships = &mut [0.0; 1 + TAIL_CLASS_COUNT][..=self.tails.len()];
            for (membership, gap) in zip(&mut memberships[1..], &self.tails) {
                *membership = gap.compute_log_ratio(gap.evaluate(logits));
            }
            softmax(memberships);
            f64::from(memberships[region]) * f64::from(log_weight(logits)).exp()
        }));
        network.last_layer().activation.apply(network.instruction_set, samples);
        for (row, &weight) in self.weights.iter().enumerate().filter(|(_, weight)| **weight != 0.0)
        {
            let sample = &mut samples.row_mut(row)[..network.output_count()];
            self.transform.apply(sample);
            running_moments.add_sample(sample, weight);
        }
    }

    /// Maps the points to a Gaussian with this `mean`, independent `sd` and common `loadings`.
    fn map_points(
        &self,
        mean: &[f32],
        sd: &[f32],
        loadings: &PaddedMatrix,
        samples: &mut PaddedMatrix,
    ) {
        let class_count = self.points.len() / (2 * POINT_PAIR_COUNT);
        samples.reshape(2 * POINT_PAIR_COUNT, mean.len());
        let pairs = samples.values_mut().chunks_exact_mut(2 * mean.len());
        for (pair, point) in zip(pairs, self.points.chunks_exact(2 * class_count)) {
            let (independent, common) = point.split_at(class_count);
            let (offset, antithetic) = pair.split_at_mut(mean.len());
            offset.fill(0.0);
            zip(&mut *offset, zip(sd, independent)).for_each(|(offset, (sd, z))| *offset = sd * z);
            for (loadings, z) in zip(loadings.iter_rows(), common) {
                zip(&mut *offset, loadings).for_each(|(offset, loading)| *offset += loading * z);
            }
            for ((offset, antithetic), mean) in zip(zip(offset, antithetic), mean) {
                (*offset, *antithetic) = (mean + *offset, mean - *offset);
            }
        }
    }
}

/// A class's logit minus the top class's, as a Gaussian, and its tilt by `exp(strength * gap)`.
#[derive(Clone, Copy, Debug)]
struct LogitGap {
    /// The class and the top class.
    classes: [usize; 2],
    mean: f32,
    variance: f32,
    strength: f32,
}

impl LogitGap {
    /// Computes the gap under the Gaussian in `scratch`. The tilt targets the region that dominates
    /// the class's squared probability, which grows as `exp(2 gap)` until the two classes tie.
    fn new(classes: [usize; 2], scratch: &Scratch) -> Self {
        let mut gap = Self { classes, mean: 0.0, variance: 0.0, strength: 0.0 };
        gap.mean = gap.evaluate(scratch.outputs.mean.row(0));
        gap.variance =
            scratch.sweep.loadings.iter_rows().map(|row| gap.evaluate(row).powi(2)).sum();
        let strength_at_tie = (-gap.mean / gap.variance).max(0.0);
        Self { strength: strength_at_tie.min(2.0).min(MAX_TILT_SDS / gap.variance.sqrt()), ..gap }
    }

    fn evaluate(&self, logits: &[f32]) -> f32 {
        logits[self.classes[0]] - logits[self.classes[1]]
    }

    /// Computes the log likelihood ratio of the tilted to the untilted distribution at `gap`.
    fn compute_log_ratio(&self, gap: f32) -> f32 {
        self.strength * (gap - self.mean - self.strength * self.variance / 2.0)
    }
}
