//! Follows a file through growth, truncation and rotation, like `tail -F`.
//!
//! Reads are blocking calls. Newly written data is in the page cache, so they return at once.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use notify::RecursiveMode::NonRecursive;
use notify::{RecommendedWatcher, Watcher};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::event::{InputEvent, InputSender, READ_BYTES};

/// This many bytes are read again, to detect a file that was truncated and has since regrown.
const TAIL_BYTES: usize = 64;
/// Notifications only reduce latency. Polling covers file systems that have none, such as NFS.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub struct Follower {
    path: PathBuf,
    /// Persists across failed attempts, so that no line is read twice.
    position: FilePosition,
}

#[derive(Default)]
struct FilePosition {
    inode: u64,
    offset: u64,
    /// The bytes immediately before `offset`.
    tail: Vec<u8>,
}

impl Follower {
    /// Starts at the current end of the file, because its existing content is of unknown age.
    pub fn new(path: PathBuf) -> Self {
        Self { position: FilePosition::from_end(&path).unwrap_or_default(), path }
    }

    /// Sends appended bytes until the file is replaced or deleted.
    pub async fn follow_file(&mut self, sender: &InputSender) -> io::Result<()> {
        let inode = stat_regular_file(&self.path)?.ino();
        let file = File::open(&self.path)?;
        let changed = Arc::new(Notify::new());
        let _watcher = watch_file(&self.path, changed.clone());
        if inode != self.position.inode {
            self.position = FilePosition { inode, ..FilePosition::default() };
        }
        sender.log_opened();
        let mid_line = self.position.tail.last().is_some_and(|byte| !b"\r\n".contains(byte));
        sender.send(InputEvent::Opened { mid_line }).await;
        loop {
            // Checked before reading, so that the old file is read to its end. The writer may keep
            // appending to a renamed file until a new one exists.
            let is_gone = match fs::metadata(&self.path) {
                Ok(metadata) => metadata.ino() != inode,
                Err(_) => file.metadata()?.nlink() == 0,
            };
            while let Some(event) = self.position.read_next(&file)? {
                sender.send(event).await;
            }
            if is_gone {
                self.position = FilePosition::default();
                return Ok(());
            }
            _ = timeout(POLL_INTERVAL, changed.notified()).await;
        }
    }
}

impl FilePosition {
    fn from_end(path: &Path) -> io::Result<Self> {
        let metadata = stat_regular_file(path)?;
        let offset = metadata.len();
        let mut tail = vec![0; offset.min(TAIL_BYTES as u64) as usize];
        let start = offset - tail.len() as u64;
        File::open(path)?.read_exact_at(&mut tail, start)?;
        Ok(Self { inode: metadata.ino(), offset, tail })
    }

    /// Returns the next bytes, `Opened` if the file was truncated, or `None` at its end.
    fn read_next(&mut self, file: &File) -> io::Result<Option<InputEvent>> {
        let mut buffer = vec![0; self.tail.len() + READ_BYTES];
        let length = file.read_at(&mut buffer, self.offset - self.tail.len() as u64)?;
        let Some(appended) = buffer[..length].strip_prefix(&*self.tail) else {
            *self = Self { inode: self.inode, ..Self::default() };
            return Ok(Some(InputEvent::Opened { mid_line: false }));
        };
        self.offset += appended.len() as u64;
        self.tail = buffer[length.saturating_sub(TAIL_BYTES)..length].to_vec();
        Ok((!appended.is_empty()).then(|| InputEvent::Bytes(appended.to_vec())))
    }
}

/// Rejects pipes and devices, because opening one could block the whole agent.
fn stat_regular_file(path: &Path) -> io::Result<Metadata> {
    let metadata = Some(fs::metadata(path)?).filter(Metadata::is_file);
    metadata.ok_or_else(|| io::Error::other("not a regular file; use `serial` or `command`"))
}

/// Watches the inode, not its directory, which gets no event for a write through a hard link or a
/// bind mount.
fn watch_file(path: &Path, changed: Arc<Notify>) -> notify::Result<RecommendedWatcher> {
    let mut watcher = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
        if !event.is_ok_and(|event| event.kind.is_access()) {
            changed.notify_one();
        }
    })?;
    watcher.watch(&path.canonicalize()?, NonRecursive)?;
    Ok(watcher)
}
