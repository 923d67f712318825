//! Encodes a value as a patch to a similar one, which reduces the volume written to disk.

use std::cell::RefCell;
use std::io::{self, Read};

use flate2::bufread::DeflateDecoder;
use zlib_rs::{Deflate, DeflateError, DeflateFlush, Status, compress_bound};

/// A patch can refer to a base only within DEFLATE's window of 32 KiB.
pub const MAX_BASE_BYTES: usize = 30 << 10;

thread_local! {
    /// Allocating its tables takes longer than a patch. `flate2` has no preset dictionary without
    /// this library, which the agent would then link too.
    static ENCODER: RefCell<Deflate> = RefCell::new(Deflate::new(4, false, 15));
}

/// Returns the DEFLATE blocks of `value` in a stream that starts with `base`. They are small if
/// the two are similar.
pub fn create_patch(base: &[u8], value: &[u8]) -> io::Result<Vec<u8>> {
    let to_io_error = |error: DeflateError| io::Error::other(error.as_str());
    ENCODER.with_borrow_mut(|encoder| {
        let mut buffer = vec![0; compress_bound(value.len())];
        encoder.reset();
        encoder.set_dictionary(base).map_err(to_io_error)?;
        match encoder.compress(value, &mut buffer, DeflateFlush::Finish).map_err(to_io_error)? {
            Status::StreamEnd => Ok(buffer[..encoder.total_out() as usize].to_vec()),
            _ => Err(io::ErrorKind::WriteZero.into()),
        }
    })
}

/// Returns the value of a `patch` from [`create_patch`]. Bytes after the patch are ignored.
pub fn apply_patch(base: &[u8], patch: &[u8]) -> io::Result<Vec<u8>> {
    // The header of a stored block that contains `base` (RFC 1951, section 3.2.4).
    let [low, high] = u16::try_from(base.len()).map_err(io::Error::other)?.to_le_bytes();
    let (header, mut bytes) = ([0, low, high, !low, !high], Vec::new());
    DeflateDecoder::new(header.as_slice().chain(base).chain(patch)).read_to_end(&mut bytes)?;
    Ok(bytes.split_off(base.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patch_of_similar_value_is_small() {
        let base = Vec::from_iter((0..1_000u32).flat_map(|index| index.pow(3).to_le_bytes()));
        let value = [&base[..700], b"inserted", &base[900..]].concat();
        let mut patch = create_patch(&base, &value).unwrap();
        assert!(patch.len() < 100, "{} bytes", patch.len());
        patch.resize(200, 0);
        assert_eq!(apply_patch(&base, &patch).unwrap(), value);
    }
}
