//! A device's storage: its state, its weights, a history of slices and an outbox of frames.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use reticent_protocol::{FrameBody, Round};

use crate::snapshot::{PersistentState, VersionedBranch};

/// A device's storage. The history and the outbox are bounded, and evict their oldest entries.
///
/// The methods are infallible. An implementation records an error and returns it from its next
/// commit, in which case the host publishes nothing.
pub trait Store {
    /// Returns the state that was last saved.
    fn load_state(&self) -> Option<PersistentState>;
    /// Replaces the state. Called after every event.
    fn save_state(&mut self, state: PersistentState);
    /// Returns the weights that were last saved.
    fn load_weights(&self) -> Option<VersionedBranch>;
    /// Replaces or deletes the weights.
    fn save_weights(&mut self, weights: Option<&VersionedBranch>);

    /// Returns the values of `round`, if it is in the history.
    fn load_slice(&self, round: Round) -> Option<Vec<f32>>;
    /// Adds the values of `round`, which must be later than every round in the history.
    fn insert_slice(&mut self, round: Round, values: &[f32]);
    /// Renumbers the slices in `rounds` so that `rounds.start` becomes `destination`.
    fn move_slices(&mut self, rounds: Range<Round>, destination: Round);
    /// Deletes all slices, and returns their count.
    fn clear_history(&mut self) -> u64;

    /// The sequence numbers in the outbox. The end is the sequence number of the next frame.
    fn outbox_range(&self) -> Range<u64>;
    /// Returns the frame numbered `sequence`, if it is in the outbox.
    fn load_frame(&self, sequence: u64) -> Option<FrameBody>;
    /// Appends `body` to the outbox, and returns its sequence number.
    fn append_frame(&mut self, body: &FrameBody) -> u64;
    /// Replaces the frame numbered `sequence`, which must be in the outbox.
    fn replace_frame(&mut self, sequence: u64, body: &FrameBody);
    /// Deletes the frames with a sequence number less than `end`.
    fn delete_frames_before(&mut self, end: u64);
}

/// A volatile [`Store`], for simulations and tests.
#[derive(Clone, Debug, Default)]
pub struct MemoryStore {
    state: Option<PersistentState>,
    weights: Option<VersionedBranch>,
    history: BTreeMap<Round, Vec<f32>>,
    outbox: VecDeque<FrameBody>,
    first_sequence: u64,
}

impl MemoryStore {
    /// The maximum number of slices, and of frames.
    const CAPACITY: usize = 10_000;
}

impl Store for MemoryStore {
    fn load_state(&self) -> Option<PersistentState> {
        self.state.clone()
    }

    fn save_state(&mut self, state: PersistentState) {
        self.state = Some(state);
    }

    fn load_weights(&self) -> Option<VersionedBranch> {
        self.weights.clone()
    }

    fn save_weights(&mut self, weights: Option<&VersionedBranch>) {
        self.weights = weights.cloned();
    }

    fn load_slice(&self, round: Round) -> Option<Vec<f32>> {
        self.history.get(&round).cloned()
    }

    fn insert_slice(&mut self, round: Round, values: &[f32]) {
        self.history.insert(round, values.to_vec());
        if self.history.len() > Self::CAPACITY {
            self.history.pop_first();
        }
    }

    fn move_slices(&mut self, rounds: Range<Round>, destination: Round) {
        let slices = Vec::from_iter(self.history.extract_if(rounds.clone(), |_, _| true));
        for (round, values) in slices {
            self.history.insert(destination + round.since(rounds.start), values);
        }
    }

    fn clear_history(&mut self) -> u64 {
        std::mem::take(&mut self.history).len() as u64
    }

    fn outbox_range(&self) -> Range<u64> {
        self.first_sequence..self.first_sequence + self.outbox.len() as u64
    }

    fn load_frame(&self, sequence: u64) -> Option<FrameBody> {
        self.outbox.get(sequence.checked_sub(self.first_sequence)? as usize).cloned()
    }

    fn append_frame(&mut self, body: &FrameBody) -> u64 {
        let sequence = self.outbox_range().end;
        self.outbox.push_back(body.clone());
        self.delete_frames_before((sequence + 1).saturating_sub(Self::CAPACITY as u64));
        sequence
    }

    fn replace_frame(&mut self, sequence: u64, body: &FrameBody) {
        self.outbox[(sequence - self.first_sequence) as usize] = body.clone();
    }

    fn delete_frames_before(&mut self, end: u64) {
        while self.first_sequence < end && self.outbox.pop_front().is_some() {
            self.first_sequence += 1;
        }
    }
}
