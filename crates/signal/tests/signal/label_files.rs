//! Files of labelled moments and spans.

use jiff::tz::TimeZone;
use reticent_signal::{LabelFile, SpanLabel};

use crate::support::*;

fn read_labels(text: &str, targets: &[&str], arguments: &str) -> Result<LabelFile, String> {
    let (directory, options) = (write_files(&[("labels.csv", text)]), parse_options(arguments));
    let targets = Vec::from_iter(targets.iter().map(ToString::to_string));
    let path = directory.path().join("labels.csv");
    LabelFile::read(
        &path,
        Some(&targets),
        &options.columns,
        &options.time,
        &options.text,
        &TimeZone::UTC,
    )
    .map_err(|error| error.to_string())
}

fn format_spans(text: &str, arguments: &str) -> String {
    let spans = read_labels(text, &[], arguments).unwrap().spans;
    let format = |time: jiff::Timestamp| time.strftime("%m-%d %H:%M").to_string();
    Vec::from_iter(
        spans.iter().map(|span| format!("{} to {}", format(span.start), format(span.end))),
    )
    .join(", ")
}

#[test]
fn span_columns_have_several_forms() {
    for (text, arguments) in [
        ("from,to,label\n2026-03-14 23:50,2026-03-15 00:10,a\n", ""),
        ("time,end,label\n2026-03-14 23:50,2026-03-15 00:10,a\n", ""),
        ("Start Time,end_time,class\n2026-03-14 23:50,2026-03-15 00:10,a\n", ""),
        ("date,start,end,label\n2026-03-14,23:50,00:10,a\n", ""),
        ("time,duration,label\n2026-03-14 23:50,20m,a\n", ""),
        ("date,time,duration (s),label\n2026-03-14,23:50,1200,a\n", ""),
        (
            "von;bis;Art\n15.03.2026 00:50;15.03.2026 01:10;a\n",
            "--start von --end bis --label art --timezone +01:00",
        ),
    ] {
        assert_eq!(format_spans(text, arguments), "03-14 23:50 to 03-15 00:10", "{text}");
    }
}

#[test]
fn equal_dates_mean_whole_days() {
    let text = "from,to,label\n2026-03-14,2026-03-14,away\n2026-03-15,2026-03-16,home\n";
    assert_eq!(format_spans(text, ""), "03-14 00:00 to 03-15 00:00, 03-15 00:00 to 03-17 00:00");
}

#[test]
fn one_date_determines_the_order_of_both_columns() {
    let text = "from,to,label\n02/04/2026 09:00,28/04/2026 09:00,a\n";
    assert_eq!(format_spans(text, ""), "04-02 09:00 to 04-28 09:00");
}

#[test]
fn invalid_span_is_rejected_by_line() {
    for (row, expected) in [
        ("2026-03-14 23:50,2026-03-14 00:10", "line 2: the span ends at `2026-03-14 00:10`"),
        (
            "2026-10-25 02:30,2026-10-25 02:50",
            "line 2, column `from`: `2026-10-25 02:30` occurs twice",
        ),
    ] {
        let error =
            read_labels(&format!("from,to,label\n{row},a\n"), &[], "--timezone Europe/Berlin");
        assert_contains(&error.unwrap_err(), expected);
    }
}

#[test]
fn summary_reports_target_without_column() {
    let text = "time;co;NOx (ppb)\n2026-03-14 09:00;-9999;166\n2026-03-14 09:01;1,250;103\n";
    let summary = read_labels(text, &["co", "nox"], "--decimal comma").unwrap().summary.to_string();
    assert_contains(&summary, "left out  NOx (ppb)");
    assert_contains(&summary, "the target `nox` has no column");
    let file =
        read_labels(text, &["co", "nox"], "--decimal comma --missing -9999 --target nox=NOx (ppb)")
            .unwrap();
    let labels = Vec::from_iter(file.spans.into_iter().map(|span| span.label));
    assert_eq!(format!("{:?}", labels[0]), "Targets([NaN, 166.0])");
    assert_eq!(labels[1], SpanLabel::Targets(vec![1.25, 103.0]));
}
