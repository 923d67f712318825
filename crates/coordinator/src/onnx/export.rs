//! Exports the split model as ONNX: one file per part, and one for the joined network.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ndarray::{Array1, Array2, s};
use reticent_fusion::Device;
use reticent_model::{DeviceId, Ensemble, Member, Model, Scaling, Task};
use reticent_nn::{Dense, OutputTransform, Sequential, Step};

use super::ensemble::append_ensemble;
use super::{DeviceEntry, MANIFEST_FILE, Manifest, TRUNK_FILE, format_body_file, format_head_file};
use crate::export_names::list_export_names;

/// The joined network is block-diagonal, and its size grows with the square of the device count.
const MAX_JOINED_WEIGHTS: usize = 1 << 24;

pub fn export_model(
    directory: &Path,
    model: &Model,
    devices: &[Device],
    period: Duration,
) -> Result<()> {
    fs::create_dir_all(directory)?;
    let write = |file: &str, network: Sequential| {
        anyhow::Ok(fs::write(directory.join(file), network.to_onnx()?)?)
    };
    let export_names = list_export_names(devices.iter().map(|device| &device.name));
    let mut entries: Vec<DeviceEntry> = Vec::new();
    for member in &model.members {
        let (device, branch) = (&devices[member.device.0], &member.branch);
        let name = export_names[member.device.0].clone();
        write(&format_body_file(&name), build_scaled_network(branch.body(), &[&branch.scaling]))?;
        write(&format_head_file(&name), Sequential::new(&branch.layers[branch.body().len()..]))?;
        entries.push(DeviceEntry {
            name,
            features: device.features.clone(),
            quantiser: Some(branch.scaling.quantiser.clone()),
            bounds: Some(branch.triggers.bounds.clone()),
            imputation_embeddings: Some(
                member.imputation_embeddings.rows().into_iter().map(|row| row.to_vec()).collect(),
            ),
        });
    }
    write(TRUNK_FILE, Sequential::new(&model.trunk))?;
    match build_joined_network(model) {
        Some(mut network) => {
            let mut onnx = network.to_onnx()?;
            fs::write(directory.join("network.onnx"), &onnx)?;
            if let Some(ensemble) = &model.ensemble {
                if let Task::Classification(_) = model.task {
                    network.transform = OutputTransform::LogSoftmax;
                }
                onnx = append_ensemble(&network.to_onnx()?, model, ensemble)?;
            }
            fs::write(directory.join("model.onnx"), onnx)?;
        }
        None => eprintln!(
            "model.onnx was not written: the branches differ in structure, or would exceed {MAX_JOINED_WEIGHTS} weights in one layer"
        ),
    }
    let manifest = Manifest {
        task: model.task.clone(),
        period: Some(period.try_into()?),
        devices: entries,
        ensemble: renumber_ensemble(model),
    };
    Ok(fs::write(directory.join(MANIFEST_FILE), serde_json::to_vec(&manifest)?)?)
}

/// Returns the ensemble of `model`, with each input's device as its index among the members.
fn renumber_ensemble(model: &Model) -> Option<Ensemble> {
    let mut ensemble = model.ensemble.clone()?;
    let blocks = ensemble.experts.iter_mut().flat_map(|expert| &mut Arc::make_mut(expert).blocks);
    for input in blocks.flat_map(|block| &mut block.inputs) {
        // An index past the last member is a device that never reports.
        input.device =
            DeviceId(model.find_member_index(input.device).unwrap_or(model.members.len()));
    }
    Some(ensemble)
}

fn build_scaled_network(layers: &[Dense], scalings: &[&Scaling]) -> Sequential {
    let centres =
        Vec::from_iter(scalings.iter().flat_map(|scaling| scaling.centres.iter().copied()));
    let factors = Vec::from_iter(
        scalings.iter().flat_map(|scaling| &scaling.spreads).map(|spread| spread.recip()),
    );
    Sequential::new(layers).with_input_scaling(&centres, &factors, Scaling::CLIP_LIMIT)
}

/// Builds one network from the concatenated features to class probabilities or to unscaled targets.
fn build_joined_network(model: &Model) -> Option<Sequential> {
    let bodies = Vec::from_iter(model.members.iter().map(|member| member.branch.body()));
    let list_activations =
        |body: &[Dense]| Vec::from_iter(body.iter().map(|layer| layer.activation));
    if bodies.iter().any(|body| list_activations(body) != list_activations(bodies[0])) {
        return None;
    }
    let join_layer = |depth| {
        build_block_diagonal(&Vec::from_iter(bodies.iter().map(|body: &&[Dense]| &body[depth])))
    };
    let mut layers = (0..bodies[0].len()).map(join_layer).collect::<Option<Vec<_>>>()?;
    layers.extend(model.trunk.iter().cloned());
    let scalings =
        Vec::from_iter(model.members.iter().map(|member: &Member| &member.branch.scaling));
    let mut network = build_scaled_network(&layers, &scalings);
    match &model.task {
        Task::Classification(_) => network.transform = OutputTransform::Softmax,
        Task::Regression(targets) => {
            let select_mean = |(output, target): (usize, usize)| {
                if output == target { targets[target].spread } else { 0.0 }
            };
            let weights = Array2::from_shape_fn((2 * targets.len(), targets.len()), select_mean);
            network.steps.push(Step::Linear {
                weights,
                bias: targets.iter().map(|target| target.centre).collect(),
            });
        }
    }
    Some(network)
}

fn build_block_diagonal(blocks: &[&Dense]) -> Option<Dense> {
    let bias = Array1::from_iter(blocks.iter().flat_map(|block| block.bias.iter().copied()));
    let input_count: usize = blocks.iter().map(|block| block.weights.nrows()).sum();
    let mut weights = (input_count * bias.len() <= MAX_JOINED_WEIGHTS)
        .then(|| Array2::zeros((input_count, bias.len())))?;
    let (mut row, mut column) = (0, 0);
    for block in blocks {
        let (rows, columns) = block.weights.dim();
        weights.slice_mut(s![row..row + rows, column..column + columns]).assign(&block.weights);
        (row, column) = (row + rows, column + columns);
    }
    Some(Dense { weights, bias, ..*blocks[0] })
}
