//! The intermediate representation: nodes that each compute one row-major tensor.

use std::sync::Arc;

use ndarray::{ArcArray, ArcArray2, Array1, Ix3, IxDyn};

use crate::{classes::OutputTransform, kernel::Function};

/// The index of a node, and of the tensor that it computes. Inputs precede their consumers.
pub(crate) type NodeId = usize;

/// A constant tensor.
pub(crate) type Tensor = ArcArray<f32, IxDyn>;

#[derive(Clone, Debug)]
pub(crate) struct Node {
    /// The tensor's name in the ONNX file. Empty for the intermediate results of an ONNX operator.
    pub name: String,
    /// The ONNX operator that this node is part of.
    pub onnx_operator: &'static str,
    pub operator: Operator,
    pub inputs: Vec<NodeId>,
    pub shape: Vec<usize>,
    /// Applied to the operator's result, for all consumers.
    pub dropout: Option<Dropout>,
}

impl Node {
    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }
}

/// Inverted dropout on a tensor.
#[derive(Clone, Debug, PartialEq)]
pub struct Dropout {
    /// The probability that a mask entry is zero.
    pub rate: f32,
    /// The tensor's shape, with 1 for each axis along which the mask is broadcast.
    pub mask_shape: Vec<usize>,
}

/// What a node computes. Operators with several inputs require equal shapes, except `Gather`.
#[derive(Clone, Debug)]
pub(crate) enum Operator {
    Input,
    Constant(Tensor),
    /// The same elements in the same order.
    Reshape,
    /// For each output element, its index in the concatenation of the flattened inputs.
    Gather(Arc<[u32]>),
    /// A matrix product along the last axis. The steps of a recurrent layer share one allocation.
    Linear(Arc<Linear>),
    /// `weights` has the axes output channel, input channel within the group, tap.
    Convolution {
        weights: ArcArray<f32, Ix3>,
        bias: Array1<f32>,
        window: Window,
    },
    MaxPool(Window),
    /// `divisors` has one value per output position.
    AveragePool {
        window: Window,
        divisors: Vec<f32>,
    },
    /// `x scale + shift`, both broadcast to the node's shape.
    Affine {
        scale: Tensor,
        shift: Tensor,
    },
    Function(Function),
    Add,
    Multiply,
    /// `weight a + (1 - weight) b` for the inputs `weight`, `a` and `b`: a GRU's state update.
    Interpolate,
    /// Zero mean and unit variance along the last axis.
    Normalise {
        epsilon: f32,
    },
    /// Along the last axis.
    Softmax(OutputTransform),
}

#[derive(Debug)]
pub(crate) struct Linear {
    /// One row per input and one column per output.
    pub weights: ArcArray2<f32>,
    pub bias: Array1<f32>,
}

/// A sliding window over a tensor whose axis 1 holds the channels. A position is a row-major index
/// over all other axes.
#[derive(Clone, Debug)]
pub(crate) struct Window {
    /// For each output position and tap, the input position or [`Window::PADDING`].
    pub taps: Arc<[u32]>,
    pub tap_count: usize,
}

impl Window {
    pub const PADDING: u32 = u32::MAX;

    /// Iterates over the output positions, yielding each one's taps.
    pub fn iter_positions(&self) -> impl ExactSizeIterator<Item = &[u32]> {
        self.taps.chunks_exact(self.tap_count)
    }
}
