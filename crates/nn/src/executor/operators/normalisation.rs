//! Operators on whole rows: layer normalisation and softmax.

use std::iter::zip;

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use rand_distr::StandardNormal;

use super::{Adjoint, Extent, Inputs, MomentOutputs, Operator, OperatorKind};
use crate::{
    classes::OutputTransform,
    kernel::{InstructionSet, elementwise::standardise, rows::dot},
    moments::RunningMoments,
};

/// `u = (x - mean(x)) / r` on each row of `N` values, where `r^2 = variance(x) + epsilon`.
///
/// The Jacobian is `(I - 11'/N - uu'/N) / r`. The fluctuation of `r` that the Jacobian does not
/// explain is one noise per row, which scales `u`.
#[derive(Debug)]
pub struct Normalise {
    extent: Extent,
    epsilon: f32,
    /// 1 for each column and 0 for padding.
    column_mask: Vec<f32>,
}

// The rows of `Linearisation::slope`.
const NORMALISED: usize = 0;
const INVERSE_SD: usize = 1;
const SCALE_NOISE_SD: usize = 2;

impl Normalise {
    pub fn new(extent: Extent, epsilon: f32) -> Self {
        let column_mask = (0..extent.stride).map(|column| f32::from(column < extent.column_count));
        Self { extent, epsilon, column_mask: column_mask.collect() }
    }

    fn compute_mean(&self, instruction_set: InstructionSet, row: &[f32]) -> f32 {
        dot(instruction_set, row, &self.column_mask) / self.extent.column_count as f32
    }

    /// Normalises `row`, whose variance is increased by `extra_variance`. Returns `1 / r`.
    fn normalise_row(
        &self,
        instruction_set: InstructionSet,
        row: &[f32],
        extra_variance: f32,
        output: &mut [f32],
    ) -> f32 {
        let (operands, mean) = ([row, &self.column_mask], self.compute_mean(instruction_set, row));
        standardise(instruction_set, operands, mean, 1.0, output);
        let variance = dot(instruction_set, output, output) / self.extent.column_count as f32;
        let inverse_sd = (variance + extra_variance + self.epsilon).sqrt().recip();
        standardise(instruction_set, operands, mean, inverse_sd, output);
        inverse_sd
    }
}

impl Operator for Normalise {
    fn kind(&self) -> OperatorKind {
        OperatorKind::Normalisation
    }

    fn evaluate(&self, inputs: &Inputs, output: &mut [f32]) {
        let (input, stride) = (inputs.samples(0), self.extent.stride);
        for (index, output) in output.chunks_exact_mut(input.len).enumerate() {
            for (row, output) in zip(input.sample(index).chunks(stride), output.chunks_mut(stride))
            {
                self.normalise_row(inputs.instruction_set, row, 0.0, output);
            }
        }
    }

    fn propagate(&self, inputs: &Inputs, outputs: MomentOutputs) {
        let MomentOutputs { mean, variance, mut shared, linearisation, .. } = outputs;
        let [input_mean, input_variance, input_shared] = inputs.moments(0);
        let [normalised, inverse_sds, scale_noise_sds] =
            linearisation.slope.allocate_rows(mean.len());
        let Extent { row_count, column_count, stride } = self.extent;
        let n = column_count as f32;
        for row in (0..row_count).map(|row| row * stride..(row + 1) * stride) {
            let columns = row.start..row.start + column_count;
            let total: f32 = input_variance[columns.clone()].iter().sum();
            let (input, extra_variance) = (&input_mean[row.clone()], (1.0 - 1.0 / n) * total / n);
            let inverse_sd = self.normalise_row(
                inputs.instruction_set,
                input,
                extra_variance,
                &mut mean[row.clone()],
            );
            let [mut first, mut second, mut squares] = [0.0; 3];
            for (u, v) in zip(&mean[columns.clone()], &input_variance[columns]) {
                (first, second, squares) = (first + u * v, second + u * u * v, squares + v * v);
            }
            let gain = inverse_sd * inverse_sd;
            let scale_noise_sd = (squares / 2.0).sqrt() * gain / n;
            for (i, mask) in zip(row, &self.column_mask) {
                let u = mean[i];
                (normalised[i], inverse_sds[i]) = (u, inverse_sd * mask);
                scale_noise_sds[i] = scale_noise_sd * u;
                let explained = input_variance[i] * (1.0 - 2.0 * (1.0 + u * u) / n)
                    + (total + 2.0 * u * first + u * u * second) / (n * n);
                variance[i] = (explained * gain).max(0.0) + scale_noise_sds[i].powi(2);
                if let Some(shared) = &mut shared {
                    shared[i] = (input_shared[i] * gain).min(variance[i]);
                }
            }
        }
    }

    fn backpropagate(&self, adjoint: &Adjoint, _: usize, output: &mut [f32]) {
        let (slope, stride) = (&adjoint.linearisation.slope, self.extent.stride);
        let coefficients =
            zip(slope.row(NORMALISED).chunks(stride), slope.row(INVERSE_SD).chunks(stride));
        let rows = zip(adjoint.jacobian.values().chunks(stride), output.chunks_mut(stride));
        for ((jacobian, output), (normalised, inverse_sds)) in zip(rows, coefficients.cycle()) {
            let mean = self.compute_mean(adjoint.instruction_set, jacobian);
            let projection = dot(adjoint.instruction_set, jacobian, normalised)
                / self.extent.column_count as f32;
            for (output, (jacobian, (u, inverse_sd))) in
                zip(output, zip(jacobian, zip(normalised, inverse_sds)))
            {
                *output = (jacobian - mean - u * projection) * inverse_sd;
            }
        }
    }

    fn add_structured_noise(&self, adjoint: &Adjoint, variances: &mut [f32]) {
        let (sds, stride) = (adjoint.linearisation.slope.row(SCALE_NOISE_SD), self.extent.stride);
        for (jacobian, variance) in zip(adjoint.jacobian.iter_rows(), variances) {
            for (jacobian, sds) in zip(jacobian.chunks(stride), sds.chunks(stride)) {
                *variance += dot(adjoint.instruction_set, jacobian, sds).powi(2);
            }
        }
    }
}

/// The softmax or log-softmax of each row.
#[derive(Debug)]
pub struct Softmax {
    pub extent: Extent,
    pub transform: OutputTransform,
}

/// The number of fixed Gaussian points over which a softmax is integrated.
const POINT_COUNT: usize = 512;

impl Operator for Softmax {
    fn kind(&self) -> OperatorKind {
        OperatorKind::Approximate("Softmax")
    }

    fn evaluate(&self, inputs: &Inputs, output: &mut [f32]) {
        let input = inputs.samples(0);
        for (index, output) in output.chunks_exact_mut(input.len).enumerate() {
            output.copy_from_slice(input.sample(index));
            for row in output.chunks_exact_mut(self.extent.stride) {
                self.transform.apply(&mut row[..self.extent.column_count]);
            }
        }
    }

    /// Treats the logits as independent Gaussians. No slopes are recorded: the kind of this operator
    /// excludes it from reverse sweeps.
    fn propagate(&self, inputs: &Inputs, outputs: MomentOutputs) {
        let MomentOutputs { mean, variance, shared, scratch, .. } = outputs;
        let [input_mean, input_variance, _] = inputs.moments(0);
        let (mut rng, mut running_moments) =
            (Xoshiro256PlusPlus::seed_from_u64(0), RunningMoments::default());
        running_moments.reset(mean.len());
        for _ in 0..POINT_COUNT / 2 {
            let [point, antithetic] = scratch.allocate_rows(mean.len());
            for (i, (mean, variance)) in zip(input_mean, input_variance).enumerate() {
                let offset = variance.sqrt() * rng.sample::<f32, _>(StandardNormal);
                (point[i], antithetic[i]) = (mean + offset, mean - offset);
            }
            for sample in [point, antithetic] {
                for row in sample.chunks_exact_mut(self.extent.stride) {
                    self.transform.apply(&mut row[..self.extent.column_count]);
                }
                running_moments.add_sample(sample, 1.0);
            }
        }
        let moments = running_moments.compute_moments();
        mean.copy_from_slice(moments.mean);
        variance.copy_from_slice(moments.variance);
        if let Some(shared) = shared {
            shared.fill(0.0);
        }
    }
}
