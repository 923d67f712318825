use super::*;

const MAX_BYTES: u64 = 2 << 20;

/// Stores a 128-byte slice for each of `rounds`, labels those for which `is_labelled` holds,
/// and prunes to `MAX_BYTES` every 50 rounds. Returns the number of deleted labels.
fn fill_store(store: &mut Store, rounds: Range<u64>, is_labelled: fn(u64) -> bool) -> u64 {
    let evidence = Evidence { slice: Some([0.5; 32].into()), verdict: None, held_since: None };
    let mut deleted_label_count = 0;
    for round in rounds.map(Round) {
        store.save_evidence(round, DeviceId(0), &evidence);
        if is_labelled(round.0) {
            store.save_label(round, &Label::Class("busy".into()));
        }
        if round.0 % 50 == 49 {
            deleted_label_count += store.prune(MAX_BYTES, round + 1).label_count;
        }
    }
    store.commit().unwrap();
    assert!(store.database.used_bytes() < MAX_BYTES * 11 / 10);
    deleted_label_count
}

#[test]
fn prune_keeps_labelled_rounds_across_restarts() {
    let directory = tempfile::tempdir().unwrap();
    for start in [0, 30_000] {
        let mut store = Store::open(directory.path()).unwrap();
        assert_eq!(fill_store(&mut store, start..start + 30_000, |round| round < 5_000), 0);
        let old_rounds = store.list_recorded_rounds(Round(0)..Round(20_000), usize::MAX);
        assert_eq!(old_rounds, Vec::from_iter((0..5_000).map(Round)));
        assert_eq!(store.load_labels(ALL_ROUNDS).len(), 5_000);
    }
}

#[test]
fn prune_keeps_recent_rounds_when_labels_fill_the_limit() {
    let directory = tempfile::tempdir().unwrap();
    let mut store = Store::open(directory.path()).unwrap();
    let deleted_label_count = fill_store(&mut store, 0..40_000, |round| round < 30_000);
    let labels = store.load_labels(ALL_ROUNDS);
    assert_eq!(labels[0].0, Round(deleted_label_count));
    assert_eq!(labels.len() as u64 + deleted_label_count, 30_000);
    assert!(labels.len() > 5_000, "{} labels remain", labels.len());
    let recent_rounds = store.list_recorded_rounds(Round(39_000)..Round(40_000), usize::MAX);
    assert_eq!(recent_rounds.len(), 1_000);
}

#[test]
fn prune_keeps_labels_when_models_exceed_the_limit() {
    let directory = tempfile::tempdir().unwrap();
    let mut store = Store::open(directory.path()).unwrap();
    fill_store(&mut store, 0..5_000, |round| round < 300);
    store.save_model(ModelVersion(1), &vec![0; MAX_BYTES as usize]);
    for _ in 0..5 {
        assert_eq!(store.prune(MAX_BYTES, Round(5_000)).label_count, 0);
    }
    assert_eq!(store.list_recorded_rounds(Round(0)..Round(1_000), usize::MAX).len(), 300);
}

#[test]
fn cache_matches_database_after_late_writes_pruning_and_restart() {
    let directory = tempfile::tempdir().unwrap();
    for start in [0, 500, 1_000] {
        let mut store = Store::open(directory.path()).unwrap();
        for step in 0..2_000u16 {
            let round = Round(start + u64::from(step / 4 + step * 31 % 200));
            let evidence = match step % 5 {
                0 => Evidence::from_slice([step.into()]),
                _ => Evidence {
                    held_since: Some(Round(0)),
                    ..Evidence::from_slice([(step / 70).into()])
                },
            };
            store.save_evidence(round, DeviceId(usize::from(step % 3)), &evidence);
        }
        assert!(store.prune(0, Round(start + 600)).round_count > 0);
        store.commit().unwrap();
        let uncached = Store::open_read_only(directory.path()).unwrap();
        for round in Round(0).until(Round(2_000)) {
            assert_eq!(store.load_evidence(round), uncached.load_evidence(round));
            assert_eq!(
                store.load_device_evidence(round, DeviceId(1)),
                uncached.load_device_evidence(round, DeviceId(1))
            );
        }
    }
}

#[test]
fn held_slices_are_stored_once_and_pruned_with_their_rounds() {
    let directory = tempfile::tempdir().unwrap();
    let mut store = Store::open(directory.path()).unwrap();
    let evidence = Evidence { held_since: Some(Round(0)), ..Evidence::from_slice([0.5; 256]) };
    for round in Round(1).until(Round(3_200)) {
        store.save_evidence(round, DeviceId(0), &evidence);
    }
    store.save_label(Round(70), &Label::Class("busy".into()));
    store.commit().unwrap();
    let count_slices = |store: &Store| {
        store.database.query_first("SELECT count(*) FROM held_slices", (), |row| row.get(0))
    };
    assert_eq!(count_slices(&store), Some(100));
    let max_bytes = store.database.used_bytes() - 1;
    assert!(store.prune(max_bytes, Round(3_200)).round_count > 2_000);
    assert!(count_slices(&store) < Some(40));
    assert_eq!(store.load_device_evidence(Round(70), DeviceId(0)), evidence);
}
