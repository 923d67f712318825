//! One file of the journal: a sequence of records, each with its length, checksum and fleet.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut};
use reticent_protocol::Name;

/// Identifies the file type and its format version.
const MAGIC: &[u8] = b"RtJo0001";
const HEADER_BYTES: usize = 8;

/// A record's fleet, and the range of its payload in the segment.
pub type RecordEntry = (Name, Range<usize>);

#[derive(Debug)]
pub struct Segment {
    file: File,
    pub path: PathBuf,
}

/// Appends a record to `buffer`, and returns the range of its `payload` there.
pub fn encode_record(buffer: &mut Vec<u8>, fleet: &Name, payload: &[u8]) -> Range<usize> {
    let body = [fleet.as_str().as_bytes(), b"\0", payload].concat();
    buffer.put_u32_le(body.len() as u32);
    buffer.put_u32_le(crc32fast::hash(&body));
    buffer.put_slice(&body);
    buffer.len() - payload.len()..buffer.len()
}

/// Returns the record at `start`, if it is intact.
fn decode_record(bytes: &[u8], start: usize) -> Option<RecordEntry> {
    let mut header = bytes.get(start..start + HEADER_BYTES)?;
    let (len, checksum) = (header.get_u32_le() as usize, header.get_u32_le());
    let body = bytes[start + HEADER_BYTES..].get(..len)?;
    let name_len = body.iter().position(|&byte| byte == 0)?;
    let fleet = str::from_utf8(&body[..name_len]).ok()?.parse().ok()?;
    let payload = start + HEADER_BYTES + name_len + 1..start + HEADER_BYTES + len;
    (crc32fast::hash(body) == checksum).then_some((fleet, payload))
}

impl Segment {
    /// Creates the durable, empty segment `path`, and returns it with its length.
    pub fn create(path: PathBuf) -> io::Result<(Self, usize)> {
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
        let segment = Segment { file, path };
        segment.write_durably(MAGIC, 0)?;
        for directory in segment.path.ancestors().skip(1).take(2) {
            File::open(directory)?.sync_all()?;
        }
        Ok((segment, MAGIC.len()))
    }

    /// Opens `path`, and lists its records up to the first that a crash left incomplete.
    pub fn open(path: &Path) -> io::Result<(Self, Vec<RecordEntry>)> {
        let bytes = fs::read(path)?;
        if bytes.len() > MAGIC.len() && !bytes.starts_with(MAGIC) {
            let message = format!("{} is corrupt, or a later release wrote it", path.display());
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        let first = decode_record(&bytes, MAGIC.len());
        let records =
            std::iter::successors(first, |(_, payload)| decode_record(&bytes, payload.end));
        Ok((Segment { file: File::open(path)?, path: path.to_owned() }, records.collect()))
    }

    pub fn write_durably(&self, bytes: &[u8], offset: usize) -> io::Result<()> {
        self.file.write_all_at(bytes, offset as u64)?;
        self.file.sync_data()
    }

    pub fn read_payload(&self, range: &Range<usize>) -> io::Result<Vec<u8>> {
        let mut payload = vec![0; range.len()];
        self.file.read_exact_at(&mut payload, range.start as u64).map(|()| payload)
    }
}
