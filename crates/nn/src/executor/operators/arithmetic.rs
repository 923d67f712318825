//! Elementwise sums and products.

use std::iter::zip;

use super::{Adjoint, Inputs, MomentOutputs, Operator, OperatorKind};
use crate::kernel::{Batch, PaddedMatrix, elementwise};

/// `x scale + shift`, with one constant per stored value.
#[derive(Debug)]
pub struct Affine {
    scale: Vec<f32>,
    squared_scale: Vec<f32>,
    shift: Vec<f32>,
}

impl Affine {
    pub fn new(scale: Vec<f32>, shift: Vec<f32>) -> Self {
        Self { squared_scale: scale.iter().map(|x| x * x).collect(), scale, shift }
    }

    fn apply(&self, inputs: &Inputs, input: Batch, output: &mut [f32]) {
        let operands = [input, self.scale[..].into(), self.shift[..].into()];
        elementwise::multiply_add(inputs.instruction_set, operands, output);
    }
}

impl Operator for Affine {
    fn kind(&self) -> OperatorKind {
        OperatorKind::Pointwise
    }

    fn evaluate(&self, inputs: &Inputs, output: &mut [f32]) {
        self.apply(inputs, inputs.samples(0), output);
    }

    fn propagate(&self, inputs: &Inputs, outputs: MomentOutputs) {
        let [mean, variances @ ..] = inputs.moments(0);
        self.apply(inputs, mean.into(), outputs.mean);
        for (input, output) in zip(variances, [outputs.variance].into_iter().chain(outputs.shared))
        {
            let factors = self.squared_scale[..].into();
            elementwise::multiply(inputs.instruction_set, input.into(), factors, output);
        }
    }

    fn backpropagate(&self, adjoint: &Adjoint, _: usize, output: &mut [f32]) {
        let (jacobian, scale) = (adjoint.jacobian.into(), self.scale[..].into());
        elementwise::multiply(adjoint.instruction_set, jacobian, scale, output);
    }
}

/// `a + b`. The forward moments omit the covariance of `a` and `b`; the reverse sweep includes it.
#[derive(Debug)]
pub struct Add;

impl Operator for Add {
    fn kind(&self) -> OperatorKind {
        OperatorKind::Pointwise
    }

    fn evaluate(&self, inputs: &Inputs, output: &mut [f32]) {
        elementwise::add(inputs.instruction_set, inputs.samples(0), inputs.samples(1), output);
    }

    fn propagate(&self, inputs: &Inputs, outputs: MomentOutputs) {
        let planes = [outputs.mean, outputs.variance].into_iter().chain(outputs.shared);
        for ((a, b), output) in zip(zip(inputs.moments(0), inputs.moments(1)), planes) {
            elementwise::add(inputs.instruction_set, a.into(), b.into(), output);
        }
    }

    fn backpropagate(&self, adjoint: &Adjoint, _: usize, output: &mut [f32]) {
        output.copy_from_slice(adjoint.jacobian.values());
    }
}

/// `a b`.
#[derive(Debug)]
pub struct Multiply {
    /// Whether `a` and `b` are elementwise functions of one tensor, and so not independent.
    pub has_common_source: bool,
}

impl Operator for Multiply {
    fn kind(&self) -> OperatorKind {
        if self.has_common_source { OperatorKind::Approximate("Mul") } else { OperatorKind::Gate }
    }

    fn evaluate(&self, inputs: &Inputs, output: &mut [f32]) {
        elementwise::multiply(inputs.instruction_set, inputs.samples(0), inputs.samples(1), output);
    }

    fn propagate(&self, inputs: &Inputs, outputs: MomentOutputs) {
        let MomentOutputs { mean, variance, shared, linearisation, .. } = outputs;
        let ([mean_a, variance_a, _], [mean_b, variance_b, _]) =
            (inputs.moments(0), inputs.moments(1));
        elementwise::multiply(inputs.instruction_set, mean_a.into(), mean_b.into(), mean);
        let [noise] = linearisation.noise.allocate_rows(mean.len());
        let moments = [mean_a, variance_a, mean_b, variance_b];
        elementwise::propagate_product(inputs.instruction_set, moments, [variance, noise]);
        linearisation.slope.assign_rows([mean_b, mean_a].into_iter(), mean.len());
        propagate_shared(inputs, &linearisation.slope, shared);
    }
}

/// `weight a + (1 - weight) b`. As one operator, it keeps its two uses of `weight` correlated.
#[derive(Debug)]
pub struct Interpolate;

impl Operator for Interpolate {
    fn kind(&self) -> OperatorKind {
        OperatorKind::Gate
    }

    fn evaluate(&self, inputs: &Inputs, output: &mut [f32]) {
        let operands = [inputs.samples(0), inputs.samples(1), inputs.samples(2)];
        elementwise::interpolate(inputs.instruction_set, operands, output);
    }

    fn propagate(&self, inputs: &Inputs, outputs: MomentOutputs) {
        let MomentOutputs { mean, variance, shared, linearisation, .. } = outputs;
        let [weight, a, b] = [inputs.moments(0), inputs.moments(1), inputs.moments(2)];
        let (means, variances) = ([weight[0], a[0], b[0]], [weight[1], a[1], b[1]]);
        elementwise::interpolate(inputs.instruction_set, means.map(Batch::from), mean);
        let [noise] = linearisation.noise.allocate_rows(mean.len());
        let [slope_weight, slope_a, slope_b] = linearisation.slope.allocate_rows(mean.len());
        slope_a.copy_from_slice(weight[0]);
        let results = [variance, noise, slope_weight, slope_b];
        elementwise::propagate_interpolation(inputs.instruction_set, means, variances, results);
        propagate_shared(inputs, &linearisation.slope, shared);
    }
}

/// Writes the sum over the inputs of `slope^2 shared`, if the output has a shared variance.
fn propagate_shared(inputs: &Inputs, slopes: &PaddedMatrix, output: Option<&mut [f32]>) {
    let Some(output) = output else { return };
    output.fill(0.0);
    for (index, slopes) in slopes.iter_rows().enumerate() {
        let [.., shared] = inputs.moments(index);
        for (sum, (slope, shared)) in zip(&mut *output, zip(slopes, shared)) {
            *sum += slope * slope * shared;
        }
    }
}
