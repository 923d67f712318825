//! Bit packing: variable-length integers, and the fixed-width codes of quantised weights.

use std::io::{self, ErrorKind};

use bitstream_io::{BigEndian, BitRead, BitReader, BitWrite, BitWriter};

pub(crate) type Writer = BitWriter<Vec<u8>, BigEndian>;
pub(crate) type Reader<'a> = BitReader<&'a [u8], BigEndian>;

/// Returns the bits that `write` produces, padded with zeros to a whole byte.
pub(crate) fn write_to_vec(
    write: impl FnOnce(&mut Writer) -> io::Result<()>,
) -> io::Result<Vec<u8>> {
    let mut writer = Writer::new(Vec::new());
    write(&mut writer)?;
    writer.byte_align()?;
    Ok(writer.into_writer())
}

pub(crate) fn write_varint(writer: &mut Writer, number: u64) -> io::Result<()> {
    writer.write_unsigned_vbr::<4, u64>(number)
}

pub(crate) fn read_varint(reader: &mut Reader, max: u64) -> io::Result<u64> {
    let number = reader.read_unsigned_vbr::<4, u64>()?;
    if number <= max { Ok(number) } else { Err(ErrorKind::InvalidData.into()) }
}

/// Packs `codes` at `bits` bits each, most significant bit first.
///
/// # Panics
///
/// If a code does not fit in `bits` bits.
pub fn pack(bits: u32, codes: impl IntoIterator<Item = u8>) -> Vec<u8> {
    write_to_vec(|writer| codes.into_iter().try_for_each(|code| writer.write_var(bits, code)))
        .expect("every code fits in `bits` bits")
}

/// Unpacks `count` codes of `bits` bits each. Returns `None` if `bytes` is too short or `bits` is
/// not in `1..=8`.
pub fn unpack(bits: u32, count: usize, bytes: &[u8]) -> Option<Vec<u8>> {
    let mut reader = Reader::new(bytes);
    (1..=8).contains(&bits).then(|| (0..count).map(|_| reader.read_var(bits).ok()).collect())?
}
