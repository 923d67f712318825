//! Estimates each device's effect on the error, by ablating it from labelled rounds.
//!
//! The rounds are scored before the model is trained on them. The model is not retrained without
//! the device, so the result is the effect of the device failing now.

use std::collections::BTreeMap;

use reticent_model::{DeviceId, Evidence, Label, PredictiveDistribution, Predictor, Task};
use reticent_nn::Scratch;
use serde::{Deserialize, Serialize};

use crate::archive::SnapshotPart;
use crate::prediction::LabelledRound;

/// The limits on one batch's inferences, and on its inferences times features.
const MAX_INFERENCES: usize = 64;
const MAX_INFERENCE_CELLS: usize = 8_000;
/// The number of comparisons from which a value is reported.
const MIN_SCORED_COUNT: u32 = 30;
/// The mean is exponentially weighted once it has this many comparisons.
const MAX_AVERAGED_COUNT: u32 = 2_000;

/// The effect of removing one device from labelled rounds. It is negative if the device misleads.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceValue {
    /// The decrease in accuracy, for classes.
    pub accuracy_loss: Option<f32>,
    /// The increase in mean absolute error, for targets.
    pub mae_increase: Option<f32>,
    /// The number of rounds that were compared.
    pub scored: u32,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct DeviceValueEstimator {
    /// For each device, the number of comparisons and their mean increase in error.
    #[serde(rename = "devices")]
    error_increases: BTreeMap<DeviceId, (u32, f32)>,
    /// The index of the next member to remove, if a batch cannot cover all members.
    #[serde(rename = "cursor")]
    cursor: usize,
}

impl SnapshotPart for DeviceValueEstimator {
    const KEY: &'static str = "device_values";
}

impl DeviceValueEstimator {
    /// Scores an even sample of `rounds`, on which `predictor` has not been trained.
    pub fn score_rounds(&mut self, predictor: &Predictor, rounds: &[LabelledRound]) {
        let (members, task) = (&predictor.model().members, &predictor.model().task);
        let feature_count: usize = members.iter().map(|member| member.branch.scaling.width()).sum();
        let inference_count = (MAX_INFERENCE_CELLS / feature_count.max(1)).clamp(2, MAX_INFERENCES);
        let removal_count = members.len().min(inference_count - 1);
        let step = rounds.len().div_ceil(inference_count / (removal_count + 1)).max(1);
        let mut scratch = Scratch::default();
        for LabelledRound { evidence, label, .. } in rounds.iter().skip(step / 2).step_by(step) {
            let mut measure_error = |evidence: &[Evidence]| {
                compute_error(task, &predictor.infer(evidence, &mut scratch).distribution, label)
            };
            let Some(baseline) = measure_error(evidence) else { continue };
            let mut evidence = evidence.clone();
            for _ in 0..removal_count {
                self.cursor = (self.cursor + 1) % members.len();
                let device = members[self.cursor].device;
                if !Evidence::get(&evidence, device).is_empty() {
                    let removed = std::mem::take(&mut evidence[device.0]);
                    measure_error(&evidence).inspect(|error| self.record(device, error - baseline));
                    evidence[device.0] = removed;
                }
            }
        }
    }

    fn record(&mut self, device: DeviceId, error_increase: f32) {
        let (count, mean) = self.error_increases.entry(device).or_default();
        *count = count.saturating_add(1);
        *mean += (error_increase - *mean) / (*count).min(MAX_AVERAGED_COUNT) as f32;
    }

    /// Returns `None` until `device` has enough comparisons.
    pub fn find_value(&self, device: DeviceId, is_regression: bool) -> Option<DeviceValue> {
        let &(scored, mean) = self.error_increases.get(&device)?;
        (scored >= MIN_SCORED_COUNT).then_some(DeviceValue {
            accuracy_loss: (!is_regression).then_some(mean),
            mae_increase: is_regression.then_some(mean),
            scored,
        })
    }
}

/// Returns 1 for a wrong class and 0 for the right one, or the mean absolute error of the targets
/// that `label` has a value for.
fn compute_error(task: &Task, distribution: &PredictiveDistribution, label: &Label) -> Option<f32> {
    let (
        Task::Regression(targets),
        PredictiveDistribution::Regression(estimates),
        Label::Targets(values),
    ) = (task, distribution, label)
    else {
        return Some(task.compute_error(distribution, label));
    };
    let errors = (targets.iter().zip(estimates).zip(values))
        .map(|((target, &(mean, _)), value)| (target.unstandardise(mean) - value).abs());
    let errors = Vec::from_iter(errors.filter(|error| error.is_finite()));
    Some(errors.iter().sum::<f32>() / errors.len() as f32).filter(|mean| mean.is_finite())
}
