//! The device's store, in one SQLite file.
//!
//! `kept` holds CBOR values by name, `history` holds slices as little-endian `f32`, and `outbox`
//! holds frame bodies in their wire encoding, each with its version byte.

mod boot;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use reticent_edge::{PersistentState, Store, VersionedBranch};
use reticent_protocol::{FrameBody, Round, decode_stored_frame, encode};
use reticent_service::storage::{Cbor, Database, Error, F32Blob, Key, Migration, Schema};
use reticent_sources::FieldState;
use rusqlite::Error::FromSqlConversionFailure;
use rusqlite::types::Type;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::boot::Boot;
use crate::data_quota::QuotaUsage;
use crate::settings::StorageSettings;

const SCHEMA: Schema = Schema {
    file_name: "agent.db",
    application_id: i32::from_be_bytes(*b"RtAg"),
    page_bytes: 4_096,
    migrations: &[Migration::Sql(
        "
    CREATE TABLE kept (name TEXT PRIMARY KEY, value BLOB NOT NULL) STRICT;
    CREATE TABLE history (round INTEGER PRIMARY KEY, slice BLOB NOT NULL) STRICT;
    CREATE TABLE outbox (
        sequence INTEGER PRIMARY KEY, through INTEGER NOT NULL, body BLOB NOT NULL
    ) STRICT;
",
    )],
};
/// A commit touches a few dozen pages, so a larger cache would only consume memory.
const CACHE_KIBIBYTES: i32 = 128;

// The names of the rows in `kept`.
const STATE_KEY: &str = "memory";
const WEIGHTS_KEY: &str = "weights";
const OUTBOX_RANGE_KEY: &str = "frames";
const BOOT_KEY: &str = "boot";
const QUOTA_USAGE_KEY: &str = "account";
const FIELD_STATES_KEY: &str = "fields";

#[derive(Debug)]
pub struct SqliteStore {
    database: Database,
    limits: StorageSettings,
    /// `state` and `outbox_range` change with most events, and are written only by `commit`.
    state: Option<PersistentState>,
    outbox_range: Range<u64>,
    /// The number of rows in `history`.
    slice_count: u64,
    has_urgent_writes: bool,
    drop_counts: BTreeMap<&'static str, u64>,
}

impl SqliteStore {
    pub fn open(directory: &Path, limits: StorageSettings) -> Result<Self, Error> {
        let mut store = Self::load(Database::open(directory, &SCHEMA, CACHE_KIBIBYTES)?, limits)?;
        store.count_slices();
        Ok(store)
    }

    pub fn open_read_only(directory: &Path) -> Result<Self, Error> {
        Self::load(Database::open_read_only(directory, &SCHEMA)?, StorageSettings::default())
    }

    fn load(database: Database, limits: StorageSettings) -> Result<Self, Error> {
        let mut store = SqliteStore {
            database,
            limits,
            state: None,
            outbox_range: 0..0,
            slice_count: 0,
            has_urgent_writes: false,
            drop_counts: BTreeMap::new(),
        };
        store.state = store.load_value(STATE_KEY);
        store.outbox_range = store.load_value(OUTBOX_RANGE_KEY).unwrap_or_default();
        store.database.commit()?;
        Ok(store)
    }

    /// Saves `boot`, and returns whether its clock is continuous with that of the previous run.
    pub fn replace_boot(&mut self, boot: Option<Boot>) -> bool {
        let previous = self.load_value::<Option<Boot>>(BOOT_KEY).flatten();
        self.save_value(BOOT_KEY, &boot);
        boot.zip(previous).is_some_and(|(boot, previous)| boot.is_continuous_with(&previous))
    }

    pub fn load_quota_usage(&self) -> Option<QuotaUsage> {
        self.load_value(QUOTA_USAGE_KEY)
    }

    pub fn save_quota_usage(&mut self, usage: &QuotaUsage) {
        self.save_value(QUOTA_USAGE_KEY, usage);
    }

    pub fn load_field_states(&self) -> Vec<FieldState> {
        self.load_value(FIELD_STATES_KEY).unwrap_or_default()
    }

    pub fn save_field_states(&mut self, states: &[FieldState]) {
        self.save_value(FIELD_STATES_KEY, &states);
    }

    /// The number of items that the limits have removed in this run, by reason.
    pub fn drop_counts(&self) -> &BTreeMap<&'static str, u64> {
        &self.drop_counts
    }

    /// Whether a frame, new weights or an error is pending. Other writes may be delayed.
    pub fn needs_commit(&self) -> bool {
        self.has_urgent_writes || self.database.has_failed()
    }

    /// Enforces the limits, and makes all writes since the last commit durable.
    pub fn commit(&mut self) -> Result<(), Error> {
        self.expire_slices();
        let max_bytes = u64::from(self.limits.megabytes.get()) * 1_000_000;
        while self.database.used_bytes() > max_bytes && self.evict_oldest() {}
        if let Some(state) = &self.state {
            self.save_value(STATE_KEY, state);
        }
        self.save_value(OUTBOX_RANGE_KEY, &self.outbox_range);
        self.has_urgent_writes = false;
        self.database.commit()
    }

    /// The latest round in the history.
    pub fn newest_round(&self) -> Option<Round> {
        self.query_round("SELECT round FROM history ORDER BY round DESC LIMIT 1")
    }

    /// Keeps as many slices as `limits.history` has rounds. It counts slices instead of comparing
    /// round numbers, so a jump of the clock expires nothing.
    fn expire_slices(&mut self) {
        let Some(timing) = self.state.as_ref().and_then(PersistentState::timing) else { return };
        // The open report refers to the slices of its frame.
        let max_count = timing.round_at(self.limits.history.0).0.max(timing.frame_rounds.into());
        if self.slice_count > max_count {
            self.delete_oldest_slices("expired_slices", self.slice_count - max_count);
        }
    }

    /// Deletes the oldest slice or frame. Returns `false` if both tables are empty.
    fn evict_oldest(&mut self) -> bool {
        let slice = self.query_round("SELECT round FROM history ORDER BY round LIMIT 1");
        let frame = self.query_round("SELECT through FROM outbox ORDER BY sequence LIMIT 1");
        if slice.is_some_and(|slice| frame.is_none_or(|frame| slice <= frame)) {
            self.delete_oldest_slices("evicted_slices", 1);
        } else if frame.is_some() {
            self.delete_frames_before(self.outbox_range.start + 1);
            *self.drop_counts.entry("evicted_frames").or_default() += 1;
        }
        slice.or(frame).is_some()
    }

    fn delete_oldest_slices(&mut self, reason: &'static str, count: u64) {
        let statement = "DELETE FROM history
                         WHERE round IN (SELECT round FROM history ORDER BY round LIMIT ?)";
        let deleted_count = self.database.execute_cached(statement, [Key(count)]);
        self.slice_count -= deleted_count;
        *self.drop_counts.entry(reason).or_default() += deleted_count;
    }

    fn count_slices(&mut self) {
        let count = self.database.query_first("SELECT count(*) FROM history", [], |row| row.get(0));
        self.slice_count = count.map_or(0, |Key(count)| count);
    }

    fn load_value<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        self.database.query_cbor("SELECT value FROM kept WHERE name = ?", [name])
    }

    fn save_value(&self, name: &str, value: &impl Serialize) {
        let upsert = "INSERT INTO kept VALUES (?1, ?2)
                      ON CONFLICT DO UPDATE SET value = ?2 WHERE value != ?2";
        self.database.execute_cached(upsert, (name, Cbor(value)));
    }

    fn query_round(&self, query: &str) -> Option<Round> {
        self.database.query_first(query, [], |row| row.get(0)).map(|Key(round)| Round(round))
    }
}

impl Store for SqliteStore {
    fn load_state(&self) -> Option<PersistentState> {
        self.state.clone()
    }

    fn save_state(&mut self, state: PersistentState) {
        self.state = Some(state);
    }

    fn load_weights(&self) -> Option<VersionedBranch> {
        self.load_value(WEIGHTS_KEY)?
    }

    fn save_weights(&mut self, weights: Option<&VersionedBranch>) {
        self.save_value(WEIGHTS_KEY, &weights);
        self.has_urgent_writes = true;
    }

    fn load_slice(&self, round: Round) -> Option<Vec<f32>> {
        let query = "SELECT slice FROM history WHERE round = ?";
        let blob: F32Blob = self.database.query_first(query, [Key(round.0)], |row| row.get(0))?;
        Some(blob.0)
    }

    fn insert_slice(&mut self, round: Round, values: &[f32]) {
        let statement = "INSERT OR REPLACE INTO history VALUES (?, ?)";
        self.slice_count +=
            self.database.execute_cached(statement, (Key(round.0), F32Blob(values)));
    }

    /// The rows pass through negative keys, so that no intermediate state has a duplicate key.
    fn move_slices(&mut self, rounds: Range<Round>, destination: Round) {
        self.database.execute_cached(
            "UPDATE history SET round = ?1 - round - 1 WHERE round >= ?1 AND round < ?2",
            [Key(rounds.start.0), Key(rounds.end.0)],
        );
        self.database.execute_cached(
            "UPDATE OR REPLACE history SET round = ? - round - 1 WHERE round < 0",
            [Key(destination.0)],
        );
    }

    fn clear_history(&mut self) -> u64 {
        self.slice_count = 0;
        self.database.execute_cached("DELETE FROM history", [])
    }

    fn outbox_range(&self) -> Range<u64> {
        self.outbox_range.clone()
    }

    /// A row that cannot be decoded is reported as damage to the file.
    fn load_frame(&self, sequence: u64) -> Option<FrameBody> {
        let query = "SELECT body FROM outbox WHERE sequence = ?";
        self.database.query_first(query, [Key(sequence)], |row| {
            decode_stored_frame(row.get_ref(0)?.as_blob()?)
                .map_err(|error| FromSqlConversionFailure(0, Type::Blob, error.into()))
        })
    }

    fn append_frame(&mut self, body: &FrameBody) -> u64 {
        let sequence = self.outbox_range.end;
        self.outbox_range.end += 1;
        self.replace_frame(sequence, body);
        sequence
    }

    fn replace_frame(&mut self, sequence: u64, body: &FrameBody) {
        let row = (Key(sequence), Key(body.last_round.0), Vec::from(encode(body)));
        self.database.execute_cached("INSERT OR REPLACE INTO outbox VALUES (?, ?, ?)", row);
        self.has_urgent_writes = true;
    }

    fn delete_frames_before(&mut self, end: u64) {
        self.outbox_range.start = end.clamp(self.outbox_range.start, self.outbox_range.end);
        self.database.execute_cached("DELETE FROM outbox WHERE sequence < ?", [Key(end)]);
    }
}
