//! Variances that account for the correlations between units, without sampling.
//!
//! The forward pass linearises each unit into a slope and an independent noise, which makes the
//! network linear in the noises. With `J` the Jacobian of an output, computed by a reverse sweep,
//! the output's variance is the sum of `J^2 noise` over all units.
//!
//! A sweep costs one pass per output. With many outputs, a random sketch `Q` of them is swept
//! backward and forward instead. That yields `C Q` for the covariance `C` of the last hidden layer,
//! and so its Nyström approximation `C Q (Q' C Q)^-1 Q' C`. The residual variance is treated as
//! independent.

use std::{iter::zip, mem::take};

use ndarray::{Array2, aview_mut1, aview1};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{Network, Scratch, tilt::Tilt};
use crate::{
    kernel::{Linearisation, PackedMatrix, PaddedMatrix, rows},
    moments::Moments,
};

/// The number of random directions in the sketch. Each costs two passes, so up to twice as many
/// outputs are swept exactly.
const SKETCH_RANK: usize = 32;
/// A direction whose residual is below this fraction of its variance is rounding error.
const RANK_TOLERANCE: f32 = 1e-4;

/// The constant operands of a reverse sweep, built on first use.
#[derive(Clone, Debug)]
pub(super) struct SweepPlan {
    /// The Jacobian of each output or sketch direction at the last layer's input.
    seeds: PaddedMatrix,
    /// The transposed weights of each layer except the last.
    transposed: Vec<PackedMatrix>,
    /// The depth of the first layer with dropout, or of the last layer if none has any.
    first_random_depth: usize,
    input_stride: usize,
}

/// The working memory of a sweep. Each list has one entry per layer input.
#[derive(Debug, Default)]
pub(super) struct SweepScratch {
    linearisations: Vec<Linearisation>,
    jacobians: Vec<PaddedMatrix>,
    buffer: PaddedMatrix,
    /// One row per independent standard normal factor: its coefficient in each logit.
    pub loadings: PaddedMatrix,
}

impl Network {
    /// Computes the output's moments under dropout, including correlations between units.
    ///
    /// It costs about one extra pass per output, and at most 64.
    pub fn predict_correlated<'s>(&self, input: &[f32], scratch: &'s mut Scratch) -> Moments<'s> {
        if self.is_swept_exactly() {
            self.compute_logit_moments(input, scratch);
        } else {
            self.factorise_logits(input, None, scratch);
            let variance = scratch.outputs.variance.row_mut(0);
            for loadings in scratch.sweep.loadings.iter_rows() {
                zip(&mut *variance, loadings).for_each(|(sum, x)| *sum += x * x);
            }
        }
        self.activate_logits(&mut scratch.outputs)
    }

    pub(super) fn is_swept_exactly(&self) -> bool {
        self.output_count() <= 2 * SKETCH_RANK
    }

    /// Writes the moments of the logits to `scratch.outputs`.
    fn compute_logit_moments(&self, input: &[f32], scratch: &mut Scratch) {
        self.sweep_backward(input, None, scratch);
        let Scratch { units, outputs, sweep, .. } = scratch;
        self.last_layer().matrix.propagate(units, outputs);
        let variance = outputs.variance.row_mut(0);
        variance.fill(0.0);
        for (depth, jacobian) in self.iter_jacobians(sweep) {
            rows::add_squares(
                self.instruction_set,
                jacobian,
                sweep.linearisations[depth].noise.row(0),
                variance,
            );
        }
    }

    /// Iterates over the depth and the Jacobian of each layer input, from the first with dropout.
    pub(super) fn iter_jacobians<'s>(
        &'s self,
        sweep: &'s SweepScratch,
    ) -> impl Iterator<Item = (usize, &'s PaddedMatrix)> {
        let SweepPlan { seeds, first_random_depth, .. } = self.get_sweep_plan();
        sweep.jacobians[..self.layers.len() - 1]
            .iter()
            .chain([seeds])
            .enumerate()
            .skip(*first_random_depth)
    }

    fn get_sweep_plan(&self) -> &SweepPlan {
        self.sweep_plan.get_or_init(|| SweepPlan::new(self))
    }

    /// Writes the logits' common factors to `scratch.sweep.loadings`, and their means and residual
    /// variances to `scratch.outputs`.
    pub(super) fn factorise_logits(
        &self,
        input: &[f32],
        tilt: Option<&mut Tilt>,
        scratch: &mut Scratch,
    ) {
        let plan = self.sweep_backward(input, tilt, scratch);
        let Scratch { units, outputs, sweep, .. } = scratch;
        if self.is_swept_exactly() {
            self.last_layer().matrix.propagate(units, outputs);
            // The factors span every output, so there is no residual variance.
            outputs.variance.row_mut(0).fill(0.0);
            self.compute_covariances(sweep, outputs.mean.stride());
            return factorise(&mut sweep.loadings, |output, row| row[output]);
        }
        self.sweep_forward(plan, sweep);
        factorise(&mut sweep.buffer, |direction, row| {
            aview1(plan.seeds.row(direction)).dot(&aview1(row))
        });
        let independent = units.variance.row_mut(0);
        for factor in sweep.buffer.iter_rows() {
            zip(&mut *independent, factor).for_each(|(residual, x)| *residual -= x * x);
        }
        let last_noise = sweep.linearisations[self.layers.len() - 1].noise.row(0);
        zip(independent, last_noise).for_each(|(residual, noise)| *residual = residual.max(*noise));
        self.last_layer().matrix.propagate(units, outputs);
        self.last_layer().matrix.project(&sweep.buffer, &mut sweep.loadings);
    }

    /// Writes the logits' covariance matrix, the sum of `J noise J'`, to `sweep.loadings`.
    fn compute_covariances(&self, sweep: &mut SweepScratch, stride: usize) {
        let (mut weighted, mut covariances) = (take(&mut sweep.buffer), take(&mut sweep.loadings));
        covariances.reshape(self.output_count(), stride);
        covariances.values_mut().fill(0.0);
        for (depth, jacobian) in self.iter_jacobians(sweep) {
            rows::scale(
                self.instruction_set,
                jacobian,
                sweep.linearisations[depth].noise.row(0),
                &mut weighted,
            );
            for (output, weighted) in weighted.iter_rows().enumerate() {
                rows::add_products(
                    self.instruction_set,
                    jacobian,
                    weighted,
                    covariances.row_mut(output),
                );
            }
        }
        (sweep.buffer, sweep.loadings) = (weighted, covariances);
    }

    /// Linearises the network up to the last layer's input, and backpropagates the seeds.
    fn sweep_backward(
        &self,
        input: &[f32],
        mut tilt: Option<&mut Tilt>,
        scratch: &mut Scratch,
    ) -> &SweepPlan {
        let plan = self.get_sweep_plan();
        let Scratch {
            units,
            outputs,
            sweep: SweepScratch { linearisations, jacobians, buffer, .. },
            ..
        } = scratch;
        if linearisations.len() < self.layers.len() {
            linearisations.resize_with(self.layers.len(), Linearisation::default);
            jacobians.resize_with(self.layers.len(), PaddedMatrix::default);
        }
        self.load_inputs(input, &[], 1, units);
        linearisations[0].noise.assign_rows(units.variance.iter_rows(), plan.input_stride);
        // The slopes of the input are never read.
        linearisations[0].slope.reshape(1, plan.input_stride);
        for (depth, (layer, linearisation)) in zip(&self.layers, &mut *linearisations).enumerate() {
            if depth > 0 {
                self.propagate_layer(depth, units, outputs, Some(linearisation));
            }
            if let Some(tilt) = tilt.as_mut().filter(|_| depth >= plan.first_random_depth) {
                tilt.apply(depth, layer.odds, units, linearisation);
            }
        }

        let last = self.layers.len() - 1;
        for i in (plan.first_random_depth..last).rev() {
            let next_jacobian = if i + 1 == last { &plan.seeds } else { &jacobians[i + 1] };
            rows::scale(
                self.instruction_set,
                next_jacobian,
                linearisations[i + 1].slope.row(0),
                buffer,
            );
            plan.transposed[i].project(buffer, &mut jacobians[i]);
        }
        plan
    }

    /// Writes to `sweep.buffer` the covariance of each seed with the last layer's input, counting
    /// only the noise of earlier layers.
    fn sweep_forward(&self, plan: &SweepPlan, sweep: &mut SweepScratch) {
        let SweepScratch { linearisations, jacobians, buffer, loadings: projected } = sweep;
        buffer.reshape(
            plan.seeds.row_count(),
            linearisations[plan.first_random_depth].noise.stride(),
        );
        buffer.values_mut().fill(0.0);
        for i in plan.first_random_depth..self.layers.len() - 1 {
            rows::add_scaled(
                self.instruction_set,
                &jacobians[i],
                linearisations[i].noise.row(0),
                buffer,
            );
            self.layers[i].matrix.project(buffer, projected);
            rows::scale(
                self.instruction_set,
                projected,
                linearisations[i + 1].slope.row(0),
                buffer,
            );
        }
    }
}

impl SweepPlan {
    fn new(network: &Network) -> Self {
        let (instruction_set, hidden) =
            (network.instruction_set, &network.layers[..network.layers.len() - 1]);
        let mut directions = network.last_layer().matrix.unpack_weights().reversed_axes();
        if !network.is_swept_exactly() {
            let mut rng = Xoshiro256PlusPlus::seed_from_u64(0);
            let draw_sign = || if rng.random() { 1.0 } else { -1.0 };
            let sketch =
                Array2::from_shape_simple_fn((SKETCH_RANK, network.output_count()), draw_sign);
            directions = sketch.dot(&directions);
        }
        let (mut seeds, width) = (PaddedMatrix::default(), directions.ncols());
        let values: Vec<f32> = directions.iter().copied().collect();
        seeds.assign_rows(
            values.chunks(width),
            width.next_multiple_of(instruction_set.lane_count()),
        );

        let transpose = |weights: Array2<f32>| {
            PackedMatrix::new(weights.t(), None, network.precision, instruction_set)
        };
        Self {
            seeds,
            transposed: hidden
                .iter()
                .map(|layer| transpose(layer.matrix.unpack_weights()))
                .collect(),
            first_random_depth: hidden.iter().take_while(|layer| layer.odds == 0.0).count(),
            input_stride: network.input_count().next_multiple_of(instruction_set.lane_count()),
        }
    }
}

/// Transforms the rows of `Q' C` into rows `F` with `F' F = C Q (Q' C Q)^-1 Q' C`, where
/// `project(i, row)` is the product of `row` with column `i` of `Q`. This is Gram-Schmidt under the
/// inner product of `C`. For `Q = I` it is the Cholesky decomposition.
fn factorise(covariances: &mut PaddedMatrix, project: impl Fn(usize, &[f32]) -> f32) {
    let stride = covariances.stride();
    for i in 0..covariances.row_count() {
        let (factors, rest) = covariances.values_mut().split_at_mut(i * stride);
        let row = &mut rest[..stride];
        let variance = project(i, row);
        for factor in factors.chunks_exact(stride) {
            aview_mut1(row).scaled_add(-project(i, factor), &aview1(factor));
        }
        let residual = project(i, row);
        let scale =
            if residual > RANK_TOLERANCE * variance.abs() { residual.sqrt().recip() } else { 0.0 };
        row.iter_mut().for_each(|x| *x *= scale);
    }
}
