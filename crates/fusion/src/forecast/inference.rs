//! Runs the split model on one round's evidence.

use reticent_learn::CalibrationFeatures;
use reticent_model::{
    ChangeMeter, DeviceId, Evidence, Inference, PredictiveDistribution, Predictor, verdict,
};
use reticent_nn::Scratch;
use reticent_protocol::Round;

use crate::archive::Archive;
use crate::devices::{DeviceRegistry, Fault};

/// The model's output for one round, with its input.
#[derive(Clone, Debug)]
pub struct RoundInference {
    pub round: Round,
    pub evidence: Vec<Evidence>,
    pub distribution: PredictiveDistribution,
    /// The prediction of the network alone.
    pub network: PredictiveDistribution,
    /// The novelty score, if the round has enough slices to compute one.
    pub novelty: Option<f32>,
    /// Whether some device's slice is far outside the training data.
    pub has_outlier: bool,
    /// The number of active devices, at least 1.
    device_count: usize,
}

impl RoundInference {
    pub fn has_most_slices(&self) -> bool {
        2 * self.count_evidence(|evidence| evidence.slice.is_some()) >= self.evidence.len()
    }

    /// Returns the mean change level of the verdicts.
    pub fn compute_mean_change(&self) -> f32 {
        let verdicts = self.evidence.iter().flat_map(|evidence| &evidence.verdict);
        let total: f32 =
            verdicts.map(|verdict| f32::from(verdict::get_change_level(verdict))).sum();
        total / self.count_evidence(|evidence| evidence.verdict.is_some()).max(1) as f32
    }

    /// Returns the fractions of devices that sent a slice and that sent nothing.
    pub fn compute_features(&self) -> CalibrationFeatures {
        let to_fraction = |count: usize| (count as f32 / self.device_count as f32).min(1.0);
        CalibrationFeatures {
            slice_fraction: to_fraction(self.count_evidence(|evidence| evidence.slice.is_some())),
            absent_fraction: 1.0
                - to_fraction(self.count_evidence(|evidence| !evidence.is_empty())),
            ..CalibrationFeatures::default()
        }
    }

    fn count_evidence(&self, predicate: impl Fn(&Evidence) -> bool) -> usize {
        self.evidence.iter().filter(|evidence| predicate(evidence)).count()
    }
}

#[derive(Debug, Default)]
pub struct InferenceRunner {
    /// By device id. They track the slices of devices that send no verdicts.
    change_meters: Vec<ChangeMeter>,
    scratch: Scratch,
}

impl InferenceRunner {
    /// Runs `predictor` on `evidence`. A slice that arrived without a verdict is given one, which is
    /// saved, so that smoothing works under every policy.
    pub fn infer_round(
        &mut self,
        predictor: &Predictor,
        round: Round,
        mut evidence: Vec<Evidence>,
        devices: &DeviceRegistry,
        archive: &mut impl Archive,
    ) -> RoundInference {
        self.change_meters.resize_with(devices.all().len(), ChangeMeter::default);
        for (id, head) in predictor.heads() {
            if let Some(entry) = evidence.get_mut(id.0)
                && let Evidence { slice: Some(slice), verdict: None, .. } = entry
            {
                let local = head.infer(slice, &mut self.change_meters[id.0], &mut self.scratch);
                entry.verdict = Some(local.to_verdict());
                archive.save_evidence(round, id, entry);
            }
        }
        let Inference { distribution, novelty, network } =
            predictor.infer(&evidence, &mut self.scratch);
        // A slice that is excluded as garbage may be the event that the fleet exists to detect.
        let has_outlier = evidence.iter().flat_map(|entry| &entry.verdict).any(verdict::is_outlier)
            || devices.all().iter().enumerate().any(|(index, device)| {
                device.fault() == Some(Fault::Garbage)
                    && !archive.load_device_evidence(round, DeviceId(index)).is_empty()
            });
        let device_count = devices.active().len().max(1);
        RoundInference {
            round,
            evidence,
            distribution,
            network,
            novelty,
            has_outlier,
            device_count,
        }
    }
}
