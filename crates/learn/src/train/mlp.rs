//! Trains a multilayer perceptron on complete rows, without devices, verdicts or replay.

use rand::{RngExt, SeedableRng};
use reticent_model::{Label, Task};
use reticent_nn::{Activation, Dense};

use super::adam::Adam;
use super::backprop::Tape;
use super::loss::{EncodedLabel, Loss};
use crate::{ModelConfig, Random};

/// The architecture and training settings of a multilayer perceptron.
#[derive(Clone, Debug, PartialEq)]
pub struct MlpTrainer {
    /// The widths of the hidden layers.
    pub hidden: Vec<usize>,
    /// The activation of every hidden layer.
    pub activation: Activation,
    /// The dropout probability of hidden units. Inputs have no dropout.
    pub dropout: f32,
    /// The number of Adam steps.
    pub steps: usize,
    /// The rows drawn for each step.
    pub batch_size: usize,
    /// The initial learning rate, which decays linearly to zero.
    pub learning_rate: f32,
    /// Seeds the initial weights, the batches and the dropout masks.
    pub seed: u64,
}

impl MlpTrainer {
    /// Fits new layers to `rows` of scaled features. [`Task::output_spec`] decodes their outputs.
    ///
    /// # Panics
    ///
    /// If `rows` is empty or has unequal widths.
    pub fn train(&self, task: &Task, rows: &[(Vec<f32>, Label)]) -> Vec<Dense> {
        let (inputs, outputs) = (rows[0].0.len(), task.output_spec().output_count());
        assert!(rows.iter().all(|(features, _)| features.len() == inputs), "rows of one width");
        let rng = &mut Random::seed_from_u64(self.seed);
        let config = ModelConfig {
            activation: self.activation,
            dropout: self.dropout,
            ..ModelConfig::default()
        };
        let mut layers =
            config.build_layers(&[&[inputs], &self.hidden[..], &[outputs]].concat(), rng);
        layers[0].dropout = 0.0;

        let (mut gradient, mut adam, mut tape) =
            (layers.clone(), Adam::new(layers), Tape::default());
        for step in 0..self.steps {
            let batch = Vec::from_iter(
                (0..self.batch_size).map(|_| &rows[rng.random_range(0..rows.len())]),
            );
            let input = Vec::from_iter(batch.iter().flat_map(|(features, _)| features).copied());
            tape.forward(&adam.weights, &input, rng);
            let labels = batch.iter().map(|(_, label)| EncodedLabel::new(task, label));
            Loss::default().compute(
                task.output_spec(),
                labels,
                1.0 / self.batch_size as f32,
                tape.prepare_gradient(),
            );
            tape.backward_through(&adam.weights, &mut gradient, false);
            adam.step(&mut gradient, self.learning_rate * (1.0 - step as f32 / self.steps as f32));
        }
        adam.average
    }
}

#[cfg(test)]
mod tests {
    use reticent_model::Target;
    use reticent_nn::{Network, Scratch};

    use super::*;

    #[test]
    fn learns_mean_and_heteroscedastic_noise() {
        let rng = &mut Random::seed_from_u64(0);
        let row = |_| {
            let x: f32 = rng.random_range(-2.0..2.0);
            let noise = if x > 0.0 { rng.random_range(-0.8..0.8) } else { 0.0 };
            (vec![x], Label::Targets(vec![x.abs() + noise]))
        };
        let rows = Vec::from_iter((0..2000).map(row));
        let task = Task::Regression(vec![Target { name: "y".into(), centre: 0.0, spread: 1.0 }]);
        let trainer = MlpTrainer {
            hidden: vec![32, 32],
            activation: Activation::Relu,
            dropout: 0.05,
            steps: 1000,
            batch_size: 32,
            learning_rate: 0.01,
            seed: 0,
        };
        let network = Network::new(&trainer.train(&task, &rows)).unwrap();
        let [quiet, noisy] = [-1.5, 1.5]
            .map(|x| network.predict_diagonal(&[x], &mut Scratch::default()).mean.to_vec());
        assert!((quiet[0] - 1.5).abs() < 0.15 && (noisy[0] - 1.5).abs() < 0.15);
        assert!(noisy[1].exp() > 2.0 * quiet[1].exp(), "{noisy:?} against {quiet:?}");
    }
}
