//! The model's architecture, and how a model is built or resized.

use std::sync::Arc;

use ndarray::{Array1, Array2, Axis};
use rand::RngExt;
use reticent_model::{Branch, DeviceId, Member, Model, Scaling, Task, Triggers, verdict};
use reticent_nn::{Activation, Dense};
use serde::{Deserialize, Serialize};

use crate::{Edit, Random};

/// The layers of a new model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelConfig {
    /// The widths of a branch's layers. The last is that of the embedding.
    #[serde(rename = "branch")]
    pub branch: Vec<usize>,
    /// The width of the trunk's hidden layer.
    #[serde(rename = "trunk")]
    pub trunk: usize,
    /// The activation of every hidden layer.
    #[serde(rename = "activation")]
    pub activation: Activation,
    /// The dropout probability of each layer's inputs, from which predictive uncertainty is
    /// computed.
    #[serde(rename = "dropout")]
    pub dropout: f32,
}

impl Default for ModelConfig {
    fn default() -> Self {
        ModelConfig { branch: vec![64, 32], trunk: 128, activation: Activation::Relu, dropout: 0.1 }
    }
}

/// Narrower slices get no input dropout, which would discard too much of them.
const MIN_FEATURES_FOR_DROPOUT: usize = 8;

/// The maximum total width of the embeddings. The trunk's cost per round is proportional to it.
const MAX_TRUNK_INPUTS: usize = 4_096;
const MIN_EMBEDDING_WIDTH: usize = 4;

impl ModelConfig {
    /// Builds a model of `devices` with random weights.
    pub(crate) fn build(
        &self,
        task: Task,
        devices: Vec<(DeviceId, Scaling)>,
        rng: &mut Random,
    ) -> Model {
        let max_width = (MAX_TRUNK_INPUTS / devices.len()).max(MIN_EMBEDDING_WIDTH);
        let width = self.branch.last().map_or(max_width, |&width| width.min(max_width));
        let config = self.with_embedding_width(width);
        let member = |(device, scaling)| config.build_member(&task, device, scaling, rng);
        let members = Vec::from_iter(devices.into_iter().map(member));
        let trunk = self.build_layers(
            &[members.len() * width, self.trunk, task.output_spec().output_count()],
            rng,
        );
        Model { task, members, trunk, ensemble: None }
    }

    /// Sets the embedding to `width`. If that is below the configured one, hidden layers are
    /// limited to four times `width`.
    fn with_embedding_width(&self, width: usize) -> ModelConfig {
        let mut branch = self.branch.clone();
        if branch.pop().is_some_and(|configured| width < configured) {
            branch.iter_mut().for_each(|hidden| *hidden = (*hidden).min(4 * width));
        }
        branch.push(width);
        ModelConfig { branch, ..self.clone() }
    }

    /// Adds `device` to `model`. Its block of the trunk starts at zero, so no prediction changes.
    pub(crate) fn add_member(
        &self,
        model: &mut Model,
        device: DeviceId,
        scaling: Scaling,
        rng: &mut Random,
    ) {
        let width = model.embedding_width();
        model.members.push(self.with_embedding_width(width).build_member(
            &model.task,
            device,
            scaling,
            rng,
        ));
        let weights = &mut model.trunk[0].weights;
        let rows = (0..weights.nrows()).map(Some).chain(vec![None; width]);
        *weights = select_or_zero(weights, Axis(0), &Vec::from_iter(rows));
    }

    fn build_member(
        &self,
        task: &Task,
        device: DeviceId,
        scaling: Scaling,
        rng: &mut Random,
    ) -> Member {
        let output_spec = task.output_spec();
        let widths = [&[scaling.width()], &self.branch[..], &[output_spec.output_count()]].concat();
        let mut layers = self.build_layers(&widths, rng);
        if scaling.width() < MIN_FEATURES_FOR_DROPOUT {
            layers[0].dropout = 0.0;
        }
        let shape = (verdict::count_sparse_features(output_spec), widths[widths.len() - 2]);
        let imputation_embeddings =
            Array2::from_shape_simple_fn(shape, || rng.random_range(-0.5..0.5));
        Member {
            device,
            branch: Branch { scaling, layers, output_spec, triggers: Triggers::default() },
            imputation_embeddings,
        }
    }

    /// Builds random layers between consecutive `widths`. The last has no activation.
    pub(crate) fn build_layers(&self, widths: &[usize], rng: &mut Random) -> Vec<Dense> {
        let layer = |(depth, &[inputs, outputs]): (usize, &[usize; 2])| {
            let bound = (1.0 / inputs as f32).sqrt();
            let mut sample_weight = || rng.random_range(-bound..bound);
            Dense {
                weights: Array2::from_shape_simple_fn((inputs, outputs), &mut sample_weight),
                bias: Array1::from_shape_simple_fn(outputs, &mut sample_weight),
                dropout: self.dropout,
                activation: if depth + 2 < widths.len() {
                    self.activation
                } else {
                    Activation::Identity
                },
            }
        };
        widths.array_windows().enumerate().map(layer).collect()
    }
}

/// Renames a class or replaces a device in `model`. Merging and deleting classes is left to
/// [`select_classes`].
pub(crate) fn apply_edit(model: &mut Model, edit: &Edit) {
    let has_successor =
        matches!(edit, Edit::ReplaceDevice(r) if model.find_branch(r.new).is_some());
    match (edit, &mut model.task) {
        (Edit::RenameClass { from, to }, Task::Classification(classes))
            if !classes.contains(to) =>
        {
            classes.iter_mut().filter(|class| *class == from).for_each(|class| *class = to.clone());
        }
        (Edit::ReplaceDevice(replacement), _) if !has_successor => {
            let Some(index) = model.find_member_index(replacement.old) else { return };
            let Member { device, branch, .. } = &mut model.members[index];
            *device = replacement.new;
            branch.scaling = branch.scaling.select_features(&replacement.sources);
            branch.triggers.bounds = branch.triggers.bounds.select_features(&replacement.sources);
            let weights = &mut branch.layers[0].weights;
            *weights = select_or_zero(weights, Axis(0), &replacement.sources);
        }
        _ => {}
    }
}

/// Gives a classifier the outputs of `classes`. The weights of a new class are zero.
pub(crate) fn select_classes(model: &mut Model, classes: Vec<Arc<str>>) {
    let Task::Classification(_) = model.task else { return };
    let sources = Vec::from_iter(classes.iter().map(|class| model.task.find_class(class)));
    model.task = Task::Classification(classes);
    let select_outputs = |layers: &mut [Dense]| {
        if let Some(last) = layers.last_mut() {
            last.weights = select_or_zero(&last.weights, Axis(1), &sources);
            last.bias = sources.iter().map(|source| source.map_or(0.0, |s| last.bias[s])).collect();
        }
    };
    let rows = verdict::select_class_features(&sources);
    for member in &mut model.members {
        select_outputs(&mut member.branch.layers);
        member.branch.output_spec = model.task.output_spec();
        member.imputation_embeddings =
            select_or_zero(&member.imputation_embeddings, Axis(0), &rows);
    }
    select_outputs(&mut model.trunk);
}

/// Selects the rows or columns `sources` of `array`, with zeros for `None`.
fn select_or_zero(array: &Array2<f32>, axis: Axis, sources: &[Option<usize>]) -> Array2<f32> {
    let mut shape = array.raw_dim();
    shape[axis.index()] = sources.len();
    let mut selected = Array2::zeros(shape);
    for (mut lane, source) in selected.axis_iter_mut(axis).zip(sources) {
        source.inspect(|&source| lane.assign(&array.index_axis(axis, source)));
    }
    selected
}
