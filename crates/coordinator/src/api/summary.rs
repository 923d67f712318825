//! Predictions and labels over a range of any length, aggregated into buckets.

use anyhow::{Result, ensure};
use reticent_protocol::Round;
use serde::{Deserialize, Serialize};

use super::buckets::{MAX_POINTS, plan_buckets};
use super::history::HistoryContext;
use crate::storage::{Buckets, Counts, History, Rollup, Series, Statistics};

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SummaryQuery {
    start: Round,
    end: Round,
    /// The minimum number of rounds in a bucket.
    #[serde(default)]
    step: u64,
}

#[derive(Debug, Serialize)]
pub struct Summary {
    #[serde(flatten)]
    buckets: Buckets,
    #[serde(rename = "complete")]
    is_complete: bool,
    predictions: Vec<BucketSummary>,
    labels: Vec<BucketSummary>,
}

#[derive(Debug, Serialize)]
struct BucketSummary {
    #[serde(flatten)]
    counts: Counts,
    /// The mean confidence of the predictions in `counts.classes`.
    #[serde(skip_serializing_if = "Option::is_none")]
    confidence: Option<f32>,
    /// For predictions, `min` and `max` are the bounds of their intervals.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    targets: Vec<Statistics>,
}

pub fn load_summary(
    context: &HistoryContext,
    history: &impl History,
    SummaryQuery { start, end, step }: SummaryQuery,
) -> Result<Summary> {
    ensure!(start <= end, "`end` is {end}; expected at least `start`, which is {start}");
    let end = end.min(context.current_round);
    // Decoding a prediction takes longer than reading other rows, and it lists every device.
    let rows_per_round = 3 + context.devices.len() as u64 / 10;
    let buckets = plan_buckets(start.min(end)..end, MAX_POINTS, step, rows_per_round);
    let [predictions, labels] =
        [Series::Predictions, Series::Labels].map(|series| history.load_rollups(series, &buckets));
    let summarise = |Rollup { counts, values }| match context.metadata.targets[..] {
        [] => {
            let confidence = values.first().map(|statistics| statistics.mean);
            BucketSummary { counts, confidence, targets: Vec::new() }
        }
        _ => BucketSummary { counts, confidence: None, targets: values },
    };
    Ok(Summary {
        buckets,
        is_complete: predictions.is_complete && labels.is_complete,
        predictions: predictions.rollups.into_iter().map(summarise).collect(),
        labels: labels.rollups.into_iter().map(summarise).collect(),
    })
}
