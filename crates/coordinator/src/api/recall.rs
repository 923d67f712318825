//! The request to recall a span's slices from the devices' history, without labelling it.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use reticent_fusion::MAX_RECALL_ROUNDS;
use reticent_protocol::Round;
use reticent_signal::HumanDuration;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::label::LabelRequest;
use super::view::FleetView;

/// The limit on rounds times devices. The event loop reads the stored evidence of each.
const MAX_RECALL_CELLS: usize = 200_000;

/// The fields have the same meaning as in a [`LabelRequest`].
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RecallRequest {
    pub from: Option<Value>,
    pub to: Option<Value>,
    pub last: Option<HumanDuration>,
    pub rounds: Option<Range<Round>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RecallResponse {
    pub rounds: Range<Round>,
}

impl RecallRequest {
    /// Returns the requested rounds that have ended.
    pub fn resolve_rounds<H>(self, view: &FleetView<H>) -> Result<Range<Round>> {
        let RecallRequest { from, to, last, rounds } = self;
        let has_start = from.is_some() || last.is_some() || rounds.is_some();
        ensure!(has_start, "the request has no span; expected `from`, `last` or `rounds`");
        let span = LabelRequest { from, to, last, rounds, ..LabelRequest::default() };
        let timing = &view.fusion.plan().timing;
        let rounds = (span.resolve_rounds(view.now, &view.metadata.clock, timing)?.into_iter())
            .reduce(|left, right| left.start.min(right.start)..left.end.max(right.end))
            .map(|rounds| rounds.start..rounds.end.min(view.current_round()))
            .filter(|rounds| !rounds.is_empty())
            .context("the span has no round that has ended; expected a span in the past")?;
        let round_count = rounds.end.since(rounds.start);
        let device_count = view.fusion.devices().len().max(1);
        let max_count = MAX_RECALL_ROUNDS.min(MAX_RECALL_CELLS / device_count) as u64;
        ensure!(
            round_count <= max_count,
            "the span has {round_count} rounds; expected at most {max_count}. Split it"
        );
        Ok(rounds)
    }
}
