//! Makes a fleet's changes durable: in its database, or in the site's journal until that is due.

use anyhow::Result;
use reticent_fusion::Action;
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep_until};

use super::context::SiteContext;
use crate::host::Host;

pub struct Committer {
    /// Until this time, changes go to the journal.
    flush_at: Instant,
    /// Whether the journal has changes that the database lacks.
    has_journal_records: bool,
    /// Whether the last check of the storage limit deleted rounds.
    is_pruning: bool,
}

impl Committer {
    pub fn new() -> Self {
        Committer { flush_at: Instant::now(), has_journal_records: false, is_pruning: false }
    }

    /// Makes the state of `host` durable, and returns the actions that waited for that.
    pub async fn commit(&mut self, context: &SiteContext, host: &mut Host) -> Result<Vec<Action>> {
        // Reading the store's size is slow, so it is not done for each journal record.
        if self.is_pruning || Instant::now() >= self.flush_at {
            self.is_pruning = host.enforce_storage_limit();
        }
        host.save_state();
        let (journal, fleet) = (&context.lock.journal, host.fleet().clone());
        if Instant::now() < self.flush_at
            && let Some(record) = host.store_mut().take_redo_record()
        {
            journal.append(&fleet, record).await?;
            self.has_journal_records = true;
        } else {
            let interval = context.sample_commit_interval();
            block_in_place(|| host.store_mut().commit_changes(!interval.is_zero()))?;
            journal.release(&fleet);
            (self.flush_at, self.has_journal_records) = (Instant::now() + interval, false);
        }
        Ok(host.release_output())
    }

    /// Makes the next commit go to the database. Returns whether that lacks any committed change.
    pub fn request_flush(&mut self) -> bool {
        self.flush_at = Instant::now();
        self.has_journal_records
    }

    /// Cancel-safe.
    pub async fn wait_until_flush_is_due(&self) {
        if !self.has_journal_records {
            return std::future::pending().await;
        }
        sleep_until(self.flush_at).await;
    }
}
