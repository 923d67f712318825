//! The fleet clock, and its mapping to the coordinator's wall clock.
//!
//! Fleet time numbers the rounds, so it never decreases. It advances with a steady clock, and jumps
//! forward when the wall clock or a device shows that it is behind. When the wall clock is set
//! back, fleet time stays ahead of it by a *lead*, which is subtracted from the times shown to users
//! and added to the times that they give. A step that is later reverted is removed from that
//! mapping, so a span of real time maps to the rounds that were recorded in it.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use reticent_protocol::{ClockClaim, Command, encode};
use serde::{Deserialize, Serialize};
use tracing::warn;

const DAY: Duration = Duration::from_hours(24);
const CENTURY: Duration = DAY.saturating_mul(36_525);
/// A larger difference between the wall clock and its expected reading is a step.
const STEP_TOLERANCE: Duration = Duration::from_secs(1);
/// A larger step is applied only after it has lasted for [`CONFIRMATION_DELAY`], because a forward
/// jump of the round numbers is permanent.
const MAX_UNCONFIRMED_STEP: Duration = DAY.saturating_mul(180);
const CONFIRMATION_DELAY: Duration = Duration::from_mins(10);
/// At a restart, a smaller difference is ordinary downtime or the age of a saved system time.
const MIN_RESTART_STEP: Duration = Duration::from_hours(1);
/// 2020-01-01. A clock that shows an earlier time has not been set.
const MIN_VALID_TIME: Duration = Duration::from_secs(1_577_836_800);
/// Limits how far the devices together can advance a clock that has been set, in one run.
const MAX_CLAIMED_TIME: Duration = DAY.saturating_mul(2 * 365);
/// The maximum interval by which the stored time may precede the end of the previous run.
const MAX_COMMIT_LAG: Duration = Duration::from_mins(2);
const MAX_SEGMENTS: usize = 256;

/// Converts between the steady clock, the wall clock and fleet time. It reads no clock itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FleetClock {
    /// In ascending order. The lead is zero before the first segment.
    #[serde(rename = "leads")]
    segments: Vec<Segment>,
    /// The fleet time of the last reading.
    #[serde(rename = "latest")]
    latest: Duration,
    #[serde(rename = "last_jump", default, skip_serializing_if = "Option::is_none")]
    last_jump: Option<Jump>,
    /// The fleet times that reverted jumps skipped. No real time corresponds to them.
    #[serde(rename = "gaps", default, skip_serializing_if = "Vec::is_empty")]
    gaps: Vec<Range<Duration>>,
    #[serde(skip)]
    run: Run,
}

/// From fleet time `start` on, the wall clock showed fleet time minus `lead`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(from = "(Duration, Duration)", into = "(Duration, Duration)")]
struct Segment {
    start: Duration,
    lead: Duration,
}

impl From<(Duration, Duration)> for Segment {
    fn from((start, lead): (Duration, Duration)) -> Self {
        Segment { start, lead }
    }
}

impl From<Segment> for (Duration, Duration) {
    fn from(segment: Segment) -> Self {
        (segment.start, segment.lead)
    }
}

/// A forward step of the wall clock that fleet time followed.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Jump {
    #[serde(rename = "skipped")]
    skipped: Range<Duration>,
    /// The size of the wall clock's step. It exceeds the length of `skipped` by the previous lead.
    #[serde(rename = "step")]
    step: Duration,
}

/// The state that is valid only while the steady clock is continuous.
#[derive(Clone, Debug, Default)]
struct Run {
    /// The fleet time of the first reading.
    start: Duration,
    /// The last readings. `steady` is `None` before the first.
    steady: Option<Duration>,
    wall: Duration,
    /// Whether the wall clock is behind the stored time or a device's, and has not been set since.
    is_wall_stale: bool,
    /// The fleet time at which a step that awaits confirmation was first seen.
    unconfirmed_since: Option<Duration>,
    claimed_time: Duration,
    /// Whether fleet time has jumped since the last broadcast.
    has_jumped: bool,
}

impl FleetClock {
    /// Returns the fleet time, given readings of a `steady` clock and of the `wall` clock.
    pub fn now(&mut self, steady: Duration, wall: Duration) -> Duration {
        self.run.wall = wall;
        match self.run.steady.replace(steady) {
            None => self.start_run(wall),
            Some(previous) => {
                self.latest += steady.saturating_sub(previous);
                self.follow_wall(wall);
            }
        }
        self.latest
    }

    /// Advances the clock if `payload` is an acceptable [`ClockClaim`], and returns the fleet time.
    /// Call it directly after [`now`](Self::now), before the message is handled.
    pub fn handle_uplink(&mut self, payload: &[u8]) -> Duration {
        if let Some(claim) = ClockClaim::from_payload(payload) {
            self.apply_claim(&claim);
        }
        self.latest
    }

    /// After a jump, returns a message for every device that makes it synchronise its clock. Until
    /// it has, its reports are too late to be predicted.
    pub fn poll_broadcast(&mut self) -> Option<Bytes> {
        std::mem::take(&mut self.run.has_jumped).then(|| encode(&vec![Command::RequestHello]))
    }

    /// The current difference between fleet time and the wall clock.
    pub fn lead(&self) -> Duration {
        self.segments.last().map_or_default(|segment| segment.lead)
    }

    /// Converts a fleet time to the time that users see.
    pub fn to_wall_time(&self, time: Duration) -> Timestamp {
        let segment = self.segments.iter().rfind(|segment| segment.start <= time);
        let wall = time.saturating_sub(segment.map_or_default(|segment| segment.lead));
        Timestamp::UNIX_EPOCH.saturating_add(wall).unwrap_or(Timestamp::MAX)
    }

    /// Converts a time given by a user to fleet time. It uses the newest segment that contains
    /// `wall`, or else the segment that ended closest before it.
    pub fn to_fleet_time(&self, wall: Timestamp) -> Duration {
        let wall = Duration::try_from(wall.as_duration()).unwrap_or_default();
        let is_unconfirmed = self.run.unconfirmed_since.is_some()
            && wall.abs_diff(self.run.wall) < self.latest.abs_diff(wall + self.lead());
        if is_unconfirmed {
            return (self.latest + wall).saturating_sub(self.run.wall);
        }
        // A time in the future of a stale wall clock comes from a client whose clock is correct.
        let mut end = self.latest + if self.run.is_wall_stale { MAX_COMMIT_LAG } else { DAY };
        let newest_first = self.segments.iter().copied().rev().chain([Segment::default()]);
        let candidates = newest_first.filter_map(|Segment { start, lead }| {
            let time = wall + lead;
            let overshoot = time.saturating_sub(end);
            end = self.gaps.iter().find(|gap| gap.end == start).map_or(start, |gap| gap.start);
            (time >= start).then_some((overshoot, time))
        });
        candidates.min_by_key(|&(overshoot, _)| overshoot).map_or(wall, |(_, time)| time)
    }

    /// Returns the fleet time that is `elapsed` of real time before `time`.
    pub fn subtract_elapsed(&self, time: Duration, elapsed: Duration) -> Duration {
        let gaps = self.gaps.iter().rev().filter(|gap| gap.end <= time);
        gaps.fold(time.saturating_sub(elapsed), |start, gap| {
            if start < gap.end { start.saturating_sub(gap.end - gap.start) } else { start }
        })
    }

    /// Returns the fleet time ranges that were recorded during `span`, in ascending order. The
    /// result is never empty, and is `[span]` unless `span` overlaps a jump.
    pub fn resolve_span(&self, span: Range<Duration>) -> Vec<Range<Duration>> {
        let mut ranges = Vec::from_iter(self.find_range_before_jump(&span));
        let mut start = span.start;
        for gap in self.gaps.iter().filter(|gap| span.start < gap.start && gap.end <= span.end) {
            ranges.push(start..gap.start);
            start = gap.end;
        }
        ranges.push(start..span.end);
        ranges
    }

    /// By the stepped wall clock, what this run recorded before the last jump happened at the end
    /// of the skipped range. Returns the part of that recording which `span` covers.
    fn find_range_before_jump(&self, span: &Range<Duration>) -> Option<Range<Duration>> {
        let Jump { skipped, .. } = self.last_jump.as_ref()?;
        let to_before_jump = |time: Duration| {
            let distance = skipped.end.saturating_sub(time);
            skipped.start.saturating_sub(distance).max(self.run.start)
        };
        let range = to_before_jump(span.start)..to_before_jump(span.end);
        (skipped.contains(&span.start) && !range.is_empty()).then_some(range)
    }

    /// The downtime is unknown, so the wall clock's estimate is used unless it is negative.
    fn start_run(&mut self, wall: Duration) {
        let (stored, expected) = (self.latest, wall + self.lead());
        let step = expected.abs_diff(stored);
        if wall >= stored {
            let jump = self.jump_to(wall);
            self.last_jump = jump.filter(|_| step > MIN_RESTART_STEP).or(self.last_jump.take());
        } else if expected + STEP_TOLERANCE >= stored && step <= MAX_UNCONFIRMED_STEP {
            self.latest = stored.max(expected);
        } else {
            log_step(expected, stored);
            if step > MIN_RESTART_STEP && self.reverts_last_jump(wall) {
                self.revert_last_jump(wall);
            } else {
                self.set_lead(stored - wall);
                self.run.is_wall_stale = true;
            }
        }
        self.run.start = self.latest;
    }

    fn follow_wall(&mut self, wall: Duration) {
        let expected = wall + self.lead();
        if expected.abs_diff(self.latest) <= STEP_TOLERANCE {
            self.run.unconfirmed_since = None;
            return;
        }
        let (stepped_from, reverts_jump) = (self.latest, self.reverts_last_jump(wall));
        self.remove_reverted_segments(wall);
        let step = self.latest.abs_diff(wall + self.lead());
        let is_large = step > MAX_UNCONFIRMED_STEP;
        if self.run.unconfirmed_since.is_none() {
            log_step(expected, stepped_from);
        }
        if is_large && !reverts_jump && self.latest >= MIN_VALID_TIME {
            let since = *self.run.unconfirmed_since.get_or_insert(self.latest);
            if self.latest < since + CONFIRMATION_DELAY {
                return;
            }
        }
        (self.run.unconfirmed_since, self.run.is_wall_stale) = (None, false);
        // A large correction also reverts part of a larger jump, such as that of a first start.
        let is_within_jump = self.last_jump.as_ref().is_some_and(|jump| {
            jump.skipped.end >= self.run.start && step <= jump.step && wall >= MIN_VALID_TIME
        });
        if wall > self.latest + STEP_TOLERANCE {
            (self.last_jump, self.run.has_jumped) = (self.jump_to(wall), true);
        } else if reverts_jump || (is_large && is_within_jump && expected < self.latest) {
            self.revert_last_jump(wall);
        } else if step > STEP_TOLERANCE {
            self.set_lead(self.latest.saturating_sub(wall));
        }
    }

    fn apply_claim(&mut self, claim: &ClockClaim) {
        let advance = claim.fleet_time.saturating_sub(self.latest);
        // The steady clock has lost no time since this run synchronised the device, so in that
        // case the device's clock is fast.
        let this_run = self.run.start + MAX_COMMIT_LAG..=self.latest;
        let is_device_fast = claim.synchronized_at.is_some_and(|time| this_run.contains(&time));
        let is_set = self.latest >= MIN_VALID_TIME;
        let max_advance = if is_set { MAX_CLAIMED_TIME - self.run.claimed_time } else { CENTURY };
        if advance.is_zero() || is_device_fast || advance > max_advance {
            return;
        }
        let seconds = advance.as_secs_f64();
        warn!(
            event = "clock_advanced",
            seconds, "advanced the fleet clock by {seconds:.0} s to a device's time; check NTP"
        );
        let lead = self.lead() + advance;
        if self.run.is_wall_stale {
            // The devices recorded the skipped rounds under the lead of the previous run.
            self.segments.retain(|segment| segment.start < self.run.start);
        }
        self.latest = claim.fleet_time;
        self.set_lead(lead);
        (self.run.is_wall_stale, self.run.has_jumped) = (true, true);
        if is_set {
            self.run.claimed_time += advance;
        }
    }

    /// Sets fleet time to `wall`, which must not be earlier.
    fn jump_to(&mut self, wall: Duration) -> Option<Jump> {
        let jump = Jump { skipped: self.latest..wall, step: wall + self.lead() - self.latest };
        self.set_lead(Duration::ZERO);
        self.latest = wall;
        Some(jump).filter(|jump| !jump.skipped.is_empty())
    }

    fn set_lead(&mut self, lead: Duration) {
        if lead != self.lead() {
            self.push_segment(Segment { start: self.latest, lead });
        }
    }

    fn push_segment(&mut self, segment: Segment) {
        if self.segments.len() == MAX_SEGMENTS {
            let oldest = self.segments.remove(0);
            self.gaps.retain(|gap| gap.end > oldest.start);
        }
        self.segments.push(segment);
    }

    /// Whether `wall` has stepped back by about as much as it last stepped forward.
    fn reverts_last_jump(&self, wall: Duration) -> bool {
        let step = self.latest.saturating_sub(wall + self.lead());
        let matches = |jump: &Jump| !step.is_zero() && is_same_step(step, jump.step);
        wall >= MIN_VALID_TIME && self.last_jump.as_ref().is_some_and(matches)
    }

    /// Dates everything since the last jump by the corrected `wall` clock.
    fn revert_last_jump(&mut self, wall: Duration) {
        let Some(Jump { skipped, .. }) = self.last_jump.take() else { return };
        let step = self.latest.saturating_sub(wall + self.lead());
        self.segments.retain(|segment| segment.start < skipped.start);
        self.push_segment(Segment { start: skipped.end, lead: self.latest - wall });
        self.gaps.push(skipped.end.saturating_sub(step).max(skipped.start)..skipped.end);
    }

    /// If `wall` has stepped forward to an earlier lead of this run, deletes the later segments.
    fn remove_reverted_segments(&mut self, wall: Duration) {
        let (lead, step) = (self.lead(), (wall + self.lead()).saturating_sub(self.latest));
        let first_of_run = self.segments.partition_point(|segment| segment.start < self.run.start);
        let is_reverted = |&index: &usize| {
            let previous = self.segments[..index].last().map_or_default(|segment| segment.lead);
            !step.is_zero() && previous < lead && is_same_step(step, lead - previous)
        };
        if let Some(index) = (first_of_run..self.segments.len()).rfind(is_reverted) {
            let start = self.segments[index].start;
            self.segments.truncate(index);
            self.gaps.retain(|gap| gap.end < start);
        }
    }
}

/// Whether two step sizes are equal to within 1%.
fn is_same_step(step: Duration, other: Duration) -> bool {
    step.abs_diff(other) <= STEP_TOLERANCE + step / 100
}

fn log_step(actual: Duration, expected: Duration) {
    let seconds = actual.as_secs_f64() - expected.as_secs_f64();
    warn!(event = "clock_stepped", seconds, "the system clock stepped by {seconds:+.0} s");
}

#[cfg(test)]
mod tests;
