//! Decodes the frames of protocol version 1, which an agent may still have in its outbox.

use std::io;

use bitstream_io::BitRead;

use super::verdicts::read_verdicts;
use crate::bits::{Reader, read_varint};
use crate::frame::{FrameBody, FrameFlags, Level, MAX_FEATURES, ModelVersion, Slice};
use crate::round::{MAX_FRAME_ROUNDS, Round};

// The highest level code is an escape. One of these 2-bit codes follows it, or 3 for no value.
const BELOW: u8 = 0;
const ABOVE: u8 = 1;
const EXACT: u8 = 2;

pub fn unpack_body(
    (version, last_round, bytes): (Option<ModelVersion>, Round, &[u8]),
) -> io::Result<FrameBody> {
    let mut reader = Reader::new(bytes);
    let verdicts = read_verdicts(&mut reader)?;
    let slices = read_slices(&mut reader, last_round)?;
    Ok(FrameBody { version, last_round, flags: FrameFlags::default(), verdicts, slices })
}

fn read_slices(reader: &mut Reader, last_round: Round) -> io::Result<Vec<(Round, Slice)>> {
    let count = read_varint(reader, MAX_FRAME_ROUNDS.into())?;
    let mut slices = Vec::new();
    if count == 0 {
        return Ok(slices);
    }
    let width = read_varint(reader, MAX_FEATURES as u64)? as usize;
    let is_compact = reader.read_bit()?;
    let zeros = vec![Level::Steps(0); width];
    let (mut round, mut previous) = (last_round, zeros.clone());
    for _ in 0..count {
        round.0 -= read_varint(reader, round.0)?;
        let slice = if is_compact {
            previous = read_levels(reader, [&previous, &zeros])?;
            Slice::Levels(previous.clone())
        } else {
            let values = (0..width).map(|_| reader.read::<32, u32>().map(f32::from_bits));
            Slice::Exact(values.collect::<io::Result<_>>()?)
        };
        slices.push((round, slice));
    }
    slices.reverse();
    Ok(slices)
}

/// Reads every level, or only those that differ from one of `references`.
fn read_levels(reader: &mut Reader, references: [&[Level]; 2]) -> io::Result<Vec<Level>> {
    let is_sparse = reader.read_bit()?;
    let reference = references[usize::from(is_sparse && reader.read_bit()?)];
    let bits = (48 / reference.len().max(1)).clamp(4, 8) as u32;
    let mut read_next = |&reference: &Level| {
        if !is_sparse || reader.read_bit()? { read_level(reader, bits) } else { Ok(reference) }
    };
    reference.iter().map(&mut read_next).collect()
}

fn read_level(reader: &mut Reader, bits: u32) -> io::Result<Level> {
    let code = i16::from(reader.read_var::<u8>(bits)?);
    if code < (1 << bits) - 1 {
        return Ok(Level::Steps(code));
    }
    Ok(match reader.read::<2, u8>()? {
        BELOW => Level::Steps(-1 - read_varint(reader, i16::MAX as u64)? as i16),
        ABOVE => Level::Steps(code + read_varint(reader, (i16::MAX - code) as u64)? as i16),
        EXACT => Level::Exact(f32::from_bits(reader.read::<32, u32>()?)),
        _ => Level::Missing,
    })
}
