//! Rounds, their conversion to and from fleet time, and their grouping into frames.

use std::fmt;
use std::ops::{Add, Range};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The maximum number of rounds in one frame or one recall.
pub const MAX_FRAME_ROUNDS: u32 = 1_000;

/// The number of whole periods since the Unix epoch on the fleet clock.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Round(pub u64);

impl Round {
    /// The round that contains `time`. Saturates at `u64::MAX`.
    ///
    /// # Panics
    ///
    /// If `period` is zero.
    pub fn from_time(time: Duration, period: Duration) -> Round {
        Round(u64::try_from(time.as_nanos() / period.as_nanos()).unwrap_or(u64::MAX))
    }

    /// The time at which this round starts. Saturates at `u64::MAX` nanoseconds, in the year 2554,
    /// so that adding a timeout to the result cannot overflow.
    pub fn start_time(self, period: Duration) -> Duration {
        let nanoseconds = period.as_nanos().saturating_mul(self.0.into());
        Duration::from_nanos(u64::try_from(nanoseconds).unwrap_or(u64::MAX))
    }

    /// The number of rounds from `earlier` to `self`, or zero if `earlier` is later.
    pub fn since(self, earlier: Round) -> u64 {
        self.0.saturating_sub(earlier.0)
    }

    /// Iterates over `self..end`.
    pub fn until(self, end: Round) -> impl DoubleEndedIterator<Item = Round> {
        (self.0..end.0).map(Round)
    }

    /// Adds a signed number of rounds, saturating at both ends.
    pub fn saturating_add_signed(self, round_count: i64) -> Round {
        Round(self.0.saturating_add_signed(round_count))
    }
}

impl Add<u64> for Round {
    type Output = Round;

    fn add(self, round_count: u64) -> Round {
        Round(self.0.saturating_add(round_count))
    }
}

impl fmt::Display for Round {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A sorted set of rounds, delta-encoded so that most entries take one byte on the wire.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rounds(Vec<u64>);

impl Rounds {
    /// Iterates in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = Round> {
        self.0.iter().scan(Round(0), |round, &delta| {
            *round = *round + delta;
            Some(*round)
        })
    }
}

impl FromIterator<Round> for Rounds {
    fn from_iter<I: IntoIterator<Item = Round>>(rounds: I) -> Self {
        let mut rounds = Vec::from_iter(rounds);
        rounds.sort_unstable();
        rounds.dedup();
        let predecessors = std::iter::once(&Round(0)).chain(&rounds);
        let pairs = rounds.iter().zip(predecessors);
        Rounds(pairs.map(|(round, &previous)| round.since(previous)).collect())
    }
}

/// A fleet's round, frame and heartbeat lengths. Times are durations since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RoundTiming {
    /// The length of a round.
    pub period: Duration,
    /// The maximum number of rounds in a report. Fixed frames start at multiples of this number.
    pub frame_rounds: u32,
    /// The maximum number of rounds between two reports of a device with no change to report.
    pub heartbeat_rounds: u32,
}

impl RoundTiming {
    /// Whether `period` is at least 1 ms and `frame_rounds` is in `1..=MAX_FRAME_ROUNDS`.
    pub fn is_valid(&self) -> bool {
        self.period >= Duration::from_millis(1)
            && (1..=MAX_FRAME_ROUNDS).contains(&self.frame_rounds)
    }

    /// The round that contains `time`.
    pub fn round_at(&self, time: Duration) -> Round {
        Round::from_time(time, self.period)
    }

    /// The time at which `round` starts.
    pub fn start_of(&self, round: Round) -> Duration {
        round.start_time(self.period)
    }

    /// The rounds of the frame that contains `round`.
    pub fn frame_of(&self, round: Round) -> Range<Round> {
        let first = Round(round.0 - round.0 % u64::from(self.frame_rounds));
        first..first + self.frame_rounds.into()
    }

    /// The maximum number of rounds between two messages of a connected device.
    pub fn max_silent_rounds(&self) -> u64 {
        u64::from(self.heartbeat_rounds) + 2 * u64::from(self.frame_rounds)
    }

    /// How long the coordinator may delay an acknowledgement to batch it with other commands.
    pub fn max_ack_delay(&self) -> Duration {
        self.start_of(Round(u64::from(self.frame_rounds * 4).max(200)))
    }
}
