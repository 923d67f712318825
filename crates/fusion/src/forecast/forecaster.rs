//! The pipeline from evidence to a prediction.
//!
//! Labels enter only through [`Forecaster::update_from_labels`], for rounds that are already past.

use std::ops::Range;
use std::sync::Arc;

use reticent_learn::Imputation;
use reticent_model::{
    Evidence, Model, NOVELTY_THRESHOLD, PredictiveDistribution, Predictor, Target, Task,
    apply_outlier_floor,
};
use reticent_protocol::{ModelVersion, Round};

use crate::archive::{Archive, load_labelled_round};
use crate::devices::{DeviceRegistry, EvidenceUse};

use crate::forecast::calibration::Calibrator;
use crate::forecast::inference::{InferenceRunner, RoundInference};
use crate::forecast::novelty::{NoveltyInterpolator, NoveltySample};
use crate::forecast::scored::ScoredPrediction;
use crate::forecast::smoothing::{Observation, SmoothedFrame, Smoother, UNSMOOTHED};
use crate::labels::queries::SpanBuilder;
use crate::plan::{Plan, PolicyComponent};
use crate::prediction::{
    Estimate, Forecast, LabelledRound, Prediction, PredictionContext, PredictionRecord,
    PublishedModel, SMOOTHING_VARIANTS, to_timestamp,
};
use crate::snapshot::v1::ForecasterRecord;

/// The maximum of rounds times devices that calibration loads after a restart.
const MAX_RELOADED_CELLS: usize = 100_000;

/// A round's forecast before publication.
pub struct DraftForecast {
    pub forecast: Forecast,
    /// The probability of a wrong class, or the mean variance of the standardised targets.
    pub uncertainty: f32,
    context: PredictionContext,
}

/// A round's final prediction.
pub struct FinalForecast {
    pub record: PredictionRecord,
    /// As in [`DraftForecast`].
    pub uncertainty: f32,
    pub evidence: Vec<Evidence>,
}

#[derive(Debug)]
pub struct Forecaster {
    runner: InferenceRunner,

    smoother: Smoother,
    calibrator: Calibrator,
    novelty: NoveltyInterpolator,
    /// The version of the last [`reset`](Self::reset).
    reset_version: Option<ModelVersion>,
    /// Whether the calibrator's labelled predictions have been loaded since the process started.
    is_window_loaded: bool,
}

impl Forecaster {
    pub fn restore(record: ForecasterRecord) -> Self {
        Forecaster {
            runner: InferenceRunner::default(),
            is_window_loaded: false,
            smoother: record.smoother,
            calibrator: Calibrator::restore(record.calibration),
            novelty: record.novelty,
            reset_version: record.reset_version,
        }
    }

    /// Format 1 stores the label tracker's `span_builder` in the same record.
    pub fn snapshot(&self, span_builder: SpanBuilder) -> ForecasterRecord {
        ForecasterRecord {
            novelty: self.novelty.clone(),
            span_builder,
            smoother: self.smoother.clone(),
            calibration: self.calibrator.snapshot(),
            reset_version: self.reset_version,
        }
    }

    /// Whether the labelled rounds are few and mostly mistakes, and so not a random sample.
    pub fn are_labels_selective(&self) -> bool {
        self.calibrator.are_labels_selective()
    }

    /// Runs `predictor` on each of `rounds` that has usable evidence. Under a policy without
    /// verdicts, a round without evidence is predicted too if the frame `has_reporters`.
    pub fn infer_frame(
        &mut self,
        plan: &Plan,
        predictor: &Predictor,
        rounds: &Range<Round>,
        has_reporters: bool,
        devices: &DeviceRegistry,
        archive: &mut impl Archive,
    ) -> Vec<RoundInference> {
        let allows_empty = has_reporters && plan.imputation() == Imputation::FromLabels;
        let infer_round = |round| {
            let evidence =
                devices.filter_evidence(archive.load_evidence(round), EvidenceUse::Prediction);
            (allows_empty || !evidence.iter().all(Evidence::is_empty))
                .then(|| self.runner.infer_round(predictor, round, evidence, devices, archive))
        };
        rounds.start.until(rounds.end).filter_map(infer_round).collect()
    }

    /// Forecasts the rounds of `frame` without changing any state.
    pub fn predict_draft(
        &self,
        plan: &Plan,
        task: &Task,
        frame: &[RoundInference],
    ) -> Vec<DraftForecast> {
        self.forecast_frame(plan, task, frame).0
    }

    /// Predicts the rounds of `frame`, with the slices that have been recalled since it closed. The
    /// next frame is smoothed from the end of this one.
    pub fn predict_final(
        &mut self,
        plan: &Plan,
        model: &PublishedModel,
        mut frame: Vec<RoundInference>,
        devices: &DeviceRegistry,
        archive: &mut impl Archive,
    ) -> Vec<FinalForecast> {
        for inference in &mut frame {
            let round = inference.round;
            let evidence =
                devices.filter_evidence(archive.load_evidence(round), EvidenceUse::Prediction);
            if evidence != inference.evidence {
                *inference =
                    self.runner.infer_round(&model.predictor, round, evidence, devices, archive);
            }
        }
        let (drafts, smoothed) = self.forecast_frame(plan, &model.predictor.model().task, &frame);
        smoothed.inspect(|smoothed| self.smoother.commit_frame(smoothed));
        let samples =
            Vec::from_iter(frame.iter().zip(&drafts).map(|(inference, draft)| NoveltySample {
                round: inference.round,
                predicted_class: draft.forecast.class(),
                measured: inference.novelty,
            }));
        let novelties = self.novelty.interpolate(&samples);
        let finalize =
            |((inference, mut draft), novelty): ((RoundInference, DraftForecast), f32)| {
                let RoundInference { round, evidence, has_outlier, .. } = inference;
                let novelty = apply_outlier_floor(novelty, has_outlier);
                limit_single_class_confidence(&mut draft.forecast, novelty);
                self.calibrator.record_prediction(round);
                let contributions = devices
                    .active()
                    .map(|(id, device)| (device.name.clone(), Evidence::get(&evidence, id).into()));
                let prediction = Prediction {
                    round,
                    time: to_timestamp(&plan.timing, round),
                    model_version: model.version,
                    alarm: draft.forecast.class().is_some_and(|class| plan.is_alarm(class)),
                    forecast: draft.forecast,
                    unfamiliar: novelty >= NOVELTY_THRESHOLD,
                    novelty,
                    calibration: self.calibrator.check_freshness(plan, round),
                    devices: contributions.collect(),
                    contributions: Default::default(),
                };
                let record = PredictionRecord { prediction, context: draft.context };
                FinalForecast { record, uncertainty: draft.uncertainty, evidence }
            };
        frame.into_iter().zip(drafts).zip(novelties).map(finalize).collect()
    }

    /// Returns the forecasts of `frame` and, for classification, its smoothed probabilities.
    fn forecast_frame(
        &self,
        plan: &Plan,
        task: &Task,
        frame: &[RoundInference],
    ) -> (Vec<DraftForecast>, Option<SmoothedFrame>) {
        let (mut observations, mut drafts) = (Vec::new(), Vec::new());
        for inference in frame {
            match (inference.distribution.clone(), task) {
                (PredictiveDistribution::Regression(moments), Task::Regression(targets)) => {
                    drafts.push(self.forecast_targets(targets, inference, &moments));
                }
                (PredictiveDistribution::Classification(probabilities), _) => {
                    observations.push(Observation {
                        probabilities,
                        slice_fraction: inference.compute_features().slice_fraction,
                        change: inference.compute_mean_change(),
                    });
                }
                _ => {}
            }
        }
        let Task::Classification(classes) = task else { return (drafts, None) };
        let smoothed = self.smoother.smooth(&observations);
        drafts.extend(frame.iter().enumerate().map(|(index, inference)| {
            self.forecast_class(plan, classes, inference, &smoothed, index)
        }));
        (drafts, Some(smoothed))
    }

    fn forecast_class(
        &self,
        plan: &Plan,
        classes: &[Arc<str>],
        inference: &RoundInference,
        smoothed: &SmoothedFrame,
        index: usize,
    ) -> DraftForecast {
        let variant_classes = smoothed.list_classes(index);
        // Smoothing would delay an alarm, or suppress a short one.
        let is_alarm = plan.is_alarm(&classes[usize::from(variant_classes[UNSMOOTHED])]);
        let variant = match is_alarm && inference.has_most_slices() {
            true => UNSMOOTHED,
            false => self.smoother.select_variant(),
        };
        let class = usize::from(variant_classes[variant]);
        let mut probabilities = smoothed.variants[variant][index].clone();
        let unsmoothed = smoothed.variants[UNSMOOTHED][index][class];
        let mut context = build_context(inference, variant_classes);
        if let PredictiveDistribution::Classification(network) = &inference.network {
            context.features.probabilities = [probabilities[class], unsmoothed, network[class]];
        }
        if plan.has(PolicyComponent::Calibration) {
            self.calibrator.calibrate_probabilities(&context.features, &mut probabilities);
        }
        let confidence = probabilities[class];
        DraftForecast {
            // Smoothing can propagate a wrong class, so the unsmoothed probability counts equally.
            uncertainty: 1.0 - (confidence + unsmoothed) / 2.0,
            forecast: Forecast::Classification {
                class: classes[class].clone(),
                confidence,
                probabilities: classes.iter().cloned().zip(probabilities).collect(),
            },
            context,
        }
    }

    /// `moments` has the standardised mean and scale of each of `targets`.
    fn forecast_targets(
        &self,
        targets: &[Target],
        inference: &RoundInference,
        moments: &[(f32, f32)],
    ) -> DraftForecast {
        let context = build_context(inference, [0; SMOOTHING_VARIANTS]);
        let estimates =
            targets.iter().zip(moments).enumerate().map(|(index, (target, &(mean, scale)))| {
                let half_width = self.calibrator.find_half_width(index, &context.features) * scale;
                let [mean, low, high] = [mean, mean - half_width, mean + half_width]
                    .map(|value| target.unstandardise(value));
                Estimate { name: target.name.clone(), mean, low, high }
            });
        let total_variance: f32 = moments.iter().map(|(_, scale)| scale * scale).sum();
        DraftForecast {
            forecast: Forecast::Regression { targets: estimates.collect() },
            uncertainty: total_variance / targets.len() as f32,
            context,
        }
    }

    /// Fits the smoother and the calibration again, after the labels of `changed` have been set,
    /// corrected or cleared. `labelled` are those of them that have a label.
    pub fn update_from_labels(
        &mut self,
        plan: &Plan,
        model: &Model,
        changed: impl Iterator<Item = Round>,
        labelled: &[LabelledRound],
        archive: &impl Archive,
    ) {
        let mut reloaded = Vec::new();
        if !std::mem::replace(&mut self.is_window_loaded, true) {
            let rounds = archive.load_labels(self.calibrator.window()).into_iter();
            let latest = rounds.rev().take(MAX_RELOADED_CELLS / model.members.len()).rev();
            reloaded.extend(latest.filter_map(|(round, _)| load_labelled_round(archive, round)));
        }
        changed.for_each(|round| self.calibrator.set_prediction(round, None));
        for round in reloaded.iter().chain(labelled) {
            let version = round.record.as_ref().map(|record| record.prediction.model_version);
            let scored = ScoredPrediction::new(round, &model.task, version >= self.reset_version);
            self.calibrator.set_prediction(round.round, scored);
        }
        let is_representative = self.calibrator.fit(plan.has(PolicyComponent::Calibration));
        if plan.has(PolicyComponent::Smoothing) {
            let classes = self.calibrator.predictions().filter_map(|scored| scored.class.as_ref());
            self.smoother.fit(&Vec::from_iter(classes), is_representative);
        }
    }

    /// Records that the target scales of models before `version` may be in other units.
    pub fn reset(&mut self, version: ModelVersion) {
        self.reset_version = Some(version);
        self.calibrator.reset_intervals();
    }
}

/// A model with one class has no alternative to assign probability to. For an unfamiliar round, its
/// confidence is lowered to at most 0.5, and the remainder stands for an unknown class.
fn limit_single_class_confidence(forecast: &mut Forecast, novelty: f32) {
    if let Forecast::Classification { confidence, probabilities, .. } = forecast
        && probabilities.len() == 1
        && novelty >= NOVELTY_THRESHOLD
    {
        *confidence = 1.0 / (1.0 + novelty);
        probabilities.values_mut().for_each(|probability| *probability = *confidence);
    }
}

fn build_context(
    inference: &RoundInference,
    variant_classes: [u8; SMOOTHING_VARIANTS],
) -> PredictionContext {
    PredictionContext {
        distribution: inference.distribution.clone(),
        features: inference.compute_features(),
        change: inference.compute_mean_change(),
        variant_classes,
    }
}
