//! What calibration and smoothing need to know of a labelled prediction.

use reticent_learn::{CalibrationFeatures, Outcome};
use reticent_model::{Label, PredictiveDistribution, Task};

use crate::prediction::{Forecast, LabelledRound, SMOOTHING_VARIANTS};

/// A published prediction, compared with the label in force.
#[derive(Clone, Debug)]
pub struct ScoredPrediction {
    pub outcome: Outcome,
    pub features: CalibrationFeatures,
    /// `None` for targets, and if the model did not have the label's class: that error says nothing
    /// about the classes that it had.
    pub class: Option<ScoredClass>,
    /// The index and error of each labelled target, in units of its predicted scale.
    pub target_errors: Vec<(usize, f32)>,
}

#[derive(Clone, Debug)]
pub struct ScoredClass {
    /// The index of the label's class.
    pub index: usize,
    pub variant_classes: [u8; SMOOTHING_VARIANTS],
    pub change: f32,
    pub equals_previous_label: Option<bool>,
}

impl ScoredPrediction {
    /// Returns `None` if `round` has no prediction. Its target scales are in the units of `task`
    /// only if `is_current`.
    pub fn new(round: &LabelledRound, task: &Task, is_current: bool) -> Option<Self> {
        let record = round.record.as_ref()?;
        let (forecast, context, label) =
            (&record.prediction.forecast, &record.context, &round.label);
        let class = match (forecast, label) {
            (Forecast::Classification { probabilities, .. }, Label::Class(name)) => {
                task.find_class(name).filter(|_| probabilities.contains_key(name))
            }
            _ => None,
        };
        let target_errors = match (task, &context.distribution) {
            (Task::Regression(targets), PredictiveDistribution::Regression(moments))
                if is_current =>
            {
                let errors = forecast.pair_with_label(label).map(|(index, estimate, value)| {
                    (index, (value - estimate.mean) / (targets[index].spread * moments[index].1))
                });
                errors.collect()
            }
            _ => Vec::new(),
        };
        Some(ScoredPrediction {
            outcome: Outcome {
                round: round.round.0,
                is_correct: !forecast.is_contradicted_by(label),
            },
            features: context.features,
            class: class.map(|index| ScoredClass {
                index,
                variant_classes: context.variant_classes,
                change: context.change,
                equals_previous_label: round.equals_previous_label,
            }),
            target_errors,
        })
    }
}
