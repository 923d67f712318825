//! Compatibility with the state that release 0.1.0 wrote, in `tests/fixtures/format-1`.

mod models;
mod resume;
mod values;

use std::fs;
use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use reticent_fixtures::{copy_fixture, list_files};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempDir;

/// The time between the end of a fixture and its resumption, on the programs' clocks.
const DOWNTIME: SignedDuration = SignedDuration::from_mins(10);

fn read_json<T: DeserializeOwned>(file: &Path) -> T {
    serde_json::from_slice(&fs::read(file).expect("a readable file")).expect("valid JSON")
}

/// Copies fixture `name`, and configures its programs' clocks to show `DOWNTIME` after the
/// fixture's end. No result then depends on the current date.
fn copy_with_fixed_clock(name: &str) -> TempDir {
    let fixture = copy_fixture(name);
    let status: Value = read_json(&fixture.path().join("status.json"));
    let end: Timestamp = serde_json::from_value(status["clock"]["time"].clone()).expect("a time");
    // The programs compute `start + (now - start) * speed`, which is solved here for `start`.
    let now = Timestamp::now();
    let start = now + now.duration_since(end + DOWNTIME);
    for file in list_files(fixture.path()) {
        if file.extension().is_some_and(|extension| extension == "toml") {
            let settings = fs::read_to_string(&file).expect("readable settings");
            fs::write(&file, format!("{settings}\n[clock]\nspeed = 2\nstart = \"{start}\"\n"))
                .expect("writable settings");
        }
    }
    fixture
}
