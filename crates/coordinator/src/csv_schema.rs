//! The columns of `predictions.csv`, `slices.csv` and `alerts.csv`.

use std::sync::Arc;

use jiff::Timestamp;
use reticent_fusion::{Alert, Contribution, Forecast, Prediction};
use reticent_model::{DeviceId, Evidence, Label};
use reticent_protocol::{Name, Round};

pub struct CsvSchema<'a> {
    /// Empty for classification.
    pub targets: &'a [String],
    pub classes: &'a [Arc<str>],
    /// Indexed by [`DeviceId`].
    pub devices: Vec<CsvDevice<'a>>,
}

pub struct CsvDevice<'a> {
    /// The key of the device in [`Prediction::devices`].
    pub name: &'a Name,
    /// The name in column headers, which is unique even if a later device reuses `name`.
    pub column_name: String,
    pub features: &'a [String],
}

/// Prefixes `text` with an apostrophe if a spreadsheet would evaluate it as a formula.
fn escape_formula(text: &str) -> String {
    let is_formula =
        text.starts_with(['=', '+', '-', '@', '\t', '\r']) && text.parse::<f64>().is_err();
    if is_formula { format!("'{text}") } else { text.to_owned() }
}

/// Formats a missing or NaN `value` as an empty cell.
fn format_value(value: Option<&f32>) -> String {
    value.filter(|value| !value.is_nan()).map_or_default(ToString::to_string)
}

pub const ALERT_HEADER: [&str; 9] =
    ["id", "kind", "start", "end", "start_round", "end_round", "class", "device", "reason"];

pub fn build_alert_row(alert: &Alert) -> [String; ALERT_HEADER.len()] {
    [
        alert.id.to_string(),
        alert.kind.to_string(),
        alert.start.to_string(),
        alert.end.map_or_default(|end| end.to_string()),
        alert.start_round.to_string(),
        alert.end_round.map_or_default(|round| round.to_string()),
        alert.class.as_deref().map_or_default(escape_formula),
        alert.device.as_ref().map_or_default(|device| escape_formula(device.as_str())),
        escape_formula(&alert.reason),
    ]
}

impl CsvSchema<'_> {
    fn build_label_header(&self) -> Vec<String> {
        match self.targets {
            [] => vec!["label".to_owned()],
            targets => targets.iter().map(|name| format!("target.{name}")).collect(),
        }
    }

    fn build_label_cells(&self, label: Option<&Label>) -> Vec<String> {
        match label {
            Some(Label::Class(name)) => vec![escape_formula(name)],
            Some(Label::Targets(values)) => values.iter().map(Some).map(format_value).collect(),
            None => vec![String::new(); self.targets.len().max(1)],
        }
    }

    pub fn build_slice_header(&self) -> Vec<String> {
        let mut header = vec!["time".to_owned()];
        header.extend(self.build_label_header());
        for CsvDevice { column_name, features, .. } in &self.devices {
            let format_column = |feature| escape_formula(&format!("{column_name}.{feature}"));
            header.extend(features.iter().map(format_column));
        }
        header
    }

    pub fn build_slice_row(
        &self,
        round: Round,
        time: Timestamp,
        evidence: &[Evidence],
        label: Option<&Label>,
    ) -> Vec<String> {
        let mut row = vec![time.to_string()];
        row.extend(self.build_label_cells(label));
        for (index, device) in self.devices.iter().enumerate() {
            let slice = Evidence::get(evidence, DeviceId(index)).reported_slice(round);
            let slice = slice.map_or_default(|slice| &slice[..]);
            row.extend((0..device.features.len()).map(|feature| format_value(slice.get(feature))));
        }
        row
    }

    pub fn build_prediction_header(&self) -> Vec<String> {
        let mut header = Vec::from(["time", "round", "model_version"].map(str::to_owned));
        if self.targets.is_empty() {
            header.extend(["class", "confidence"].map(str::to_owned));
            header.extend(self.classes.iter().map(|class| format!("probability.{class}")));
        }
        for target in self.targets {
            header.extend(["mean", "low", "high"].map(|statistic| format!("{statistic}.{target}")));
        }
        header.extend(["unfamiliar", "novelty", "calibration"].map(str::to_owned));
        header.extend(self.build_label_header());
        header.extend(self.devices.iter().map(|device| format!("gave.{}", device.column_name)));
        let format_column = |device: &CsvDevice| format!("contribution.{}", device.column_name);
        header.extend(self.devices.iter().map(format_column));
        header
    }

    pub fn build_prediction_row(
        &self,
        prediction: &Prediction,
        label: Option<&Label>,
    ) -> Vec<String> {
        let Prediction { time, round, model_version, unfamiliar, novelty, calibration, .. } =
            prediction;
        let mut row = vec![time.to_string(), round.to_string(), model_version.to_string()];
        match &prediction.forecast {
            Forecast::Classification { class, confidence, probabilities } => {
                row.extend([escape_formula(class), confidence.to_string()]);
                row.extend(self.classes.iter().map(|class| format_value(probabilities.get(class))));
            }
            Forecast::Regression { targets } => {
                let values =
                    targets.iter().flat_map(|target| [target.mean, target.low, target.high]);
                row.extend(values.map(|value| value.to_string()));
            }
        }
        row.extend([unfamiliar.to_string(), novelty.to_string(), calibration.to_string()]);
        row.extend(self.build_label_cells(label));
        row.extend(self.devices.iter().map(|device| {
            prediction.devices.get(device.name).unwrap_or(&Contribution::Nothing).to_string()
        }));
        let contributions =
            self.devices.iter().map(|device| prediction.contributions.get(device.name));
        row.extend(contributions.map(format_value));
        row
    }
}
