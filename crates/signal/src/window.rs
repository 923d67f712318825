//! Aggregates readings at any rate into one slice per round.
//!
//! This module has no clock: the caller timestamps each reading and closes each round. Live sources
//! and recordings both use [`Windows`], so training data and live data have identical features.

mod accumulator;
mod channel;
mod feature;
mod spectrum;

use std::collections::BTreeMap;
use std::time::Duration;

use reticent_protocol::Round;

use self::accumulator::Accumulator;
pub use self::accumulator::Sample;
use self::channel::Channel;
pub use self::feature::{Bands, Feature, InvalidFeature, WindowConfig};
use crate::value::Value;

/// The maximum number of rounds that accumulate readings at the same time.
pub const MAX_OPEN_ROUNDS: usize = 256;

/// A device's feature values for one round.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Slice {
    /// The features of each channel, in order. NaN is a missing value.
    pub values: Vec<f32>,
    /// Whether the values were computed from fewer readings than the sensor produced.
    pub lost_samples: bool,
}

impl Slice {
    /// Whether any value is not missing.
    pub fn has_values(&self) -> bool {
        self.values.iter().any(|value| !value.is_nan())
    }
}

/// The error for a reading whose round is closed, and which is too old to be held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the round of the reading is already closed")]
pub struct LateReading;

/// Accumulates the readings of several channels by round, in memory that does not depend on their
/// rate.
///
/// ```
/// use std::time::Duration;
/// use reticent_signal::{Feature, WindowConfig, Windows};
///
/// let features = vec![Feature::Mean, Feature::Max];
/// let config = WindowConfig { features, ..WindowConfig::default() };
/// let mut windows = Windows::new(Duration::from_secs(10), [config]);
/// windows.push(Duration::from_secs(71), &[1.0.into()])?;
/// windows.push(Duration::from_secs(75), &[3.0.into()])?;
/// assert_eq!(windows.close_round(7).values, [2.0, 3.0]);
/// assert!(!windows.close_round(8).has_values());
/// # Ok::<(), reticent_signal::LateReading>(())
/// ```
pub struct Windows {
    period: Duration,
    channels: Vec<Channel>,
    open_rounds: BTreeMap<u64, Window>,
    /// All earlier rounds are closed.
    first_open_round: u64,
    unclosed_count: u64,
}

/// The readings of one open round.
pub(crate) struct Window {
    accumulators: Vec<Accumulator>,
    lost_samples: bool,
}

impl Window {
    fn new(channels: &[Channel]) -> Self {
        let accumulators = channels.iter().map(|channel| Accumulator::new(&channel.config));
        Self { accumulators: accumulators.collect(), lost_samples: false }
    }

    /// Adds one value per channel.
    #[inline]
    pub fn push(&mut self, time: Duration, values: &[Value]) {
        for (accumulator, &value) in self.accumulators.iter_mut().zip(values) {
            accumulator.push(time, value);
        }
    }
}

impl Windows {
    /// Creates one channel for each of `configs`.
    ///
    /// # Panics
    /// If `period` is zero.
    pub fn new(period: Duration, configs: impl IntoIterator<Item = WindowConfig>) -> Self {
        assert!(!period.is_zero(), "period must be positive");
        let channels = configs.into_iter().map(Channel::new).collect();
        Self {
            period,
            channels,
            open_rounds: BTreeMap::new(),
            first_open_round: 0,
            unclosed_count: 0,
        }
    }

    /// The number of rounds that had readings but were discarded without being closed.
    pub fn unclosed_count(&self) -> u64 {
        self.unclosed_count
    }

    /// Whether the round that contains `time` is closed.
    pub fn is_closed(&self, time: Duration) -> bool {
        Round::from_time(time, self.period).0 < self.first_open_round
    }

    /// Adds one value per channel. If its round is closed, a value can still be held for later ones.
    pub fn push(&mut self, time: Duration, values: &[Value]) -> Result<(), LateReading> {
        if let Some(window) = self.open_round(Round::from_time(time, self.period).0) {
            window.push(time, values);
            return Ok(());
        }
        let round_end = self.compute_end(self.first_open_round);
        let mut is_used = false;
        for (channel, &value) in self.channels.iter_mut().zip(values) {
            is_used |= channel.hold_late_value(time, value, round_end);
        }
        if is_used { Ok(()) } else { Err(LateReading) }
    }

    /// Replaces the value that `channel` holds for rounds with no reading.
    pub fn set_held_sample(&mut self, channel: usize, sample: Option<Sample>) {
        self.channels[channel].held = sample;
    }

    /// Records that a reading was lost at `time`.
    pub fn mark_lost(&mut self, time: Duration) {
        if let Some(window) = self.open_round(Round::from_time(time, self.period).0) {
            window.lost_samples = true;
        }
    }

    /// Closes `round` and all earlier rounds, and returns the slice of `round`.
    ///
    /// After its clock is set back, a caller may close an earlier round than before. This reopens
    /// all later rounds.
    pub fn close_round(&mut self, round: u64) -> Slice {
        self.first_open_round = round.saturating_add(1);
        while let Some(skipped) = self.open_rounds.first_entry().filter(|open| *open.key() < round)
        {
            self.unclosed_count += 1;
            for (channel, accumulator) in
                self.channels.iter_mut().zip(&skipped.remove().accumulators)
            {
                accumulator.update_held(&mut channel.held);
            }
        }
        let window = self.open_rounds.remove(&round).unwrap_or_else(|| Window::new(&self.channels));
        let mut slice = Slice { values: Vec::new(), lost_samples: window.lost_samples };
        let round_end = self.compute_end(round);
        for (channel, accumulator) in self.channels.iter_mut().zip(window.accumulators) {
            channel.append_features(accumulator, round_end, self.period, &mut slice);
        }
        slice
    }

    /// Returns the window of `round`, unless it is closed. At the limit of open rounds, this
    /// discards the one that is furthest from `round`.
    pub(crate) fn open_round(&mut self, round: u64) -> Option<&mut Window> {
        if round < self.first_open_round {
            return None;
        }
        if self.open_rounds.len() == MAX_OPEN_ROUNDS && !self.open_rounds.contains_key(&round) {
            let furthest = *self.open_rounds.keys().max_by_key(|open| open.abs_diff(round))?;
            self.open_rounds.remove(&furthest);
            self.unclosed_count += 1;
        }
        Some(self.open_rounds.entry(round).or_insert_with(|| Window::new(&self.channels)))
    }

    fn compute_end(&self, round: u64) -> Duration {
        (Round(round) + 1).start_time(self.period)
    }
}
