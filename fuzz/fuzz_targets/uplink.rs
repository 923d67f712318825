//! A session of uplink messages: the codec, and the coordinator's state machine behind it.
#![no_main]

use reticent_fusion::{Event, MemoryArchive};
use reticent_fuzz::{DEVICE_NAME, assert_stable_encoding, create_fusion, split_session};
use reticent_protocol::UplinkMessage;

libfuzzer_sys::fuzz_target!(|session: &[u8]| {
    let (mut fusion, mut archive) = (create_fusion(), MemoryArchive::new(1_000));
    for (now, message) in split_session(session) {
        assert_stable_encoding::<UplinkMessage>(message);
        fusion.handle(now, Event::Message(&DEVICE_NAME, message), &mut archive);
    }
});
