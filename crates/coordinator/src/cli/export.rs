//! `coordinator export`: writes the stored rounds as CSV and the model as ONNX.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use reticent_fusion::{Archive, Device, Snapshot};
use reticent_protocol::Round;
use reticent_service::clock::Clock;

use super::fleet_option::FleetOption;
use crate::api::{Client, TimeRange};
use crate::csv_schema::{ALERT_HEADER, CsvDevice, CsvSchema, build_alert_row};
use crate::export_names::list_export_names;
use crate::host::FleetMetadata;
use crate::onnx;
use crate::site::Site;
use crate::storage::{History, Store};

/// The number of rounds that one query lists.
const PAGE_ROUNDS: usize = 10_000;

/// Export the predictions, slices, labels and alerts as CSV, and the model as ONNX
#[derive(Debug, clap::Args)]
#[command(after_help = "A time without a zone is in the system's time zone.

Examples:
  coordinator export site --out week-12
  coordinator export site --from '2027-01-04 06:00' --to '2027-01-04 14:00'")]
pub struct Args {
    /// The site directory
    #[arg(value_name = "DIR", default_value = ".")]
    site_directory: PathBuf,

    /// The directory for predictions.csv, slices.csv, alerts.csv and model/
    #[arg(long = "out", value_name = "DIR", default_value = "export")]
    output_directory: PathBuf,

    #[command(flatten)]
    fleet: FleetOption,

    #[command(flatten)]
    time_range: TimeRange,
}

#[derive(Default)]
struct RowCounts {
    predictions: u64,
    slices: u64,
}

pub fn run(args: Args) -> Result<()> {
    let site = Site::open(&args.site_directory)?;
    let fleet = site.open_fleet(args.fleet.name.as_ref())?;
    Client::flush_journal(&site, fleet.name())?;
    // All reads are in one transaction, so they are consistent even while the daemon writes.
    let store = Store::open_read_only(&fleet.state_directory())?;
    let result = export_site(&site, &store, &args);
    // A database error takes precedence, because it makes reads return nothing.
    store.commit()?;
    let output_directory = args.output_directory.display();
    let summary = result.with_context(|| format!("cannot export to {output_directory}"))?;
    println!("Wrote {summary} to {output_directory}.");
    Ok(())
}

/// Returns a description of what was written.
fn export_site(site: &Site, store: &Store, args: &Args) -> Result<String> {
    let (snapshot, metadata) = Snapshot::load(store)
        .zip(FleetMetadata::load(store))
        .context("the fleet has no stored state")?;
    let wall_time = jiff::Timestamp::UNIX_EPOCH + Clock::new(&site.config.clock)?.wall_time();
    let rounds = args.time_range.to_rounds(&metadata, metadata.clock.to_fleet_time(wall_time))?;
    let devices = snapshot.devices();
    let schema = CsvSchema {
        targets: &metadata.targets,
        classes: &metadata.classes,
        devices: list_csv_devices(devices),
    };
    fs::create_dir_all(&args.output_directory)?;
    write_alerts(store, &metadata, rounds.clone(), &args.output_directory.join("alerts.csv"))?;
    let RowCounts { predictions, slices } =
        write_csv_files(store, &metadata, &schema, rounds, &args.output_directory)?;
    let mut summary = format!("{predictions} predictions and {slices} rounds of slices and labels");
    if let Some(version) = store.list_model_versions().pop()
        && let Some(model) = store.load_model(version)
    {
        let model_directory = args.output_directory.join("model");
        onnx::export_model(&model_directory, &model, devices, metadata.period)?;
        summary += &format!(", and model {version},");
    }
    Ok(summary)
}

fn list_csv_devices(devices: &[Device]) -> Vec<CsvDevice<'_>> {
    let export_names = list_export_names(devices.iter().map(|device| &device.name));
    let csv_devices =
        devices.iter().zip(export_names).map(|(Device { name, features, .. }, export_name)| {
            CsvDevice { name, column_name: export_name.to_string(), features }
        });
    csv_devices.collect()
}

/// Writes the alerts that overlap `rounds`, oldest first.
fn write_alerts(
    store: &Store,
    metadata: &FleetMetadata,
    rounds: Range<Round>,
    path: &Path,
) -> Result<()> {
    let mut writer = csv::Writer::from_path(path)?;
    writer.write_record(ALERT_HEADER)?;
    for mut alert in store.load_alerts(rounds, usize::MAX).into_iter().rev() {
        metadata.set_alert_times(&mut alert);
        writer.write_record(build_alert_row(&alert))?;
    }
    Ok(writer.flush()?)
}

fn write_csv_files(
    store: &Store,
    metadata: &FleetMetadata,
    schema: &CsvSchema,
    mut rounds: Range<Round>,
    output_directory: &Path,
) -> Result<RowCounts> {
    let mut prediction_writer = csv::Writer::from_path(output_directory.join("predictions.csv"))?;
    let mut slice_writer = csv::Writer::from_path(output_directory.join("slices.csv"))?;
    prediction_writer.write_record(schema.build_prediction_header())?;
    slice_writer.write_record(schema.build_slice_header())?;
    let mut row_counts = RowCounts::default();
    while let page @ [.., last_round] = &store.list_recorded_rounds(rounds.clone(), PAGE_ROUNDS)[..]
    {
        for &round in page {
            let (evidence, label) = (store.load_evidence(round), store.load_label(round));
            if let Some(mut record) = store.load_prediction(round) {
                metadata.set_wall_time(&mut record.prediction);
                let row = schema.build_prediction_row(&record.prediction, label.as_ref());
                prediction_writer.write_record(row)?;
                row_counts.predictions += 1;
            }
            if label.is_some()
                || evidence.iter().any(|device| device.reported_slice(round).is_some())
            {
                let time = metadata.to_start_time(round);
                slice_writer.write_record(schema.build_slice_row(
                    round,
                    time,
                    &evidence,
                    label.as_ref(),
                ))?;
                row_counts.slices += 1;
            }
        }
        rounds.start = *last_round + 1;
    }
    prediction_writer.flush()?;
    slice_writer.flush()?;
    Ok(row_counts)
}
