//! An estimator's error and negative log likelihood, before and after calibration.

use std::f32::consts::TAU;

use anyhow::{Context, Result, bail};
use reticent_learn::compute_student_nll;
use reticent_model::{Label, PredictiveDistribution, Task, verdict};
use reticent_nn::softmax;

use crate::data::{Dataset, Row};
use crate::estimator::Estimator;

/// Means over the test rows.
pub struct Scores {
    /// The accuracy, or the absolute error in the target's units.
    pub error: f64,
    /// The NLL of the uncalibrated prediction.
    pub nll: f64,
    /// The NLL with the calibration constant that minimises it on the held-out rows.
    pub calibrated_nll: f64,
}

impl Scores {
    pub fn compute(estimator: &mut Estimator, data: &Dataset) -> Result<Self> {
        let held_out = Evaluation::evaluate_rows(estimator, &data.task, &data.held_out)?;
        let test = Evaluation::evaluate_rows(estimator, &data.task, &data.test)?;
        let calibrated = |evaluations, calibration| {
            compute_mean(evaluations, |evaluation| evaluation.compute_calibrated_nll(calibration))
        };
        // From 0.001 to 1,000, in steps of 5%.
        let candidates = (-140..=140).map(|step| 1.05f32.powi(step));
        let (calibration, _) = candidates
            .map(|calibration| (calibration, calibrated(&held_out, calibration)))
            .min_by(|a, b| a.1.total_cmp(&b.1))
            .context("the list of candidates is empty")?;
        Ok(Scores {
            error: compute_mean(&test, Evaluation::compute_error),
            nll: compute_mean(&test, |evaluation| {
                evaluation.compute_nll(estimator.uses_fleet_decoding)
            }),
            calibrated_nll: calibrated(&test, calibration),
        })
    }
}

fn compute_mean(evaluations: &[Evaluation], score: impl Fn(&Evaluation) -> f32) -> f64 {
    evaluations.iter().map(|evaluation| f64::from(score(evaluation))).sum::<f64>()
        / evaluations.len() as f64
}

/// A prediction and its label.
enum Evaluation {
    Class {
        probabilities: Vec<f32>,
        label_index: usize,
    },
    /// All values are in the target's units. `spread` is the scale of the target itself.
    Target {
        error: f32,
        scale: f32,
        spread: f32,
    },
}

impl Evaluation {
    fn evaluate_rows(estimator: &mut Estimator, task: &Task, rows: &[Row]) -> Result<Vec<Self>> {
        let evaluation = |(features, label): &Row| match (task, estimator.predict(features), label)
        {
            (_, PredictiveDistribution::Classification(probabilities), Label::Class(name)) => {
                let label_index = task
                    .find_class(name)
                    .with_context(|| format!("{name} is not in the training rows"))?;
                Ok(Evaluation::Class { probabilities, label_index })
            }
            (
                Task::Regression(targets),
                PredictiveDistribution::Regression(estimates),
                Label::Targets(values),
            ) => {
                let (target, (mean, scale)) = (&targets[0], estimates[0]);
                let error = target.unstandardise(mean) - values[0];
                Ok(Evaluation::Target {
                    error,
                    scale: scale * target.spread,
                    spread: target.spread,
                })
            }
            _ => bail!("a label does not match the task"),
        };
        rows.iter().map(evaluation).collect()
    }

    fn compute_error(&self) -> f32 {
        match self {
            Evaluation::Class { probabilities, label_index } => {
                f32::from(verdict::find_top_two(probabilities).0 == *label_index)
            }
            Evaluation::Target { error, .. } => error.abs(),
        }
    }

    /// A regression error is Gaussian, as in the paper, unless its scale was learned as Student's.
    fn compute_nll(&self, is_student: bool) -> f32 {
        match *self {
            Evaluation::Class { ref probabilities, label_index } => -ln(probabilities[label_index]),
            Evaluation::Target { error, scale, .. } if is_student => {
                compute_student_nll(error, scale)
            }
            Evaluation::Target { error, scale, .. } => {
                ((TAU * scale * scale).ln() + (error / scale).powi(2)) / 2.0
            }
        }
    }

    /// `calibration` is a temperature for classification, and a constant noise for regression. There
    /// every method uses Student's t, so that outliers do not penalise only the baselines.
    fn compute_calibrated_nll(&self, calibration: f32) -> f32 {
        match *self {
            Evaluation::Class { ref probabilities, label_index } => {
                let mut tempered =
                    Vec::from_iter(probabilities.iter().map(|&p| ln(p) / calibration));
                softmax(&mut tempered);
                -ln(tempered[label_index])
            }
            Evaluation::Target { error, scale, spread } => {
                compute_student_nll(error, scale.hypot(calibration * spread))
            }
        }
    }
}

/// A logarithm that stays finite for a probability that has underflowed.
fn ln(probability: f32) -> f32 {
    probability.max(f32::MIN_POSITIVE).ln()
}
