//! A reference sensor, whose readings are used as labels.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use reticent_protocol::Round;
use reticent_service::clock::Clock;
use reticent_service::settings;
use reticent_sources::Sources;
use serde_json::json;

use crate::api::{LabelRequest, TargetValues};
use crate::site::Fleet;

pub struct ReferenceSensor {
    sources: Sources,
    clock: Clock,
    period: Duration,
    targets: Vec<String>,
    /// The open round. It is counted in wall-clock time, like the times of label requests.
    round: u64,
}

impl ReferenceSensor {
    /// Returns `None` if the fleet has no `[[reference]]`.
    pub fn start(fleet: &Fleet, clock: Clock) -> Result<Option<Self>> {
        if fleet.config.reference.is_empty() {
            return Ok(None);
        }
        let (period, targets) = (fleet.plan.timing.period, fleet.plan.targets.clone());
        let source_clock = clock.clone();
        let sources = Sources::start(
            &fleet.config.reference,
            &fleet.directory,
            period,
            Arc::new(move || source_clock.wall_time()),
        )?;
        let value_count = sources.feature_names().len();
        let expected_count = targets.len().max(1);
        if value_count != expected_count {
            let message = format!(
                "[[reference]] has {value_count} values per round; expected {expected_count}: one for each target in order, or one class"
            );
            return Err(settings::Error::new(fleet.config_path.display(), message).into());
        }
        let round = Round::from_time(clock.wall_time(), period).0;
        Ok(Some(ReferenceSensor { sources, clock, period, targets, round }))
    }

    /// Waits for the end of a round that has a reading, and returns its label. Cancel-safe.
    pub async fn next_label(&mut self) -> LabelRequest {
        loop {
            // Rounds close a tenth of a period late, to include readings that are in transit.
            let delayed_time = self.clock.wall_time().saturating_sub(self.period / 10);
            let previous_round =
                std::mem::replace(&mut self.round, Round::from_time(delayed_time, self.period).0);
            if previous_round < self.round
                && let Some(slice) = self.sources.close_round(previous_round)
            {
                return self.build_request(previous_round, &slice.values);
            }
            let elapsed =
                Duration::from_nanos((delayed_time.as_nanos() % self.period.as_nanos()) as u64);
            tokio::select! {
                Some(_) = self.sources.next_reading() => {}
                () = self.clock.sleep_until(Some(self.clock.now() + self.period - elapsed)) => {}
            }
        }
    }

    fn build_request(&self, round: u64, values: &[f32]) -> LabelRequest {
        let midpoint = Timestamp::from_nanosecond(
            (self.period.as_nanos() * u128::from(2 * round + 1) / 2) as i128,
        );
        let named_values = (self.targets.iter().cloned())
            .zip(values.iter().copied())
            .filter(|(_, value)| value.is_finite());
        LabelRequest {
            at: midpoint.ok().map(|time| json!(time)),
            label: self.targets.is_empty().then(|| json!(values[0].to_string())),
            target: (!self.targets.is_empty()).then(|| TargetValues::Named(named_values.collect())),
            ..LabelRequest::default()
        }
    }
}
