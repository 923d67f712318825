//! The query for the alerts of a time range.

use anyhow::{Result, ensure};
use reticent_fusion::Alert;
use serde::{Deserialize, Serialize};

use super::history::HistoryContext;
use super::time::TimeRange;
use crate::storage::History;

const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 1_000;

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AlertQuery {
    from: Option<String>,
    to: Option<String>,
    limit: Option<usize>,
}

/// Returns the alerts that overlap the time range, newest first.
pub fn load_alerts(
    context: &HistoryContext,
    history: &impl History,
    query: AlertQuery,
) -> Result<Vec<Alert>> {
    let AlertQuery { from, to, limit } = query;
    let limit = limit.unwrap_or(DEFAULT_LIMIT);
    ensure!((1..=MAX_LIMIT).contains(&limit), "`limit` is {limit}; expected 1 to {MAX_LIMIT}");
    let rounds = TimeRange { from, to }.to_rounds(&context.metadata, context.now)?;
    let mut alerts = history.load_alerts(rounds.start..rounds.end.min(context.end_round), limit);
    alerts.iter_mut().for_each(|alert| context.metadata.set_alert_times(alert));
    Ok(alerts)
}
