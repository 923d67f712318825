//! The write-ahead journal that the fleets of a site share, so that one disk write commits them all.
//!
//! A fleet appends the [`redo`](super::redo) record of its open transaction, and releases its
//! records when it commits that transaction. A segment is deleted once all its records are released.

mod segment;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use reticent_protocol::Name;
use tokio::sync::oneshot;

use self::segment::{Segment, encode_record};
use super::Store;

/// In the site's state directory. It exists only while a segment does.
pub const JOURNAL_DIRECTORY: &str = "journal";
const SEGMENT_BYTES: usize = 8 << 20;
/// The pause after each write, during which records accumulate for the next.
const WRITE_PAUSE: Duration = Duration::from_millis(25);

/// The caller must hold the site's lock.
#[derive(Debug)]
pub struct Journal {
    index: Arc<Mutex<Index>>,
    /// Dropping it ends the writer's thread.
    appends: mpsc::Sender<Append>,
}

#[derive(Debug)]
struct Append {
    fleet: Name,
    payload: Vec<u8>,
    reply: oneshot::Sender<Result<(), String>>,
}

/// A segment, and the range of a record's payload in it.
type RecordLocation = (Arc<Segment>, Range<usize>);

#[derive(Debug)]
struct Index {
    directory: PathBuf,
    /// By sequence number. Each unreleased record, and the writer, holds another reference.
    segments: BTreeMap<u64, Arc<Segment>>,
    /// Each fleet's unreleased records, in order.
    records: HashMap<Name, Vec<RecordLocation>>,
    /// The segment that is being written, and its length.
    open_segment: Option<(Arc<Segment>, usize)>,
}

fn lock_index(index: &Mutex<Index>) -> MutexGuard<'_, Index> {
    index.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Journal {
    /// Opens the journal in `state_directory`, and releases the records of other than `fleets`.
    pub fn open(state_directory: &Path, fleets: &[Name]) -> Result<Self> {
        let directory = state_directory.join(JOURNAL_DIRECTORY);
        let mut index = Index::load(directory.clone())
            .with_context(|| format!("cannot read {}", directory.display()))?;
        index.records.retain(|fleet, _| fleets.contains(fleet));
        let (index, (appends, receiver)) = (Arc::new(Mutex::new(index)), mpsc::channel());
        let writer_index = index.clone();
        thread::Builder::new().spawn(move || write_batches(&writer_index, &receiver))?;
        Ok(Journal { index, appends })
    }

    /// Returns once `payload` is durable.
    pub async fn append(&self, fleet: &Name, payload: Vec<u8>) -> Result<()> {
        let (reply, result) = oneshot::channel();
        self.appends.send(Append { fleet: fleet.clone(), payload, reply })?;
        result.await?.map_err(|error| anyhow!(error))
    }

    /// Must be called only after `fleet` has committed the changes in its records.
    pub fn release(&self, fleet: &Name) {
        lock_index(&self.index).records.remove(fleet);
    }

    /// Applies the unreleased records of `fleet` to its store, which must not be open.
    pub fn recover(&self, fleet: &Name, state_directory: &Path) -> Result<()> {
        let Some(records) = lock_index(&self.index).records.get(fleet).cloned() else {
            return Ok(());
        };
        let payloads = records.iter().map(|(segment, range)| segment.read_payload(range));
        Store::open(state_directory)?.replay_records(&payloads.collect::<Result<Vec<_>, _>>()?)?;
        self.release(fleet);
        Ok(())
    }

    /// Deletes every segment whose records are released. No append may be in progress.
    pub fn close(&self) {
        let mut index = lock_index(&self.index);
        index.open_segment = None;
        index.delete_released_segments();
        _ = fs::remove_dir(&index.directory);
    }
}

impl Index {
    fn load(directory: PathBuf) -> Result<Self> {
        let mut paths = BTreeMap::new();
        if directory.try_exists()? {
            for entry in directory.read_dir()? {
                let entry = entry?;
                let sequence = entry.file_name().to_str().and_then(|name| name.parse().ok());
                paths.extend(sequence.map(|sequence: u64| (sequence, entry.path())));
            }
        }
        let (mut segments, mut records) = (BTreeMap::new(), HashMap::<_, Vec<_>>::new());
        for (sequence, path) in paths {
            let (segment, segment_records) = Segment::open(&path)?;
            let segment = segments.entry(sequence).or_insert(Arc::new(segment));
            for (fleet, range) in segment_records {
                records.entry(fleet).or_default().push((segment.clone(), range));
            }
        }
        Ok(Index { directory, segments, records, open_segment: None })
    }

    fn delete_released_segments(&mut self) {
        self.segments.retain(|_, segment| {
            Arc::strong_count(segment) > 1 || fs::remove_file(&segment.path).is_err()
        });
    }

    /// Removes the open segment, or else creates one. After a failed write it is not put back, so
    /// that no record follows an incomplete one.
    fn take_open_segment(&mut self) -> std::io::Result<(Arc<Segment>, usize)> {
        if let Some(open) = self.open_segment.take().filter(|(_, len)| *len < SEGMENT_BYTES) {
            return Ok(open);
        }
        let sequence = self.segments.last_key_value().map_or(0, |(sequence, _)| sequence + 1);
        self.delete_released_segments();
        fs::create_dir_all(&self.directory)?;
        let path = self.directory.join(sequence.to_string());
        // A failed attempt may have left the file.
        _ = fs::remove_file(&path);
        let (segment, len) = Segment::create(path)?;
        Ok((self.segments.entry(sequence).or_insert(Arc::new(segment)).clone(), len))
    }
}

fn write_batches(index: &Mutex<Index>, receiver: &mpsc::Receiver<Append>) {
    while let Ok(first) = receiver.recv() {
        let batch = Vec::from_iter(std::iter::once(first).chain(receiver.try_iter()));
        let result = write_batch(index, &batch).map_err(|error| {
            format!("cannot write to {}: {error}", lock_index(index).directory.display())
        });
        batch.into_iter().for_each(|append| _ = append.reply.send(result.clone()));
        thread::sleep(WRITE_PAUSE);
    }
}

fn write_batch(index: &Mutex<Index>, batch: &[Append]) -> std::io::Result<()> {
    let ((segment, offset), mut buffer) = (lock_index(index).take_open_segment()?, Vec::new());
    let encode = |append: &Append| encode_record(&mut buffer, &append.fleet, &append.payload);
    let ranges = Vec::from_iter(batch.iter().map(encode));
    segment.write_durably(&buffer, offset)?;
    let mut index = lock_index(index);
    for (append, Range { start, end }) in batch.iter().zip(ranges) {
        let records = index.records.entry(append.fleet.clone()).or_default();
        records.push((segment.clone(), offset + start..offset + end));
    }
    index.open_segment = Some((segment, offset + buffer.len()));
    Ok(())
}
