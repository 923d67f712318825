//! A linear expert: linear discriminant analysis for classes, ridge regression for targets.
//!
//! The inputs are modelled as Gaussian with a block-diagonal covariance. After whitening, a class
//! is a centroid and a target is a weight vector, so both are rows of `loadings`. A missing input
//! is marginalised exactly, by projecting its direction out of the whitened space.

use faer::Mat;
use ndarray::{Array1, Array2};
use reticent_nn::array_codec;
use serde::{Deserialize, Serialize};

use crate::linalg::{compute_gram, invert_cholesky_factor, multiply};
use crate::{DeviceId, Evidence, FeatureTransform};

/// One feature of one device, as an expert reads it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExpertInput {
    /// The device whose slice has the feature.
    #[serde(rename = "device")]
    pub device: DeviceId,
    /// The feature's index in the slice. An index past the end is a missing input.
    #[serde(rename = "feature")]
    pub feature: usize,
    /// Applied to the raw value.
    #[serde(rename = "transform")]
    pub transform: FeatureTransform,
    /// Subtracted from the transformed value.
    #[serde(rename = "offset")]
    pub offset: f32,
}

impl ExpertInput {
    /// Returns the transformed and centred value in `round`, or NaN if it is missing.
    pub fn read(&self, round: &[Evidence]) -> f32 {
        let slice = Evidence::get(round, self.device).slice.as_deref().unwrap_or_default();
        slice.get(self.feature).map_or(f32::NAN, |&value| self.transform.apply(value) - self.offset)
    }
}

/// Inputs that share one covariance matrix.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExpertBlock {
    /// The columns of `whitening`.
    #[serde(rename = "inputs")]
    pub inputs: Vec<ExpertInput>,
    /// The inverse Cholesky factor of the covariance.
    #[serde(rename = "whitening", with = "array_codec")]
    pub whitening: Array2<f32>,
    /// One whitened row per output: a class centroid or a target's weights.
    #[serde(rename = "loadings", with = "array_codec")]
    pub loadings: Array2<f32>,
    /// The expected squared Mahalanobis distance per input, for a round outside the training set.
    #[serde(rename = "expected_distance")]
    pub expected_distance: f32,
}

/// A closed-form model of all slices side by side.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LinearExpert {
    /// Treated as independent of each other.
    #[serde(rename = "blocks")]
    pub blocks: Vec<ExpertBlock>,
    /// One per output: a target's standardised mean, or 0 for a class. `None` if the expert had no
    /// example of that output.
    #[serde(rename = "intercepts")]
    pub intercepts: Vec<Option<f32>>,
    /// The effective number of examples from which every block was estimated.
    #[serde(rename = "example_count")]
    pub example_count: f32,
}

/// The inner products of a round's whitened inputs and an expert's loadings.
#[derive(Clone, Debug)]
pub(crate) struct Projection {
    /// The Gram matrix of the loadings, then the inputs as the last row and column.
    pub products: Mat<f64>,
    /// The sum of [`ExpertBlock::expected_distance`] over the inputs that are present.
    pub expected_distance: f64,
}

impl ExpertBlock {
    /// Whitens `values`, which has one element per input. NaN counts as 0.
    pub fn whiten(&self, values: &[f32]) -> Vec<f32> {
        let values = Vec::from_iter(values.iter().map(|&x| if x.is_nan() { 0.0 } else { x }));
        self.whitening.dot(&Array1::from(values)).to_vec()
    }

    /// Returns the part of [`Projection::products`] that lies along the `missing` inputs.
    fn project_missing(&self, whitened: &[f32], missing: &[usize]) -> Option<Mat<f64>> {
        let (output_count, width) = self.loadings.dim();
        let directions = Mat::from_fn(width, missing.len(), |row, column| {
            f64::from(self.whitening[(row, missing[column])])
        });
        let vectors = Mat::from_fn(width, output_count + 1, |row, column| {
            f64::from(*self.loadings.get((column, row)).unwrap_or(&whitened[row]))
        });
        let inverse_factor = invert_cholesky_factor(compute_gram(directions.as_ref()).as_ref())?;
        let products = multiply(directions.transpose(), vectors.as_ref());
        Some(compute_gram(multiply(inverse_factor.as_ref(), products.as_ref()).as_ref()))
    }
}

impl LinearExpert {
    /// Whether the shapes agree with each other and with `output_count`, and all values are finite.
    pub fn is_consistent(&self, output_count: usize) -> bool {
        let is_block_consistent = |block: &ExpertBlock| {
            let width = block.inputs.len();
            width > 0
                && block.whitening.dim() == (width, width)
                && block.loadings.dim() == (output_count, width)
                && block.whitening.iter().chain(&block.loadings).all(|value| value.is_finite())
        };
        self.intercepts.len() == output_count
            && (1.0..f32::INFINITY).contains(&self.example_count)
            && self.blocks.iter().all(is_block_consistent)
    }

    /// Computes the Gram matrix of the loadings, which [`Self::project`] takes as `kernel`.
    pub(crate) fn compute_kernel(&self) -> Mat<f64> {
        let mut kernel = Mat::zeros(self.intercepts.len(), self.intercepts.len());
        for block in &self.blocks {
            let (output_count, width) = block.loadings.dim();
            let columns = Mat::from_fn(width, output_count, |row, output| {
                f64::from(block.loadings[(output, row)])
            });
            kernel += compute_gram(columns.as_ref());
        }
        kernel
    }

    /// Projects the slices of `round`. Returns `None` if the marginal covariance is singular.
    pub(crate) fn project(&self, kernel: &Mat<f64>, round: &[Evidence]) -> Option<Projection> {
        let last = self.intercepts.len();
        let mut products = Mat::zeros(last + 1, last + 1);
        products.submatrix_mut(0, 0, last, last).copy_from(kernel);
        let mut expected_distance = 0.0;
        for block in &self.blocks {
            let values = Vec::from_iter(block.inputs.iter().map(|input| input.read(round)));
            let whitened = block.whiten(&values);
            let compute_product = |other: &[f32]| -> f64 {
                whitened.iter().zip(other).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
            };
            for (output, row) in block.loadings.as_slice()?.chunks(values.len()).enumerate() {
                let product = compute_product(row);
                products[(output, last)] += product;
                products[(last, output)] += product;
            }
            products[(last, last)] += compute_product(&whitened);
            let missing = Vec::from_iter((0..values.len()).filter(|&index| values[index].is_nan()));
            if !missing.is_empty() {
                products -= block.project_missing(&whitened, &missing)?;
            }
            let present_count = values.len() - missing.len();
            expected_distance += f64::from(block.expected_distance) * present_count as f64;
        }
        Some(Projection { products, expected_distance })
    }

    /// Returns each class's squared Mahalanobis distance, or `None` for a class without examples.
    pub(crate) fn compute_distances(&self, projection: &Projection) -> Vec<Option<f64>> {
        let (products, last) = (&projection.products, self.intercepts.len());
        let compute_distance = |class| {
            products[(last, last)] - 2.0 * products[(class, last)] + products[(class, class)]
        };
        (0..last).map(|class| self.intercepts[class].map(|_| compute_distance(class))).collect()
    }

    /// Returns each class's logit, or `None` for a class without examples.
    ///
    /// The covariance is an estimate, so a class's predictive density is Student's t, which is
    /// linearised here at the nearest class. Far from all examples, the errors of large weights no
    /// longer cancel, and the logits tend to 0.
    pub(crate) fn compute_logits(&self, projection: &Projection) -> Vec<Option<f64>> {
        let distances = self.compute_distances(projection);
        let nearest = distances.iter().flatten().copied().fold(f64::INFINITY, f64::min).max(0.0);
        let degrees = f64::from(self.example_count);
        let factor = (degrees + projection.expected_distance) / (degrees + nearest);
        distances.into_iter().map(|distance| Some(-factor * distance? / 2.0)).collect()
    }

    /// Returns each target's standardised mean, or `None` for a target without examples.
    pub(crate) fn compute_means(&self, projection: &Projection) -> Vec<Option<f32>> {
        let last = self.intercepts.len();
        let compute_mean =
            |target| Some(self.intercepts[target]? + projection.products[(target, last)] as f32);
        (0..last).map(compute_mean).collect()
    }
}

#[cfg(test)]
mod tests {
    use ndarray::array;

    use super::*;

    #[test]
    fn margin_vanishes_far_from_the_examples() {
        let transform = FeatureTransform { log_scale: None, centre: 0.0, spread: 1.0 };
        let build_input =
            |feature| ExpertInput { device: DeviceId(0), feature, transform, offset: 0.0 };
        // Only the first feature separates the classes.
        let block = ExpertBlock {
            inputs: vec![build_input(0), build_input(1)],
            whitening: Array2::eye(2),
            loadings: array![[-2.0, 0.0], [2.0, 0.0]],
            expected_distance: 1.0,
        };
        let intercepts = vec![Some(0.0); 2];
        let expert = LinearExpert { blocks: vec![block], intercepts, example_count: 100.0 };
        let [near, far] = [1.0, 50.0].map(|offset| {
            let round = [Evidence::from_slice([2.0, offset])];
            let projection = expert.project(&expert.compute_kernel(), &round).unwrap();
            let logits = expert.compute_logits(&projection);
            logits[1].unwrap() - logits[0].unwrap()
        });
        assert!((near - 8.0).abs() < 0.1 && (0.0..0.5).contains(&far), "{near}, {far}");
    }
}
