//! The state machines and the input format that the message targets share.
#![cfg(feature = "libfuzzer")]

use std::fmt::Debug;
use std::sync::LazyLock;
use std::time::Duration;

use reticent_edge::{Edge, MemoryStore};
use reticent_fixtures::{copy_fixture, query_column};
use reticent_fusion::{Fusion, Sampling, Settings};
use reticent_model::Model;
use reticent_protocol::{Name, RoundTiming, Topics, decode, encode};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The fleet time at which every session starts. A round lasts one second.
pub const START_TIME: Duration = Duration::from_secs(1_800_000_000);

/// The name of the fleet's only device.
pub static DEVICE_NAME: LazyLock<Name> = LazyLock::new(|| "north".parse().expect("a valid name"));

/// A trained model for one device with two features.
pub static MODEL: LazyLock<Model> = LazyLock::new(|| {
    let fixture = copy_fixture("local");
    let database = fixture.path().join("site/state/coordinator.db");
    let models: Vec<Vec<u8>> = query_column(&database, "SELECT model FROM models ORDER BY version");
    ciborium::from_reader(&models[0][..]).expect("a valid model")
});

fn list_features() -> Vec<String> {
    vec!["level".into(), "noise".into()]
}

/// Creates a coordinator that has `MODEL` and knows the device.
pub fn create_fusion() -> Fusion {
    let period = Duration::from_secs(1);
    let settings = Settings {
        topics: Topics("home".parse().expect("a valid name")),
        sampling: Sampling::default(),
        timing: RoundTiming { period, frame_rounds: 4, heartbeat_rounds: 12 },
        grace: period,
        batch_rounds: 20,
        first_labels: 40,
        targets: Vec::new(),
        alarms: vec!["leak".into()],
        model_config: Default::default(),
        training_config: Default::default(),
    };
    let mut fusion = Fusion::new(settings.try_into().expect("valid settings"), 0);
    fusion.enroll_device(&DEVICE_NAME, list_features());
    fusion.install_model(MODEL.clone()).expect("a valid model");
    fusion
}

/// Creates a device with no stored state.
pub fn create_edge() -> Edge<MemoryStore> {
    Edge::new(list_features(), MemoryStore::default(), 0)
}

/// Appends `message`, received `elapsed_seconds` after `START_TIME`, to a session.
pub fn append_message(session: &mut Vec<u8>, elapsed_seconds: u8, message: &[u8]) {
    let length = u16::try_from(message.len()).expect("a message under 64 KiB");
    session.push(elapsed_seconds);
    session.extend(length.to_le_bytes());
    session.extend(message);
}

/// Splits a session into messages and their times of receipt, which never decrease.
pub fn split_session(mut session: &[u8]) -> impl Iterator<Item = (Duration, &[u8])> {
    let mut time = START_TIME;
    std::iter::from_fn(move || {
        let (&[elapsed_seconds, low, high], rest) = session.split_first_chunk()?;
        let length = usize::from(u16::from_le_bytes([low, high])).min(rest.len());
        time = time.max(START_TIME + Duration::from_secs(elapsed_seconds.into()));
        session = &rest[length..];
        Some((time, &rest[..length]))
    })
}

/// Asserts that, if `bytes` decodes as a `T`, its encoding decodes to the same value.
pub fn assert_stable_encoding<T: Debug + Serialize + DeserializeOwned>(bytes: &[u8]) {
    let Ok(message) = decode::<T>(bytes) else { return };
    let decoded: T = decode(&encode(&message)).expect("an encoded message decodes");
    // Unlike `PartialEq`, the debug format treats NaN as equal to itself.
    assert_eq!(format!("{message:?}"), format!("{decoded:?}"));
}
