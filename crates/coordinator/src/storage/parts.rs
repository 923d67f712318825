//! The named values of `coordinator.db`.
//!
//! Some values change slightly at every commit. So a row of `parts` is a base, and the row of the
//! same name in `part_patches`, if there is one, holds the difference to the current value.

use std::cell::RefCell;
use std::collections::HashMap;

use bytes::Bytes;
use reticent_service::storage::{Cbor, Database};
use rusqlite::Row;
use rusqlite::types::{FromSql, FromSqlError, ValueRef};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::patch::{MAX_BASE_BYTES, apply_patch, create_patch};

pub const MIGRATION: &str =
    "CREATE TABLE part_patches (name TEXT PRIMARY KEY, patch BLOB NOT NULL)";

/// A base is replaced once its patches have totalled this multiple of its size.
const MAX_PATCH_TOTAL_FACTOR: usize = 8;
/// Patches are padded to a multiple of this size. SQLite overwrites a row of unchanged size in
/// place, and writes only the pages that differ.
const PADDING_BYTES: usize = 32;

#[derive(Debug, Serialize, Deserialize)]
pub enum PartChange {
    #[serde(rename = "base")]
    Base(Bytes),
    #[serde(rename = "patch")]
    Patch(Bytes),
    #[serde(rename = "delete")]
    Delete,
}

#[derive(Debug, Default)]
pub struct Parts {
    /// The bases that this connection has written, by name.
    bases: RefCell<HashMap<String, Base>>,
}

#[derive(Debug, Default)]
struct Base {
    bytes: Vec<u8>,
    patch_total_bytes: usize,
    padded_patch_bytes: usize,
}

impl Base {
    /// Returns the patch to `value`, or `None` if the base should be replaced.
    fn create_patch(&mut self, value: &[u8]) -> Option<Vec<u8>> {
        let mut patch = create_patch(&self.bytes, value).ok()?;
        self.patch_total_bytes += patch.len();
        if self.patch_total_bytes > MAX_PATCH_TOTAL_FACTOR * self.bytes.len() {
            return None;
        }
        self.padded_patch_bytes =
            self.padded_patch_bytes.max(patch.len().next_multiple_of(PADDING_BYTES));
        patch.resize(self.padded_patch_bytes, 0);
        Some(patch)
    }
}

/// Reads a row with the columns `value, patch`.
fn read_part<T: DeserializeOwned>(row: &Row) -> rusqlite::Result<T> {
    let Some(patch) = row.get_ref(1)?.as_blob_or_null()? else {
        return row.get(0).map(|Cbor(value)| value);
    };
    let bytes = apply_patch(row.get_ref(0)?.as_blob()?, patch).map_err(FromSqlError::other)?;
    Ok(Cbor::column_result(ValueRef::Blob(&bytes))?.0)
}

impl Parts {
    pub fn load<T: DeserializeOwned>(database: &Database, name: &str) -> Option<T> {
        let sql =
            "SELECT value, patch FROM parts LEFT JOIN part_patches USING (name) WHERE name = ?";
        database.query_first(sql, [name], read_part)
    }

    /// Loads every value whose name starts with `prefix`, in name order.
    pub fn load_all<T: DeserializeOwned>(database: &Database, prefix: &str) -> Vec<T> {
        let sql = "SELECT value, patch FROM parts LEFT JOIN part_patches USING (name)
                   WHERE instr(name, ?) = 1 ORDER BY name";
        database.query_all(sql, [prefix], read_part)
    }

    /// Returns the change that stores `bytes` as the value `name`. The caller must apply it.
    pub fn encode_change(&self, name: &str, bytes: Vec<u8>) -> PartChange {
        let (mut bases, is_small) = (self.bases.borrow_mut(), bytes.len() <= MAX_BASE_BYTES);
        if is_small
            && let Some(patch) = bases.get_mut(name).and_then(|base| base.create_patch(&bytes))
        {
            return PartChange::Patch(patch.into());
        }
        if is_small {
            bases.insert(name.to_owned(), Base { bytes: bytes.clone(), ..Base::default() });
        } else {
            bases.remove(name);
        }
        PartChange::Base(bytes.into())
    }

    pub fn apply_change(&self, database: &Database, name: &str, change: &PartChange) {
        match change {
            PartChange::Patch(patch) => {
                let sql =
                    "INSERT INTO part_patches VALUES (?1, ?2) ON CONFLICT DO UPDATE SET patch = ?2";
                database.execute_cached(sql, (name, &patch[..]));
                return;
            }
            PartChange::Base(bytes) => {
                let sql = "INSERT INTO parts VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = ?2";
                database.execute_cached(sql, (name, &bytes[..]));
            }
            PartChange::Delete => {
                self.bases.borrow_mut().remove(name);
                database.execute_cached("DELETE FROM parts WHERE name = ?", [name]);
            }
        }
        database.execute_cached("DELETE FROM part_patches WHERE name = ?", [name]);
    }

    /// Must be called after a rollback, which may have undone the write of a base.
    pub fn clear_bases(&self) {
        self.bases.borrow_mut().clear();
    }
}

#[cfg(test)]
mod tests {
    use crate::storage::Store;

    #[test]
    fn values_round_trip_across_patches_sizes_deletion_and_restart() {
        let directory = tempfile::tempdir().unwrap();
        for len in [100, 5_000, 20_000, 100] {
            let store = Store::open(directory.path()).unwrap();
            let mut values = Vec::from_iter(0..len as u32);
            for step in 0..60 {
                values[step * 37 % len] += 70_000;
                if step == 30 {
                    store.delete_value("values");
                    assert_eq!(store.load_value::<Vec<u32>>("values"), None);
                }
                store.save_value("values", &values);
                assert_eq!(store.load_value("values").as_ref(), Some(&values));
            }
            store.commit().unwrap();
            let reader = Store::open_read_only(directory.path()).unwrap();
            assert_eq!(reader.load_values::<Vec<u32>>("val"), [values]);
        }
    }
}
