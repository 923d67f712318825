//! The options that the replay commands share.

use std::path::PathBuf;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use reticent_lab::{LabelSchedule, SimulationConfig, SpanSelection, site};
use reticent_signal::{Recording, TableOptions, TableSummary};

use crate::cli::data::DataArgs;
use crate::site::{Config, normalize_alarms};

#[derive(Debug, clap::Args)]
pub struct SimulationArgs {
    /// The fraction of slices that may be sent [default: 1, 0.2 for shared-random, or 0.5 for the paper's policies]
    #[arg(long, value_name = "F")]
    pub budget: Option<f32>,

    /// The accuracy that `adaptive` may lose against sending every slice [default: 0.02]
    #[arg(long, value_name = "F")]
    tolerance: Option<f32>,

    /// The maximum number of rounds that a device buffers before it reports. The default is that of
    /// a site with default settings
    #[arg(long, value_name = "N", default_value_t = SimulationConfig::default().frame_rounds)]
    frame_rounds: u32,

    /// The delay of each label
    #[arg(long, value_name = "ROUNDS", default_value_t = 0)]
    label_delay: u64,

    /// The fraction of rounds that get a label
    #[arg(long = "label-share", value_name = "F", default_value_t = 1.0)]
    label_fraction: f64,

    /// Label only this many spans of ten rounds, which the coordinator selects
    #[arg(long, value_name = "N", conflicts_with_all = ["label_delay", "label_fraction"])]
    label_spans: Option<u32>,

    /// An alarm class. It is reported immediately, regardless of the frame and the budget
    #[arg(long = "alarm", value_name = "CLASS")]
    alarms: Vec<String>,

    /// The seed of all random choices
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,

    /// Take sampling, model, training, alarms and rounds.batch from this coordinator.toml
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    #[command(flatten)]
    pub input: DataArgs,
}

impl SimulationArgs {
    pub fn build_config(&self) -> Result<SimulationConfig> {
        let file = self.config.as_deref().map(Config::load).transpose()?;
        let Config { mut sampling, model, training, rounds, alarms, .. } = file.unwrap_or_default();
        sampling.budget = self.budget.or(sampling.budget);
        sampling.tolerance = self.tolerance.unwrap_or(sampling.tolerance);
        Ok(SimulationConfig {
            sampling,
            frame_rounds: self.frame_rounds,
            label_schedule: LabelSchedule {
                delay: self.label_delay,
                fraction: self.label_fraction,
                spans: self.label_spans.map(|count| SpanSelection::Queried(count.into())),
            },
            alarms: normalize_alarms(&[&alarms[..], &self.alarms].concat())?,
            model,
            training,
            seed: self.seed,
            batch_rounds: rounds.batch,
        })
    }
}

/// Reads `--data`, or else generates the simulated pump station, which has no `times` or `fields`.
pub fn read_or_simulate_recording(input: &DataArgs) -> Result<Recording> {
    Ok(input.read_recording(&TableOptions::default())?.unwrap_or_else(|| {
        let table = site::generate_table(site::DEFAULT_ROUND_COUNT);
        Recording { table, times: Vec::new(), fields: Vec::new(), summary: TableSummary::default() }
    }))
}

/// Like [`read_or_simulate_recording`], and tells the user if the recording is simulated.
pub fn load_recording(input: &DataArgs) -> Result<Recording> {
    if input.data.is_empty() {
        eprintln!(
            "Replaying a simulated pump station. Give --data FILE to replay your own recording."
        );
    }
    read_or_simulate_recording(input)
}

/// Returns a progress bar, which is drawn only if standard error is a terminal.
pub fn create_progress_bar(length: u64, unit: &str) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template(&format!(
        "{{prefix}} {{wide_bar}} {{pos}}/{{len}} {unit}  {{msg}}"
    ))?;
    Ok(ProgressBar::new(length).with_style(style).with_finish(ProgressFinish::AndClear))
}
