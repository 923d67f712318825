//! Adam (Kingma and Ba, 2015), with an exponential moving average of the weights updated in the
//! same pass.

use reticent_model::Model;
use reticent_nn::Dense;
use serde::{Deserialize, Serialize};

use super::backprop::as_slice_mut;
use crate::vectorised;

const BETA_1: f32 = 0.9;
const BETA_2: f32 = 0.999;
/// The weight of each step in the moving average.
const AVERAGING_RATE: f32 = 0.05;
/// Smaller moments are flushed to zero, because subnormal arithmetic is many times slower.
const MIN_MOMENT: f32 = 1e-30;

/// A value with trainable parameters.
pub trait Parameters: Clone {
    /// Iterates over the parameter arrays, always in the same order.
    fn tensors(&mut self) -> impl Iterator<Item = &mut [f32]>;
}

impl Parameters for Vec<Dense> {
    fn tensors(&mut self) -> impl Iterator<Item = &mut [f32]> {
        self.iter_mut()
            .flat_map(|layer| [as_slice_mut(&mut layer.weights), as_slice_mut(&mut layer.bias)])
    }
}

impl Parameters for Model {
    fn tensors(&mut self) -> impl Iterator<Item = &mut [f32]> {
        let members = self.members.iter_mut().flat_map(|member| {
            member.branch.layers.tensors().chain([as_slice_mut(&mut member.imputation_embeddings)])
        });
        members.chain(self.trunk.tensors())
    }
}

/// Parameters and their optimiser state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Adam<P> {
    #[serde(rename = "weights")]
    pub weights: P,
    /// The moving average of `weights`, which is published.
    #[serde(rename = "average")]
    pub average: P,
    #[serde(rename = "first")]
    first_moments: Vec<f32>,
    #[serde(rename = "second")]
    second_moments: Vec<f32>,
    #[serde(rename = "steps")]
    step_count: u32,
}

impl<P: Parameters> Adam<P> {
    pub fn new(mut weights: P) -> Self {
        let zeros = vec![0.0; weights.tensors().map(|tensor| tensor.len()).sum()];
        Adam {
            average: weights.clone(),
            weights,
            first_moments: zeros.clone(),
            second_moments: zeros,
            step_count: 0,
        }
    }

    /// The memory of the weights, their average and the two moments.
    pub fn count_bytes(&self) -> usize {
        4 * size_of_val::<[f32]>(&self.first_moments)
    }

    /// Takes one step against `gradient` at the learning rate `rate`.
    pub fn step(&mut self, gradient: &mut P, rate: f32) {
        self.step_count = self.step_count.saturating_add(1);
        let step_count = self.step_count as f32;
        let rate = rate * (1.0 - BETA_2.powf(step_count)).sqrt() / (1.0 - BETA_1.powf(step_count));
        // The rate starts high, so that the average does not retain the random initialisation.
        let averaging_rate = (4.0 / (step_count + 3.0)).max(AVERAGING_RATE);
        let (mut first_moments, mut second_moments) =
            (&mut self.first_moments[..], &mut self.second_moments[..]);
        let tensors = self.weights.tensors().zip(self.average.tensors()).zip(gradient.tensors());
        for ((weights, average), gradient) in tensors {
            let count = weights.len();
            let (m, v);
            (m, first_moments) = first_moments.split_at_mut(count);
            (v, second_moments) = second_moments.split_at_mut(count);
            vectorised!(update_tensor(weights, average, gradient, m, v, rate, averaging_rate));
        }
    }
}

#[inline(always)]
fn update_tensor(
    weights: &mut [f32],
    average: &mut [f32],
    gradient: &[f32],
    first_moments: &mut [f32],
    second_moments: &mut [f32],
    rate: f32,
    averaging_rate: f32,
) {
    let moments = first_moments.iter_mut().zip(second_moments);
    for (((weight, average), &gradient), (first_moments, second_moments)) in
        weights.iter_mut().zip(average).zip(gradient).zip(moments)
    {
        let gradient = if gradient.abs() < 1e-12 { 0.0 } else { gradient };
        let mean = BETA_1 * *first_moments + (1.0 - BETA_1) * gradient;
        *first_moments = if mean.abs() < MIN_MOMENT { 0.0 } else { mean };
        *second_moments =
            (BETA_2 * *second_moments + (1.0 - BETA_2) * gradient * gradient).max(MIN_MOMENT);
        *weight -= rate * *first_moments / (second_moments.sqrt() + 1e-8);
        *average += averaging_rate * (*weight - *average);
    }
}
