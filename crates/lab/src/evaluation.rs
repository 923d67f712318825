//! Evaluates a model on the `test` rows, with all their slices.

use reticent_learn::compute_student_nll;
use reticent_learn::table;
use reticent_model::{
    ChangeMeter, Evidence, Label, PredictiveDistribution, Predictor, Task, apply_outlier_floor,
    verdict,
};
use reticent_nn::Scratch;
use reticent_signal::Split;

use crate::Scenario;

/// The metrics of the whole model, and of each device's local head.
#[derive(Debug)]
pub struct TestEvaluation {
    pub fleet: TestMetrics,
    pub devices_alone: Vec<TestMetrics>,
    /// The AUROC of novelty, for the rows of classes that the model was not trained on.
    pub unfamiliar_auroc: Option<f64>,
}

/// Returns the probability that a score paired with `true` exceeds one paired with `false`, or
/// `None` unless both occur.
pub fn compute_auroc(mut scores: Vec<(f32, bool)>) -> Option<f64> {
    scores.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut negative_count, mut wins) = (0, 0.0);
    for tied in scores.chunk_by(|a, b| a.0 == b.0) {
        let positive_count = tied.iter().filter(|score| score.1).count();
        wins += positive_count as f64
            * (negative_count as f64 + (tied.len() - positive_count) as f64 / 2.0);
        negative_count += tied.len() - positive_count;
    }
    let pairs = negative_count * (scores.len() - negative_count);
    (pairs > 0).then(|| wins / pairs as f64)
}

#[derive(Clone, Copy, Debug, Default)]
pub struct TestMetrics {
    pub accuracy: Mean,
    pub error: Mean,
    pub nll: Mean,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Mean {
    sum: f64,
    count: u64,
}

impl Mean {
    fn add(&mut self, value: f32) {
        self.sum += f64::from(value);
        self.count += 1;
    }

    pub fn get(self) -> Option<f64> {
        (self.count > 0).then(|| self.sum / self.count as f64)
    }
}

impl TestMetrics {
    fn add(&mut self, task: &Task, distribution: &PredictiveDistribution, label: &Label) {
        match (task, distribution, label) {
            (_, PredictiveDistribution::Classification(probabilities), Label::Class(name)) => {
                self.accuracy.add(f32::from(
                    task.find_class(name) == Some(verdict::find_top_two(probabilities).0),
                ));
            }
            (
                Task::Regression(targets),
                PredictiveDistribution::Regression(estimates),
                Label::Targets(values),
            ) => {
                for ((target, &(mean, scale)), value) in targets.iter().zip(estimates).zip(values) {
                    let error = target.unstandardise(mean) - value;
                    if value.is_finite() {
                        self.error.add(error.abs());
                        self.nll.add(compute_student_nll(error, scale * target.spread));
                    }
                }
            }
            _ => {}
        }
    }
}

impl Scenario<'_> {
    pub(crate) fn evaluate_test_rows(&self, predictor: &Predictor) -> TestEvaluation {
        let (task, mut scratch) = (&predictor.model().task, Scratch::default());
        let (mut fleet, mut devices_alone) =
            (TestMetrics::default(), vec![TestMetrics::default(); self.names.len()]);
        let mut novelties = Vec::new();
        for (row, label) in
            self.rows(Split::Test).filter_map(|row| Some((row, table::get_label(self.table, row)?)))
        {
            let evidence = table::build_evidence(self.table, row);
            let mut is_outlier = false;
            for (device, head) in predictor.heads() {
                if let Some(slice) = &evidence[device.0].slice {
                    let local = head.infer(slice, &mut ChangeMeter::default(), &mut scratch);
                    devices_alone[device.0].add(task, &local.distribution, &label);
                    is_outlier |= local.is_outlier;
                }
            }
            if !evidence.iter().all(Evidence::is_empty) {
                let inference = predictor.infer(&evidence, &mut scratch);
                fleet.add(task, &inference.distribution, &label);
                let is_unknown_class =
                    matches!(&label, Label::Class(name) if task.find_class(name).is_none());
                let novelty =
                    inference.novelty.map(|novelty| apply_outlier_floor(novelty, is_outlier));
                novelties.extend(novelty.map(|novelty| (novelty, is_unknown_class)));
            }
        }
        TestEvaluation { fleet, devices_alone, unfamiliar_auroc: compute_auroc(novelties) }
    }
}
