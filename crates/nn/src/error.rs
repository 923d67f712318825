//! Errors of model validation.

use crate::{activation::Activation, limits::LimitError};

/// Why layers or a model cannot be used. Layers are numbered from 1.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages describe each variant and field")]
pub enum Error {
    #[error("the network has no layers; expected at least one")]
    NoLayers,
    #[error("layer {layer} has an empty weight matrix")]
    EmptyLayer { layer: usize },
    #[error("layer {layer} expects {expected} inputs, but the previous layer has {actual} outputs")]
    InputCount { layer: usize, expected: usize, actual: usize },
    #[error("layer {layer} has {actual} biases; expected {expected}, one per output")]
    BiasCount { layer: usize, expected: usize, actual: usize },
    #[error("dropout rate {0} is out of range; expected at least 0 and less than 1")]
    DropoutRate(f32),
    #[error("layer {layer} has a weight or bias that is not finite")]
    NotFinite { layer: usize },
    #[error("layer {layer} has activation {activation:?}; expected a finite slope, or min < max")]
    Activation { layer: usize, activation: Activation },
    #[error(
        "an affine step has {scale_count} scales and {shift_count} shifts; expected 1 or {width}"
    )]
    AffineWidth { scale_count: usize, shift_count: usize, width: usize },
    #[error(
        "got {rate_count} dropout rates; expected 1, or {layer_count} for one on each layer's input"
    )]
    RateCount { rate_count: usize, layer_count: usize },
    #[error("the model is not a chain of dense layers: {0}")]
    NotSequential(String),
    #[error("the position of dropout is ambiguous, because {0}")]
    AmbiguousDropout(String),
    #[error("the model has no tensor `{0}`")]
    UnknownTensor(String),
    #[error("tensor `{name}` has shape {shape:?}; expected a channel axis below {}", shape.len())]
    ChannelAxis { name: String, shape: Vec<usize> },
    #[error("the channel axis of tensor `{0}` cannot be inferred; specify it")]
    UnknownChannelAxis(String),
    #[error(transparent)]
    Limit(#[from] LimitError),
}
