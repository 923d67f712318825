//! The formats and units of times, and the period that follows from them.

use std::time::Duration;

use reticent_signal::{TimeError, parse_time};

use crate::support::*;

#[test]
fn common_formats_agree() {
    for text in [
        "2026-01-31T18:00:00Z",
        "2026-01-31 19:00:00+01:00",
        "2026-01-31 19:00:00+01",
        "2026-01-31 13:00:00.000 -0500",
        "2026-01-31 13:00 GMT-05:00",
        "2026-01-31 18:00 UTC",
        "2026/1/31 18.00.00",
        "31.01.2026 18:00",
        "31.01.26 18:00",
        "1/31/2026 6:00:00 PM",
        "31-Jan-2026 18:00:00",
        "January 31, 2026 6:00 pm",
        "Sat, 31 Jan 2026 18:00:00 GMT",
        "20260131T180000Z",
        "20260131180000",
        "1769882400",
        "1769882400000",
        "1769882400000000000",
    ] {
        assert_eq!(parse_time(text).ok(), "2026-01-31T18:00Z".parse().ok(), "{text}");
    }
    assert_eq!(parse_time("2026-01-31 24:00:00").ok(), "2026-02-01T00:00Z".parse().ok());
    assert_eq!(parse_time("18:00"), Err(TimeError::Undated("18:00".into())));
    for text in ["", "true", "2026-02-30", "2026-01-31 24:30", "1e30"] {
        assert_eq!(parse_time(text), Err(TimeError::Malformed(text.into())));
    }
}

#[test]
fn one_date_determines_the_order_of_all() {
    for times in [["12/01/2026", "13/01/2026"], ["1/12/26", "1/13/26"]] {
        assert_eq!(
            read_table(build_timed_table(times), "").start,
            "2026-01-12T00:00Z".parse().ok()
        );
    }
    let message = read_error(build_timed_table(["12/01/2026", "13/01/2026", "soon"]), "");
    assert!(message.starts_with("line 4"), "{message}");
}

#[test]
fn ambiguous_time_needs_an_option() {
    for (time, option, value) in [
        ("01/02/2026 12:00", "--date-order", "mdy"),
        ("46024.5", "--time-unit", "days"),
        ("46024 12:00:00", "--time-unit", "days"),
        ("2026-01-02 13:00:00 CET", "--timezone", "Europe/Berlin"),
    ] {
        let text = build_timed_table([time]);
        assert_contains(&read_error(&text, ""), option);
        let table = read_table(&text, &format!("{option} {value}"));
        assert_eq!(table.start, "2026-01-02T12:00Z".parse().ok(), "{time}");
    }
}

#[test]
fn counter_unit_comes_from_header_or_magnitude() {
    for (header, start, step) in [
        ("Time (ms)", 0, 16),
        ("time_us", 0, 16_000),
        ("millis", 45_000, 16),
        ("time", 52_000_000_000_000_i64, 16_000_000),
        ("Timestamp", 1_773_478_800_000, 16),
    ] {
        let text =
            build_timed_table((0..20).map(|row| start + row * step)).replacen("time", header, 1);
        assert_eq!(read_table(text, "").period, Duration::from_millis(16), "{header}");
    }
}

#[test]
fn assumed_unit_is_reported() {
    let text = build_timed_table((0..20).map(|row| row * 16));
    let summary = read_summary(&text, "");
    assert_contains(&summary, "16s (the median step between rows)");
    assert_contains(&summary, "counts seconds since an unknown start; otherwise pass --time-unit");
    assert_contains(&read_summary(&text, "--period 64ms --features sd"), "no round has two rows");
    assert_eq!(read_table(&text, "--period 64ms --features sd --time-unit ms").rounds.len(), 5);
}

#[test]
fn bursts_give_the_mean_period_and_a_warning() {
    let text = build_timed_table((0..300).map(|row| row / 3 * 48 + row % 3));
    let (table, summary) = try_read(text, "--time-unit ms").unwrap();
    assert_eq!(table.period, Duration::from_millis(16));
    assert_contains(&summary, "uneven; pass --period");
}

#[test]
fn jitter_is_no_gap() {
    let table = read_table(build_timed_table([0, 10, 16, 30, 40, 50, 100, 110, 120, 130]), "");
    assert_eq!(table.period, Duration::from_secs(10));
    assert_eq!(table.rounds, [0, 1, 2, 3, 4, 5, 10, 11, 12, 13]);
}

#[test]
fn period_ignores_test_rows() {
    let text =
        "split,time,label,d.x\ninit,0,a,1\nstream,60,a,1\ntest,61,a,1\ntest,62,a,1\ntest,63,a,1\n";
    assert_eq!(read_table(text, "").period, Duration::from_secs(60));
}
