//! Enforces `storage.megabytes` by deleting rounds.
//!
//! Unlabelled rounds are deleted first, oldest first. Labelled rounds are deleted only when no
//! unlabelled round is left outside a reserve of recent rounds. That reserve lets the user label
//! new data after labelled rounds have filled the database.

use std::ops::Range;

use reticent_protocol::Round;
use reticent_service::storage::{Database, Key};

use super::sql::{read_round, to_first_evidence_key, to_key};
use super::{held_slices, rollup_tree};

/// The rows per table that one call of [`Retention::prune`] deletes, rounded up to a whole round.
const STEP_ROWS: u32 = 4_000;
/// The size of the reserve of recent rounds, as a fraction of the size limit.
const RECENT_FRACTION: f64 = 0.1;
/// Approximate size of a row's key and cell header.
const ROW_OVERHEAD_BYTES: u32 = 16;

/// The result of one pruning step.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct PruneResult {
    /// The number of deleted rounds that had evidence.
    pub round_count: u64,
    /// The number of deleted labels.
    pub label_count: u64,
    /// All deleted rounds are before this round.
    pub end_round: Round,
}

#[derive(Debug, Default)]
pub struct Retention {
    /// No unlabelled round before this round has evidence.
    cursor: Round,
}

impl Retention {
    /// Records that `round` may have become an unlabelled round with evidence.
    pub fn mark_prunable(&mut self, round: Round) {
        self.cursor = self.cursor.min(round);
    }

    /// Deletes one step of rounds before `open_round` if `database` exceeds `max_bytes`.
    pub fn prune(&mut self, database: &Database, max_bytes: u64, open_round: Round) -> PruneResult {
        let mut result = PruneResult::default();
        if database.used_bytes() <= max_bytes {
            return result;
        }
        let reserve_start = find_reserve_start(database, max_bytes, open_round);
        if self.cursor < reserve_start {
            result.end_round = find_evidence_step_end(database, self.cursor).min(reserve_start);
            result.round_count = delete_unlabelled(database, self.cursor..result.end_round);
            self.cursor = result.end_round;
        }
        // Rounds may always use half of `max_bytes`, so that large models cannot evict all labels.
        let size_limit = max_bytes.max(count_model_bytes(database) + max_bytes / 2);
        if self.cursor >= reserve_start && database.used_bytes() > size_limit {
            let evidence_end = find_evidence_step_end(database, Round(0));
            let labels_end = find_step_end(
                database,
                "SELECT round FROM labels WHERE round >= ? ORDER BY round",
                Key(0),
            );
            let end_round = evidence_end.min(labels_end).min(reserve_start);
            result.label_count =
                database.execute_cached("DELETE FROM labels WHERE round < ?", [to_key(end_round)]);
            result.round_count += delete_unlabelled(database, Round(0)..end_round);
            result.end_round = result.end_round.max(end_round);
        }
        result
    }
}

fn find_evidence_step_end(database: &Database, start_round: Round) -> Round {
    let query = "SELECT round FROM evidence WHERE id >= ? ORDER BY id";
    find_step_end(database, query, to_first_evidence_key(start_round))
}

/// Returns the end of the rounds in the first [`STEP_ROWS`] rows of `query`, from `start_key`.
fn find_step_end(database: &Database, query: &str, start_key: Key) -> Round {
    let sql = format!("{query} LIMIT 1 OFFSET ?");
    let last_round = database.query_first(&sql, (start_key, STEP_ROWS - 1), read_round);
    last_round.map_or(Round(u64::MAX), |round| round + 1)
}

/// Returns the first round of the reserve, estimated from the mean size of the newest rounds.
fn find_reserve_start(database: &Database, max_bytes: u64, open_round: Round) -> Round {
    let sql = "
        WITH newest AS (
            SELECT round, ?2 + ifnull(length(verdict), 0) + ifnull(length(slice), 0) AS bytes
            FROM evidence WHERE id < ?1 ORDER BY id DESC LIMIT ?3
        )
        SELECT (total(bytes) + (
            SELECT total(?2 + length(issued)) FROM predictions
            WHERE round >= (SELECT min(round) FROM newest)
        )) / max(count(DISTINCT round), 1) FROM newest";
    let parameters = (to_first_evidence_key(open_round), ROW_OVERHEAD_BYTES, STEP_ROWS);
    let round_bytes = database.query_first(sql, parameters, |row| row.get(0)).unwrap_or(0.0);
    let round_count = RECENT_FRACTION * max_bytes as f64 / f64::max(round_bytes, 1.0);
    Round(open_round.0.saturating_sub(round_count as u64))
}

fn count_model_bytes(database: &Database) -> u64 {
    let sql = "SELECT total(length(model)) FROM models";
    database.query_first(sql, (), |row| row.get::<_, f64>(0)).unwrap_or(0.0) as u64
}

/// Deletes the evidence and predictions of the unlabelled `rounds`, and returns how many of those
/// rounds had evidence.
fn delete_unlabelled(database: &Database, rounds: Range<Round>) -> u64 {
    rollup_tree::invalidate_range(database, None, rounds.clone());
    let filter =
        |key| format!("{key} >= ? AND {key} < ? AND round NOT IN (SELECT round FROM labels)");
    let (bounds, evidence_filter) = ([rounds.start, rounds.end], filter("id"));
    let evidence_keys = bounds.map(to_first_evidence_key);
    let count_sql = format!("SELECT count(DISTINCT round) FROM evidence WHERE {evidence_filter}");
    let round_count = database.query_first(&count_sql, evidence_keys, |row| row.get::<_, u32>(0));
    database
        .execute_cached(&format!("DELETE FROM evidence WHERE {evidence_filter}"), evidence_keys);
    held_slices::delete_unused_slices(database, rounds);
    let sql = format!("DELETE FROM predictions WHERE {}", filter("round"));
    database.execute_cached(&sql, bounds.map(to_key));
    round_count.unwrap_or(0).into()
}
