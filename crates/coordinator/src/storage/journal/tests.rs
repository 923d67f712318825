use reticent_fusion::Archive;
use reticent_model::{DeviceId, Evidence, Label};
use reticent_protocol::Round;

use super::*;

const ROUND_COUNT: u64 = 40;

/// Returns everything that [`change_store`] writes.
fn read_content(store: &Store) -> String {
    let rounds = (0..ROUND_COUNT).map(Round);
    let rounds = rounds.map(|round| (store.load_evidence(round), store.load_label(round)));
    format!("{:?}", (Vec::from_iter(rounds), store.load_values::<Vec<u8>>("value")))
}

fn change_store(store: &mut Store, rng: &mut fastrand::Rng) {
    let (round, key) = (Round(rng.u64(..ROUND_COUNT)), format!("value{}", rng.u8(..2)));
    match rng.u8(..8) {
        0 => store.save_label(round, &Label::Class(key.into())),
        1 => store.delete_label(round),
        2 => store.delete_value(&key),
        3 | 4 => store.save_value(&key, &vec![rng.u8(..); 100]),
        _ => store.save_evidence(round, DeviceId(0), &Evidence::from_slice([rng.u8(..2).into()])),
    }
}

#[tokio::test]
async fn recovery_restores_last_durable_state() {
    let fleets = ["a".parse::<Name>().unwrap()];
    for seed in 0..8 {
        let (directory, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(seed));
        let journal = Journal::open(directory.path(), &fleets).unwrap();
        let mut store = Store::open(directory.path()).unwrap();
        store.commit_changes(true).unwrap();
        for step in 0..8 {
            (0..30).for_each(|_| change_store(&mut store, &mut rng));
            journal.append(&fleets[0], store.take_redo_record().unwrap()).await.unwrap();
            if step == seed {
                store.commit_changes(true).unwrap();
            }
        }
        let expected = read_content(&store);
        (0..30).for_each(|_| change_store(&mut store, &mut rng));
        drop((store, journal));
        // A crash during a write leaves an incomplete record.
        let path = directory.path().join(JOURNAL_DIRECTORY).join("0");
        fs::write(&path, [fs::read(&path).unwrap(), vec![9, 0, 0, 0, 1]].concat()).unwrap();

        // The second recovery follows a crash before the segment was deleted.
        for is_last in [false, true] {
            let journal = Journal::open(directory.path(), &fleets).unwrap();
            journal.recover(&fleets[0], directory.path()).unwrap();
            assert_eq!(read_content(&Store::open(directory.path()).unwrap()), expected);
            if is_last {
                journal.close();
            }
            assert_eq!(path.exists(), !is_last);
        }
    }
}

#[tokio::test]
async fn segment_is_retained_until_every_fleet_releases_it() {
    let directory = tempfile::tempdir().unwrap();
    let fleets = ["a", "b"].map(|name| name.parse::<Name>().unwrap());
    let journal = Journal::open(directory.path(), &fleets).unwrap();
    for fleet in &fleets {
        journal.append(fleet, vec![1]).await.unwrap();
    }
    for fleet in &fleets {
        journal.close();
        assert!(directory.path().join(JOURNAL_DIRECTORY).exists());
        journal.release(fleet);
    }
    journal.close();
    assert!(!directory.path().join(JOURNAL_DIRECTORY).exists());
}
