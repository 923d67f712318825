//! The response to a status query.

use std::sync::Arc;

use jiff::Timestamp;
use reticent_fusion::{LabelQuery, Prediction, Status};
use reticent_protocol::{Name, Round};
use serde::{Deserialize, Serialize};

use super::timeline::load_newest_prediction;
use super::view::{FleetView, ReplayState};
use crate::storage::History;

#[derive(Debug, Serialize, Deserialize)]
pub struct StatusResponse {
    pub fleet: Name,
    /// Set during a replay, whose times are virtual.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replay: Option<ReplayState>,
    pub clock: ClockStatus,
    pub task: TaskStatus,
    /// The newest prediction.
    pub prediction: Option<Prediction>,
    #[serde(flatten)]
    pub status: Status,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ClockStatus {
    /// The current round.
    pub round: Round,
    /// The start time of `round`.
    pub time: Timestamp,
    /// The length of a round, in seconds.
    pub period: f64,
    /// The first round that can still get a prediction.
    pub open_round: Option<Round>,
}

/// The classes or targets that a label can name.
#[derive(Debug, Serialize, Deserialize)]
pub struct TaskStatus {
    pub classes: Vec<Arc<str>>,
    pub targets: Vec<String>,
}

pub fn build_status(view: &FleetView<impl History>) -> StatusResponse {
    let (metadata, round) = (view.metadata, view.current_round());
    let mut status = view.fusion.build_status(view.now);
    // In a replay, `fusion` is up to one frame ahead of `view.now`.
    status.label_queries.retain(|query| query.rounds.end <= round);
    for LabelQuery { rounds, from, to, .. } in &mut status.label_queries {
        (*from, *to) = (metadata.to_start_time(rounds.start), metadata.to_start_time(rounds.end));
    }
    status.alerts.retain(|alert| view.replay.is_none() || alert.start_round < round);
    status.alerts.iter_mut().for_each(|alert| metadata.set_alert_times(alert));
    StatusResponse {
        fleet: view.fleet.clone(),
        replay: view.replay,
        clock: ClockStatus {
            round,
            time: metadata.to_start_time(round),
            period: metadata.period.as_secs_f64(),
            open_round: view.fusion.next_round().map(|next_round| next_round.min(round)),
        },
        task: TaskStatus { classes: metadata.classes.clone(), targets: metadata.targets.clone() },
        prediction: load_newest_prediction(view),
        status,
    }
}
