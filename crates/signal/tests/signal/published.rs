//! Public data sets, unmodified. They are not in the repository: set `RETICENT_SHARED` to a
//! directory that has them under `data/`, and pass `--ignored`.

use std::path::PathBuf;
use std::time::Duration;

use reticent_signal::Table;

use crate::support::{format_classes, parse_options};

fn read_shared(file: &str, arguments: &str) -> Table {
    let shared =
        PathBuf::from(std::env::var_os("RETICENT_SHARED").expect("RETICENT_SHARED is set"));
    Table::read(&shared.join("data").join(file), &parse_options(arguments)).unwrap().0
}

#[test]
#[ignore = "needs RETICENT_SHARED"]
fn air_quality_equals_its_clean_copy() {
    let clean = read_shared("air.csv.gz", "");
    let arguments = "--target CO(GT) --missing -200 --device gas=PT08* --device climate=T,RH,AH";
    let table = read_shared("as-published/AirQualityUCI.csv", arguments);
    assert_eq!(table.values.mapv(f32::to_bits), clean.values.mapv(f32::to_bits));
    assert_eq!(
        (table.start, table.period, table.rounds),
        (clean.start, clean.period, clean.rounds)
    );
}

#[test]
#[ignore = "needs RETICENT_SHARED"]
fn room_occupancy_keeps_its_gaps() {
    let arguments = "--label Room_Occupancy_Count --device s1=S1_* --device rest=S[2-7]_*";
    let table = read_shared("as-published/Occupancy_Estimation.csv", arguments);
    assert_eq!(table.values.dim(), (10_129, 16));
    let max_step = table.rounds.array_windows().map(|[a, b]| b - a).max().unwrap();
    assert!(table.period * max_step as u32 > Duration::from_hours(24 * 14));
}

#[test]
#[ignore = "needs RETICENT_SHARED"]
fn r_row_names_do_not_shift_columns() {
    let table = read_shared(
        "as-published/datatraining.txt",
        "--label Occupancy --time date --device office=*",
    );
    assert_eq!((table.values.dim(), table.values[[0, 0]]), ((8143, 5), 23.18));
    assert_eq!((table.period, table.rounds.last()), (Duration::from_secs(60), Some(&8142)));
}

#[test]
#[ignore = "needs RETICENT_SHARED"]
fn raw_motion_gives_one_labelled_round_per_second() {
    let table = read_shared("sports-raw.csv.gz", "--period 1s --features mean,sd");
    assert_eq!(table.values.dim(), (2880, 90));
    assert_eq!(table.devices[0].features[..2], ["acc_x_mean", "acc_x_sd"]);
    assert!(format_classes(&table).split(' ').all(|class| class != "-"));
}
