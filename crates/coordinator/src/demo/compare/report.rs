//! Formats the results of a comparison as Markdown.

use reticent_fusion::Policy;
use reticent_lab::comparison::{ACCURACY_TOLERANCE, ERROR_TOLERANCE, Trial};

use crate::demo::summary::Metric;
use crate::format::{format_percent, format_table};

/// The link rates of the active-sampling paper: constrained Bluetooth, Bluetooth and Wi-Fi.
pub const KILOBITS_PER_SECOND: [u32; 3] = [200, 700, 5_000];

struct MetricColumn {
    title: &'static str,
    metric: Metric,
    /// The factor that converts the metric to the unit in `title`.
    scale: f64,
    decimals: usize,
    shows_deviation: bool,
}

impl MetricColumn {
    const fn new(title: &'static str, metric: Metric, scale: f64, decimals: usize) -> Self {
        Self { title, metric, scale, decimals, shows_deviation: false }
    }

    const fn with_deviation(self) -> Self {
        Self { shows_deviation: true, ..self }
    }

    fn format_cell(&self, trial: &Trial) -> String {
        let format = |value: f64| format!("{:.*}", self.decimals, value * self.scale);
        let deviation = trial.compute_deviation(self.metric).filter(|_| self.shows_deviation);
        let deviation = deviation.map_or_default(|deviation| format!(" ± {}", format(deviation)));
        trial.compute_mean(self.metric).map_or_default(format) + &deviation
    }
}

const METRIC_COLUMNS: &[MetricColumn] = &[
    MetricColumn::new("slices %", |run| Some(run.slices_sent), 100.0, 1),
    MetricColumn::new("wire B/round", |run| Some(run.wire.bytes_per_device_round), 1.0, 1),
    MetricColumn::new("messages", |run| Some(run.wire.messages as f64), 1.0, 0),
    MetricColumn::new(
        "times fewer than JSON",
        |run| Some(run.wire.json_bytes as f64 / run.wire.bytes as f64),
        1.0,
        1,
    ),
    MetricColumn::new("MQTT kB", |run| Some(run.total_bytes() as f64), 1e-3, 0),
    MetricColumn::new("live %", |run| run.live_accuracy, 100.0, 2).with_deviation(),
    MetricColumn::new("balanced %", |run| run.live_balanced_accuracy, 100.0, 2),
    MetricColumn::new("majority class %", |run| run.commonest_class_accuracy, 100.0, 1),
    MetricColumn::new("events missed", |run| run.sum_events(|events| events.missed), 1.0, 1),
    MetricColumn::new("false alarms", |run| run.sum_events(|events| events.false_alarms), 1.0, 1),
    MetricColumn::new("test %", |run| run.test_accuracy, 100.0, 2).with_deviation(),
    MetricColumn::new("live ECE", |run| run.live_ece, 1.0, 3),
    MetricColumn::new("live MAE", |run| run.live_mae, 1.0, 3).with_deviation(),
    MetricColumn::new("test MAE", |run| run.test_mae, 1.0, 3).with_deviation(),
    MetricColumn::new("coverage %", |run| run.live_coverage_90, 100.0, 1),
    MetricColumn::new("delay s", |run| Some(run.delay_seconds), 1.0, 1),
];

fn format_title(trial: &Trial) -> String {
    match trial.runs[0].budget < 1.0 && trial.policy().takes_budget() {
        true => format!("{} at {}", trial.variant.name, trial.runs[0].budget),
        false => trial.variant.name.clone(),
    }
}

pub fn format_measured_table(trials: &[Trial]) -> String {
    let columns =
        METRIC_COLUMNS.iter().filter(|column| trials[0].compute_mean(column.metric).is_some());
    let rows = trials.iter().map(|trial| {
        let cells = columns.clone().map(|column| column.format_cell(trial));
        std::iter::once(format_title(trial)).chain(cells).collect()
    });
    format_table(
        std::iter::once("measured").chain(columns.clone().map(|column| column.title)),
        rows,
    )
}

/// Estimates the time and energy of the devices' radios from their wire bytes.
pub struct RadioModel {
    pub send_watts: f64,
    pub receive_watts: f64,
}

pub struct RadioCost {
    pub seconds: f64,
    pub joules: f64,
}

impl RadioModel {
    pub fn compute_cost(&self, trial: &Trial, kbps: u32) -> RadioCost {
        let compute_seconds = |bytes: Metric| {
            trial.compute_mean(bytes).unwrap_or_default() * 8.0 / (1e3 * f64::from(kbps))
        };
        let uplink = compute_seconds(|run| Some(run.wire.uplink_bytes as f64));
        let downlink = compute_seconds(|run| Some(run.wire.downlink_bytes as f64));
        RadioCost {
            seconds: uplink + downlink,
            joules: uplink * self.send_watts + downlink * self.receive_watts,
        }
    }

    pub fn format_table(&self, trials: &[Trial]) -> String {
        let header = std::iter::once("modelled".to_owned())
            .chain(KILOBITS_PER_SECOND.map(|kbps| format!("{kbps} kbps")));
        let rows = trials.iter().map(|trial| {
            let costs = KILOBITS_PER_SECOND.map(|kbps| self.compute_cost(trial, kbps));
            let cells =
                costs.map(|RadioCost { seconds, joules }| format!("{seconds:.1} s, {joules:.1} J"));
            std::iter::once(format_title(trial)).chain(cells).collect()
        });
        format!(
            "Radio time and energy of all devices together, modelled from wire bytes alone, at an assumed\n\
             {} W to send and {} W to receive. Radio wake-ups and computation are excluded.\n\n{}",
            self.send_watts,
            self.receive_watts,
            format_table(header, rows),
        )
    }
}

pub fn format_advice(trial: &Trial) -> String {
    let option = match trial.policy() {
        Policy::Adaptive => match trial.variant.sampling.budget {
            Some(budget) => format!("--budget {budget}"),
            None => format!("--tolerance {}", trial.variant.sampling.tolerance),
        },
        other => format!("--policy {other}"),
    };
    let criterion = match trial.runs[0].live_mae {
        Some(_) => format!("whose live error is within {} of", format_percent(ERROR_TOLERANCE)),
        None => format!(
            "whose live accuracy, overall and averaged over classes, is within {} point of",
            100.0 * ACCURACY_TOLERANCE
        ),
    };
    let event_criterion = match trial.runs[0].classes.values().any(|class| class.is_scarce) {
        true => ",\nand which detects about as many events of alarms and rare classes",
        false => "",
    };
    format!(
        "\nAdvice: {option}. Of the settings tried, it sends the fewest bytes among those\n\
         {criterion} sending every slice{event_criterion}.\nTest rows were not used for this choice.\n"
    )
}
