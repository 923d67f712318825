//! Records the changes of a [`Store`](super::Store)'s open transaction, for the journal.
//!
//! A record names the commit that it follows, so it is never applied twice or to a restored backup.
//! Rollups and pruning are not recorded, because they are repeated as needed.

use std::cell::RefCell;

use anyhow::Result;
use bytes::Bytes;
use reticent_fusion::Alert;
use reticent_model::{Evidence, Label};
use reticent_protocol::{Round, Verdict};
use reticent_service::storage::Cbor;
use rusqlite::types::{FromSql, ValueRef};
use serde::{Deserialize, Serialize};

use super::parts::PartChange;

/// The named value that identifies the last commit.
pub const COMMIT_ID_KEY: &str = "commit_id";
/// More changes than this are committed to the database directly.
const MAX_CHANGES: usize = 1_000;

/// One write. A `usize` is the index of a device.
#[derive(Debug, Serialize, Deserialize)]
pub enum Change {
    #[serde(rename = "e")]
    Evidence(Round, usize, Evidence),
    /// The next round has the same slice as this one, as it does while a slice is held.
    #[serde(rename = "r")]
    RepeatedSlice(Round, usize, Option<Verdict>),
    /// The stored form of a prediction.
    #[serde(rename = "p")]
    Prediction(Round, Bytes),
    #[serde(rename = "l")]
    Label(Round, Option<Label>),
    #[serde(rename = "a")]
    Alert(Box<Alert>),
    #[serde(rename = "v")]
    Part(String, PartChange),
}

/// The id of a commit, and changes that follow it.
#[derive(Debug, Serialize, Deserialize)]
pub struct RedoRecord(pub u64, pub Vec<Change>);

impl RedoRecord {
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        Ok(Cbor::column_result(ValueRef::Blob(bytes))?.0)
    }
}

#[derive(Debug, Default)]
pub struct RedoLog {
    is_started: bool,
    /// `None` unless every change since the last commit has been recorded.
    record: RefCell<Option<RedoRecord>>,
}

impl RedoLog {
    pub fn start(&mut self, commit_id: u64) {
        let record = RefCell::new(Some(RedoRecord(commit_id, Vec::new())));
        *self = RedoLog { is_started: true, record };
    }

    /// Returns whether the log had been started.
    pub fn stop(&mut self) -> bool {
        std::mem::take(self).is_started
    }

    pub fn record_change(&self, build_change: impl FnOnce() -> Change) {
        let mut record = self.record.borrow_mut();
        record.take_if(|RedoRecord(_, changes)| changes.len() >= MAX_CHANGES);
        if let Some(RedoRecord(_, changes)) = &mut *record {
            changes.push(build_change());
        }
    }

    /// Must be called for a write that has no [`Change`].
    pub fn require_commit(&self) {
        self.record.take();
    }

    /// Encodes and removes the recorded changes.
    pub fn take_record(&mut self) -> Option<Vec<u8>> {
        let RedoRecord(commit_id, changes) = self.record.get_mut().as_mut()?;
        Cbor(RedoRecord(*commit_id, std::mem::take(changes))).to_bytes().ok()
    }
}
