//! Queries for the stored predictions and labels of a range of rounds.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use reticent_fusion::{Estimate, Forecast, Prediction};
use reticent_model::Label;
use reticent_protocol::Round;
use serde::{Deserialize, Serialize};

use super::history::HistoryContext;
use super::time::TimeRange;
use super::view::FleetView;
use crate::host::FleetMetadata;
use crate::storage::{ALL_ROUNDS, History};

const MAX_PREDICTIONS: usize = 1_000;
/// The limit on rounds times devices in a timeline page. A stored prediction lists every device.
const MAX_PAGE_CELLS: usize = 20_000;
const MAX_LABEL_PAGE_ROUNDS: u64 = 10_000;

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PredictionQuery {
    /// The default is 1 without a time range, and [`MAX_PREDICTIONS`] with one.
    count: Option<usize>,
    from: Option<String>,
    to: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct TimelinePage {
    /// The first round of the page. It is after the requested start if the range is too long.
    start: Round,
    predictions: Vec<PredictionSummary>,
}

#[derive(Debug, Serialize)]
struct PredictionSummary {
    round: Round,
    #[serde(flatten)]
    forecast: ForecastSummary,
    alarm: bool,
    unfamiliar: bool,
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
enum ForecastSummary {
    Classification { class: Arc<str>, confidence: f32 },
    Regression { targets: Vec<Estimate> },
}

/// Consecutive rounds with the same label, in the JSON format of a label request.
#[derive(Debug, Serialize)]
pub struct LabelRun {
    rounds: Range<Round>,
    #[serde(flatten)]
    value: LabelValue,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "kebab-case")]
enum LabelValue {
    Label(Arc<str>),
    Target(BTreeMap<String, f32>),
}

impl From<Prediction> for PredictionSummary {
    fn from(Prediction { round, forecast, alarm, unfamiliar, .. }: Prediction) -> Self {
        let forecast = match forecast {
            Forecast::Classification { class, confidence, .. } => {
                ForecastSummary::Classification { class, confidence }
            }
            Forecast::Regression { targets } => ForecastSummary::Regression { targets },
        };
        PredictionSummary { round, forecast, alarm, unfamiliar }
    }
}

impl LabelValue {
    fn new(label: &Label, targets: &[String]) -> Self {
        match label {
            Label::Class(class) => LabelValue::Label(class.clone()),
            Label::Targets(values) => {
                let named_values = targets.iter().cloned().zip(values.iter().copied());
                LabelValue::Target(named_values.filter(|(_, value)| value.is_finite()).collect())
            }
        }
    }
}

/// Returns the first round whose prediction must not be shown yet. In a replay, `view.fusion` is up
/// to one frame ahead of `view.now`.
pub fn get_end_round(view: &FleetView<impl History>) -> Round {
    if view.replay.is_some() { view.current_round() } else { ALL_ROUNDS.end }
}

pub fn load_newest_prediction(view: &FleetView<impl History>) -> Option<Prediction> {
    load_latest_predictions(view.history, view.metadata, Round(0)..get_end_round(view), 1).pop()
}

/// Returns the newest `limit` predictions in `rounds`, newest first, with wall-clock times.
fn load_latest_predictions(
    history: &impl History,
    metadata: &FleetMetadata,
    rounds: Range<Round>,
    limit: usize,
) -> Vec<Prediction> {
    let mut predictions = history.load_latest_predictions(rounds, limit);
    predictions.iter_mut().for_each(|prediction| metadata.set_wall_time(prediction));
    predictions
}

pub fn load_predictions(
    context: &HistoryContext,
    history: &impl History,
    PredictionQuery { count, from, to }: PredictionQuery,
) -> Result<Vec<Prediction>> {
    let count = count.unwrap_or(if from.is_some() || to.is_some() { MAX_PREDICTIONS } else { 1 });
    ensure!(
        count <= MAX_PREDICTIONS,
        "`count` is {count}; expected at most {MAX_PREDICTIONS}. For more, use `coordinator export`"
    );
    let mut rounds = TimeRange { from, to }.to_rounds(&context.metadata, context.now)?;
    rounds.end = rounds.end.min(context.end_round);
    Ok(load_latest_predictions(history, &context.metadata, rounds, count))
}

/// Summarises the predictions of `rounds`, or of as many of its last rounds as fit in a page.
pub fn load_page(
    context: &HistoryContext,
    history: &impl History,
    rounds: Range<Round>,
) -> TimelinePage {
    let device_count = context.devices.len().max(1);
    let page_rounds = (MAX_PAGE_CELLS / device_count).clamp(1, MAX_PREDICTIONS);
    let start = rounds.start.max(Round(rounds.end.0.saturating_sub(page_rounds as u64)));
    let predictions = history.load_latest_predictions(start..rounds.end, page_rounds);
    TimelinePage { start, predictions: predictions.into_iter().rev().map(Into::into).collect() }
}

pub fn load_label_runs(
    context: &HistoryContext,
    history: &impl History,
    Range { start, end }: Range<Round>,
) -> Result<Vec<LabelRun>> {
    ensure!(
        start <= end && end.since(start) <= MAX_LABEL_PAGE_ROUNDS,
        "`end` is {end}; expected 0 to {MAX_LABEL_PAGE_ROUNDS} rounds after `start`, which is {start}"
    );
    let labels = history.load_labels(start..end);
    let runs = labels.chunk_by(|(round, label), (next_round, next_label)| {
        *round + 1 == *next_round && label == next_label
    });
    let to_label_run = |run: &[(Round, Label)]| {
        let (start, label) = &run[0];
        let value = LabelValue::new(label, &context.metadata.targets);
        LabelRun { rounds: *start..*start + run.len() as u64, value }
    };
    Ok(runs.map(to_label_run).collect())
}
