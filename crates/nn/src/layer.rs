//! Dense layers as plain data, in the form that is trained, stored and transmitted.

use ndarray::{Array1, Array2};
use serde::{Deserialize, Serialize};

use crate::{activation::Activation, error::Error};

/// A fully connected layer: `activation(dropout(input) · weights + bias)`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dense {
    /// One row per input and one column per output.
    #[serde(rename = "weights", with = "crate::array_codec")]
    pub weights: Array2<f32>,
    /// One value per output.
    #[serde(rename = "bias", with = "crate::array_codec")]
    pub bias: Array1<f32>,
    /// The probability of dropping each *input*. Retained inputs are scaled to preserve the mean.
    #[serde(rename = "dropout")]
    pub dropout: f32,
    /// The function applied to each output.
    #[serde(rename = "activation")]
    pub activation: Activation,
}

/// Validates each layer, and its input count against the previous layer's output count.
pub(crate) fn check_layers(layers: &[Dense]) -> Result<(), Error> {
    let mut width = layers.first().ok_or(Error::NoLayers)?.weights.nrows();
    for (layer, dense) in (1..).zip(layers) {
        width = check_weights(layer, &dense.weights, &dense.bias, width)?;
        check_dropout_rate(dense.dropout)?;
        check_activation(layer, dense.activation)?;
    }
    Ok(())
}

/// Validates a layer that receives `input_count` values, and returns its output count.
pub(crate) fn check_weights(
    layer: usize,
    weights: &Array2<f32>,
    bias: &Array1<f32>,
    input_count: usize,
) -> Result<usize, Error> {
    let (row_count, column_count) = weights.dim();
    if weights.is_empty() {
        return Err(Error::EmptyLayer { layer });
    }
    if row_count != input_count {
        return Err(Error::InputCount { layer, expected: row_count, actual: input_count });
    }
    if bias.len() != column_count {
        return Err(Error::BiasCount { layer, expected: column_count, actual: bias.len() });
    }
    are_finite(weights.iter().chain(bias)).ok_or(Error::NotFinite { layer })?;
    Ok(column_count)
}

pub(crate) fn are_finite<'a>(values: impl IntoIterator<Item = &'a f32>) -> bool {
    // Unlike `all`, a fold has no early exit and can be vectorised.
    values.into_iter().fold(true, |result, value| result & value.is_finite())
}

pub(crate) fn check_activation(layer: usize, activation: Activation) -> Result<(), Error> {
    activation.is_valid().ok_or(Error::Activation { layer, activation })
}

pub(crate) fn check_dropout_rate(rate: f32) -> Result<(), Error> {
    (0.0..1.0).contains(&rate).ok_or(Error::DropoutRate(rate))
}
