//! The table `held_slices`, which stores a held slice once for all rounds of a block that repeat it.
//!
//! In such a round, `evidence.slice` is an integer: the slice's number within the block. A reference
//! never leaves its block, so a block's slices are deleted with its last round.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use reticent_model::DeviceId;
use reticent_protocol::Round;
use reticent_service::storage::{Database, F32Blob, Key};

/// `id` is `round / 32 << 24 | number`. The view has the columns of `evidence`, with each slice resolved.
pub const MIGRATION: &str = "
    CREATE TABLE held_slices (id INTEGER PRIMARY KEY, slice BLOB NOT NULL);
    CREATE VIEW resolved_evidence AS SELECT id, round, device, verdict, held_since, iif(
        typeof(slice) = 'integer',
        (SELECT held.slice FROM held_slices AS held WHERE held.id = evidence.round / 32 << 24 | evidence.slice),
        slice
    ) AS slice FROM evidence;
";
const BLOCK_ROUNDS: u64 = 32;
const NUMBER_BITS: u32 = 24;

#[derive(Debug)]
struct StoredSlice {
    block: u64,
    number: u32,
    values: Arc<[f32]>,
}

/// Each device's two latest slices. A report arrives before the rounds that precede it have closed,
/// so two alternate for a while.
#[derive(Debug, Default)]
pub struct HeldSlices(BTreeMap<DeviceId, [Option<StoredSlice>; 2]>);

fn to_first_key(block: u64) -> Key {
    Key(block.saturating_mul(1 << NUMBER_BITS))
}

impl HeldSlices {
    /// Returns the number of `values` in the block of `round`, and stores them if they are new.
    pub fn intern_slice(
        &mut self,
        database: &Database,
        round: Round,
        device: DeviceId,
        values: &Arc<[f32]>,
    ) -> u32 {
        let (block, latest) = (round.0 / BLOCK_ROUNDS, self.0.entry(device).or_default());
        let is_same = |stored: &&StoredSlice| {
            let bits = stored.values.iter().map(|value| value.to_bits());
            stored.block == block && bits.eq(values.iter().map(|value| value.to_bits()))
        };
        if let Some(stored) = latest.iter().flatten().find(is_same) {
            return stored.number;
        }
        let sql = "SELECT id - ?1 + 1 FROM held_slices WHERE id >= ?1 AND id < ?2 ORDER BY id DESC";
        let keys = [block, block + 1].map(to_first_key);
        let number = database.query_first(sql, keys, |row| row.get(0)).unwrap_or(0);
        database.execute_cached(
            "INSERT INTO held_slices VALUES (? + ?, ?)",
            (keys[0], number, F32Blob(values)),
        );
        *latest = [Some(StoredSlice { block, number, values: values.clone() }), latest[0].take()];
        number
    }

    /// Must be called after [`delete_unused_slices`].
    pub fn clear_cache(&mut self) {
        self.0.clear();
    }
}

/// Deletes the slices of each block that overlaps `rounds` and has no evidence left.
pub fn delete_unused_slices(database: &Database, rounds: Range<Round>) {
    let sql = "DELETE FROM held_slices WHERE id >= ? AND id < ? AND NOT EXISTS (
                   SELECT 1 FROM evidence WHERE evidence.id >= held_slices.id >> 24 << 21
                   AND evidence.id < (held_slices.id >> 24) + 1 << 21
               )";
    let blocks = [rounds.start.0 / BLOCK_ROUNDS, rounds.end.0.div_ceil(BLOCK_ROUNDS)];
    database.execute_cached(sql, blocks.map(to_first_key));
}
