//! The limits on input, and streaming.

use std::io::{self, Read};

use reticent_signal::{MAX_CLASSES, MAX_COLUMNS, MAX_ROW_BYTES, MAX_ROWS, Table};

use crate::support::*;

/// Generates text on demand: a header, and then `format_rows` of each index.
struct GeneratedText<F> {
    format_rows: F,
    indexes: std::ops::Range<usize>,
    pending: io::Cursor<String>,
}

impl<F: Fn(usize) -> String> Read for GeneratedText<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.pending.position() == self.pending.get_ref().len() as u64 {
            self.pending = io::Cursor::new(self.indexes.next().map_or_default(&self.format_rows));
        }
        self.pending.read(buffer)
    }
}

fn generate_text(header: &str, count: usize, format_rows: impl Fn(usize) -> String) -> impl Read {
    GeneratedText { format_rows, indexes: 0..count, pending: io::Cursor::new(header.into()) }
}

#[test]
fn endless_table_is_rejected() {
    let text = generate_text("label,a.x\n", usize::MAX, |_| "a,1\n".repeat(1_000));
    let message = Table::from_reader(text, &parse_options("")).unwrap_err().to_string();
    assert_contains(&message, &format!("the limit of {MAX_ROWS} rows"));
}

#[test]
fn streaming_keeps_rounds_whole_across_blocks() {
    // The counter restarts after each 1,000 rows, so its offset must persist between blocks.
    let rows = String::from_iter((0..1_000).map(|millis| format!("{millis},{},a\n", millis % 2)));
    let round_count = 1_200;
    let text = generate_text("millis,a.x,label\n", round_count, |_| rows.clone());
    let (table, _) = Table::from_reader(text, &parse_options("--period 1s --features sd")).unwrap();
    assert_eq!(table.rounds, Vec::from_iter(0..round_count as u64));
    assert!(table.values.iter().all(|&sd| sd == 0.5));
}

#[test]
fn value_held_across_mistyped_year_is_rejected() {
    let text = "time,sensor,value\n2025-03-14 09:00,a.x,1\n2026-03-14 09:01,a.x,2\n2026-03-14 09:01,label,up\n";
    let arguments = "--key sensor --value value --period 2s";
    assert_contains(
        &read_error(text, arguments),
        "line 2, column `time`: this row's value would be held for 8760h",
    );
    assert_eq!(read_table(text, &format!("{arguments} --max-age 2s")).rounds.len(), 2);
}

#[test]
fn class_count_is_limited() {
    let build_table = |count| String::from_iter((0..count).map(|class| format!("c{class},1\n")));
    read_table(format!("label,a.x\n{}", build_table(MAX_CLASSES)), "");
    let message = read_error(format!("label,a.x\n{}", build_table(300)), "");
    assert_contains(
        &message,
        "line 258, column `label`: `c256` would exceed the limit of 256 classes",
    );
}

#[test]
fn sizes_are_limited() {
    for (text, expected) in [
        (
            format!("label,a.x\nup,{}\n", "0".repeat(MAX_ROW_BYTES)),
            "line 2: the row is longer than",
        ),
        ("x,".repeat(MAX_COLUMNS) + "label\n", "line 1: 16385 columns exceed the limit"),
        (format!("label,a.x\n{},1\n", "c".repeat(129)), "129 bytes, but the limit is 128"),
        ("target,a.x\n1e30,1\n".into(), "the target 1e30 exceeds 1e15"),
    ] {
        assert_contains(&read_error(text, ""), expected);
    }
}
