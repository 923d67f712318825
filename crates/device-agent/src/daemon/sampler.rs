//! Closes the sources' rounds as fleet time passes them.

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use jiff::SignedDuration;
use reticent_edge::Offset;
use reticent_protocol::{Round, RoundTiming};
use reticent_service::clock::Clock;
use reticent_service::settings::Error;
use reticent_signal::MAX_OPEN_ROUNDS;
use reticent_sources::Sources;
use tokio::sync::watch;

use crate::settings::Settings;

/// The maximum time that a round stays open after its end, for readings in transit.
const MAX_CLOSE_DELAY: Duration = Duration::from_millis(100);

pub struct Sampler {
    pub sources: Sources,
    /// The number of slices that were computed from fewer readings than their sensors took.
    incomplete_slice_count: u64,
    timing: RoundTiming,
    /// Shared with the input tasks, which timestamp their readings in fleet time.
    offset: watch::Sender<Offset>,
    first_open_round: Round,
}

impl Sampler {
    pub fn start(
        settings: &Settings,
        clock: Clock,
        timing: RoundTiming,
        offset: Offset,
        first_open_round: Round,
    ) -> Result<Self, Error> {
        let (offset, receiver) = watch::channel(offset);
        let fleet_clock = Arc::new(move || receiver.borrow().fleet_time(clock.now()));
        let sources =
            Sources::start(&settings.sources, &settings.directory, timing.period, fleet_clock)?;
        Ok(Sampler { sources, incomplete_slice_count: 0, timing, offset, first_open_round })
    }

    /// Applies `timing` and `offset`. If the round numbers jump, it continues at `current_round`, so
    /// that the skipped rounds get no slices.
    pub fn update_clock(&mut self, timing: RoundTiming, offset: Offset, current_round: Round) {
        let step = self.offset.send_replace(offset).skew() - offset.skew();
        if std::mem::replace(&mut self.timing, timing).period != timing.period {
            self.sources.set_period(timing.period);
        } else if step.abs() < timing.period.as_secs_f64() / 2.0 {
            return;
        } else if current_round < self.first_open_round {
            // Closing an earlier round reopens the rounds after it.
            self.sources.close_round(current_round.0.saturating_sub(1));
        }
        self.first_open_round = current_round;
    }

    /// Tells the sources how far fleet time is ahead of the system clock.
    pub fn update_clock_skew(&mut self, clock: &Clock) {
        let times = [self.offset.borrow().fleet_time(clock.now()), clock.wall_time()];
        let [fleet_time, system_time] =
            times.map(|time| SignedDuration::try_from(time).unwrap_or(SignedDuration::MAX));
        self.sources.set_clock_skew(fleet_time - system_time);
    }

    /// The time on the device clock at which the next round is due to close.
    pub fn poll_timeout(&self) -> Duration {
        let round_end = self.timing.start_of(self.first_open_round + 1);
        self.offset.borrow().device_time(round_end + self.close_delay())
    }

    /// Closes the rounds that are due, and returns the slices of those with readings.
    pub fn close_due_rounds(&mut self, now: Duration) -> Vec<(Round, Vec<f32>)> {
        let end = self.round_at(now.saturating_sub(self.close_delay()));
        let first = self.first_open_round.max(Round(end.0.saturating_sub(MAX_OPEN_ROUNDS as u64)));
        self.first_open_round = self.first_open_round.max(end);
        let close_round = |round: Round| {
            let slice = self.sources.close_round(round.0)?;
            self.incomplete_slice_count += u64::from(slice.lost_samples);
            Some((round, slice.values))
        };
        first.until(end).filter_map(close_round).collect()
    }

    /// Whether every round that has ended by `now` is closed.
    pub fn has_closed_elapsed_rounds(&self, now: Duration) -> bool {
        self.round_at(now) <= self.first_open_round
    }

    /// Adds readings to their rounds while it is polled, and never completes. Cancel-safe.
    pub async fn collect_readings(&mut self) {
        while self.sources.next_reading().await.is_some() {}
        pending().await
    }

    /// Returns the number of readings dropped in this run, by reason.
    pub fn count_drops(&self) -> BTreeMap<&'static str, u64> {
        let discards = self.sources.count_discards().into_iter();
        let discards = discards.map(|(reason, count)| (reason.name(), count));
        discards.chain([("incomplete_slices", self.incomplete_slice_count)]).collect()
    }

    fn round_at(&self, device_time: Duration) -> Round {
        self.timing.round_at(self.offset.borrow().fleet_time(device_time))
    }

    fn close_delay(&self) -> Duration {
        MAX_CLOSE_DELAY.min(self.timing.period / 10)
    }
}
