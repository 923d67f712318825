//! Weight updates from the coordinator to a device.
//!
//! A quantised update is the difference from the device's current weights, so each update corrects
//! the rounding error of the previous one. Both sides apply it with this code, which only
//! multiplies and adds, so the results are bit-identical on every processor.

use ndarray::{Array1, Array2};
use reticent_nn::{Activation, Dense};
use reticent_protocol::bits;
use serde::{Deserialize, Serialize};

use crate::{Branch, OutputSpec, Scaling, Triggers};

/// An update after the first has the fewest bits that leave a squared error of at most this fraction
/// of a layer's squared weights.
const MAX_RELATIVE_ERROR: f32 = 0.05;

/// New weights for a device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WeightUpdate {
    /// The checksum of the resulting branch.
    checksum: u32,
    payload: Payload,
    /// `None` if the triggers are unchanged.
    triggers: Option<Triggers>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Payload {
    Exact(Branch),
    Full {
        scaling: Scaling,
        output_spec: OutputSpec,
        layers: Vec<QuantisedLayer>,
    },
    /// `scaling` is `None` if it is unchanged.
    Difference {
        scaling: Option<Scaling>,
        layers: Vec<QuantisedTensor>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct QuantisedLayer {
    outputs: u16,
    dropout: f32,
    activation: Activation,
    values: QuantisedTensor,
}

/// A layer's weights followed by its biases, on a uniform grid that is symmetric around zero.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct QuantisedTensor {
    bits: u8,
    step: f32,
    codes: Vec<u8>,
}

/// Why an update cannot be applied.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum UpdateError {
    /// The update is a difference from other weights than the device's, or is corrupt.
    #[error("weight checksum mismatch: expected {expected:#010x}, computed {actual:#010x}")]
    Checksum {
        /// The checksum in the update.
        expected: u32,
        /// The checksum of the result.
        actual: u32,
    },
    /// The dimensions in the update are inconsistent.
    #[error("malformed weight update: its dimensions do not match each other or the device")]
    Malformed,
}

impl WeightUpdate {
    /// Encodes `target` losslessly. Returns the update and the branch that results from it.
    pub fn encode_exact(target: &Branch) -> (WeightUpdate, Branch) {
        Self::from_payload(None, Payload::Exact(target.clone()), target)
    }

    /// Encodes the difference from `current` or, if the layers differ in shape, all of `target`. The
    /// first weights take 8 bits each. Returns the update and the branch that results from it.
    pub fn encode_quantised(current: Option<&Branch>, target: &Branch) -> (WeightUpdate, Branch) {
        let payload = match current.filter(|current| current.has_same_layers(target)) {
            Some(current) => {
                let difference = |(new, old)| {
                    let steps = Vec::from_iter(values(new).zip(values(old)).map(|(a, b)| a - b));
                    QuantisedTensor::from_change(&steps, new)
                };
                Payload::Difference {
                    scaling: (current.scaling != target.scaling).then(|| target.scaling.clone()),
                    layers: target.layers.iter().zip(&current.layers).map(difference).collect(),
                }
            }
            None => {
                let layer = |layer: &Dense| QuantisedLayer {
                    outputs: layer.bias.len() as u16,
                    dropout: layer.dropout,
                    activation: layer.activation,
                    values: match current {
                        Some(_) => {
                            QuantisedTensor::from_change(&Vec::from_iter(values(layer)), layer)
                        }
                        None => QuantisedTensor::from_values(values(layer).collect()),
                    },
                };
                let layers = target.layers.iter().map(layer).collect();
                Payload::Full {
                    scaling: target.scaling.clone(),
                    output_spec: target.output_spec,
                    layers,
                }
            }
        };
        Self::from_payload(current, payload, target)
    }

    fn from_payload(
        current: Option<&Branch>,
        payload: Payload,
        target: &Branch,
    ) -> (WeightUpdate, Branch) {
        let mut branch = payload.apply(current).expect("a payload applies to its base");
        let previous = std::mem::replace(&mut branch.triggers, target.triggers.clone());
        let triggers = (previous != target.triggers).then(|| target.triggers.clone());
        (WeightUpdate { checksum: branch.compute_checksum(), payload, triggers }, branch)
    }

    /// Applies the update to `current` atomically, and verifies the checksum.
    pub fn apply(&self, current: Option<&Branch>) -> Result<Branch, UpdateError> {
        let branch = self.payload.apply(current).filter(Branch::is_consistent);
        let mut branch = branch.ok_or(UpdateError::Malformed)?;
        branch.triggers = self.triggers.clone().unwrap_or(branch.triggers);
        let (expected, actual) = (self.checksum, branch.compute_checksum());
        if actual == expected {
            Ok(branch)
        } else {
            Err(UpdateError::Checksum { expected, actual })
        }
    }
}

impl Payload {
    fn apply(&self, current: Option<&Branch>) -> Option<Branch> {
        match self {
            Payload::Exact(branch) => Some(branch.clone()),
            Payload::Full { scaling, output_spec, layers } => {
                let mut inputs = scaling.width();
                let layer = |quantised: &QuantisedLayer| {
                    let outputs = usize::from(quantised.outputs);
                    let mut weights =
                        quantised.values.decode((inputs + 1).checked_mul(outputs)?)?;
                    let bias = Array1::from(weights.split_off(inputs * outputs));
                    let weights = Array2::from_shape_vec((inputs, outputs), weights).ok()?;
                    inputs = outputs;
                    Some(Dense {
                        weights,
                        bias,
                        dropout: quantised.dropout,
                        activation: quantised.activation,
                    })
                };
                let layers = layers.iter().map(layer).collect::<Option<_>>()?;
                Some(Branch {
                    scaling: scaling.clone(),
                    layers,
                    output_spec: *output_spec,
                    triggers: Triggers::default(),
                })
            }
            Payload::Difference { scaling, layers: differences } => {
                let mut branch = current?.clone();
                branch.scaling = scaling.clone().unwrap_or(branch.scaling);
                for (layer, difference) in branch.layers.iter_mut().zip(differences) {
                    let steps = difference.decode(layer.weights.len() + layer.bias.len())?;
                    let values = layer.weights.iter_mut().chain(&mut layer.bias);
                    values.zip(steps).for_each(|(value, step)| *value += step);
                }
                Some(branch)
            }
        }
    }
}

fn values(layer: &Dense) -> impl Iterator<Item = f32> {
    layer.weights.iter().chain(&layer.bias).copied()
}

impl QuantisedTensor {
    /// Quantises to 8 bits, on a grid that spans the largest magnitude.
    fn from_values(values: Vec<f32>) -> Self {
        let largest = values.iter().fold(0.0, |max, value| value.abs().max(max));
        Self::quantise(8, largest / Self::get_zero_point(8), &values)
    }

    /// Quantises the `steps` that lead to the layer `target`, within [`MAX_RELATIVE_ERROR`].
    fn from_change(steps: &[f32], target: &Dense) -> Self {
        let max_error = MAX_RELATIVE_ERROR * values(target).map(|value| value * value).sum::<f32>();
        let magnitude = steps.iter().map(|step| step.abs()).sum::<f32>() / steps.len() as f32;
        // These grids are close to the optimal uniform ones for Gaussian values.
        let mut candidates = (1..8).map(|bits| {
            Self::quantise(bits, 2.0 * magnitude * 0.6_f32.powi(i32::from(bits) - 1), steps)
        });
        let is_accurate = |tensor: &Self| {
            let decoded = tensor.decode(steps.len()).unwrap_or_default();
            decoded.iter().zip(steps).map(|(a, b)| (a - b).powi(2)).sum::<f32>() <= max_error
        };
        candidates.find(is_accurate).unwrap_or_else(|| Self::from_values(steps.to_vec()))
    }

    fn quantise(bits: u8, step: f32, values: &[f32]) -> Self {
        let zero_point = Self::get_zero_point(bits);
        let code = |value: &f32| (value / step + zero_point).round().min(2.0 * zero_point) as u8;
        QuantisedTensor { bits, step, codes: bits::pack(bits.into(), values.iter().map(code)) }
    }

    fn get_zero_point(bits: u8) -> f32 {
        ((1u16 << bits) - 1) as f32 / 2.0
    }

    fn decode(&self, count: usize) -> Option<Vec<f32>> {
        let codes = bits::unpack(self.bits.into(), count, &self.codes)?;
        let zero_point = Self::get_zero_point(self.bits);
        Some(codes.into_iter().map(|code| (f32::from(code) - zero_point) * self.step).collect())
    }
}

impl Branch {
    /// Whether only the weights differ.
    pub fn has_same_shape(&self, other: &Branch) -> bool {
        self.scaling == other.scaling && self.has_same_layers(other)
    }

    fn has_same_layers(&self, other: &Branch) -> bool {
        let get_shape = |layer: &Dense| (layer.weights.dim(), layer.dropout, layer.activation);
        self.output_spec == other.output_spec
            && self.layers.iter().map(get_shape).eq(other.layers.iter().map(get_shape))
    }

    /// Whether the widths of the scaling, the layers and the outputs agree.
    pub fn is_consistent(&self) -> bool {
        let (Some(first), Some(last)) = (self.layers.first(), self.layers.last()) else {
            return false;
        };
        self.output_spec.is_supported()
            && self.scaling.is_consistent()
            && first.weights.nrows() == self.scaling.width()
            && last.weights.ncols() == self.output_spec.output_count()
    }
}
