//! Numbers, units, words, sentinels and class names.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use reticent_signal::ValueParser;

use crate::support::*;

#[test]
fn shared_unit_is_removed() {
    let (table, summary) =
        try_read("label,a.t,a.h\nup,20.5 °C,47%H\nup,-1 °C,\nup,3 °C,48%H\n", "").unwrap();
    assert_eq!(format_values(&table), "20.5 47, -1 NaN, 3 48");
    assert_contains(&summary, "the units in cells: %H, °C");
}

#[test]
fn change_of_unit_is_rejected() {
    for cells in [["900 W", "1.2 kW"], ["900", "1.2 K"], ["1.2 K", "900"]] {
        let message = read_error(format!("label,a.p\nup,{}\nup,{}\n", cells[0], cells[1]), "");
        assert_contains(
            &message,
            &format!("line 3, column `a.p`: `{}` has a different unit", cells[1]),
        );
    }
}

#[test]
fn words_need_an_option() {
    let text = "label,door.state\nup,closed\nup,Open\n";
    assert_contains(&read_error(text, ""), "pass --word 'closed=NUMBER'");
    assert_eq!(format_values(&read_table(text, "--word open=1,closed=0")), "0, 1");
}

#[test]
fn repeated_outlier_is_reported_as_sentinel() {
    let rows =
        (0..40).map(|row| format!("{},{row}\n", if row % 9 == 0 { -127 } else { 10 + row % 17 }));
    let text = format!("target,a.x\n{}", String::from_iter(rows));
    assert_contains(&read_summary(&text, ""), "pass --missing -127");
    assert!(!read_summary(&text, "--missing -127.0").contains("warning"));
}

#[test]
fn class_names_are_normalized() {
    let text =
        "d.x,label\n1,2\n1,2.0\n1,Café\n1,CAFE\u{301}\0\n1,NA\n1,none\n1,unavailable\n1,'=x\n";
    assert_eq!(format_classes(&read_table(text, "")), "2 2 Café Café - none - =x");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4_096, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn short_cells_agree_with_standard_library(text in "-?[0-9]{0,4}[./:]?[0-9]{0,5}[.]?") {
        let value = ValueParser::default().parse(&text).ok().and_then(|value| value.number());
        prop_assert_eq!(value.map(f64::to_bits), text.parse().ok().map(f64::to_bits));
    }

    #[test]
    fn fast_path_agrees_with_standard_library(digits: i64, shift in 0..63_u32, point in 0..20_usize) {
        let mut text = (digits >> shift).to_string();
        text.insert(point.clamp(1, text.len()), '.');
        let value = ValueParser::default().parse(&text).unwrap().number();
        prop_assert_eq!(value.map(f64::to_bits), text.parse().ok().map(f64::to_bits));
    }
}
