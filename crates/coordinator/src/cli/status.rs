//! `coordinator status`: prints the state of a fleet, or an overview of several.

mod overview;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use reticent_fusion::{
    Alert, Calibration, DeviceStatus, Estimate, Forecast, Prediction, QueryReason, Status,
};
use reticent_service::exit::ignore_broken_pipe;
use serde::Serialize;

use super::fleet_option::FleetOption;
use crate::api::{Client, StatusResponse};
use crate::format::{
    format_bytes, format_device_value, format_number, format_percent, format_table, format_variant,
};
use crate::site::Site;

const MAX_LISTED_FEATURES: usize = 4;
const SELECTIVE_LABELS_NOTE: &str = "unknown: the labelled rounds are not a random sample";

/// Show the latest prediction, the live metrics and the state of each device, or an overview of several fleets
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  coordinator status site
  coordinator status site --json | jq .prediction")]
pub struct Args {
    /// The site directory
    #[arg(value_name = "DIR", default_value = ".")]
    site_directory: PathBuf,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    fleet: FleetOption,
}

#[derive(Serialize)]
struct StatusReport<T = StatusResponse> {
    #[serde(rename = "running")]
    is_running: bool,
    #[serde(flatten)]
    response: T,
}

pub fn run(args: Args) -> Result<()> {
    let site = Site::open(&args.site_directory)?;
    let mut client = Client::connect(&site)?;
    let is_running = client.is_daemon_running();
    let text = if args.fleet.name.is_none() && site.list_fleets()?.len() != 1 {
        let report = StatusReport { is_running, response: client.get_overview()? };
        if args.json {
            serde_json::to_string_pretty(&report)?
        } else {
            overview::format_overview(&report)
        }
    } else {
        let fleet = site.resolve_fleet(args.fleet.name.as_ref())?;
        let report = StatusReport { is_running, response: client.get_status(&fleet)? };
        if args.json { serde_json::to_string_pretty(&report)? } else { format_status(&report) }
    };
    // Releases the site's lock before writing to a pipe that may block.
    drop(client);
    ignore_broken_pipe(writeln!(io::stdout(), "{text}").map_err(Into::into))
}

fn format_status(report: &StatusReport) -> String {
    let status = &report.response.status;
    let sections = [
        Some(format_summary(report)),
        format_devices(status),
        format_classes(status),
        format_label_queries(status),
    ];
    Vec::from_iter(sections.into_iter().flatten()).join("\n\n")
}

fn format_summary(report: &StatusReport) -> String {
    let StatusResponse { fleet, prediction, status, .. } = &report.response;
    let daemon_state = if report.is_running { "running" } else { "not running" };
    let unlearned_alarms = status.unlearned_alarms.join(", ");
    let rows = [
        ("fleet", Some(format!("{fleet}, {daemon_state}"))),
        ("policy", Some(status.policy.to_string())),
        ("waiting for", status.waiting_for.clone()),
        ("model", status.model_version.map(|version| format!("version {version}"))),
        ("untrained alarms", (!unlearned_alarms.is_empty()).then_some(unlearned_alarms)),
        ("prediction", prediction.as_ref().map(format_prediction)),
        ("labelled rounds", Some(status.labelled_rounds.to_string())),
        ("live metrics", status.labels_are_selective.then(|| SELECTIVE_LABELS_NOTE.to_owned())),
        ("live accuracy", status.live_accuracy.map(format_percent)),
        ("majority baseline", status.commonest_class_accuracy.map(format_percent)),
        ("calibration error", status.live_ece.map(format_number)),
        ("mean absolute error", status.live_mae.map(format_number)),
        ("interval coverage", status.live_coverage_90.map(format_percent)),
        ("traffic", format_traffic(&status.devices)),
    ];
    let known_rows = rows.into_iter().filter_map(|(name, value)| Some((name, value?)));
    let drop_rows =
        status.dropped.iter().map(|(reason, count)| ("dropped", format!("{count} × {reason}")));
    let alert_rows = status.alerts.iter().map(|Alert { kind, start, reason, .. }| {
        let reason = reason.replace(char::is_control, " ");
        ("ALERT", format!("{kind} since {}: {reason}", format_local_time(*start)))
    });
    let rows = alert_rows.chain(known_rows).chain(drop_rows);
    Vec::from_iter(rows.map(|(name, value)| format!("{name:20} {value}"))).join("\n")
}

/// Formats `time` in the system's time zone, in a form that `coordinator label` accepts.
fn format_local_time(time: Timestamp) -> String {
    time.to_zoned_datetime(TimeZone::system()).strftime("%F %T%.f").to_string()
}

fn format_forecast(forecast: &Forecast) -> String {
    let format_estimate = |Estimate { name, mean, low, high }: &_| {
        format!("{name} {mean:.3} ({low:.3} to {high:.3})")
    };
    match forecast {
        Forecast::Classification { class, confidence, .. } => {
            format!("{class} ({})", format_percent((*confidence).into()))
        }
        Forecast::Regression { targets } => {
            Vec::from_iter(targets.iter().map(format_estimate)).join(", ")
        }
    }
}

fn format_prediction(prediction: &Prediction) -> String {
    let forecast = format_forecast(&prediction.forecast);
    let flags = [
        prediction.alarm.then_some(", ALARM"),
        prediction.unfamiliar.then_some(", unfamiliar"),
        (prediction.calibration == Calibration::Stale).then_some(", calibration stale"),
        (prediction.calibration == Calibration::Absent).then_some(", not calibrated"),
    ];
    let flags = String::from_iter(flags.into_iter().flatten());
    format!("{forecast} at {}{flags}", format_local_time(prediction.time))
}

fn format_traffic(devices: &[DeviceStatus]) -> Option<String> {
    let used_bytes: u64 = devices.iter().map(|device| device.wire_bytes).sum();
    let passive_bytes: u64 = devices.iter().map(|device| device.passive_wire_bytes).sum();
    let [used, passive] = [used_bytes, passive_bytes].map(|count| format_bytes(count as f64));
    (passive_bytes > 0)
        .then(|| format!("{used} on the wire, modelled (sending every slice: {passive})"))
}

fn format_device_state(device: &DeviceStatus) -> String {
    match device.fault {
        _ if !device.present => "absent".to_owned(),
        Some(fault) => format_variant(fault),
        None if device.missing_features.is_empty() => "present".to_owned(),
        None => format!("no value for {}", format_feature_names(&device.missing_features)),
    }
}

fn format_feature_names(names: &[String]) -> String {
    match names.split_at_checked(MAX_LISTED_FEATURES) {
        Some((listed, omitted @ [_, ..])) => {
            format!("{} and {} more", listed.join(", "), omitted.len())
        }
        _ => names.join(", "),
    }
}

fn format_devices(status: &Status) -> Option<String> {
    let format_row = |device: &DeviceStatus| {
        let sent_fraction =
            device.slices.values().sum::<u64>() as f64 / device.rounds.max(1) as f64;
        let cells = [
            Some(device.name.to_string()),
            Some(format_device_state(device)),
            Some(format_percent(sent_fraction.min(1.0))),
            Some(format_bytes(device.wire_bytes as f64)),
            device.value.map(format_device_value),
            Some(device.messages.to_string()),
            device.model_version.map(|version| version.to_string()),
            device.clock_skew.map(|seconds| format!("{:+} ms", (1e3 * seconds).round() as i64)),
            device.backlog.map(|frame_count| frame_count.to_string()),
        ];
        cells.map(Option::unwrap_or_default).into()
    };
    let header = [
        "device",
        "state",
        "slices sent",
        "wire bytes",
        "without it",
        "messages",
        "model",
        "clock skew",
        "backlog",
    ];
    (!status.devices.is_empty())
        .then(|| format_table(header, status.devices.iter().map(format_row)))
}

fn format_classes(status: &Status) -> Option<String> {
    let rows = status.classes.iter().map(|(name, class)| {
        let events = status.events.get(name).copied().unwrap_or_default();
        let cells = [
            Some(name.to_string()),
            Some(class.labelled.to_string()),
            class.recall().map(format_percent),
            class.precision().map(format_percent),
            Some(format!("{} of {}", events.missed, events.events)),
            Some(events.false_alarms.to_string()),
            events.delay_rounds.map(|rounds| format!("{rounds:.1} rounds")),
        ];
        cells.map(Option::unwrap_or_default).into()
    });
    let header = [
        "class",
        "rounds",
        "recall",
        "precision",
        "events missed",
        "false alarms",
        "detection delay",
    ];
    (!status.classes.is_empty()).then(|| format_table(header, rows))
}

fn format_label_queries(status: &Status) -> Option<String> {
    let rows = status.label_queries.iter().map(|query| {
        let reason = match query.reason {
            QueryReason::Uncertainty => "low confidence".to_owned(),
            reason => format_variant(reason),
        };
        // An unfamiliar span may belong to no known class.
        let is_familiar = matches!(query.reason, QueryReason::Uncertainty);
        let predicted_class = query.predicted_class.as_deref().filter(|_| is_familiar);
        let predicted_class = predicted_class.unwrap_or_default().to_owned();
        vec![format_local_time(query.from), format_local_time(query.to), reason, predicted_class]
    });
    let header = ["label requested from", "to", "reason", "predicted class"];
    (!status.label_queries.is_empty()).then(|| format_table(header, rows))
}
