//! The operators of a compiled graph. Each is defined once, by its forward rule, slopes and noise.
//!
//! A tensor is stored as a matrix with one row per position and one column per channel. Rows are
//! padded to whole vectors. Padding holds finite values in the forward pass and zeros in Jacobians.

mod arithmetic;
mod convolution;
mod depthwise;
mod dropout;
mod gather;
mod nonlinear;
mod normalisation;

use std::{any::Any, fmt::Debug};

pub use self::{
    arithmetic::{Add, Affine, Interpolate, Multiply},
    convolution::{Convolution, Filter},
    depthwise::Depthwise,
    dropout::Dropout,
    gather::{Constant, Gather},
    nonlinear::{Elementwise, Max},
    normalisation::{Normalise, Softmax},
};
use crate::kernel::{Batch, InstructionSet, Linearisation, PaddedMatrix, elementwise};

/// The dimensions of a stored tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub row_count: usize,
    pub column_count: usize,
    /// `column_count`, rounded up to whole vectors.
    pub stride: usize,
}

impl Extent {
    /// The number of stored values, including padding.
    pub fn len(self) -> usize {
        self.row_count * self.stride
    }
}

/// The range `offset..offset + len` of each sample in the buffer `source`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    /// The index of the instruction that computes the tensor.
    pub source: usize,
    /// The index of the buffer that holds it. Assigned by the plan.
    pub buffer: usize,
    pub offset: usize,
    pub len: usize,
}

/// The operands of one instruction.
///
/// In a forward pass, the rows of a buffer are samples. In moment propagation they are the mean,
/// the variance and the shared variance, of which the last two may be absent and then read as zero.
pub struct Inputs<'a> {
    pub instruction_set: InstructionSet,
    pub buffers: &'a [PaddedMatrix],
    pub operands: &'a [Operand],
    /// At least as long as any operand.
    pub zeros: &'a [f32],
}

impl<'a> Inputs<'a> {
    /// The samples of operand `index`. A tensor that is the same in all samples is stored once.
    #[inline]
    pub fn samples(&self, index: usize) -> Batch<'a> {
        let Operand { buffer, offset, len, .. } = self.operands[index];
        let buffer = &self.buffers[buffer];
        let values = &buffer.values()[offset..];
        Batch { values, fallback: values, len, stride: buffer.stride(), count: buffer.row_count() }
    }

    /// The mean, variance and shared variance of operand `index`, as samples 0 to 2.
    #[inline]
    pub fn planes(&self, index: usize) -> Batch<'a> {
        Batch { fallback: self.zeros, ..self.samples(index) }
    }

    /// The mean, variance and shared variance of operand `index`.
    #[inline]
    pub fn moments(&self, index: usize) -> [&'a [f32]; 3] {
        let planes = self.planes(index);
        [planes.sample(0), planes.sample(1), planes.sample(2)]
    }
}

/// The results of moment propagation through one instruction.
pub struct MomentOutputs<'a> {
    pub mean: &'a mut [f32],
    pub variance: &'a mut [f32],
    /// The part of `variance` that is common to all rows of a column. Only channel dropout causes it.
    pub shared: Option<&'a mut [f32]>,
    /// By convention, `slope` has one row per input. `noise` has no row, or the independent noise,
    /// or that and the standard deviation of the shared noise.
    pub linearisation: &'a mut Linearisation,
    pub scratch: &'a mut PaddedMatrix,
}

/// The state of a reverse sweep at one instruction.
pub struct Adjoint<'a> {
    pub instruction_set: InstructionSet,
    pub linearisation: &'a Linearisation,
    /// One row per model output: its derivative with respect to the instruction's result.
    pub jacobian: &'a PaddedMatrix,
    pub zeros: &'a [f32],
}

/// The properties of an operator that determine whether moment propagation is reliable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperatorKind {
    /// Linear, and each output depends on one element per input.
    Pointwise,
    /// Linear, and each output sums many elements.
    Mixing,
    Activation,
    Normalisation,
    /// A product of independent factors.
    Gate,
    /// A pairwise maximum within a pooling window that has this many taps.
    Pooling(usize),
    /// The moment rule ignores effects that can be large. The ONNX operator is named.
    Approximate(&'static str),
}

impl OperatorKind {
    pub fn is_linear(self) -> bool {
        matches!(self, Self::Pointwise | Self::Mixing)
    }
}

pub trait Operator: Any + Debug + Send + Sync {
    fn kind(&self) -> OperatorKind;

    /// The forward rule. Fills `output`, which holds whole samples.
    fn evaluate(&self, inputs: &Inputs, output: &mut [f32]);

    /// Computes the output's moments, and records the slopes and the noise.
    fn propagate(&self, inputs: &Inputs, outputs: MomentOutputs);

    /// Writes the Jacobian with respect to operand `input`, with one row per model output.
    fn backpropagate(&self, adjoint: &Adjoint, input: usize, output: &mut [f32]) {
        let slopes = adjoint.linearisation.slope.row(input);
        elementwise::multiply(
            adjoint.instruction_set,
            adjoint.jacobian.into(),
            slopes.into(),
            output,
        );
    }

    /// Adds to each model output's variance any noise that `Linearisation::noise` cannot express.
    fn add_structured_noise(&self, _adjoint: &Adjoint, _variances: &mut [f32]) {}
}
