//! The state of one channel between rounds: its held value and its recent sample counts.

use std::collections::VecDeque;
use std::time::Duration;

use super::Slice;
use super::accumulator::{Accumulator, Sample};
use super::feature::{Feature, WindowConfig};
use crate::value::Value;

/// A round with less than this fraction of the expected readings has lost samples.
const MIN_COMPLETE_FRACTION: f64 = 0.95;
/// Without a configured rate, the expected count is the median over this many previous rounds.
const RECENT_ROUND_COUNT: usize = 5;

pub(super) struct Channel {
    pub config: WindowConfig,
    /// The latest reading of a closed round, unless the sensor has since become unavailable.
    pub held: Option<Sample>,
    recent_counts: VecDeque<u64>,
}

impl Channel {
    pub fn new(config: WindowConfig) -> Self {
        Self { config, held: None, recent_counts: VecDeque::new() }
    }

    /// Holds a `value` whose round is closed. Returns whether it is valid at `round_end`.
    pub fn hold_late_value(&mut self, time: Duration, value: Value, round_end: Duration) -> bool {
        if !value.is_absent() && self.held.is_none_or(|held| held.time <= time) {
            self.held = value.number().map(|value| Sample { time, value });
        }
        !value.is_absent()
            && self.config.features.contains(&Feature::Last)
            && self.is_fresh(time, round_end)
    }

    /// Appends the features of the round that ends at `round_end` to `slice`.
    pub fn append_features(
        &mut self,
        mut accumulator: Accumulator,
        round_end: Duration,
        period: Duration,
        slice: &mut Slice,
    ) {
        accumulator.update_held(&mut self.held);
        accumulator.flush();
        let count = accumulator.count();
        let rate = self.config.rate.unwrap_or(count as f64 / period.as_secs_f64());
        let held = self.held.filter(|held| self.is_fresh(held.time, round_end));
        for &feature in &self.config.features {
            let held = held.filter(|_| feature == Feature::Last).map(|held| held.value);
            slice.values.extend((0..feature.width()).map(|index| {
                let value = accumulator.compute_feature(feature, index, rate, period).or(held);
                value.map_or(f32::NAN, |value| (value as f32).clamp(f32::MIN, f32::MAX))
            }));
        }
        if self.config.uses_all_samples() {
            slice.lost_samples |= self.detect_loss(count, period);
        }
    }

    fn is_fresh(&self, time: Duration, round_end: Duration) -> bool {
        self.config.max_age == WindowConfig::UNLIMITED_AGE
            || round_end.checked_sub(time).is_some_and(|age| age <= self.config.max_age)
    }

    /// Records a round's sample `count`, and returns whether it is below the expected count.
    fn detect_loss(&mut self, count: u64, period: Duration) -> bool {
        let mut recent = Vec::from(self.recent_counts.clone());
        recent.sort_unstable();
        let median = recent.get(recent.len() / 2).map_or(0.0, |&count| count as f64);
        let expected = self.config.rate.map_or(median, |rate| rate * period.as_secs_f64());
        if count > 0 {
            self.recent_counts.truncate(RECENT_ROUND_COUNT - 1);
            self.recent_counts.push_front(count);
        }
        // Jitter can always move one reading across the boundary of a round.
        ((count + 1) as f64) < MIN_COMPLETE_FRACTION * expected
    }
}
