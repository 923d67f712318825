//! Fuses a chain of steps into the minimum number of equivalent dense layers.
//!
//! An affine step is folded into adjacent weights. A step with no weights to fold into, such as a
//! shift between an activation and a dropout, becomes a layer with a diagonal weight matrix.

use ndarray::{Array1, Array2, Axis, aview_mut1};

use super::{Sequential, Step};
use crate::{activation::Activation, error::Error, layer::Dense, limits::Quota};

/// The steps of a [`Sequential`] model as dense layers. The output transform is not included.
#[derive(Clone, Debug, PartialEq)]
pub struct FusedLayers {
    /// The leading affine and activation steps. Folding them would lose precision on raw inputs.
    pub preprocessing: Vec<Step>,
    /// The layers that follow.
    pub layers: Vec<Dense>,
}

impl Sequential {
    /// Validates the steps and fuses them into dense layers.
    pub fn fuse_layers(&self) -> Result<FusedLayers, Error> {
        self.validate()?;
        let is_preprocessing =
            |step: &&Step| matches!(step, Step::Affine { .. } | Step::Activation(_));
        let (preprocessing, steps) =
            self.steps.split_at(self.steps.iter().take_while(is_preprocessing).count());
        let mut fuser = LayerFuser {
            layers: Vec::new(),
            pending: PendingSteps::identity(self.input_count()),
            weight_quota: Quota::for_weights(),
        };
        for step in steps {
            fuser.add_step(step)?;
        }
        if !fuser.pending.is_identity() {
            fuser.flush_pending()?;
        }
        Ok(FusedLayers { preprocessing: preprocessing.to_vec(), layers: fuser.layers })
    }
}

impl Step {
    /// Applies an affine or activation step to `values`, in place. Other steps are ignored.
    pub fn preprocess(&self, values: &mut [f32]) {
        let mut values = aview_mut1(values);
        match self {
            Self::Affine { scale, shift } => {
                values *= scale;
                values += shift;
            }
            Self::Activation(activation) => values.mapv_inplace(|x| activation.apply(x)),
            Self::Linear { .. } | Self::Dropout(_) => {}
        }
    }
}

/// `dropout(x) * scale + shift`, to be folded into the next layer.
struct PendingSteps {
    dropout: f32,
    scale: Array1<f32>,
    shift: Array1<f32>,
}

impl PendingSteps {
    fn identity(width: usize) -> Self {
        Self { dropout: 0.0, scale: Array1::ones(width), shift: Array1::zeros(width) }
    }

    fn has_shift(&self) -> bool {
        self.shift.iter().any(|&shift| shift != 0.0)
    }

    fn is_dropout_only(&self) -> bool {
        !self.has_shift() && self.scale.iter().all(|&scale| scale == 1.0)
    }

    fn is_identity(&self) -> bool {
        self.dropout == 0.0 && self.is_dropout_only()
    }
}

struct LayerFuser {
    layers: Vec<Dense>,
    pending: PendingSteps,
    weight_quota: Quota,
}

impl LayerFuser {
    fn add_step(&mut self, step: &Step) -> Result<(), Error> {
        let pending = &mut self.pending;
        let linear_layer =
            self.layers.last_mut().filter(|layer| layer.activation == Activation::Identity);
        match (step, linear_layer) {
            (Step::Linear { weights, bias }, _) => {
                self.weight_quota.reserve(weights.shape())?;
                self.push_layer(weights, bias);
            }
            (Step::Affine { scale, shift }, Some(layer)) if pending.is_identity() => {
                layer.weights *= scale;
                layer.bias = &layer.bias * scale + shift;
            }
            (Step::Affine { scale, shift }, _) => {
                pending.scale *= scale;
                pending.shift = &pending.shift * scale + shift;
            }
            (Step::Dropout(rate), _) => {
                if pending.has_shift() {
                    self.flush_pending()?;
                }
                self.pending.dropout += rate * (1.0 - self.pending.dropout);
            }
            (&Step::Activation(activation), Some(layer))
                if pending.is_identity()
                    || activation.is_rectifier() && pending.is_dropout_only() =>
            {
                layer.activation = activation;
            }
            (Step::Activation(_), _) => {
                self.flush_pending()?;
                self.add_step(step)?;
            }
        }
        Ok(())
    }

    /// Emits the pending steps as a layer with a diagonal weight matrix.
    fn flush_pending(&mut self) -> Result<(), Error> {
        let width = self.pending.scale.len();
        self.weight_quota.reserve(&[width, width])?;
        self.push_layer(&Array2::eye(width), &Array1::zeros(width));
        Ok(())
    }

    fn push_layer(&mut self, weights: &Array2<f32>, bias: &Array1<f32>) {
        let PendingSteps { dropout, scale, shift } =
            std::mem::replace(&mut self.pending, PendingSteps::identity(bias.len()));
        let weights_row_major = weights.as_standard_layout().into_owned();
        self.layers.push(Dense {
            bias: shift.dot(weights) + bias,
            weights: weights_row_major * &scale.insert_axis(Axis(1)),
            dropout,
            activation: Activation::Identity,
        });
    }
}
