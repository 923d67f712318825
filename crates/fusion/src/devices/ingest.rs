//! Stores the verdicts and slices of one uplink frame.

use std::ops::Range;
use std::sync::Arc;

use reticent_model::{Branch, DeviceId, Evidence, is_coin_round, verdict};
use reticent_protocol::{FrameBody, RandomSampling, Round, Slice, Verdict};
use tracing::warn;

use crate::archive::Archive;
use crate::devices::device::Device;
use crate::devices::session::ReportSummary;
use crate::plan::{Plan, PushSchedule, SliceReason};
use crate::prediction::PublishedModel;

/// What a frame added to the archive. A duplicate frame adds nothing.
#[derive(Debug, Default)]
pub struct StoredFrame {
    /// The rounds that got a verdict or a held slice, and had no evidence from this device before.
    pub reported_rounds: Vec<Round>,
    /// The rounds whose slice from this device has changed.
    pub slice_rounds: Vec<Round>,
    /// The slices that could not be decoded.
    pub unreadable_count: u64,
}

/// A frame, and the context in which it is interpreted.
pub struct Ingest<'a> {
    pub plan: &'a Plan,
    pub model: Option<&'a PublishedModel>,
    /// The first round that has not been predicted.
    pub open_round: Round,
    pub id: DeviceId,
    pub body: &'a FrameBody,
}

impl Ingest<'_> {
    /// Writes the frame to `archive`, and updates the accounts of its sender `device`.
    pub fn store(&self, device: &mut Device, archive: &mut impl Archive) -> StoredFrame {
        let (body, mut stored) = (self.body, StoredFrame::default());
        let report = if body.flags.holds_slices {
            self.store_held_slices(device, archive, &mut stored)
        } else {
            self.store_verdicts(archive, &mut stored);
            self.store_slices(device, archive, &mut stored);
            let verdict = body.verdicts.last().copied().flatten().map(verdict::to_implicit);
            let implied = Evidence { verdict, ..Evidence::default() };
            ReportSummary { first_round: body.first_round(), implied }
        };
        if body.verdicts.is_empty() {
            device.recalls.finish_recall(body.last_round);
        } else if let Some(session) = &mut device.session {
            session.record_report(body.last_round, report, self.open_round);
        }
        stored
    }

    fn store_verdicts(&self, archive: &mut impl Archive, stored: &mut StoredFrame) {
        let Ingest { id, body, .. } = *self;
        let rounds = body.first_round().until(body.last_round + 1).zip(&body.verdicts);
        for (round, &verdict) in rounds.filter(|(_, verdict)| verdict.is_some()) {
            let existing = archive.load_device_evidence(round, id);
            if existing.is_empty() {
                stored.reported_rounds.push(round);
            }
            // The device has stopped holding, so a slice that was held for this round is stale.
            let slice = existing.measured_slice().cloned();
            archive.save_evidence(round, id, &Evidence { slice, verdict, held_since: None });
        }
    }

    /// Stores the measured slices of a fixed frame or of a recall reply.
    fn store_slices(
        &self,
        device: &mut Device,
        archive: &mut impl Archive,
        stored: &mut StoredFrame,
    ) {
        let Ingest { id, body, .. } = *self;
        for &(round, ref slice) in &body.slices {
            let existing = archive.load_device_evidence(round, id);
            if existing.measured_slice().is_some() {
                continue;
            }
            let Some(values) = self.decode_slice(device, round, slice, stored) else { continue };
            // The verdict of a held slice was computed from that slice.
            let verdict = existing.verdict.filter(|_| existing.slice.is_none());
            let recall_reason = device.recalls.remove(round);
            // A recalled slice is old, so it is no evidence of the sensor's current state.
            if body.verdicts.is_empty() {
                device.count_slice(recall_reason.unwrap_or(SliceReason::Spare));
            } else {
                device.count_slice(self.infer_send_reason(round, verdict));
                self.check_current_slice(device, round, &values, verdict);
            }
            archive.save_evidence(round, id, &Evidence { verdict, ..Evidence::from_slice(values) });
            stored.slice_rounds.push(round);
        }
    }

    /// Stores each slice of a report for all the rounds that it stands for.
    fn store_held_slices(
        &self,
        device: &mut Device,
        archive: &mut impl Archive,
        stored: &mut StoredFrame,
    ) -> ReportSummary {
        let (body, report_end) = (self.body, self.body.last_round + 1);
        let session = device.session.as_ref();
        let previous = session.and_then(|session| session.find_implied(body.first_round()));
        let is_newest =
            session.is_some_and(|session| report_end >= session.first_unreported_round());
        let mut implied = previous.cloned().unwrap_or_default();
        let ends = body.slices.iter().skip(1).map(|&(round, _)| round).chain([report_end]);
        for (&(start, ref slice), end) in body.slices.iter().zip(ends) {
            let Some(values) = self.decode_slice(device, start, slice, stored) else { continue };
            let has_reading = values.iter().any(|value| !value.is_nan());
            let slice = has_reading.then(|| values.clone());
            implied = Evidence { slice, verdict: None, held_since: Some(start) };
            let rounds = start.max(body.first_round())..end;
            if self.store_segment(rounds.clone(), &implied, archive, stored) && has_reading {
                let branch = self.find_branch();
                if is_newest {
                    device.health.record_held_slice(rounds, &values, body.flags.is_stuck, branch);
                }
                device.count_slice(match branch {
                    _ if body.flags.is_alarm && start == body.last_round => SliceReason::Alarm,
                    Some(branch) if branch.is_outlier(&values) => SliceReason::Unfamiliar,
                    _ => SliceReason::Gate,
                });
            }
        }
        // A late report also corrects the silent rounds after it that have already closed.
        let hold_end = report_end + self.plan.timing.max_silent_rounds();
        if implied.held_since.is_some() {
            let first_round = if body.slices.is_empty() { body.first_round() } else { report_end };
            self.overwrite_older(
                first_round..hold_end.min(self.open_round),
                &implied,
                archive,
                stored,
            );
        }
        let first_round = body.slices.first().map_or(report_end, |&(round, _)| round);
        ReportSummary { first_round, implied }
    }

    /// Stores `held` for `rounds`. The mean of a single round is that round's measured slice. Returns
    /// whether anything changed.
    fn store_segment(
        &self,
        rounds: Range<Round>,
        held: &Evidence,
        archive: &mut impl Archive,
        stored: &mut StoredFrame,
    ) -> bool {
        let is_measured = rounds.start + 1 == rounds.end && held.slice.is_some();
        let evidence =
            Evidence { held_since: held.held_since.filter(|_| !is_measured), ..held.clone() };
        let earlier_count = stored.slice_rounds.len();
        self.overwrite_older(rounds, &evidence, archive, stored);
        stored.slice_rounds.len() > earlier_count
    }

    /// Stores `evidence` for `rounds`, up to the first that is held since the same or a later round.
    /// It replaces no measured slice, and a verdict only within the report.
    fn overwrite_older(
        &self,
        rounds: Range<Round>,
        evidence: &Evidence,
        archive: &mut impl Archive,
        stored: &mut StoredFrame,
    ) {
        for round in rounds.start.until(rounds.end) {
            let existing = archive.load_device_evidence(round, self.id);
            match existing.held_since {
                Some(since) if evidence.held_since.is_some_and(|own| own <= since) => return,
                None if existing.slice.is_some() || evidence.is_empty() => continue,
                None if existing.is_empty() => stored.reported_rounds.push(round),
                None if round > self.body.last_round => continue,
                _ => {}
            }
            archive.save_evidence(round, self.id, evidence);
            stored.slice_rounds.push(round);
        }
    }

    fn decode_slice(
        &self,
        device: &Device,
        round: Round,
        slice: &Slice,
        stored: &mut StoredFrame,
    ) -> Option<Arc<[f32]>> {
        let values = device.decode_slice(slice, self.body.version);
        if values.is_none() {
            let (name, width, expected) = (&device.name, slice.width(), device.features.len());
            warn!(event = "dropped", device = %name, round = round.0, "dropped a slice from {name}: it has {width} values (expected {expected}) or an unknown quantiser");
            stored.unreadable_count += 1;
        }
        values
    }

    /// Returns the device's branch of the published model.
    fn find_branch(&self) -> Option<&Branch> {
        self.model?.predictor.model().find_branch(self.id)
    }

    /// Updates the device's health. Also schedules a push if the device reports an outlier that the
    /// published model has since learned.
    fn check_current_slice(
        &self,
        device: &mut Device,
        round: Round,
        values: &Arc<[f32]>,
        verdict: Option<Verdict>,
    ) {
        let branch = self.find_branch();
        device.health.record_slice(round, values, branch);
        if let Some((model, branch)) = self.model.zip(branch)
            && self.plan.capabilities().push_schedule != PushSchedule::FirstModelOnly
            && device.weights.is_behind(self.body.version, model.version)
            && verdict.as_ref().is_some_and(verdict::is_outlier)
            && !branch.is_outlier(values)
        {
            device.weights.mark_stale();
        }
    }

    /// Returns why the device put its slice of `round` in a fixed frame. The frame does not say.
    fn infer_send_reason(&self, round: Round, verdict: Option<Verdict>) -> SliceReason {
        let config = self.plan.device_config();
        let classes = self.model.map_or_default(|model| model.predictor.model().task.classes());
        let is_alarm = |class: u8| {
            classes.get(usize::from(class)).is_some_and(|name| self.plan.is_alarm(name))
        };
        match config.random_sampling {
            RandomSampling::Shared(1.0) => SliceReason::Always,
            _ if config.needs_weights() && self.body.version.is_none() => SliceReason::Always,
            RandomSampling::Independent(_) => SliceReason::Coin,
            RandomSampling::Shared(rate) if is_coin_round(round, rate) => SliceReason::Coin,
            _ if verdict.as_ref().and_then(verdict::get_class).is_some_and(is_alarm) => {
                SliceReason::Alarm
            }
            _ if verdict.as_ref().is_some_and(verdict::is_outlier) => SliceReason::Unfamiliar,
            _ => SliceReason::Gate,
        }
    }
}
