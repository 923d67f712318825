//! Lines and messages as real sensors send them.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::MAX_LINE_BYTES;

/// 2026-01-01T00:00:00Z. The period is 1 s, so this is also a round number.
const NOW: u64 = 1_767_225_600;
const XYZ: &str = "stdin = true\nfields = ['x', 'y', 'z']";

fn build_source(settings: &str) -> Source {
    Source::new(0, &toml::from_str(settings).unwrap(), Duration::from_secs(1))
}

fn build_mqtt_source(settings: &str) -> Source {
    build_source(&format!("mqtt = 'mqtt://localhost'\n{settings}"))
}

impl Source {
    fn send_event(&mut self, item: InputEvent, arrival_time: u64) -> Vec<String> {
        self.handle_event(item, Duration::from_secs(arrival_time))
            .iter()
            .map(Reading::to_string)
            .collect()
    }

    fn send_bytes(&mut self, bytes: impl AsRef<[u8]>) -> Vec<String> {
        self.send_event(InputEvent::Bytes(bytes.as_ref().into()), NOW)
    }

    fn publish_message(&mut self, topic: &str, payload: &str, retained: bool) -> Vec<String> {
        self.send_event(
            InputEvent::Message { topic: topic.into(), payload: payload.into(), retained },
            NOW,
        )
    }

    fn format_slice(&mut self, round: u64) -> String {
        format!("{:?}", self.close_round(round).values)
    }

    fn list_discards(&self) -> Vec<(DiscardReason, u64)> {
        self.count_discards().collect()
    }
}

#[test]
fn line_formats_are_equivalent() {
    for line in [
        "1.5,2,-3\n",
        "\u{feff}1.5, 2, -3,\r\n",
        "1,5;2;-3\r",
        "1.5\t2\t-3\n",
        "  1.5   2  -3\n",
        "x:1.5,y:2,z:-3\n",
        "Z:-3,X:1.5,Y:2\n",
        "x: 1.5 y: 2 z: -3\n",
        "[I] x=1.5 y=2 z=-3 rssi=-70\n",
        "x = 1,5 °C; Signal level = 9; y = 2 %; z = -3 m/s²\n",
        "1.5 V,2 mA,-3\n",
        "(1.5, 2, -3)\n",
        "[1.5, 2, -3]\n",
        "{'x': 1.5, 'note': \"it's\", 'y': 2, 'z': -3}\n",
        "{x: +1.5, y: 002, z: -3, }\n",
        "{\"z\": -3, \"note\": \"a \\\"b\\\": c\", \"x\": 1.5, \"y\": 2}\n",
    ] {
        assert_eq!(build_source(XYZ).send_bytes(line), ["x=1.5 y=2 z=-3"], "{line}");
    }
}

#[test]
fn empty_cell_keeps_its_column() {
    let readings = build_source(XYZ).send_bytes("1.5,,3.2\n\t2\t\novf,nan,3\n");
    assert_eq!(readings, ["x=1.5 z=3.2", "y=2", "z=3"]);
}

#[test]
fn boot_banner_is_discarded() {
    let mut source = build_source(XYZ);
    let banner =
        b"\xff\x00ets Jul 29 2019\r\nBooting v 2\r\n[I] ready\r\nx,y,z\r\n1,2\r\n1,2,3\r\n";
    assert_eq!(source.send_bytes(banner), ["x=1 y=2 z=3"]);
    assert_eq!(source.list_discards(), [(DiscardReason::Malformed, 5)]);
    assert!(source.close_round(NOW).lost_samples);
}

#[test]
fn partial_lines_around_reopen_are_discarded() {
    let mut source = build_source(XYZ);
    source.send_bytes("1,2,3");
    source.send_event(InputEvent::Opened { mid_line: true }, NOW);
    assert_eq!(source.send_bytes("5,6,7\n7,8,9\n"), ["x=7 y=8 z=9"]);
    assert_eq!(source.list_discards(), [(DiscardReason::Truncated, 2)]);
}

#[test]
fn oversized_line_is_discarded() {
    let mut source = build_source(XYZ);
    source.send_bytes("9".repeat(MAX_LINE_BYTES + 1));
    assert_eq!(source.send_bytes("1,1,1\n1,2,3\n"), ["x=1 y=2 z=3"]);
    assert_eq!(source.list_discards(), [(DiscardReason::TooLong, 1)]);
}

#[test]
fn invalid_json_value_affects_only_its_field() {
    let fields =
        "[{ name = 't', path = 'Probe.Temperature' }, { name = 'h', path = 'Probe.Humidity' }]";
    let mut source = build_source(&format!("stdin = true\nfields = {fields}"));
    for value in ["nan", "NaN", "null", "None", "-inf", "1e999", "\"unavailable\""] {
        let line = format!("{{\"Probe\":{{\"Temperature\":{value},\"Humidity\":41.5}}}}\n");
        assert_eq!(source.send_bytes(line), ["h=41.5"], "{value}");
    }
    assert_eq!(source.list_discards(), [(DiscardReason::BadValue, 1)]);
}

#[test]
fn quoted_number_is_parsed() {
    let mut source = build_source("stdin = true\nfields = ['level']");
    assert_eq!(source.send_bytes("{\"level\":\"12.5\"}\n"), ["level=12.5"]);
}

#[test]
fn path_supports_indexes_and_dotted_keys() {
    let mut source = build_source("stdin = true\nfields = ['PMS.PM2.5', 'axes.1']");
    assert_eq!(
        source.send_bytes("{\"PMS\":{\"PM2.5\":8},\"axes\":[1,2]}\n"),
        ["PMS.PM2.5=8 axes.1=2"]
    );
}

#[test]
fn counter_spreads_burst_over_rounds() {
    let mut source =
        build_source("stdin = true\nfields = ['ms', '_', 'x']\ntime = 'ms'\ntime_unit = 'ms'");
    source.send_bytes("5000,id,1\n");
    source.send_event(InputEvent::Bytes(b"6000,id,2\n7000,id,3\nsoon,id,4\n".into()), NOW + 2);
    assert_eq!(
        [NOW, NOW + 1, NOW + 2].map(|round| source.format_slice(round)),
        ["[1.0]", "[2.0]", "[3.0]"]
    );
    assert_eq!(source.list_discards(), [(DiscardReason::BadTime, 1)]);
}

#[test]
fn trusted_time_is_rejected_if_late_or_in_future() {
    let mut source =
        build_source("stdin = true\nfields = ['t', 'x']\ntime = 't'\ntrust_time = true");
    source.close_round(NOW - 1);
    source.send_bytes(format!("{},1\n{},2\n{},3\n", NOW - 1, NOW + 1, NOW + 3600));
    assert_eq!([NOW, NOW + 1].map(|round| source.format_slice(round)), ["[NaN]", "[2.0]"]);
    assert_eq!(source.list_discards(), [(DiscardReason::Late, 1), (DiscardReason::Future, 1)]);
}

#[test]
fn zigbee2mqtt_numbers_booleans_and_words() {
    let mut source = build_mqtt_source(
        "topic = 'zigbee2mqtt/hall/door'
         fields = ['battery', 'contact', 'state', { name = 'lock', words = { LOCKED = 2 } }]",
    );
    let payload = r#"{"battery":97,"contact":false,"state":"ON","lock":"locked","update":{}}"#;
    let readings = source.publish_message("zigbee2mqtt/hall/door", payload, false);
    assert_eq!(readings, ["battery=97 contact=0 state=1 lock=2"]);
}

#[test]
fn replayed_message_has_age_of_last_seen() {
    for retained in [false, true] {
        let mut source = build_mqtt_source(
            "topic = 'z/a'\nfields = ['x']\ntime = 'last_seen'\ntrust_time = true\nmax_age = '10m'",
        );
        source.close_round(NOW - 1);
        source.publish_message("z/a", r#"{"x":1,"last_seen":"2025-12-31T12:00:00Z"}"#, retained);
        assert_eq!(source.format_slice(NOW), "[NaN]");
        source.publish_message("z/a", r#"{"x":2,"last_seen":"2025-12-31T23:55:00Z"}"#, retained);
        assert_eq!(
            [NOW + 299, NOW + 300].map(|round| source.format_slice(round)),
            ["[2.0]", "[NaN]"]
        );
    }
}

#[test]
fn tasmota_value_is_held_in_any_zone() {
    for time in ["", "time = 'Time'"] {
        let mut source =
            build_mqtt_source(&format!("topic = 'tele/a/SENSOR'\nfields = ['AM2301.Dew']\n{time}"));
        let payload = r#"{"Time":"2026-01-01T09:00:00","AM2301":{"Dew":8.5}}"#;
        source.publish_message("tele/a/SENSOR", payload, false);
        let slices = [NOW, NOW + 300, NOW + 900].map(|round| source.format_slice(round));
        assert_eq!(slices, ["[8.5]"; 3]);
    }
}

#[test]
fn named_values_may_be_on_separate_lines() {
    let mut source = build_source("stdin = true\nfields = ['temp', 'soil moisture']");
    let readings = source.send_bytes("temp: 21.5\nSoil moisture: 40\nrssi: -70\n");
    assert_eq!(readings, ["temp=21.5", "soil moisture=40"]);
    assert_eq!((source.format_slice(NOW), source.list_discards()), ("[21.5, 40.0]".into(), vec![]));
}

#[test]
fn time_may_be_named() {
    let mut source = build_source("stdin = true\nfields = ['t', 'x']\ntime = 't'");
    assert_eq!(source.send_bytes("t:1000,x:1\nx=2 T=2026-01-01T00:00:00\n"), ["x=1", "x=2"]);
}

#[test]
fn null_ends_held_value_and_absent_key_does_not() {
    let mut source = build_source("stdin = true\nfields = ['t', 'h']\nmax_age = '15m'");
    source.send_bytes("{t: 21.5, h: 40}\n");
    source.send_event(InputEvent::Bytes("{t: null}\n{other: 1}\n".into()), NOW + 1);
    assert_eq!(
        [NOW, NOW + 1].map(|round| source.format_slice(round)),
        ["[21.5, 40.0]", "[NaN, 40.0]"]
    );
    assert_eq!(source.list_discards(), []);
}

#[test]
fn noise_is_no_unit_and_does_not_affect_later_lines() {
    let mut source = build_source("stdin = true\nfields = ['x']");
    assert_eq!(source.send_bytes(b"21\xff5\n5m\n22\n7m\n23\n"), ["x=5", "x=22", "x=23"]);
}

#[test]
fn sentinels_are_missing() {
    let mut source = build_source(
        "stdin = true\nfields = ['t']\nfeatures = ['mean']\nmissing = [-127, 85.0, 'ERR']",
    );
    source.send_bytes("21.50\n-127.00\n85.00\nerr\n");
    assert_eq!((source.format_slice(NOW), source.list_discards()), ("[21.5]".into(), vec![]));
}

#[test]
fn match_keeps_one_sensor() {
    let mut source = build_source("stdin = true\nfields = ['id', 't']\nmatch = { id = 11 }");
    let lines = "{id: 11, t: 1}\n{id: 87, t: 2}\n{t: 3}\n11,4\n87,5\nt=6 id=11\n";
    assert_eq!(source.send_bytes(lines), ["t=1", "t=4", "t=6"]);
    assert_eq!(source.list_discards(), []);
}

#[test]
fn trusted_time_follows_clock_skew() {
    let mut source =
        build_source("stdin = true\nfields = ['t', 'x']\ntime = 't'\ntrust_time = true");
    source.close_round(NOW - 1);
    source.set_clock_skew(SignedDuration::from_secs(600));
    source.send_bytes(format!("{},1\n", NOW - 600));
    assert_eq!(source.format_slice(NOW), "[1.0]");
}

#[test]
fn retained_value_is_held_only_without_max_age() {
    let mut source = build_mqtt_source(
        "fields = [{ name = 'a', topic = 'a', max_age = '5s' }, { name = 'b', topic = 'b' }]",
    );
    source.publish_message("a", "19", true);
    source.publish_message("b", "40", true);
    assert_eq!([NOW, NOW + 1_000_000].map(|round| source.format_slice(round)), ["[NaN, 40.0]"; 2]);
    assert_eq!(source.list_discards(), [(DiscardReason::Retained, 1)]);
}

#[test]
fn default_availability_topic_suspends_value() {
    for (topic, availability_topic, [offline, online]) in [
        ("office/sensor/co2/state", "office/status", ["offline", "online"]),
        ("tele/attic/SENSOR", "tele/attic/LWT", ["Offline", "Online"]),
        (
            "zigbee2mqtt/a/b",
            "zigbee2mqtt/a/b/availability",
            [r#"{"state":"offline"}"#, r#"{"state":"online"}"#],
        ),
    ] {
        let mut source = build_mqtt_source(&format!("topic = '{topic}'\nfields = ['x']"));
        source.publish_message(availability_topic, offline, true);
        source.publish_message(topic, "1", true);
        assert_eq!(source.format_slice(NOW), "[NaN]");
        source.publish_message(availability_topic, online, false);
        assert_eq!(source.format_slice(NOW + 1), "[1.0]");
        source.publish_message(topic, "unavailable", false);
        assert_eq!(
            (source.format_slice(NOW + 2), source.list_discards()),
            ("[NaN]".into(), vec![])
        );
    }
}

#[test]
fn held_value_expires_while_broker_is_unreachable() {
    let mut source = build_mqtt_source("topic = 'a'\nfields = ['x']");
    source.send_event(InputEvent::Connected, NOW);
    source.publish_message("a", "1", false);
    let mut count_values = |rounds: std::ops::Range<u64>, event| {
        source.send_event(event, NOW + rounds.start);
        rounds.filter(|round| source.close_round(NOW + round).has_values()).count()
    };
    assert_eq!(count_values(0..1_000, InputEvent::Disconnected), 900);
    assert_eq!(count_values(1_000..2_000, InputEvent::Connected), 1_000);
}

#[test]
fn held_value_survives_restart_unless_its_topic_changed() {
    let mut source = build_mqtt_source("topic = 'a'\nfields = ['x']");
    source.publish_message("a", "1.5", false);
    let (states, now) = (source.list_field_states(), Duration::from_secs(NOW + 90));
    assert_eq!(states[0].describe(now), "x=1.5, 1m 30s ago");
    for (settings, expected) in [
        ("topic = 'a'", "[1.5]"),
        ("topic = 'b'", "[NaN]"),
        ("topic = 'a'\nmax_age = '1m'", "[NaN]"),
    ] {
        let mut restarted = build_mqtt_source(&format!("{settings}\nfields = ['x']"));
        restarted.restore_field_states(&states, now);
        restarted.set_period(Duration::from_secs(2));
        assert_eq!(restarted.format_slice(NOW / 2 + 45), expected, "{settings}");
    }
}

#[test]
fn field_without_value_is_flagged() {
    let mut source = build_source("stdin = true\nfields = ['x', 'y']\nfeatures = ['min', 'max']");
    let mut run_round = |round, line: &str| {
        source.send_event(InputEvent::Bytes(line.into()), round);
        source.close_round(round);
        Vec::from_iter(source.flag_missing_features())
    };
    (0..4).for_each(|round| assert_eq!(run_round(round, "1,\n"), [false; 4]));
    assert_eq!(run_round(4, "1,\n"), [false, false, true, true]);
    assert_eq!(run_round(5, "1,2\n"), [false; 4]);
}

fn generate_noise() -> impl Strategy<Value = Vec<u8>> {
    let tokens = "{ } [ ] ( ) ' = \" \\ : , ; \t \n \r x t \"x\": \"t\": 1 9e99 1e30 - . nan é 1,2,3\n {\"x\":1,\"t\":";
    let tokens: Vec<_> = tokens.split(' ').map(|token| token.as_bytes().to_vec()).collect();
    let token =
        prop_oneof![9 => prop::sample::select(tokens), 1 => any::<[u8; 1]>().prop_map(Vec::from)];
    prop::collection::vec(token, 0..60).prop_map(|tokens| tokens.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn readings_are_independent_of_chunk_size(noise in generate_noise(), chunk_size in 1..20_usize) {
        let bytes = [&noise[..], b"\n1.5,,3.2\r\n{\"y\":7}\n"].concat();
        let (mut whole, mut chunked) = (build_source(XYZ), build_source(XYZ));
        let rows = whole.send_bytes(&bytes);
        prop_assert!(rows.ends_with(&["x=1.5 z=3.2".into(), "y=7".into()]));
        prop_assert_eq!(bytes.chunks(chunk_size).flat_map(|chunk| chunked.send_bytes(chunk)).collect::<Vec<_>>(), rows);
        prop_assert_eq!(chunked.list_discards(), whole.list_discards());
    }

    #[test]
    fn slice_values_are_never_infinite(noise in generate_noise()) {
        let settings = "fields = ['t', 'x', 'y']\ntime = 't'\nfeatures = ['last', 'rms', 'band:0-9']";
        let mut lines = build_source(&format!("stdin = true\n{settings}"));
        lines.send_bytes(&noise);
        let mut messages = build_mqtt_source(&format!("topic = 'a'\n{settings}"));
        messages.send_event(InputEvent::Message { topic: "a".into(), payload: noise, retained: false }, NOW);
        for slice in [lines.close_round(NOW), messages.close_round(NOW)] {
            prop_assert_eq!(slice.values.iter().filter(|value| !value.is_infinite()).count(), 6);
        }
    }

    #[test]
    fn json_number_round_trips(x in -1e30..1e30, note: String) {
        let line = serde_json::json!({ "note": note, "x": x }).to_string() + "\n";
        prop_assert_eq!(build_source(XYZ).send_bytes(line), [format!("x={x}")]);
    }
}
