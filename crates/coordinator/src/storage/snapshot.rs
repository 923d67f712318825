//! Copies or deletes both databases of a fleet.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use reticent_service::storage::{self, Database, ErrorKind, Schema};

use super::{learner_store, store};

/// An attempt takes microseconds, and fails only if the daemon commits during it.
const MAX_ATTEMPTS: usize = 1_000;

/// Returns a counter that changes whenever another connection commits to `database`. Starts a
/// read transaction, which fixes the snapshot that `database` sees until its next `commit`.
fn read_data_version(database: &Database) -> Option<i64> {
    database.query_first("PRAGMA data_version", (), |row| row.get(0))
}

/// Copies the databases in `state_directory` to `output_directory`, with the same layout.
///
/// The copies equal the state that a crash at one instant would have left.
pub fn copy_databases(state_directory: &Path, output_directory: &Path) -> Result<()> {
    let main_database = Database::open_for_backup(state_directory, &store::SCHEMA)?;
    let learner_source = state_directory.join(learner_store::DIRECTORY);
    let learner_database = match Database::open_for_backup(&learner_source, &learner_store::SCHEMA)
    {
        Err(storage::Error { kind: ErrorKind::NotFound, .. }) => None,
        opened => Some(opened?),
    };
    begin_snapshots(&main_database, learner_database.as_ref())?;

    let learner_directory = output_directory.join(learner_store::DIRECTORY);
    DirBuilder::new().recursive(true).mode(0o700).create(&learner_directory)?;
    main_database.back_up(&output_directory.join(store::SCHEMA.file_name))?;
    if let Some(learner_database) = learner_database {
        learner_database.back_up(&learner_directory.join(learner_store::SCHEMA.file_name))?;
    }
    Ok(())
}

/// Returns the files of the databases in `state_directory`, relative to it.
fn list_database_files(state_directory: &Path) -> impl Iterator<Item = PathBuf> {
    let databases = [("", store::SCHEMA), (learner_store::DIRECTORY, learner_store::SCHEMA)];
    let files = databases.into_iter().flat_map(|(directory, Schema { file_name, .. })| {
        ["", "-wal", "-shm"].map(|suffix| Path::new(directory).join([file_name, suffix].concat()))
    });
    files.filter(|file| state_directory.join(file).exists())
}

/// Like [`copy_databases`], for databases that no process writes to. They may be corrupt.
pub fn copy_closed_databases(state_directory: &Path, output_directory: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(output_directory.join(learner_store::DIRECTORY))?;
    list_database_files(state_directory).try_for_each(|file| {
        let path = state_directory.join(&file);
        fs::copy(&path, output_directory.join(file))
            .map(drop)
            .with_context(|| format!("cannot copy {}", path.display()))
    })
}

pub fn delete_databases(state_directory: &Path) -> Result<()> {
    Ok(list_database_files(state_directory)
        .try_for_each(|file| fs::remove_file(state_directory.join(file)))?)
}

/// Starts a read transaction on `second`, with no commit to `first` between it and the read
/// transaction that is left open on `first`.
fn begin_snapshots(first: &Database, second: Option<&Database>) -> Result<()> {
    for _ in 0..MAX_ATTEMPTS {
        let version_before = read_data_version(first);
        first.commit()?;
        if let Some(second) = second {
            second.commit()?;
            read_data_version(second);
        }
        if read_data_version(first) == version_before {
            return Ok(());
        }
    }
    bail!("the database changed during each of {MAX_ATTEMPTS} attempts to start a snapshot")
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use reticent_service::storage::Migration;

    use super::*;

    const SCHEMA: Schema = Schema {
        file_name: "counter.db",
        application_id: 1,
        page_bytes: 4_096,
        migrations: &[Migration::Sql("CREATE TABLE counter AS SELECT 0 AS value")],
    };

    #[test]
    fn snapshots_match_one_instant_during_concurrent_commits() {
        let directories = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let paths = directories.each_ref().map(tempfile::TempDir::path);
        let [first_writer, second_writer] =
            paths.map(|path| Database::open(path, &SCHEMA, 64).unwrap());
        let [first, second] = paths.map(|path| Database::open_read_only(path, &SCHEMA).unwrap());
        let read_counter = |database: &Database| -> Option<i64> {
            database.query_first("SELECT value FROM counter", (), |row| row.get(0))
        };
        let is_done = &AtomicBool::new(false);
        let differences = std::thread::scope(|scope| {
            scope.spawn(move || {
                while !is_done.load(Ordering::Relaxed) {
                    for writer in [&second_writer, &first_writer] {
                        writer.execute_cached("UPDATE counter SET value = value + 1", ());
                        writer.commit().unwrap();
                    }
                }
            });
            let differences = Vec::from_iter((0..30).map(|_| {
                first.commit().ok()?;
                begin_snapshots(&first, Some(&second)).ok()?;
                let first_value = read_counter(&first)?;
                std::thread::sleep(std::time::Duration::from_millis(20));
                Some(read_counter(&second)? - first_value)
            }));
            is_done.store(true, Ordering::Relaxed);
            differences
        });
        assert!(
            differences.iter().all(|difference| matches!(difference, Some(0 | 1))),
            "{differences:?}"
        );
    }
}
