use std::time::Duration;

use reticent_edge::{Edge, Event, MemoryStore};
use reticent_fixtures::{
    Selector, StoredValue, assert_round_trip, assert_round_trip_except, load_values,
};
use reticent_protocol::{Command, DeviceConfig, RandomSampling, RoundTiming};
use rusqlite::types::{FromSql, ValueRef};
use tempfile::tempdir;

use super::*;

const START: u64 = 1_000_000;

fn to_time(seconds: u64) -> Duration {
    Duration::from_secs(START + seconds)
}

fn open_edge(directory: &Path, limits: StorageSettings, width: usize) -> Edge<SqliteStore> {
    let features = (0..width).map(|index| format!("f{index}")).collect();
    Edge::new(features, SqliteStore::open(directory, limits).unwrap(), 0)
}

/// Connects and accepts the device. Returns the number of messages that it then sends.
fn accept_device(edge: &mut Edge<SqliteStore>, now: Duration) -> usize {
    let period = Duration::from_secs(1);
    let config = DeviceConfig {
        timing: RoundTiming { period, frame_rounds: 1, heartbeat_rounds: 30 },
        hard_budget: None,
        verdicts: false,
        compact: false,
        random_sampling: RandomSampling::Shared(1.0),
        gate: None,
    };
    edge.handle(now, Event::Connected);
    let commands =
        vec![Command::Clock { request_time: now, fleet_time: now }, Command::Accept(config)];
    edge.handle(now, Event::Message(&encode(&commands))).len()
}

/// Returns a device that has sent a slice for each of `rounds`, with no acknowledgement.
fn record_rounds(
    directory: &Path,
    limits: StorageSettings,
    width: usize,
    rounds: Range<u64>,
) -> Edge<SqliteStore> {
    let mut edge = open_edge(directory, limits, width);
    accept_device(&mut edge, to_time(rounds.start));
    for round in rounds {
        let values = vec![round as f32; width];
        edge.handle(to_time(round + 1), Event::Slice(Round(START + round), &values));
    }
    edge.store().commit().unwrap();
    edge
}

fn load_first_value(store: &SqliteStore, round: u64) -> Option<u64> {
    Some(store.load_slice(Round(START + round))?[0] as u64)
}

#[test]
fn history_expires_and_outbox_does_not() {
    let directory = tempdir().unwrap();
    let limits = StorageSettings { history: "10s".parse().unwrap(), ..Default::default() };
    let mut edge = record_rounds(directory.path(), limits, 2, 0..25);
    let store = edge.store();
    assert_eq!([14, 15].map(|round| load_first_value(store, round)), [None, Some(15)]);
    assert_eq!((store.drop_counts["expired_slices"], store.outbox_range()), (15, 0..25));
}

#[test]
fn clock_jump_expires_nothing() {
    let directory = tempdir().unwrap();
    let limits = StorageSettings { history: "10s".parse().unwrap(), ..Default::default() };
    drop(record_rounds(directory.path(), limits, 1, 0..6));
    let later = 72 * 365 * 86_400;
    let mut edge = record_rounds(directory.path(), limits, 1, later..later + 6);
    assert_eq!([1, 2].map(|round| load_first_value(edge.store(), round)), [None, Some(2)]);
}

#[test]
fn size_limit_evicts_oldest() {
    let directory = tempdir().unwrap();
    let limits = StorageSettings { megabytes: 1.try_into().unwrap(), ..Default::default() };
    let mut edge = record_rounds(directory.path(), limits, 200, 0..2_000);
    let store = edge.store();
    assert!((900_000..=1_000_000).contains(&store.database.used_bytes()));
    let [slices, frames] = ["evicted_slices", "evicted_frames"].map(|key| store.drop_counts[key]);
    assert_eq!(store.outbox_range(), frames..2_000);
    assert!(store.load_frame(frames - 1).is_none() && store.load_frame(frames).is_some());
    let oldest = [slices - 1, slices].map(|round| load_first_value(store, round));
    assert_eq!(oldest, [None, Some(slices)]);
}

#[test]
fn move_slices_handles_overlap() {
    let directory = tempdir().unwrap();
    let mut edge = record_rounds(directory.path(), StorageSettings::default(), 1, 0..4);
    let mut move_slices = |start, end, destination| {
        let [start, end, destination] = [start, end, destination].map(|round| Round(START) + round);
        edge.store().move_slices(start..end, destination);
        Vec::from_iter((0..5).map(|round| load_first_value(edge.store(), round)))
    };
    assert_eq!(move_slices(1, 4, 2), [Some(0), None, Some(1), Some(2), Some(3)]);
    assert_eq!(move_slices(2, 4, 1), [Some(0), Some(1), Some(2), None, Some(3)]);
}

#[test]
fn invalid_cbor_is_reported_as_damage() {
    let directory = tempdir().unwrap();
    let mut edge = record_rounds(directory.path(), StorageSettings::default(), 1, 0..1);
    edge.store().database.execute("UPDATE kept SET value = x'ff'", []).unwrap();
    drop(edge);
    let error = SqliteStore::open(directory.path(), StorageSettings::default()).unwrap_err();
    assert!(error.to_string().contains("agent.db") && error.to_string().contains("corrupt"));
}

#[test]
fn format_1_values_round_trip() {
    assert_round_trip::<Option<Boot>>(Selector::AgentValue(BOOT_KEY));
    assert_round_trip::<QuotaUsage>(Selector::AgentValue(QUOTA_USAGE_KEY));
    // These belonged to the gate of protocol 1, which the coordinator replaces when the device joins.
    let retired_paths = [".terms.gate.weigh_change", ".gatekeeper.steering.spares_coin"];
    assert_round_trip_except::<PersistentState>(Selector::AgentValue(STATE_KEY), &retired_paths);
    assert_round_trip::<Option<VersionedBranch>>(Selector::AgentValue(WEIGHTS_KEY));
    assert_round_trip::<Range<u64>>(Selector::AgentValue(OUTBOX_RANGE_KEY));
    for StoredValue { bytes: row, .. } in load_values(Selector::OutboxFrames) {
        let body = decode_stored_frame(&row).unwrap();
        assert_eq!(
            format!("{:?}", decode_stored_frame(&encode(&body)).unwrap()),
            format!("{body:?}")
        );
    }
}

/// Covers the conversions between the stored records and the components.
#[test]
fn format_1_state_survives_restore() {
    for StoredValue { bytes, .. } in load_values(Selector::AgentValue(STATE_KEY)) {
        let Cbor::<PersistentState>(state) = Cbor::column_result(ValueRef::Blob(&bytes)).unwrap();
        let mut store = MemoryStore::default();
        store.save_state(state.clone());
        let mut edge = Edge::new(state.features.to_vec(), store, 0);
        edge.handle(Duration::ZERO, Event::Disconnected);
        if state.timing().is_some() {
            assert_eq!(
                Cbor(edge.store().load_state().unwrap()).to_bytes().unwrap(),
                Cbor(state).to_bytes().unwrap()
            );
        }
    }
}
