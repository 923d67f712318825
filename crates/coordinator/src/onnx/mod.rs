//! The split model as a directory of ONNX files. `docs/site.md` describes the layout.

mod ensemble;
mod export;
mod import;
mod part;

use jiff::SignedDuration;
use reticent_model::{Ensemble, Quantiser, Task, TrainingBounds};
use reticent_protocol::Name;
use serde::{Deserialize, Serialize};

pub use self::export::export_model;
pub use self::import::{ImportedModel, import_model};

const MANIFEST_FILE: &str = "model.json";
const TRUNK_FILE: &str = "trunk.onnx";

fn format_body_file(device: &Name) -> String {
    format!("{device}.branch.onnx")
}

fn format_head_file(device: &Name) -> String {
    format!("{device}.head.onnx")
}

/// The metadata that the ONNX files do not hold.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Manifest {
    task: Task,
    period: Option<SignedDuration>,
    /// In the order of the trunk's inputs.
    devices: Vec<DeviceEntry>,
    /// Its inputs refer to devices by their index in `devices`.
    #[serde(skip_serializing_if = "Option::is_none")]
    ensemble: Option<Ensemble>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct DeviceEntry {
    name: Name,
    features: Vec<String>,
    quantiser: Option<Quantiser>,
    #[serde(rename = "stand_ins")]
    imputation_embeddings: Option<Vec<Vec<f32>>>,
    bounds: Option<TrainingBounds>,
}
