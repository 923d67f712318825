//! Imports branches and a trunk that were trained elsewhere, or exported by another site.

use std::fs;
use std::iter::zip;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use ndarray::Array2;
use reticent_learn::table::get_slice;
use reticent_model::{
    Branch, DeviceId, Member, Model, Predictor, Quantiser, Task, Triggers, verdict,
};
use reticent_protocol::Name;
use reticent_signal::Table;

use super::part::ModelPart;
use super::{DeviceEntry, MANIFEST_FILE, Manifest, TRUNK_FILE, format_body_file, format_head_file};

/// The maximum number of slices per device on which the imported outputs are verified.
const MAX_TEST_SLICES: usize = 256;

pub struct ImportedModel {
    pub model: Model,
    pub devices: Vec<(Name, Vec<String>)>,
    pub period: Option<Duration>,
    /// Whether it can predict from verdicts without further training.
    pub has_imputation_embeddings: bool,
}

/// Imports the model in `directory`, for a site with an optional training `table`.
///
/// Fails unless the site reproduces the outputs of the ONNX files.
pub fn import_model(directory: &Path, table: Option<&Table>) -> Result<ImportedModel> {
    let path = directory.join(MANIFEST_FILE);
    let read_manifest = || anyhow::Ok(serde_json::from_slice::<Manifest>(&fs::read(&path)?)?);
    let Manifest { task, period, devices, ensemble } =
        read_manifest().with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        task.output_spec().is_supported() && !devices.is_empty(),
        "{} must list at least one device, and 1 to 256 classes or 1 to 8 targets",
        path.display()
    );

    let mut trunk = read_output_part(&directory.join(TRUNK_FILE), &task, 2)?;
    let embedding_width = trunk.input_count() / devices.len();
    ensure!(
        trunk.input_count().is_multiple_of(devices.len()),
        "{TRUNK_FILE} has {} inputs; expected a multiple of the {} devices",
        trunk.input_count(),
        devices.len()
    );
    let (mut members, mut trunk_inputs) = (Vec::new(), vec![Vec::new(); MAX_TEST_SLICES]);
    for (index, entry) in devices.iter().enumerate() {
        let name = &entry.name;
        ensure!(
            devices[..index].iter().all(|other| other.name != *name),
            "device {name} is listed twice"
        );
        let (branch, embeddings) = import_branch(directory, entry, &task, embedding_width, table)?;
        zip(&mut trunk_inputs, embeddings.iter().cycle())
            .for_each(|(input, embedding)| input.extend(embedding));
        let shape = (verdict::count_sparse_features(task.output_spec()), embedding_width);
        let imputation_embeddings = match &entry.imputation_embeddings {
            Some(rows) => Array2::from_shape_vec(shape, rows.concat())
                .with_context(|| format!("`stand_ins` of {name} must have the shape {shape:?}"))?,
            None => Array2::zeros(shape),
        };
        members.push(Member { device: DeviceId(index), branch, imputation_embeddings });
    }
    trunk.verify_outputs(&trunk_inputs, None)?;

    ensure!(
        ensemble.as_ref().is_none_or(|ensemble| ensemble.is_consistent(task.output_spec())),
        "`ensemble` in {} does not match `task`. Remove it, and it is fitted from the site's labels",
        path.display()
    );
    let model = Model { task, members, trunk: trunk.layers, ensemble };
    Ok(ImportedModel {
        model: Predictor::new(model)?.model().clone(),
        has_imputation_embeddings: devices
            .iter()
            .all(|entry| entry.imputation_embeddings.is_some()),
        devices: devices.into_iter().map(|entry| (entry.name, entry.features)).collect(),
        period: period.map(TryInto::try_into).transpose()?,
    })
}

/// Reads a head or the trunk, which must have `layer_count` layers and the outputs of `task`.
fn read_output_part(path: &Path, task: &Task, layer_count: usize) -> Result<ModelPart> {
    let part = ModelPart::read(path, matches!(task, Task::Classification(_)))?;
    let (path, output_count) = (path.display(), task.output_spec().output_count());
    ensure!(!part.has_preprocessing(), "{path} must start with a dense layer or with dropout");
    ensure!(
        (part.layers.len(), part.output_count()) == (layer_count, output_count),
        "{path} has {} layers and {} outputs; expected {layer_count} and {output_count}",
        part.layers.len(),
        part.output_count()
    );
    Ok(part)
}

/// Returns the verified branch of `entry`, and its embeddings of the test slices.
fn import_branch(
    directory: &Path,
    entry: &DeviceEntry,
    task: &Task,
    embedding_width: usize,
    table: Option<&Table>,
) -> Result<(Branch, Vec<Vec<f32>>)> {
    let (body_file, head_file) = (format_body_file(&entry.name), format_head_file(&entry.name));
    let mut body = ModelPart::read(&directory.join(&body_file), false)?;
    let (input_count, output_count, feature_count) =
        (body.input_count(), body.output_count(), entry.features.len());
    ensure!(
        (input_count, output_count) == (feature_count, embedding_width),
        "{body_file} has {input_count} inputs and {output_count} outputs; expected the {feature_count} \
         features of {}, and the {embedding_width} inputs that the trunk has per device",
        entry.name
    );
    let mut head = read_output_part(&directory.join(&head_file), task, 1)?;
    ensure!(
        head.input_count() == embedding_width,
        "{head_file} has {} inputs; expected {embedding_width}",
        head.input_count()
    );

    let mut scaling = body.build_scaling()?;
    scaling.quantiser = entry.quantiser.clone().unwrap_or(scaling.quantiser);
    let layers = [&body.layers[..], &head.layers].concat();
    let triggers =
        Triggers { bounds: entry.bounds.clone().unwrap_or_default(), ..Triggers::default() };
    let branch = Branch { scaling, layers, output_spec: task.output_spec(), triggers };
    ensure!(
        branch.is_consistent(),
        "`quantiser` of {} must have {feature_count} entries",
        entry.name
    );

    let mut slices = table.map(|table| select_table_slices(table, entry)).unwrap_or_default();
    if slices.is_empty() {
        ensure!(
            body.has_preprocessing() || entry.quantiser.is_some(),
            "{body_file} does not standardise its features, so their range is unknown. Pass --data"
        );
        slices = generate_slices(&branch.scaling.quantiser, feature_count);
    }
    let embeddings = body.verify_outputs(&slices, Some(&branch.scaling))?;
    head.verify_outputs(&embeddings, None)?;
    Ok((branch, embeddings))
}

/// Selects evenly spaced, complete slices of the device of `entry`.
fn select_table_slices(table: &Table, entry: &DeviceEntry) -> Vec<Vec<f32>> {
    let columns = table
        .devices
        .iter()
        .find(|device| device.name == entry.name.as_str() && device.features == entry.features);
    let row_count = table.values.nrows();
    let rows = (0..row_count).step_by(row_count.div_ceil(MAX_TEST_SLICES).max(1));
    let slices = rows.filter_map(|row| get_slice(table, row, columns?));
    slices
        .filter(|slice| slice.iter().all(|value| value.is_finite()))
        .map(<[f32]>::to_vec)
        .collect()
}

/// Generates slices that cover the range of `quantiser`.
fn generate_slices(quantiser: &Quantiser, feature_count: usize) -> Vec<Vec<f32>> {
    let level_count = Quantiser::count_min_steps(feature_count) as usize + 1;
    let generate_slice = |index: usize| {
        // Each feature steps through its levels at a different rate.
        let compute_value = |feature: usize| {
            quantiser.compute_value(feature, (index * (2 * feature + 1) % level_count) as i16)
        };
        (0..feature_count).map(compute_value).collect()
    };
    (0..MAX_TEST_SLICES).map(generate_slice).collect()
}
