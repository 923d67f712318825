//! A learner with a small network, and simulated readings of two devices.

use std::ops::Range;
use std::sync::Arc;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use reticent_learn::{
    Edit, Example, FitRequest, Learner, ModelConfig, Origin, Rejection, TrainingConfig,
};
use reticent_model::{
    DeviceId, Evidence, Inference, Label, PredictiveDistribution, Predictor, Task, verdict,
};
use reticent_nn::Scratch;
use reticent_protocol::Round;

pub const CLASSES: [&str; 3] = ["idle", "running", "fault"];
pub const SPAN_ROUNDS: u64 = 25;

/// Returns the true class index of `round`. Classes alternate in spans.
pub fn get_class(round: u64) -> usize {
    (round / SPAN_ROUNDS) as usize % CLASSES.len()
}

pub fn build_evidence(slices: &[&[f32]]) -> Vec<Evidence> {
    slices.iter().map(|&slice| Evidence::from_slice(slice)).collect()
}

/// Returns the readings of `round`. The first device detects `running`, and the second `fault`.
pub fn generate_evidence(round: u64) -> Vec<Evidence> {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(round);
    let [running, fault] = [1, 2].map(|class| 3.0 * f32::from(get_class(round) == class));
    let mut add_noise =
        |level: f32| level + rng.random_range(-1.0..1.0) + rng.random_range(-1.0..1.0);
    build_evidence(&[&[add_noise(running), add_noise(20.0)], &[add_noise(fault), add_noise(fault)]])
}

pub fn build_example(round: u64, class: &str) -> Example {
    let (origin, label) = (Origin::Round(Round(round)), Label::Class(class.into()));
    Example { origin, evidence: generate_evidence(round), label }
}

/// Builds correctly labelled examples of `rounds`.
pub fn build_examples(rounds: Range<u64>) -> Vec<Example> {
    rounds.map(|round| build_example(round, CLASSES[get_class(round)])).collect()
}

/// A learner and the last model that it published.
#[derive(Clone)]
pub struct Site {
    pub learner: Learner,
    pub training: TrainingConfig,
    pub targets: Vec<String>,
    pub retired: Vec<DeviceId>,
    pub published: Option<Arc<Predictor>>,
}

impl Site {
    pub fn new(seed: u64) -> Self {
        let training = TrainingConfig {
            first_steps: 200,
            step_examples: 32,
            rate: 5e-3,
            ..Default::default()
        };
        let (targets, retired) = (Vec::new(), Vec::new());
        Site { learner: Learner::new(seed), training, targets, retired, published: None }
    }

    pub fn try_fit(&mut self, edits: &[Edit], examples: &[Example]) -> Result<(), Rejection> {
        let model = ModelConfig { branch: vec![16, 8], trunk: 16, ..ModelConfig::default() };
        let result = self.learner.fit(&FitRequest {
            targets: &self.targets,
            retired: &self.retired,
            edits,
            examples,
            current: self.published.as_ref(),
            ..FitRequest::new(&model, &self.training)
        });
        if let Some(candidate) = result.candidate {
            self.published = Some(candidate?.predictor);
        }
        Ok(())
    }

    pub fn fit(&mut self, edits: &[Edit], examples: &[Example]) {
        self.try_fit(edits, examples).expect("the model passes validation");
    }

    pub fn predictor(&self) -> &Predictor {
        self.published.as_ref().expect("a model is published")
    }

    pub fn list_classes(&self) -> Vec<&str> {
        self.predictor().model().task.classes().iter().map(|class| &**class).collect()
    }

    pub fn infer(&self, evidence: &[Evidence]) -> Inference {
        self.predictor().infer(evidence, &mut Scratch::default())
    }

    /// Returns the mean and the scale of the first target, in its units.
    pub fn predict_target(&self, evidence: &[Evidence]) -> (f32, f32) {
        match (&self.predictor().model().task, self.infer(evidence).distribution) {
            (Task::Regression(targets), PredictiveDistribution::Regression(moments)) => {
                (targets[0].unstandardise(moments[0].0), targets[0].spread * moments[0].1)
            }
            _ => panic!("expected a regression model"),
        }
    }

    /// Evaluates on unseen rounds, whose readings `convert` may rearrange.
    pub fn evaluate(&self, convert: impl Fn(Vec<Evidence>) -> Vec<Evidence>) -> Metrics {
        let (mut metrics, classes) = (Metrics::default(), self.list_classes());
        for round in 90_000..90_300 {
            let inference = self.infer(&convert(generate_evidence(round)));
            let [(class, confidence), (network_class, _)] =
                [inference.distribution, inference.network].map(|distribution| {
                    let PredictiveDistribution::Classification(probabilities) = distribution else {
                        panic!("expected a classifier")
                    };
                    let class = verdict::find_top_two(&probabilities).0;
                    (classes[class], probabilities[class])
                });
            let expected = CLASSES[get_class(round)];
            metrics.accuracy += f32::from(class == expected) / 300.0;
            metrics.network_accuracy += f32::from(network_class == expected) / 300.0;
            metrics.confidence += confidence / 300.0;
            metrics.unfamiliar_fraction +=
                f32::from(inference.novelty.is_none_or(|n| n >= 1.0)) / 300.0;
        }
        metrics
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Metrics {
    pub accuracy: f32,
    pub network_accuracy: f32,
    pub confidence: f32,
    /// Rounds without a novelty count too.
    pub unfamiliar_fraction: f32,
}
