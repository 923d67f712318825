//! One summary for each of a site's fleets.

use jiff::Timestamp;
use reticent_fusion::{Alert, AlertKind, Forecast, Prediction};
use reticent_protocol::{ModelVersion, Name};
use serde::{Deserialize, Serialize};

use super::request::ApiError;
use super::status::StatusResponse;

/// The alerts, and the missing devices, that one summary lists.
const MAX_LISTED: usize = 10;

#[derive(Debug, Serialize, Deserialize)]
pub struct Overview {
    /// In order of state, and then of name.
    pub fleets: Vec<FleetSummary>,
}

/// In order of urgency.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FleetState {
    Failed,
    Alarm,
    Alert,
    Degraded,
    Waiting,
    Ok,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FleetSummary {
    pub fleet: Name,
    pub state: FleetState,
    pub error: Option<String>,
    pub waiting_for: Option<String>,
    pub model_version: Option<ModelVersion>,
    pub prediction: Option<LatestPrediction>,
    pub alert_count: usize,
    /// Alarms come first, and then each kind in order of age.
    pub alerts: Vec<Alert>,
    pub device_count: usize,
    pub missing_count: usize,
    pub missing_devices: Vec<Name>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LatestPrediction {
    pub time: Timestamp,
    pub alarm: bool,
    pub unfamiliar: bool,
    #[serde(flatten)]
    pub forecast: Forecast,
}

/// A fleet's status, or the reason why it has none.
pub type FleetStatus = (Name, Result<Box<StatusResponse>, ApiError>);

impl FromIterator<FleetStatus> for Overview {
    fn from_iter<I: IntoIterator<Item = FleetStatus>>(statuses: I) -> Self {
        let summarise = |(fleet, result): FleetStatus| match result {
            Ok(response) => FleetSummary::from_status(*response),
            Err(error) => FleetSummary::from_error(fleet, &error),
        };
        let mut fleets = Vec::from_iter(statuses.into_iter().map(summarise));
        fleets.sort_by_key(|summary| (summary.state, summary.fleet.clone()));
        Overview { fleets }
    }
}

impl FleetSummary {
    fn from_status(StatusResponse { fleet, prediction, status, .. }: StatusResponse) -> Self {
        let mut alerts = status.alerts;
        alerts.sort_by_key(|alert| (alert.kind, alert.id));
        let missing = Vec::from_iter(status.devices.iter().filter(|device| !device.present));
        FleetSummary {
            state: match alerts.first() {
                Some(Alert { kind: AlertKind::Alarm, .. }) => FleetState::Alarm,
                Some(_) => FleetState::Alert,
                None if !missing.is_empty() => FleetState::Degraded,
                None if status.model_version.is_none() => FleetState::Waiting,
                None => FleetState::Ok,
            },
            error: None,
            waiting_for: status.waiting_for,
            model_version: status.model_version,
            prediction: prediction.map(
                |Prediction { time, alarm, unfamiliar, forecast, .. }| LatestPrediction {
                    time,
                    alarm,
                    unfamiliar,
                    forecast,
                },
            ),
            alert_count: alerts.len(),
            alerts: alerts.into_iter().take(MAX_LISTED).collect(),
            device_count: status.devices.len(),
            missing_count: missing.len(),
            missing_devices: missing
                .iter()
                .take(MAX_LISTED)
                .map(|device| device.name.clone())
                .collect(),
            fleet,
        }
    }

    fn from_error(fleet: Name, error: &ApiError) -> Self {
        FleetSummary {
            fleet,
            state: FleetState::Failed,
            error: Some(error.to_string()),
            waiting_for: None,
            model_version: None,
            prediction: None,
            alert_count: 0,
            alerts: Vec::new(),
            device_count: 0,
            missing_count: 0,
            missing_devices: Vec::new(),
        }
    }
}
