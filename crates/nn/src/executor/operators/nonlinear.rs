//! Elementwise functions, and the pairwise maximum from which max pooling is built.

use super::{Extent, Inputs, MomentOutputs, Operator, OperatorKind};
use crate::kernel::{Function, elementwise};

#[derive(Debug)]
pub struct Elementwise {
    pub function: Function,
    pub extent: Extent,
    pub onnx_operator: &'static str,
}

impl Elementwise {
    /// A scalar function, such as a reciprocal, may map padding to a value that is not finite.
    fn clear_padding(&self, values: &mut [f32]) {
        if matches!(self.function, Function::Scalar(_)) {
            for row in values.chunks_exact_mut(self.extent.stride) {
                row[self.extent.column_count..].fill(0.0);
            }
        }
    }
}

impl Operator for Elementwise {
    fn kind(&self) -> OperatorKind {
        match self.function {
            Function::Scalar(_) => OperatorKind::Approximate(self.onnx_operator),
            Function::Activation(_) | Function::Smooth(_) => OperatorKind::Activation,
        }
    }

    fn evaluate(&self, inputs: &Inputs, output: &mut [f32]) {
        self.function.evaluate(inputs.instruction_set, inputs.samples(0), output);
        self.clear_padding(output);
    }

    fn propagate(&self, inputs: &Inputs, outputs: MomentOutputs) {
        let MomentOutputs { mean, variance, shared, linearisation, scratch } = outputs;
        let (instruction_set, len) = (inputs.instruction_set, mean.len());
        let [input_mean, input_variance, input_shared] = inputs.moments(0);
        let [slope] = linearisation.slope.allocate_rows(len);
        let [noise] = if shared.is_some() { &mut *scratch } else { &mut linearisation.noise }
            .allocate_rows(len);
        let results = [&mut *mean, &mut *variance, &mut *slope, noise];
        self.function.propagate(instruction_set, [input_mean, input_variance], results);
        for values in [mean, variance, &mut *slope] {
            self.clear_padding(values);
        }
        if let Some(shared) = shared {
            let [noise, shared_noise_sd] = linearisation.noise.allocate_rows(len);
            elementwise::propagate_shared_activation(
                instruction_set,
                [input_variance, input_shared, slope, scratch.row(0)],
                [shared, noise, shared_noise_sd],
            );
        }
    }
}

/// `max(a, b)`.
#[derive(Debug)]
pub struct Max {
    /// Per stored value, the correlation between the independent parts of `a` and `b`.
    pub correlations: Vec<f32>,
    /// The size of the pooling window that this maximum is part of.
    pub tap_count: usize,
}

impl Operator for Max {
    fn kind(&self) -> OperatorKind {
        OperatorKind::Pooling(self.tap_count)
    }

    fn evaluate(&self, inputs: &Inputs, output: &mut [f32]) {
        elementwise::max(inputs.instruction_set, inputs.samples(0), inputs.samples(1), output);
    }

    fn propagate(&self, inputs: &Inputs, outputs: MomentOutputs) {
        let MomentOutputs { mean, variance, shared, linearisation, scratch } = outputs;
        let len = mean.len();
        let ([noise], [unused]) =
            (linearisation.noise.allocate_rows(len), scratch.allocate_rows(len));
        let [slope_a, slope_b] = linearisation.slope.allocate_rows(len);
        elementwise::propagate_max(
            inputs.instruction_set,
            inputs.moments(0),
            inputs.moments(1),
            &self.correlations,
            [mean, variance, shared.unwrap_or(unused), noise, slope_a, slope_b],
        );
    }
}
