//! What a new fleet starts from: a task, and optionally a recording and an imported model.

mod source_template;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use reticent_fusion::TrainingJob;
use reticent_learn::table;
use reticent_protocol::Name;
use reticent_signal::{ColumnOptions, HumanDuration, Recording, Table, TableOptions, TextOptions};

use super::data::DataArgs;
use crate::host::Host;
use crate::onnx::{self, ImportedModel};
use crate::site::{Fleet, SOURCES_DIRECTORY};

#[derive(Debug, clap::Args)]
pub struct SeedArgs {
    /// Start from the model in this directory, in the layout of `coordinator export`
    #[arg(long, value_name = "DIR")]
    model: Option<PathBuf>,

    /// An alarm class. It is reported immediately, regardless of the frame and the budget
    #[arg(long = "alarm", value_name = "CLASS")]
    alarms: Vec<String>,

    #[command(flatten)]
    pub input: DataArgs,
}

pub struct FleetSeed<'a> {
    pub targets: Vec<String>,
    pub alarms: Vec<String>,
    pub period: Option<Duration>,
    recording: Option<Recording>,
    text_options: &'a TextOptions,
    imported: Option<ImportedModel>,
}

impl<'a> FleetSeed<'a> {
    pub fn load(SeedArgs { model, alarms, input }: &'a SeedArgs) -> Result<Self> {
        // Without a recording, these two options define the task.
        let (targets, period) = (input.options.columns.targets.clone(), input.options.period);
        let columns = ColumnOptions { targets: targets.clone(), ..ColumnOptions::default() };
        let recording =
            input.read_recording(&TableOptions { columns, period, ..TableOptions::default() })?;
        let table = recording.as_ref().map(|recording| &recording.table);
        let imported =
            model.as_deref().map(|directory| onnx::import_model(directory, table)).transpose()?;

        let mut targets = table.map_or(targets, table::list_targets);
        let mut period = table.map(|table| table.period).or(period);
        if let Some(imported) = &imported {
            validate_imported_model(imported, &targets, period, table)?;
            (targets, period) = (imported.model.task.target_names(), period.or(imported.period));
        }
        let (alarms, text_options) = (alarms.clone(), &input.options.text);
        Ok(FleetSeed { targets, alarms, period, recording, text_options, imported })
    }

    /// Enrols the devices, installs the first model, and commits the state.
    pub fn initialize_fleet(&self, fleet: &Fleet) -> Result<()> {
        let mut host = Host::open(fleet)?;
        let devices = match (&self.imported, &self.recording) {
            (Some(imported), _) => imported.devices.clone(),
            (None, Some(recording)) => table::list_devices(&recording.table)?,
            (None, None) => Vec::new(),
        };
        for (name, features) in devices {
            host.enroll_device(&name, features);
        }
        let imported_model = self.imported.as_ref().map(|imported| imported.model.clone());
        if let Some(Recording { table, fields, .. }) = &self.recording {
            let sources_directory = fleet.directory.join(SOURCES_DIRECTORY);
            source_template::write_templates(&sources_directory, fields, self.text_options)?;
            let examples = table::build_examples(table, 0..table.splits.len());
            eprintln!("Training the first model on {} labelled rounds", examples.len());
            let mut job = TrainingJob::from_examples(&fleet.plan, 0, examples);
            if let Some(model) = imported_model {
                job = job.with_initial_model(model);
            }
            host.finish_training(host.trainer().run(job)?);
            ensure!(
                host.fusion().model().is_some(),
                "the recording has no round with both values and a label to train on"
            );
        } else if let Some(model) = imported_model {
            host.install_model(model)?;
        }
        for alarm in host.fusion().list_unlearned_alarms() {
            eprintln!("The alarm {alarm:?} is inactive until a label names that class");
        }
        host.commit().map(drop)
    }
}

/// Checks that the options and the recording, where given, agree with the `imported` model.
fn validate_imported_model(
    imported: &ImportedModel,
    targets: &[String],
    period: Option<Duration>,
    table: Option<&Table>,
) -> Result<()> {
    if let (Some(actual), Some(expected)) = (period, imported.period) {
        let [actual, expected] = [actual, expected].map(HumanDuration);
        ensure!(
            actual == expected,
            "the period is {actual}, but the model's is {expected}; pass --period '{expected}'"
        );
    }
    let (actual, expected) = (targets, imported.model.task.target_names());
    ensure!(
        *actual == expected || actual.is_empty() && table.is_none(),
        "the targets are {actual:?}, but the model's are {expected:?}"
    );
    let Some(table) = table else {
        ensure!(
            imported.has_imputation_embeddings,
            "the model has no `stand_ins`, the embeddings for slices that are not sent; give --data to learn them"
        );
        return Ok(());
    };
    let format_devices = |devices: &[(Name, Vec<String>)]| {
        Vec::from_iter(
            devices.iter().map(|(name, features)| format!("{name} [{}]", features.join(", "))),
        )
        .join(", ")
    };
    let actual = table::list_devices(table)?;
    ensure!(
        actual == imported.devices,
        "the recording's devices and features must be the model's, in the same order: expected {}, but found {}",
        format_devices(&imported.devices),
        format_devices(&actual)
    );
    Ok(())
}
