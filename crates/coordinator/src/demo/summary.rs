//! Formats the report of a replay as text tables.

use reticent_fusion::EventMetrics;
use reticent_lab::{Baselines, Report};

use crate::format::{format_bytes, format_number, format_percent, format_table};

/// Extracts a metric that a report may have.
pub type Metric = fn(&Report) -> Option<f64>;

struct MetricRow {
    title: &'static str,
    metric: Metric,
    format: fn(f64) -> String,
}

impl MetricRow {
    const fn new(title: &'static str, metric: Metric, format: fn(f64) -> String) -> Self {
        Self { title, metric, format }
    }
}

const METRIC_ROWS: &[MetricRow] = &[
    MetricRow::new("slices sent", |run| Some(run.slices_sent), format_percent),
    MetricRow::new("messages", |run| Some(run.wire.messages as f64), |count| count.to_string()),
    MetricRow::new("wire bytes", |run| Some(run.wire.bytes as f64), format_bytes),
    MetricRow::new(
        "  per device and round",
        |run| Some(run.wire.bytes_per_device_round),
        |bytes| format!("{bytes:.1} B"),
    ),
    MetricRow::new(
        "joining and first weights",
        |run| Some(run.wire.first_weight_bytes as f64),
        format_bytes,
    ),
    MetricRow::new("live accuracy", |run| run.live_accuracy, format_percent),
    MetricRow::new("  averaged over classes", |run| run.live_balanced_accuracy, format_percent),
    MetricRow::new("  of the majority class", |run| run.commonest_class_accuracy, format_percent),
    MetricRow::new("live calibration error", |run| run.live_ece, format_number),
    MetricRow::new("marked unfamiliar", |run| Some(run.live_unfamiliar), format_percent),
    MetricRow::new("test accuracy, first model", |run| run.first_test_accuracy, format_percent),
    MetricRow::new("test accuracy, after learning", |run| run.test_accuracy, format_percent),
    MetricRow::new("live mean error", |run| run.live_mae, format_number),
    MetricRow::new("targets inside the 90% interval", |run| run.live_coverage_90, format_percent),
    MetricRow::new("test mean error, first model", |run| run.first_test_mae, format_number),
    MetricRow::new("test mean error, after learning", |run| run.test_mae, format_number),
    MetricRow::new("test negative log-likelihood", |run| run.test_nll, format_number),
];

/// Formats `report` by device, by class, and for the fleet next to the `passive` baseline.
pub fn format_summary(report: &Report, passive: &Report) -> String {
    let fleet_rows = METRIC_ROWS.iter().filter_map(|MetricRow { title, metric, format }| {
        Some(vec![title.to_string(), format(metric(report)?), format(metric(passive)?)])
    });
    let classes =
        if report.classes.is_empty() { String::new() } else { format_class_table(report) + "\n\n" };
    let format_ratio = |baseline_bytes: u64| match baseline_bytes as f64 / report.wire.bytes as f64
    {
        ratio @ 1.0.. => format!("{ratio:.1} times fewer"),
        ratio => format!("{:.1} times more", 1.0 / ratio),
    };
    format!(
        "\n{}\n\n{classes}{}\n\n{}{} rounds, on {} bytes than sending everything, and {} than JSON every round.",
        format_device_table(report),
        format_table(["fleet", &report.policy.to_string(), "sending everything"], fleet_rows),
        format_baselines(report),
        report.rounds,
        format_ratio(passive.wire.bytes),
        format_ratio(report.wire.json_bytes),
    )
}

/// Formats the test score of the fleet beside those of simple alternatives, and names each one that
/// it does not beat. Returns an empty string if there are no test rows.
pub fn format_baselines(report: &Report) -> String {
    let (title, fleet_score, format, sign): (_, _, fn(f64) -> String, _) =
        match (report.test_accuracy, report.test_mae) {
            (Some(accuracy), _) => ("test accuracy", accuracy, format_percent, 1.0),
            (_, Some(error)) => ("test mean error", error, format_number, -1.0),
            _ => return String::new(),
        };
    let Baselines { constant, linear, best_device } = report.test_baselines;
    let baselines = [
        (if sign > 0.0 { "the commonest class" } else { "the mean target" }, constant),
        ("a linear model on every slice", linear),
        ("the best single device", best_device),
    ];
    let baselines = baselines.into_iter().filter_map(|(name, score)| Some((name, score?)));
    let rows = std::iter::once(("the fleet", fleet_score))
        .chain(baselines.clone())
        .map(|(name, score)| vec![name.to_owned(), format(score)]);
    let warnings = baselines
        .filter(|(_, score)| sign * score >= sign * fleet_score)
        .map(|(name, _)| format!("On the test rows, the fleet does not beat {name}.\n"));
    format!("{}\n\n{}", format_table(["model", title], rows), String::from_iter(warnings))
}

fn format_device_table(report: &Report) -> String {
    let rows = report.devices.iter().map(|device| {
        let score = device.test_accuracy.map(format_percent).or(device.test_mae.map(format_number));
        let [uplink, downlink] = [device.wire.uplink_bytes, device.wire.downlink_bytes]
            .map(|count| format_bytes(count as f64));
        vec![
            device.name.to_string(),
            format_percent(device.slices_sent),
            uplink,
            downlink,
            score.unwrap_or_default(),
        ]
    });
    format_table(["device", "slices sent", "bytes up", "bytes down", "alone, on test rows"], rows)
}

fn format_class_table(report: &Report) -> String {
    let rows = report.classes.iter().map(|(name, class)| {
        let EventMetrics { events, missed, false_alarms, delay_rounds } = class.events;
        let rates = [class.recall, class.precision].map(|rate| rate.map_or_default(format_percent));
        let counts = [events, missed, false_alarms].map(|count| count.to_string());
        let delay = delay_rounds.map_or_default(|rounds| format!("{rounds:.1}"));
        [&[name.to_string()][..], &rates, &counts, &[delay]].concat()
    });
    format_table(
        ["class", "recall", "precision", "events", "missed", "false alarms", "rounds to detect"],
        rows,
    )
}
