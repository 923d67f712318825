//! Fits a few weights of a softmax model by Newton's method, under a Gaussian prior.

use faer::Mat;
use reticent_model::linalg::{compute_gram, invert_cholesky_factor, multiply};
use reticent_nn::softmax;

const NEWTON_STEP_COUNT: usize = 6;
/// The largest change of a weight in one step. An undamped step can overshoot.
const MAX_STEP: f64 = 0.7;

/// One labelled observation.
#[derive(Clone, Copy, Debug)]
pub struct SoftmaxSample<'a, const N: usize> {
    /// The features of each outcome. Its logit is their weighted sum.
    pub features: &'a [[f32; N]],
    /// The index of the outcome that occurred.
    pub outcome: usize,
    /// The sample's weight in the loss.
    pub weight: f32,
    /// The fraction of the target that is `outcome`. The rest is the prior's prediction.
    pub representativeness: f32,
}

/// A Gaussian prior on the weights.
#[derive(Clone, Copy, Debug)]
pub struct SoftmaxPrior<const N: usize> {
    /// The weights without any sample.
    pub mean: [f32; N],
    /// The inverse variance of each weight.
    pub precision: f64,
    /// The lower bound of each weight.
    pub min_weight: f32,
}

/// Returns the expected features under `weights`, and leaves the `probabilities` of the outcomes.
fn compute_expectation<const N: usize>(
    weights: &[f32; N],
    features: &[[f32; N]],
    probabilities: &mut Vec<f32>,
) -> [f32; N] {
    let compute_logit = |row: &[f32; N]| row.iter().zip(weights).map(|(x, w)| x * w).sum::<f32>();
    probabilities.clear();
    probabilities.extend(features.iter().map(compute_logit));
    softmax(probabilities);
    std::array::from_fn(|index| {
        features.iter().zip(&*probabilities).map(|(x, p)| x[index] * p).sum()
    })
}

impl<const N: usize> SoftmaxPrior<N> {
    /// Returns the maximum a posteriori weights given `samples`.
    pub fn fit(&self, samples: &[SoftmaxSample<N>]) -> [f32; N] {
        let mut probabilities = Vec::new();
        let targets = Vec::from_iter(samples.iter().map(|sample| -> [f32; N] {
            let prior = compute_expectation(&self.mean, sample.features, &mut probabilities);
            let observed = sample.features[sample.outcome];
            std::array::from_fn(|i| prior[i] + sample.representativeness * (observed[i] - prior[i]))
        }));
        let mut weights = self.mean;
        for _ in 0..NEWTON_STEP_COUNT {
            let (mut gradient, mut hessian) = ([0.0f32; N], [[0.0f32; N]; N]);
            for (sample, target) in samples.iter().zip(&targets) {
                let mean = compute_expectation(&weights, sample.features, &mut probabilities);
                (0..N).for_each(|i| gradient[i] += sample.weight * (mean[i] - target[i]));
                for (row, probability) in sample.features.iter().zip(&probabilities) {
                    let deviation: [f32; N] = std::array::from_fn(|i| row[i] - mean[i]);
                    for (sums, first) in hessian.iter_mut().zip(deviation) {
                        let factor = sample.weight * probability * first;
                        sums.iter_mut().zip(deviation).for_each(|(sum, x)| *sum += factor * x);
                    }
                }
            }
            let gradient: [f64; N] = std::array::from_fn(|i| {
                f64::from(gradient[i]) + self.precision * f64::from(weights[i] - self.mean[i])
            });
            // A weight that the gradient holds at its bound is left out of the step.
            let is_free = |i: usize| weights[i] > self.min_weight || gradient[i] < 0.0;
            let hessian = Mat::from_fn(N, N, |i, j| match i == j {
                true => f64::from(hessian[i][j]) + self.precision,
                false => f64::from(hessian[i][j]) * f64::from(is_free(i) && is_free(j)),
            });
            let Some(inverse_factor) = invert_cholesky_factor(hessian.as_ref()) else { break };
            let gradient = Mat::from_fn(N, 1, |i, _| gradient[i] * f64::from(is_free(i)));
            let step = multiply(compute_gram(inverse_factor.as_ref()).as_ref(), gradient.as_ref());
            let step = step.col_as_slice(0);
            let damping = step.iter().map(|change| MAX_STEP / change.abs()).fold(1.0, f64::min);
            for (weight, step) in weights.iter_mut().zip(step) {
                *weight = (*weight - (damping * step) as f32).max(self.min_weight);
            }
        }
        weights
    }
}
