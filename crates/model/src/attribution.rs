//! Attributes a round's outputs, and its distance from the training data, to the devices.

use std::collections::BTreeMap;

use ndarray::{Array1, ArrayView1};
use reticent_nn::{Dense, Scratch};

use crate::{DeviceId, Evidence, Model, OutputSpec, Predictor};

/// The half step of the central difference that approximates an activation's derivative.
const DERIVATIVE_STEP: f32 = 1e-2;

/// Returns each member's first-order effect on the network's output: the trunk's gradient times the
/// difference between the member's embedding and its embedding when absent.
///
/// The output is the logit of `class` less the mean logit. For targets, the absolute effects on
/// each standardised mean are summed. The cost is linear in the number of members.
pub fn attribute_outputs(
    predictor: &Predictor,
    round: &[Evidence],
    class: Option<usize>,
    scratch: &mut Scratch,
) -> Vec<(DeviceId, f64)> {
    let model = predictor.model();
    let (embeddings, _) = predictor.embed(round, scratch);
    let (absent_embeddings, _) = predictor.embed(&[], scratch);
    let derivatives = compute_activation_derivatives(&model.trunk, &embeddings);
    let output_count = model.output_spec().output_count();
    let (outputs, offset) = match model.output_spec() {
        OutputSpec::Classification(_) => (Vec::from_iter(class), 1.0 / output_count as f32),
        OutputSpec::Regression(target_count) => ((0..target_count).collect(), 0.0),
    };
    let mut scores = Vec::from_iter(model.members.iter().map(|member| (member.device, 0.0)));
    for output in outputs {
        let direction =
            Array1::from_shape_fn(output_count, |index| f32::from(index == output) - offset);
        let layers = model.trunk.iter().zip(&derivatives).rev();
        let mut effects = layers.fold(direction, |gradient, (layer, derivative)| {
            layer.weights.dot(&(gradient * derivative))
        });
        effects *= &(&ArrayView1::from(&embeddings) - &ArrayView1::from(&absent_embeddings));
        for ((_, score), block) in
            scores.iter_mut().zip(effects.exact_chunks(model.embedding_width()))
        {
            *score += f64::from(if class.is_some() { block.sum() } else { block.sum().abs() });
        }
    }
    scores
}

/// Runs `layers` on `input`, and returns the derivative of each layer's activation.
fn compute_activation_derivatives(layers: &[Dense], input: &[f32]) -> Vec<Array1<f32>> {
    let mut values = Array1::from(input.to_vec());
    let run_layer = |layer: &Dense| {
        let mut sums = layer.bias.clone();
        values.iter().zip(layer.weights.rows()).for_each(|(&x, row)| sums.scaled_add(x, &row));
        let activate = |sum: f32| layer.activation.apply(sum);
        values = sums.mapv(activate);
        sums.mapv(|sum| {
            (activate(sum + DERIVATIVE_STEP) - activate(sum - DERIVATIVE_STEP))
                / (2.0 * DERIVATIVE_STEP)
        })
    };
    layers.iter().map(run_layer).collect()
}

/// Returns each device's part of the squared Mahalanobis distance from the centroid of `class`, or
/// from the mean for targets, less its expected part. It is empty for a model without an ensemble.
pub fn attribute_distance(
    model: &Model,
    round: &[Evidence],
    class: Option<usize>,
) -> Vec<(DeviceId, f64)> {
    let mut scores = BTreeMap::new();
    for block in model.ensemble.iter().flat_map(|ensemble| &ensemble.experts[0].blocks) {
        let values = Vec::from_iter(block.inputs.iter().map(|input| input.read(round)));
        let whitened = block.whiten(&values);
        for (index, input) in block.inputs.iter().enumerate() {
            if !values[index].is_nan() {
                let centroid = class.map_or(0.0, |class| block.loadings[(class, index)]);
                let excess = (whitened[index] - centroid).powi(2) - block.expected_distance;
                *scores.entry(input.device).or_default() += f64::from(excess);
            }
        }
    }
    scores.into_iter().collect()
}
