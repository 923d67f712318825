//! Fits the network's feature and target scaling, and refits it when the values outgrow it.

use std::borrow::Cow;

use reticent_model::{
    DeviceId, Evidence, Label, Member, Model, Scaling, Target, Task, TrainingBounds,
};

use super::replay::{ReplayBuffer, sample_evenly};
use crate::Example;

/// Scaling is fitted on this many values spread over all examples, and this many of the newest. So
/// a new level is soon too frequent to be discarded as outliers, however long the history is.
const SAMPLE_SIZE: usize = 1_500;
const RECENT_SAMPLE_SIZE: usize = 500;
/// Scaling is stale if it loses [`MIN_LOST_COUNT`] values of one feature in this many new examples.
const CHECKED_EXAMPLES: usize = 200;
const MIN_LOST_COUNT: usize = 20;
/// A spread is inflated if it exceeds the refitted one by this factor.
const MAX_SPREAD_RATIO: f32 = 4.0;

fn get_slice(example: &Example, device: DeviceId) -> Option<&[f32]> {
    Evidence::get(&example.evidence, device).slice.as_deref()
}

fn get_targets(example: &Example) -> Option<&[f32]> {
    match &example.label {
        Label::Targets(values) => Some(values),
        Label::Class(_) => None,
    }
}

/// Fits to `rows`, which are in order of origin. Returns `None` if there are under `min_count`.
fn fit_rows<'a>(rows: impl Iterator<Item = &'a [f32]>, min_count: usize) -> Option<Scaling> {
    let rows = Vec::from_iter(rows);
    let width = rows.first().filter(|_| rows.len() >= min_count)?.len();
    let (older, recent) = rows.split_at(rows.len().saturating_sub(RECENT_SAMPLE_SIZE));
    Some(Scaling::fit(width, sample_evenly(older, SAMPLE_SIZE).chain(recent).copied()))
}

/// Fits the scaling of `device`, if `replay` has at least `min_count` of its slices.
pub fn fit_device_scaling(
    replay: &ReplayBuffer,
    device: DeviceId,
    min_count: usize,
) -> Option<Scaling> {
    fit_rows(replay.iter().filter_map(|example| get_slice(example, device)), min_count)
}

/// Fits the centre and spread of each target in `names`.
pub fn fit_targets(replay: &ReplayBuffer, names: &[String]) -> Option<Vec<Target>> {
    let Scaling { centres, spreads, .. } = fit_rows(replay.iter().filter_map(get_targets), 1)?;
    let targets = names.iter().zip(centres).zip(spreads).map(|((name, centre), spread)| Target {
        name: name.clone(),
        centre,
        // A target without values must still give finite predictions.
        spread: if spread == Scaling::UNFITTED_SPREAD { 1.0 } else { spread },
    });
    Some(targets.collect())
}

/// Whether a target's spread in `task` is inflated by labels that have since been corrected.
pub fn has_inflated_target(task: &Task, replay: &ReplayBuffer) -> bool {
    let Task::Regression(targets) = task else { return false };
    let refitted = fit_targets(replay, &task.target_names()).unwrap_or_default();
    targets.iter().zip(refitted).any(|(old, new)| old.spread > MAX_SPREAD_RATIO * new.spread)
}

/// Returns `scaling` refitted in each feature that loses many of the newest values, if there is
/// such a feature and refitting helps. `get_row` returns an example's values.
fn update_scaling(
    scaling: &Scaling,
    replay: &ReplayBuffer,
    get_row: impl Fn(&Example) -> Option<&[f32]>,
) -> Option<Scaling> {
    let recent = replay.iter().rev().take(CHECKED_EXAMPLES).filter_map(&get_row);
    let lost_counts = scaling.count_lost_values(recent.clone());
    if lost_counts.iter().all(|&count| count < MIN_LOST_COUNT) {
        return None;
    }
    let refitted = fit_rows(replay.iter().filter_map(&get_row), 1)?;
    let mut updated = scaling.clone();
    for (feature, count) in refitted.count_lost_values(recent).into_iter().enumerate() {
        if lost_counts[feature] >= count + MIN_LOST_COUNT {
            updated.centres[feature] = refitted.centres[feature];
            updated.spreads[feature] = refitted.spreads[feature];
        }
    }
    (updated != *scaling).then_some(Scaling { quantiser: refitted.quantiser, ..updated })
}

/// Returns `model` with a new scaling of the features and targets that have outgrown theirs, or
/// `None` if none has. Its weights must then be trained again.
pub fn rescale_model(model: &Model, replay: &ReplayBuffer) -> Option<Model> {
    let mut rescaled = Cow::Borrowed(model);
    for (index, Member { device, branch, .. }) in model.members.iter().enumerate() {
        if let Some(scaling) =
            update_scaling(&branch.scaling, replay, |example| get_slice(example, *device))
        {
            let branch = &mut rescaled.to_mut().members[index].branch;
            (branch.scaling, branch.triggers.bounds) = (scaling, TrainingBounds::default());
        }
    }
    if let Task::Regression(targets) = &model.task
        && let (centres, spreads) =
            targets.iter().map(|target| (target.centre, target.spread)).unzip()
        && update_scaling(&Scaling::from_moments(centres, spreads), replay, get_targets).is_some()
    {
        rescaled.to_mut().task = Task::Regression(fit_targets(replay, &model.task.target_names())?);
    }
    if let Cow::Owned(model) = rescaled { Some(model) } else { None }
}
