//! The column `predictions.issued`.
//!
//! The predictions of a site repeat the same keys, classes and devices. So each is stored as a
//! patch to a dictionary, which is the CBOR of the first one.

use std::cell::RefCell;

use reticent_fusion::PredictionRecord;
use reticent_service::storage::{Cbor, Database};
use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ValueRef};

use super::patch::{MAX_BASE_BYTES, apply_patch, create_patch};

pub const MIGRATION: &str = "CREATE TABLE prediction_dictionary (dictionary BLOB NOT NULL)";

/// The first byte of a patch. Format 1 stored a CBOR map, which starts with another byte.
const PATCH_TAG: u8 = 0;

#[derive(Debug, Default)]
pub struct PredictionCodec {
    cached_dictionary: RefCell<Option<Vec<u8>>>,
}

impl PredictionCodec {
    pub fn encode(&self, database: &Database, record: &PredictionRecord) -> Option<Vec<u8>> {
        let cbor = database.run_in_transaction(|_| Cbor(record).to_bytes())?;
        if cbor.len() > MAX_BASE_BYTES {
            return Some(cbor);
        }
        let patch = self.with_dictionary(database, |dictionary| create_patch(dictionary, &cbor));
        if patch.is_none() {
            database.execute_cached("INSERT INTO prediction_dictionary VALUES (?)", [&cbor]);
        }
        Some(patch.and_then(Result::ok).map_or(cbor, |patch| [&[PATCH_TAG], &patch[..]].concat()))
    }

    pub fn decode(&self, database: &Database, stored: &[u8]) -> FromSqlResult<PredictionRecord> {
        let decode_cbor = |bytes: &[u8]| Ok(Cbor::column_result(ValueRef::Blob(bytes))?.0);
        let [PATCH_TAG, patch @ ..] = stored else { return decode_cbor(stored) };
        let cbor = self
            .with_dictionary(database, |dictionary| apply_patch(dictionary, patch))
            .ok_or_else(|| {
                FromSqlError::Other("the table prediction_dictionary is empty".into())
            })?;
        decode_cbor(&cbor.map_err(FromSqlError::other)?)
    }

    /// If this is `false`, [`encode`](Self::encode) may store the dictionary.
    pub fn has_cached_dictionary(&self) -> bool {
        self.cached_dictionary.borrow().is_some()
    }

    /// Must be called after a rollback, which may have undone the write of the dictionary.
    pub fn clear_cache(&self) {
        self.cached_dictionary.take();
    }

    /// Returns `None` if no dictionary is stored.
    fn with_dictionary<T>(
        &self,
        database: &Database,
        operation: impl FnOnce(&[u8]) -> T,
    ) -> Option<T> {
        let mut dictionary = self.cached_dictionary.borrow_mut();
        if dictionary.is_none() {
            let sql = "SELECT dictionary FROM prediction_dictionary";
            *dictionary = database.query_first(sql, (), |row| row.get(0));
        }
        dictionary.as_deref().map(operation)
    }
}
