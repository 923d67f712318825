//! How columns become devices, outcomes and times.

use std::time::Duration;

use ndarray::array;
use reticent_signal::{Outcomes, Split};

use crate::support::*;

#[test]
fn columns_are_grouped_by_device() {
    let table = read_table("a.x,front door.x,label,A.y\n1,2,up,3\n4,5,,6\n", "");
    assert_eq!(format_devices(&table), "a: x y, front_door: x");
    assert_eq!(
        (format_values(&table), format_classes(&table)),
        ("1 3 2, 4 6 5".into(), "up -".into())
    );
    assert_eq!(
        (table.rounds, table.period, table.start),
        (vec![0, 1], Duration::from_secs(1), None)
    );
}

#[test]
fn targets_keep_their_names() {
    let table = read_table("target.co,d.x,target.nox\n1,2,3\n", "");
    let names = vec!["co".into(), "nox".into()];
    assert_eq!(table.outcomes, Outcomes::Regression { names, values: array![[1.0, 3.0]] });
}

#[test]
fn default_split_is_10_70_20() {
    let splits = Split::assign_defaults(100);
    assert_eq!(Vec::from_iter(splits.chunk_by(PartialEq::eq).map(<[_]>::len)), [10, 70, 20]);
    assert!(splits.is_sorted());
}

#[test]
fn summary_accounts_for_every_column() {
    let text = "Day;Hour;S1_T;S1_H;Temp [C];Note;CO;\n31/01/2026;18.00.00;1,5;-200,0;ERR;hi;7;\n";
    let arguments = "--target co --time Day,Hour --missing -200 --missing err --device s1=s1_* --device air=Temp [C]";
    let (table, summary) = try_read(text, arguments).unwrap();
    assert_eq!(format_values(&table), "1.5 NaN NaN");
    let expected = "\
time        Day, Hour
target      CO
device s1   S1_T, S1_H
device air  Temp [C] (in 0 of 1 rounds)
period      1s (the default)
span        2026-01-31T18:00:00Z to 2026-01-31T18:00:01Z (1s)
rounds      1 from 1 rows
assumed     times with no offset are in UTC; otherwise pass --timezone
left out    Note (in no --device)
left out    column 8 (empty)";
    assert_eq!(summary, expected);
}

#[test]
fn unusable_header_is_rejected_with_its_option() {
    for (header, arguments, expected) in [
        ("a.x,a.y", "", "choose one with --label or --target from a.x, a.y"),
        ("x,label", "", "--device NAME=GLOB from x, label"),
        ("label,temp,PM2.5", "", "--device NAME=GLOB from label, temp, PM2.5"),
        ("a.x,label,target", "", "both a label and a target"),
        ("a.x,A.X,label", "", "column `a.x`: two columns have this name"),
        ("a/b.x,label", "", "`a/b` cannot name a device"),
        ("x,label", "--device a=y*", "--device `y*` matches no column"),
        ("x,label", "--device a=* --device b=x", "both a feature of a and a feature of b"),
        ("x,label", "--device a=x,label", "both the label and a feature of a"),
        ("time,a.x,label", "--period 1s --features b=sd", "--features `b` matches no column"),
    ] {
        let message = read_error(format!("{header}\n"), arguments);
        assert!(message.starts_with("line 1") && message.contains(expected), "{message}");
    }
}

#[test]
fn boolean_word_can_be_a_column_name() {
    let text = "time,CO,NO,NO2\nUTC,ppm,ppb,ppb\n2026-03-14 09:00,1,2,3\n2026-03-14 09:01,4,5,6\n";
    assert_eq!(format_values(&read_table(text, "--target NO2 --device gas=CO,NO")), "1 2, 4 5");
}

#[test]
fn column_names_may_contain_commas() {
    let text =
        "\"#\",\"Date Time, GMT-05:00\",\"Temp, °C\",\"RH, %\"\n1,03/14/26 09:00:00 AM,20,47\n";
    let table =
        read_table(text, "--time Date Time, GMT-05:00 --target RH, % --device shed=Temp, °C");
    assert_eq!(
        (format_values(&table), table.start),
        ("20".into(), "2026-03-14T14:00Z".parse().ok())
    );
}
