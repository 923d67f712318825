//! The hysteresis of alerts.
//!
//! Each subject has a leaky counter. A round in which its condition holds adds a weight, and any
//! other round subtracts [`DECAY`]. The alert is raised at [`RAISE_LEVEL`], and cleared after a run
//! of rounds without the condition.

use std::collections::BTreeMap;

use reticent_protocol::{Round, RoundTiming};
use serde::{Deserialize, Serialize};

use crate::alerts::alert::{Alert, AlertKind, Explanation, Subject};
use crate::archive::SnapshotPart;
use crate::prediction::to_timestamp;

pub const RAISE_LEVEL: u32 = 120;
const DECAY: u32 = 12;

/// Returns the number of consecutive rounds without its condition that clears an alert.
fn get_clear_rounds(kind: AlertKind) -> u32 {
    match kind {
        AlertKind::Unfamiliar => 30,
        AlertKind::Alarm | AlertKind::DeviceLost | AlertKind::SensorFault => 10,
    }
}

/// The stored state. The counters are not stored, so a restart only delays a transition.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct AlertsRecord {
    #[serde(rename = "raised")]
    raised_counts: BTreeMap<AlertKind, u64>,
    #[serde(rename = "open")]
    open_alerts: Vec<Alert>,
}

impl SnapshotPart for AlertsRecord {
    const KEY: &'static str = "alerts";
}

/// A condition that has held recently.
#[derive(Debug)]
struct Condition {
    level: u32,
    start_round: Round,
    /// The round after the last one in which it held. `None` after a restart.
    end_round: Option<Round>,
    inactive_round_count: u32,
    alert: Option<Alert>,
}

impl Condition {
    fn new(start_round: Round, alert: Option<Alert>) -> Self {
        Condition { level: 0, start_round, end_round: None, inactive_round_count: 0, alert }
    }
}

#[derive(Debug)]
pub struct AlertTracker {
    conditions: BTreeMap<Subject, Condition>,
    raised_counts: BTreeMap<AlertKind, u64>,
}

impl AlertTracker {
    pub fn restore(AlertsRecord { raised_counts, open_alerts }: AlertsRecord) -> Self {
        let to_entry = |alert: Alert| {
            Some((Subject::from_alert(&alert)?, Condition::new(alert.start_round, Some(alert))))
        };
        let conditions = open_alerts.into_iter().filter_map(to_entry).collect();
        AlertTracker { conditions, raised_counts }
    }

    pub fn snapshot(&self) -> AlertsRecord {
        let open_alerts = self.list_open_alerts();
        AlertsRecord { raised_counts: self.raised_counts.clone(), open_alerts }
    }

    pub fn raised_counts(&self) -> &BTreeMap<AlertKind, u64> {
        &self.raised_counts
    }

    /// Returns the open alerts, oldest first.
    pub fn list_open_alerts(&self) -> Vec<Alert> {
        let mut alerts = Vec::from_iter(self.iter_subjects().flat_map(|(_, alert)| alert).cloned());
        alerts.sort_by_key(|alert| alert.id);
        alerts
    }

    /// Iterates over the subjects whose condition has held recently, with their open alert.
    pub fn iter_subjects(&self) -> impl Iterator<Item = (&Subject, Option<&Alert>)> {
        self.conditions.iter().map(|(subject, condition)| (subject, condition.alert.as_ref()))
    }

    /// Records that the condition of `subject` holds in `round`, and returns the alert if this
    /// raises one. `explain` is called only then.
    pub fn record_active(
        &mut self,
        timing: &RoundTiming,
        round: Round,
        subject: Subject,
        weight: u32,
        explain: impl FnOnce() -> Explanation,
    ) -> Option<Alert> {
        let kind = subject.kind();
        let class = if let Subject::Alarm(class) = &subject { Some(class.clone()) } else { None };
        let condition = self.conditions.entry(subject).or_insert(Condition::new(round, None));
        condition.level = (condition.level + weight).min(RAISE_LEVEL);
        (condition.end_round, condition.inactive_round_count) = (Some(round + 1), 0);
        if condition.level < RAISE_LEVEL || condition.alert.is_some() {
            return None;
        }
        *self.raised_counts.entry(kind).or_default() += 1;
        let Explanation { device, reason, features } = explain();
        condition.alert = Some(Alert {
            id: self.raised_counts.values().sum(),
            kind,
            start: to_timestamp(timing, condition.start_round),
            end: None,
            start_round: condition.start_round,
            end_round: None,
            class,
            device,
            reason,
            features,
        });
        condition.alert.clone()
    }

    /// Records that the condition of `subject` does not hold in `round`, and returns the alert if
    /// this clears one.
    pub fn record_inactive(
        &mut self,
        timing: &RoundTiming,
        round: Round,
        subject: &Subject,
    ) -> Option<Alert> {
        let condition = self.conditions.get_mut(subject)?;
        condition.level = condition.level.saturating_sub(DECAY);
        condition.inactive_round_count += 1;
        let end_round = *condition.end_round.get_or_insert(round);
        let has_ended = match condition.alert {
            Some(_) => condition.inactive_round_count >= get_clear_rounds(subject.kind()),
            None => condition.level == 0,
        };
        let alert = has_ended.then(|| self.conditions.remove(subject))??.alert?;
        let end = Some(to_timestamp(timing, end_round));
        Some(Alert { end, end_round: Some(end_round), ..alert })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::build_plan;

    /// A transition's round, and the alert's id, start round and end round.
    type Transition = (u64, u64, u64, Option<u64>);

    /// Records `rounds`, with a weight that raises an alert in 4 rounds.
    fn record_rounds(
        tracker: &mut AlertTracker,
        rounds: std::ops::Range<u64>,
        is_active: impl Fn(u64) -> bool,
    ) -> Vec<Transition> {
        let (timing, weight) = (build_plan().timing, RAISE_LEVEL / 4);
        let record_round = |index| {
            let (round, subject) = (Round(index), Subject::Unfamiliar);
            let alert = match is_active(index) {
                true => tracker.record_active(&timing, round, subject, weight, Default::default),
                false => tracker.record_inactive(&timing, round, &subject),
            }?;
            Some((index, alert.id, alert.start_round.0, alert.end_round.map(|round| round.0)))
        };
        rounds.filter_map(record_round).collect()
    }

    fn build_tracker() -> AlertTracker {
        AlertTracker::restore(AlertsRecord::default())
    }

    #[test]
    fn fault_with_gaps_is_one_alert() {
        let is_active = |round| (100..300).contains(&round) && !(150..179).contains(&round);
        let transitions = record_rounds(&mut build_tracker(), 0..1_000, is_active);
        assert_eq!(transitions, [(103, 1, 100, None), (329, 1, 100, Some(300))]);
    }

    #[test]
    fn isolated_rounds_raise_nothing_but_frequent_ones_do() {
        assert_eq!(record_rounds(&mut build_tracker(), 0..1_000, |round| round % 20 < 3), []);
        let transitions = record_rounds(&mut build_tracker(), 0..1_000, |round| round % 2 == 0);
        assert_eq!(transitions, [(10, 1, 0, None)]);
    }

    #[test]
    fn restored_alert_is_cleared_but_not_raised_again() {
        let mut tracker = build_tracker();
        assert_eq!(record_rounds(&mut tracker, 0..10, |_| true).len(), 1);
        let mut tracker = AlertTracker::restore(tracker.snapshot());
        let transitions = record_rounds(&mut tracker, 20..110, |round| !(50..100).contains(&round));
        assert_eq!(transitions, [(79, 1, 0, Some(50)), (103, 2, 100, None)]);
    }
}
