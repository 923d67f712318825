//! Labels for ranges of rounds, and a summary of their effect.

use std::ops::Range;

use reticent_model::Label;
use reticent_protocol::Round;
use serde::{Deserialize, Serialize};

use crate::storage::History;

/// One label for every round in `rounds`. `None` clears their labels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LabelSpan {
    #[serde(rename = "rounds")]
    pub rounds: Range<Round>,
    #[serde(rename = "label")]
    pub label: Option<Label>,
}

impl LabelSpan {
    pub fn round_count(&self) -> u64 {
        self.rounds.end.since(self.rounds.start)
    }

    pub fn iter_rounds(&self) -> impl Iterator<Item = Round> {
        self.rounds.start.until(self.rounds.end)
    }

    /// Returns the label of each round, or nothing if the span clears labels.
    pub fn expand(&self) -> impl Iterator<Item = (Round, Label)> {
        self.iter_rounds().map_while(|round| Some((round, self.label.clone()?)))
    }
}

/// Counts the rounds of a label request. `rounds` is the sum of `reached`, `ahead` and `unreported`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LabelSummary {
    pub rounds: u64,
    /// Closed rounds that have evidence.
    pub reached: u64,
    /// Rounds that are not closed yet.
    pub ahead: u64,
    /// Closed rounds that have no evidence.
    pub unreported: u64,
    /// Rounds that had a different label.
    pub overwritten: u64,
    /// Labels that were deleted.
    pub cleared: u64,
}

impl LabelSummary {
    /// Counts the rounds of `span`, which must not yet be stored in `history`. The rounds before
    /// `open_round` are closed.
    pub fn record_span(&mut self, span: &LabelSpan, open_round: Round, history: &impl History) {
        let closed_rounds = span.rounds.start..open_round.clamp(span.rounds.start, span.rounds.end);
        let closed_count = closed_rounds.end.since(closed_rounds.start);
        let reached_count = history.list_recorded_rounds(closed_rounds, usize::MAX).len() as u64;
        let previous_labels = history.load_labels(span.rounds.clone());
        self.rounds += span.round_count();
        self.reached += reached_count;
        self.ahead += span.round_count() - closed_count;
        self.unreported += closed_count - reached_count;
        match &span.label {
            Some(label) => {
                let overwritten = previous_labels.iter().filter(|(_, previous)| previous != label);
                self.overwritten += overwritten.count() as u64;
            }
            None => self.cleared += previous_labels.len() as u64,
        }
    }
}
