//! Tables: text decoding, dialect detection, numbers, times and aggregation into rounds.
#![no_main]

use std::time::Duration;

use reticent_signal::{Feature, NumberReader, Scoped, Table, TableOptions, TextOptions};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let aggregating = TableOptions {
        period: Some(Duration::from_secs(2)),
        features: vec![Scoped { globs: None, value: vec![Feature::Last, Feature::Mean] }],
        ..TableOptions::default()
    };
    let long_format = TableOptions {
        key: vec!["sensor".into()],
        value: Some("value".into()),
        // Each round in which a value is held becomes a row, so a long hold makes inputs slow.
        max_age: vec!["10s".parse().expect("a duration")],
        ..aggregating.clone()
    };
    for options in [TableOptions::default(), aggregating, long_format] {
        let Ok((table, _)) = Table::from_reader(bytes, &options) else { continue };
        assert_eq!([table.rounds.len(), table.splits.len()], [table.values.nrows(); 2]);
        assert!(table.devices.iter().all(|device| device.columns.end <= table.values.ncols()));
    }
    if let Ok(mut reader) = NumberReader::new(bytes, &TextOptions::default(), 3) {
        while let Ok(Some(_)) = reader.next_row() {}
    }
});
