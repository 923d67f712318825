//! Conversions and limits that both databases share.

use reticent_model::DeviceId;
use reticent_protocol::Round;
use reticent_service::storage::Key;
use rusqlite::Row;

/// The size of the page cache of `coordinator.db`.
pub const CACHE_KIBIBYTES: i32 = 2_000;

/// The smallest page size. The commit of a round changes a few bytes in each of several tables.
pub const PAGE_BYTES: u32 = 512;

/// Returns the `id` of a row of `evidence`, whose low 16 bits are the device.
pub fn to_evidence_key(round: Round, device: DeviceId) -> Key {
    Key(round.0.saturating_mul(1 << 16).saturating_add(device.0 as u64))
}

/// Returns the smallest `id` of `round` in `evidence`.
pub fn to_first_evidence_key(round: Round) -> Key {
    to_evidence_key(round, DeviceId(0))
}

pub fn to_key(round: Round) -> Key {
    Key(round.0)
}

/// Reads the round in the first column of `row`.
pub fn read_round(row: &Row) -> rusqlite::Result<Round> {
    row.get(0).map(|Key(key)| Round(key))
}
