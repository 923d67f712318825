//! Tracks which of a device's frames are stored, and when to acknowledge them.

use std::collections::BTreeSet;
use std::time::Duration;

use reticent_protocol::{Frame, RoundTiming};

/// The maximum size of `out_of_order`. The device retransmits the frames beyond it.
const MAX_OUT_OF_ORDER: usize = 4_096;

/// Computes cumulative, delayed acknowledgements.
#[derive(Debug, Default)]
pub struct AckTracker {
    /// Every frame with a lower sequence number is stored, or has left the device's outbox.
    next_sequence: u64,
    /// The sequence numbers of stored frames that follow a gap.
    out_of_order: BTreeSet<u64>,
    /// When an acknowledgement must be sent, even in a message of its own.
    deadline: Option<Duration>,
}

impl AckTracker {
    /// Records that `frame` is stored. A retransmission is acknowledged immediately.
    pub fn record_frame(&mut self, timing: &RoundTiming, now: Duration, frame: &Frame) {
        self.next_sequence = self.next_sequence.max(frame.sequence.saturating_sub(frame.backlog));
        self.out_of_order.insert(frame.sequence);
        while let Some(&first) = self.out_of_order.first()
            && first <= self.next_sequence
        {
            self.next_sequence = self.next_sequence.max(first.saturating_add(1));
            self.out_of_order.pop_first();
        }
        if self.out_of_order.len() > MAX_OUT_OF_ORDER {
            self.out_of_order.pop_last();
        }
        let deadline = if frame.is_retransmission { now } else { now + timing.max_ack_delay() };
        self.deadline = Some(self.deadline.map_or(deadline, |earlier| earlier.min(deadline)));
    }

    pub fn is_due(&self, now: Duration) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now)
    }

    /// Returns the first unacknowledged sequence number, if a frame has arrived since the last call.
    pub fn take_ack(&mut self) -> Option<u64> {
        self.deadline.take().map(|_| self.next_sequence)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::{INSTANCE, build_plan, build_report, seconds};

    fn record(acks: &mut AckTracker, sequence: u64, backlog: u64, is_retransmission: bool) {
        let body = build_report(0..10);
        let frame = Frame { instance: INSTANCE, sequence, backlog, is_retransmission, body };
        acks.record_frame(&build_plan().timing, Duration::ZERO, &frame);
    }

    #[test]
    fn ack_stops_at_gap_until_it_is_filled() {
        let mut acks = AckTracker::default();
        record(&mut acks, 0, 0, false);
        record(&mut acks, 2, 2, false);
        assert!(!acks.is_due(seconds(199)) && acks.is_due(seconds(200)));
        assert_eq!((acks.take_ack(), acks.take_ack()), (Some(1), None));
        record(&mut acks, 1, 0, true);
        assert!(acks.is_due(Duration::ZERO));
        assert_eq!(acks.take_ack(), Some(3));
    }

    #[test]
    fn ack_skips_frames_that_left_the_outbox() {
        let mut acks = AckTracker::default();
        record(&mut acks, 7, 0, false);
        assert_eq!(acks.take_ack(), Some(8));
    }
}
