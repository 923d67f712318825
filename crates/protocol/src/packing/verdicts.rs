//! The codec of a frame's verdicts. They are delta-coded, so an unchanged verdict costs one bit.

use std::io;

use bitstream_io::{BitRead, BitWrite};

use crate::bits::{Reader, Writer, read_varint, write_varint};
use crate::frame::Verdict;
use crate::round::MAX_FRAME_ROUNDS;

pub fn write_verdicts(writer: &mut Writer, verdicts: &[Option<Verdict>]) -> io::Result<()> {
    write_varint(writer, verdicts.len() as u64)?;
    let iter_verdicts = || verdicts.iter().flatten();
    let digit_count = iter_verdicts().next().map_or(0, |verdict| verdict.0.len());
    let find_max_digit =
        |index: usize| iter_verdicts().fold(1u8, |max, verdict| verdict.0[index].max(max));
    let widths: Vec<u32> =
        (0..digit_count).map(|index| find_max_digit(index).ilog2() + 1).collect();
    write_varint(writer, digit_count as u64)?;
    widths.iter().try_for_each(|width| writer.write::<3, u32>(width - 1))?;
    if digit_count == 0 {
        return Ok(());
    }
    let (mut previous, mut last_digits) = (None, vec![0; digit_count]);
    for &verdict in verdicts {
        writer.write_bit(verdict != previous)?;
        if verdict != previous {
            writer.write_bit(verdict.is_some())?;
            let new = verdict.iter().flat_map(|verdict| verdict.0);
            for ((digit, last), &width) in new.zip(&mut last_digits).zip(&widths) {
                writer.write_bit(digit != *last)?;
                if digit != *last {
                    writer.write_var(width, digit)?;
                }
                *last = digit;
            }
        }
        previous = verdict;
    }
    Ok(())
}

pub fn read_verdicts(reader: &mut Reader) -> io::Result<Vec<Option<Verdict>>> {
    let round_count = read_varint(reader, MAX_FRAME_ROUNDS.into())? as usize;
    let (mut previous, mut last_digits) = (None, Verdict::default());
    let digit_count = read_varint(reader, last_digits.0.capacity() as u64)? as usize;
    if digit_count == 0 {
        return Ok(vec![None; round_count]);
    }
    last_digits.0.resize(digit_count, 0);
    let widths =
        (0..digit_count).map(|_| reader.read::<3, u32>()).collect::<io::Result<Vec<_>>>()?;
    let mut read_verdict = || {
        if reader.read_bit()? {
            previous = None;
            if reader.read_bit()? {
                for (digit, width) in last_digits.0.iter_mut().zip(&widths) {
                    if reader.read_bit()? {
                        *digit = reader.read_var(width + 1)?;
                    }
                }
                previous = Some(last_digits);
            }
        }
        Ok(previous)
    };
    (0..round_count).map(|_| read_verdict()).collect()
}
