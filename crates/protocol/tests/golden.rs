//! The bytes of protocol version 2, and of the queued frames of version 1. Deployed devices depend on
//! them, so a failure here means that the code must change, not the bytes.

#![allow(clippy::unwrap_used, reason = "a panic is a test failure")]

use std::fmt::Debug;
use std::time::Duration;

use reticent_protocol::*;
use serde::Serialize;
use serde::de::DeserializeOwned;

const INSTANCE: InstanceId = InstanceId([1, 2, 3, 4]);
const DEVICE_TIME: Duration = Duration::new(1_800_000_000, 250);
const FLEET_TIME: Duration = Duration::new(1_800_000_060, 7);
const CONFIG: DeviceConfig = DeviceConfig {
    timing: RoundTiming {
        period: Duration::from_millis(1500),
        frame_rounds: 3,
        heartbeat_rounds: 30,
    },
    hard_budget: None,
    verdicts: true,
    compact: false,
    random_sampling: RandomSampling::Independent(0.25),
    gate: None,
};

#[track_caller]
fn assert_bytes<T: Debug + PartialEq + Serialize + DeserializeOwned>(message: T, expected: &str) {
    assert_eq!(hex::encode(encode(&message)), expected);
    assert_eq!(decode::<T>(&hex::decode(expected).unwrap()).unwrap(), message);
}

#[track_caller]
fn assert_command(command: Command, expected: &str) {
    assert_bytes(vec![command], expected);
}

/// A report that uses every verdict code, level escape and reference slice.
fn build_report() -> FrameBody {
    use Level::{Exact, Missing, Steps};
    let verdict = |digits: [u8; 4]| Some(Verdict(digits.into_iter().collect()));
    let slices = [
        (96, [Steps(0), Steps(0), Steps(0), Steps(0), Steps(9)]),
        (97, [Steps(4), Missing, Steps(-2), Steps(300), Exact(1e9)]),
        (99, [Steps(3), Missing, Steps(-2), Steps(300), Exact(1e9)]),
    ];
    FrameBody {
        version: Some(ModelVersion(3)),
        last_round: Round(99),
        flags: Default::default(),
        verdicts: vec![None, verdict([0, 5, 1, 3]), verdict([0, 5, 1, 3]), verdict([2, 5, 1, 0])],
        slices: slices.map(|(round, levels)| (Round(round), Slice::Levels(levels.into()))).into(),
    }
}

#[test]
fn uplink_control_messages() {
    let hello = Hello {
        instance: INSTANCE,
        features: vec!["x".into(), "yz".into()],
        weights: Some((ModelVersion(7), 0xdead_beef)),
        device_time: DEVICE_TIME,
    };
    assert_bytes(
        UplinkMessage::Hello(hello),
        "02000102030402017802797a0107effdb6f50d80a4a7da06fa01",
    );
    assert_bytes(
        UplinkMessage::Progress { version: ModelVersion(7), received: 16_384 },
        "020207808001",
    );
    assert_bytes(UplinkMessage::Clock { device_time: DEVICE_TIME }, "020380a4a7da06fa01");
}

#[test]
fn frames() {
    let report = Frame {
        instance: INSTANCE,
        sequence: 9,
        backlog: 2,
        is_retransmission: false,
        body: FrameBody {
            flags: FrameFlags { holds_slices: true, is_alarm: false, is_stuck: true },
            ..build_report()
        },
    };
    assert_bytes(
        UplinkMessage::Frame(report),
        "0201010203040902000103631ea88502dbf7886b021007f7c05899d5b6393609145c81a3ba05307081d900",
    );
    let body = FrameBody {
        version: None,
        last_round: Round(99),
        flags: Default::default(),
        verdicts: Vec::new(),
        slices: vec![(Round(7), Slice::Exact(vec![1.5, -2.0]))],
    };
    let reply =
        Frame { instance: INSTANCE, sequence: 300, backlog: 0, is_retransmission: true, body };
    assert_bytes(UplinkMessage::Frame(reply), "020101020304ac02000100630c00024cb10000c03f000000c0");
}

#[test]
fn outbox_row_of_version_1() {
    let row = hex::decode("0101036318442816dfbc435800fffff07fdd5ff939b9aca0a8200e1090").unwrap();
    assert_eq!(decode_stored_frame(&row).unwrap(), build_report());
}

#[test]
fn device_config() {
    assert_command(Command::Accept(CONFIG), "0201000180cab5ee01031e000100000000803e00");
    for (acquisition, expected) in [
        (Acquisition::LeastConfident, "0201000180cab5ee01031e010000003e0100010000003f010000"),
        (Acquisition::Margin, "0201000180cab5ee01031e010000003e0100010000003f010001"),
        (Acquisition::Entropy, "0201000180cab5ee01031e010000003e0100010000003f010002"),
        (Acquisition::Variance, "0201000180cab5ee01031e010000003e0100010000003f010003"),
    ] {
        let config = DeviceConfig {
            hard_budget: Some(0.125),
            random_sampling: RandomSampling::Shared(0.5),
            gate: Some(Gate::Uncertainty(acquisition)),
            ..CONFIG
        };
        assert_command(Command::Accept(config), expected);
    }
    let gate = Some(Gate::Change(ChangeWeights { head: 0.5, fused: 2.0, features: 0.25 }));
    let expected = "0201000180cab5ee01031e000100000000803e01010000003f000000400000803e";
    assert_command(Command::Accept(DeviceConfig { gate, ..CONFIG }), expected);
}

#[test]
fn commands() {
    assert_command(Command::Reject("full".into()), "0201010466756c6c");
    assert_command(Command::RequestHello, "020102");
    let time = Command::Clock { request_time: DEVICE_TIME, fleet_time: FLEET_TIME };
    assert_command(time, "02010380a4a7da06fa01bca4a7da0607");
    assert_command(Command::Ack { instance: INSTANCE, below: 10 }, "020104010203040a");
    assert_command(Command::Recall(Rounds::from_iter([Round(300), Round(302)])), "02010502ac0202");
    assert_command(Command::DeferredRecall(Rounds::from_iter([Round(300)])), "02010c01ac02");
    let parameters = GateParameters { threshold: 0.5, balance: 2.0, holds_slices: true };
    assert_command(Command::SetGate(parameters), "0201060000003f0000004001");
    assert_command(Command::Context(vec![1.0, -0.5]), "020107020000803f000000bf");
    let bytes = vec![1, 2, 3].into();
    let chunk = Chunk { version: ModelVersion(7), offset: 16_384, total: 16_387, bytes };
    assert_command(Command::Weights(chunk), "0201080780800183800103010203");
    assert_command(Command::FlushThrough(Round(300)), "020109ac02");
}

#[test]
fn recovery_messages() {
    let synchronized_at = Some(Duration::from_secs(5));
    let claim = ClockClaim { device_time: DEVICE_TIME, fleet_time: FLEET_TIME, synchronized_at };
    assert_bytes(UplinkMessage::ClockClaim(claim), "020480a4a7da06fa01bca4a7da0607010500");
    assert_eq!(ClockClaim::from_payload(&encode(&UplinkMessage::ClockClaim(claim))), Some(claim));
    assert_bytes(UplinkMessage::MissingFeatures(vec![0, 300]), "02050200ac02");
    let time = Command::FinalClock { request_time: DEVICE_TIME, fleet_time: FLEET_TIME };
    assert_command(time, "02010a80a4a7da06fa01bca4a7da0607");
    let discard = Command::DiscardWeights { version: ModelVersion(7), checksum: 0xdead_beef };
    assert_command(discard, "02010b07effdb6f50d");
}
