//! The active-sampling paper's imputation: a two-layer network that takes the label and the slices
//! that arrived.
//!
//! Because it takes the label, it is used only in training and is unreachable from prediction.

use rand::RngExt;
use reticent_model::{Evidence, Label, Model, Task};
use reticent_nn::Dense;
use serde::{Deserialize, Serialize};

use super::adam::Adam;
use super::backprop::Tape;
use crate::{Example, ModelConfig, Random};

const HIDDEN_WIDTH: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Synthesiser {
    #[serde(rename = "network")]
    network: Adam<Vec<Dense>>,
    #[serde(skip)]
    tape: Tape,
}

fn count_features(model: &Model) -> usize {
    model.members.iter().map(|member| member.branch.scaling.width()).sum()
}

impl Synthesiser {
    pub fn new(model: &Model, rng: &mut Random) -> Self {
        let features = count_features(model);
        let widths = [features + model.output_spec().output_count(), HIDDEN_WIDTH, features];
        let layers =
            ModelConfig { dropout: 0.0, ..ModelConfig::default() }.build_layers(&widths, rng);
        Synthesiser { network: Adam::new(layers), tape: Tape::default() }
    }

    /// Returns each example's scaled features as estimated from a subset of its slices, and takes
    /// one training step on the slices that were left out.
    pub fn impute(
        &mut self,
        model: &Model,
        examples: &[&Example],
        rate: f32,
        rng: &mut Random,
    ) -> Vec<f32> {
        // NaN in `expected` marks a feature without a loss.
        let (mut input, mut expected) = (Vec::new(), Vec::new());
        for example in examples {
            for member in &model.members {
                let (scaling, start) = (&member.branch.scaling, input.len());
                match &Evidence::get(&example.evidence, member.device).slice {
                    Some(slice) if rng.random_bool(1.0 / 3.0) => {
                        expected.extend(scaling.apply(slice))
                    }
                    Some(slice) => input.extend(scaling.apply(slice)),
                    None => {}
                }
                input.resize(start + scaling.width(), 0.0);
                let rows_done = start / self.network.weights[0].weights.nrows();
                expected
                    .resize(input.len() - rows_done * model.output_spec().output_count(), f32::NAN);
            }
            input.extend(encode_label(model, &example.label));
        }
        self.tape.forward(&self.network.weights, &input, rng);
        let (estimates, gradient) = self.tape.prepare_gradient();
        for ((gradient, estimate), expected) in gradient.iter_mut().zip(estimates).zip(expected) {
            *gradient =
                if expected.is_nan() { 0.0 } else { (estimate - expected) / examples.len() as f32 };
        }
        let estimates = estimates.to_vec();
        let mut gradients = self.network.weights.clone();
        self.tape.backward_through(&self.network.weights, &mut gradients, false);
        self.network.step(&mut gradients, rate);
        estimates
    }
}

/// Encodes `label` as one input per model output.
fn encode_label(model: &Model, label: &Label) -> Vec<f32> {
    let mut inputs = vec![0.0; model.output_spec().output_count()];
    match (&model.task, label) {
        (Task::Regression(targets), Label::Targets(values)) => {
            for ((input, target), &value) in inputs.iter_mut().zip(targets).zip(values) {
                *input = if value.is_finite() {
                    target.standardise(value).clamp(-8.0, 8.0)
                } else {
                    0.0
                };
            }
        }
        (task, Label::Class(name)) => {
            task.find_class(name).into_iter().for_each(|class| inputs[class] = 1.0)
        }
        _ => {}
    }
    inputs
}
