//! Column encodings. Each is a newtype that implements `ToSql` and `FromSql`.

use std::io::Write;

use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Result, ToSql};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A value stored as a CBOR blob. Fields are keyed by name, so a later release can add more.
#[derive(Debug)]
pub struct Cbor<T>(pub T);

impl<T: Serialize> Cbor<T> {
    /// Returns the encoded blob.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.write(&mut bytes).map(|()| bytes)
    }

    pub(super) fn write(&self, writer: impl Write) -> Result<()> {
        ciborium::into_writer(&self.0, writer)
            .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
    }
}

impl<T: Serialize> ToSql for Cbor<T> {
    fn to_sql(&self, assign: Assign) -> Result<()> {
        assign.assign_transient_blob(self.to_bytes()?)
    }
}

impl<T: DeserializeOwned> FromSql for Cbor<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        ciborium::from_reader(value.as_blob()?).map(Cbor).map_err(FromSqlError::other)
    }
}

/// A sequence of `f32` stored as a blob of little-endian values.
#[derive(Debug)]
pub struct F32Blob<T = Vec<f32>>(pub T);

impl<T: AsRef<[f32]>> ToSql for F32Blob<T> {
    fn to_sql(&self, assign: Assign) -> Result<()> {
        let bytes = self.0.as_ref().iter().flat_map(|value| value.to_le_bytes());
        assign.assign_transient_blob(Vec::from_iter(bytes))
    }
}

impl FromSql for F32Blob {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        let blob = value.as_blob()?;
        let (values, []) = blob.as_chunks() else {
            let message = format!("f32 blob has {} bytes, expected a multiple of 4", blob.len());
            return Err(FromSqlError::Other(message.into()));
        };
        Ok(Self(values.iter().copied().map(f32::from_le_bytes).collect()))
    }
}

/// A `u64`, such as a round or sequence number, stored as one of SQLite's signed integers.
///
/// Values above `i64::MAX` saturate, so `u64::MAX` works as the upper bound of a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(pub u64);

impl ToSql for Key {
    fn to_sql(&self, assign: Assign) -> Result<()> {
        assign.assign_int(self.0.try_into().unwrap_or(i64::MAX))
    }
}

impl FromSql for Key {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        let integer = value.as_i64()?;
        integer.try_into().map(Self).or(Err(FromSqlError::OutOfRange(integer)))
    }
}

#[cfg(test)]
mod tests {
    use rusqlite::Connection;

    use super::*;

    fn convert<T: FromSql>(value: impl ToSql) -> Result<T> {
        Connection::open_in_memory()?.query_row("SELECT ?", (value,), |row| row.get(0))
    }

    #[test]
    fn f32_blob_is_little_endian() {
        let bytes = [0, 0, 0x80, 0x3f, 0, 0, 0, 0xc0];
        assert_eq!(convert::<Vec<u8>>(F32Blob([1.0, -2.0])).unwrap(), bytes);
        assert_eq!(convert::<F32Blob>(&bytes[..]).unwrap().0, [1.0, -2.0]);
        assert!(convert::<F32Blob>(F32Blob([])).unwrap().0.is_empty());
        assert!(convert::<F32Blob>(&bytes[..7]).is_err());
    }

    #[test]
    fn key_saturates_and_rejects_negative_integers() {
        assert_eq!(convert::<Key>(Key(7)).unwrap(), Key(7));
        assert_eq!(convert::<i64>(Key(u64::MAX)).unwrap(), i64::MAX);
        assert!(convert::<Key>(-1).is_err());
    }
}
