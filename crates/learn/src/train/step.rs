//! The gradient of the split model on one batch.
//!
//! Each branch is trained by its own head's loss and by the trunk's. The trunk gets two views of
//! each example: as it arrived, and with slices masked at random, which trains the imputation
//! embeddings.

use rand::RngExt;
use reticent_model::{Evidence, Model, OutputSpec, PredictiveDistribution, Scaling, verdict};
use reticent_nn::Moments;
use reticent_protocol::Verdict;

use super::backprop::{Tape, as_slice_mut};
use super::loss::{EncodedLabel, Loss};
use crate::{Example, Random, vectorised};

/// The probability that the second view has only verdicts, like most live rounds.
const ALL_MASKED_PROBABILITY: f64 = 0.5;
/// The probability that some devices are absent from the second view.
const ABSENCE_PROBABILITY: f64 = 0.2;
/// The upper bound of a view's random rate of masked or absent devices.
const MAX_MASK_RATE: f32 = 0.8;

/// The trunk's input from one member in one row.
#[derive(Clone, Copy, Debug)]
enum TrunkInput {
    /// The embedding in this row of the member's tape.
    Slice(usize),
    Imputed(Option<Verdict>),
}

/// An example to train on.
pub struct Row<'a> {
    pub example: &'a Example,
    /// Synthetic scaled values for its missing slices, concatenated over all members.
    pub synthesised: Option<&'a [f32]>,
}

/// Buffers for training steps.
#[derive(Clone, Debug, Default)]
pub struct StepBuffers {
    branches: Vec<Tape>,
    heads: Vec<Loss>,
    trunk: Tape,
}

impl StepBuffers {
    /// Writes the `gradient` of the mean loss over `rows`, and returns that loss. A masked slice is
    /// replaced by its verdict if `has_verdicts`, and otherwise marked absent.
    pub fn compute_gradient(
        &mut self,
        model: &Model,
        rows: &[Row],
        has_verdicts: bool,
        gradient: &mut Model,
        rng: &mut Random,
    ) -> f32 {
        let weight = 1.0 / rows.len() as f32;
        let labels = Vec::from_iter(
            rows.iter().map(|row| EncodedLabel::new(&model.task, &row.example.label)),
        );
        let (tape_rows, head_loss) = self.run_branches(model, rows, &labels, weight, rng);
        let inputs = self.sample_views(model, rows, &tape_rows, has_verdicts, rng);
        let trunk_loss = self.run_trunk(model, &inputs, &labels, weight, rng);
        self.trunk.backward_through(&model.trunk, &mut gradient.trunk, true);
        self.backpropagate_branches(model, &inputs, gradient);
        head_loss + trunk_loss
    }

    /// Returns each row's index on each member's tape, and the heads' loss.
    fn run_branches(
        &mut self,
        model: &Model,
        rows: &[Row],
        labels: &[EncodedLabel],
        weight: f32,
        rng: &mut Random,
    ) -> (Vec<Vec<Option<usize>>>, f32) {
        self.branches.resize_with(model.members.len(), Tape::default);
        self.heads.resize_with(model.members.len(), Loss::default);
        let weight = weight / model.members.len() as f32;
        let (mut tape_rows, mut head_labels, mut total, mut start) =
            (Vec::new(), Vec::new(), 0.0, 0);
        for ((member, tape), head) in
            model.members.iter().zip(&mut self.branches).zip(&mut self.heads)
        {
            let (scaling, width) = (&member.branch.scaling, member.branch.scaling.width());
            let buffer = tape.resize_input(rows.len() * width);
            let tape_row = |(row, &label): (&Row, _)| {
                let slice = Evidence::get(&row.example.evidence, member.device).slice.as_ref();
                let input = &mut buffer[head_labels.len() * width..][..width];
                match slice {
                    Some(slice) => vectorised!(scale_slice(scaling, slice, input)),
                    None => input.copy_from_slice(&row.synthesised?[start..][..width]),
                }
                // A synthetic slice is generated from its label, so it must not train the head.
                head_labels.push(if slice.is_some() { label } else { EncodedLabel::Unknown });
                Some(head_labels.len() - 1)
            };
            tape_rows.push(rows.iter().zip(labels).map(tape_row).collect());
            start += width;
            tape.resize_input(head_labels.len() * width);
            tape.run(&member.branch.layers, rng);
            total += head.compute(
                model.output_spec(),
                head_labels.drain(..),
                weight,
                tape.prepare_gradient(),
            );
        }
        (tape_rows, total)
    }

    fn sample_views(
        &self,
        model: &Model,
        rows: &[Row],
        tape_rows: &[Vec<Option<usize>>],
        has_verdicts: bool,
        rng: &mut Random,
    ) -> Vec<TrunkInput> {
        let mut inputs = Vec::with_capacity(2 * rows.len() * model.members.len());
        for (index, row) in rows.iter().enumerate() {
            let members = || {
                let evidence =
                    model.members.iter().map(|m| Evidence::get(&row.example.evidence, m.device));
                evidence.zip(tape_rows.iter().map(|tape_rows| tape_rows[index])).enumerate()
            };
            inputs.extend(members().map(|(_, (evidence, tape_row))| {
                tape_row.map_or(TrunkInput::Imputed(evidence.verdict), TrunkInput::Slice)
            }));
            let mask_rate = if has_verdicts && rng.random_bool(ALL_MASKED_PROBABILITY) {
                1.0
            } else {
                rng.random::<f32>() * MAX_MASK_RATE
            };
            let absence_rate = if rng.random_bool(ABSENCE_PROBABILITY) {
                rng.random::<f32>() * MAX_MASK_RATE
            } else {
                0.0
            };
            inputs.extend(members().map(|(member, (evidence, tape_row))| {
                match tape_row.filter(|_| evidence.slice.is_some()) {
                    _ if rng.random::<f32>() < absence_rate => TrunkInput::Imputed(None),
                    Some(tape_row) if rng.random::<f32>() >= mask_rate => {
                        TrunkInput::Slice(tape_row)
                    }
                    _ if !has_verdicts => TrunkInput::Imputed(None),
                    Some(tape_row) => {
                        TrunkInput::Imputed(Some(self.encode_verdict(model, member, tape_row)))
                    }
                    None => TrunkInput::Imputed(evidence.verdict),
                }
            }));
        }
        inputs
    }

    /// Encodes the verdict of a masked slice from the head's outputs in this pass.
    fn encode_verdict(&self, model: &Model, member: usize, tape_row: usize) -> Verdict {
        let (branch, outputs) = (&model.members[member].branch, model.output_spec().output_count());
        let row = tape_row * outputs..(tape_row + 1) * outputs;
        let distribution = if let OutputSpec::Classification(_) = branch.output_spec {
            PredictiveDistribution::Classification(self.heads[member].probabilities[row].to_vec())
        } else {
            let mean = &self.branches[member].output(branch.layers.len() - 1)[row];
            branch.output_spec.decode_outputs(Moments { mean, variance: &vec![0.0; outputs] })
        };
        verdict::encode(&distribution, 0)
    }

    fn run_trunk(
        &mut self,
        model: &Model,
        inputs: &[TrunkInput],
        labels: &[EncodedLabel],
        weight: f32,
        rng: &mut Random,
    ) -> f32 {
        let width = model.embedding_width();
        let input = self.trunk.resize_input(inputs.len() * width);
        let members = model.members.iter().zip(&self.branches).cycle();
        for ((block, inputs), (member, tape)) in input.chunks_mut(width).zip(inputs).zip(members) {
            match inputs {
                TrunkInput::Slice(tape_row) => {
                    let embeddings = tape.output(member.branch.layers.len() - 2);
                    block.copy_from_slice(&embeddings[tape_row * width..][..width]);
                }
                TrunkInput::Imputed(verdict) => member.impute_embedding(verdict.as_ref(), block),
            }
        }
        self.trunk.run(&model.trunk, rng);
        let labels = labels.iter().flat_map(|&label| [label; 2]);
        Loss::default().compute(
            model.output_spec(),
            labels,
            weight / 2.0,
            self.trunk.prepare_gradient(),
        )
    }

    fn backpropagate_branches(
        &mut self,
        model: &Model,
        inputs: &[TrunkInput],
        gradient: &mut Model,
    ) {
        let (width, count) = (model.embedding_width(), model.members.len());
        let blocks = &*self.trunk.gradient();
        let members = model.members.iter().zip(&mut gradient.members).zip(&mut self.branches);
        for (index, ((member, member_gradient), tape)) in members.enumerate() {
            let head = member.branch.layers.len() - 1;
            tape.backward(
                head,
                &member.branch.layers[head],
                &mut member_gradient.branch.layers[head],
                true,
            );
            let embedding_gradient = as_slice_mut(&mut member_gradient.imputation_embeddings);
            embedding_gradient.fill(0.0);
            for (block, inputs) in blocks.chunks(width).zip(inputs).skip(index).step_by(count) {
                let add = |rows: &mut [f32], row: usize, weight: f32| {
                    let sums = rows[row * width..][..width].iter_mut();
                    sums.zip(block).for_each(|(sum, value)| *sum += weight * value);
                };
                match inputs {
                    TrunkInput::Slice(tape_row) => add(tape.gradient(), *tape_row, 1.0),
                    TrunkInput::Imputed(verdict) => {
                        verdict::visit_sparse_features(
                            model.output_spec(),
                            verdict.as_ref(),
                            |feature, weight| add(embedding_gradient, feature, weight),
                        );
                    }
                }
            }
            tape.backward_through(member.branch.body(), &mut member_gradient.branch.layers, false);
        }
    }
}

#[inline(always)]
fn scale_slice(scaling: &Scaling, slice: &[f32], output: &mut [f32]) {
    output.iter_mut().zip(scaling.apply(slice)).for_each(|(output, scaled)| *output = scaled);
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use reticent_model::{DeviceId, Label, Task};
    use reticent_nn::Activation;

    use super::*;
    use crate::train::adam::Parameters;
    use crate::{ModelConfig, Origin};

    /// Two devices of unequal widths, one of which omits every third slice.
    fn examples(rng: &mut Random) -> Vec<Example> {
        let example = |row: u64| {
            let mut evidence = |width, is_sent: bool| Evidence {
                slice: is_sent.then(|| (0..width).map(|_| rng.random_range(-1.0..1.0)).collect()),
                verdict: Some(Verdict([0, row as u8 % 3, 1, 2].into_iter().collect())),
                held_since: None,
            };
            Example {
                origin: Origin::Row(row),
                evidence: vec![evidence(9, true), evidence(2, !row.is_multiple_of(3))],
                label: Label::Class(["a", "b", "c"][row as usize % 3].into()),
            }
        };
        (0..12).map(example).collect()
    }

    #[test]
    fn gradient_matches_finite_differences() {
        for activation in
            [Activation::Tanh, Activation::Sigmoid, Activation::Relu, Activation::LeakyRelu(0.1)]
        {
            let mut rng = Random::seed_from_u64(3);
            let examples = examples(&mut rng);
            let scaling = |device: usize, width| {
                let slices =
                    examples.iter().filter_map(|example| example.evidence[device].slice.as_deref());
                (DeviceId(device), Scaling::fit(width, slices))
            };
            let config = ModelConfig { branch: vec![6, 4], trunk: 5, activation, dropout: 0.2 };
            let task = Task::Classification(["a", "b", "c"].map(Into::into).into());
            let mut model = config.build(task, vec![scaling(0, 9), scaling(1, 2)], &mut rng);
            let rows =
                Vec::from_iter(examples.iter().map(|example| Row { example, synthesised: None }));
            // Each run clones `rng`, and so uses the same masks and views.
            let run = |model: &Model| {
                let mut gradient = model.clone();
                (
                    StepBuffers::default().compute_gradient(
                        model,
                        &rows,
                        true,
                        &mut gradient,
                        &mut rng.clone(),
                    ),
                    gradient,
                )
            };
            let gradient = Vec::from_iter(run(&model).1.tensors().flatten().map(|value| *value));
            assert!(gradient.iter().filter(|value| value.abs() > 2e-3).count() > 25);
            for (index, expected) in gradient.into_iter().enumerate() {
                let mut loss_after = |delta: f32| {
                    *model.tensors().flatten().nth(index).unwrap() += delta;
                    run(&model).0
                };
                let (above, below, baseline) =
                    (loss_after(1e-3), loss_after(-2e-3), loss_after(1e-3));
                // A non-differentiable point may lie on one side, so a one-sided slope may match.
                let slopes =
                    [(above - below) / 2e-3, (above - baseline) / 1e-3, (baseline - below) / 1e-3];
                let agrees = |slope: f32| (slope - expected).abs() < 4e-4 + 0.02 * expected.abs();
                assert!(
                    slopes.into_iter().any(agrees),
                    "{activation:?} {index}: {slopes:?} {expected}"
                );
            }
        }
    }
}
