//! Synchronises one device's weights with a chunked, windowed transfer.
//!
//! The coordinator keeps a replica of the device's branch. An update is encoded against the replica,
//! which is replaced only when the device acknowledges the whole update.

use std::time::Duration;

use bytes::Bytes;
use reticent_model::{Branch, Quantiser, WeightUpdate};
use reticent_protocol::{CHUNK_BYTES, Chunk, ModelVersion, encode};

use crate::plan::PushEncoding;
use crate::snapshot::v1::{QuantiserHistory, WeightSyncRecord};

/// The maximum unacknowledged bytes. More would delay the keep-alives of a slow link.
const WINDOW_BYTES: usize = 2 * CHUNK_BYTES;
/// How long a transfer may make no progress before its unacknowledged chunks are sent again.
const RETRANSMISSION_TIMEOUT: Duration = Duration::from_secs(30);
/// The number of quantisers that are retained to decode frames from earlier weights.
const MAX_QUANTISERS: usize = 16;
const MAX_SENT_FINGERPRINTS: usize = 16;

/// The version and checksum of a branch, as a device's hello states them.
pub type Fingerprint = (ModelVersion, u32);

#[derive(Debug, Default)]
pub struct WeightSync {
    acknowledged: Option<Fingerprint>,
    /// The acknowledged branch. It is not stored, so the first update after a restart is complete.
    replica: Option<Branch>,
    quantisers: QuantiserHistory,
    /// The version of the last transfer that was started.
    last_sent_version: Option<ModelVersion>,
    /// Whether the device needs the published model.
    is_stale: bool,
    /// Weights that the device reported and this state never sent, as after a restore.
    foreign: Option<Fingerprint>,
    /// The results of the latest transfers. A delayed chunk or hello may bring any of them back.
    sent_fingerprints: Vec<Fingerprint>,
    transfer: Option<Transfer>,
}

#[derive(Debug)]
struct Transfer {
    version: ModelVersion,
    /// The branch that the device has after applying `payload`.
    result: Branch,
    payload: Bytes,
    acknowledged_bytes: usize,
    sent_bytes: usize,
    retransmit_at: Duration,
}

impl WeightSync {
    pub fn restore(record: WeightSyncRecord, quantisers: QuantiserHistory) -> Self {
        let WeightSyncRecord { acknowledged, last_sent_version, is_stale, sent_fingerprints } =
            record;
        WeightSync {
            acknowledged,
            last_sent_version,
            is_stale,
            sent_fingerprints,
            quantisers,
            ..Self::default()
        }
    }

    pub fn snapshot(&self) -> WeightSyncRecord {
        let WeightSync { acknowledged, last_sent_version, is_stale, .. } = *self;
        let sent_fingerprints = self.sent_fingerprints.clone();
        WeightSyncRecord { acknowledged, last_sent_version, is_stale, sent_fingerprints }
    }

    pub fn quantisers(&self) -> &QuantiserHistory {
        &self.quantisers
    }

    /// The version that the device has acknowledged.
    pub fn version(&self) -> Option<ModelVersion> {
        self.acknowledged.map(|(version, _)| version)
    }

    /// Returns the quantiser of slices that were encoded under `version`.
    pub fn find_quantiser(&self, version: ModelVersion) -> Option<&Quantiser> {
        self.quantisers.range(..=version).next_back().map(|(_, quantiser)| quantiser)
    }

    pub fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    /// Handles the weights that a hello `reported`. If they are not the replica's, the next update
    /// is complete.
    pub fn reconcile(&mut self, reported: Option<Fingerprint>) {
        if let Some(Transfer { version, result, .. }) = self.transfer.take()
            && reported == Some((version, result.compute_checksum()))
        {
            (self.acknowledged, self.replica) = (reported, Some(result));
        }
        // A state of the first release has no `sent_fingerprints`, but every version from the
        // acknowledged to the last sent one is its own.
        let sent_versions = self.version()..=self.last_sent_version;
        let is_known = |fingerprint: &Fingerprint| {
            reported == self.acknowledged
                || self.sent_fingerprints.contains(fingerprint)
                || (reported != self.foreign && sent_versions.contains(&Some(fingerprint.0)))
        };
        self.foreign = reported.filter(|fingerprint| !is_known(fingerprint));
        if reported.is_none() || reported != self.acknowledged {
            (self.acknowledged, self.replica, self.is_stale) = (None, None, true);
        }
        self.is_stale |= self.version() < self.last_sent_version;
    }

    /// The weights that the device must discard, because their quantiser is unknown.
    pub fn foreign(&self) -> Option<Fingerprint> {
        self.foreign
    }

    /// Returns whether a frame that was encoded under `version` can be interpreted. A frame without
    /// a version confirms that foreign weights have been discarded.
    pub fn accept_version(&mut self, version: Option<ModelVersion>) -> bool {
        self.foreign.take_if(|_| version.is_none());
        self.foreign.is_none()
    }

    /// Whether `used` is the last version that was sent, and is older than `published`.
    pub fn is_behind(&self, used: Option<ModelVersion>, published: ModelVersion) -> bool {
        used == self.last_sent_version && used < Some(published)
    }

    pub fn needs_transfer(&self) -> bool {
        self.is_stale && self.transfer.is_none() && self.foreign.is_none()
    }

    /// Records the `quantiser` that is sent with `version`. Returns whether it is new.
    pub fn record_quantiser(&mut self, version: ModelVersion, quantiser: &Quantiser) -> bool {
        let is_new = self.find_quantiser(version) != Some(quantiser);
        if is_new {
            self.quantisers.insert(version, quantiser.clone());
        }
        if self.quantisers.len() > MAX_QUANTISERS {
            self.quantisers.pop_first();
        }
        is_new
    }

    /// Starts the transfer of `target`, and returns its size in bytes.
    pub fn start_transfer(
        &mut self,
        now: Duration,
        version: ModelVersion,
        target: &Branch,
        encoding: PushEncoding,
    ) -> usize {
        let (update, result) = match encoding {
            PushEncoding::Exact => WeightUpdate::encode_exact(target),
            PushEncoding::Quantised => {
                WeightUpdate::encode_quantised(self.replica.as_ref(), target)
            }
        };
        (self.is_stale, self.last_sent_version) = (false, Some(version));
        let fingerprint = (version, result.compute_checksum());
        self.sent_fingerprints.retain(|sent| *sent != fingerprint);
        self.sent_fingerprints.insert(0, fingerprint);
        self.sent_fingerprints.truncate(MAX_SENT_FINGERPRINTS);
        let transfer = self.transfer.insert(Transfer {
            version,
            result,
            payload: encode(&update),
            acknowledged_bytes: 0,
            sent_bytes: 0,
            retransmit_at: now + RETRANSMISSION_TIMEOUT,
        });
        transfer.payload.len()
    }

    /// Records that the device has the first `received_bytes` of the update to `version`.
    pub fn handle_progress(&mut self, now: Duration, version: ModelVersion, received_bytes: usize) {
        let Some(transfer) = self.transfer.as_mut().filter(|transfer| transfer.version == version)
        else {
            return;
        };
        if received_bytes > transfer.acknowledged_bytes {
            transfer.retransmit_at = now + RETRANSMISSION_TIMEOUT;
        }
        transfer.acknowledged_bytes = received_bytes;
        let is_complete = |transfer: &mut Transfer| received_bytes >= transfer.payload.len();
        if let Some(Transfer { result, .. }) = self.transfer.take_if(is_complete) {
            self.acknowledged = Some((version, result.compute_checksum()));
            self.replica = Some(result);
        }
    }

    /// Returns the next chunk, if the window has room for it.
    pub fn poll_chunk(&mut self, now: Duration) -> Option<Chunk> {
        let transfer = self.transfer.as_mut()?;
        if now >= transfer.retransmit_at {
            transfer.sent_bytes = transfer.acknowledged_bytes;
            transfer.retransmit_at = now + RETRANSMISSION_TIMEOUT;
        }
        let (offset, total) = (transfer.sent_bytes, transfer.payload.len());
        (offset < total.min(transfer.acknowledged_bytes + WINDOW_BYTES)).then(|| {
            transfer.sent_bytes = total.min(offset + CHUNK_BYTES);
            let bytes = transfer.payload.slice(offset..transfer.sent_bytes);
            Chunk { version: transfer.version, offset: offset as u32, total: total as u32, bytes }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::{build_plan, train_predictor};

    const VERSION: ModelVersion = ModelVersion(3);

    fn start_transfer() -> (WeightSync, Branch, usize) {
        let branch = train_predictor(&build_plan()).model().members[0].branch.clone();
        let mut sync = WeightSync::default();
        sync.record_quantiser(VERSION, &branch.scaling.quantiser);
        let size = sync.start_transfer(Duration::ZERO, VERSION, &branch, PushEncoding::Exact);
        (sync, branch, size)
    }

    #[test]
    fn unacknowledged_chunks_are_resent_after_timeout() {
        let (mut sync, _, size) = start_transfer();
        let first = sync.poll_chunk(Duration::ZERO);
        while sync.poll_chunk(Duration::ZERO).is_some() {}
        assert!(first.is_some());
        assert_eq!(sync.poll_chunk(RETRANSMISSION_TIMEOUT), first);
        assert_eq!(sync.version(), None);
        sync.handle_progress(RETRANSMISSION_TIMEOUT, VERSION, size);
        assert_eq!(sync.version(), Some(VERSION));
    }

    #[test]
    fn hello_replaces_lost_progress_message() {
        let (mut sync, branch, _) = start_transfer();
        sync.reconcile(Some((VERSION, branch.compute_checksum())));
        assert!(!sync.needs_transfer());
        sync.reconcile(None);
        assert!(sync.needs_transfer());
    }

    #[test]
    fn earlier_push_is_known_after_restart() {
        let (mut sync, branch, _) = start_transfer();
        let newer = ModelVersion(4);
        let size = sync.start_transfer(Duration::ZERO, newer, &branch, PushEncoding::Exact);
        sync.handle_progress(Duration::ZERO, newer, size);
        let mut sync = WeightSync::restore(sync.snapshot(), sync.quantisers().clone());
        sync.reconcile(Some((VERSION, branch.compute_checksum())));
        assert!(sync.foreign().is_none() && sync.needs_transfer());
    }

    #[test]
    fn foreign_weights_block_frames_and_pushes_until_discarded() {
        let (_, branch, _) = start_transfer();
        let checksum = branch.compute_checksum();
        for foreign in [(ModelVersion(2), checksum), (ModelVersion(4), checksum)] {
            let (mut sync, _, size) = start_transfer();
            sync.handle_progress(Duration::ZERO, VERSION, size);
            for _ in 0..2 {
                sync.reconcile(Some(foreign));
                assert_eq!(sync.foreign(), Some(foreign));
            }
            assert!(!sync.accept_version(Some(foreign.0)) && !sync.needs_transfer());
            assert!(sync.accept_version(None) && sync.needs_transfer());
        }
    }
}
