//! The codec of [`FrameBody`], which accounts for most uplink bytes.
//!
//! A bit-packed header has the flags, the verdicts and the rounds of the slices. Their values follow
//! from the next whole byte. Every frame decodes independently.

pub mod v1;
mod verdicts;

use std::io::{self, ErrorKind};

use bitstream_io::{BitRead, BitWrite};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use self::verdicts::{read_verdicts, write_verdicts};
use crate::bits::{Reader, read_varint, write_to_vec, write_varint};
use crate::entropy::{decode_levels, encode_levels};
use crate::frame::{FrameBody, FrameFlags, MAX_FEATURES, ModelVersion, Slice};
use crate::round::{MAX_FRAME_ROUNDS, Round};

impl Serialize for FrameBody {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let bytes = pack_body(self).map_err(ser::Error::custom)?;
        (self.version, self.last_round, bytes).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for FrameBody {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<FrameBody, D::Error> {
        unpack_body(Deserialize::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

fn pack_body(body: &FrameBody) -> io::Result<Vec<u8>> {
    let mut bytes = write_to_vec(|writer| {
        let FrameFlags { holds_slices, is_alarm, is_stuck } = body.flags;
        [holds_slices, is_alarm, is_stuck].into_iter().try_for_each(|bit| writer.write_bit(bit))?;
        write_verdicts(writer, &body.verdicts)?;
        write_varint(writer, body.slices.len() as u64)?;
        let Some((_, first)) = body.slices.first() else { return Ok(()) };
        write_varint(writer, first.width() as u64)?;
        writer.write_bit(matches!(first, Slice::Levels(_)))?;
        // In descending order, so that the first difference from `last_round` is small.
        let mut later = body.last_round;
        body.slices.iter().rev().try_for_each(|&(round, _)| {
            write_varint(writer, std::mem::replace(&mut later, round).since(round))
        })
    })?;
    let mut quantised = Vec::new();
    for (_, slice) in &body.slices {
        match slice {
            Slice::Exact(values) => bytes.extend(values.iter().flat_map(|x| x.to_le_bytes())),
            Slice::Levels(levels) => quantised.push(&levels[..]),
        }
    }
    if !quantised.is_empty() {
        bytes.extend(encode_levels(&quantised));
    }
    Ok(bytes)
}

fn unpack_body(
    (version, last_round, bytes): (Option<ModelVersion>, Round, &[u8]),
) -> io::Result<FrameBody> {
    let mut reader = Reader::new(bytes);
    let flags = FrameFlags {
        holds_slices: reader.read_bit()?,
        is_alarm: reader.read_bit()?,
        is_stuck: reader.read_bit()?,
    };
    let verdicts = read_verdicts(&mut reader)?;
    if verdicts.len() as u64 > (last_round + 1).0 {
        return Err(io::Error::other("the verdicts start before round 0"));
    }
    let slices = read_slices(reader, last_round)?;
    Ok(FrameBody { version, last_round, flags, verdicts, slices })
}

fn read_slices(mut reader: Reader, last_round: Round) -> io::Result<Vec<(Round, Slice)>> {
    let count = read_varint(&mut reader, MAX_FRAME_ROUNDS.into())? as usize;
    if count == 0 {
        return Ok(Vec::new());
    }
    let width = read_varint(&mut reader, MAX_FEATURES as u64)? as usize;
    let is_quantised = reader.read_bit()?;
    let (mut rounds, mut round) = (Vec::new(), last_round);
    for _ in 0..count {
        round.0 -= read_varint(&mut reader, round.0)?;
        rounds.push(round);
    }
    let bytes = reader.into_reader();
    let slices: Vec<Slice> = match bytes.as_chunks() {
        _ if width == 0 => return Err(ErrorKind::InvalidData.into()),
        _ if is_quantised => {
            let levels = decode_levels(bytes, count, width).ok_or(ErrorKind::InvalidData)?;
            levels.into_iter().map(Slice::Levels).collect()
        }
        (words, []) if words.len() == count * width => {
            let to_values = |row: &[[u8; 4]]| row.iter().copied().map(f32::from_le_bytes).collect();
            words.chunks(width).map(to_values).map(Slice::Exact).collect()
        }
        _ => return Err(ErrorKind::InvalidData.into()),
    };
    Ok(rounds.into_iter().rev().zip(slices).collect())
}
