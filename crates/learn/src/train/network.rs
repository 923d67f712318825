//! The training loop of the split network.

use std::collections::BTreeSet;

use rand::seq::IndexedRandom;
use reticent_model::Model;

use super::adam::Adam;
use super::decay;
use super::replay::ReplayBuffer;
use super::step::{Row, StepBuffers};
use super::synthesiser::Synthesiser;
use crate::{Example, Imputation, Origin, Random, TrainingConfig};

/// The parameters of a run of steps.
#[derive(Clone, Copy, Debug)]
pub struct Schedule<'a> {
    pub config: &'a TrainingConfig,
    pub imputation: Imputation,
    pub replay: &'a ReplayBuffer,
    /// Examples that are not trained on.
    pub holdout: &'a BTreeSet<Origin>,
    /// Generated examples, which are half of each step if there are any.
    pub rehearsal: &'a [Example],
    pub step_count: usize,
    /// The fraction of each step's examples that is drawn from the newest.
    pub recent_fraction: f32,
    /// Adam's learning rate.
    pub rate: f32,
    /// False for an imported model, in which decay would erase what no example here shows.
    pub has_weight_decay: bool,
}

/// Runs `schedule` on `optimiser`, and returns the mean loss of the last steps.
pub fn train_network(
    optimiser: &mut Adam<Model>,
    synthesiser: &mut Option<Synthesiser>,
    schedule: &Schedule,
    rng: &mut Random,
) -> f32 {
    let Schedule { config, replay, .. } = schedule;
    let decay_rate = decay::compute_rate(optimiser.weights.output_spec(), replay.len())
        .filter(|_| schedule.has_weight_decay);
    let has_verdicts = schedule.imputation == Imputation::FromVerdicts;
    let (mut gradient, mut buffers) = (optimiser.weights.clone(), StepBuffers::default());
    let mut mean_loss = 0.0;
    for step in 0..schedule.step_count {
        let mut examples = replay.sample(config.step_examples, schedule.recent_fraction, rng);
        examples.retain(|example| !schedule.holdout.contains(&example.origin));
        if examples.is_empty() {
            continue;
        }
        examples.extend((0..examples.len()).filter_map(|_| schedule.rehearsal.choose(rng)));
        let model = &optimiser.weights;
        let synthesised = (!has_verdicts).then(|| {
            let synthesiser = synthesiser.get_or_insert_with(|| Synthesiser::new(model, rng));
            synthesiser.impute(model, &examples, config.rate, rng)
        });
        let rows = Vec::from_iter(examples.iter().enumerate().map(|(index, example)| Row {
            example,
            synthesised:
                synthesised.as_ref().map(|all| &all[index * (all.len() / examples.len())..]),
        }));
        let loss = buffers.compute_gradient(model, &rows, has_verdicts, &mut gradient, rng);
        mean_loss += (loss - mean_loss) / (step + 1).min(config.batch_steps) as f32;
        optimiser.step(&mut gradient, schedule.rate);
        if let Some(decay_rate) = decay_rate {
            decay::decay_branches(&mut optimiser.weights, config.rate * decay_rate);
        }
    }
    mean_loss
}
