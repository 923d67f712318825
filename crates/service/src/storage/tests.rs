use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{assert_matches, fs, thread};

use rusqlite::{Connection, Transaction};
use tempfile::{NamedTempFile, tempdir};

use super::*;

const SCHEMA: Schema = Schema {
    file_name: "db",
    application_id: 7,
    page_bytes: 4_096,
    migrations: &[
        Migration::Sql("CREATE TABLE notes (body)"),
        Migration::Sql("ALTER TABLE notes ADD author"),
    ],
};

fn open_with(directory: &Path, migrations: &[Migration]) -> Result<Database, ErrorKind> {
    Database::open(directory, &Schema { migrations, ..SCHEMA }, 64).map_err(|error| error.kind)
}

fn open_version(directory: &Path, version: usize) -> Result<Database, ErrorKind> {
    open_with(directory, &SCHEMA.migrations[..version])
}

fn insert_note(database: &Database, byte_count: u32) -> u64 {
    database.execute_cached("INSERT INTO notes (body) VALUES (zeroblob(?))", [byte_count])
}

fn count_notes(database: &Database) -> u32 {
    database.query_first("SELECT count(*) FROM notes", (), |row| row.get(0)).unwrap()
}

fn read_mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o777
}

#[test]
fn sql_migration_keeps_committed_rows() {
    let directory = tempdir().unwrap();
    let old = open_version(directory.path(), 1).unwrap();
    insert_note(&old, 10);
    old.commit().unwrap();
    insert_note(&old, 10);
    drop(old);

    let new = open_version(directory.path(), 2).unwrap();
    assert_eq!(count_notes(&new), 1);
    assert_eq!(new.execute("UPDATE notes SET author = 'me'", []), Ok(1));
}

#[test]
fn rust_migration_is_atomic_and_runs_once() {
    fn double_value(transaction: &Transaction) -> rusqlite::Result<()> {
        let Cbor::<u32>(value) =
            transaction.query_row("SELECT body FROM notes", [], |row| row.get(0))?;
        transaction.execute("UPDATE notes SET body = ?", [Cbor(2 * value)]).map(drop)
    }
    fn fail_after_update(transaction: &Transaction) -> rusqlite::Result<()> {
        double_value(transaction).and(Err(rusqlite::Error::InvalidQuery))
    }
    let directory = tempdir().unwrap();
    let migrate =
        |function| open_with(directory.path(), &[SCHEMA.migrations[0], Migration::Rust(function)]);
    let old = open_version(directory.path(), 1).unwrap();
    old.execute("INSERT INTO notes VALUES (?)", [Cbor(21)]).unwrap();
    drop(old);

    assert!(migrate(fail_after_update).is_err());
    for _ in 0..2 {
        let database = migrate(double_value).unwrap();
        assert_eq!(database.query_cbor("SELECT body FROM notes", ()), Some(42));
    }
}

#[test]
fn directory_is_private_and_has_one_writer() {
    let parent = tempdir().unwrap();
    let directory = parent.path().join("state");
    let _writer = open_version(&directory, 2).unwrap();
    assert_matches!(open_version(&directory, 2), Err(ErrorKind::InUse));
    assert_eq!(count_notes(&Database::open_read_only(&directory, &SCHEMA).unwrap()), 0);
    let modes = ["", "db", "db-wal"].map(|name| read_mode(&directory.join(name)));
    assert_eq!(modes, [0o700, 0o600, 0o600]);
}

#[test]
fn invalid_file_is_rejected_unmodified() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("db");
    drop(open_version(directory.path(), 2).unwrap());
    let valid = fs::read(&path).unwrap();
    let corrupt = [&valid[..4096], &[0xff; 4096]].concat();
    for (bytes, schema, expected) in [
        (&valid[..], Schema { migrations: &SCHEMA.migrations[..1], ..SCHEMA }, "upgrade"),
        (&valid[..], Schema { application_id: 8, ..SCHEMA }, "another program"),
        (&corrupt[..], SCHEMA, "corrupt"),
        (b"not a database", SCHEMA, "corrupt"),
    ] {
        fs::write(&path, bytes).unwrap();
        let error = Database::open(directory.path(), &schema, 64).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
        assert_eq!(fs::read(&path).unwrap(), bytes);
    }
}

#[test]
fn full_disk_rolls_back_transaction() {
    let directory = tempdir().unwrap();
    let database = open_version(directory.path(), 2).unwrap();
    database.pragma_update(None, "max_page_count", 24).unwrap();
    assert_eq!([10, 200_000, 10].map(|byte_count| insert_note(&database, byte_count)), [1, 0, 0]);
    assert_matches!(database.commit().unwrap_err().kind, ErrorKind::Full);
    assert_eq!(count_notes(&database), 0);

    insert_note(&database, 50_000);
    database.commit().unwrap();
    assert!((50_000..70_000).contains(&database.used_bytes()));
}

#[test]
fn chunked_value_replaces_longer_value() {
    let directory = tempdir().unwrap();
    let database = open_version(directory.path(), 1).unwrap();
    assert_eq!(database.read_chunked::<Vec<u32>>("notes"), None);
    for length in [400_000, 200_000] {
        let numbers = Vec::from_iter(0..length);
        database.write_chunked("notes", &numbers);
        assert_eq!(database.read_chunked::<Vec<u32>>("notes"), Some(numbers));
    }
    database.commit().unwrap();

    assert_eq!(database.execute_cached("DELETE FROM notes WHERE rowid = 2", ()), 1);
    assert_eq!(database.read_chunked::<Vec<u32>>("notes"), None);
    assert_matches!(database.commit().unwrap_err().kind, ErrorKind::Corrupt(_));
}

#[test]
fn writer_waits_for_foreign_lock_and_logs_it() {
    let (directory, log_file) = (tempdir().unwrap(), NamedTempFile::new().unwrap());
    let database = open_version(directory.path(), 2).unwrap();
    assert_eq!(count_notes(&database), 0);
    let foreign = Connection::open(directory.path().join("db")).unwrap();
    // This fails if the read above took the write lock.
    foreign.execute_batch("BEGIN; INSERT INTO notes (body) VALUES (1)").unwrap();

    let subscriber = tracing_subscriber::fmt().with_writer(log_file.reopen().unwrap()).finish();
    let writer = thread::spawn(move || {
        let _guard = tracing::subscriber::set_default(subscriber);
        // SQLite would not wait if this read left a transaction for the write to upgrade.
        let note_count = count_notes(&database);
        insert_note(&database, 10);
        database.commit().map(|()| [note_count, count_notes(&database)])
    });
    let deadline = Instant::now() + Duration::from_secs(120);
    while !fs::read_to_string(&log_file).unwrap().contains("another program has held a lock on") {
        assert!(!writer.is_finished() && Instant::now() < deadline);
        thread::sleep(Duration::from_millis(20));
    }
    foreign.execute_batch("COMMIT").unwrap();
    assert_eq!(writer.join().unwrap().unwrap(), [0, 2]);
}

#[test]
fn backup_copies_snapshot_of_read_transaction() {
    let (directory, output_directory) = (tempdir().unwrap(), tempdir().unwrap());
    let destination = output_directory.path().join("db");
    let writer = open_version(directory.path(), 2).unwrap();
    insert_note(&writer, 10);
    writer.commit().unwrap();
    let reader = Database::open_read_only(directory.path(), &SCHEMA).unwrap();
    assert_eq!(count_notes(&reader), 1);
    insert_note(&writer, 10);
    writer.commit().unwrap();
    // Larger than the page cache, so uncommitted pages reach the WAL.
    insert_note(&writer, 500_000);

    reader.back_up(&destination).unwrap();
    writer.commit().unwrap();
    assert!(reader.back_up(&destination).is_err(), "an existing file is not overwritten");
    assert_eq!(output_directory.path().read_dir().unwrap().count(), 1);
    assert_eq!(read_mode(&destination), 0o600);
    assert_eq!(count_notes(&open_version(output_directory.path(), 2).unwrap()), 1);
}
