//! The training loss and its gradient.

use reticent_model::{Label, OutputSpec, Target, Task};
use reticent_nn::softmax_rows;

/// Regression errors are modelled by Student's t with this many degrees of freedom, which tolerates
/// outliers.
pub const STUDENT_DEGREES: f32 = 4.0;

/// The standardised error at which Huber's loss becomes linear.
const HUBER_DELTA: f32 = 0.25;

/// The weight of the noise scale's loss, relative to the mean's.
const NOISE_WEIGHT: f32 = 0.25;

/// The negative log density of `error` under Student's t of that `scale`.
pub fn compute_student_nll(error: f32, scale: f32) -> f32 {
    /// The density at zero for four degrees of freedom.
    const DENSITY_AT_ZERO: f32 = 0.375;
    let squared = (error / scale).powi(2);
    (scale / DENSITY_AT_ZERO).ln()
        + (STUDENT_DEGREES + 1.0) / 2.0 * (squared / STUDENT_DEGREES).ln_1p()
}

/// A label in terms of a task's outputs.
#[derive(Clone, Copy, Debug)]
pub enum EncodedLabel<'a> {
    Class(usize),
    Targets(&'a [Target], &'a [f32]),
    /// The row contributes no loss.
    Unknown,
}

impl<'a> EncodedLabel<'a> {
    pub fn new(task: &'a Task, label: &'a Label) -> Self {
        match (task, label) {
            (_, Label::Class(name)) => {
                task.find_class(name).map_or(EncodedLabel::Unknown, EncodedLabel::Class)
            }
            (Task::Regression(targets), Label::Targets(values)) => {
                EncodedLabel::Targets(targets, values)
            }
            _ => EncodedLabel::Unknown,
        }
    }
}

/// Computes the loss of a batch of outputs.
#[derive(Clone, Debug, Default)]
pub struct Loss {
    /// The class probabilities of the last batch, in row-major order.
    pub probabilities: Vec<f32>,
}

impl Loss {
    /// Returns `weight` times the summed loss of the rows of `outputs`. Writes its derivative to
    /// `gradient`, which must be zeroed.
    pub fn compute<'a>(
        &mut self,
        output_spec: OutputSpec,
        labels: impl IntoIterator<Item = EncodedLabel<'a>>,
        weight: f32,
        (outputs, gradient): (&[f32], &mut [f32]),
    ) -> f32 {
        let outputs = if let OutputSpec::Classification(classes) = output_spec {
            outputs.clone_into(&mut self.probabilities);
            softmax_rows(&mut self.probabilities, classes);
            &self.probabilities
        } else {
            outputs
        };
        let rows = outputs
            .chunks(output_spec.output_count())
            .zip(gradient.chunks_mut(output_spec.output_count()));
        let row_loss = |((outputs, gradient), label)| match label {
            EncodedLabel::Class(class) => compute_cross_entropy(class, outputs, weight, gradient),
            EncodedLabel::Targets(targets, values) => {
                compute_regression_loss(targets, values, outputs, weight, gradient)
            }
            EncodedLabel::Unknown => 0.0,
        };
        weight * rows.zip(labels).map(row_loss).sum::<f32>()
    }
}

fn compute_cross_entropy(
    class: usize,
    probabilities: &[f32],
    weight: f32,
    gradient: &mut [f32],
) -> f32 {
    // Flushing negligible errors keeps subnormal numbers out of the products.
    let apply_weight = |error: f32| weight * if error.abs() < 1e-7 { 0.0 } else { error };
    gradient.iter_mut().zip(probabilities).for_each(|(gradient, &p)| *gradient = apply_weight(p));
    gradient[class] = apply_weight(probabilities[class] - 1.0);
    -probabilities[class].max(f32::MIN_POSITIVE).ln()
}

/// The mean is trained by Huber's loss, and the noise scale by the likelihood of the mean's error.
/// Training the mean by the likelihood would down-weight the difficult rounds.
fn compute_regression_loss(
    targets: &[Target],
    values: &[f32],
    outputs: &[f32],
    weight: f32,
    gradient: &mut [f32],
) -> f32 {
    let mut loss = 0.0;
    let known = targets.iter().zip(values).enumerate().filter(|(_, (_, v))| v.is_finite());
    for (mean, (target, &value)) in known {
        let noise = targets.len() + mean;
        let error = (outputs[mean] - target.standardise(value)).clamp(-1e4, 1e4);
        let huber_gradient = (error / HUBER_DELTA).clamp(-1.0, 1.0);
        let scale = outputs[noise]
            .clamp(OutputSpec::LOG_NOISE_BOUNDS.0, OutputSpec::LOG_NOISE_BOUNDS.1)
            .exp();
        let squared = (error / scale).powi(2);
        let excess = (STUDENT_DEGREES + 1.0) * squared / (STUDENT_DEGREES + squared) - 1.0;
        let at_floor = outputs[noise] < OutputSpec::LOG_NOISE_BOUNDS.0 && excess < 0.0;
        gradient[mean] = weight * huber_gradient;
        gradient[noise] = if at_floor { 0.0 } else { -weight * NOISE_WEIGHT * excess };
        loss += huber_gradient * (error - huber_gradient * HUBER_DELTA / 2.0);
    }
    loss
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn regression_gradient_matches_finite_differences() {
        let targets = [Target { name: "x".into(), centre: 0.0, spread: 1.0 }];
        for (mean, log_noise) in [(0.1, -1.0), (-3.0, 0.5), (40.0, 0.0)] {
            let run = |mean: f32| {
                let mut gradient = [0.0; 2];
                (
                    compute_regression_loss(
                        &targets,
                        &[0.0],
                        &[mean, log_noise],
                        1.0,
                        &mut gradient,
                    ),
                    gradient,
                )
            };
            let nll = |log_noise: f32| compute_student_nll(mean, log_noise.exp());
            let [by_mean, by_noise] = run(mean).1;
            assert!((by_mean - (run(mean + 0.01).0 - run(mean - 0.01).0) / 0.02).abs() < 1e-2);
            assert!(
                (by_noise - NOISE_WEIGHT * (nll(log_noise + 0.01) - nll(log_noise - 0.01)) / 0.02)
                    .abs()
                    < 1e-2
            );
        }
    }

    #[test]
    fn student_density_integrates_to_one() {
        let area: f32 = (-20_000..20_000)
            .map(|step| (-compute_student_nll(step as f32 * 0.01, 2.0)).exp() * 0.01)
            .sum();
        assert!((area - 1.0).abs() < 1e-3);
    }
}
