//! Separators, headers, encodings and corrupt logs.

use std::io::{self, Read, Write};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use reticent_signal::{NumberReader, Table, TableOptions};

use crate::support::*;

const CLEAN: &str = "label,a.x,b.y\nup,1.5,1200\ndown,-2.25,1\nup,,0\n";

fn read_numbers(text: &str, arguments: &str) -> Result<(Vec<Vec<f64>>, String), String> {
    let read = || {
        let mut reader = NumberReader::new(text.as_bytes(), &parse_options(arguments).text, 3)?;
        let mut rows = Vec::new();
        while let Some(row) = reader.next_row()? {
            rows.push(row.values.to_vec());
        }
        Ok((rows, reader.build_summary().to_string()))
    };
    read().map_err(|error: reticent_signal::Error| error.to_string())
}

#[test]
fn every_dialect_gives_the_clean_table() {
    let clean = read_table(CLEAN, "");
    for text in [
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', "|"),
        CLEAN.replace(',', " "),
        CLEAN.replace(',', " , "),
        CLEAN.replace(",,", ",NA,").replace(',', "    ").replace("up", "  up"),
        CLEAN.replace(',', ";").replace(".5", ",5").replace(".25", ",25").replace("1200", "1.200"),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', ",,\n,,,,\n\n"),
        CLEAN.replace("label", " Label "),
        CLEAN.replace("1200", "\"1,200\"").replace('-', "\u{2212}"),
        CLEAN.replace('-', "'-"),
        CLEAN.replace(",1\n", ",TRUE\n").replace(",0\n", ",no\n").replace(",,", ",#N/A,"),
        CLEAN.replace(",,", ",unavailable,"),
        CLEAN.replace("b.y\n", "b.y\n,°C,ppm\n"),
        CLEAN.replace("b.y\n", "b.y\n-,-,ppm\n"),
        CLEAN.replace("b.y\n", "b.y\n,-,-\n"),
        CLEAN.replace("b.y\n", "b.y\n,Deg C,%\nSmp,Avg,Smp\n"),
        CLEAN.replace("down", "# restarted\nlabel,a.x,b.y\ndown"),
        CLEAN.replace("down", "\0\0\0down"),
        CLEAN.replace("down", "up,3\0\0\0down"),
        CLEAN.trim_end().into(),
        format!("\u{feff}{CLEAN}"),
        format!("# {CLEAN}"),
        format!("sep=,\nKitchen, 2nd floor\nExported,2026-01-31\n\n{CLEAN}"),
        format!("\"TOA5\",\"Shed\",\"CR1000X\"\n{CLEAN}"),
        format!("#group,false,true\n#datatype,double,long\n#default,_result,\n{CLEAN}"),
        "label,a.x,b.y\n\"1\",up,1.5,1200\n\"2\",down,-2.25,1\n\"3\",up,NA,0\n".into(),
        ",label,a.x,b.y\n0,up,1.5,1200\n1,down,-2.25,1\n2,up,nan,0\n".into(),
        "label,a.x,note,b.y\nup,1.5,\"two\nlines\",1200\ndown,-2.25,\"\"\"\",1\nup,,,0\n".into(),
    ] {
        let table = try_read(&text, "").unwrap_or_else(|error| panic!("{text}\n{error}")).0;
        assert_eq!(format!("{table:?}"), format!("{clean:?}"), "{text}");
    }
    let utf16 =
        Vec::from_iter(format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes));
    assert_same_table(&read_table(utf16, ""), &clean);
}

#[test]
fn invalid_rows_are_rejected_by_line() {
    for (text, expected) in [
        (&b"label;a.x\nup;1.234\n"[..], "line 2, column `a.x`: `1.234` is ambiguous"),
        (b"label\ta.x\nup\t1,234\n", "line 2, column `a.x`: `1,234` is ambiguous"),
        (b"label;a.x\nup;1,5\nup;2,5\nup;3.5\n", "line 4, column `a.x`: `3.5` has a different"),
        (b"label,a.x\nup,1e39\n", "line 2, column `a.x`: `1e39` is too large"),
        (b"label,a.x\nup,1\nup,1,5\nup,2\n", "line 3: expected 2 cells in the row, but found 3"),
        (b"a.x,label\n1,\"up\n2,down\n3,up\n", "line 2: a quote opens"),
        (b"label,a.x\nup,1\nup,\x1b[0m\n", "line 3, column `a.x`: `\\u{1b}[0m` is not a number"),
        (b"label,a.x\n", "the table has no rows"),
        (b"", "the table has no rows"),
    ] {
        let message = read_error(text, "");
        assert!(message.starts_with(expected), "{message}");
    }
}

#[test]
fn legacy_encoding_needs_an_option_only_in_class_names() {
    assert_contains(&read_summary(b"label,a.x \xb0C\nup,1\n", ""), "pass --encoding");
    let text = b"label,a.x\nK\xfcche,1\n";
    assert_contains(&read_error(text, ""), "pass --encoding");
    assert_eq!(format_classes(&read_table(text, "--encoding windows-1252")), "Küche");
}

#[test]
fn truncated_last_line_is_reported() {
    for last_line in ["up,3", "up,3,-1e"] {
        let (table, summary) = try_read(format!("{CLEAN}{last_line}"), "").unwrap();
        assert_same_table(&table, &read_table(CLEAN, ""));
        assert_contains(&summary, "line 5: an unfinished row");
    }
    assert_contains(
        &read_summary(format!("{CLEAN}up,3,4"), ""),
        "line 5: the last line has no line ending",
    );
}

#[test]
fn short_rows_are_padded_skipped_or_rejected() {
    let text = "label,a.x,a.y,a.z\nup,1,2,3\nup,4,5\nup,7,8,9\n";
    let (table, summary) = try_read(text, "").unwrap();
    assert_eq!(format_values(&table), "1 2 3, 4 5 NaN, 7 8 9");
    assert_contains(&summary, "line 3: the row is short");
    let text = text.replace("4,5", "4");
    assert_contains(&read_error(&text, ""), "line 3: expected 4 cells in the row, but found 2");
    assert_eq!(format_values(&read_table(&text, "--ragged-rows skip")), "1 2 3, 7 8 9");
    assert_eq!(format_values(&read_table(&text, "--ragged-rows pad")), "1 2 3, 4 NaN NaN, 7 8 9");
}

#[test]
fn options_override_detection() {
    let text = "Kitchen~Sensor\nlabel~a.x\nup~1.234\n";
    let table = read_table(text, "--separator ~ --header 2 --decimal comma");
    assert_eq!(format_values(&table), "1234");
}

#[test]
fn number_rows_have_an_optional_header() {
    for text in [
        "1.5,2\n3,4\n",
        "x,y\n1.5,2\n3,4\n",
        "CO,NO\n1.5,2\n3,4\n",
        "Inputs\n1,5;2\n3;4",
        "Run 2 of the test\n1.5,2,\n3,4,\n",
        "1.5 2\n3 4\n",
        "# x y\n1.5e+00 2.0e+00\n3.0e+00 4.0e+00\n",
        ",x,y\n0,1.5,2\n1,3,4\n",
        ",0,1\n0,1.5,2\n1,3,4\n",
    ] {
        assert_eq!(read_numbers(text, "").unwrap().0, [[1.5, 2.0], [3.0, 4.0]], "{text}");
    }
    assert_contains(
        &read_numbers("1,x\n", "").unwrap_err(),
        "line 1, column `2`: `x` is not a number",
    );
}

#[test]
fn numbered_first_row_is_reported_with_its_option() {
    for (text, arguments, row_count, note) in [
        ("0,1,2\n1.5,2,3\n", "", 1, "--header none"),
        ("0,1,2\n1.5,2,3\n", "--header none", 2, ""),
        ("0,1,2\n1,2,3\n", "", 2, "--header 1"),
        ("0,1,2\n1,2,3\n", "--header 1", 1, ""),
    ] {
        let (rows, summary) = read_numbers(text, arguments).unwrap();
        assert_eq!(
            (rows.len(), summary.is_empty()),
            (row_count, note.is_empty()),
            "{text} {arguments}"
        );
        assert_contains(&summary, note);
    }
}

#[test]
fn row_from_pipe_does_not_wait_for_the_next() {
    struct BlockedPipe;
    impl Read for BlockedPipe {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other("a pipe would block here"))
        }
    }
    for text in ["1,2\n", "x,y\r\n1,2\r"] {
        let mut reader =
            NumberReader::new(text.as_bytes().chain(BlockedPipe), &Default::default(), 3).unwrap();
        assert_eq!(reader.next_row().unwrap().unwrap().values, [1.0, 2.0]);
    }
}

#[test]
fn error_in_gzipped_file_names_file_line_and_column() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut gzip = flate2::write::GzEncoder::new(file.as_file(), flate2::Compression::fast());
    gzip.write_all(b"Log\r\n\r\nlabel,d.x\r\na,1\r\n\r\nb,oops\r\n").unwrap();
    gzip.finish().unwrap();
    let message = Table::read(file.path(), &TableOptions::default()).unwrap_err().to_string();
    let expected =
        format!("{}, line 6, column `d.x`: `oops` is not a number", file.path().display());
    assert!(message.starts_with(&expected), "{message}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn corrupt_file_gives_valid_table_or_error(
        edits in prop::collection::vec((0..80_usize, prop::sample::select(&b",;\"\n\r#. 9e-\0\xff"[..])), 1..6),
        arguments in prop::sample::select(&["", "--period 20s --features mean,bands:2"][..]),
    ) {
        let mut text = b"time,label,a.x,b.y\n10,up,1.5,1200\n20,down,-2.25,1\n30,up,,0\n".to_vec();
        for (index, byte) in edits {
            text.insert(index % text.len(), byte);
        }
        if let Ok((table, _)) = try_read(text, arguments) {
            prop_assert!(table.rounds[0] == 0 && table.rounds.is_sorted_by(|a, b| a < b));
            prop_assert_eq!(table.values.nrows(), table.rounds.len());
            prop_assert!(!table.values.iter().any(|value| value.is_infinite()));
        }
    }

    #[test]
    fn result_is_independent_of_read_boundaries(boundary in 0..60_usize) {
        let text = format!("\u{feff}{}", CLEAN.replace('\n', "\r\n").replace("up", "\"über\""));
        let (first, second) = text.as_bytes().split_at(boundary.min(text.len()));
        let (table, _) = Table::from_reader(first.chain(second), &TableOptions::default()).unwrap();
        assert_same_table(&table, &read_table(&text, ""));
    }
}
