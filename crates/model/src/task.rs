//! The task that a fleet predicts, and how a network's outputs are decoded.

use std::sync::Arc;

use reticent_nn::{Moments, compute_class_probabilities};
use serde::{Deserialize, Serialize};

use crate::verdict;

/// The maximum number of classes. A verdict encodes a class in one byte.
pub const MAX_CLASSES: usize = 256;
/// The maximum number of targets.
pub const MAX_TARGETS: usize = 8;

/// Whether a class with `count` of `total` rounds has under a quarter of the mean class size.
pub fn is_rare(count: f64, total: f64, classes: usize) -> bool {
    4.0 * count * (classes as f64) < total
}

/// Whether `name` and `other` are the same class. The comparison is case-insensitive.
pub fn is_same_class(name: &str, other: &str) -> bool {
    name.to_lowercase() == other.to_lowercase()
}

/// The ground truth of a round.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Label {
    /// A class, by name.
    #[serde(rename = "Class")]
    Class(Arc<str>),
    /// A value for each target, with NaN for one that is not known.
    #[serde(rename = "Numbers")]
    Targets(Vec<f32>),
}

impl PartialEq for Label {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Label::Class(a), Label::Class(b)) => a == b,
            (Label::Targets(a), Label::Targets(b)) => {
                a.iter().map(|value| value.to_bits()).eq(b.iter().map(|value| value.to_bits()))
            }
            _ => false,
        }
    }
}

/// The classes or targets that a model predicts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Task {
    /// One of these classes, in the order in which labels first named them.
    #[serde(rename = "classes")]
    Classification(Vec<Arc<str>>),
    /// A value for each of these targets.
    #[serde(rename = "numbers")]
    Regression(Vec<Target>),
}

/// A regression target. Networks are trained on `(value - centre) / spread`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    /// The name in settings and predictions.
    #[serde(rename = "name")]
    pub name: String,
    /// The robust mean.
    #[serde(rename = "centre")]
    pub centre: f32,
    /// The robust standard deviation.
    #[serde(rename = "spread")]
    pub spread: f32,
}

impl Target {
    /// Converts `value` from the target's units to standardised units.
    pub fn standardise(&self, value: f32) -> f32 {
        (value - self.centre) / self.spread
    }

    /// Converts a network's output to the target's units.
    pub fn unstandardise(&self, standardised: f32) -> f32 {
        self.centre + standardised * self.spread
    }
}

impl Task {
    /// The layout of this task's network outputs.
    pub fn output_spec(&self) -> OutputSpec {
        match self {
            Task::Classification(classes) => OutputSpec::Classification(classes.len()),
            Task::Regression(targets) => OutputSpec::Regression(targets.len()),
        }
    }

    /// The class names. Empty for regression.
    pub fn classes(&self) -> &[Arc<str>] {
        if let Task::Classification(classes) = self { classes } else { &[] }
    }

    /// The index of the class called `name`.
    pub fn find_class(&self, name: &str) -> Option<usize> {
        self.classes().iter().position(|class| &**class == name)
    }

    /// The error of `distribution` against `label`, from 0 to 1. For regression it is the largest
    /// standardised error, clipped at 1.
    pub fn compute_error(&self, distribution: &PredictiveDistribution, label: &Label) -> f32 {
        match (distribution, self, label) {
            (PredictiveDistribution::Classification(probabilities), _, Label::Class(name)) => {
                f32::from(self.find_class(name) != Some(verdict::find_top_two(probabilities).0))
            }
            (
                PredictiveDistribution::Regression(estimates),
                Task::Regression(targets),
                Label::Targets(values),
            ) => {
                let errors = estimates.iter().zip(targets).zip(values);
                let errors = errors
                    .map(|(((mean, _), target), &value)| (mean - target.standardise(value)).abs());
                errors.fold(0.0, f32::max).min(1.0)
            }
            _ => 1.0,
        }
    }

    /// The target names. Empty for classification.
    pub fn target_names(&self) -> Vec<String> {
        let Task::Regression(targets) = self else { return Vec::new() };
        targets.iter().map(|target| target.name.clone()).collect()
    }
}

/// The layout of a head's or the trunk's outputs. It is all that a device knows of the task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OutputSpec {
    /// A logit for each of this many classes.
    #[serde(rename = "Classes")]
    Classification(usize),
    /// The standardised means of this many targets, then the logarithms of their noise scales.
    #[serde(rename = "Numbers")]
    Regression(usize),
}

/// A model's prediction for one round, before smoothing and calibration.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PredictiveDistribution {
    /// Each class's probability.
    #[serde(rename = "Classes")]
    Classification(Vec<f32>),
    /// Each target's standardised mean and scale.
    #[serde(rename = "Numbers")]
    Regression(Vec<(f32, f32)>),
}

impl OutputSpec {
    /// The bounds of a noise scale's logarithm. Without them, a few exact fits would drive the
    /// scale to zero.
    pub const LOG_NOISE_BOUNDS: (f32, f32) = (-6.0, 4.0);

    /// Whether a verdict can encode this number of classes or targets.
    pub fn is_supported(self) -> bool {
        matches!(
            self,
            OutputSpec::Classification(1..=MAX_CLASSES) | OutputSpec::Regression(1..=MAX_TARGETS)
        )
    }

    /// The width of the last layer.
    pub fn output_count(self) -> usize {
        match self {
            OutputSpec::Classification(classes) => classes,
            OutputSpec::Regression(targets) => 2 * targets,
        }
    }

    /// Converts the mean and dropout variance of `outputs` to a distribution.
    pub fn decode_outputs(self, outputs: Moments) -> PredictiveDistribution {
        match self {
            OutputSpec::Classification(classes) => {
                let mut probabilities = vec![0.0; classes];
                compute_class_probabilities(outputs, &mut probabilities);
                PredictiveDistribution::Classification(probabilities)
            }
            OutputSpec::Regression(targets) => {
                let (low, high) = Self::LOG_NOISE_BOUNDS;
                let estimate = |target: usize| {
                    let noise = outputs.mean[targets + target].clamp(low, high).exp();
                    (outputs.mean[target], (noise * noise + outputs.variance[target]).sqrt())
                };
                PredictiveDistribution::Regression((0..targets).map(estimate).collect())
            }
        }
    }
}
