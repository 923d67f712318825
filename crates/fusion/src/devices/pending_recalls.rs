//! The slices that have been requested from one device. They are already charged to the recall
//! allowance, so they persist across restarts of either side.

use std::collections::BTreeMap;

use reticent_protocol::{Command, MAX_FRAME_ROUNDS, Round};
use serde::{Deserialize, Serialize};

use crate::plan::SliceReason;

/// The maximum number of rounds that can be requested from a device at once.
pub const MAX_RECALL_ROUNDS: usize = 10_000;

/// Whether a recall is worth messages of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// It waits for an acknowledgement, and its reply for a report.
    #[default]
    Deferred,
    Immediate,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "(SliceReason, Option<Round>)", into = "(SliceReason, Option<Round>)")]
struct Request {
    reason: SliceReason,
    /// The last round of the recall command that carried this request, which identifies its reply.
    sent_in: Option<Round>,
}

impl From<(SliceReason, Option<Round>)> for Request {
    fn from((reason, sent_in): (SliceReason, Option<Round>)) -> Self {
        Request { reason, sent_in }
    }
}

impl From<Request> for (SliceReason, Option<Round>) {
    fn from(request: Request) -> Self {
        (request.reason, request.sent_in)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PendingRecalls {
    #[serde(rename = "asked")]
    requests: BTreeMap<Round, Request>,
    /// The highest urgency of the unsent requests.
    #[serde(skip)]
    urgency: Urgency,
}

impl PendingRecalls {
    pub fn contains(&self, round: Round) -> bool {
        self.requests.contains_key(&round)
    }

    /// Queues a request for the slice of `round`. A full queue drops its oldest round.
    pub fn insert(&mut self, round: Round, reason: SliceReason, urgency: Urgency) {
        self.requests.insert(round, Request { reason, sent_in: None });
        self.urgency = self.urgency.max(urgency);
        if self.requests.len() > MAX_RECALL_ROUNDS {
            self.requests.pop_first();
        }
    }

    /// Makes the unsent requests immediate.
    pub fn expedite(&mut self) {
        self.urgency = Urgency::Immediate;
    }

    /// Marks every request unsent, since a recall or its reply may have been lost.
    pub fn resend_all(&mut self) {
        self.requests.values_mut().for_each(|request| request.sent_in = None);
        self.expedite();
    }

    pub fn is_due(&self) -> bool {
        self.urgency == Urgency::Immediate
    }

    /// Returns the commands for the unsent requests, and marks them sent.
    pub fn take_commands(&mut self) -> Vec<Command> {
        let build_command = match std::mem::take(&mut self.urgency) {
            Urgency::Deferred => Command::DeferredRecall,
            Urgency::Immediate => Command::Recall,
        };
        let mut unsent = Vec::from_iter(
            self.requests.iter_mut().filter(|(_, request)| request.sent_in.is_none()),
        );
        let commands = unsent.chunks_mut(MAX_FRAME_ROUNDS as usize).map(|chunk| {
            let last_round = chunk.last().map(|&(&round, _)| round);
            chunk.iter_mut().for_each(|(_, request)| request.sent_in = last_round);
            build_command(chunk.iter().map(|&(&round, _)| round).collect())
        });
        commands.collect()
    }

    /// Removes the request for `round`, whose slice has arrived, and returns its reason.
    pub fn remove(&mut self, round: Round) -> Option<SliceReason> {
        self.requests.remove(&round).map(|request| request.reason)
    }

    /// Drops the requests that the reply to the recall ending at `last_round` did not satisfy.
    pub fn finish_recall(&mut self, last_round: Round) {
        self.requests.retain(|_, request| request.sent_in != Some(last_round));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unanswered_recalls_are_resent() {
        let mut recalls = PendingRecalls::default();
        for rounds in [[1, 2], [3, 4]].map(|rounds| rounds.map(Round)) {
            for round in rounds {
                recalls.insert(round, SliceReason::Mistake, Urgency::Deferred);
            }
            assert!(!recalls.is_due());
            assert_eq!(
                recalls.take_commands(),
                [Command::DeferredRecall(rounds.into_iter().collect())]
            );
        }
        assert_eq!(recalls.remove(Round(1)), Some(SliceReason::Mistake));
        recalls.finish_recall(Round(2));
        assert_eq!(recalls.take_commands(), []);
        recalls.resend_all();
        assert_eq!(
            recalls.take_commands(),
            [Command::Recall([3, 4].map(Round).into_iter().collect())]
        );
    }
}
