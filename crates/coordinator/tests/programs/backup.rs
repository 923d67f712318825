//! `coordinator backup`, and restoring its output.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rusqlite::Connection;
use rustix::process::Signal;

use crate::fleet::{FIELDS, TestFleet, count_present_devices};
use crate::harness::{run_failing, run_json};

fn count_examples(site_directory: &Path) -> u32 {
    let connection = Connection::open(site_directory.join("state/training/learner.db")).unwrap();
    connection.query_row("SELECT count(*) FROM examples", (), |row| row.get(0)).unwrap()
}

#[test]
fn backup_of_running_site_restores() {
    let (fleet, mut daemon) = TestFleet::start("");
    let _agent = fleet.start_agent(0, FIELDS);
    fleet.train_classes(2);
    let site_directory = fleet.path().join("site");
    fs::write(site_directory.join("broker.password"), "secret").unwrap();
    let (before, example_count) = (fleet.get_status(), count_examples(&site_directory));
    fleet.run("backup site backups/first");

    let backup_directory = fleet.path().join("backups/first");
    assert_eq!(backup_directory.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    assert_eq!(fs::read(backup_directory.join("broker.password")).unwrap(), b"secret");
    assert!(example_count > 0 && count_examples(&backup_directory) >= example_count);
    fleet.label_class(2);
    assert!(daemon.stop(Signal::TERM));
    let last_round = fleet.get_status()["prediction"]["round"].as_u64();

    fs::remove_dir_all(&site_directory).unwrap();
    fs::rename(backup_directory, site_directory).unwrap();
    let _daemon = fleet.start_daemon();
    let restored = fleet.wait_for_status(|status| {
        count_present_devices(status) == 1 && status["prediction"]["round"].as_u64() > last_round
    });
    assert_eq!(restored["labelled_rounds"], before["labelled_rounds"]);
    assert_eq!(fleet.get_json("/status")["task"], before["task"]);
}

#[test]
fn backup_rejects_existing_and_nested_output() {
    let fleet = TestFleet::create("");
    fleet.run("label site idle --last 1m");
    fleet.run("backup site copy");
    assert_eq!(run_json(fleet.path(), "status copy --json")["labelled_rounds"], 60);
    assert!(run_failing(fleet.path(), "backup site copy").contains("exists"));
    assert!(run_failing(fleet.path(), "backup site site/backups/a").contains("inside the site"));
    assert!(!fleet.path().join("site/backups").exists());
}
