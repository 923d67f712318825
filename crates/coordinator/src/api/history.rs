//! Queries that read a range of stored rounds.
//!
//! They need no access to the state machine, so the daemon runs them outside its event loop.

use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
pub use reticent_fusion::UsualRange;
use reticent_model::DeviceId;
use reticent_protocol::{Name, Round};
use serde::{Deserialize, Serialize};

use super::alerts::{self, AlertQuery};
use super::request::Response;
use super::slices::{self, SliceQuery};
use super::summary::{self, SummaryQuery};
use super::timeline::{self, PredictionQuery};
use super::view::FleetView;
use crate::host::FleetMetadata;
use crate::storage::History;

#[derive(Debug, Serialize, Deserialize)]
pub enum HistoryQuery {
    Alerts(AlertQuery),
    Predictions(PredictionQuery),
    Slices(SliceQuery),
    Summary(SummaryQuery),
    Timeline(Range<Round>),
    Labels(Range<Round>),
}

/// A copy of the fleet's state that a [`HistoryQuery`] needs.
#[derive(Debug)]
pub struct HistoryContext {
    pub metadata: FleetMetadata,
    /// The current fleet time.
    pub now: Duration,
    pub current_round: Round,
    /// Rounds from this one on are stored, but must not be shown yet.
    pub end_round: Round,
    /// The active devices.
    pub devices: Vec<DeviceDescription>,
}

#[derive(Debug)]
pub struct DeviceDescription {
    pub id: DeviceId,
    pub name: Name,
    pub features: Vec<FeatureDescription>,
}

#[derive(Clone, Debug, Serialize)]
pub struct FeatureDescription {
    pub name: String,
    pub usual: Option<UsualRange>,
}

impl HistoryContext {
    pub fn new(view: &FleetView<impl History>) -> Self {
        let mut devices = Vec::new();
        for (index, device) in view.fusion.devices().iter().enumerate() {
            let id = DeviceId(index);
            let describe_feature = |(feature, name): (usize, &String)| FeatureDescription {
                name: name.clone(),
                usual: view.fusion.find_usual_range(id, feature),
            };
            if !device.retired {
                let features = device.features.iter().enumerate().map(describe_feature).collect();
                devices.push(DeviceDescription { id, name: device.name.clone(), features });
            }
        }
        HistoryContext {
            metadata: view.metadata.clone(),
            now: view.now,
            current_round: view.current_round(),
            end_round: timeline::get_end_round(view),
            devices,
        }
    }
}

impl HistoryQuery {
    pub fn run(self, context: &HistoryContext, history: &impl History) -> Result<Response> {
        Ok(match self {
            HistoryQuery::Alerts(query) => {
                Response::Alerts(alerts::load_alerts(context, history, query)?)
            }
            HistoryQuery::Predictions(query) => {
                Response::Predictions(timeline::load_predictions(context, history, query)?)
            }
            HistoryQuery::Slices(query) => {
                Response::Slices(slices::load_series(context, history, query)?)
            }
            HistoryQuery::Summary(query) => {
                Response::Summary(summary::load_summary(context, history, query)?)
            }
            HistoryQuery::Timeline(rounds) => {
                Response::Timeline(timeline::load_page(context, history, rounds))
            }
            HistoryQuery::Labels(rounds) => {
                Response::Labels(timeline::load_label_runs(context, history, rounds)?)
            }
        })
    }
}
