//! Several files, long tables, and labels from a file of spans.

use std::time::Duration;

use ndarray::array;
use reticent_signal::{Outcomes, Split};

use crate::support::*;

const FAST: (&str, &str) = ("fast pump.csv", "time,x\n0.25,1\n0.75,3\n1.25,5\n1.75,7\n2.25,9\n");
const SLOW: (&str, &str) = ("tank.csv", "Time (ms);level;note\n100;1,5;ok\n2100;2,5;ok\n");
const SPANS: (&str, &str) = ("labels.csv", "from,to,label\n0,2,idle\n2,3,busy\n50,60,idle\n");

#[test]
fn files_are_joined_by_time() {
    let recording = read_files(&[FAST, SLOW, SPANS], "--period 1s --features mean").unwrap();
    assert_eq!(format_devices(&recording.table), "fast_pump: x_mean, tank: level_mean");
    assert_eq!(format_values(&recording.table), "2 1.5, 6 NaN, 9 2.5");
    assert_eq!(format_classes(&recording.table), "idle idle busy");
    for expected in
        ["level (in 2 of 3 rounds)", "tank.csv: note (text", "line 4: the span is outside"]
    {
        assert_contains(&recording.summary.to_string(), expected);
    }
}

#[test]
fn window_options_apply_by_device_or_column() {
    let arguments = "--period 1s --features min,max --features tank=last --max-age level=5s --rate fast_pump.x=2";
    let recording = read_files(&[FAST, SLOW, SPANS], arguments).unwrap();
    assert_eq!(format_values(&recording.table), "1 3 1.5, 5 7 1.5, 9 9 2.5");
    let configs =
        recording.fields.iter().map(|field| (field.config.rate, field.config.max_age.as_secs()));
    assert_eq!(Vec::from_iter(configs), [(Some(2.0), 0), (None, 5)]);
}

#[test]
fn files_with_the_same_columns_are_concatenated() {
    let files = [
        ("log10.csv", "time,label,d.x\n2,b,5\n3,b,7\n"),
        ("log9.csv", "time,label,d.x\n0,a,1\n1,a,3\n"),
    ];
    assert_eq!(format_values(&read_files(&files, "").unwrap().table), "1, 3, 5, 7");
    assert_eq!(
        format_values(&read_files(&files, "--period 3s --features mean").unwrap().table),
        "3, 7"
    );
}

#[test]
fn incomparable_times_are_rejected() {
    let dated = ("dated.csv", "time,y\n2026-03-14 09:00,1\n");
    assert_contains(
        &read_files(&[FAST, dated, SPANS], "").unwrap_err(),
        "dated.csv has dates and fast pump.csv",
    );
    assert_contains(
        &read_files(&[dated, SPANS], "").unwrap_err(),
        "no span overlaps the recording",
    );
    assert_contains(
        &read_files(&[FAST, ("u.csv", "y\n1\n"), SPANS], "").unwrap_err(),
        "needs the time of each row",
    );
}

#[test]
fn label_column_is_no_feature_when_spans_replace_it() {
    let files =
        [("a.csv", "time,x,target\n0,1,7\n1,2,8\n"), ("labels.csv", "time,target\n1.5,3\n")];
    let table = read_files(&files, "--device a=*").unwrap().table;
    assert_eq!(format_devices(&table), "a: x");
    let Outcomes::Regression { values, .. } = table.outcomes else { panic!("expected targets") };
    assert_eq!(format!("{}", values.t()), "[[NaN, 3]]");
}

#[test]
fn default_split_counts_labelled_rounds() {
    let files =
        [("a.csv", &*build_timed_table(0..100)), ("labels.csv", "start,end,label\n50,70,a\n")];
    let splits = read_files(&files, "").unwrap().table.splits;
    assert_eq!(Vec::from_iter(splits.chunk_by(PartialEq::eq).map(<[_]>::len)), [52, 14, 34]);
}

#[test]
fn key_names_devices() {
    let rows = (0..20).map(|row| {
        format!("{},kitchen,{row},a\n{},cellar,-{row},a\n", row * 60, row * 60 + 7 + row % 5)
    });
    let text = format!("time,node,temp,label\n{}", String::from_iter(rows));
    assert_contains(&read_error(&text, ""), "pass --key 'node'");
    assert_contains(&read_summary(&text, "--device n=temp"), "pass --key 'node'");
    let table = read_table(&text, "--key node");
    assert_eq!(
        (format_devices(&table), table.period),
        ("kitchen: temp, cellar: temp".into(), Duration::from_secs(60))
    );
    assert_eq!(table.values.row(3), array![3.0, -3.0]);
}

#[test]
fn home_assistant_history_holds_values_until_unavailable() {
    let text = "entity_id,state,last_changed
sensor.temperature,20,2026-03-14T09:00:03.000Z
sensor.temperature,unavailable,2026-03-14T09:02:03.000Z
sensor.temperature,22,2026-03-14T09:04:03.000Z
sensor.mode,eco,2026-03-14T09:00:00.000Z
binary_sensor.occupied,off,2026-03-14T09:00:00.000Z
binary_sensor.occupied,on,2026-03-14T09:03:00.000Z
";
    assert_contains(&read_error(text, ""), "pass --key 'entity_id' --value 'state'");
    let arguments = "--key entity_id --value state --label binary_sensor.occupied --device lab=*temp* --period 1m";
    let (table, summary) = try_read(text, arguments).unwrap();
    assert_eq!(format_values(&table), "20, 20, NaN, NaN, 22");
    assert_eq!(format_classes(&table), "off off off on on");
    assert_contains(&summary, "sensor.mode (in no --device)");
}

#[test]
fn influxdb_export_joins_key_columns() {
    let table = |field, values: [u32; 2]| {
        format!(
            "#group,false,false,false,true,true\n#datatype,string,dateTime:RFC3339,double,string,string\n\
             #default,_result,,,,\n,result,_time,_value,_field,host\n\
             ,,2026-03-14T09:00:00Z,{},{field},lab\n,,2026-03-14T09:01:00Z,{},{field},lab\n\n",
            values[0], values[1]
        )
    };
    let text = table("temp", [20, 21]) + &table("co2", [500, 600]);
    let table = read_table(text, "--key host,_field --value _value --target lab.co2");
    assert_eq!(
        (format_devices(&table), format_values(&table)),
        ("lab: temp".into(), "20, 21".into())
    );
}

#[test]
fn aggregated_round_has_mean_target_and_latest_split() {
    let text =
        "time,split,target,d.x\n0,init,1,0\n1,init,,0\n1,init,3,0\n30,stream,4,0\n31,test,6,0\n";
    let table = read_table(text, "--period 10s");
    assert_eq!((table.rounds, table.splits), (vec![0, 3], vec![Split::Init, Split::Test]));
    assert_eq!(
        table.outcomes,
        Outcomes::Regression { names: vec!["target".into()], values: array![[2.0], [5.0]] }
    );
}
