//! A model as a directed acyclic graph of operators.

mod chain;
mod dropout;
mod node;

pub use self::dropout::DropoutMask;
pub use self::node::Dropout;
pub(crate) use self::node::{Linear, Node, NodeId, Operator, Tensor, Window};
use crate::{
    activation::Activation, error::Error, kernel::Function, layer::Dense, sequential::Sequential,
};

/// A neural network with static tensor shapes.
///
/// An input row is the concatenation of the flattened input tensors, in the graph's order, and an
/// output row is that of the output tensors.
#[derive(Clone, Debug)]
pub struct Model {
    pub(crate) nodes: Vec<Node>,
    pub(crate) outputs: Vec<NodeId>,
    pub(crate) omitted_outputs: Vec<String>,
    /// Why the layers passed to the infallible [`Model::new`] are invalid. Reported on first use.
    pub(crate) validation_error: Option<Error>,
}

/// A named tensor of a [`Model`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TensorInfo<'a> {
    /// The name in the ONNX file.
    pub name: &'a str,
    /// The ONNX operator that computes it, or `Input`.
    pub operator: &'a str,
    /// The size of each axis. A dynamic batch axis has size 1.
    pub shape: &'a [usize],
    /// The dropout that is applied to it.
    pub dropout: Option<&'a Dropout>,
    /// Whether it is an output of the model.
    pub is_output: bool,
}

impl Model {
    /// Builds the graph of `layers`. They are validated when the model is run or exported.
    pub fn new(layers: &[Dense]) -> Self {
        Sequential::new(layers).into()
    }

    /// Iterates over the named tensors that are computed at run time, in execution order.
    pub fn iter_tensors(&self) -> impl Iterator<Item = TensorInfo<'_>> {
        let named_nodes = self.nodes.iter().enumerate().filter(|(_, node)| !node.name.is_empty());
        named_nodes.map(|(id, node)| TensorInfo {
            name: &node.name,
            operator: node.onnx_operator,
            shape: &node.shape,
            dropout: node.dropout.as_ref(),
            is_output: self.outputs.contains(&id),
        })
    }

    /// The names of class label outputs. A label has no mean or variance, so it is not computed.
    pub fn omitted_outputs(&self) -> &[String] {
        &self.omitted_outputs
    }

    /// Replaces each tanh with [`Activation::TanhPieces`].
    pub fn use_tanh_pieces(&mut self) {
        for node in &mut self.nodes {
            if let Operator::Function(Function::Activation(activation @ Activation::Tanh)) =
                &mut node.operator
            {
                *activation = Activation::TanhPieces;
            }
        }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        self.validation_error.clone().map_or(Ok(()), Err)
    }

    pub(crate) fn iter_inputs(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| matches!(node.operator, Operator::Input))
    }
}
