//! A device's part of the model, and its inference on one slice.

use reticent_nn::{Acquisition, Dense, Network, Scratch};
use reticent_protocol::{ChangeWeights, Verdict};
use serde::{Deserialize, Serialize};

use crate::{ChangeMeter, OutputSpec, PredictiveDistribution, Scaling, Triggers, verdict};

/// The largest step between two slices of one level, relative to its distance from the centre.
const MAX_CONTINUATION_STEP: f64 = 0.1;

/// The scaling and layers that map a device's slice to a local prediction.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Branch {
    /// Applied before the first layer.
    #[serde(rename = "scaling")]
    pub scaling: Scaling,
    /// The layers that compute the embedding, followed by the local head.
    #[serde(rename = "layers")]
    pub layers: Vec<Dense>,
    /// The layout of the head's outputs.
    #[serde(rename = "readout")]
    pub output_spec: OutputSpec,
    /// The conditions under which the device reports.
    #[serde(rename = "watch")]
    pub triggers: Triggers,
}

impl Branch {
    /// Computes the CRC-32 of the wire encoding. Device and coordinator compare it to verify an
    /// update.
    pub fn compute_checksum(&self) -> u32 {
        crc32fast::hash(&reticent_protocol::encode(self))
    }

    /// Whether `slice` is far outside the training bounds.
    pub fn is_outlier(&self, slice: &[f32]) -> bool {
        self.triggers.bounds.is_outlier(&Vec::from_iter(self.scaling.apply(slice)))
    }

    /// Whether most features of `slice` are outside the training bounds and clipped.
    pub fn is_saturated(&self, slice: &[f32]) -> bool {
        self.triggers.bounds.is_saturated(&Vec::from_iter(self.scaling.apply(slice)))
    }

    /// Whether `slice` is near the `previous` one, relative to its distance from the training data,
    /// without repeating it. A saturated slice that is so is a new level, and not a sensor fault.
    pub fn is_continuation(&self, previous: &[f32], slice: &[f32]) -> bool {
        let compute_distance = |other: &[f32]| -> f64 {
            let features = slice.iter().zip(other).zip(&self.scaling.spreads);
            let gaps = features
                .map(|((&a, &b), &spread)| (f64::from(a) - f64::from(b)) / f64::from(spread));
            gaps.filter(|gap| !gap.is_nan()).map(|gap| gap * gap).sum::<f64>().sqrt()
        };
        let step = compute_distance(previous);
        0.0 < step && step < MAX_CONTINUATION_STEP * compute_distance(&self.scaling.centres)
    }

    /// Extends the training bounds to include `slice`.
    pub fn extend_bounds(&mut self, slice: &[f32]) {
        self.triggers.bounds.extend(&Vec::from_iter(self.scaling.apply(slice)));
    }

    /// The layers that compute the embedding.
    pub fn body(&self) -> &[Dense] {
        self.layers.split_last().map_or_default(|(_, body)| body)
    }
}

/// A branch whose weights are packed for inference.
#[derive(Debug)]
pub struct LocalHead {
    scaling: Scaling,
    output_spec: OutputSpec,
    triggers: Triggers,
    pub(crate) network: Network,
}

/// The result of running a branch on one slice.
#[derive(Clone, Debug)]
pub struct LocalInference {
    /// The head's prediction.
    pub distribution: PredictiveDistribution,
    /// The dropout variance of each output.
    pub variance: Vec<f32>,
    /// The rank of the distance from the previous slice, from 0 to 1.
    pub change_rank: f32,
    /// Whether the slice is far outside the training bounds.
    pub is_outlier: bool,
    /// The index of the alarm class that it predicts, if any.
    pub alarm: Option<u8>,
}

impl LocalHead {
    /// Packs the branch's weights for this processor.
    pub fn new(branch: &Branch) -> Result<Self, reticent_nn::Error> {
        let network = Network::new(&branch.layers)?;
        let (scaling, triggers) = (branch.scaling.clone(), branch.triggers.clone());
        Ok(LocalHead { scaling, output_spec: branch.output_spec, triggers, network })
    }

    /// Propagates mean and variance through the branch, in one pass.
    pub fn infer(
        &self,
        slice: &[f32],
        meter: &mut ChangeMeter,
        scratch: &mut Scratch,
    ) -> LocalInference {
        let scaled: Vec<f32> = self.scaling.apply(slice).collect();
        let outputs = self.network.predict_diagonal(&scaled, scratch);
        let distribution = self.output_spec.decode_outputs(outputs);
        LocalInference {
            alarm: self.triggers.detect_alarm(&distribution),
            is_outlier: self.triggers.bounds.is_outlier(&scaled),
            distribution,
            variance: outputs.variance.to_vec(),
            change_rank: meter.rank(&scaled),
        }
    }

    /// Computes the largest change in the fleet's prediction between two `slices`, in margins.
    pub fn compute_fused_effect(&self, slices: [&[f32]; 2]) -> f32 {
        self.triggers.sensitivity.compute_max_effect(slices[0], slices[1])
    }

    /// Computes how misleading one of two `slices` is in place of the other. It is infinite if they
    /// lack different features, or if only one is an outlier.
    pub fn compute_distance(
        &self,
        slices: [&[f32]; 2],
        weights: ChangeWeights,
        scratch: &mut Scratch,
    ) -> f32 {
        let [left, right] = slices.map(|slice| Vec::from_iter(self.scaling.apply(slice)));
        let bounds = &self.triggers.bounds;
        if slices[0].iter().zip(slices[1]).any(|(a, b)| a.is_nan() != b.is_nan())
            || bounds.is_outlier(&left) != bounds.is_outlier(&right)
        {
            return f32::INFINITY;
        }
        let distributions = [&left, &right].map(|scaled| {
            self.output_spec.decode_outputs(self.network.predict_diagonal(scaled, scratch))
        });
        let squared_changes = left.iter().zip(&right).map(|(a, b)| (a - b).powi(2));
        weights.head * compute_squared_hellinger(&distributions)
            + weights.fused * self.compute_fused_effect(slices).powi(2)
            + weights.features * squared_changes.sum::<f32>() / left.len() as f32
    }
}

/// Returns the squared Hellinger distance, from 0 to 1. Targets are independent Gaussians.
///
/// Class probabilities are taken at a temperature of 2. A head is overconfident between the classes
/// that its device cannot separate, so noise would otherwise count as a change.
fn compute_squared_hellinger(distributions: &[PredictiveDistribution; 2]) -> f32 {
    use PredictiveDistribution::{Classification, Regression};
    let overlap: f32 = match distributions {
        [Classification(left), Classification(right)] => {
            let sum_roots =
                |probabilities: &[f32]| probabilities.iter().map(|p| p.sqrt()).sum::<f32>();
            let products = left.iter().zip(right).map(|(p, q)| (p.sqrt() * q.sqrt()).sqrt());
            products.sum::<f32>() / (sum_roots(left) * sum_roots(right)).sqrt()
        }
        [Regression(left), Regression(right)] => {
            let overlaps =
                left.iter().zip(right).map(|((mean, scale), (other_mean, other_scale))| {
                    let variance = scale * scale + other_scale * other_scale;
                    (2.0 * scale * other_scale / variance).sqrt()
                        * (-(mean - other_mean).powi(2) / (4.0 * variance)).exp()
                });
            overlaps.product()
        }
        _ => 0.0,
    };
    (1.0 - overlap).max(0.0)
}

impl LocalInference {
    /// Encodes the verdict that is sent instead of the slice.
    pub fn to_verdict(&self) -> Verdict {
        let verdict =
            verdict::encode(&self.distribution, ChangeMeter::quantise_rank(self.change_rank));
        if self.is_outlier { verdict::mark_outlier(verdict) } else { verdict }
    }

    /// Computes the head's uncertainty. For targets it is the dropout variance under
    /// `Acquisition::Variance`, and otherwise the total variance.
    pub fn compute_uncertainty(&self, acquisition: Acquisition) -> f32 {
        match (&self.distribution, acquisition) {
            (PredictiveDistribution::Classification(probabilities), _) => {
                acquisition.compute_score(probabilities, &self.variance)
            }
            (PredictiveDistribution::Regression(targets), Acquisition::Variance) => {
                self.variance[..targets.len()].iter().sum()
            }
            (PredictiveDistribution::Regression(targets), _) => {
                targets.iter().map(|(_, scale)| scale * scale).sum()
            }
        }
    }
}
