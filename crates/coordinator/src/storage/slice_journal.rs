//! Collects the slices that are stored, for an output that forwards them.

use std::collections::BTreeMap;
use std::sync::Arc;

use reticent_model::{DeviceId, Evidence};
use reticent_protocol::Round;

type Slices = BTreeMap<(Round, DeviceId), Arc<[f32]>>;

/// It records nothing until it is enabled.
#[derive(Debug, Default)]
pub struct SliceJournal(Option<Slices>);

impl SliceJournal {
    pub fn enable(&mut self) {
        self.0.get_or_insert_default();
    }

    pub(super) fn record(&mut self, round: Round, device: DeviceId, evidence: &Evidence) {
        if let Some((slices, slice)) = self.0.as_mut().zip(evidence.reported_slice(round)) {
            slices.insert((round, device), slice.clone());
        }
    }

    pub fn take_slices(&mut self) -> Slices {
        self.0.as_mut().map_or_default(std::mem::take)
    }
}
