//! Decides when to train, on which rounds, and for how long.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use reticent_learn::{Candidate, Edit, Example, Learner, OptimiserProgress, Origin};
use reticent_model::{DeviceId, Label, Model, Predictor};
use reticent_protocol::{ModelVersion, Round};
use tracing::{info, warn};

use crate::devices::{DeviceRegistry, EvidenceUse};
use crate::labels::PredictionMetrics;
use crate::plan::Plan;
use crate::prediction::{LabelledRound, ModelSource};
use crate::snapshot::v1::TrainingRecord;
use crate::training::job::{TrainingJob, TrainingResult};

/// The maximum length of one job, in batches.
const MAX_JOB_BATCHES: usize = 200;
/// The maximum number of batches without training whose steps a later job may use.
const MAX_IDLE_BATCHES: usize = 40;
/// The factor on `rounds.first_labels` while all labels have the same class.
const SINGLE_CLASS_FACTOR: usize = 5;
/// The maximum of rounds times devices that one job loads. Predictions wait during the load.
const MAX_JOB_CELLS: usize = 5_000;

/// The start of a job, from [`TrainingScheduler::poll_batch`].
pub struct Batch {
    /// The rounds whose label or evidence has changed since the previous job.
    pub rounds: BTreeSet<Round>,
    /// Those of `rounds` that had no label before.
    pub new_rounds: BTreeSet<Round>,
    learner: Box<Learner>,
}

pub enum TrainingOutcome {
    /// The job only added examples, or a model was installed while it ran.
    Unchanged,
    /// The trained model failed validation.
    Rejected,
    Accepted(AcceptedModel),
}

/// A validated model that is not yet published.
pub struct AcceptedModel {
    pub predictor: Arc<Predictor>,
    loss: f32,
    example_count: usize,
}

impl AcceptedModel {
    pub fn log_publication(&self, version: ModelVersion, metrics: Option<&PredictionMetrics>) {
        let live_accuracy = metrics.and_then(PredictionMetrics::accuracy);
        let live_mae = metrics.and_then(PredictionMetrics::mean_absolute_error);
        let summary = live_accuracy
            .map(|accuracy| format!("; live accuracy {:.1}%", 100.0 * accuracy))
            .or(live_mae.map(|error| format!("; live mean absolute error {error:.3}")))
            .unwrap_or_default();
        let (model_version, examples) = (version.0, self.example_count);
        info!(
            event = "retrained",
            model_version,
            examples,
            loss = self.loss,
            live_accuracy,
            live_mae,
            "published model {model_version}, trained on {examples} examples{summary}"
        );
    }
}

#[derive(Debug)]
pub struct TrainingScheduler {
    /// `None` while a job owns it.
    learner: Option<Box<Learner>>,
    /// Whether a model was installed while the current job was running.
    is_job_outdated: bool,
    /// The past rounds whose first label no job has processed.
    new_rounds: BTreeSet<Round>,
    /// The labelled rounds whose current label or evidence the learner lacks.
    queued_rounds: BTreeSet<Round>,
    /// The rounds of the current job. They are queued again after a crash.
    job_rounds: BTreeSet<Round>,
    /// The edits that no finished job has applied. The first `job_edit_count` are in the current job.
    edits: Vec<Edit>,
    job_edit_count: usize,
    /// Whether a job is due without new labels, because the published model has no ensemble.
    needs_refit: bool,
    /// The learner's progress after the last finished job.
    progress: Option<OptimiserProgress>,
    /// The last labelled slice of each device, by which a new level is told from garbage.
    previous_slices: BTreeMap<DeviceId, Arc<[f32]>>,
    /// The first unpublished round at the start of the last job.
    last_batch_round: Round,
    /// The batches that passed without training.
    idle_batches: usize,
    /// The batches of training that are deferred until the queue is empty.
    deferred_batches: usize,
    /// The learner's counts while there is no model.
    initial_example_count: usize,
    initial_class_count: usize,
    learned_label_count: u64,
}

impl TrainingScheduler {
    pub fn restore(mut record: TrainingRecord, learner: Learner) -> Self {
        record.queued_rounds.append(&mut record.job_rounds);
        let (initial_example_count, initial_class_count) = record.initial_counts;
        TrainingScheduler {
            progress: learner.progress(),
            learner: Some(Box::new(learner)),
            is_job_outdated: false,
            new_rounds: record.new_rounds,
            queued_rounds: record.queued_rounds,
            job_rounds: BTreeSet::new(),
            edits: record.edits,
            job_edit_count: 0,
            needs_refit: false,
            previous_slices: BTreeMap::new(),
            last_batch_round: record.last_batch_round,
            idle_batches: record.idle_batches,
            deferred_batches: 0,
            initial_example_count,
            initial_class_count,
            learned_label_count: record.learned_label_count,
        }
    }

    pub fn snapshot(&self) -> TrainingRecord {
        TrainingRecord {
            new_rounds: self.new_rounds.clone(),
            last_batch_round: self.last_batch_round,
            queued_rounds: self.queued_rounds.clone(),
            job_rounds: self.job_rounds.clone(),
            edits: self.edits.clone(),
            idle_batches: self.idle_batches,
            initial_counts: (self.initial_example_count, self.initial_class_count),
            learned_label_count: self.learned_label_count,
        }
    }

    /// Makes the restored learner continue from the published `model`, unless it produced it.
    pub fn resume_from(&mut self, model: &Model, source: ModelSource) {
        self.needs_refit = model.ensemble.is_none()
            && self.learner().is_some_and(|learner| learner.example_count() > 0);
        if source == ModelSource::Trained {
            if self.learner().is_some_and(Learner::has_model) {
                return;
            }
            warn!(
                event = "learner_missing",
                "the training examples are missing, so retraining may lose what the model has learned. Restore the whole state directory"
            );
        }
        self.restart_from(model.clone());
    }

    /// Makes training continue from an installed `model`.
    pub fn restart_from(&mut self, model: Model) {
        match &mut self.learner {
            Some(learner) => learner.restart_from(model),
            None => self.is_job_outdated = true,
        }
    }

    pub fn learner(&self) -> Option<&Learner> {
        self.learner.as_deref()
    }

    pub fn progress(&self) -> Option<OptimiserProgress> {
        self.progress
    }

    pub fn learned_label_count(&self) -> u64 {
        self.learned_label_count
    }

    /// Returns the number of rounds that are queued or in the current job.
    pub fn count_backlog(&self) -> u64 {
        (self.queued_rounds.len() + self.job_rounds.len()) as u64
    }

    /// Queues a past `round` whose label has been set or corrected.
    pub fn enqueue_label(&mut self, round: Round, is_correction: bool) {
        if !is_correction {
            self.new_rounds.insert(round);
        }
        self.enqueue_round(round);
    }

    /// Queues a labelled `round` whose example has changed.
    pub fn enqueue_round(&mut self, round: Round) {
        self.queued_rounds.insert(round);
    }

    /// Queues `edit`, and makes a job due.
    pub fn enqueue_edit(&mut self, edit: Edit) {
        self.edits.push(edit);
    }

    pub fn record_idle_batch(&mut self) {
        self.idle_batches = MAX_IDLE_BATCHES.min(self.idle_batches + 1);
    }

    /// Removes the learner, unless a job owns it. No job starts until it is restored.
    pub fn take_learner(&mut self) -> Option<Box<Learner>> {
        self.learner.take()
    }

    pub fn restore_learner(&mut self, learner: Box<Learner>, model: &Model, source: ModelSource) {
        (self.learner, self.is_job_outdated) = (Some(learner), false);
        self.resume_from(model, source);
    }

    pub fn is_job_due(&self, plan: &Plan, next_round: Round, has_model: bool) -> bool {
        let batch_rounds = plan.batch_rounds as usize;
        let has_batch_ended = plan.ends_batch(&(self.last_batch_round..next_round));
        let is_due = !has_model
            || self.deferred_batches > 0
            || self.new_rounds.len() >= batch_rounds
            || (has_batch_ended && !self.new_rounds.is_empty())
            || next_round.since(self.last_batch_round) > batch_rounds as u64;
        let needs_refit = self.needs_refit && plan.capabilities().learns_online;
        needs_refit || !self.edits.is_empty() || (is_due && !self.queued_rounds.is_empty())
    }

    /// Starts a job if one is due and none is running. Pass the result to
    /// [`build_job`](Self::build_job).
    pub fn poll_batch(
        &mut self,
        plan: &Plan,
        next_round: Round,
        has_model: bool,
        devices: &DeviceRegistry,
    ) -> Option<Batch> {
        let is_due = self.is_job_due(plan, next_round, has_model);
        let learner = self.learner.take_if(|_| is_due)?;
        let batch_rounds = plan.batch_rounds as usize;
        let max_rounds = batch_rounds.max(MAX_JOB_CELLS / devices.all().len().max(1));
        (self.last_batch_round, self.needs_refit) = (next_round, false);
        self.job_rounds = take_oldest(&mut self.queued_rounds, max_rounds);
        let new_rounds =
            self.job_rounds.iter().filter(|round| self.new_rounds.remove(round)).copied().collect();
        Some(Batch { rounds: self.job_rounds.clone(), new_rounds, learner })
    }

    /// Builds the job of `batch`. `rounds` are those of its rounds that still have a label, and
    /// `current` is the published model.
    pub fn build_job(
        &mut self,
        plan: &Plan,
        Batch { mut learner, new_rounds, .. }: Batch,
        rounds: Vec<LabelledRound>,
        current: Option<&Arc<Predictor>>,
        devices: &DeviceRegistry,
    ) -> TrainingJob {
        self.learned_label_count += new_rounds.len() as u64;
        let model = current.map(|predictor| predictor.model());
        let build_example = |LabelledRound { round, label, evidence, .. }| {
            let mut continuing_devices = BTreeSet::new();
            for (id, entry) in (0..).map(DeviceId).zip(&evidence) {
                if let Some(slice) = &entry.slice
                    && let Some(previous) = self.previous_slices.insert(id, slice.clone())
                    && let Some(branch) = model.and_then(|model| model.find_branch(id))
                    && branch.is_continuation(&previous, slice)
                {
                    continuing_devices.insert(id);
                }
            }
            let is_plausible = &|id| {
                continuing_devices.contains(&id)
                    || matches!(&label, Label::Class(class) if !learner.has_example(class, id))
            };
            let evidence = devices
                .filter_evidence(evidence, EvidenceUse::Training { round, model, is_plausible });
            Example { origin: Origin::Round(round), label, evidence }
        };
        let examples = Vec::from_iter(rounds.into_iter().map(build_example));
        let observed_count = examples.iter().filter(|example| !example.evidence.is_empty()).count();
        let due_batches = self.take_due_batches(observed_count / plan.batch_rounds as usize);
        let mut batch_count =
            due_batches.map_or(0, |due_batches| self.add_idle_batches(due_batches));
        if current.is_none() {
            examples.iter().for_each(|example| learner.add_example(example.clone()));
            self.initial_example_count = learner.example_count();
            self.initial_class_count = learner.class_count();
            if let Some(requirement) = self.describe_first_model_requirement(plan, devices) {
                info!(event = "waiting", "no model yet: waiting for {requirement}");
                batch_count = 0;
            }
        }
        let mut job = TrainingJob::new(plan, learner, examples, batch_count, current.cloned());
        (job.edits, self.job_edit_count) = (self.edits.clone(), self.edits.len());
        let ids = (0..).map(DeviceId).zip(devices.all());
        job.retired_devices = ids.filter(|(_, device)| device.retired).map(|(id, _)| id).collect();
        job
    }

    /// Returns `new_batches` plus the deferred batches. While more rounds are queued, it defers them
    /// all and returns `None`.
    fn take_due_batches(&mut self, new_batches: usize) -> Option<usize> {
        let due_batches = std::mem::take(&mut self.deferred_batches) + new_batches;
        if !self.queued_rounds.is_empty() && due_batches < MAX_JOB_BATCHES {
            self.deferred_batches = due_batches.max(1);
            return None;
        }
        Some(due_batches)
    }

    /// Returns the length of a job. It uses half of the idle batches, and leaves the other half for
    /// the slices that its labels recall.
    fn add_idle_batches(&mut self, due_batches: usize) -> usize {
        let batch_count = due_batches.max(self.idle_batches.div_ceil(2)).clamp(1, MAX_JOB_BATCHES);
        self.idle_batches = self.idle_batches.saturating_sub(batch_count);
        batch_count
    }

    /// Returns what a fleet without a model still needs before it trains one.
    pub fn describe_first_model_requirement(
        &self,
        plan: &Plan,
        devices: &DeviceRegistry,
    ) -> Option<String> {
        let (count, required) = (self.initial_example_count, plan.first_labels);
        let single_class_required = SINGLE_CLASS_FACTOR * required;
        if devices.active().len() == 0 {
            Some("a device to join".to_owned())
        } else if count < required {
            Some(format!("labels: {count} of {required} labelled rounds so far"))
        } else {
            (self.initial_class_count == 1 && count < single_class_required).then(|| {
                let missing = single_class_required - count;
                format!("a label of a second class, or {missing} more rounds of the first")
            })
        }
    }

    /// Takes the learner back from a finished job. `current` is the published model.
    pub fn handle_result(
        &mut self,
        result: TrainingResult,
        current: Option<&Arc<Predictor>>,
    ) -> TrainingOutcome {
        self.job_rounds.clear();
        self.edits.drain(..std::mem::take(&mut self.job_edit_count));
        let learner = self.learner.insert(result.learner);
        self.progress = learner.progress();
        if std::mem::take(&mut self.is_job_outdated) {
            current.inspect(|installed| learner.restart_from(installed.model().clone()));
            return TrainingOutcome::Unchanged;
        }
        match result.candidate {
            None => TrainingOutcome::Unchanged,
            Some(Ok(Candidate { predictor, loss })) => {
                self.learned_label_count = self.learned_label_count.max(result.added.len() as u64);
                TrainingOutcome::Accepted(AcceptedModel {
                    predictor,
                    loss,
                    example_count: learner.example_count(),
                })
            }
            Some(Err(reason)) => {
                warn!(
                    event = "update_refused",
                    "rejected the retrained model, since {reason}. Check the latest labels"
                );
                TrainingOutcome::Rejected
            }
        }
    }
}

fn take_oldest(rounds: &mut BTreeSet<Round>, count: usize) -> BTreeSet<Round> {
    std::iter::from_fn(|| rounds.pop_first()).take(count).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::{build_plan, connect_devices};

    #[test]
    fn job_starts_per_batch_and_is_requeued_after_crash() {
        let plan = build_plan();
        let devices = connect_devices(&plan, 1);
        let mut scheduler = TrainingScheduler::restore(TrainingRecord::default(), Learner::new(0));
        scheduler.enqueue_label(Round(3), false);
        scheduler.enqueue_label(Round(4), true);
        assert!(scheduler.poll_batch(&plan, Round(49), true, &devices).is_none());
        let batch = scheduler.poll_batch(&plan, Round(50), true, &devices).unwrap();
        assert_eq!(batch.new_rounds, [Round(3)].into());
        let restored = TrainingScheduler::restore(scheduler.snapshot(), Learner::new(0));
        assert_eq!(restored.queued_rounds, [Round(3), Round(4)].into());
    }
}
