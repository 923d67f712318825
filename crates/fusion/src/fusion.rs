//! The state machine, which passes each event through the components in order.

mod inspection;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use reticent_learn::{Edit, Learner};
use reticent_model::{DeviceId, Label, Model, Predictor};
use reticent_protocol::{FrameBody, ModelVersion, Name, Round};

use crate::alerts::{Alert, AlertMonitor};
use crate::archive::{Archive, load_labelled_round};
use crate::attribution::{DeviceValueEstimator, RoundInput, UsualRanges, compute_contributions};
use crate::audit::Auditor;
use crate::devices::{DeviceRegistry, EvidenceUse, Ingest, Received, Urgency};
use crate::dirty::DirtyTracked;
use crate::forecast::{FinalForecast, Forecaster};
use crate::frames::{FrameScheduler, FrameStep, PendingFrame};
use crate::gate_controller::GateController;
use crate::labels::LabelTracker;
use crate::plan::{Plan, SliceReason};
use crate::prediction::{LabelledRound, ModelSource, Prediction};
use crate::publisher::{ModelPublisher, TrainingCounts};
use crate::recall::{RecallQueue, WireCosts, recall_alarms, recall_span};
use crate::snapshot::Snapshot;
use crate::snapshot::v1::FleetRecord;
use crate::training::{TrainingJob, TrainingOutcome, TrainingResult, TrainingScheduler};

/// An input to [`Fusion::handle`].
#[derive(Debug)]
pub enum Event<'a> {
    /// A payload arrived on the uplink topic of the named device.
    Message(&'a Name, &'a [u8]),
    /// Labels arrived. Each replaces the previous label of its round.
    Labels(&'a [(Round, Label)]),
    /// The labels of these rounds are to be deleted.
    ClearLabels(&'a [Round]),
    /// The class `from` is renamed, or merged into an existing class. The archive already has the
    /// new name.
    RenameClass {
        /// The old name.
        from: &'a str,
        /// The new name.
        to: &'a str,
    },
    /// The class is deleted, with its table rows. Its labels have already been cleared.
    DeleteClass(&'a str),
    /// An operator requests the measured slices of these rounds, of which there are at most
    /// [`MAX_RECALL_ROUNDS`](crate::MAX_RECALL_ROUNDS).
    Recall(Range<Round>),
    /// The job of an [`Action::Train`] has finished.
    Trained(TrainingResult),
    /// The time advanced.
    Tick,
}

/// An output of [`Fusion::handle`]. The host performs it after the archive has committed.
#[derive(Debug)]
pub enum Action {
    /// Publish a payload on the downlink topic of the named device.
    Send(Name, Bytes),
    /// Publish a round's final prediction.
    Publish(Prediction),
    /// Publish an alert that was raised or, if it has an end, cleared.
    Alert(Alert),
    /// Run the job, and pass its result to [`Event::Trained`]. At most one job runs at a time.
    Train(Box<TrainingJob>),
}

/// The coordinator's state machine for one fleet.
#[derive(Debug)]
pub struct Fusion {
    plan: Plan,
    devices: DeviceRegistry,
    frames: FrameScheduler,
    forecaster: Forecaster,
    recalls: RecallQueue,
    gate: GateController,
    auditor: Auditor,
    labels: LabelTracker,
    training: TrainingScheduler,
    publisher: ModelPublisher,
    alerts: AlertMonitor,
    usual_ranges: UsualRanges,
    device_values: DirtyTracked<DeviceValueEstimator>,
    drop_counts: BTreeMap<String, u64>,
    actions: Vec<Action>,
}

impl Fusion {
    /// Creates a fleet with no devices and no model.
    pub fn new(plan: Plan, seed: u64) -> Self {
        Self::resume(plan, Snapshot::new(seed), None, Learner::new(seed))
    }

    /// Restores a fleet from its `snapshot`, its latest stored model and its stored `learner`.
    pub fn resume(
        plan: Plan,
        snapshot: Snapshot,
        predictor: Option<Predictor>,
        learner: Learner,
    ) -> Self {
        let Snapshot { fleet, devices, metrics, queries, alerts, device_values } = snapshot;
        let publisher = ModelPublisher::restore(&plan, fleet.publisher, predictor);
        let usual_ranges = (publisher.predictor())
            .map_or_default(|predictor| UsualRanges::fit(&plan, predictor.model(), &learner));
        let mut training = TrainingScheduler::restore(fleet.training, learner);
        if let Some(predictor) = publisher.predictor() {
            training.resume_from(predictor.model(), publisher.source());
        }
        let span_builder = fleet.forecaster.span_builder.clone();
        Fusion {
            plan,
            devices: DeviceRegistry::new(devices),
            frames: FrameScheduler::restore(fleet.frames),
            forecaster: Forecaster::restore(fleet.forecaster),
            recalls: RecallQueue::restore(fleet.recalls),
            gate: fleet.gate,
            auditor: Auditor::restore(fleet.audit_excess_loss),
            labels: LabelTracker::restore(
                fleet.labelled_round_count,
                span_builder,
                metrics,
                queries,
            ),
            training,
            publisher,
            alerts: AlertMonitor::restore(alerts),
            usual_ranges,
            device_values: DirtyTracked::new(device_values),
            drop_counts: fleet.drop_counts,
            actions: Vec::new(),
        }
    }

    /// Writes the state to `archive`, for [`Snapshot::load`].
    pub fn save_snapshot(&mut self, archive: &mut impl Archive) {
        archive.save_part(&FleetRecord {
            devices: self.devices.snapshot(),
            frames: self.frames.snapshot(),
            forecaster: self.forecaster.snapshot(self.labels.span_builder().clone()),
            recalls: self.recalls.snapshot(),
            gate: self.gate.clone(),
            audit_excess_loss: Some(self.auditor.snapshot()),
            labelled_round_count: self.labels.labelled_round_count(),
            training: self.training.snapshot(),
            publisher: self.publisher.snapshot(),
            drop_counts: self.drop_counts.clone(),
        });
        self.devices.save_modified_parts(archive);

        self.labels.save_modified_parts(archive);
        self.device_values.take_if_dirty().inspect(|values| archive.save_part(*values));
    }

    /// Handles `event` at fleet time `now`, which must be monotonic.
    pub fn handle(
        &mut self,
        now: Duration,
        event: Event,
        archive: &mut impl Archive,
    ) -> Vec<Action> {
        match event {
            Event::Message(name, payload) => self.handle_message(now, name, payload, archive),
            Event::Labels(labels) => self.handle_labels(labels, archive),
            Event::ClearLabels(rounds) => self.clear_labels(rounds, archive),
            Event::RenameClass { from, to } => {
                let to = Arc::from(to);
                self.labels.rename_class(from, &to);
                self.training.enqueue_edit(Edit::RenameClass { from: from.into(), to });
            }
            Event::DeleteClass(class) => {
                self.labels.delete_class(class);
                self.training.enqueue_edit(Edit::DeleteClass(class.into()));
            }
            Event::Recall(rounds) => recall_span(
                &self.plan,
                now,
                rounds,
                (SliceReason::Requested, Urgency::Immediate),
                &mut self.devices,
                archive,
            ),
            Event::Trained(result) => self.handle_training_result(result),
            Event::Tick => {}
        }
        while let Some(step) = self.frames.poll_frame(
            &self.plan,
            now,
            &self.devices,
            self.gate.holds_slices(&self.plan),
        ) {
            match step {
                FrameStep::Close(rounds) => self.close_frame(now, rounds, archive),
                FrameStep::Finalize(frame) => self.finalize_frame(now, frame, archive),
            }
        }
        self.actions.extend(self.alerts.take_transitions(archive).into_iter().map(Action::Alert));
        for replacement in self.devices.take_replacements() {
            self.training.enqueue_edit(Edit::ReplaceDevice(replacement));
        }
        self.schedule_training(now, archive);
        self.flush_downlinks(now);
        std::mem::take(&mut self.actions)
    }

    fn handle_message(
        &mut self,
        now: Duration,
        name: &Name,
        payload: &[u8],
        archive: &mut impl Archive,
    ) {
        for received in self.devices.handle_payload(&self.plan, now, name, payload) {
            match received {
                Received::Handled => {}
                Received::Reply(reply) => self.actions.push(Action::Send(name.clone(), reply)),
                Received::Dropped(reason) => self.record_drops(reason, 1),
                Received::Frame(id, mut body) => {
                    if !self.publisher.has_class_order_of(body.version) {
                        body.verdicts.fill(None);
                    }
                    self.handle_frame(now, id, &body, archive);
                }
            }
        }
    }

    fn handle_frame(
        &mut self,
        now: Duration,
        id: DeviceId,
        body: &FrameBody,
        archive: &mut impl Archive,
    ) {
        if body.verdicts.is_empty() {
            self.frames.handle_recall_reply(id, body.last_round);
        } else {
            let skipped = self.frames.handle_report(&self.plan, now, body, &mut self.devices);
            skipped.into_iter().for_each(|rounds| self.release_labels(rounds, archive));
        }
        let model = self.publisher.published();
        let open_round = self.frames.next_round().unwrap_or_default();
        let ingest = Ingest { plan: &self.plan, model: model.as_ref(), open_round, id, body };
        let stored = self.devices.store_frame(&ingest, archive);
        self.record_drops("unreadable slice", stored.unreadable_count);
        for round in stored.reported_rounds {
            // If a round that closed without this device has a label, this is the first time that
            // its slice can be recalled.
            if self.frames.is_past(round) {
                self.devices.credit_late_round(id);
                if archive.load_label(round).is_some() && archive.load_prediction(round).is_none() {
                    self.enqueue_label(round, false);
                }
            }
        }
        for round in stored.slice_rounds {
            if self.frames.is_past(round) && archive.load_label(round).is_some() {
                self.training.enqueue_round(round);
            }
        }
    }

    /// Drafts the predictions of `rounds`, and recalls the slices that would improve them.
    fn close_frame(&mut self, now: Duration, rounds: Range<Round>, archive: &mut impl Archive) {
        let Fusion { plan, devices, frames, forecaster, recalls, .. } = self;
        devices.update_faults();
        let earned_rounds = frames.take_uncredited_rounds(&rounds);
        let has_reporters = devices.close_rounds(plan, &rounds, earned_rounds, archive);
        let holds_slices = self.gate.holds_slices(plan);
        // Behind a saturated gate, a recalled slice would differ little from the held one.
        if !self.gate.is_saturated(plan) {
            recalls.earn_allowance(plan, WireCosts::estimate(devices), holds_slices, earned_rounds);
        }
        let Some(model) = self.publisher.published() else {
            return self.finish_frame(now, rounds, archive);
        };
        let predictor = &model.predictor;
        let inferences =
            forecaster.infer_frame(plan, predictor, &rounds, has_reporters, devices, archive);
        let deadline = FrameScheduler::compute_recall_deadline(plan, now, &rounds);
        let mut awaited_devices = BTreeSet::new();
        if plan.capabilities().recalls_slices && !holds_slices {
            awaited_devices = recall_alarms(plan, now, predictor, &inferences, devices);
            if plan.capabilities().recalls_uncertain_rounds && now < deadline {
                let drafts = forecaster.predict_draft(plan, &predictor.model().task, &inferences);
                awaited_devices.extend(recalls.recall_uncertain(
                    plan,
                    now,
                    &inferences,
                    &drafts,
                    devices,
                ));
            }
        }
        frames.await_recalls(PendingFrame { rounds, model, inferences, awaited_devices, deadline });
    }

    /// Publishes the final predictions of `frame`.
    fn finalize_frame(&mut self, now: Duration, frame: PendingFrame, archive: &mut impl Archive) {
        let Fusion { plan, devices, forecaster, labels, actions, .. } = self;
        let output_spec = frame.model.predictor.model().task.output_spec();
        for round in
            forecaster.predict_final(plan, &frame.model, frame.inferences, devices, archive)
        {
            let FinalForecast { mut record, uncertainty, evidence } = round;
            let (prediction, usual_ranges) = (&mut record.prediction, &self.usual_ranges);
            let input = RoundInput { evidence: &evidence, devices: devices.all(), usual_ranges };
            prediction.contributions =
                compute_contributions(&frame.model.predictor, prediction, input);
            self.alerts.handle_prediction(&plan.timing, prediction, input);
            labels.record_prediction(
                plan,
                prediction,
                uncertainty,
                output_spec,
                &evidence,
                archive,
            );
            self.gate.record_prediction(prediction.forecast.class());
            archive.save_prediction(prediction.round, &record);
            actions.push(Action::Publish(record.prediction));
        }
        self.finish_frame(now, frame.rounds, archive);
    }

    /// Does the per-frame and per-batch bookkeeping, and opens the next frame.
    fn finish_frame(&mut self, now: Duration, rounds: Range<Round>, archive: &impl Archive) {
        let Fusion { plan, devices, recalls, gate, auditor, .. } = self;
        let load_evidence =
            |round| devices.filter_evidence(archive.load_evidence(round), EvidenceUse::Prediction);
        if let Some(predictor) = self.publisher.predictor().filter(|_| gate.holds_slices(plan))
            && let Some((span, urgency)) =
                auditor.poll_audit(plan, predictor, &rounds, load_evidence, archive)
        {
            recall_span(plan, now, span, (SliceReason::Audit, urgency), devices, archive);
        }
        if plan.ends_batch(&rounds) {
            recalls.serve_requests(plan, now, devices, archive);
            gate.finish_batch(plan, WireCosts::estimate(devices), &mut devices.gate_usages_mut());
            self.training.record_idle_batch();
        }
        devices.queue_contexts(self.publisher.compute_contexts(plan, devices));
        devices.finish_frame(&plan.timing, now);
        self.alerts.check_devices(&plan.timing, now, devices, &self.usual_ranges);
        let past_rounds = self.frames.advance(plan, now, rounds);
        self.release_labels(past_rounds, archive);
    }

    fn handle_labels(&mut self, labels: &[(Round, Label)], archive: &mut impl Archive) {
        for change in self.labels.store_labels(labels, archive) {
            // The label of a round that is not yet past waits for `release_labels`.
            if self.frames.is_past(change.round) {
                let previous = change.previous.as_ref();
                self.labels.score_label(change.round, change.label, previous, archive);
                self.enqueue_label(change.round, previous.is_some());
            }
        }
    }

    fn clear_labels(&mut self, rounds: &[Round], archive: &mut impl Archive) {
        let is_cleared =
            |&round: &Round| self.labels.clear_label(round, self.frames.is_past(round), archive);
        let cleared = Vec::from_iter(rounds.iter().copied().filter(is_cleared));
        if !cleared.is_empty() {
            // The queue brings the rounds to the forecaster, which then finds them unlabelled.
            cleared.iter().for_each(|&round| self.training.enqueue_round(round));
            self.training.enqueue_edit(Edit::ClearLabels(cleared));
        }
    }

    /// Applies the labels that arrived before `rounds`, which have just become past, were predicted.
    fn release_labels(&mut self, rounds: Range<Round>, archive: &impl Archive) {
        for (round, label) in archive.load_labels(rounds) {
            self.labels.score_label(round, &label, None, archive);
            self.enqueue_label(round, false);
        }
    }

    fn enqueue_label(&mut self, round: Round, is_correction: bool) {
        if self.plan.capabilities().learns_online || self.publisher.predictor().is_none() {
            self.training.enqueue_label(round, is_correction);
        }
    }

    /// Once per batch: updates the forecaster from new labels, recalls labelled rounds, and starts
    /// a job. The recalled slices go into the next job.
    fn schedule_training(&mut self, now: Duration, archive: &impl Archive) {
        let Fusion { plan, devices, forecaster, recalls, training, .. } = self;
        let predictor = self.publisher.predictor();
        let next_round = self.frames.next_round().unwrap_or_default();
        let Some(batch) = training.poll_batch(plan, next_round, predictor.is_some(), devices)
        else {
            return;
        };
        let load_round = |&round: &Round| load_labelled_round(archive, round);
        let rounds = Vec::from_iter(batch.rounds.iter().filter_map(load_round));
        if let Some(predictor) = predictor {
            let changed = batch.rounds.iter().copied();
            forecaster.update_from_labels(plan, predictor.model(), changed, &rounds, archive);
        }
        let is_new = |labelled: &&LabelledRound| batch.new_rounds.contains(&labelled.round);
        let new_rounds = Vec::from_iter(rounds.iter().filter(is_new).cloned());
        let current = predictor.map(Arc::as_ref);
        recalls.enqueue_examples(plan, current, &new_rounds);
        recalls.serve_requests(plan, now, devices, archive);
        current.inspect(|predictor| self.device_values.score_rounds(predictor, &new_rounds));
        devices.record_labels(&rounds, current.map(Predictor::model));
        let job = training.build_job(plan, batch, rounds, predictor, devices);
        self.actions.push(Action::Train(Box::new(job)));
    }

    fn handle_training_result(&mut self, result: TrainingResult) {
        self.record_drops("replay example evicted", result.evicted_count as u64);
        match self.training.handle_result(result, self.publisher.predictor()) {
            TrainingOutcome::Unchanged => {}
            TrainingOutcome::Rejected => self.record_drops("model update refused", 1),
            TrainingOutcome::Accepted(candidate) => {
                let version = self.publish_model(candidate.predictor.clone(), ModelSource::Trained);
                let metrics =
                    (!self.forecaster.are_labels_selective()).then(|| self.labels.metrics());
                candidate.log_publication(version, metrics);
            }
        }
    }

    /// Publishes an imported or earlier `model` under the next version. Training continues from it.
    pub fn install_model(&mut self, model: Model) -> Result<ModelVersion, reticent_nn::Error> {
        let predictor = Predictor::new(model.clone())?;
        self.training.restart_from(model);
        Ok(self.publish_model(Arc::new(predictor), ModelSource::Installed))
    }

    /// Removes the learner, so that the host can free its memory. Returns `None` if there is no model
    /// yet, or a job is running. No job starts until [`restore_learner`](Self::restore_learner).
    pub fn take_learner(&mut self) -> Option<Box<Learner>> {
        self.publisher.predictor().and_then(|_| self.training.take_learner())
    }

    /// Reverses [`take_learner`](Self::take_learner). The next event starts any job that is due.
    pub fn restore_learner(&mut self, learner: Box<Learner>) {
        if let Some(predictor) = self.publisher.predictor() {
            self.training.restore_learner(learner, predictor.model(), self.publisher.source());
        }
    }

    /// Whether a job would start if the learner were available.
    pub fn is_training_due(&self) -> bool {
        let next_round = self.frames.next_round().unwrap_or_default();
        self.training.is_job_due(&self.plan, next_round, self.publisher.predictor().is_some())
    }

    fn publish_model(&mut self, predictor: Arc<Predictor>, source: ModelSource) -> ModelVersion {
        if let Some(learner) = self.training.learner() {
            self.usual_ranges = UsualRanges::fit(&self.plan, predictor.model(), learner);
        }
        let counts = TrainingCounts {
            label_count: self.training.learned_label_count(),
            example_count: self.learner().map_or(0, Learner::example_count) as u64,
        };
        let counts = (!self.gate.is_saturated(&self.plan)).then_some(counts);
        let publication =
            self.publisher.publish(&self.plan, predictor, source, counts, &mut self.devices);
        if publication.is_discontinuous {
            self.forecaster.reset(publication.version);
        }
        publication.version
    }

    fn flush_downlinks(&mut self, now: Duration) {
        let Fusion { plan, publisher, gate, auditor, .. } = self;
        let messages = self.devices.poll_transmit(
            plan,
            now,
            |id| publisher.build_branch(plan, id, !gate.is_saturated(plan)),
            |usage| gate.compute_parameters(plan, auditor.threshold_factor(), usage),
        );
        self.actions.extend(messages.into_iter().map(|(name, bytes)| Action::Send(name, bytes)));
    }

    /// Returns the fleet time at which [`Event::Tick`] is next needed.
    pub fn poll_timeout(&self) -> Option<Duration> {
        self.frames.poll_timeout(&self.plan, self.gate.holds_slices(&self.plan))
    }

    /// Adds `count` to the drop counter of `reason`.
    pub fn record_drops(&mut self, reason: &str, count: u64) {
        if count > 0 {
            *self.drop_counts.entry(reason.to_owned()).or_default() += count;
        }
    }

    /// Registers a device unless `name` is already active. A retired device with the same name and
    /// `features` gets its previous id back, with its branch of the model.
    pub fn enroll_device(&mut self, name: &Name, features: Vec<String>) -> DeviceId {
        self.devices.enroll(name, features)
    }

    /// Stops waiting for the device `name`. The model keeps its branch, and treats it as absent.
    pub fn retire_device(&mut self, name: &Name) {
        self.devices.retire(name);
    }

    /// Returns the model to [install](Self::install_model) again, if `alarms` or the policy has
    /// changed since weights were last pushed. Both determine the branch that a device runs.
    pub fn find_model_to_republish(&self) -> Option<Model> {
        self.publisher.find_model_to_republish(&self.plan)
    }
}
