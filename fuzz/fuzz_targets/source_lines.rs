//! Sensor input: line splitting, delimited and JSON decoding, timestamps and windows.
#![no_main]

use std::sync::LazyLock;
use std::time::Duration;

use reticent_fuzz::START_TIME;
use reticent_sources::{InputEvent, Source, SourceSettings};

/// The size of one read. It is small, so that lines are split across reads.
const READ_BYTES: usize = 37;

static SETTINGS: LazyLock<[SourceSettings; 4]> = LazyLock::new(|| {
    [
        "stdin = true\nfields = ['x', 'y', { name = 'z', path = 'a.0', words = { open = 1 } }]",
        "stdin = true\nfields = ['t', 'x', 'y']\ntime = 't'\ntrust_time = true",
        "stdin = true\nfields = ['t', 'x', 'y']\ntime = 't'\ntime_unit = 'ms'\nrate = 100\n\
         features = ['mean', 'sd', 'band:1-10']",
        "mqtt = 'mqtt://localhost'\ntopic = 'sensor'\nfields = ['x']",
    ]
    .map(|text| toml::from_str(text).expect("valid source settings"))
});

fn feed_source(settings: &SourceSettings, events: impl Iterator<Item = InputEvent>) {
    let mut source = Source::new(0, settings, Duration::from_secs(1));
    let feature_count = settings.feature_names().count();
    for (round, event) in (START_TIME.as_secs()..).zip(events) {
        source.handle_event(event, Duration::from_secs(round));
        assert_eq!(source.close_round(round).values.len(), feature_count);
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [streams @ .., mqtt] = &*SETTINGS;
    for settings in streams {
        feed_source(settings, bytes.chunks(READ_BYTES).map(|read| InputEvent::Bytes(read.into())));
    }
    let build_message = |payload: &[u8]| InputEvent::Message {
        topic: "sensor".into(),
        payload: payload.into(),
        retained: false,
    };
    feed_source(mqtt, bytes.split(|&byte| byte == b'\n').map(build_message));
});
