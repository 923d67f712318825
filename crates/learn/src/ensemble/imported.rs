//! The classes and the ensemble of an imported model, which the examples on this site may not cover.

use std::collections::BTreeMap;
use std::sync::Arc;

use ndarray::{Array1, Array2};
use rand::RngExt;
use reticent_model::{Ensemble, Evidence, ExpertBlock, Label, LinearExpert, Model, Task};
use serde::{Deserialize, Serialize};

use crate::train::replay::{ReplayBuffer, sample_evenly};
use crate::{Edit, Example, Origin, Random};

/// The most local examples from which a class's centroid is computed.
const CENTROID_SAMPLE_SIZE: usize = 256;
/// An imported class with fewer local examples than this is rehearsed on this many generated ones.
const REHEARSAL_SIZE: usize = 64;

/// The classes and the ensemble of a model that was not trained on this site's examples.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ImportedModel {
    /// The current name of each output of `ensemble`, or `None` once the class is deleted.
    #[serde(rename = "classes")]
    pub classes: Vec<Option<Arc<str>>>,
    #[serde(rename = "ensemble")]
    ensemble: Option<Ensemble>,
}

impl ImportedModel {
    pub fn new(model: &Model) -> Self {
        let classes = model.task.classes().iter().cloned().map(Some).collect();
        ImportedModel { classes, ensemble: model.ensemble.clone() }
    }

    pub fn has_ensemble(&self) -> bool {
        self.ensemble.is_some()
    }

    pub fn apply_edit(&mut self, edit: &Edit) {
        let mut replace_class = |old: &Arc<str>, new: Option<&Arc<str>>| {
            let matches = self.classes.iter_mut().filter(|class| class.as_ref() == Some(old));
            matches.for_each(|class| *class = new.cloned());
        };
        match edit {
            Edit::ClearLabels(_) => {}
            Edit::RenameClass { from, to } => replace_class(from, Some(to)),
            Edit::DeleteClass(class) => replace_class(class, None),
            Edit::ReplaceDevice(replacement) => {
                let experts = self.ensemble.iter_mut().flat_map(|ensemble| &mut ensemble.experts);
                let blocks = experts.flat_map(|expert| &mut Arc::make_mut(expert).blocks);
                let inputs = blocks.flat_map(|block| &mut block.inputs);
                for input in inputs.filter(|input| input.device == replacement.old) {
                    let sources = &replacement.sources;
                    let feature = sources.iter().position(|&source| source == Some(input.feature));
                    (input.device, input.feature) =
                        (replacement.new, feature.unwrap_or(sources.len()));
                }
            }
        }
    }

    /// Generates examples of the imported classes that `replay` lacks, from the Gaussians of the
    /// long-term expert. Training on them too keeps the network of `model` from forgetting those.
    pub fn generate_examples(
        &self,
        model: &Model,
        replay: &ReplayBuffer,
        rng: &mut Random,
    ) -> Vec<Example> {
        let Some(Ensemble { experts: [expert, _], .. }) = &self.ensemble else { return Vec::new() };
        let mut examples = Vec::new();
        for (index, (class, intercept)) in self.classes.iter().zip(&expert.intercepts).enumerate() {
            if let (Some(class), Some(_)) = (class, intercept)
                && replay.get_class(class).len() < REHEARSAL_SIZE
            {
                examples.extend((0..REHEARSAL_SIZE as u64).map(|row| Example {
                    origin: Origin::Row(row),
                    evidence: sample_evidence(model, expert, index, rng),
                    label: Label::Class(class.clone()),
                }));
            }
        }
        examples
    }

    /// Returns the ensemble with the classes of `task`. A class that was not imported gets its
    /// centroid from its examples in `replay`.
    pub fn adapt_ensemble(&self, task: &Task, replay: &ReplayBuffer) -> Option<Ensemble> {
        let mut ensemble = self.ensemble.clone()?;
        let Task::Classification(classes) = task else { return Some(ensemble) };
        let find_source = |class| self.classes.iter().position(|name| name.as_ref() == Some(class));
        let sources = Vec::from_iter(classes.iter().map(find_source));
        for expert in &mut ensemble.experts {
            let adapt_block = |block: &ExpertBlock| {
                let mut loadings = Array2::zeros((classes.len(), block.inputs.len()));
                for ((mut row, source), class) in
                    loadings.outer_iter_mut().zip(&sources).zip(classes)
                {
                    match source {
                        Some(source) => row.assign(&block.loadings.row(*source)),
                        None => row.assign(&compute_centroid(block, replay.get_class(class))),
                    }
                }
                ExpertBlock { loadings, ..block.clone() }
            };
            let intercepts = sources.iter().map(|s| s.map_or(Some(0.0), |s| expert.intercepts[s]));
            let blocks = expert.blocks.iter().map(adapt_block).collect();
            *expert = Arc::new(LinearExpert {
                blocks,
                intercepts: intercepts.collect(),
                example_count: expert.example_count,
            });
        }
        if let Some(novelty) = &mut ensemble.novelty {
            let distances = sources.iter().map(|s| s.map_or(0.0, |s| novelty.class_distances[s]));
            novelty.class_distances = distances.collect();
        }
        Some(ensemble)
    }
}

/// Draws slices from the distribution of the output `class` of `expert`.
fn sample_evidence(
    model: &Model,
    expert: &LinearExpert,
    class: usize,
    rng: &mut Random,
) -> Vec<Evidence> {
    let mut slices = BTreeMap::new();
    for block in &expert.blocks {
        // Forward substitution inverts the whitening of the centroid plus unit-variance noise.
        let mut values = Vec::new();
        for (index, (input, row)) in block.inputs.iter().zip(block.whitening.rows()).enumerate() {
            let noise: f32 = (0..3).map(|_| rng.random_range(-1.0..1.0)).sum();
            let partial_sum: f32 =
                row.iter().zip(&values).map(|(weight, value)| weight * value).sum();
            values.push((block.loadings[(class, index)] + noise - partial_sum) / row[index]);
            let Some(branch) = model.find_branch(input.device) else { continue };
            let slice = slices
                .entry(input.device)
                .or_insert_with(|| vec![f32::NAN; branch.scaling.width()]);
            if let Some(value) = slice.get_mut(input.feature) {
                *value = input.transform.invert(values[index] + input.offset);
            }
        }
    }
    let mut round = Vec::new();
    for (device, slice) in slices {
        Evidence::from_slice(slice).insert_into(&mut round, device);
    }
    round
}

fn compute_centroid(block: &ExpertBlock, examples: &[Example]) -> Array1<f32> {
    let means = Vec::from_iter(block.inputs.iter().map(|input| {
        let sample = sample_evenly(examples, CENTROID_SAMPLE_SIZE);
        let values = sample.map(|example| input.read(&example.evidence)).filter(|x| !x.is_nan());
        let (sum, count) = values.fold((0.0, 0.0), |(sum, count), x| (sum + x, count + 1.0));
        sum / count
    }));
    block.whiten(&means).into()
}
