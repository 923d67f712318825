use bytes::BytesMut;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::DecodeError::{Invalid, InvalidHeader, InvalidProperty, Truncated};
use super::*;

const CONNECT_V311: &str = "10 00044d515454 04 02 0000 000161";
const CONNECT_V5: &str = "10 00044d515454 05 02 0000 00 000161";
/// The header and body of each client packet type in MQTT 5, with properties.
const PACKETS_V5: [&str; 8] = [
    "10 00044d515454 05 ce 003c 03210014 000161 05180000000a 000174 0000 000175 000170",
    "32 000174 0001 09 0101 2600016b000176 78",
    "40 0001 10",
    "62 0001 00 04 1f000172",
    "82 0002 02 0b07 0003612f2b 2d",
    "a2 0003 00 000123",
    "c0",
    "e0 04",
];

/// Parses a hexadecimal header and body, and inserts the remaining length between them.
fn build_packet(text: &str) -> Vec<u8> {
    let mut bytes = hex::decode(text.replace(' ', "")).unwrap();
    bytes.insert(1, bytes.len() as u8 - 1);
    bytes
}

fn decode_all(packets: &[&str]) -> Result<usize, DecodeError> {
    count_packets(&Vec::from_iter(packets.iter().copied().flat_map(build_packet)))
}

#[test]
fn malformed_connect_is_rejected() {
    for (packet, expected) in [
        ("11 00044d515454 04 02 0000 000161", InvalidHeader(0x11)),
        ("c0", InvalidHeader(0xc0)),
        ("10 00064d5149736470 03 02 0000 000161", DecodeError::UnsupportedVersion(3)),
        ("10 00044d515454 06 02 0000 000161", DecodeError::UnsupportedVersion(6)),
        ("10 00044d515454 04 03 0000 000161", Invalid("the reserved flag of CONNECT is set")),
        ("10 00044d515454 04 02 0000 00026100", Invalid("a string contains NUL")),
        ("10 00044d515454 04 02 0000 0003eda080", Invalid("a string is not valid UTF-8")),
        ("10 00044d515454 04 1e 0000 000161", Invalid("the QoS is 3, expected 0 to 2")),
        (
            "10 00044d515454 04 22 0000 000161",
            Invalid("CONNECT has a will QoS or retain flag, but no will"),
        ),
        (
            "10 00044d515454 04 42 0000 000161 000170",
            Invalid("CONNECT has a password, but no username"),
        ),
        ("10 00044d515454 04 82 0000 000161", Truncated),
        (
            "10 00044d515454 04 02 0000 000161 00",
            Invalid("the packet has bytes after its last field"),
        ),
        ("10 00044d515454 05 02 0000 03210000 000161", InvalidProperty(0x21)),
    ] {
        assert_eq!(decode_all(&[packet]), Err(expected), "{packet}");
    }
}

#[test]
fn malformed_v311_packet_is_rejected() {
    const BAD_FILTER: &str = "a filter is empty or has a misplaced wildcard";
    for (packet, expected) in [
        (CONNECT_V311, InvalidHeader(0x10)),
        ("20 0000", InvalidHeader(0x20)),
        ("41 0001", InvalidHeader(0x41)),
        ("60 0001", InvalidHeader(0x60)),
        ("80 0001 000174 00", InvalidHeader(0x80)),
        ("a0 0001 000174", InvalidHeader(0xa0)),
        ("c1", InvalidHeader(0xc1)),
        ("e1", InvalidHeader(0xe1)),
        ("f0", InvalidHeader(0xf0)),
        ("36 000174 0001", Invalid("the QoS is 3, expected 0 to 2")),
        ("38 000174", Invalid("a QoS 0 PUBLISH has the DUP flag")),
        ("30 00027400", Invalid("a string contains NUL")),
        ("32 000174 0000", Invalid("the packet id is 0")),
        ("40 0000", Invalid("the packet id is 0")),
        ("62 0000", Invalid("the packet id is 0")),
        ("82 0000 000174 00", Invalid("the packet id is 0")),
        ("a2 0000 000174", Invalid("the packet id is 0")),
        ("82 0001", Invalid("the packet has no filter")),
        ("a2 0001", Invalid("the packet has no filter")),
        ("82 0001 000174 04", Invalid("a subscription has reserved option bits set")),
        ("82 0001 0000 00", Invalid(BAD_FILTER)),
        ("82 0001 0003232f61 00", Invalid(BAD_FILTER)),
        ("a2 0001 0002612b", Invalid(BAD_FILTER)),
        ("82 0001 000174", Truncated),
        ("c0 00", Invalid("the packet has bytes after its last field")),
        ("e0 00", Invalid("the packet has bytes after its last field")),
    ] {
        assert_eq!(decode_all(&[CONNECT_V311, packet]), Err(expected), "{packet}");
    }
}

#[test]
fn malformed_v5_packet_is_rejected() {
    for (packet, expected) in [
        ("30 000174 03 230001", InvalidProperty(0x23)),
        ("30 000174 02 0b01", InvalidProperty(0x0b)),
        ("30 000174 04 0100 0100", InvalidProperty(0x01)),
        ("30 000174 02 0102", InvalidProperty(0x01)),
        ("30 000174 04 08000123", InvalidProperty(0x08)),
        ("30 000174 01 ff", InvalidProperty(0xff)),
        ("30 000174 02 0200 000000", Truncated),
        ("82 0001 02 0b00 000174 00", InvalidProperty(0x0b)),
        ("82 0001 00 000174 30", Invalid("Retain Handling is 3, expected 0 to 2")),
        ("82 0001 00 000174 40", Invalid("a subscription has reserved option bits set")),
    ] {
        assert_eq!(decode_all(&[CONNECT_V5, packet]), Err(expected), "{packet}");
    }
}

#[test]
fn packets_decode_at_their_last_byte() {
    let (mut decoder, mut buffer) = (Decoder::default(), BytesMut::new());
    for packet in PACKETS_V5.map(build_packet) {
        for (index, byte) in packet.iter().enumerate() {
            buffer.extend([byte]);
            let decoded = decoder.decode(&mut buffer, 100).unwrap();
            assert_eq!(decoded.is_some(), index + 1 == packet.len(), "{packet:02x?}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 20_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn result_is_independent_of_read_boundaries(
        mutations in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
        chunk_size in 1..20_usize,
    ) {
        let mut bytes = PACKETS_V5.map(build_packet).concat();
        mutations.iter().for_each(|(index, byte)| *index.get_mut(&mut bytes) = *byte);
        let (mut decoder, mut buffer) = (Decoder::default(), BytesMut::new());
        let chunked_result = bytes.chunks(chunk_size).try_fold(0, |mut count, chunk| {
            buffer.extend(chunk);
            while decoder.decode(&mut buffer, 1 << 20)?.is_some() {
                count += 1;
            }
            Ok(count)
        });
        prop_assert_eq!(chunked_result, count_packets(&bytes));
    }
}
