//! A simulated user, who labels all rounds, a fraction of them, or a few spans.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use reticent_fusion::Fusion;
use reticent_protocol::Round;

use crate::Scenario;

const SPAN_ROUNDS: u64 = 10;

/// Which of the stream's labels reach the coordinator, and when. All labels are used for scoring.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LabelSchedule {
    /// The delay from a batch's last prediction to its labels, in rounds.
    pub delay: u64,
    /// The fraction of rounds that are labelled.
    pub fraction: f64,
    /// Overrides `delay` and `fraction`: only spans of ten rounds are labelled, at equal intervals.
    pub spans: Option<SpanSelection>,
}

impl Default for LabelSchedule {
    fn default() -> Self {
        LabelSchedule { delay: 0, fraction: 1.0, spans: None }
    }
}

/// The number of labelled spans, and how they are selected.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SpanSelection {
    /// Each is the coordinator's highest-priority label query.
    Queried(u64),
    /// Each is a random past span that has no label.
    Random(u64),
}

pub struct Labeller<'a> {
    scenario: &'a Scenario<'a>,
    rng: Xoshiro256PlusPlus,
    /// The first round that is not yet due for a label. Unused with spans.
    next: Round,
    /// The first round of each span selected so far.
    spans: Vec<Round>,
}

impl<'a> Labeller<'a> {
    pub fn new(scenario: &'a Scenario<'a>) -> Self {
        let rng = Xoshiro256PlusPlus::seed_from_u64(scenario.seed);
        Labeller { scenario, rng, next: Round(0), spans: Vec::new() }
    }

    /// Returns the rounds to label once all rounds before `next_round` are published.
    pub fn select_rounds(&mut self, next_round: Round, fusion: &Fusion) -> Vec<Round> {
        let LabelSchedule { delay, fraction, spans } = self.scenario.schedule;
        let (length, batch) =
            (self.scenario.round_count(), u64::from(self.scenario.plan.batch_rounds));
        let Some(spans @ (SpanSelection::Queried(count) | SpanSelection::Random(count))) = spans
        else {
            let due_round = next_round.0.saturating_sub(delay);
            let due_round =
                Round(if due_round >= length { length } else { due_round - due_round % batch });
            let rounds = std::mem::replace(&mut self.next, due_round).until(due_round);
            return rounds.filter(|_| self.rng.random_bool(fraction)).collect();
        };
        let (next_round, span_count) = (next_round.0.min(length), self.spans.len());
        let is_due = span_count as u64 * length / (count + 1) + length / (count + 1) <= next_round;
        let start = match spans {
            _ if !is_due || span_count as u64 >= count => None,
            SpanSelection::Queried(_) => {
                fusion.list_label_queries().first().map(|span| span.rounds.start)
            }
            SpanSelection::Random(_) => {
                Some(Round(self.rng.random_range(0..next_round))).filter(|start| {
                    self.spans.iter().all(|other| other.0.abs_diff(start.0) >= SPAN_ROUNDS)
                })
            }
        };
        self.spans.extend(start);
        start.map_or_default(|start| {
            start.until(Round(next_round).min(start + SPAN_ROUNDS)).collect()
        })
    }
}
