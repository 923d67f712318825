//! Transmits stored frames, and retransmits them until they are acknowledged.
//!
//! A new frame is sent immediately. A backlog is sent through a small window, so that it does not
//! delay live rounds.

use std::ops::Range;
use std::time::Duration;

use reticent_protocol::{Frame, FrameBody, InstanceId, RoundTiming};

use crate::store::Store;

/// The maximum number of unacknowledged retransmissions.
const WINDOW_FRAMES: u64 = 16;
/// This many values fit in one MQTT packet in every encoding.
const MAX_FRAME_VALUES: usize = 128 << 10;

/// Doubles `timeout` for each failed attempt, up to a factor of 8. The link may be congested, and
/// more retransmissions would add to that.
pub fn apply_backoff(timeout: Duration, attempt_count: u32) -> Duration {
    timeout * (1 << attempt_count.min(3))
}

/// The transmission state of the frames in a [`Store`].
#[derive(Debug)]
pub struct Outbox {
    instance: InstanceId,
    /// The frames that await their first transmission, with their sequence numbers.
    unsent: Vec<(u64, FrameBody)>,
    /// The sequence numbers that await retransmission.
    backlog: Range<u64>,
    /// The start of the acknowledgement timeout. `None` while the outbox is empty.
    waiting_since: Option<Duration>,
    /// The number of timeouts since the last acknowledgement.
    timeout_count: u32,
}

impl Outbox {
    pub fn new(instance: InstanceId) -> Self {
        let (unsent, backlog) = (Vec::new(), 0..0);
        Outbox { instance, unsent, backlog, waiting_since: None, timeout_count: 0 }
    }

    /// Stores `body`, split into several frames if it exceeds [`MAX_FRAME_VALUES`].
    pub fn enqueue_frame(&mut self, mut body: FrameBody, store: &mut impl Store) {
        let width = body.slices.first().map_or(1, |(_, slice)| slice.width());
        let max_slices = (MAX_FRAME_VALUES / width).max(1);
        while body.slices.len() > max_slices {
            let slices = Vec::from_iter(body.slices.drain(..max_slices));
            let (mut part, next_round) =
                (FrameBody { slices, ..FrameBody::default() }, body.slices[0].0);
            (part.version, part.last_round) = (body.version, part.slices[max_slices - 1].0);
            if body.flags.holds_slices {
                // A held slice means nothing without the rounds that it stands for.
                let round_count = next_round.since(body.first_round()) as usize;
                part.verdicts = body.verdicts.drain(..round_count).collect();
                (part.flags.holds_slices, part.last_round) =
                    (true, next_round.saturating_add_signed(-1));
            }
            self.enqueue_frame(part, store);
        }
        self.unsent.push((store.append_frame(&body), body));
    }

    /// Cancels the first transmission of new frames. They remain in the store.
    pub fn defer_unsent(&mut self) {
        self.unsent.clear();
    }

    /// Schedules every stored frame for retransmission.
    pub fn retransmit_all(&mut self, now: Duration, store: &impl Store) {
        self.defer_unsent();
        self.backlog = store.outbox_range();
        self.waiting_since = Some(now);
    }

    /// Deletes every stored frame, and returns their count.
    pub fn clear_frames(&mut self, store: &mut impl Store) -> u64 {
        let stored = store.outbox_range();
        store.delete_frames_before(stored.end);
        self.defer_unsent();
        stored.end - stored.start
    }

    /// Deletes the frames before sequence number `end`, if this run is the addressed `instance`.
    pub fn handle_ack(
        &mut self,
        now: Duration,
        instance: InstanceId,
        end: u64,
        store: &mut impl Store,
    ) {
        if instance == self.instance && end > store.outbox_range().start {
            store.delete_frames_before(end);
            (self.waiting_since, self.timeout_count) = (Some(now), 0);
        }
    }

    /// Returns the frames that were enqueued since the last call.
    pub fn poll_unsent(&mut self, store: &impl Store) -> Vec<Frame> {
        let unsent = std::mem::take(&mut self.unsent).into_iter();
        unsent.map(|(sequence, body)| self.build_frame(sequence, body, store)).collect()
    }

    /// Returns the retransmissions that are due and fit in the window.
    pub fn poll_retransmissions(
        &mut self,
        now: Duration,
        timing: &RoundTiming,
        store: &impl Store,
    ) -> Vec<Frame> {
        let stored = store.outbox_range();
        let mut since = self.waiting_since.unwrap_or(now);
        if now >= since + apply_backoff(2 * timing.max_ack_delay(), self.timeout_count) {
            (since, self.backlog) = (now, stored.clone());
            self.timeout_count = self.timeout_count.saturating_add(1);
        }
        self.waiting_since = (!stored.is_empty()).then_some(since);
        let window_end = stored.start + WINDOW_FRAMES;
        let due = self.backlog.start.max(stored.start)..self.backlog.end.min(window_end);
        self.backlog.start = due.start.max(due.end);
        let load_frame = |sequence| {
            let frame = self.build_frame(sequence, store.load_frame(sequence)?, store);
            Some(Frame { is_retransmission: true, ..frame })
        };
        due.filter_map(load_frame).collect()
    }

    fn build_frame(&self, sequence: u64, body: FrameBody, store: &impl Store) -> Frame {
        let backlog = sequence.saturating_sub(store.outbox_range().start);
        Frame { instance: self.instance, sequence, backlog, is_retransmission: false, body }
    }
}

#[cfg(test)]
mod tests {
    use reticent_protocol::Round;

    use super::*;
    use crate::store::MemoryStore;

    const INSTANCE: InstanceId = InstanceId([1; 4]);
    const TIMING: RoundTiming =
        RoundTiming { period: Duration::from_secs(1), frame_rounds: 1, heartbeat_rounds: 30 };

    fn build_backlog(frame_count: u64) -> (Outbox, MemoryStore) {
        let (mut outbox, mut store) = (Outbox::new(INSTANCE), MemoryStore::default());
        for last_round in Round(0).until(Round(frame_count)) {
            let body = FrameBody {
                version: None,
                last_round,
                flags: Default::default(),
                verdicts: vec![],
                slices: vec![],
            };
            outbox.enqueue_frame(body, &mut store);
        }
        outbox.retransmit_all(Duration::ZERO, &store);
        (outbox, store)
    }

    fn poll_sequences(outbox: &mut Outbox, second: u64, store: &MemoryStore) -> Vec<u64> {
        let frames = outbox.poll_retransmissions(Duration::from_secs(second), &TIMING, store);
        frames.iter().map(|frame| frame.sequence).collect()
    }

    #[test]
    fn ack_advances_window() {
        let (mut outbox, mut store) = build_backlog(40);
        assert_eq!(poll_sequences(&mut outbox, 0, &store), Vec::from_iter(0..16));
        outbox.handle_ack(Duration::ZERO, InstanceId([2; 4]), 10, &mut store);
        assert_eq!(poll_sequences(&mut outbox, 0, &store), [0; 0]);
        outbox.handle_ack(Duration::ZERO, INSTANCE, 3, &mut store);
        assert_eq!(poll_sequences(&mut outbox, 0, &store), [16, 17, 18]);
    }

    #[test]
    fn retransmission_backs_off() {
        let (mut outbox, store) = build_backlog(1);
        let sent_at =
            (0..10_000).filter(|&second| !poll_sequences(&mut outbox, second, &store).is_empty());
        assert_eq!(Vec::from_iter(sent_at), [0, 400, 1_200, 2_800, 6_000, 9_200]);
    }
}
