//! Formats the overview of a site's fleets.

use super::{StatusReport, format_forecast, format_local_time};
use crate::api::{FleetSummary, Overview};
use crate::format::{format_table, format_variant};

pub fn format_overview(report: &StatusReport<Overview>) -> String {
    let fleets = &report.response.fleets;
    let daemon_state = if report.is_running { "running" } else { "not running" };
    let counts = (fleets.chunk_by(|summary, next| summary.state == next.state))
        .map(|group| format!(", {} {}", group.len(), format_variant(group[0].state)));
    let header = ["fleet", "state", "prediction", "at", "open alerts", "missing devices"];
    let sections = [
        format!("{} fleets, {daemon_state}{}", fleets.len(), String::from_iter(counts)),
        format_table(header, fleets.iter().map(format_row)),
        Vec::from_iter(fleets.iter().filter_map(format_problem)).join("\n"),
    ];
    sections.join("\n\n").trim_end().to_owned()
}

fn format_row(summary: &FleetSummary) -> Vec<String> {
    let FleetSummary { missing_count, device_count, .. } = summary;
    let prediction = summary.prediction.as_ref();
    vec![
        summary.fleet.to_string(),
        format_variant(summary.state),
        prediction.map_or_default(|prediction| {
            if prediction.unfamiliar {
                "unfamiliar".to_owned()
            } else {
                format_forecast(&prediction.forecast)
            }
        }),
        prediction.map_or_default(|prediction| format_local_time(prediction.time)),
        summary.alert_count.to_string(),
        if summary.error.is_some() {
            String::new()
        } else {
            format!("{missing_count} of {device_count}")
        },
    ]
}

/// Returns a line with the most urgent cause of the fleet's state.
fn format_problem(summary: &FleetSummary) -> Option<String> {
    let missing = Vec::from_iter(summary.missing_devices.iter().map(ToString::to_string));
    let problem = (summary.error.clone())
        .or(summary.alerts.first().map(|alert| alert.reason.clone()))
        .or((!missing.is_empty()).then(|| format!("missing {}", missing.join(", "))))
        .or(summary.waiting_for.as_ref().map(|requirement| format!("waiting for {requirement}")))?;
    Some(format!("{}: {}", summary.fleet, problem.replace(char::is_control, " ")))
}
