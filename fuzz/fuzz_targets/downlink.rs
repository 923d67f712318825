//! A session of downlink messages: the codec, and the device's state machine behind it.
#![no_main]

use reticent_edge::Event;
use reticent_fuzz::{START_TIME, assert_stable_encoding, create_edge, split_session};
use reticent_protocol::DownlinkMessage;

libfuzzer_sys::fuzz_target!(|session: &[u8]| {
    let mut edge = create_edge();
    edge.handle(START_TIME, Event::Connected);
    for (now, message) in split_session(session) {
        assert_stable_encoding::<DownlinkMessage>(message);
        edge.handle(now, Event::Message(message));
        edge.handle(now, Event::Slice(edge.next_round(), &[1.0, 0.1]));
        edge.handle(now, Event::Tick);
    }
});
