//! Messages survive a round trip, and invalid payloads are rejected.

use std::assert_matches;

use proptest::collection::{btree_set, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use reticent_protocol::*;

fn build_frame(body: FrameBody) -> UplinkMessage {
    UplinkMessage::Frame(Frame {
        instance: InstanceId([1, 2, 3, 4]),
        sequence: 9,
        backlog: 2,
        is_retransmission: false,
        body,
    })
}

fn build_report(verdicts: Vec<Option<Verdict>>, slices: Vec<(Round, Slice)>) -> UplinkMessage {
    build_frame(FrameBody {
        version: Some(ModelVersion(3)),
        last_round: Round(99),
        flags: Default::default(),
        verdicts,
        slices,
    })
}

fn build_verdict(digits: &[u8]) -> Verdict {
    Verdict(digits.iter().copied().collect())
}

fn level_strategy() -> impl Strategy<Value = Level> {
    prop_oneof![
        6 => Just(Level::Steps(0)),
        6 => (-3i16..20).prop_map(Level::Steps),
        1 => any::<i16>().prop_map(Level::Steps),
        1 => any::<f32>().prop_map(Level::Exact),
        1 => Just(Level::Missing),
    ]
}

fn body_strategy() -> impl Strategy<Value = FrameBody> {
    (1usize..18, 1usize..40, any::<bool>(), 5_000..u64::MAX / 2).prop_flat_map(
        |(digits, width, compact, last_round)| {
            let digit = prop_oneof![0u8..2, any::<u8>()];
            let verdicts = vec(
                proptest::option::of(vec(digit, digits).prop_map(|digits| build_verdict(&digits))),
                0..60,
            );
            let slice = match compact {
                true => vec(level_strategy(), width).prop_map(Slice::Levels).boxed(),
                false => vec(any::<f32>(), width).prop_map(Slice::Exact).boxed(),
            };
            (verdicts, btree_set(last_round - 5_000..=last_round, 0..8), vec(slice, 8)).prop_map(
                move |(verdicts, rounds, slices)| {
                    let slices = rounds.into_iter().map(Round).zip(slices).collect();
                    FrameBody {
                        version: None,
                        last_round: Round(last_round),
                        flags: Default::default(),
                        verdicts,
                        slices,
                    }
                },
            )
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn frame_round_trip(body in body_strategy()) {
        let sent = build_frame(body);
        prop_assert_eq!(decode::<UplinkMessage>(&encode(&sent)).unwrap(), sent);
    }

    #[test]
    fn shared_payloads_round_trip(bodies in vec(body_strategy(), 1..20)) {
        let sent = Vec::from_iter(bodies.into_iter().map(build_frame));
        let payloads = encode_uplink(sent.clone());
        prop_assert!(payloads.len() <= sent.len().div_ceil(2));
        let decoded = payloads.iter().flat_map(|payload| decode_uplink(payload));
        prop_assert_eq!(decoded.collect::<Result<Vec<_>, _>>().unwrap(), sent);
    }

    #[test]
    fn truncated_frame_is_rejected(body in body_strategy(), length in any::<prop::sample::Index>()) {
        let bytes = encode(&build_frame(body));
        prop_assert!(decode::<UplinkMessage>(&bytes[..length.index(bytes.len())]).is_err());
    }

    #[test]
    fn corrupt_frame_respects_limits(body in body_strategy(), edits in vec(any::<(prop::sample::Index, u8)>(), 1..6)) {
        let mut bytes = encode(&build_frame(body)).to_vec();
        for (index, byte) in edits {
            *index.get_mut(&mut bytes) = byte;
        }
        if let Ok(UplinkMessage::Frame(Frame { body, .. })) = decode(&bytes) {
            prop_assert!(body.verdicts.len() <= MAX_FRAME_ROUNDS as usize);
            prop_assert!(body.slices.iter().all(|(round, slice)| *round <= body.last_round && slice.width() <= MAX_FEATURES));
        }
    }

    #[test]
    fn recall_round_trip(rounds in btree_set(any::<u64>(), 0..20)) {
        let sent = vec![Command::Recall(rounds.iter().rev().map(|&round| Round(round)).collect())];
        let [Command::Recall(decoded)] = &decode::<DownlinkMessage>(&encode(&sent)).unwrap()[..] else { panic!() };
        prop_assert!(decoded.iter().map(|round| round.0).eq(rounds));
    }
}

#[test]
fn unchanged_verdict_costs_one_bit() {
    let size = |rounds| {
        encode(&build_report(vec![Some(build_verdict(&[0, 5, 1, 3])); rounds], Vec::new())).len()
    };
    assert_eq!(size(50) - size(10), 5);
}

#[test]
fn nan_round_trip() {
    let sent = build_report(Vec::new(), vec![(Round(7), Slice::Exact(vec![f32::NAN, 2.0]))]);
    let UplinkMessage::Frame(Frame { body, .. }) = decode(&encode(&sent)).unwrap() else {
        panic!()
    };
    assert!(
        matches!(&body.slices[0].1, Slice::Exact(values) if values[0].is_nan() && values[1] == 2.0)
    );
}

#[test]
fn wrong_version_and_trailing_bytes_are_rejected() {
    let bytes = encode(&vec![Command::RequestHello]);
    for (version, expected) in
        [(1, "upgrade the program that sent it"), (3, "upgrade this program")]
    {
        let error = decode::<DownlinkMessage>(&[&[version], &bytes[1..]].concat()).unwrap_err();
        assert!(error.to_string().ends_with(expected), "{error}");
    }
    assert_matches!(
        decode::<DownlinkMessage>(&[&bytes[..], &[0]].concat()),
        Err(DecodeError::Trailing(1))
    );
}

#[test]
fn name_rejects_topic_syntax() {
    for text in ["", "a/b", "+", "#", "$SYS", "é", "a.b", &"x".repeat(65)] {
        assert!(text.parse::<Name>().is_err(), "{text}");
    }
    let topics = Topics("home".parse().unwrap());
    assert_eq!(topics.parse_uplink("home/up/pi-1").unwrap().as_str(), "pi-1");
    assert_eq!(topics.parse_uplink("homes/up/pi-1"), None);
    assert_eq!(topics.parse_uplink("home/up/pi-1/x"), None);
}
