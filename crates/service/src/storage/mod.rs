//! A daemon's SQLite database: private to its user, locked, versioned and durable.
//!
//! The stores of the state machines have infallible methods. They run their statements through
//! [`Database::run_in_transaction`], which records the first error. The host receives that error
//! from [`Database::commit`], before it publishes anything that depends on the transaction.

mod backup;
mod codec;
mod database;
mod error;
mod locks;
mod schema;
mod statements;
#[cfg(test)]
mod tests;

pub use self::codec::{Cbor, F32Blob, Key};
pub use self::database::Database;
pub use self::error::{Error, ErrorKind};
pub use self::locks::{is_in_use, lock_directory, set_lock_sleep};
pub use self::schema::{Migration, Schema};
