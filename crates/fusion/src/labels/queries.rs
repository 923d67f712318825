//! Active learning: selects the spans whose labels would be most informative.
//!
//! A span's priority grows with the uncertainty and novelty of its predictions. It is discounted by
//! the similarity of its verdicts to those of labelled spans and of spans higher in the list.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use reticent_model::{Evidence, OutputSpec, verdict};
use reticent_protocol::{Round, RoundTiming};
use serde::{Deserialize, Serialize};

use crate::prediction::{Prediction, to_timestamp};

const SPAN_ROUNDS: u64 = 10;
const MAX_LISTED_QUERIES: usize = 10;
const MAX_CANDIDATES: usize = 48;
const MAX_LABELLED_SPANS: usize = 32;
/// The priority of a certain, familiar round. It lets diversity select among confident spans.
const MIN_ROUND_PRIORITY: f32 = 0.05;
/// The factor by which priorities decay per label, since the model changes with each.
const PRIORITY_DECAY: f32 = 0.98;
/// The default retention of a device's history. Older slices cannot be recalled.
const MAX_CANDIDATE_AGE: Duration = Duration::from_hours(7 * 24);

/// A span for which the coordinator requests a label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LabelQuery {
    /// The span's rounds.
    pub rounds: Range<Round>,
    /// The start time.
    pub from: Timestamp,
    /// The end time.
    pub to: Timestamp,
    /// Why the span was selected.
    pub reason: QueryReason,
    /// The class that was predicted for the middle round.
    #[serde(rename = "guess")]
    pub predicted_class: Option<Arc<str>>,
}

/// Why a span was selected for labelling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QueryReason {
    /// It is unlike the training data.
    #[serde(rename = "unfamiliar")]
    Unfamiliar,
    /// Its predictions are uncertain.
    #[serde(rename = "doubt")]
    Uncertainty,
}

/// A signed feature hash of a span's verdicts, for cosine distances between spans.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Signature([f32; 32]);

impl Signature {
    fn add_round(&mut self, output_spec: OutputSpec, evidence: &[Evidence]) {
        for (device, verdict) in evidence.iter().map(|entry| entry.verdict.as_ref()).enumerate() {
            let mut add_feature = |feature: usize, weight: f32| {
                let key = ((device << 16 | feature) as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
                let hash = (key ^ key >> 32).wrapping_mul(0xD6E8_FEB8_6659_FD93) >> 58;
                self.0[hash as usize / 2] += if hash.is_multiple_of(2) { weight } else { -weight };
            };
            verdict::visit_sparse_features(output_spec, verdict, &mut add_feature);
            if verdict.is_some_and(verdict::is_outlier) {
                add_feature(u16::MAX.into(), 4.0);
            }
        }
    }

    /// Returns the cosine distance, from 0 for the same verdicts to 1 for unrelated ones.
    fn distance_to(&self, other: &Signature) -> f32 {
        let dot =
            |a: &Signature, b: &Signature| a.0.iter().zip(b.0).map(|(a, b)| a * b).sum::<f32>();
        (1.0 - dot(self, other) / (dot(self, self) * dot(other, other)).sqrt().max(1e-9))
            .clamp(0.0, 1.0)
    }
}

/// Up to `SPAN_ROUNDS` consecutive rounds that are all familiar or all unfamiliar.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Span {
    #[serde(rename = "rounds")]
    rounds: Range<Round>,
    #[serde(rename = "is_unfamiliar")]
    is_unfamiliar: bool,
    /// The sum of its rounds' priorities.
    #[serde(rename = "need")]
    priority: f32,
    #[serde(rename = "signature")]
    signature: Signature,
    #[serde(rename = "guess")]
    predicted_class: Option<Arc<str>>,
}

impl Span {
    pub fn rounds(&self) -> Range<Round> {
        self.rounds.clone()
    }

    fn distance_to(&self, other: &Span) -> f32 {
        let lag = self.rounds.start.0.abs_diff(other.rounds.start.0) as f32 / SPAN_ROUNDS as f32;
        // Adjacent spans are near duplicates whatever their verdicts, and distant spans never are.
        let distance = self.signature.distance_to(&other.signature).max(0.02);
        match self.is_unfamiliar == other.is_unfamiliar {
            true => distance * lag / (lag + 2.0),
            false => distance.max(0.5),
        }
    }
}

/// Groups published predictions into spans.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SpanBuilder(Option<Span>);

impl SpanBuilder {
    /// Adds `prediction`, and returns the previous span if `prediction` starts a new one.
    pub fn push(
        &mut self,
        prediction: &Prediction,
        uncertainty: f32,
        output_spec: OutputSpec,
        evidence: &[Evidence],
    ) -> Option<Span> {
        let (round, is_unfamiliar) = (prediction.round, prediction.unfamiliar);
        let finished = self.0.take_if(|span| {
            round >= span.rounds.start + SPAN_ROUNDS || span.is_unfamiliar != is_unfamiliar
        });
        let span = self.0.get_or_insert(Span {
            rounds: round..round,
            is_unfamiliar,
            priority: 0.0,
            signature: Signature::default(),
            predicted_class: None,
        });
        span.rounds.end = round + 1;
        span.priority +=
            MIN_ROUND_PRIORITY + uncertainty.min(1.0) + (prediction.novelty / 2.0).clamp(0.0, 1.0);
        span.signature.add_round(output_spec, evidence);
        if round <= span.rounds.start + SPAN_ROUNDS / 2 {
            span.predicted_class = prediction.forecast.class().cloned();
        }
        finished
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LabelQueryPool {
    #[serde(rename = "candidates")]
    candidates: Vec<Span>,
    /// The latest candidates that received a label.
    #[serde(rename = "granted")]
    labelled: VecDeque<Span>,
}

impl LabelQueryPool {
    /// Adds an unlabelled `span`. A full pool is pruned to its best three quarters.
    pub fn insert_candidate(&mut self, span: Span, timing: &RoundTiming) {
        let oldest =
            timing.round_at(timing.start_of(span.rounds.start).saturating_sub(MAX_CANDIDATE_AGE));
        self.candidates.retain(|candidate| candidate.rounds.start >= oldest);
        self.candidates.push(span);
        if self.candidates.len() > MAX_CANDIDATES {
            self.candidates =
                self.select_best(3 * MAX_CANDIDATES / 4).into_iter().cloned().collect();
        }
    }

    /// Decays all priorities for one request that labelled `round_count` rounds. A long request
    /// counts as one span, since its rounds are correlated.
    pub fn decay_priorities(&mut self, round_count: u64) {
        let factor = PRIORITY_DECAY.powi(round_count.min(SPAN_ROUNDS) as i32);
        self.candidates.iter_mut().for_each(|span| span.priority *= factor);
    }

    /// Records that `round` has a label.
    pub fn record_label(&mut self, round: Round) {
        self.labelled.extend(self.candidates.extract_if(.., |span| span.rounds.contains(&round)));
        self.labelled.retain_back(MAX_LABELLED_SPANS);
    }

    /// Returns the best candidates, best first.
    pub fn list_queries(&self, timing: &RoundTiming) -> Vec<LabelQuery> {
        let build_query = |span: &Span| LabelQuery {
            rounds: span.rounds(),
            from: to_timestamp(timing, span.rounds.start),
            to: to_timestamp(timing, span.rounds.end),
            reason: if span.is_unfamiliar {
                QueryReason::Unfamiliar
            } else {
                QueryReason::Uncertainty
            },
            predicted_class: span.predicted_class.clone(),
        };
        self.select_best(MAX_LISTED_QUERIES).into_iter().map(build_query).collect()
    }

    /// Greedily selects `count` candidates, by priority times the distance to the nearest span that
    /// is labelled or already selected.
    fn select_best(&self, count: usize) -> Vec<&Span> {
        let mut remaining = Vec::from_iter(self.candidates.iter().map(|span| {
            (
                span,
                self.labelled.iter().map(|labelled| span.distance_to(labelled)).fold(1.0, f32::min),
            )
        }));
        let select_next = || {
            let scores = remaining.iter().map(|(span, distance)| span.priority * distance);
            let (index, _) = scores.enumerate().max_by(|left, right| left.1.total_cmp(&right.1))?;
            let (selected, _) = remaining.swap_remove(index);
            for (span, distance) in &mut remaining {
                *distance = distance.min(span.distance_to(selected));
            }
            Some(selected)
        };
        std::iter::from_fn(select_next).take(count).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::build_plan;

    #[test]
    fn query_priority_decays_per_label_batch() {
        let timing = build_plan().timing;
        let build_span = |start, priority| Span {
            rounds: Round(start)..Round(start + SPAN_ROUNDS),
            is_unfamiliar: false,
            priority,
            signature: Signature::default(),
            predicted_class: None,
        };
        let find_best_after = |round_counts: &[u64]| {
            let mut pool = LabelQueryPool::default();
            pool.insert_candidate(build_span(0, 2.0), &timing);
            round_counts.iter().for_each(|&round_count| pool.decay_priorities(round_count));
            pool.insert_candidate(build_span(1_000, 1.0), &timing);
            pool.list_queries(&timing)[0].rounds.start
        };
        assert_eq!(find_best_after(&[10_000]), Round(0), "a long request counts as one span");
        assert_eq!(find_best_after(&[10; 5]), Round(1_000));
    }
}
