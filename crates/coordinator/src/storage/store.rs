//! `coordinator.db`: evidence, predictions and labels by round, the models, and named values.
//!
//! Structures are stored as CBOR, compressed for models, predictions and named
//! values, and slices as little-endian f32. A failed statement returns an empty result, and
//! [`Store::commit`] reports the error.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use reticent_fusion::{Alert, Archive, Prediction, PredictionRecord, SnapshotPart};
use reticent_model::{DeviceId, Evidence, Label, Model};
use reticent_protocol::{ModelVersion, Round};
use reticent_service::storage::{self, Cbor, Database, ErrorKind, Key, Migration, Schema};
use rusqlite::Row;
use rusqlite::types::FromSqlError;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::alerts;
use super::class_renames::{self, ClassRename};
use super::evidence_table::EvidenceTable;
use super::held_slices;
use super::history::{ALL_ROUNDS, History};
use super::model_codec::decode_model;
use super::parts::{self, PartChange, Parts};
use super::prediction_codec::{self, PredictionCodec};
use super::redo::{self, Change, RedoLog, RedoRecord};
use super::retention::{PruneResult, Retention};
use super::rollup::{Buckets, RollupSeries, Series};
use super::rollup_tree::{self, RollupWriter};
use super::slice_journal::SliceJournal;
use super::sql::{CACHE_KIBIBYTES, PAGE_BYTES, read_round, to_key};

pub(super) const SCHEMA: Schema = Schema {
    file_name: "coordinator.db",
    application_id: i32::from_be_bytes(*b"RtCo"),
    page_bytes: PAGE_BYTES,
    migrations: &[
        Migration::Sql(FORMAT_1_TABLES),
        Migration::Sql("ALTER TABLE evidence ADD COLUMN held_since INTEGER"),
        Migration::Sql(rollup_tree::MIGRATION),
        Migration::Sql(alerts::CREATE_TABLE),
        Migration::Sql(parts::MIGRATION),
        Migration::Sql(prediction_codec::MIGRATION),
        Migration::Sql(REKEY_EVIDENCE),
        Migration::Sql(held_slices::MIGRATION),
    ],
};
const FORMAT_1_TABLES: &str = "
    CREATE TABLE parts (name TEXT PRIMARY KEY, value BLOB NOT NULL);
    CREATE TABLE models (version INTEGER PRIMARY KEY, model BLOB NOT NULL);
    CREATE TABLE evidence (
        round INTEGER, device INTEGER, verdict BLOB, slice BLOB, PRIMARY KEY (round, device)
    ) WITHOUT ROWID;
    CREATE TABLE predictions (round INTEGER PRIMARY KEY, issued BLOB NOT NULL);
    CREATE TABLE labels (round INTEGER PRIMARY KEY, label BLOB NOT NULL);
";
/// SQLite appends to a rowid table without rebalancing it, and stores more of a row in its page.
/// `round` and `device` have no index, so a query must filter by `id`.
const REKEY_EVIDENCE: &str = "
    ALTER TABLE evidence RENAME TO old_evidence;
    CREATE TABLE evidence (
        id INTEGER PRIMARY KEY,
        round INTEGER AS (id >> 16),
        device INTEGER AS (id & 65535),
        verdict BLOB,
        slice BLOB,
        held_since INTEGER
    );
    INSERT INTO evidence SELECT round << 16 | device, verdict, slice, held_since FROM old_evidence;
    DROP TABLE old_evidence;
";

#[derive(Debug)]
pub struct Store {
    database: Database,
    parts: Parts,
    prediction_codec: PredictionCodec,
    evidence: EvidenceTable,
    retention: Retention,
    rollups: RollupWriter,
    redo_log: RedoLog,
    pub slice_journal: SliceJournal,
    /// Oldest first.
    class_renames: Vec<ClassRename>,
}

fn read_cbor<T: DeserializeOwned>(row: &Row, column: usize) -> rusqlite::Result<T> {
    row.get(column).map(|Cbor(value)| value)
}

/// Returns the parameters of a query that ends in `round >= ? AND round < ? ... LIMIT ?`.
fn to_range_parameters(rounds: Range<Round>, limit: usize) -> [Key; 3] {
    [to_key(rounds.start), to_key(rounds.end), Key(limit as u64)]
}

impl Store {
    /// Opens the store for writing, and locks `state_directory` against other writers.
    pub fn open(state_directory: &Path) -> Result<Self> {
        let database = Database::open(state_directory, &SCHEMA, CACHE_KIBIBYTES)?;
        rollup_tree::initialise(&database);
        let last_round =
            database.query_first("SELECT round FROM evidence ORDER BY id DESC", (), read_round);
        Ok(Self::new(database, last_round.map_or(Round(0), |round| round + 1)))
    }

    /// Opens the store without locking it. All reads until the next [`commit`](Self::commit) see
    /// the same snapshot. A store of an older format is locked and migrated first.
    pub fn open_read_only(state_directory: &Path) -> Result<Self> {
        let database = match Database::open_read_only(state_directory, &SCHEMA) {
            Err(storage::Error { kind: ErrorKind::Older, .. }) => {
                Store::open(state_directory)?;
                Database::open_read_only(state_directory, &SCHEMA)?
            }
            opened => opened?,
        };
        Ok(Self::new(database, ALL_ROUNDS.end))
    }

    fn new(database: Database, first_cached_round: Round) -> Self {
        let mut store = Store {
            database,
            parts: Parts::default(),
            prediction_codec: PredictionCodec::default(),
            evidence: EvidenceTable::new(first_cached_round),
            retention: Retention::default(),
            rollups: RollupWriter::default(),
            redo_log: RedoLog::default(),
            slice_journal: SliceJournal::default(),
            class_renames: Vec::new(),
        };
        store.class_renames = store.load_value(class_renames::STORAGE_KEY).unwrap_or_default();
        store
    }

    /// Makes all changes durable, or returns the first error since the last commit.
    pub fn commit(&self) -> Result<()> {
        self.flush_evidence();
        Ok(self.database.commit().inspect_err(|_| {
            self.parts.clear_bases();
            self.prediction_codec.clear_cache();
        })?)
    }

    /// Like [`commit`](Self::commit), for a store whose changes may go to the journal. With
    /// `starts_redo_log`, the following changes are recorded for [`take_redo_record`](Self::take_redo_record).
    pub fn commit_changes(&mut self, starts_redo_log: bool) -> Result<()> {
        let commit_id = fastrand::u64(..);
        if self.redo_log.stop() || starts_redo_log {
            self.save_value(redo::COMMIT_ID_KEY, &commit_id);
        }
        self.commit()?;
        if starts_redo_log {
            self.redo_log.start(commit_id);
            self.database.release_memory()?;
        }
        Ok(())
    }

    /// Returns the changes since the last call or commit, or `None` if only a commit can store them.
    pub fn take_redo_record(&mut self) -> Option<Vec<u8>> {
        self.flush_evidence();
        self.redo_log.take_record().filter(|_| !self.database.has_failed())
    }

    /// Applies and commits those of the encoded `records` that follow the last commit.
    pub fn replay_records(&mut self, records: &[Vec<u8>]) -> Result<()> {
        let stored_id = self.load_value(redo::COMMIT_ID_KEY);
        for record in records {
            let RedoRecord(commit_id, changes) = RedoRecord::decode(record)?;
            if Some(commit_id) == stored_id {
                changes.into_iter().for_each(|change| self.apply_change(change));
            }
        }
        self.commit_changes(true)
    }

    fn apply_change(&mut self, change: Change) {
        match change {
            Change::Evidence(round, device, evidence) => {
                self.save_evidence(round, DeviceId(device), &evidence);
            }
            Change::RepeatedSlice(previous_round, device, verdict) => {
                let previous = self.load_device_evidence(previous_round, DeviceId(device));
                self.save_evidence(
                    previous_round + 1,
                    DeviceId(device),
                    &Evidence { verdict, ..previous },
                );
            }
            Change::Prediction(round, stored) => self.insert_prediction(round, Some(&stored)),
            Change::Label(round, Some(label)) => self.save_label(round, &label),
            Change::Label(round, None) => self.delete_label(round),
            Change::Alert(alert) => self.save_alert(&alert),
            Change::Part(key, change) => self.change_part(&key, change),
        }
    }

    fn change_part(&self, key: &str, change: PartChange) {
        self.parts.apply_change(&self.database, key, &change);
        self.redo_log.record_change(|| Change::Part(key.to_owned(), change));
    }

    fn insert_prediction(&self, round: Round, stored: Option<&[u8]>) {
        self.rollups.invalidate(&self.database, Series::Predictions, round);
        self.database
            .execute_cached("INSERT INTO predictions VALUES (?, ?)", (to_key(round), stored));
    }

    pub fn load_value<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        Parts::load(&self.database, key)
    }

    /// Loads every value whose key starts with `prefix`, in key order.
    pub fn load_values<T: DeserializeOwned>(&self, prefix: &str) -> Vec<T> {
        Parts::load_all(&self.database, prefix)
    }

    pub fn save_value(&self, key: &str, value: &impl Serialize) {
        if let Some(bytes) = self.database.run_in_transaction(|_| Cbor(value).to_bytes()) {
            self.change_part(key, self.parts.encode_change(key, bytes));
        }
    }

    pub fn delete_value(&self, key: &str) {
        self.change_part(key, PartChange::Delete);
    }

    /// Returns the stored model versions in ascending order.
    pub fn list_model_versions(&self) -> Vec<ModelVersion> {
        self.database.query_all("SELECT version FROM models ORDER BY version", (), |row| {
            row.get(0).map(ModelVersion)
        })
    }

    pub fn load_model(&self, version: ModelVersion) -> Option<Model> {
        let sql = "SELECT model FROM models WHERE version = ?";
        self.database.query_first(sql, [version.0], |row| {
            let model = decode_model(row.get_ref(0)?.as_blob()?);
            Ok(model.map_err(|error| FromSqlError::Other(error.into()))?)
        })
    }

    /// Stores `encoded_model`, and deletes older models except version 1, the last 10, every 10th
    /// of the last 100, every 100th of the last 1,000, and so on.
    pub fn save_model(&self, version: ModelVersion, encoded_model: &[u8]) {
        self.redo_log.require_commit();
        self.database
            .execute_cached("INSERT INTO models VALUES (?, ?)", (version.0, encoded_model));
        for step in (1..=9).map(|exponent| 10i64.pow(exponent)) {
            self.database.execute_cached(
                "DELETE FROM models WHERE version > 1 AND version < ?1 - ?2 AND version % ?2 != 0",
                (version.0, step),
            );
        }
    }

    pub fn has_labels(&self) -> bool {
        self.database.query_first("SELECT 1 FROM labels", (), |_| Ok(())).is_some()
    }

    /// Returns the classes that at least one stored label names. Scans all labels.
    pub fn list_labelled_classes(&self) -> Vec<Arc<str>> {
        let labels = self
            .database
            .query_all("SELECT DISTINCT label FROM labels", (), |row| read_cbor(row, 0));
        let to_class = |label| if let Label::Class(class) = label { Some(class) } else { None };
        labels.into_iter().filter_map(to_class).collect()
    }

    /// Returns the first `limit` labelled rounds from `first_round`, each with whether its label is
    /// `class`.
    pub fn scan_labels(
        &self,
        class: &Arc<str>,
        first_round: Round,
        limit: usize,
    ) -> Vec<(Round, bool)> {
        let sql = "SELECT round, label = ? FROM labels WHERE round >= ? ORDER BY round LIMIT ?";
        let parameters =
            (Cbor(Label::Class(class.clone())), to_key(first_round), Key(limit as u64));
        self.database.query_all(sql, parameters, |row| Ok((read_round(row)?, row.get(1)?)))
    }

    /// Replaces the class `from` with `to` in all stored predictions.
    pub fn rename_predicted_class(&mut self, from: &Arc<str>, to: &Arc<str>) {
        self.redo_log.require_commit();
        let sql = "SELECT round FROM predictions ORDER BY round DESC";
        if let Some(last_round) = self.database.query_first(sql, (), read_round) {
            let (from, to, end_round) = (from.clone(), to.clone(), last_round + 1);
            self.class_renames.push(ClassRename { from, to, end_round });
            self.save_value(class_renames::STORAGE_KEY, &self.class_renames);
        }
        rollup_tree::invalidate_range(&self.database, Some(Series::Predictions), ALL_ROUNDS);
        self.rollups.resume();
    }

    /// Reads the first column of `row`, and applies the class renames to it.
    fn read_prediction(&self, row: &Row) -> rusqlite::Result<PredictionRecord> {
        let mut record =
            self.prediction_codec.decode(&self.database, row.get_ref(0)?.as_blob()?)?;
        self.class_renames.iter().for_each(|rename| rename.apply(&mut record.prediction));
        Ok(record)
    }

    /// Returns `false` if [`rebuild_rollup`](Self::rebuild_rollup) is known to have nothing to do.
    pub fn may_have_stale_rollups(&self, end_round: Round) -> bool {
        self.rollups.may_have_stale_blocks(end_round)
    }

    /// Rebuilds one stale rollup of rounds before `end_round`, and returns whether there was one.
    pub fn rebuild_rollup(&self, end_round: Round) -> bool {
        self.rollups.rebuild_block(&self.database, self, end_round)
    }

    /// Deletes a bounded number of rounds before `open_round` if the database exceeds `max_bytes`.
    pub fn prune(&mut self, max_bytes: u64, open_round: Round) -> PruneResult {
        self.flush_evidence();
        let result = self.retention.prune(&self.database, max_bytes, open_round);
        if result.end_round > Round(0) {
            self.evidence.handle_pruning(result.end_round);
            self.rollups.resume();
        }
        result
    }

    fn flush_evidence(&self) {
        self.evidence.flush(&self.database, &self.redo_log);
    }

    /// Frees the statements and pages that were needed only to load the state.
    pub fn release_memory(&self) -> Result<()> {
        self.database.flush_prepared_statement_cache();
        Ok(self.database.release_memory()?)
    }
}

impl History for Store {
    fn load_rollups(&self, series: Series, buckets: &Buckets) -> RollupSeries {
        rollup_tree::load_rollups(&self.database, self, series, buckets)
    }

    fn list_recorded_rounds(&self, rounds: Range<Round>, limit: usize) -> Vec<Round> {
        self.flush_evidence();
        EvidenceTable::list_rounds(&self.database, rounds, limit)
    }

    fn load_latest_predictions(&self, rounds: Range<Round>, limit: usize) -> Vec<Prediction> {
        let sql = "SELECT issued FROM predictions
                   WHERE round >= ? AND round < ? ORDER BY round DESC LIMIT ?";
        self.database.query_all(sql, to_range_parameters(rounds, limit), |row| {
            self.read_prediction(row).map(|record| record.prediction)
        })
    }
}

impl Archive for Store {
    fn load_evidence(&self, round: Round) -> Vec<Evidence> {
        self.evidence.load_round(&self.database, round)
    }

    fn load_device_evidence(&self, round: Round, device: DeviceId) -> Evidence {
        self.evidence.load_device(&self.database, round, device)
    }

    fn save_evidence(&mut self, round: Round, device: DeviceId, evidence: &Evidence) {
        self.evidence.save(round, device, evidence);
        self.rollups.invalidate(&self.database, Series::Evidence(device), round);
        self.slice_journal.record(round, device, evidence);
        self.retention.mark_prunable(round);
    }

    fn load_prediction(&self, round: Round) -> Option<PredictionRecord> {
        let sql = "SELECT issued FROM predictions WHERE round = ?";
        self.database.query_first(sql, [to_key(round)], |row| self.read_prediction(row))
    }

    fn save_prediction(&mut self, round: Round, record: &PredictionRecord) {
        if !self.prediction_codec.has_cached_dictionary() {
            self.redo_log.require_commit();
        }
        let stored = self.prediction_codec.encode(&self.database, record);
        self.insert_prediction(round, stored.as_deref());
        self.redo_log
            .record_change(|| Change::Prediction(round, stored.unwrap_or_default().into()));
    }

    fn load_label(&self, round: Round) -> Option<Label> {
        self.database.query_cbor("SELECT label FROM labels WHERE round = ?", [to_key(round)])
    }

    fn save_label(&mut self, round: Round, label: &Label) {
        self.redo_log.record_change(|| Change::Label(round, Some(label.clone())));
        self.rollups.invalidate(&self.database, Series::Labels, round);
        let sql = "INSERT OR REPLACE INTO labels VALUES (?, ?)";
        self.database.execute_cached(sql, (to_key(round), Cbor(label)));
    }

    fn delete_label(&mut self, round: Round) {
        self.redo_log.record_change(|| Change::Label(round, None));
        self.rollups.invalidate(&self.database, Series::Labels, round);
        self.retention.mark_prunable(round);
        self.database.execute_cached("DELETE FROM labels WHERE round = ?", [to_key(round)]);
    }

    fn load_labels(&self, rounds: Range<Round>) -> Vec<(Round, Label)> {
        let sql = "SELECT round, label FROM labels WHERE round >= ? AND round < ? ORDER BY round";
        self.database.query_all(sql, [rounds.start, rounds.end].map(to_key), |row| {
            Ok((read_round(row)?, read_cbor(row, 1)?))
        })
    }

    fn save_alert(&mut self, alert: &Alert) {
        self.redo_log.record_change(|| Change::Alert(Box::new(alert.clone())));
        alerts::save_alert(&self.database, alert);
    }

    fn load_alerts(&self, rounds: Range<Round>, limit: usize) -> Vec<Alert> {
        alerts::load_alerts(&self.database, rounds, limit)
    }

    fn load_part<P: SnapshotPart>(&self) -> Option<P> {
        self.load_value(P::KEY)
    }

    fn save_part<P: SnapshotPart>(&mut self, part: &P) {
        self.save_value(P::KEY, part);
    }
}

#[cfg(test)]
mod tests;
