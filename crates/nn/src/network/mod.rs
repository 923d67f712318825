//! Dense layers packed for the fused kernels, and diagonal moment propagation through them.

mod correlated;
mod quadrature;
mod sampling;
mod tilt;

use std::{mem, sync::OnceLock};

use self::correlated::{SweepPlan, SweepScratch};
pub(crate) use self::quadrature::{MAX_CLASSES, Quadrature};
use crate::{
    error::Error,
    kernel::{
        ActivationKernel, Gaussians, InstructionSet, Linearisation, PackedMatrix, Precision, rows,
    },
    layer::{Dense, check_layers},
    moments::{Moments, RunningMoments},
};

/// The number of rows that are propagated together: enough to reuse each loaded weight, and few
/// enough for the activations to stay in cache.
const BLOCK_ROWS: usize = 48;

/// Working memory, which networks may share. It grows during the first calls; later calls do not
/// allocate.
#[derive(Debug, Default)]
pub struct Scratch {
    units: Gaussians,
    outputs: Gaussians,
    sweep: SweepScratch,
    running_moments: RunningMoments,
}

/// Validated dense layers, ready to run.
///
/// Every method that takes an input panics unless each row has
/// [`input_count`](Self::input_count) values.
#[derive(Clone, Debug)]
pub struct Network {
    layers: Vec<Layer>,
    precision: Precision,
    instruction_set: InstructionSet,
    sweep_plan: OnceLock<SweepPlan>,
    input_count: usize,
    output_count: usize,
}

#[derive(Clone, Debug)]
struct Layer {
    /// `rate / (1 - rate)` for the dropout on the layer's input.
    odds: f32,
    matrix: PackedMatrix,
    activation: ActivationKernel,
}

impl Network {
    /// Validates `layers` and packs a copy of their weights for this processor.
    ///
    /// Large layers may be quantised to 16 bits, so inputs must be standardised.
    pub fn new(layers: &[Dense]) -> Result<Self, Error> {
        Self::with_instruction_set(layers, InstructionSet::detect())
    }

    /// Like [`new`](Self::new), for the given `instruction_set`.
    pub fn with_instruction_set(
        layers: &[Dense],
        instruction_set: InstructionSet,
    ) -> Result<Self, Error> {
        Self::with_precision(layers, Precision::Reduced, instruction_set)
    }

    pub(crate) fn with_precision(
        layers: &[Dense],
        precision: Precision,
        instruction_set: InstructionSet,
    ) -> Result<Self, Error> {
        check_layers(layers)?;
        let pack_layer = |Dense { weights, bias, dropout, activation }: &Dense| Layer {
            odds: dropout / (1.0 - dropout),
            matrix: PackedMatrix::new(
                weights.view(),
                Some(bias.view()),
                precision,
                instruction_set,
            ),
            activation: (*activation).into(),
        };
        Ok(Self {
            layers: layers.iter().map(pack_layer).collect(),
            precision,
            instruction_set,
            sweep_plan: OnceLock::new(),
            input_count: layers[0].weights.nrows(),
            output_count: layers[layers.len() - 1].weights.ncols(),
        })
    }

    /// The number of values in an input row.
    pub fn input_count(&self) -> usize {
        self.input_count
    }

    /// The number of values in an output row.
    pub fn output_count(&self) -> usize {
        self.output_count
    }

    /// Computes the output's moments under dropout, assuming independent units in each layer.
    ///
    /// This is the fastest method, but it underestimates the variance of a deep, trained network.
    pub fn predict_diagonal<'s>(&self, input: &[f32], scratch: &'s mut Scratch) -> Moments<'s> {
        self.propagate_to_logits(input, &[], 1, scratch);
        self.activate_logits(&mut scratch.outputs)
    }

    /// Like [`predict_diagonal`](Self::predict_diagonal), for an `input` that has a variance.
    pub fn predict_diagonal_from<'s>(
        &self,
        input: Moments<'_>,
        scratch: &'s mut Scratch,
    ) -> Moments<'s> {
        assert_eq!(input.variance.len(), input.mean.len(), "expected one variance per mean");
        self.propagate_to_logits(input.mean, input.variance, 1, scratch);
        self.activate_logits(&mut scratch.outputs)
    }

    /// Like [`predict_diagonal`](Self::predict_diagonal), without the last layer. Panics if that is
    /// the only one.
    pub fn predict_hidden<'s>(&self, input: &[f32], scratch: &'s mut Scratch) -> Moments<'s> {
        let (Scratch { units, outputs, .. }, depth) = (scratch, self.layers.len() - 1);
        self.load_inputs(input, &[], 1, units);
        (1..depth).for_each(|depth| self.propagate_layer(depth, units, outputs, None));
        let Layer { matrix, activation, .. } = &self.layers[depth - 1];
        matrix.propagate(units, outputs);
        activation.propagate(self.instruction_set, 0.0, outputs, None);
        let width = matrix.output_count();
        Moments { mean: &outputs.mean.row(0)[..width], variance: &outputs.variance.row(0)[..width] }
    }

    /// Like [`predict_diagonal`](Self::predict_diagonal) for concatenated rows of `inputs`, and
    /// faster per row. Calls `on_output` with the output of each row, in order.
    pub fn predict_diagonal_batch(
        &self,
        inputs: &[f32],
        scratch: &mut Scratch,
        mut on_output: impl FnMut(Moments<'_>),
    ) {
        for block in inputs.chunks(BLOCK_ROWS * self.input_count) {
            let row_count = block.len().div_ceil(self.input_count);
            self.propagate_to_logits(block, &[], row_count, scratch);
            self.activate_logits(&mut scratch.outputs);
            (0..row_count).for_each(|row| on_output(self.get_row(&scratch.outputs, row)));
        }
    }

    /// Writes the moments of the last layer's pre-activations (the logits) to `scratch.outputs`.
    fn propagate_to_logits(
        &self,
        mean: &[f32],
        variance: &[f32],
        row_count: usize,
        scratch: &mut Scratch,
    ) {
        self.load_inputs(mean, variance, row_count, &mut scratch.units);
        for depth in 1..self.layers.len() {
            self.propagate_layer(depth, &mut scratch.units, &mut scratch.outputs, None);
        }
        self.last_layer().matrix.propagate(&scratch.units, &mut scratch.outputs);
    }

    /// Copies the inputs to `units` and applies the first layer's dropout. `variance` may be empty.
    fn load_inputs(&self, mean: &[f32], variance: &[f32], row_count: usize, units: &mut Gaussians) {
        self.assert_row_count(mean, row_count);
        units.mean.reshape(row_count, self.input_count);
        units.variance.reshape(row_count, self.input_count);
        rows::apply_dropout(self.instruction_set, mean, variance, self.layers[0].odds, units);
    }

    /// Propagates `units` from the matrix input of layer `depth - 1` to that of layer `depth`.
    fn propagate_layer(
        &self,
        depth: usize,
        units: &mut Gaussians,
        buffer: &mut Gaussians,
        linearisation: Option<&mut Linearisation>,
    ) {
        let (layer, odds) = (&self.layers[depth - 1], self.layers[depth].odds);
        layer.matrix.propagate(units, buffer);
        layer.activation.propagate(self.instruction_set, odds, buffer, linearisation);
        mem::swap(units, buffer);
    }

    /// Applies the last activation to `logits`, and returns their first row.
    fn activate_logits<'s>(&self, logits: &'s mut Gaussians) -> Moments<'s> {
        self.last_layer().activation.propagate(self.instruction_set, 0.0, logits, None);
        self.get_row(logits, 0)
    }

    /// Returns one `row` of `outputs`, without its padding.
    fn get_row<'s>(&self, outputs: &'s Gaussians, row: usize) -> Moments<'s> {
        Moments {
            mean: &outputs.mean.row(row)[..self.output_count],
            variance: &outputs.variance.row(row)[..self.output_count],
        }
    }

    fn assert_row_count(&self, values: &[f32], row_count: usize) {
        let width = self.input_count;
        assert_eq!(values.len(), row_count * width, "expected {width} values per input row");
    }

    fn last_layer(&self) -> &Layer {
        &self.layers[self.layers.len() - 1]
    }
}
