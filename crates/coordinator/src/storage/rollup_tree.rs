//! The table `rollups`: for each series, a tree whose nodes aggregate blocks of 32, 32², ... rounds.
//!
//! A write marks the blocks that contain its round as stale, in the same transaction. Stale blocks
//! are rebuilt later from their children, and until then a query reads those children itself. Every
//! block with data has a row, and every ancestor of a stale block is stale.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use reticent_fusion::Archive;
use reticent_model::DeviceId;
use reticent_protocol::Round;
use reticent_service::storage::{Cbor, Database, F32Blob, Key};
use rusqlite::Row;

use super::rollup::{Buckets, Rollup, RollupSeries, Series, Statistics};

/// The number of children of a block, and so the number of rounds in a block of level 1.
pub const FAN_OUT: u64 = 32;
const TOP_LEVEL: u32 = 6;
const LEVELS: RangeInclusive<u32> = 1..=TOP_LEVEL;
/// The number of stale blocks that one query may aggregate from their children.
const MAX_STALE_READS: u32 = 256;

/// `counts` and `statistics` are NULL in a stale block.
pub const MIGRATION: &str = "
    CREATE TABLE rollups (
        level INTEGER, block INTEGER, series INTEGER, counts BLOB, statistics BLOB,
        PRIMARY KEY (level, block, series)
    ) WITHOUT ROWID;
    CREATE INDEX stale_rollups ON rollups (level, block) WHERE counts IS NULL;
";
const PREDICTIONS_KEY: i64 = -1;
const LABELS_KEY: i64 = -2;

fn encode_series(series: Series) -> i64 {
    match series {
        Series::Predictions => PREDICTIONS_KEY,
        Series::Labels => LABELS_KEY,
        Series::Evidence(device) => device.0 as i64,
    }
}

fn decode_series(key: i64) -> Series {
    match key {
        PREDICTIONS_KEY => Series::Predictions,
        LABELS_KEY => Series::Labels,
        device => Series::Evidence(DeviceId(device as usize)),
    }
}

/// Reads a row with the columns `counts, statistics`. Returns `None` for a stale block.
fn read_rollup(row: &Row) -> rusqlite::Result<Option<Rollup>> {
    let Some(Cbor(counts)) = row.get(0)? else { return Ok(None) };
    let numbers: F32Blob = row.get(1)?;
    let to_statistics = |&[count, mean, min, max]: &[f32; 4]| Statistics { count, mean, min, max };
    Ok(Some(Rollup { counts, values: numbers.0.as_chunks().0.iter().map(to_statistics).collect() }))
}

/// A node of the tree of `series`. A block of level 0 is one round, and has no row.
#[derive(Clone, Copy, Debug)]
struct Block {
    series: Series,
    level: u32,
    index: u64,
}

impl Block {
    fn from_round(series: Series, level: u32, round: Round) -> Self {
        Block { series, level, index: round.0 / FAN_OUT.pow(level) }
    }

    fn rounds(self) -> Range<Round> {
        let start = Round(self.index * FAN_OUT.pow(self.level));
        start..start + FAN_OUT.pow(self.level)
    }

    fn to_key(self) -> (u32, Key, i64) {
        (self.level, Key(self.index), encode_series(self.series))
    }
}

/// Returns the indices of the blocks of `level` that overlap `rounds`.
fn list_block_indices(level: u32, rounds: &Range<Round>) -> Range<u64> {
    rounds.start.0 / FAN_OUT.pow(level)..rounds.end.0.div_ceil(FAN_OUT.pow(level))
}

/// Marks the stored blocks that overlap `rounds` as stale: those of `series`, or else all.
pub fn invalidate_range(database: &Database, series: Option<Series>, rounds: Range<Round>) {
    let sql = "UPDATE rollups SET counts = NULL, statistics = NULL
               WHERE level = ? AND block >= ? AND block < ? AND series = ifnull(?, series)";
    for level in LEVELS {
        let Range { start, end } = list_block_indices(level, &rounds);
        database.execute_cached(sql, (level, Key(start), Key(end), series.map(encode_series)));
    }
}

/// If the table is empty, inserts a stale block wherever there is data.
pub fn initialise(database: &Database) {
    if database.query_first("SELECT 1 FROM rollups", (), |_| Ok(())).is_some() {
        return;
    }
    let insert_blocks = |selection: String| {
        let sql = format!("INSERT OR IGNORE INTO rollups (level, block, series) {selection}");
        database.execute_cached(&sql, ());
    };
    insert_blocks(format!("SELECT 1, round / {FAN_OUT}, device FROM evidence"));
    insert_blocks(format!("SELECT 1, round / {FAN_OUT}, {PREDICTIONS_KEY} FROM predictions"));
    insert_blocks(format!("SELECT 1, round / {FAN_OUT}, {LABELS_KEY} FROM labels"));
    for level in 1..TOP_LEVEL {
        insert_blocks(format!(
            "SELECT DISTINCT level + 1, block / {FAN_OUT}, series FROM rollups WHERE level = {level}"
        ));
    }
}

/// Keeps the table consistent with the rounds.
#[derive(Debug, Default)]
pub struct RollupWriter {
    /// For each series, the index of a block of level 1 that is known to be stale.
    stale_blocks: RefCell<BTreeMap<Series, u64>>,
    /// No block that ends before this block of level 1 is stale.
    first_stale_index: Cell<u64>,
}

impl RollupWriter {
    /// Marks the blocks of `series` that contain `round` as stale.
    pub fn invalidate(&self, database: &Database, series: Series, round: Round) {
        let index = Block::from_round(series, 1, round).index;
        self.first_stale_index.update(|first| first.min(index));
        if self.stale_blocks.borrow_mut().insert(series, index) == Some(index) {
            return;
        }
        let sql = "INSERT INTO rollups (level, block, series) VALUES (?, ?, ?) ON CONFLICT
                   DO UPDATE SET counts = NULL, statistics = NULL WHERE counts IS NOT NULL";
        for level in LEVELS {
            if database.execute_cached(sql, Block::from_round(series, level, round).to_key()) == 0 {
                break;
            }
        }
    }

    /// Must be called after [`invalidate_range`].
    pub fn resume(&self) {
        self.first_stale_index.set(0);
    }

    pub fn may_have_stale_blocks(&self, end_round: Round) -> bool {
        self.first_stale_index.get() < end_round.0 / FAN_OUT
    }

    /// Rebuilds one stale block that ends at or before `end_round`, and returns whether there was
    /// one.
    pub fn rebuild_block(
        &self,
        database: &Database,
        archive: &impl Archive,
        end_round: Round,
    ) -> bool {
        let Some(block) = find_stale_block(database, end_round) else {
            self.first_stale_index.set(end_round.0 / FAN_OUT);
            return false;
        };
        self.stale_blocks.borrow_mut().remove(&block.series);
        let buckets = Buckets { rounds: block.rounds(), step: FAN_OUT.pow(block.level) };
        let mut reader = TreeReader::new(database, archive, &buckets);
        reader.visit_blocks(block.series, block.level - 1, block.rounds());
        let Rollup { counts, values } = reader.result.rollups.remove(0);
        let (level, index, series) = block.to_key();
        if counts.total == 0 {
            let sql = "DELETE FROM rollups WHERE level = ? AND block = ? AND series = ?";
            database.execute_cached(sql, (level, index, series));
        } else {
            let to_numbers = |Statistics { count, mean, min, max }| [count, mean, min, max];
            let numbers = Vec::from_iter(values.into_iter().flat_map(to_numbers));
            database.execute_cached(
                "INSERT OR REPLACE INTO rollups VALUES (?, ?, ?, ?, ?)",
                (level, index, series, Cbor(counts), F32Blob(numbers)),
            );
        }
        true
    }
}

/// Returns the newest stale block of the lowest level, so its children are not stale.
fn find_stale_block(database: &Database, end_round: Round) -> Option<Block> {
    let sql = "SELECT block, series FROM rollups INDEXED BY stale_rollups
               WHERE counts IS NULL AND level = ? AND block < ? ORDER BY block DESC LIMIT 1";
    LEVELS.into_iter().find_map(|level| {
        database.query_first(sql, (level, Key(end_round.0 / FAN_OUT.pow(level))), |row| {
            Ok(Block { series: decode_series(row.get(1)?), level, index: row.get::<_, Key>(0)?.0 })
        })
    })
}

/// Aggregates `series` into `buckets`, from the largest blocks that fit in a bucket.
pub fn load_rollups(
    database: &Database,
    archive: &impl Archive,
    series: Series,
    buckets: &Buckets,
) -> RollupSeries {
    let mut reader = TreeReader::new(database, archive, buckets);
    reader.visit_blocks(series, TOP_LEVEL, buckets.rounds.clone());
    reader.result
}

struct TreeReader<'a, A> {
    database: &'a Database,
    archive: &'a A,
    buckets: &'a Buckets,
    stale_read_count: u32,
    result: RollupSeries,
}

impl<'a, A: Archive> TreeReader<'a, A> {
    fn new(database: &'a Database, archive: &'a A, buckets: &'a Buckets) -> Self {
        let result = RollupSeries::new(buckets);
        TreeReader { database, archive, buckets, stale_read_count: 0, result }
    }

    /// Visits the newest blocks first, so that an incomplete result omits the oldest rounds.
    fn visit_blocks(&mut self, series: Series, level: u32, rounds: Range<Round>) {
        for index in list_block_indices(level, &rounds).rev() {
            self.visit_block(Block { series, level, index });
        }
    }

    fn visit_block(&mut self, block: Block) {
        let (rounds, limits) = (block.rounds(), &self.buckets.rounds);
        let overlap = rounds.start.max(limits.start)..rounds.end.min(limits.end);
        if overlap.is_empty() {
            return;
        }
        let bucket_index = self.buckets.find_index(overlap.start);
        let bucket = &mut self.result.rollups[bucket_index];
        if block.level == 0 {
            return bucket.add_round(self.archive, block.series, rounds.start);
        }
        let sql =
            "SELECT counts, statistics FROM rollups WHERE level = ? AND block = ? AND series = ?";
        let Some(rollup) = self.database.query_first(sql, block.to_key(), read_rollup) else {
            return;
        };
        if overlap == rounds && self.buckets.find_index(Round(rounds.end.0 - 1)) == bucket_index {
            match rollup {
                Some(rollup) => return bucket.merge(rollup),
                None if self.stale_read_count < MAX_STALE_READS => self.stale_read_count += 1,
                None => return self.result.is_complete = false,
            }
        }
        self.visit_blocks(block.series, block.level - 1, overlap);
    }
}

#[cfg(test)]
mod tests;
