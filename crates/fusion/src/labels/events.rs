//! Event-level metrics: missed events, detection delay and false alarms.
//!
//! An event is a run of rounds with the same label. It is detected if any of its rounds is predicted
//! as that class. A false alarm is a run of one predicted class in which no round has that label.

use std::collections::BTreeMap;
use std::sync::Arc;

use reticent_protocol::Round;
use serde::{Deserialize, Serialize};

/// A run continues across at most this many unlabelled rounds.
const MAX_GAP_ROUNDS: u64 = 20;
/// The number of latest segments in which a label can still be added or corrected.
const MAX_SEGMENTS: usize = 512;

/// The event metrics of one class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EventMetrics {
    /// The number of events.
    #[serde(rename = "events")]
    pub events: u64,
    /// The events in which no round was predicted as this class.
    #[serde(rename = "missed")]
    pub missed: u64,
    /// The runs of this predicted class that overlap no event.
    #[serde(rename = "false_alarms")]
    pub false_alarms: u64,
    /// The mean number of rounds from the start of an event to its first correct prediction.
    #[serde(rename = "delay_rounds")]
    pub delay_rounds: Option<f64>,
}

/// Consecutive rounds with the same label and the same predicted class.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Segment {
    #[serde(rename = "end")]
    end: Round,
    #[serde(rename = "truth")]
    label: Arc<str>,
    #[serde(rename = "said")]
    predicted: Arc<str>,
}

/// Accumulates segments in order. A run counts as missed or false until one of its rounds is correct.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct EventCounter {
    #[serde(rename = "classes")]
    classes: BTreeMap<Arc<str>, EventMetrics>,
    #[serde(rename = "last")]
    last_segment: Option<Segment>,
    /// The start of the current event, until it is detected.
    #[serde(rename = "unnoticed_since")]
    undetected_since: Option<Round>,
    #[serde(rename = "is_false_alarm")]
    is_false_alarm: bool,
}

impl EventCounter {
    fn add_segment(&mut self, start: Round, segment: &Segment) {
        let previous = self
            .last_segment
            .replace(segment.clone())
            .filter(|previous| start.since(previous.end) <= MAX_GAP_ROUNDS);
        let predicted = self.classes.entry(segment.predicted.clone()).or_default();
        if previous.as_ref().is_none_or(|previous| previous.predicted != segment.predicted) {
            predicted.false_alarms += 1;
            self.is_false_alarm = true;
        }
        let labelled = self.classes.entry(segment.label.clone()).or_default();
        if previous.is_none_or(|previous| previous.label != segment.label) {
            labelled.events += 1;
            labelled.missed += 1;
            self.undetected_since = Some(start);
        }
        if segment.label == segment.predicted {
            labelled.false_alarms -= u64::from(std::mem::take(&mut self.is_false_alarm));
            if let Some(event_start) = self.undetected_since.take() {
                labelled.missed -= 1;
                let detected_count = (labelled.events - labelled.missed) as f64;
                let mean = labelled.delay_rounds.get_or_insert(0.0);
                *mean += (start.since(event_start) as f64 - *mean) / detected_count;
            }
        }
    }
}

/// Run-length encodes labelled predictions, which may arrive in any order.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct EventTracker {
    /// The totals of the segments that were evicted from `segments`.
    #[serde(rename = "settled")]
    evicted: EventCounter,
    /// Keyed by first round.
    #[serde(rename = "stretches")]
    segments: BTreeMap<Round, Segment>,
}

impl EventTracker {
    /// Sets the `label` and the `predicted` class of `round`, replacing earlier values.
    pub fn record_round(&mut self, round: Round, label: &Arc<str>, predicted: &Arc<str>) {
        if self.evicted.last_segment.as_ref().is_some_and(|last| round < last.end) {
            return;
        }
        self.split_at(round + 1);
        self.split_at(round);
        let segment =
            Segment { end: round + 1, label: label.clone(), predicted: predicted.clone() };
        self.segments.insert(round, segment);
        self.merge_at(round + 1);
        self.merge_at(round);
        while self.segments.len() > MAX_SEGMENTS
            && let Some((start, oldest)) = self.segments.pop_first()
        {
            self.evicted.add_segment(start, &oldest);
        }
    }

    /// Removes the label of `round`.
    pub fn clear_round(&mut self, round: Round) {
        self.split_at(round + 1);
        self.split_at(round);
        self.segments.remove(&round);
    }

    /// Renames the class `from`. If it is merged into `to`, its evicted events are added to those.
    pub fn rename_class(&mut self, from: &str, to: &Arc<str>) {
        for segment in self.segments.values_mut().chain(&mut self.evicted.last_segment) {
            let names = [&mut segment.label, &mut segment.predicted].into_iter();
            names.filter(|name| ***name == *from).for_each(|name| *name = to.clone());
        }
        if let Some(old) = self.evicted.classes.remove(from) {
            let metrics = self.evicted.classes.entry(to.clone()).or_default();
            metrics.events += old.events;
            metrics.missed += old.missed;
            metrics.false_alarms += old.false_alarms;
            metrics.delay_rounds = metrics.delay_rounds.or(old.delay_rounds);
        }
    }

    fn split_at(&mut self, round: Round) {
        if let Some((_, left)) = self.segments.range_mut(..round).next_back()
            && round < left.end
        {
            let right = left.clone();
            left.end = round;
            self.segments.insert(round, right);
        }
    }

    fn merge_at(&mut self, round: Round) {
        let mut segments = self.segments.range_mut(..=round).rev();
        if let (Some((&start, right)), Some((_, left))) = (segments.next(), segments.next())
            && (start, left.end) == (round, round)
            && (&left.label, &left.predicted) == (&right.label, &right.predicted)
        {
            left.end = right.end;
            self.segments.remove(&round);
        }
    }

    pub fn compute_metrics(&self) -> BTreeMap<Arc<str>, EventMetrics> {
        let mut counter = self.evicted.clone();
        self.segments.iter().for_each(|(&start, segment)| counter.add_segment(start, segment));
        counter.classes
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::seq::SliceRandom;

    use super::*;

    const LABELS: &str = "..xxxx...xx....xxx..";
    const PREDICTIONS: &str = "....xxx......x.xx...";

    fn record_rounds(
        tracker: &mut EventTracker,
        labels: &str,
        rounds: impl IntoIterator<Item = usize>,
    ) {
        for round in rounds {
            let [label, predicted] =
                [labels, PREDICTIONS].map(|pattern| pattern[round % pattern.len()..][..1].into());
            tracker.record_round(Round(round as u64), &label, &predicted);
        }
    }

    #[test]
    fn metrics_ignore_label_order_and_corrections() {
        let expected =
            EventMetrics { events: 3, missed: 1, false_alarms: 1, delay_rounds: Some(1.0) };
        for seed in 0..50 {
            let (mut tracker, mut rounds) = (EventTracker::default(), Vec::from_iter(0..20));
            record_rounds(&mut tracker, "xxxxxx.....", 0..20);
            rounds.shuffle(&mut Xoshiro256PlusPlus::seed_from_u64(seed));
            record_rounds(&mut tracker, LABELS, rounds);
            assert_eq!(tracker.compute_metrics()["x"], expected);
        }
    }

    #[test]
    fn long_history_is_exact_in_bounded_memory() {
        let mut tracker = EventTracker::default();
        record_rounds(&mut tracker, LABELS, 0..20_000);
        let EventMetrics { events, missed, false_alarms, .. } = tracker.compute_metrics()["x"];
        assert_eq!((events, missed, false_alarms), (3_000, 1_000, 1_000));
        assert_eq!(tracker.segments.len(), MAX_SEGMENTS);
    }
}
