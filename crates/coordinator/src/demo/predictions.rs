//! `--predictions FILE`: the predictions of a replay, in the columns of `coordinator export`.

use std::collections::BTreeSet;
use std::fs::File;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use reticent_fusion::{Forecast, Prediction};
use reticent_lab::{DeviceInput, Devices, FrameSnapshot, Scenario};
use reticent_learn::table;
use reticent_model::Label;
use reticent_protocol::{Round, Traffic};
use reticent_signal::Recording;

use crate::csv_schema::{CsvDevice, CsvSchema};

/// Forwards to `devices`, and optionally keeps a copy of each published prediction.
pub struct PredictionRecorder<D> {
    devices: D,
    predictions: Option<Vec<Prediction>>,
}

impl<D> PredictionRecorder<D> {
    pub fn new(devices: D, is_enabled: bool) -> Self {
        Self { devices, predictions: is_enabled.then(Vec::new) }
    }

    pub fn into_predictions(self) -> Vec<Prediction> {
        self.predictions.unwrap_or_default()
    }
}

impl<D: Devices> Devices for PredictionRecorder<D> {
    fn step(&mut self, now: Duration, inputs: Vec<DeviceInput>) -> Result<Vec<Vec<Bytes>>> {
        self.devices.step(now, inputs)
    }

    fn publish(&mut self, prediction: &Prediction) -> Result<()> {
        self.predictions.iter_mut().for_each(|predictions| predictions.push(prediction.clone()));
        self.devices.publish(prediction)
    }

    fn traffic(&mut self) -> Result<Vec<Traffic>> {
        self.devices.traffic()
    }

    fn history_rounds(&self) -> usize {
        self.devices.history_rounds()
    }

    fn pause(&mut self, snapshot: FrameSnapshot) -> Result<Vec<(Round, Label)>> {
        self.devices.pause(snapshot)
    }
}

/// Writes `predictions` to `file`, with the times, round numbers and labels of `recording`.
pub fn write_predictions(
    file: File,
    predictions: Vec<Prediction>,
    scenario: &Scenario,
    recording: &Recording,
) -> Result<()> {
    let mut classes = BTreeSet::new();
    for prediction in &predictions {
        if let Forecast::Classification { probabilities, .. } = &prediction.forecast {
            classes.extend(probabilities.keys().cloned());
        }
    }
    let devices = scenario.devices().map(|(name, features, _)| CsvDevice {
        name,
        column_name: name.to_string(),
        features,
    });
    let schema = CsvSchema {
        targets: &scenario.plan().targets,
        classes: &Vec::from_iter(classes),
        devices: devices.collect(),
    };
    let mut writer = csv::Writer::from_writer(file);
    writer.write_record(schema.build_prediction_header())?;
    for mut prediction in predictions {
        let row = scenario.stream_rows()[prediction.round.0 as usize];
        prediction.round = Round(recording.table.rounds[row]);
        prediction.time = recording.times.get(row).copied().unwrap_or(prediction.time);
        let label = table::get_label(&recording.table, row);
        writer.write_record(schema.build_prediction_row(&prediction, label.as_ref()))?;
    }
    Ok(writer.flush()?)
}
