//! One replay of a recording in virtual time, for `simulate` and `demo`.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use reticent_fusion::{Policy, PolicyComponent, PredictionMetrics, Sampling};
use reticent_lab::{Devices, Report, Scenario, SimulatedDevices, SimulationConfig};

use super::options::{SimulationArgs, create_progress_bar, load_recording};
use super::predictions::{PredictionRecorder, write_predictions};
use super::summary::format_summary;

#[derive(Debug, clap::Args)]
pub struct ReplayArgs {
    /// The policy that selects the slices to send [default: adaptive]
    #[arg(long, value_name = "P")]
    policy: Option<Policy>,

    /// Disable these parts of the policy
    #[arg(long, value_name = "PART", value_delimiter = ',', hide_short_help = true)]
    without: Vec<PolicyComponent>,

    /// Print the results as one JSON object
    #[arg(long)]
    json: bool,

    /// Write the prediction and the label of every replayed round to this CSV file
    #[arg(long, value_name = "FILE")]
    predictions: Option<PathBuf>,

    #[command(flatten)]
    simulation: SimulationArgs,
}

impl ReplayArgs {
    /// Replays the recording on the devices that `start_devices` returns, and prints the results.
    /// Unless they are JSON, the passive policy is simulated too, as a baseline.
    pub fn run_replay<D: Devices>(
        &self,
        start_devices: impl FnOnce(&Scenario) -> Result<D>,
    ) -> Result<()> {
        let mut config = self.simulation.build_config()?;
        config.sampling.policy = self.policy.unwrap_or(config.sampling.policy);
        config.sampling.without.extend(&self.without);
        let recording = load_recording(&self.simulation.input)?;
        let scenario = Scenario::new(&recording.table, config.clone())?;
        let sampling = Sampling { policy: Policy::Passive, ..Sampling::default() };
        let passive = Scenario::new(&recording.table, SimulationConfig { sampling, ..config })?;
        // Created first, so that a wrong path fails before the replay.
        let predictions_file = self.predictions.as_ref().map(|path| {
            File::create(path).with_context(|| format!("cannot create {}", path.display()))
        });
        let predictions_file = predictions_file.transpose()?;

        let mut devices =
            PredictionRecorder::new(start_devices(&scenario)?, predictions_file.is_some());
        let report = replay_with_progress(&scenario, &mut devices, "replaying")?;
        if let Some(file) = predictions_file {
            write_predictions(file, devices.into_predictions(), &scenario, &recording)
                .context("cannot write --predictions")?;
        }
        if self.json {
            println!("{}", serde_json::to_string_pretty(&report)?);
            return Ok(());
        }
        let baseline = match report.policy {
            Policy::Passive => report.clone(),
            _ => replay_with_progress(
                &passive,
                &mut SimulatedDevices::new(&passive),
                "simulating the baseline",
            )?,
        };
        println!("{}", format_summary(&report, &baseline));
        Ok(())
    }
}

fn replay_with_progress(
    scenario: &Scenario,
    devices: &mut impl Devices,
    title: &'static str,
) -> Result<Report> {
    let bar = create_progress_bar(scenario.round_count(), "rounds")?.with_prefix(title);
    bar.set_message("training the first model");
    scenario.replay(
        scenario.train_first_model(),
        devices,
        |round_count, metrics: &PredictionMetrics| {
            bar.set_position(round_count);
            bar.set_message(match (metrics.accuracy(), metrics.mean_absolute_error()) {
                (Some(accuracy), _) => format!("accuracy {:.1}%", 100.0 * accuracy),
                (_, Some(error)) => format!("mean error {error:.3}"),
                _ => String::new(),
            });
        },
    )
}
