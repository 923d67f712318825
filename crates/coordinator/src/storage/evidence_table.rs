//! The table `evidence`, with a cache of its newest rounds and a buffer of pending writes.
//!
//! A round's evidence is usually saved twice before a commit, and out of order. The buffer turns that
//! into one insertion in key order.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use reticent_model::{DeviceId, Evidence};
use reticent_protocol::{Round, Verdict};
use reticent_service::storage::{Database, F32Blob, Key};
use rusqlite::{Row, ToSql};

use super::evidence_cache::EvidenceCache;
use super::held_slices::HeldSlices;
use super::redo::{Change, RedoLog};
use super::sql::{read_round, to_evidence_key, to_first_evidence_key, to_key};

#[derive(Debug)]
pub struct EvidenceTable {
    cache: EvidenceCache,
    pending: RefCell<BTreeMap<(Round, DeviceId), Evidence>>,
    held_slices: RefCell<HeldSlices>,
}

/// Reads a row with the columns `device, verdict, slice, held_since`.
fn read_evidence(row: &Row) -> rusqlite::Result<Evidence> {
    let verdict = row.get_ref(1)?.as_blob_or_null()?;
    let slice: Option<F32Blob> = row.get(2)?;
    Ok(Evidence {
        verdict: verdict.and_then(|digits| Some(Verdict(digits.try_into().ok()?))),
        slice: slice.map(|F32Blob(values)| values.into()),
        held_since: row.get::<_, Option<Key>>(3)?.map(|Key(round)| Round(round)),
    })
}

impl EvidenceTable {
    /// The database must hold no evidence for `first_cached_round` or later rounds.
    pub fn new(first_cached_round: Round) -> Self {
        let cache = EvidenceCache::new(first_cached_round);
        EvidenceTable { cache, pending: RefCell::default(), held_slices: RefCell::default() }
    }

    pub fn save(&mut self, round: Round, device: DeviceId, evidence: &Evidence) {
        self.cache.insert(round, device, evidence);
        self.pending.get_mut().insert((round, device), evidence.clone());
    }

    /// Writes the pending evidence. It must precede a commit, and any other use of the table.
    pub fn flush(&self, database: &Database, redo_log: &RedoLog) {
        for ((round, device), evidence) in self.pending.take() {
            let slice: &dyn ToSql = match (&evidence.slice, evidence.reported_slice(round)) {
                (Some(held), None) => {
                    &self.held_slices.borrow_mut().intern_slice(database, round, device, held)
                }
                (_, reported) => &reported.map(F32Blob),
            };
            let verdict = evidence.verdict.as_ref().map(|verdict| &verdict.0[..]);
            database.execute_cached(
                "INSERT OR REPLACE INTO evidence VALUES (?, ?, ?, ?)",
                (to_evidence_key(round, device), verdict, slice, evidence.held_since.map(to_key)),
            );
            redo_log.record_change(|| self.build_change(round, device, evidence));
        }
    }

    fn build_change(&self, round: Round, device: DeviceId, evidence: Evidence) -> Change {
        let previous_round = round.saturating_add_signed(-1);
        let previous = self.cache.get(previous_round).filter(|_| previous_round < round);
        match previous.map(|previous| Evidence::get(previous, device)) {
            Some(Evidence { slice, held_since, .. })
                if (slice, held_since) == (&evidence.slice, &evidence.held_since) =>
            {
                Change::RepeatedSlice(previous_round, device.0, evidence.verdict)
            }
            _ => Change::Evidence(round, device.0, evidence),
        }
    }

    pub fn load_round(&self, database: &Database, round: Round) -> Vec<Evidence> {
        if let Some(round_evidence) = self.cache.get(round) {
            return round_evidence.to_vec();
        }
        let sql = "SELECT device, verdict, slice, held_since FROM resolved_evidence
                   WHERE id >= ? AND id < ? ORDER BY id";
        let keys = [round, round + 1].map(to_first_evidence_key);
        let read_row = |row: &Row| Ok((row.get::<_, u32>(0)?, read_evidence(row)?));
        let mut round_evidence = Vec::new();
        for (device, evidence) in database.query_all(sql, keys, read_row) {
            round_evidence.resize(device as usize, Evidence::default());
            round_evidence.push(evidence);
        }
        let keys = (round, DeviceId(0))..(round + 1, DeviceId(0));
        for (&(_, device), evidence) in self.pending.borrow().range(keys) {
            evidence.insert_into(&mut round_evidence, device);
        }
        round_evidence
    }

    pub fn load_device(&self, database: &Database, round: Round, device: DeviceId) -> Evidence {
        if let Some(round_evidence) = self.cache.get(round) {
            return Evidence::get(round_evidence, device).clone();
        }
        let sql = "SELECT device, verdict, slice, held_since FROM resolved_evidence WHERE id = ?";
        let load = || database.query_first(sql, [to_evidence_key(round, device)], read_evidence);
        self.pending.borrow().get(&(round, device)).cloned().or_else(load).unwrap_or_default()
    }

    /// Returns the first `limit` of `rounds` that have flushed evidence.
    pub fn list_rounds(database: &Database, rounds: Range<Round>, limit: usize) -> Vec<Round> {
        let sql =
            "SELECT DISTINCT round FROM evidence WHERE id >= ? AND id < ? ORDER BY id LIMIT ?";
        let [start, end] = [rounds.start, rounds.end].map(to_first_evidence_key);
        database.query_all(sql, [start, end, Key(limit as u64)], read_round)
    }

    /// Must be called after rounds before `end_round` have been deleted.
    pub fn handle_pruning(&mut self, end_round: Round) {
        self.cache.evict_before(end_round);
        self.held_slices.get_mut().clear_cache();
    }
}
