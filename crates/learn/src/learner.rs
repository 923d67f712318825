//! Keeps a model consistent with the labels in force.
//!
//! The linear experts are recomputed from the examples. The network takes a few steps per batch,
//! is adapted to a new class, device or range of values, and is trained from scratch after labels
//! were changed or a class was removed.

use std::collections::BTreeSet;
use std::sync::Arc;

use rand::SeedableRng;
use reticent_model::{DeviceId, Evidence, Model, Predictor, Scaling, Task};
use serde::{Deserialize, Serialize};

use crate::dataset::Dataset;
use crate::ensemble::{EnsembleTrainer, ExpertFitter, ImportedModel, select_holdout};
use crate::train::adam::Adam;
use crate::train::architecture;
use crate::train::network::{Schedule, train_network};
use crate::train::rounding::round_network;
use crate::train::scaling::{fit_device_scaling, fit_targets, has_inflated_target, rescale_model};
use crate::train::synthesiser::Synthesiser;
use crate::train::validation::ModelValidator;
use crate::{
    Candidate, Edit, Example, FitRequest, FitResult, OptimiserProgress, Origin, Random, Rejection,
};

/// A network built on fewer examples is rebuilt when they double or a class is added.
const REBUILD_BELOW_EXAMPLES: usize = 400;
/// The network is rebuilt once the labels of this fraction of a class have been changed.
const REBUILD_EDITED_FRACTION: f32 = 0.02;
/// The slices of a device from which its scaling can be fitted.
const MIN_DEVICE_SLICES: usize = 20;
/// The `initial_example_count` of an imported model.
const IMPORTED_MODEL_EXAMPLES: usize = 1 << 30;
/// An imported network is rebuilt only if each of its classes has this many examples here.
const MIN_CLASS_EXAMPLES_TO_REPLACE_IMPORT: usize = 100;
/// In a larger fleet a rebuild takes proportionally fewer steps, which bounds its duration.
const MAX_DEVICES_AT_FULL_STEPS: usize = 128;
/// The fraction of each incremental step's examples that is drawn from the newest.
const RECENT_FRACTION: f32 = 0.2;
/// The factor on the learning rate in a rebuild, whose weights start far from a minimum.
const REBUILD_RATE_FACTOR: f32 = 2.0;

/// How the network changes in a training run.
#[derive(Clone, Copy, Debug, PartialEq)]
enum NetworkChange {
    /// It keeps its shape.
    Incremental,
    /// Its classes, devices, labels or scaling changed, and it keeps its weights.
    Adapted,
    /// It starts from random weights.
    Rebuilt,
}

/// The state of training. The examples are not serialised: restore them with
/// [`Learner::add_example`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Learner {
    #[serde(rename = "training")]
    optimiser: Option<Adam<Model>>,
    #[serde(rename = "synthesiser")]
    synthesiser: Option<Synthesiser>,
    /// The number of examples when the network was built.
    #[serde(rename = "built_on")]
    initial_example_count: usize,
    #[serde(rename = "steps", default)]
    total_step_count: u64,
    #[serde(rename = "rng")]
    rng: Random,
    #[serde(rename = "dataset", default)]
    dataset: Dataset,
    #[serde(rename = "ensemble", default)]
    ensemble: EnsembleTrainer,
    #[serde(rename = "imported", default)]
    imported: Option<ImportedModel>,
    #[serde(skip)]
    validator: ModelValidator,
}

impl Learner {
    /// Creates a learner with no model and no examples.
    pub fn new(seed: u64) -> Self {
        Learner {
            optimiser: None,
            synthesiser: None,
            initial_example_count: 0,
            total_step_count: 0,
            rng: Random::seed_from_u64(seed),
            dataset: Dataset::default(),
            ensemble: EnsembleTrainer::default(),
            imported: None,
            validator: ModelValidator::default(),
        }
    }

    /// Continues from `model`, and discards the optimiser's momentum. If the learner had no model,
    /// `model` counts as imported: its classes are retained without examples.
    pub fn load_model(&mut self, model: Model) {
        if !self.has_model() {
            self.initial_example_count = IMPORTED_MODEL_EXAMPLES;
            self.imported = Some(ImportedModel::new(&model));
        }
        self.initial_example_count = self.initial_example_count.max(REBUILD_BELOW_EXAMPLES);
        self.ensemble = EnsembleTrainer::default();
        self.reset_optimiser(model);
    }

    /// Continues from a `model` that the user chose, which becomes the baseline of validation.
    pub fn restart_from(&mut self, model: Model) {
        self.validator = ModelValidator::default();
        self.load_model(model);
    }

    /// Advances an outdated copy of a learner to the `model` that it published after `step_count`
    /// steps in total.
    pub fn skip_to(&mut self, model: Model, step_count: u64) {
        self.total_step_count = step_count;
        self.reset_optimiser(model);
    }

    /// Returns a copy without the network and the examples, which take most of the memory. Restore
    /// them with [`skip_to`](Self::skip_to) and [`add_example`](Self::add_example).
    pub fn copy_metadata(&self) -> Self {
        let mut ensemble = self.ensemble.clone();
        ensemble.invalidate_expert();
        Learner {
            initial_example_count: self.initial_example_count,
            total_step_count: self.total_step_count,
            rng: self.rng.clone(),
            dataset: self.dataset.copy_metadata(),
            imported: self.imported.clone(),
            ensemble,
            ..Learner::new(0)
        }
    }

    /// Estimates the memory of the optimiser and the examples.
    pub fn count_bytes(&self) -> usize {
        self.optimiser.as_ref().map_or(0, Adam::count_bytes) + self.dataset.replay.byte_count()
    }

    fn reset_optimiser(&mut self, model: Model) {
        self.synthesiser = None;
        self.optimiser = Some(Adam::new(Model { ensemble: None, ..model }));
        self.ensemble.invalidate_expert();
    }

    /// Adds `example`, replacing any earlier one of the same origin.
    pub fn add_example(&mut self, example: Example) {
        if self.dataset.insert(example) {
            self.ensemble.invalidate_expert();
        }
    }

    /// Whether it has a model to continue from.
    pub fn has_model(&self) -> bool {
        self.optimiser.is_some()
    }

    /// The progress of training, if there is a model.
    pub fn progress(&self) -> Option<OptimiserProgress> {
        let (initial_examples, steps) = (self.initial_example_count, self.total_step_count);
        self.has_model().then_some(OptimiserProgress { initial_examples, steps })
    }

    /// Whether any example of `class` has a slice of `device`.
    pub fn has_example(&self, class: &Arc<str>, device: DeviceId) -> bool {
        let mut examples = self.dataset.replay.get_class(class).iter();
        examples.any(|example| Evidence::get(&example.evidence, device).slice.is_some())
    }

    /// The number of classes that have examples.
    pub fn class_count(&self) -> usize {
        self.dataset.list_classes(&[], &[]).len()
    }

    /// Iterates over the examples of each class, or over all examples with targets as one class.
    pub fn iter_examples_by_class(&self) -> impl Iterator<Item = &[Example]> {
        self.dataset.replay.iter_strata()
    }

    /// The number of examples.
    pub fn example_count(&self) -> usize {
        self.dataset.replay.len()
    }

    /// Applies the edits and examples of `request`, trains, and validates the result. After a
    /// rejection, training continues from `request.current`.
    pub fn fit(&mut self, request: &FitRequest) -> FitResult {
        if self.initial_example_count == IMPORTED_MODEL_EXAMPLES && self.imported.is_none() {
            // Format 1 stored only the count.
            self.imported = self.optimiser.as_ref().map(|adam| ImportedModel::new(&adam.average));
        }
        self.record_predictions(request);
        let mut changed = BTreeSet::new();
        request.edits.iter().for_each(|edit| changed.append(&mut self.apply_edit(edit)));
        for example in request.examples {
            changed.insert(example.origin);
            self.add_example(example.clone());
        }
        self.ensemble.record_run(request.examples.len());
        let replay = &mut self.dataset.replay;
        let added =
            Vec::from_iter(changed.iter().filter_map(|&origin| replay.get(origin)).cloned());
        let deleted = changed.into_iter().filter(|&origin| replay.get(origin).is_none()).collect();
        let evicted = replay.shrink_to(request.training.replay_megabytes << 20, &mut self.rng);
        self.extend_bounds(Some(&added));

        let trained = (request.batch_count > 0).then(|| self.train(request)).flatten();
        let candidate = trained.map(|(model, loss)| {
            let predictor = Arc::new(Predictor::new(model).map_err(Rejection::from)?);
            if let Some(current) = request.current {
                self.validator.validate(&predictor, current, &self.dataset.replay)?;
            }
            Ok(Candidate { predictor, loss })
        });
        if let (Some(Err(_)), Some(current)) = (&candidate, request.current) {
            self.load_model(current.model().clone());
        }
        FitResult { added, deleted, evicted, candidate }
    }

    /// Records what the published model predicts for the examples that it has not been trained on.
    fn record_predictions(&mut self, request: &FitRequest) {
        if let (Some(current), Some(optimiser)) = (request.current, &self.optimiser)
            && current.model().task == optimiser.average.task
        {
            let is_new = |example: &&Example| self.dataset.replay.get(example.origin).is_none();
            self.ensemble.record_predictions(current, request.examples.iter().filter(is_new));
        }
    }

    /// Applies `edit`, and returns the origins of the examples that it changed or deleted.
    fn apply_edit(&mut self, edit: &Edit) -> BTreeSet<Origin> {
        if let Some(optimiser) = &self.optimiser {
            let mut model = optimiser.average.clone();
            architecture::apply_edit(&mut model, edit);
            self.reset_optimiser(model);
        }
        self.imported.iter_mut().for_each(|imported| imported.apply_edit(edit));
        self.dataset.apply_edit(edit)
    }

    /// Extends each member's training bounds to `examples`, or with `None` to all examples.
    fn extend_bounds(&mut self, examples: Option<&[Example]>) {
        let Some(optimiser) = &mut self.optimiser else { return };
        let strata = Vec::from_iter(self.dataset.replay.iter_strata());
        for example in examples.map_or(strata, |examples| vec![examples]).into_iter().flatten() {
            for member in &mut optimiser.average.members {
                if let Some(slice) = &Evidence::get(&example.evidence, member.device).slice {
                    member.branch.extend_bounds(slice);
                }
            }
        }
    }

    /// Returns the new model and its loss, or `None` if there is nothing to build one from.
    fn train(&mut self, request: &FitRequest) -> Option<(Model, f32)> {
        let change = self.update_architecture(request)?;
        let config = request.training;
        let member_count = self.optimiser.as_ref()?.average.members.len();
        let rebuild_steps = (config.first_steps * MAX_DEVICES_AT_FULL_STEPS)
            .div_ceil(member_count.max(MAX_DEVICES_AT_FULL_STEPS));
        let incremental_steps = request.batch_count * config.batch_steps;
        let mut step_count = match change {
            NetworkChange::Incremental => incremental_steps,
            NetworkChange::Adapted => config.first_steps.div_ceil(5).min(rebuild_steps),
            NetworkChange::Rebuilt => rebuild_steps,
        };
        if change != NetworkChange::Incremental || !self.ensemble.has_expert() {
            self.extend_bounds(None);
        }

        // Without out-of-sample predictions, the first steps leave out some examples to make them.
        let needs_holdout = !self.ensemble.has_records()
            && !self.ensemble.has_expert()
            && !self.imported.as_ref().is_some_and(ImportedModel::has_ensemble);
        if needs_holdout {
            let (holdout, holdout_steps) =
                (select_holdout(&self.dataset.replay), 2 * step_count / 3);
            self.run_schedule(request, holdout_steps, change, &holdout)?;
            step_count -= holdout_steps;
            let fitter = ExpertFitter::new(&self.optimiser.as_ref()?.average, request);
            self.ensemble.record_holdout(fitter, &self.dataset.replay, &holdout);
        }
        let loss = self.run_schedule(request, step_count, change, &BTreeSet::new())?;
        let model = &self.optimiser.as_ref()?.average;
        let fitter = ExpertFitter::new(model, request);
        let ensemble = self.ensemble.fit(fitter, &self.dataset.replay, self.imported.as_ref());
        Some((Model { ensemble, ..round_network(model.clone()) }, loss))
    }

    /// Takes `step_count` incremental steps and nothing else, for benchmarks. Returns the mean loss
    /// of the last ones, or `None` if there is no model.
    pub fn run_steps(&mut self, request: &FitRequest, step_count: usize) -> Option<f32> {
        self.run_schedule(request, step_count, NetworkChange::Incremental, &BTreeSet::new())
    }

    fn run_schedule(
        &mut self,
        request: &FitRequest,
        step_count: usize,
        change: NetworkChange,
        holdout: &BTreeSet<Origin>,
    ) -> Option<f32> {
        self.total_step_count += step_count as u64;
        let (model, replay) = (&self.optimiser.as_ref()?.average, &self.dataset.replay);
        let imported = self.imported.as_ref().filter(|_| replay.len() > 0);
        let rehearsal = imported
            .map_or_default(|imported| imported.generate_examples(model, replay, &mut self.rng));
        let (recent_fraction, rate_factor) = match change {
            NetworkChange::Incremental => (RECENT_FRACTION, 1.0),
            NetworkChange::Adapted => (0.0, 1.0),
            NetworkChange::Rebuilt => (0.0, REBUILD_RATE_FACTOR),
        };
        let schedule = Schedule {
            config: request.training,
            imputation: request.imputation,
            replay,
            holdout,
            rehearsal: &rehearsal,
            step_count,
            recent_fraction,
            rate: rate_factor * request.training.rate,
            has_weight_decay: self.imported.is_none(),
        };
        Some(train_network(
            self.optimiser.as_mut()?,
            &mut self.synthesiser,
            &schedule,
            &mut self.rng,
        ))
    }

    /// Builds or resizes the network for the examples. Returns `None` if they define no model.
    fn update_architecture(&mut self, request: &FitRequest) -> Option<NetworkChange> {
        let current = self.optimiser.as_ref().map(|optimiser| &optimiser.average);
        let known = current.map_or_default(|model| model.task.classes());
        let imported = self.imported.as_ref().map_or_default(|imported| &imported.classes[..]);
        let classes = self.dataset.list_classes(known, imported);
        if classes.is_empty() && request.targets.is_empty() {
            return None;
        }
        let (has_same_classes, has_lost_class) = (classes == known, !classes.starts_with(known));
        let (edited_fraction, replay) = (self.dataset.edited_fraction, &self.dataset.replay);
        let is_edited = has_lost_class
            || edited_fraction >= REBUILD_EDITED_FRACTION
            || (edited_fraction > 0.0
                && !self.ensemble.has_expert()
                && current.is_some_and(|model| has_inflated_target(&model.task, replay)));
        let is_outgrown = self.initial_example_count < REBUILD_BELOW_EXAMPLES
            && (!has_same_classes || self.example_count() >= 2 * self.initial_example_count);
        let can_rebuild = self.can_rebuild(&classes);
        let should_rebuild = current.is_none() || (can_rebuild && (is_edited || is_outgrown));
        let rescaled = current
            .filter(|_| can_rebuild && !should_rebuild)
            .and_then(|model| rescale_model(model, replay));
        let has_new_units =
            rescaled.as_ref().zip(current).is_some_and(|(new, old)| new.task != old.task);
        let new_devices = self.fit_new_devices(current.filter(|_| !should_rebuild));
        let (model, change) = match current {
            _ if should_rebuild && !new_devices.is_empty() => {
                let task = match request.targets {
                    [] => Task::Classification(classes),
                    names => Task::Regression(fit_targets(&self.dataset.replay, names)?),
                };
                (self.initial_example_count, self.imported) = (self.example_count(), None);
                (request.model.build(task, new_devices, &mut self.rng), NetworkChange::Rebuilt)
            }
            None => return None,
            Some(_)
                if has_same_classes
                    && !is_edited
                    && new_devices.is_empty()
                    && rescaled.is_none() =>
            {
                return Some(NetworkChange::Incremental);
            }
            Some(current) => {
                let mut model = rescaled.unwrap_or_else(|| current.clone());
                architecture::select_classes(&mut model, classes);
                for (device, scaling) in new_devices {
                    request.model.add_member(&mut model, device, scaling, &mut self.rng);
                }
                (model, NetworkChange::Adapted)
            }
        };
        if has_lost_class {
            self.dataset.invalidate_verdicts();
        }
        if has_new_units {
            // An imported ensemble predicts in the old units.
            self.imported = None;
        }
        if is_edited || has_new_units || change == NetworkChange::Rebuilt {
            (self.ensemble, self.dataset.edited_fraction) = (EnsembleTrainer::default(), 0.0);
        }
        self.reset_optimiser(model);
        Some(change)
    }

    /// Whether the examples are enough to replace all that the network knows.
    fn can_rebuild(&self, classes: &[Arc<str>]) -> bool {
        let is_covered = |class| {
            self.dataset.replay.get_class(class).len() >= MIN_CLASS_EXAMPLES_TO_REPLACE_IMPORT
        };
        self.imported.is_none()
            || (self.example_count() >= REBUILD_BELOW_EXAMPLES && classes.iter().all(is_covered))
    }

    /// Returns the devices that `model` lacks and that have enough slices, with their scaling.
    fn fit_new_devices(&self, model: Option<&Model>) -> Vec<(DeviceId, Scaling)> {
        let replay = &self.dataset.replay;
        let widths = replay.iter_strata().flatten().map(|example| example.evidence.len());
        let devices = (0..widths.max().unwrap_or(0)).map(DeviceId);
        let is_new = |&device: &DeviceId| model.is_none_or(|m| m.find_branch(device).is_none());
        let min_count = MIN_DEVICE_SLICES.min(replay.len().div_ceil(2));
        let fit_scaling = |device| Some((device, fit_device_scaling(replay, device, min_count)?));
        devices.filter(is_new).filter_map(fit_scaling).collect()
    }
}
