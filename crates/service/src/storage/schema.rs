//! Format versions and migrations.

use rusqlite::{Connection, Transaction, TransactionBehavior};

use super::error::ErrorKind;

/// The name, type and format history of a database file.
#[derive(Clone, Copy, Debug)]
pub struct Schema<'a> {
    /// The name of the file in its directory.
    pub file_name: &'a str,
    /// SQLite's `application_id`, which distinguishes the file from other programs' databases.
    pub application_id: i32,
    /// SQLite's page size. A commit writes every page that it has changed in full.
    pub page_bytes: u32,
    /// The format version is the number of migrations that have run, so this list is append-only.
    pub migrations: &'a [Migration],
}

/// The step from one format version to the next. It is applied atomically.
#[derive(Clone, Copy, Debug)]
pub enum Migration {
    /// A batch of SQL statements.
    Sql(&'static str),
    /// A function, for changes that SQL cannot express, such as re-encoding a CBOR column.
    Rust(fn(&Transaction) -> rusqlite::Result<()>),
}

impl Schema<'_> {
    /// Returns the file's format version, which is 0 for an empty file.
    pub(super) fn read_version(&self, connection: &Connection) -> Result<usize, ErrorKind> {
        let query = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
                     FROM pragma_application_id, pragma_user_version";
        let (application_id, version, object_count): (i32, u32, u32) =
            connection.query_row(query, [], |row| row.try_into())?;
        let (version, max_version) = (version as usize, self.migrations.len());
        if (application_id, version, object_count) == (0, 0, 0) {
            Ok(0)
        } else if application_id != self.application_id {
            Err(ErrorKind::Foreign)
        } else if version > max_version {
            Err(ErrorKind::Newer { version, max_version })
        } else {
            Ok(version)
        }
    }

    /// Runs the migrations after `version`, each in its own transaction.
    pub(super) fn migrate(
        &self,
        connection: &mut Connection,
        version: usize,
    ) -> rusqlite::Result<()> {
        for (new_version, migration) in (1_u32..).zip(self.migrations).skip(version) {
            let transaction =
                connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            match migration {
                Migration::Sql(statements) => transaction.execute_batch(statements)?,
                Migration::Rust(function) => function(&transaction)?,
            }
            transaction.pragma_update(None, "application_id", self.application_id)?;
            transaction.pragma_update(None, "user_version", new_version)?;
            transaction.commit()?;
        }
        Ok(())
    }
}
