//! Times that go back: restarts, summer time, midnight, unset clocks and unordered rows.

use crate::support::*;

const UNIX_START: i64 = 1_773_478_800;

/// Asserts that the rows at `times` stay in file order, in consecutive rounds.
#[track_caller]
fn assert_consecutive(
    times: impl IntoIterator<Item: std::fmt::Display>,
    arguments: &str,
) -> String {
    let (table, summary) = try_read(build_timed_table(times), arguments).unwrap();
    assert!(table.values.iter().is_sorted(), "{}", table.values);
    assert_eq!(table.rounds, Vec::from_iter(0..table.rounds.len() as u64));
    summary
}

#[test]
fn newest_first_is_reversed() {
    let oldest_first = read_table("time,label,d.x\n1,a,1\n2,b,2\n3,c,3\n", "");
    let (table, summary) = try_read("time,label,d.x\n3,c,3\n2,b,2\n1,a,1\n", "").unwrap();
    assert_eq!(table, oldest_first);
    assert_contains(&summary, "newest first");
}

#[test]
fn unordered_rows_are_sorted() {
    let shuffled = Vec::from_iter((0..20).map(|row| row * 7 % 20));
    let one_late = Vec::from_iter((0..3).chain(4..15).chain([3]).chain(15..20));
    for (times, start) in
        [(shuffled, 0), (one_late, 0), (Vec::from_iter((10..20).chain(0..10)), UNIX_START)]
    {
        let table = read_table(build_timed_table(times.iter().map(|time| start + time)), "");
        assert_eq!(
            Vec::from_iter(table.values.iter().map(|&row| times[row as usize])),
            Vec::from_iter(0..20)
        );
    }
}

#[test]
fn duplicate_time_is_rejected_by_line() {
    let message = read_error(build_timed_table([5, 6, 5]), "");
    assert!(
        message.starts_with("line 4, column `time`: the time is the same as on line 2"),
        "{message}"
    );
}

#[test]
fn restarted_counter_continues() {
    let summary = assert_consecutive((50..70).chain(0..60).chain(1..20), "");
    assert_contains(&summary, "line 22 and 1 more: the clock restarts");
}

#[test]
fn time_of_day_passes_midnight() {
    assert_consecutive((20..52).map(|hour| format!("{:02}:00:00", hour % 24)), "");
}

#[test]
fn end_of_summer_time_needs_timezone() {
    for step in [10, 30, 60] {
        let minutes = (0..180).step_by(step).chain((120..300).step_by(step));
        let times =
            minutes.map(|minute| format!("2026-10-25 {:02}:{:02}", minute / 60, minute % 60));
        assert_contains(&read_error(build_timed_table(times.clone()), ""), "--timezone");
        assert_consecutive(times.clone(), "--timezone Europe/Berlin");
        assert_consecutive(times, &format!("--timezone Europe/Berlin --period {step}m"));
    }
}

#[test]
fn clock_that_was_set_back_needs_an_option() {
    let times = (0..30).chain(10..40).map(|minute| UNIX_START + 60 * minute);
    let text = build_timed_table(times.clone());
    assert_contains(
        &read_error(&text, "--period 1m"),
        "line 32, column `time`: the clock goes back by 19m",
    );
    assert_eq!(read_table(&text, "--period 1m --backward-time sort").rounds.len(), 40);
    assert_consecutive(times, "--backward-time append");
}

#[test]
fn row_from_unset_clock_is_left_out() {
    for index in [0, 10] {
        let mut times = Vec::from_iter((0..20).map(|second| UNIX_START + second));
        times.insert(index, 36);
        assert_contains(&assert_consecutive(times, ""), "the time is 56 years from the rest");
    }
}
