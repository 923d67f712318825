//! A write-through cache of the newest rounds' evidence.
//!
//! Prediction and training read each round several times. With 1,000 devices, one read from the
//! database takes about 0.5 ms.

use std::collections::BTreeMap;

use reticent_model::{DeviceId, Evidence};
use reticent_protocol::Round;

/// Covers a training batch whose labels arrive slightly late.
const MAX_ROUNDS: usize = 128;

#[derive(Debug)]
pub struct EvidenceCache {
    /// The cache holds all evidence of this round and later rounds.
    first_round: Round,
    rounds: BTreeMap<Round, Vec<Evidence>>,
}

impl EvidenceCache {
    /// The database must hold no evidence for `first_round` or later rounds.
    pub fn new(first_round: Round) -> Self {
        EvidenceCache { first_round, rounds: BTreeMap::new() }
    }

    /// Returns `None` on a cache miss, and an empty slice if `round` has no evidence.
    pub fn get(&self, round: Round) -> Option<&[Evidence]> {
        (round >= self.first_round).then(|| self.rounds.get(&round).map_or_default(Vec::as_slice))
    }

    pub fn insert(&mut self, round: Round, device: DeviceId, evidence: &Evidence) {
        if round < self.first_round {
            return;
        }
        evidence.insert_into(self.rounds.entry(round).or_default(), device);
        if self.rounds.len() > MAX_ROUNDS
            && let Some((oldest_round, _)) = self.rounds.pop_first()
        {
            self.first_round = oldest_round + 1;
        }
    }

    pub fn evict_before(&mut self, round: Round) {
        self.first_round = self.first_round.max(round);
        self.rounds = self.rounds.split_off(&round);
    }
}
