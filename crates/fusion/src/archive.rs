//! The storage interface: each round's evidence, prediction and label, and the snapshot.

use std::collections::BTreeMap;
use std::ops::Range;

use reticent_model::{DeviceId, Evidence, Label};
use reticent_protocol::Round;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::alerts::Alert;
use crate::prediction::{LabelledRound, PredictionRecord};

/// A value that is stored once per fleet, in CBOR.
pub trait SnapshotPart: Serialize + DeserializeOwned {
    /// The key under which it is stored.
    const KEY: &'static str;
}

/// Bounded storage for a fleet. It may evict old rounds.
///
/// The methods are infallible. An implementation records an I/O error and returns it from its
/// commit, so that the host performs none of the pending actions.
pub trait Archive {
    /// Returns the evidence of `round`, indexed by [`DeviceId`]. It is empty if there is none.
    fn load_evidence(&self, round: Round) -> Vec<Evidence>;
    /// Returns the evidence of `device` for `round`.
    fn load_device_evidence(&self, round: Round, device: DeviceId) -> Evidence;
    /// Replaces the evidence of `device` for `round`.
    fn save_evidence(&mut self, round: Round, device: DeviceId, evidence: &Evidence);

    /// Returns the prediction that was published for `round`.
    fn load_prediction(&self, round: Round) -> Option<PredictionRecord>;
    /// Stores the prediction of `round`.
    fn save_prediction(&mut self, round: Round, record: &PredictionRecord);

    /// Returns the label of `round`.
    fn load_label(&self, round: Round) -> Option<Label>;
    /// Replaces the label of `round`.
    fn save_label(&mut self, round: Round, label: &Label);
    /// Deletes the label of `round`.
    fn delete_label(&mut self, round: Round);
    /// Returns the labels of `rounds`, in order.
    fn load_labels(&self, rounds: Range<Round>) -> Vec<(Round, Label)>;

    /// Stores `alert`, replacing the one with the same id.
    fn save_alert(&mut self, alert: &Alert);
    /// Returns the newest `limit` alerts that overlap `rounds`, newest first.
    fn load_alerts(&self, rounds: Range<Round>, limit: usize) -> Vec<Alert>;

    /// Returns the stored part of type `P`.
    fn load_part<P: SnapshotPart>(&self) -> Option<P>;
    /// Replaces the stored part of type `P`.
    fn save_part<P: SnapshotPart>(&mut self, part: &P);
}

/// Returns everything that `archive` has for `round`, or `None` if it has no label.
pub fn load_labelled_round(archive: &impl Archive, round: Round) -> Option<LabelledRound> {
    let label = archive.load_label(round)?;
    let previous_label = round.0.checked_sub(1).and_then(|index| archive.load_label(Round(index)));
    Some(LabelledRound {
        round,
        record: archive.load_prediction(round),
        evidence: archive.load_evidence(round),
        equals_previous_label: previous_label.map(|previous| previous == label),
        label,
    })
}

/// An in-memory archive for simulations. It encodes snapshot parts as the daemon does.
#[derive(Clone, Debug)]
pub struct MemoryArchive {
    rounds: BTreeMap<Round, RoundEntry>,
    capacity: usize,
    alerts: BTreeMap<u64, Alert>,
    parts: BTreeMap<&'static str, Vec<u8>>,
}

#[derive(Clone, Debug, Default)]
struct RoundEntry {
    evidence: Vec<Evidence>,
    prediction: Option<PredictionRecord>,
    label: Option<Label>,
}

impl MemoryArchive {
    /// Creates an archive that retains the latest `capacity` rounds.
    pub fn new(capacity: usize) -> Self {
        MemoryArchive {
            rounds: BTreeMap::new(),
            capacity,
            alerts: BTreeMap::new(),
            parts: BTreeMap::new(),
        }
    }

    fn entry_mut(&mut self, round: Round) -> &mut RoundEntry {
        if self.rounds.len() > self.capacity {
            self.rounds.pop_first();
        }
        self.rounds.entry(round).or_default()
    }
}

impl Archive for MemoryArchive {
    fn load_evidence(&self, round: Round) -> Vec<Evidence> {
        self.rounds.get(&round).map_or_default(|entry| entry.evidence.clone())
    }

    fn load_device_evidence(&self, round: Round, device: DeviceId) -> Evidence {
        let evidence = self.rounds.get(&round).map_or(&[][..], |entry| &entry.evidence);
        Evidence::get(evidence, device).clone()
    }

    fn save_evidence(&mut self, round: Round, device: DeviceId, evidence: &Evidence) {
        evidence.insert_into(&mut self.entry_mut(round).evidence, device);
    }

    fn load_prediction(&self, round: Round) -> Option<PredictionRecord> {
        self.rounds.get(&round)?.prediction.clone()
    }

    fn save_prediction(&mut self, round: Round, record: &PredictionRecord) {
        self.entry_mut(round).prediction = Some(record.clone());
    }

    fn load_label(&self, round: Round) -> Option<Label> {
        self.rounds.get(&round)?.label.clone()
    }

    fn save_label(&mut self, round: Round, label: &Label) {
        self.entry_mut(round).label = Some(label.clone());
    }

    fn delete_label(&mut self, round: Round) {
        self.rounds.entry(round).and_modify(|entry| entry.label = None);
    }

    fn load_labels(&self, rounds: Range<Round>) -> Vec<(Round, Label)> {
        let entries = self.rounds.range(rounds);
        entries.filter_map(|(&round, entry)| Some((round, entry.label.clone()?))).collect()
    }

    fn save_alert(&mut self, alert: &Alert) {
        self.alerts.insert(alert.id, alert.clone());
    }

    fn load_alerts(&self, rounds: Range<Round>, limit: usize) -> Vec<Alert> {
        let overlaps = |alert: &&Alert| {
            alert.start_round < rounds.end && alert.end_round.is_none_or(|end| end > rounds.start)
        };
        self.alerts.values().rev().filter(overlaps).take(limit).cloned().collect()
    }

    fn load_part<P: SnapshotPart>(&self) -> Option<P> {
        let bytes = self.parts.get(P::KEY)?;
        Some(ciborium::from_reader(&bytes[..]).expect("a saved part must decode"))
    }

    fn save_part<P: SnapshotPart>(&mut self, part: &P) {
        let mut bytes = Vec::new();
        ciborium::into_writer(part, &mut bytes).expect("writing to a Vec cannot fail");
        self.parts.insert(P::KEY, bytes);
    }
}
