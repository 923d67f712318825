//! The whole model: a branch for each device, and the trunk that joins them.

use std::sync::Arc;

use ndarray::{Array2, ArrayView2, Axis, Slice};
use reticent_nn::{Dense, array_codec};
use reticent_protocol::{Round, Verdict};
use serde::{Deserialize, Serialize};

use crate::{Branch, Ensemble, OutputSpec, Task, verdict};

/// A device's index in the order of joining. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceId(pub usize);

/// The data that the coordinator has from one device for one round.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Evidence {
    /// The feature values, if they were sent or are held.
    #[serde(rename = "slice")]
    pub slice: Option<Arc<[f32]>>,
    /// The device's local prediction.
    #[serde(rename = "verdict")]
    pub verdict: Option<Verdict>,
    /// If `slice` was not measured in this round, the round from which it stands for the readings.
    #[serde(rename = "held_since", default, skip_serializing_if = "Option::is_none")]
    pub held_since: Option<Round>,
}

impl Evidence {
    /// A measured `slice`, with no verdict.
    pub fn from_slice(slice: impl Into<Arc<[f32]>>) -> Self {
        Evidence { slice: Some(slice.into()), ..Evidence::default() }
    }

    /// The slice, if it was measured in this round.
    pub fn measured_slice(&self) -> Option<&Arc<[f32]>> {
        self.slice.as_ref().filter(|_| self.held_since.is_none())
    }

    /// The slice, if the device sent it for `round`: as measured, or as a mean that starts there.
    pub fn reported_slice(&self, round: Round) -> Option<&Arc<[f32]>> {
        self.slice.as_ref().filter(|_| self.held_since.is_none_or(|since| since == round))
    }

    /// Returns the entry of `device` in `round`, or an empty one if `round` predates the device.
    pub fn get(round: &[Evidence], device: DeviceId) -> &Evidence {
        static EMPTY: Evidence = Evidence { slice: None, verdict: None, held_since: None };
        round.get(device.0).unwrap_or(&EMPTY)
    }

    /// Stores a copy as the entry of `device` in `round`.
    pub fn insert_into(&self, round: &mut Vec<Evidence>, device: DeviceId) {
        round.resize(round.len().max(device.0 + 1), Evidence::default());
        round[device.0] = self.clone();
    }

    /// Whether the device sent neither a slice nor a verdict.
    pub fn is_empty(&self) -> bool {
        self.slice.is_none() && self.verdict.is_none()
    }
}

/// One device's part of the model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    /// The device that it reads.
    #[serde(rename = "device")]
    pub device: DeviceId,
    /// Maps a slice to an embedding, and the embedding to a local prediction.
    #[serde(rename = "branch")]
    pub branch: Branch,
    /// A row per sparse feature of a verdict. Their weighted sum replaces the embedding of a
    /// missing slice.
    #[serde(rename = "stand_ins", with = "array_codec")]
    pub imputation_embeddings: Array2<f32>,
}

impl Member {
    /// Writes the imputed `embedding` of a missing slice, given its `verdict` if there is one.
    pub fn impute_embedding(&self, verdict: Option<&Verdict>, embedding: &mut [f32]) {
        embedding.fill(0.0);
        verdict::visit_sparse_features(self.branch.output_spec, verdict, |feature, weight| {
            let row = self
                .imputation_embeddings
                .row(feature)
                .to_slice()
                .expect("embeddings are in standard layout");
            embedding.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
        });
    }
}

/// The split model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    /// The classes or targets.
    #[serde(rename = "task")]
    pub task: Task,
    /// The devices that it was trained on.
    #[serde(rename = "members")]
    pub members: Vec<Member>,
    /// Maps the concatenated embeddings to the outputs. The first layer has a block of rows per
    /// member.
    #[serde(rename = "trunk")]
    pub trunk: Vec<Dense>,
    /// The linear experts and the novelty scales. `None` in a model of format 1, or in an imported
    /// one, until it is trained on.
    #[serde(rename = "ensemble", default)]
    pub ensemble: Option<Ensemble>,
}

impl Model {
    /// The width of each member's embedding.
    pub fn embedding_width(&self) -> usize {
        self.trunk[0].weights.nrows() / self.members.len()
    }

    /// The layout of the outputs.
    pub fn output_spec(&self) -> OutputSpec {
        self.task.output_spec()
    }

    /// Returns the index of `device` in `members`.
    pub fn find_member_index(&self, device: DeviceId) -> Option<usize> {
        // Members usually join in order, so the device's own index is tried first.
        let is_match =
            |&index: &usize| self.members.get(index).is_some_and(|member| member.device == device);
        std::iter::once(device.0).chain(0..self.members.len()).find(is_match)
    }

    /// The branch of `device`, if it is a member.
    pub fn find_branch(&self, device: DeviceId) -> Option<&Branch> {
        Some(&self.members[self.find_member_index(device)?].branch)
    }

    /// The rows of the trunk's first layer that read the member at `index`.
    pub fn trunk_block(&self, index: usize) -> ArrayView2<'_, f32> {
        let width = self.embedding_width();
        self.trunk[0].weights.slice_axis(Axis(0), Slice::from(index * width..(index + 1) * width))
    }

    /// Builds a branch of the body of the member at `index`, followed by the trunk. The device adds
    /// the other members' contribution to the bias of the trunk's first layer.
    pub fn build_global_branch(&self, index: usize) -> Branch {
        let branch = &self.members[index].branch;
        let first = &self.trunk[0];
        let own_layer = Dense {
            weights: self.trunk_block(index).to_owned(),
            bias: first.bias.clone(),
            ..*first
        };
        let layers = [branch.body(), &[own_layer], &self.trunk[1..]].concat();
        Branch { layers, ..branch.clone() }
    }
}
