use reticent_model::{Evidence, Label};

use super::*;
use crate::storage::{History, Store};

const DEVICE: DeviceId = DeviceId(1);
const END_ROUND: Round = Round(50_000);

fn save_slice(store: &mut Store, round: u64, value: f32) {
    let evidence = Evidence { slice: Some([value, f32::NAN].into()), ..Evidence::default() };
    store.save_evidence(Round(round), DEVICE, &evidence);
}

/// Stores slices with gaps, and labels.
fn fill_store(store: &mut Store) {
    for round in (30_000..36_000).filter(|round| round % 1_500 < 1_400) {
        save_slice(store, round, (round * 7_919 % 1_000) as f32);
        if round % 700 < 90 {
            store.save_label(
                Round(round),
                &Label::Class(["idle", "busy"][round as usize % 2].into()),
            );
        }
    }
}

fn rebuild_all(store: &Store) {
    while store.rebuild_rollup(END_ROUND) {}
}

#[track_caller]
fn assert_matches_rounds(store: &Store) {
    for (start, end, step) in [(0, 40_960, 4_096), (30_001, 35_555, 777), (32_760, 32_800, 1)] {
        let buckets = Buckets { rounds: Round(start)..Round(end), step };
        for series in [Series::Evidence(DEVICE), Series::Labels] {
            let actual = store.load_rollups(series, &buckets);
            let expected = RollupSeries::from_rounds(store, series, &buckets);
            assert!(actual.is_complete);
            for (actual, expected) in actual.rollups.iter().zip(&expected.rollups) {
                assert_eq!(actual.counts, expected.counts);
                let [actual, expected] = [actual, expected].map(|rollup| rollup.get_statistics(0));
                assert_eq!(actual.count, expected.count);
                if expected.count > 0.0 {
                    assert_eq!((actual.min, actual.max), (expected.min, expected.max));
                    assert!((actual.mean - expected.mean).abs() < 0.01, "{actual:?}, {expected:?}");
                }
            }
        }
    }
}

#[test]
fn rollups_match_rounds_after_late_writes_renames_and_pruning() {
    let directory = tempfile::tempdir().unwrap();
    let mut store = Store::open(directory.path()).unwrap();
    let edits: [fn(&mut Store); 7] = [
        fill_store,
        |store| save_slice(store, 35_899, 1e4),
        |store| save_slice(store, 35_899, -1.0),
        |store| save_slice(store, 7, 3.0),
        |store| (30_000..31_000).for_each(|round| store.delete_label(Round(round))),
        |store| store.rename_predicted_class(&"idle".into(), &"busy".into()),
        |store| assert!(store.prune(0, END_ROUND).round_count > 0),
    ];
    for edit in edits {
        edit(&mut store);
        assert_matches_rounds(&store);
        rebuild_all(&store);
        assert_matches_rounds(&store);
    }
}

#[test]
fn empty_table_is_rebuilt_and_queries_are_incomplete_until_then() {
    let directory = tempfile::tempdir().unwrap();
    let mut store = Store::open(directory.path()).unwrap();
    (0..20_000)
        .for_each(|round| save_slice(&mut store, round, if round == 9 { 10.0 } else { 1.0 }));
    store.commit().unwrap();
    drop(store);
    let connection = rusqlite::Connection::open(directory.path().join("coordinator.db")).unwrap();
    connection.execute("DELETE FROM rollups", ()).unwrap();

    let store = Store::open(directory.path()).unwrap();
    let buckets = Buckets { rounds: Round(0)..END_ROUND, step: END_ROUND.0 };
    assert!(!store.load_rollups(Series::Evidence(DEVICE), &buckets).is_complete);
    rebuild_all(&store);
    let RollupSeries { rollups, is_complete } =
        store.load_rollups(Series::Evidence(DEVICE), &buckets);
    assert!(is_complete);
    assert_eq!((rollups[0].counts.reported, rollups[0].get_statistics(0).max), (20_000, 10.0));
    assert_eq!(rollups[0].get_statistics(1).count, 0.0);
}
