//! Keeps a device on the fleet clock.
//!
//! The device requests the time as in SNTP, and follows every forward step. It does not follow a
//! reply that is earlier than its own lower bound on the fleet time: it sends that bound as a
//! [`ClockClaim`], so that a coordinator which restarted in the past moves forward instead. Only a
//! [`Command::FinalClock`](reticent_protocol::Command::FinalClock) sets the device further back,
//! and then the stored rounds are renumbered. Nothing is deleted.

mod offset;
mod unsynced;

use std::time::Duration;

use reticent_protocol::{ClockClaim, Round, RoundTiming};
use tracing::{info, warn};

pub use self::offset::Offset;
use self::unsynced::UnsyncedRanges;
pub use self::unsynced::{Renumbering, Shift};
use crate::snapshot::v1::{OffsetRecord, UnsyncedRangeRecord};

/// The interval between time requests. A crystal drifts by up to 60 ms in ten minutes, but with long
/// rounds such frequent requests would dominate the traffic.
const REFRESH_ROUNDS: u32 = 600;
const MIN_REFRESH_INTERVAL: Duration = Duration::from_mins(10);
const MAX_REFRESH_INTERVAL: Duration = Duration::from_hours(1);
/// A slower reply was queued on the way, and is too imprecise to set the clock.
const MAX_ROUND_TRIP: Duration = Duration::from_secs(5);
/// The maximum relative drift of two crystals.
const MAX_DRIFT: f64 = 200e-6;
/// A smaller correction is not logged.
const MIN_LOGGED_STEP: Duration = Duration::from_millis(500);
/// If the next round is further ahead of a final reply, the history is renumbered. Otherwise the
/// device pauses until that round.
const MAX_PAUSE: Duration = Duration::from_hours(1);

/// The coordinator's reply to a time request.
#[derive(Clone, Copy, Debug)]
pub struct TimeReply {
    /// The device clock when the request was sent.
    pub request_time: Duration,
    pub fleet_time: Duration,
    /// Whether this answers a [`ClockClaim`].
    pub is_final: bool,
}

/// The effect of a [`TimeReply`].
#[derive(Debug, PartialEq)]
pub enum SyncOutcome {
    /// The reply was unsolicited or too slow.
    Ignored,
    /// The reply is too early, and the claim must be sent.
    Disputed(ClockClaim),
    /// The offset is updated.
    Synchronized(Renumbering),
}

/// The offset to the fleet clock, the requests that maintain it, and the unsynchronised rounds.
#[derive(Debug)]
pub struct ClockSync {
    /// If synchronised, its readings are those of the last precise reply.
    offset: Offset,
    /// A bound on the error of `offset` at that reply.
    max_error: Duration,
    unsynced_ranges: UnsyncedRanges,
    /// The time of the oldest unanswered request. A reply to an earlier one is stale, or is
    /// addressed to another client with this device's name.
    pending_since: Option<Duration>,
    next_request_at: Duration,
    is_disputed: bool,
}

impl ClockSync {
    pub fn restore(
        OffsetRecord { device_time, fleet_time }: OffsetRecord,
        unsynced_ranges: impl IntoIterator<Item = UnsyncedRangeRecord>,
    ) -> Self {
        ClockSync {
            offset: Offset { device_time, fleet_time },
            max_error: MAX_ROUND_TRIP,
            unsynced_ranges: UnsyncedRanges::restore(unsynced_ranges),
            pending_since: None,
            next_request_at: Duration::ZERO,
            is_disputed: false,
        }
    }

    /// Returns the offset, and the unsynchronised ranges in ascending order.
    pub fn snapshot(&self) -> (OffsetRecord, &[UnsyncedRangeRecord]) {
        let Offset { device_time, fleet_time } = self.offset;
        (OffsetRecord { device_time, fleet_time }, self.unsynced_ranges.records())
    }

    pub fn offset(&self) -> Offset {
        self.offset
    }

    /// Whether the round numbers in use are final, and agreed with the coordinator.
    pub fn is_synchronized(&self) -> bool {
        self.unsynced_ranges.is_empty() && !self.is_disputed
    }

    pub fn is_request_due(&self, now: Duration) -> bool {
        self.next_request_at <= now
    }

    /// Records a time request, and schedules its retransmission.
    pub fn record_request(&mut self, now: Duration) {
        self.pending_since.get_or_insert(now);
        self.next_request_at = now + 2 * MAX_ROUND_TRIP;
    }

    /// Starts an unsynchronised range, and returns its first round. The stored offset remains the
    /// estimate, which is correct with a real-time clock, unless it would reuse a round.
    pub fn handle_reboot(
        &mut self,
        now: Duration,
        timing: &RoundTiming,
        next_round: Round,
        next_sequence: u64,
    ) -> Round {
        let previous_end = self.unsynced_ranges.pop_unused(next_round);
        let fleet_time = self.offset.fleet_time(now).max(timing.start_of(previous_end));
        self.offset = Offset { device_time: now, fleet_time };
        // The current round is skipped, because rounding the shift could move it onto a used one.
        let first_round = timing.round_at(fleet_time) + 1;
        self.unsynced_ranges.push_range(previous_end, first_round, next_sequence);
        first_round
    }

    /// Applies `reply`. `timing` is `None` until the device is first accepted.
    pub fn handle_reply(
        &mut self,
        now: Duration,
        reply: TimeReply,
        timing: Option<RoundTiming>,
        next_round: Round,
    ) -> SyncOutcome {
        let Some(offset) = self.estimate_offset(now, &reply) else { return SyncOutcome::Ignored };
        if let Some(timing) = timing.filter(|_| !reply.is_final)
            && reply.fleet_time < self.compute_lower_bound(reply.request_time, &timing)
        {
            self.is_disputed = true;
            self.record_request(now);
            return SyncOutcome::Disputed(self.build_claim(now, &timing));
        }
        let step = self.offset.skew() - offset.skew();
        if step.abs() > MIN_LOGGED_STEP.as_secs_f64() {
            let skew = offset.skew();
            info!(event = "clock_set", step, skew, "adjusted the fleet time by {step:+.1} s");
        }
        if offset != self.offset {
            (self.offset, self.max_error) = (offset, now - reply.request_time);
        }
        let interval = timing.map_or_default(|timing| timing.period.saturating_mul(REFRESH_ROUNDS));
        self.next_request_at = now + interval.clamp(MIN_REFRESH_INTERVAL, MAX_REFRESH_INTERVAL);
        (self.pending_since, self.is_disputed) = (None, false);
        let ranges = std::mem::take(&mut self.unsynced_ranges);
        let Some(timing) = timing else {
            return SyncOutcome::Synchronized(Renumbering { shifts: Vec::new(), next_round });
        };
        if let [_, .., last] = ranges.records() {
            let boots = ranges.records().len() - 1;
            warn!(
                event = "time_estimated",
                boots,
                round = last.previous_end.0,
                "the times of {boots} earlier boots are estimates: they were never synchronised"
            );
        }
        let round_count = (step / timing.period.as_secs_f64()).round() as i64;
        let mut renumbering = ranges.resolve(round_count, next_round);
        self.rewind_history(now, &timing, &mut renumbering);
        SyncOutcome::Synchronized(renumbering)
    }

    /// The coordinator read its clock at some point of the round trip. An offset that is consistent
    /// with that keeps its value, so an accurate clock stays exact. Otherwise the midpoint is used.
    fn estimate_offset(&self, now: Duration, reply: &TimeReply) -> Option<Offset> {
        let TimeReply { request_time, fleet_time, .. } = *reply;
        self.pending_since.filter(|&since| since <= request_time)?;
        let round_trip = now.checked_sub(request_time)?;
        let device_time = self.offset.device_time(fleet_time);
        let is_consistent = (self.offset.fleet_time(request_time)..=self.offset.fleet_time(now))
            .contains(&fleet_time);
        match (is_consistent, round_trip <= MAX_ROUND_TRIP) {
            (true, true) => Some(Offset { device_time, fleet_time }),
            (true, false) => Some(self.offset),
            (false, true) => {
                Some(Offset { device_time: request_time + round_trip / 2, fleet_time })
            }
            (false, false) => None,
        }
    }

    /// The fleet time at `device_time` if the device was never powered off.
    fn compute_time_without_downtime(
        &self,
        device_time: Duration,
        timing: &RoundTiming,
    ) -> Duration {
        let downtime = timing.start_of(Round(self.unsynced_ranges.count_skipped_rounds()));
        self.offset.fleet_time(device_time).saturating_sub(downtime)
    }

    fn compute_lower_bound(&self, device_time: Duration, timing: &RoundTiming) -> Duration {
        let drift = device_time.saturating_sub(self.offset.device_time).mul_f64(MAX_DRIFT);
        let tolerance = self.max_error + drift + MIN_LOGGED_STEP;
        self.compute_time_without_downtime(device_time, timing).saturating_sub(tolerance)
    }

    fn build_claim(&self, now: Duration, timing: &RoundTiming) -> ClockClaim {
        ClockClaim {
            device_time: now,
            fleet_time: self.compute_time_without_downtime(now, timing),
            synchronized_at: self.unsynced_ranges.is_empty().then_some(self.offset.fleet_time),
        }
    }

    /// If the next round is far in the future, appends a shift that makes it the current round.
    fn rewind_history(&self, now: Duration, timing: &RoundTiming, renumbering: &mut Renumbering) {
        let fleet_time = self.offset.fleet_time(now);
        let (end, current) = (renumbering.next_round, timing.round_at(fleet_time));
        if end <= timing.round_at(fleet_time + MAX_PAUSE) + 1 {
            return;
        }
        let excess = end.since(current);
        let step = -timing.start_of(Round(excess)).as_secs_f64();
        warn!(
            event = "clock_went_back",
            step, "the coordinator's clock is {:.0} s behind the stored rounds; check it", -step
        );
        // Earlier rounds cannot move that far. They precede the jump that caused the excess.
        let rounds = Round(excess)..end;
        let shift = Shift { rounds, sequences: 0..u64::MAX, round_count: -(excess as i64) };
        renumbering.shifts.push(shift);
        renumbering.next_round = current;
    }
}
