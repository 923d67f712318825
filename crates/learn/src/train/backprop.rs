//! The forward and backward pass of a batch through dense layers, with dropout.

use aligned_vec::AVec;
use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use ndarray::{ArrayBase, Data, DataMut, Dimension};
use rand::Rng;
use reticent_nn::{Activation, Dense};

use crate::{Random, vectorised};

/// Returns the values of `array` in row-major order.
pub fn as_slice<D: Dimension>(array: &ArrayBase<impl Data<Elem = f32>, D>) -> &[f32] {
    array.as_slice().expect("parameters are in standard layout")
}

pub fn as_slice_mut<D: Dimension>(
    array: &mut ArrayBase<impl DataMut<Elem = f32>, D>,
) -> &mut [f32] {
    array.as_slice_mut().expect("parameters are in standard layout")
}

/// A buffer aligned to a cache line, so that no vector load spans two.
#[derive(Clone, Debug)]
struct Buffer(AVec<f32>);

impl Default for Buffer {
    fn default() -> Self {
        Buffer(AVec::new(0))
    }
}

impl Buffer {
    /// Sets the length. The caller must overwrite the contents.
    fn resize(&mut self, length: usize) -> &mut [f32] {
        self.0.resize(length, 0.0);
        &mut self.0
    }
}

/// The activations of a forward pass, for the backward pass. Its buffers are reused.
#[derive(Clone, Debug, Default)]
pub struct Tape {
    rows: usize,
    layers: Vec<LayerTrace>,
    /// The loss gradient at the layer that the backward pass has reached.
    gradient: Buffer,
    input_gradient: Buffer,
}

#[derive(Clone, Debug, Default)]
struct LayerTrace {
    /// The seed of the dropout mask.
    mask_seed: u32,
    /// After dropout.
    input: Buffer,
    output: Buffer,
}

impl Tape {
    /// Runs the rows of `input` through `layers`.
    pub fn forward(&mut self, layers: &[Dense], input: &[f32], rng: &mut Random) {
        self.resize_input(input.len()).copy_from_slice(input);
        self.run(layers, rng);
    }

    /// Returns the input buffer of [`run`](Self::run), to be filled in place. Reducing `length`
    /// preserves the first values.
    pub fn resize_input(&mut self, length: usize) -> &mut [f32] {
        self.layers.resize_with(self.layers.len().max(1), LayerTrace::default);
        self.layers[0].input.resize(length)
    }

    pub fn run(&mut self, layers: &[Dense], rng: &mut Random) {
        self.rows = self.layers[0].input.0.len() / layers[0].weights.nrows();
        self.layers.resize_with(layers.len(), LayerTrace::default);
        let mut previous_output: Option<&[f32]> = None;
        for (layer, trace) in layers.iter().zip(&mut self.layers) {
            let (inputs, outputs) = layer.weights.dim();
            if let Some(output) = previous_output {
                trace.input.resize(output.len()).copy_from_slice(output);
            }
            trace.mask_seed = rng.next_u32();
            apply_dropout(&mut trace.input.0, layer.dropout, trace.mask_seed);
            let output = trace.output.resize(self.rows * outputs);
            let weights = view_matrix(as_slice(&layer.weights), outputs);
            multiply(output, view_matrix(&trace.input.0, inputs), weights);
            vectorised!(for row in output.chunks_exact_mut(outputs) {
                accumulate(row, as_slice(&layer.bias));
            });
            activate(layer.activation, output);
            previous_output = Some(output);
        }
    }

    /// The outputs of the layer at `depth`, in row-major order.
    pub fn output(&self, depth: usize) -> &[f32] {
        &self.layers[depth].output.0
    }

    /// Returns the last layer's outputs, and a zeroed buffer for their loss gradient.
    pub fn prepare_gradient(&mut self) -> (&[f32], &mut [f32]) {
        let outputs = self.layers.last().map_or(&[][..], |trace| &trace.output.0[..]);
        self.gradient.resize(outputs.len()).fill(0.0);
        (outputs, &mut self.gradient.0)
    }

    /// The gradient with respect to the input of the layer that the backward pass has reached.
    pub fn gradient(&mut self) -> &mut [f32] {
        &mut self.gradient.0
    }

    /// Backpropagates through `layer` at `depth`, and writes its parameter gradient to
    /// `layer_gradient`.
    pub fn backward(
        &mut self,
        depth: usize,
        layer: &Dense,
        layer_gradient: &mut Dense,
        needs_input_gradient: bool,
    ) {
        let (trace, (inputs, outputs)) = (&self.layers[depth], layer.weights.dim());
        differentiate(layer.activation, &trace.output.0, &mut self.gradient.0);
        let gradient = view_matrix(&self.gradient.0, outputs);
        let transposed = view_matrix(&trace.input.0, inputs).transpose();
        multiply(as_slice_mut(&mut layer_gradient.weights), transposed, gradient);
        let bias = as_slice_mut(&mut layer_gradient.bias);
        bias.fill(0.0);
        vectorised!(for row in self.gradient.0.chunks_exact(outputs) {
            accumulate(bias, row);
        });
        if needs_input_gradient {
            let input_gradient = self.input_gradient.resize(self.rows * inputs);
            let transposed = view_matrix(as_slice(&layer.weights), outputs).transpose();
            multiply(input_gradient, gradient, transposed);
            apply_dropout(input_gradient, layer.dropout, trace.mask_seed);
            std::mem::swap(&mut self.gradient, &mut self.input_gradient);
        }
    }

    /// Backpropagates through all `layers`, and to their input if `needs_input_gradient`.
    pub fn backward_through(
        &mut self,
        layers: &[Dense],
        layer_gradients: &mut [Dense],
        needs_input_gradient: bool,
    ) {
        for (depth, (layer, layer_gradient)) in layers.iter().zip(layer_gradients).enumerate().rev()
        {
            self.backward(depth, layer, layer_gradient, needs_input_gradient || depth > 0);
        }
    }
}

#[inline(always)]
fn accumulate(sums: &mut [f32], values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
}

fn view_matrix(values: &[f32], columns: usize) -> MatRef<'_, f32> {
    MatRef::from_row_major_slice(values, values.len() / columns, columns)
}

fn multiply(result: &mut [f32], left: MatRef<f32>, right: MatRef<f32>) {
    let result = MatMut::from_row_major_slice_mut(result, left.nrows(), right.ncols());
    // faer is fastest on column-major matrices, so the transposed product is computed.
    matmul(
        result.transpose_mut(),
        Accum::Replace,
        right.transpose(),
        left.transpose(),
        1.0,
        Par::Seq,
    );
}

/// Applies inverted dropout. The mask is a hash of `seed` and each index, which vectorises, and
/// which the backward pass can recompute.
fn apply_dropout(values: &mut [f32], dropout: f32, seed: u32) {
    const STRIDE: u32 = 0x9E37_79B9;
    if dropout == 0.0 {
        return;
    }
    vectorised!({
        let (threshold, scale) =
            ((f64::from(dropout) * f64::from(u32::MAX)) as u32, 1.0 / (1.0 - dropout));
        let mut counter = seed.wrapping_mul(STRIDE);
        for value in values {
            let mut hash = (counter ^ counter >> 16).wrapping_mul(0x85EB_CA6B);
            hash = (hash ^ hash >> 13).wrapping_mul(0xC2B2_AE35);
            *value *= if hash < threshold { 0.0 } else { scale };
            counter = counter.wrapping_add(STRIDE);
        }
    });
}

fn activate(activation: Activation, values: &mut [f32]) {
    match activation {
        Activation::Identity => {}
        Activation::Relu => {
            vectorised!(values.iter_mut().for_each(|value| *value = value.max(0.0)))
        }
        other => values.iter_mut().for_each(|value| *value = other.apply(*value)),
    }
}

/// Multiplies `gradient` by the activation's derivative, computed from its `outputs`.
fn differentiate(activation: Activation, outputs: &[f32], gradient: &mut [f32]) {
    #[inline(always)]
    fn multiply_by(outputs: &[f32], gradient: &mut [f32], slope: impl Fn(f32) -> f32) {
        gradient.iter_mut().zip(outputs).for_each(|(gradient, &y)| *gradient *= slope(y));
    }
    vectorised!(match activation {
        Activation::Identity => {}
        Activation::Relu => multiply_by(outputs, gradient, |y| f32::from(y > 0.0)),
        Activation::LeakyRelu(leak) =>
            multiply_by(outputs, gradient, |y| if y > 0.0 { 1.0 } else { leak }),
        Activation::Clip { min, max } =>
            multiply_by(outputs, gradient, |y| f32::from(min < y && y < max)),
        Activation::Tanh | Activation::TanhPieces =>
            multiply_by(outputs, gradient, |y| 1.0 - y * y),
        Activation::Sigmoid => multiply_by(outputs, gradient, |y| y * (1.0 - y)),
    });
}
