//! Connects the [`Fusion`] state machine to its databases and its clock.
//!
//! Actions and responses are buffered until [`Host::commit`] has made the state behind them
//! durable. The daemon owns each fleet's `Host`; while no daemon runs, each command opens its own.

mod class_edit;
mod label_queue;
mod labels;
mod metadata;
mod trainer;
mod trend;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;
pub use reticent_fusion::FleetClock;
use reticent_fusion::{Action, Event, Fusion, Snapshot};
use reticent_learn::Learner;
use reticent_model::{Model, Predictor};
use reticent_protocol::{Command, ModelVersion, Name, Round, encode};
use reticent_service::clock::Clock;
use reticent_service::settings;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use self::label_queue::{Completion, LabelCallback, LabelQueue};
pub use self::labels::{LabelSpan, LabelSummary};
pub use self::metadata::FleetMetadata;
pub use self::trainer::{CompletedJob, Trainer};
pub use self::trend::{Trend, TrendPoint};
use crate::site::Fleet;
use crate::storage::{LearnerStore, Store, encode_model};

/// The size of a label batch is limited in rounds, and in rounds times devices, because scoring a
/// label decodes a prediction that lists every device.
const MAX_BATCH_ROUNDS: u64 = 2_000;
const MAX_BATCH_CELLS: u64 = 20_000;
/// How long one call of [`Host::rebuild_rollups`] keeps starting blocks.
const ROLLUP_STEP_DURATION: Duration = Duration::from_millis(1);

pub struct Host {
    fleet: Name,
    fusion: Fusion,
    store: Store,
    trainer: Trainer,
    metadata: FleetMetadata,
    trend: Trend,
    clock: Clock,
    max_storage_bytes: u64,
    /// The newest model version in `store`.
    stored_version: Option<ModelVersion>,
    label_queue: LabelQueue,
    /// The summary of the applied batches of the oldest queued request.
    label_summary: LabelSummary,
    /// Whether labels or the model have changed such that a class may no longer be in use.
    may_have_unused_classes: bool,
    /// Returned by the next commit.
    actions: Vec<Action>,
    /// Called after the next commit.
    commit_callbacks: Vec<Box<dyn FnOnce() + Send>>,
}

/// The result of [`Host::roll_back`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Rollback {
    /// The version whose weights are in use again.
    pub restored: ModelVersion,
    /// The version under which they were published.
    pub model_version: ModelVersion,
}

impl Drop for Host {
    /// A job that is still running is abandoned, and the next start repeats it.
    fn drop(&mut self) {
        self.trainer.learner_store.close();
    }
}

impl Host {
    pub fn open(fleet: &Fleet) -> Result<Self> {
        let (plan, state_directory) = (fleet.plan.clone(), fleet.state_directory());
        let store = Store::open(&state_directory)?;
        let stored_version = store.list_model_versions().pop();
        let model = stored_version.and_then(|version| store.load_model(version));
        let snapshot = Snapshot::load(&store);
        let metadata = FleetMetadata::load(&store).unwrap_or_else(|| FleetMetadata::new(&plan));
        let (trend, label_queue) = (Trend::load(&store), LabelQueue::load(&store));
        // Reports read errors, so that unreadable state is not overwritten as if it were absent.
        store.commit()?;

        let period = plan.timing.period;
        let has_devices = snapshot.as_ref().is_some_and(|snapshot| !snapshot.devices().is_empty());
        let has_data = has_devices || store.has_labels() || !label_queue.is_empty();
        if has_data && (metadata.period, &metadata.targets) != (period, &plan.targets) {
            let message = format!(
                "rounds.period = \"{period:?}\" and targets = {:?} differ from the stored rounds.period = \"{:?}\" and targets = {:?}. Restore the stored values, or create a new site with `coordinator init`",
                plan.targets, metadata.period, metadata.targets
            );
            return Err(settings::Error::new(fleet.config_path.display(), message).into());
        }
        store.release_memory()?;
        let learner_store = LearnerStore::open(&state_directory)?;
        let predictor = model.map(Predictor::new).transpose()?;
        Ok(Host {
            metadata: FleetMetadata { period, targets: plan.targets.clone(), ..metadata },
            fusion: match snapshot {
                Some(snapshot) => {
                    let learner =
                        learner_store.load_learner(predictor.as_ref().map(Predictor::model))?;
                    Fusion::resume(plan, snapshot, predictor, learner)
                }
                None => Fusion::new(plan, 0),
            },
            fleet: fleet.name().clone(),
            clock: Clock::new(&fleet.clock)?,
            max_storage_bytes: u64::from(fleet.config.storage.megabytes.get()) << 20,
            trainer: Trainer { learner_store },
            label_summary: LabelSummary::default(),
            may_have_unused_classes: false,
            actions: Vec::new(),
            commit_callbacks: Vec::new(),
            stored_version,
            label_queue,
            trend,
            store,
        })
    }

    pub fn fleet(&self) -> &Name {
        &self.fleet
    }

    pub fn fusion(&self) -> &Fusion {
        &self.fusion
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn store_mut(&mut self) -> &mut Store {
        &mut self.store
    }

    pub fn metadata(&self) -> &FleetMetadata {
        &self.metadata
    }

    pub fn trend(&self) -> &Trend {
        &self.trend
    }

    pub fn trainer(&self) -> &Trainer {
        &self.trainer
    }

    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    /// Returns the current fleet time.
    pub fn now(&mut self) -> Duration {
        // Preemption between the two clock reads would look like a clock step, so the fastest of
        // three samples is used.
        let sample = || (self.clock.now(), self.clock.wall_time(), self.clock.now());
        let samples = [sample(), sample(), sample()].into_iter();
        let (monotonic_time, wall_time, _) =
            samples.min_by_key(|&(before, _, after)| after - before).unwrap_or_default();
        self.metadata.clock.now(monotonic_time, wall_time)
    }

    /// Returns the monotonic time at which the next [`Event::Tick`] is due.
    pub fn poll_timeout(&mut self) -> Option<Duration> {
        Some(self.fusion.poll_timeout()?.saturating_sub(self.now()) + self.clock.now())
    }

    pub fn handle_event(&mut self, event: Event) {
        let mut now = self.now();
        if let Event::Message(_, payload) = event {
            now = self.metadata.clock.handle_uplink(payload);
        }
        self.actions.extend(self.fusion.handle(now, event, &mut self.store));
        if let Some(message) = self.metadata.clock.poll_broadcast() {
            self.broadcast_message(&message);
        }
    }

    /// Makes every connected device join again, and retransmit its unacknowledged frames.
    pub fn request_hellos(&mut self) {
        self.broadcast_message(&encode(&vec![Command::RequestHello]));
    }

    fn broadcast_message(&mut self, message: &Bytes) {
        for device in self.fusion.devices().iter().filter(|device| !device.retired) {
            self.actions.push(Action::Send(device.name.clone(), message.clone()));
        }
    }

    pub fn enroll_device(&mut self, name: &Name, features: Vec<String>) {
        self.fusion.enroll_device(name, features);
    }

    pub fn retire_device(&mut self, name: &Name) {
        self.fusion.retire_device(name);
    }

    /// Adds `count` to the drop counter of `reason`.
    pub fn record_drops(&mut self, reason: &str, count: u64) {
        self.fusion.record_drops(reason, count);
    }

    /// Passes the result of a job to `fusion`, and stores its model if `fusion` publishes it.
    pub fn finish_training(&mut self, CompletedJob { result, encoded_model }: CompletedJob) {
        self.handle_event(Event::Trained(result));
        if let Some(encoded_model) = encoded_model {
            self.save_published_model(&encoded_model);
        }
    }

    /// Returns the learner's size in bytes, if [`unload_learner`](Self::unload_learner) can free it.
    pub fn measure_idle_learner(&self) -> Option<usize> {
        self.fusion.model().and(self.fusion.learner()).map(Learner::count_bytes)
    }

    /// Frees the learner's memory unless it is in use, and returns whether it did.
    pub fn unload_learner(&mut self) -> bool {
        let learner = self.fusion.take_learner();
        learner.inspect(|learner| self.trainer.learner_store.unload_learner(learner)).is_some()
    }

    /// Reverses [`unload_learner`](Self::unload_learner), with the result of [`Trainer::load_learner`].
    pub fn restore_learner(&mut self, learner: Learner) {
        self.fusion.restore_learner(Box::new(learner));
        self.handle_event(Event::Tick);
    }

    /// Publishes `model` under the next version, and returns that version.
    pub fn install_model(&mut self, model: Model) -> Result<ModelVersion> {
        let encoded_model = encode_model(&model)?;
        let version = self.fusion.install_model(model)?;
        self.save_published_model(&encoded_model);
        self.handle_event(Event::Tick);
        Ok(version)
    }

    fn save_published_model(&mut self, encoded_model: &[u8]) {
        if let Some((version, model)) = self.fusion.model()
            && self.stored_version.replace(version) != Some(version)
        {
            self.store.save_model(version, encoded_model);
            self.metadata.add_model_classes(model);
            self.may_have_unused_classes = true;
        }
    }

    /// Publishes the stored model `version` again. The default is the second newest model.
    pub fn roll_back(&mut self, version: Option<ModelVersion>) -> Result<Rollback> {
        let versions = self.store.list_model_versions();
        let restored = version
            .or(versions.iter().nth_back(1).copied())
            .context("there is no earlier model to roll back to")?;
        let model = self.store.load_model(restored).with_context(|| {
            let versions = Vec::from_iter(versions.iter().map(ToString::to_string)).join(", ");
            format!("model {restored} is not stored; expected one of: {versions}")
        })?;
        let model_version = self.install_model(model)?;
        info!(
            event = "rolled_back",
            model_version = model_version.0,
            restored = restored.0,
            "published model {restored} again as model {model_version}"
        );
        Ok(Rollback { restored, model_version })
    }

    /// Queues the `spans` of one request, and adds `new_classes` to the fleet's classes. Calls
    /// `callback` after the commit that stores the last label.
    pub fn enqueue_labels(
        &mut self,
        spans: Vec<LabelSpan>,
        new_classes: &[Arc<str>],
        callback: LabelCallback,
    ) {
        self.metadata.classes.extend_from_slice(new_classes);
        let completion = Completion { class_edit: None, callback: Some(callback) };
        self.label_queue.push_request(spans, self.compute_batch_rounds(), completion);
    }

    pub fn has_queued_labels(&self) -> bool {
        !self.label_queue.is_empty()
    }

    pub fn queued_label_count(&self) -> u64 {
        self.label_queue.round_count()
    }

    fn compute_batch_rounds(&self) -> u64 {
        let device_count = self.fusion.devices().len().max(1) as u64;
        (MAX_BATCH_CELLS / device_count).clamp(1, MAX_BATCH_ROUNDS)
    }

    /// Applies queued labels, up to about one full batch.
    pub fn apply_queued_labels(&mut self) {
        let (batch_rounds, mut applied_rounds) = (self.compute_batch_rounds(), 0);
        while applied_rounds < batch_rounds
            && let Some(mut batch) = self.label_queue.pop_batch(&self.store)
        {
            applied_rounds += batch.count_rounds();
            self.apply_label_spans(&batch.spans);
            if let Some(Completion { class_edit: Some(edit), .. }) = &mut batch.completion
                && !self.advance_class_edit(edit)
            {
                self.label_queue.restore_batch(batch, &self.store);
                break;
            }
            if let Some(Completion { callback, .. }) = batch.completion {
                let summary = std::mem::take(&mut self.label_summary);
                self.may_have_unused_classes |= summary.overwritten + summary.cleared > 0;
                if let Some(callback) = callback {
                    self.call_after_commit(move || callback(summary));
                }
            }
        }
        self.update_trend();
    }

    fn apply_label_spans(&mut self, spans: &[LabelSpan]) {
        let open_round = self.find_open_round();
        for group in spans.chunk_by(|span, next| span.label.is_some() == next.label.is_some()) {
            for span in group {
                self.label_summary.record_span(span, open_round, &self.store);
            }
            if group[0].label.is_some() {
                let labels = Vec::from_iter(group.iter().flat_map(LabelSpan::expand));
                self.handle_event(Event::Labels(&labels));
            } else {
                let rounds = Vec::from_iter(group.iter().flat_map(LabelSpan::iter_rounds));
                self.handle_event(Event::ClearLabels(&rounds));
            }
        }
    }

    fn read_current_round(&mut self) -> Round {
        let now = self.now();
        self.fusion.plan().timing.round_at(now)
    }

    /// Adds the current metrics to the trend if enough rounds were scored since its last point.
    pub fn update_trend(&mut self) {
        let (now, round) = (self.now(), self.read_current_round());
        if let Some(point) = TrendPoint::from_status(round, &self.fusion.build_status(now))
            && self.trend.record_point(point)
        {
            self.trend.save(&self.store);
        }
    }

    pub fn may_have_stale_rollups(&mut self) -> bool {
        let end_round = self.find_open_round();
        self.store.may_have_stale_rollups(end_round)
    }

    /// Rebuilds stale rollups of closed rounds for a short time.
    pub fn rebuild_rollups(&mut self) {
        let (end_round, deadline) = (self.find_open_round(), Instant::now() + ROLLUP_STEP_DURATION);
        while self.store.rebuild_rollup(end_round) && Instant::now() < deadline {}
    }

    /// Returns the first round that can still get a prediction.
    fn find_open_round(&mut self) -> Round {
        self.fusion.next_round().unwrap_or_else(|| self.read_current_round())
    }

    /// Removes the classes that neither the model nor a stored label names.
    fn remove_unused_classes(&mut self) {
        let model_classes = self.fusion.model().map_or_default(|(_, model)| model.task.classes());
        let classes = &mut self.metadata.classes;
        if classes.iter().any(|class| !model_classes.contains(class)) {
            let labelled_classes = self.store.list_labelled_classes();
            classes
                .retain(|class| model_classes.contains(class) || labelled_classes.contains(class));
        }
    }

    /// Deletes old rounds if the store exceeds its limit, and returns whether it did.
    pub fn enforce_storage_limit(&mut self) -> bool {
        let open_round = self.fusion.next_round().unwrap_or_default();
        let pruned = self.store.prune(self.max_storage_bytes, open_round);
        if pruned.round_count > 0 {
            let rounds = pruned.round_count;
            info!(
                event = "trimmed",
                rounds, "deleted {rounds} old rounds to stay within storage.megabytes"
            );
            self.fusion.record_drops("old round", rounds);
        }
        if pruned.label_count > 0 {
            let labels = pruned.label_count;
            warn!(
                event = "labels_trimmed",
                labels,
                "deleted the {labels} oldest labels, because labelled rounds fill storage.megabytes; increase it to keep them"
            );
            self.fusion.record_drops("old label", labels);
        }
        pruned.end_round > Round(0)
    }

    /// Registers `callback` to be called after the next successful commit.
    pub fn call_after_commit(&mut self, callback: impl FnOnce() + Send + 'static) {
        self.commit_callbacks.push(Box::new(callback));
    }

    /// Returns whether any action is waiting for a commit.
    pub fn has_actions(&self) -> bool {
        !self.actions.is_empty()
    }

    /// Returns whether a prediction or a response is waiting for a commit.
    pub fn has_urgent_output(&self) -> bool {
        !self.commit_callbacks.is_empty()
            || self
                .actions
                .iter()
                .any(|action| matches!(action, Action::Publish(_) | Action::Alert(_)))
    }

    /// Makes all state durable, calls the commit callbacks, and returns the buffered actions.
    pub fn commit(&mut self) -> Result<Vec<Action>> {
        self.enforce_storage_limit();
        self.save_state();
        self.store.commit_changes(false)?;
        Ok(self.release_output())
    }

    /// The first step of a commit: writes all state to the store's open transaction.
    pub fn save_state(&mut self) {
        if self.label_queue.is_empty() && std::mem::take(&mut self.may_have_unused_classes) {
            self.remove_unused_classes();
        }
        self.fusion.save_snapshot(&mut self.store);
        self.metadata.save(&self.store);
        self.label_queue.save(&self.store);
    }

    /// The last step of a commit, once the state is durable: calls the commit callbacks, and returns
    /// the buffered actions.
    pub fn release_output(&mut self) -> Vec<Action> {
        self.commit_callbacks.drain(..).for_each(|callback| callback());
        let mut actions = std::mem::take(&mut self.actions);
        for action in &mut actions {
            match action {
                Action::Publish(prediction) => self.metadata.set_wall_time(prediction),
                Action::Alert(alert) => self.metadata.set_alert_times(alert),
                _ => {}
            }
        }
        actions
    }
}
