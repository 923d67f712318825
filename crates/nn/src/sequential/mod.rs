//! A fully connected network as a list of steps: the form that is exported, and fused into layers.

mod fusion;

use ndarray::{Array1, Array2};

pub use self::fusion::FusedLayers;
use crate::{
    activation::Activation,
    classes::OutputTransform,
    error::Error,
    layer::{Dense, are_finite, check_activation, check_dropout_rate, check_weights},
};

/// A chain of steps from one input row to one output row.
#[derive(Clone, Debug, PartialEq)]
pub struct Sequential {
    /// The steps, in execution order.
    pub steps: Vec<Step>,
    /// The function that follows the last step.
    pub transform: OutputTransform,
}

/// One operation on a row of values.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// `x · weights + bias`.
    Linear {
        /// One row per input and one column per output.
        weights: Array2<f32>,
        /// One value per output.
        bias: Array1<f32>,
    },
    /// `x * scale + shift`. Each has one value in total, or one per element.
    Affine {
        /// The multiplier.
        scale: Array1<f32>,
        /// The offset that is added after scaling.
        shift: Array1<f32>,
    },
    /// An elementwise function.
    Activation(Activation),
    /// Inverted dropout, with this probability of dropping each element.
    Dropout(f32),
}

impl Sequential {
    /// Expands `layers` into steps.
    pub fn new(layers: &[Dense]) -> Self {
        let steps =
            layers.iter().cloned().flat_map(|Dense { weights, bias, dropout, activation }| {
                [
                    (dropout != 0.0).then_some(Step::Dropout(dropout)),
                    Some(Step::Linear { weights, bias }),
                    (activation != Activation::Identity).then_some(Step::Activation(activation)),
                ]
            });
        Self { steps: steps.flatten().collect(), transform: OutputTransform::None }
    }

    /// Whether an activation follows dropout with no layer between them, and does not commute with it.
    pub(crate) fn has_masked_activation(&self) -> bool {
        self.steps.split(|step| matches!(step, Step::Linear { .. })).any(|steps| {
            let mut masked_steps = steps
                .iter()
                .skip_while(|step| !matches!(step, Step::Dropout(_)))
                .skip_while(|step| match step {
                    Step::Activation(activation) => activation.is_rectifier(),
                    step => matches!(step, Step::Dropout(_)),
                });
            masked_steps.any(|step| matches!(step, Step::Activation(_)))
        })
    }

    /// Prepends `(x - centre) * scale`, clipped to `±limit`. `limit` may be infinite.
    #[must_use]
    pub fn with_input_scaling(mut self, centre: &[f32], scale: &[f32], limit: f32) -> Self {
        let scaling = [
            Step::Affine { scale: Array1::ones(1), shift: centre.iter().map(|x| -x).collect() },
            Step::Affine { scale: scale.iter().copied().collect(), shift: Array1::zeros(1) },
        ];
        let clip = Step::Activation(Activation::Clip { min: -limit, max: limit });
        self.steps.splice(..0, scaling.into_iter().chain(limit.is_finite().then_some(clip)));
        self
    }

    /// The number of inputs of the first linear step, or 0 if there is none.
    pub fn input_count(&self) -> usize {
        self.iter_weights().next().map_or(0, Array2::nrows)
    }

    /// The number of outputs of the last linear step, or 0 if there is none.
    pub fn output_count(&self) -> usize {
        self.iter_weights().last().map_or(0, Array2::ncols)
    }

    fn iter_weights(&self) -> impl Iterator<Item = &Array2<f32>> {
        self.steps.iter().filter_map(|step| match step {
            Step::Linear { weights, .. } => Some(weights),
            _ => None,
        })
    }

    /// Validates each step, and its width against the previous step's.
    pub(crate) fn validate(&self) -> Result<(), Error> {
        let mut width = self.iter_weights().next().ok_or(Error::NoLayers)?.nrows();
        let mut layer_count = 0;
        for step in &self.steps {
            match step {
                Step::Linear { weights, bias } => {
                    layer_count += 1;
                    width = check_weights(layer_count, weights, bias, width)?;
                }
                Step::Affine { scale, shift } => {
                    let (scale_count, shift_count) = (scale.len(), shift.len());
                    if ![scale_count, shift_count].iter().all(|count| [1, width].contains(count)) {
                        return Err(Error::AffineWidth { scale_count, shift_count, width });
                    }
                    are_finite(scale.iter().chain(shift))
                        .ok_or(Error::NotFinite { layer: layer_count.max(1) })?;
                }
                Step::Activation(activation) => check_activation(layer_count.max(1), *activation)?,
                Step::Dropout(rate) => check_dropout_rate(*rate)?,
            }
        }
        Ok(())
    }
}
