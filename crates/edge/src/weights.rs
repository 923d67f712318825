//! The branch that a device runs, and the reassembly of weight updates from chunks.

use reticent_model::{ChangeMeter, LocalHead, LocalInference, UpdateError, WeightUpdate};
use reticent_nn::Scratch;
use reticent_protocol::{
    ChangeWeights, Chunk, DecodeError, MAX_WEIGHTS_BYTES, ModelVersion, decode,
};
use tracing::info;

use crate::snapshot::VersionedBranch;
use crate::store::Store;

/// The reason why a weight update was rejected.
#[derive(Debug, thiserror::Error)]
pub enum WeightsError {
    #[error("expected at most {MAX_WEIGHTS_BYTES} bytes, got {0}")]
    TooLarge(usize),
    #[error("expected a branch with {expected} inputs, got {actual}")]
    Width { expected: usize, actual: usize },
    #[error(transparent)]
    Decode(#[from] DecodeError),
    #[error(transparent)]
    Update(#[from] UpdateError),
    #[error(transparent)]
    Network(#[from] reticent_nn::Error),
}

#[derive(Debug)]
struct ActiveWeights {
    stored: VersionedBranch,
    head: LocalHead,
}

/// The part of an update that has been received.
#[derive(Debug, Default)]
struct Transfer {
    version: ModelVersion,
    bytes: Vec<u8>,
}

/// The active weights, and the update in progress.
#[derive(Debug)]
pub struct Weights {
    feature_count: usize,
    active: Option<ActiveWeights>,
    transfer: Transfer,
    /// The final chunk of the last applied update, to recognise its retransmission.
    final_chunk: Option<Chunk>,
    change_meter: ChangeMeter,
    scratch: Scratch,
}

impl Weights {
    pub fn new(feature_count: usize, stored: Option<VersionedBranch>) -> Self {
        let active = stored.and_then(|stored| {
            let head = LocalHead::new(&stored.branch).ok()?;
            Some(ActiveWeights { stored, head })
        });
        let (transfer, change_meter, scratch) = Default::default();
        Weights { feature_count, active, transfer, final_chunk: None, change_meter, scratch }
    }

    pub fn branch(&self) -> Option<&VersionedBranch> {
        self.active.as_ref().map(|active| &active.stored)
    }

    /// Returns the version and the checksum of the active weights.
    pub fn compute_fingerprint(&self) -> Option<(ModelVersion, u32)> {
        self.branch().map(|stored| (stored.version, stored.branch.compute_checksum()))
    }

    /// Whether `chunk` is not a retransmission, yet is no newer than the active weights.
    pub fn is_out_of_order(&self, chunk: &Chunk) -> bool {
        self.branch().is_some_and(|stored| chunk.version <= stored.version)
            && self.final_chunk.as_ref() != Some(chunk)
    }

    /// Runs the local head on `values`. Returns `None` without weights.
    pub fn infer_slice(&mut self, values: &[f32]) -> Option<LocalInference> {
        let head = &self.active.as_ref()?.head;
        Some(head.infer(values, &mut self.change_meter, &mut self.scratch))
    }

    /// Returns the distance between two `slices`, which is infinite without weights.
    pub fn compute_distance(&mut self, slices: [&[f32]; 2], weights: ChangeWeights) -> f32 {
        let head = self.active.as_ref().map(|active| &active.head);
        head.map_or(f32::INFINITY, |head| head.compute_distance(slices, weights, &mut self.scratch))
    }

    /// Returns the effect of the change between two `slices` on the fleet's prediction.
    pub fn compute_fused_effect(&self, slices: [&[f32]; 2]) -> f32 {
        self.active.as_ref().map_or(0.0, |active| active.head.compute_fused_effect(slices))
    }

    /// Adds `context` to the bias of the trunk's first layer. In a branch that includes the trunk,
    /// that is the second to last layer.
    pub fn set_context(&mut self, context: Vec<f32>) {
        let Some(active) = &mut self.active else { return };
        let mut branch = active.stored.branch.clone();
        if let [.., layer, _] = &mut branch.layers[..] {
            layer.bias.iter_mut().zip(context).for_each(|(bias, value)| *bias += value);
        }
        if let Ok(head) = LocalHead::new(&branch) {
            active.head = head;
        }
    }

    /// Deletes the active weights.
    pub fn delete_branch(&mut self, store: &mut impl Store) {
        (self.active, self.final_chunk) = (None, None);
        store.save_weights(None);
    }

    /// Appends `chunk`, and applies the update if it is complete. Any version is accepted, because
    /// a restored coordinator reuses numbers. Returns the number of contiguous bytes received.
    pub fn handle_chunk(
        &mut self,
        chunk: Chunk,
        store: &mut impl Store,
    ) -> Result<u32, WeightsError> {
        let (version, total) = (chunk.version, chunk.total as usize);
        if total > MAX_WEIGHTS_BYTES {
            return Err(WeightsError::TooLarge(total));
        }
        if self.final_chunk.as_ref() == Some(&chunk) {
            return Ok(chunk.total);
        }
        if self.transfer.version != version || chunk.offset == 0 {
            self.transfer = Transfer { version, bytes: Vec::new() };
        }
        if chunk.offset as usize == self.transfer.bytes.len() {
            self.transfer.bytes.extend_from_slice(&chunk.bytes);
        }
        let received = self.transfer.bytes.len();
        if received >= total {
            let update = decode(&std::mem::take(&mut self.transfer.bytes))?;
            self.apply_update(version, &update)?;
            store.save_weights(self.branch());
            self.final_chunk = Some(chunk);
        }
        Ok(received as u32)
    }

    fn apply_update(
        &mut self,
        version: ModelVersion,
        update: &WeightUpdate,
    ) -> Result<(), WeightsError> {
        let branch = update.apply(self.branch().map(|stored| &stored.branch))?;
        let (expected, actual) = (self.feature_count, branch.scaling.width());
        if actual != expected {
            return Err(WeightsError::Width { expected, actual });
        }
        let head = LocalHead::new(&branch)?;
        self.active = Some(ActiveWeights { stored: VersionedBranch { version, branch }, head });
        info!(event = "updated", model_version = version.0, "activated model version {version}");
        Ok(())
    }
}
