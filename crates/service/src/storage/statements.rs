//! Cached statements. Their errors are reported by [`Database::commit`].

use std::io::{self, BufWriter, Write};

use rusqlite::types::Type;
use rusqlite::{OptionalExtension, Params, Result, Row};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::codec::Cbor;
use super::database::Database;

const CHUNK_BYTES: usize = 256 << 10;

impl Database {
    /// Runs `sql` and returns the number of changed rows.
    pub fn execute_cached(&self, sql: &str, params: impl Params) -> u64 {
        self.run_statement(sql, |statement| statement.execute(params)).unwrap_or(0) as u64
    }

    /// Returns the first row of `query`, converted by `read_row`.
    pub fn query_first<T>(
        &self,
        query: &str,
        params: impl Params,
        read_row: impl FnOnce(&Row) -> Result<T>,
    ) -> Option<T> {
        self.run_statement(query, |statement| statement.query_row(params, read_row).optional())?
    }

    /// Returns every row of `query`, converted by `read_row`.
    pub fn query_all<T>(
        &self,
        query: &str,
        params: impl Params,
        read_row: impl FnMut(&Row) -> Result<T>,
    ) -> Vec<T> {
        self.run_statement(query, |statement| statement.query_map(params, read_row)?.collect())
            .unwrap_or_default()
    }

    /// Decodes the CBOR value in the first column of the first row of `query`.
    pub fn query_cbor<T: DeserializeOwned>(&self, query: &str, params: impl Params) -> Option<T> {
        self.query_first(query, params, |row| row.get(0)).map(|Cbor(value)| value)
    }

    /// Returns the size of the database in bytes, excluding free pages.
    pub fn used_bytes(&self) -> u64 {
        let query = "SELECT (page_count - freelist_count) * page_size
                     FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
        self.query_first(query, (), |row| row.get(0)).map_or(0, i64::unsigned_abs)
    }

    /// Replaces the rows of the one-column `table` with the CBOR encoding of `value`, in chunks.
    /// Writing a large value as one row would hold three copies of it in memory.
    pub fn write_chunked(&self, table: &str, value: &impl Serialize) {
        self.execute_cached(&format!("DELETE FROM {table}"), ());
        let statement = format!("INSERT INTO {table} VALUES (?)");
        let writer = BufWriter::with_capacity(CHUNK_BYTES, RowWriter { database: self, statement });
        self.run_in_transaction(|_| Cbor(value).write(writer));
    }

    /// Decodes the value that [`write_chunked`](Self::write_chunked) stored in `table`.
    pub fn read_chunked<T: DeserializeOwned>(&self, table: &str) -> Option<T> {
        let mut bytes = Vec::new();
        let query = format!("SELECT * FROM {table} ORDER BY rowid");
        self.query_all(&query, (), |row| row.get(0).map(|chunk: Vec<u8>| bytes.extend(chunk)))
            .first()?;
        self.record_error(|| {
            ciborium::from_reader(&bytes[..]).map_err(|error| {
                rusqlite::Error::FromSqlConversionFailure(0, Type::Blob, error.into())
            })
        })
    }
}

/// Inserts one row for each write. Errors are reported by [`Database::commit`].
struct RowWriter<'a> {
    database: &'a Database,
    statement: String,
}

impl Write for RowWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.database.execute_cached(&self.statement, [bytes]);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
