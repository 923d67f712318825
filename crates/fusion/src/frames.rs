//! Decides when rounds close and when their predictions are final.
//!
//! Rounds close when every present device has reported them, or at their deadline: a fixed frame
//! at a time or, while slices are held, a few rounds at a time. They then wait for the replies to
//! their recalls, and are finalised. Evidence that arrives later is used only to train.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use reticent_model::DeviceId;
use reticent_protocol::{FrameBody, MAX_FRAME_ROUNDS, Round};

use crate::devices::DeviceRegistry;
use crate::forecast::RoundInference;
use crate::plan::Plan;
use crate::prediction::PublishedModel;
use crate::snapshot::v1::FramesRecord;

/// Held slices need no grace period for recalls. The oldest open round waits this fraction of it, and
/// then closes with every round whose reports have had the same time, so that they share a commit.
const SLIDING_GRACE: f32 = 0.75;

/// A closed frame that waits for recall replies.
#[derive(Debug)]
pub struct PendingFrame {
    pub rounds: Range<Round>,
    /// The model at the time of closing. It also makes the final predictions.
    pub model: PublishedModel,
    pub inferences: Vec<RoundInference>,
    /// The devices that have not replied to a recall.
    pub awaited_devices: BTreeSet<DeviceId>,
    /// When the frame is finalised without those replies.
    pub deadline: Duration,
}

/// A transition that is due.
#[derive(Debug)]
pub enum FrameStep {
    /// Follow with [`FrameScheduler::await_recalls`] or [`FrameScheduler::advance`].
    Close(Range<Round>),
    /// Follow with [`FrameScheduler::advance`].
    Finalize(PendingFrame),
}

#[derive(Debug, Default)]
pub struct FrameScheduler {
    /// The first unpublished round. `None` until the first report.
    next_round: Option<Round>,
    first_uncredited_round: Round,
    pending: Option<PendingFrame>,
    /// The rounds before which an alarm ends a frame early, each with the time from which the other
    /// devices can report up to it.
    splits: BTreeMap<Round, Duration>,
    /// The device index at which the search for a missing report resumes. The search runs after
    /// every message, so restarting at 0 would be quadratic in the fleet size.
    search_start: usize,
}

impl FrameScheduler {
    pub fn restore(FramesRecord { next_round, first_uncredited_round }: FramesRecord) -> Self {
        FrameScheduler { next_round, first_uncredited_round, ..Self::default() }
    }

    pub fn snapshot(&self) -> FramesRecord {
        FramesRecord {
            next_round: self.next_round,
            first_uncredited_round: self.first_uncredited_round,
        }
    }

    pub fn next_round(&self) -> Option<Round> {
        self.next_round
    }

    /// Whether `round` can no longer be predicted, so that its label may be used.
    pub fn is_past(&self, round: Round) -> bool {
        self.next_round.is_some_and(|next_round| round < next_round)
    }

    /// Records the report `body`. The fleet's first report opens the first frame,
    /// and the rounds before that frame are returned.
    pub fn handle_report(
        &mut self,
        plan: &Plan,
        now: Duration,
        body: &FrameBody,
        devices: &mut DeviceRegistry,
    ) -> Option<Range<Round>> {
        let (timing, last_round) = (&plan.timing, body.last_round);
        let skipped = self.next_round.is_none().then(|| {
            // A backlog is too old to be predicted.
            let oldest = find_oldest_open_round(plan, now, plan.grace);
            self.open_frame(Round(0)..timing.frame_of(body.first_round().max(oldest)).start)
        });
        let split = last_round + 1;
        if body.flags.is_alarm && !self.is_closed(last_round) && !self.splits.contains_key(&split) {
            self.splits.insert(split, now.max(timing.start_of(split)));
            devices.request_flush(last_round);
        }
        skipped
    }

    /// Records that device `id` has replied to the recall that ended at `last_round`.
    pub fn handle_recall_reply(&mut self, id: DeviceId, last_round: Round) {
        if let Some(frame) = &mut self.pending
            && frame.inferences.iter().any(|inference| inference.round == last_round)
        {
            frame.awaited_devices.remove(&id);
        }
    }

    /// Returns the next transition that is due at `now`. While the coordinator `holds_slices`, each
    /// round has its own deadline.
    pub fn poll_frame(
        &mut self,
        plan: &Plan,
        now: Duration,
        devices: &DeviceRegistry,
        holds_slices: bool,
    ) -> Option<FrameStep> {
        if self.pending.is_some() {
            let is_due = |frame: &mut PendingFrame| {
                frame.awaited_devices.is_empty() || now >= frame.deadline
            };
            return self.pending.take_if(is_due).map(FrameStep::Finalize);
        }
        let start = self.next_round?;
        let frame_end = plan.timing.frame_of(start).end;
        let (min_end, max_end) = match self.splits.keys().next() {
            _ if holds_slices => (start + 1, start + MAX_FRAME_ROUNDS.into()),
            Some(&split) if split < frame_end => (split, split),
            _ => (frame_end, frame_end),
        };
        let reported_end =
            devices.find_reported_end(&plan.timing, now, Round(min_end.0 - 1), self.search_start);
        self.search_start = reported_end.err().map_or(0, |id| id.0);
        let overdue_end =
            (now >= self.compute_close_deadline(plan, start, holds_slices)).then(|| {
                let splits = self.splits.iter().filter(|&(_, &time)| now >= time + plan.grace);
                let sliding_end =
                    find_oldest_open_round(plan, now, plan.grace.mul_f32(SLIDING_GRACE));
                splits.map(|(&split, _)| split).fold(min_end.max(sliding_end), Round::max)
            });
        let end = reported_end.ok().flatten().max(overdue_end)?;
        Some(FrameStep::Close(start..end.min(max_end)))
    }

    /// Returns when the next transition is due if no message arrives.
    pub fn poll_timeout(&self, plan: &Plan, holds_slices: bool) -> Option<Duration> {
        match &self.pending {
            Some(frame) => Some(frame.deadline),
            None => {
                self.next_round.map(|start| self.compute_close_deadline(plan, start, holds_slices))
            }
        }
    }

    /// Returns how many of `rounds` have not yet been counted, and marks them credited. A frame
    /// that was pending at a crash closes a second time.
    pub fn take_uncredited_rounds(&mut self, rounds: &Range<Round>) -> u64 {
        let round_count = rounds.end.since(rounds.start.max(self.first_uncredited_round));
        self.first_uncredited_round = rounds.end.max(self.first_uncredited_round);
        round_count
    }

    /// Returns the deadline for recall replies, for `rounds` that close at `now`. The parts of a
    /// split frame wait in sequence, and none waits longer than the whole frame would.
    pub fn compute_recall_deadline(plan: &Plan, now: Duration, rounds: &Range<Round>) -> Duration {
        now.min(compute_frame_end(plan, rounds.start) + plan.grace) + plan.grace
    }

    pub fn await_recalls(&mut self, frame: PendingFrame) {
        self.pending = Some(frame);
    }

    /// Opens the frame after `rounds`, and returns the rounds that have become past. After downtime
    /// or a clock step, frames that no device can still report in time are skipped.
    pub fn advance(&mut self, plan: &Plan, now: Duration, rounds: Range<Round>) -> Range<Round> {
        let timing = &plan.timing;
        let current = timing.round_at(now.saturating_sub(plan.grace));
        let oldest = Round(current.0.saturating_sub(timing.max_silent_rounds()));
        self.open_frame(rounds.start..rounds.end.max(timing.frame_of(oldest).start))
    }

    /// Opens the frame that follows `past_rounds`, which it returns.
    fn open_frame(&mut self, past_rounds: Range<Round>) -> Range<Round> {
        (self.next_round, self.search_start) = (Some(past_rounds.end), 0);
        self.splits.retain(|&split, _| split > past_rounds.end);
        past_rounds
    }

    /// Whether `round` is past or belongs to the pending frame.
    fn is_closed(&self, round: Round) -> bool {
        self.is_past(round) || self.pending.as_ref().is_some_and(|frame| round < frame.rounds.end)
    }

    fn compute_close_deadline(&self, plan: &Plan, start: Round, holds_slices: bool) -> Duration {
        let end = match holds_slices {
            true => {
                plan.timing.start_of(start + plan.timing.frame_rounds.into())
                    + plan.grace.mul_f32(SLIDING_GRACE)
                    - plan.close_lead
            }
            false => compute_frame_end(plan, start),
        };
        self.splits.values().next().map_or(end, |&split_time| split_time.min(end)) + plan.grace
    }
}

/// Returns the first round that a device can still report at `now`, if it may be `grace` late.
fn find_oldest_open_round(plan: &Plan, now: Duration, grace: Duration) -> Round {
    let current = plan.timing.round_at(now.saturating_sub(grace));
    (current + 1).saturating_add_signed(-i64::from(plan.timing.frame_rounds))
}

/// Returns the end time of the unsplit frame that contains `round`.
fn compute_frame_end(plan: &Plan, round: Round) -> Duration {
    plan.timing.start_of(plan.timing.frame_of(round).end)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::archive::MemoryArchive;
    use crate::devices::Ingest;
    use crate::test_support::{build_plan, build_report, connect_devices, seconds};

    /// Delivers the report of `rounds` from the device at `index`, at their end. A report of less
    /// than a frame is an alarm.
    fn report_rounds(
        frames: &mut FrameScheduler,
        devices: &mut DeviceRegistry,
        index: usize,
        rounds: Range<u64>,
    ) {
        let (plan, now, mut body) =
            (&build_plan(), seconds(rounds.end), build_report(rounds.clone()));
        body.flags.is_alarm = rounds.end - rounds.start < 10;
        frames.handle_report(plan, now, &body, devices);
        let (open_round, id) = (Round(0), DeviceId(index));
        let ingest = Ingest { plan, model: None, open_round, id, body: &body };
        devices.store_frame(&ingest, &mut MemoryArchive::new(10));
    }

    /// Two present devices, of which the first has reported `rounds`.
    fn start_fleet(rounds: Range<u64>) -> (Plan, FrameScheduler, DeviceRegistry) {
        let (plan, mut frames) = (build_plan(), FrameScheduler::default());
        let mut devices = connect_devices(&plan, 2);
        report_rounds(&mut frames, &mut devices, 0, rounds);
        (plan, frames, devices)
    }

    fn closed_rounds(step: Option<FrameStep>) -> Option<Range<u64>> {
        let FrameStep::Close(rounds) = step? else { panic!("expected FrameStep::Close") };
        Some(rounds.start.0..rounds.end.0)
    }

    #[test]
    fn frame_closes_when_all_devices_have_reported() {
        let (plan, mut frames, mut devices) = start_fleet(0..10);
        assert_eq!(closed_rounds(frames.poll_frame(&plan, seconds(10), &devices, false)), None);
        report_rounds(&mut frames, &mut devices, 1, 0..10);
        assert_eq!(
            closed_rounds(frames.poll_frame(&plan, seconds(10), &devices, false)),
            Some(0..10)
        );
    }

    #[test]
    fn frame_closes_at_deadline_without_missing_report() {
        let (plan, mut frames, devices) = start_fleet(0..10);
        assert_eq!(frames.poll_timeout(&plan, false), Some(seconds(11)));
        assert_eq!(
            closed_rounds(frames.poll_frame(&plan, seconds(11), &devices, false)),
            Some(0..10)
        );
    }

    #[test]
    fn early_report_splits_frame() {
        let (plan, mut frames, devices) = start_fleet(0..4);
        assert_eq!(
            closed_rounds(frames.poll_frame(&plan, seconds(5), &devices, false)),
            Some(0..4)
        );
        frames.advance(&plan, seconds(5), Round(0)..Round(4));
        assert_eq!(
            closed_rounds(frames.poll_frame(&plan, seconds(11), &devices, false)),
            Some(4..10)
        );
    }

    #[test]
    fn sliding_rounds_close_at_their_deadline_or_when_all_devices_have_reported() {
        let (plan, mut frames, mut devices) = start_fleet(0..10);
        let deadline = frames.poll_timeout(&plan, true).unwrap();
        assert_eq!(deadline, Duration::from_millis(11_750));
        assert_eq!(closed_rounds(frames.poll_frame(&plan, deadline, &devices, true)), Some(0..2));
        frames.advance(&plan, deadline, Round(0)..Round(2));
        assert_eq!(frames.poll_timeout(&plan, true), Some(deadline + seconds(2)));
        report_rounds(&mut frames, &mut devices, 1, 2..12);
        assert_eq!(
            closed_rounds(frames.poll_frame(&plan, seconds(12), &devices, true)),
            Some(2..10)
        );
    }

    #[test]
    fn advance_skips_overdue_frames() {
        let (plan, mut frames, _) = start_fleet(0..10);
        let past_rounds = frames.advance(&plan, seconds(1_001), Round(0)..Round(10));
        assert_eq!(past_rounds, Round(0)..Round(970));
    }

    #[test]
    fn rounds_are_credited_once() {
        let mut frames = FrameScheduler::default();
        assert_eq!(frames.take_uncredited_rounds(&(Round(0)..Round(4))), 4);
        assert_eq!(frames.take_uncredited_rounds(&(Round(0)..Round(10))), 6);
    }
}
