//! A channel whose capacity is in bytes, for messages of widely varying size.
//!
//! Each sender has its own budget. Several senders can share one receiver, which gets their items
//! in order, and a sender that exhausts its budget does not block the others.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

/// Added to the size of each item, so that the number of empty items is also bounded.
const ITEM_OVERHEAD_BYTES: usize = 128;

/// Creates a queue whose sender may have `budget` bytes queued. An item above `budget` is accepted
/// when the sender has no other item queued.
pub fn bounded<T>(budget: u32) -> (Sender<T>, Receiver<T>) {
    let (items, receiver) = mpsc::unbounded_channel();
    (Sender::new(items, budget), Receiver(receiver))
}

/// Why an item was not queued.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The sender's budget is exhausted.
    #[error("the queue is full")]
    Full,
    /// The receiver is closed or dropped.
    #[error("the queue is closed")]
    Closed,
}

type Entry<T> = (T, OwnedSemaphorePermit);

/// The sending end.
#[derive(Debug)]
pub struct Sender<T> {
    items: mpsc::UnboundedSender<Entry<T>>,
    available_bytes: Arc<Semaphore>,
    budget: u32,
}

impl<T> Sender<T> {
    fn new(items: mpsc::UnboundedSender<Entry<T>>, budget: u32) -> Self {
        Self { items, available_bytes: Arc::new(Semaphore::new(budget as usize)), budget }
    }

    /// Returns another sender to the same receiver, with a separate `budget`.
    pub fn with_budget(&self, budget: u32) -> Self {
        Self::new(self.items.clone(), budget)
    }

    /// Queues an item of `size` bytes, waiting until the budget allows it.
    pub async fn send(&self, item: T, size: usize) -> Result<(), Error> {
        let permit =
            self.available_bytes.clone().acquire_many_owned(self.count_permits(size)).await;
        self.items.send((item, permit.or(Err(Error::Closed))?)).or(Err(Error::Closed))
    }

    /// Queues an item of `size` bytes if the budget allows it now.
    pub fn try_send(&self, item: T, size: usize) -> Result<(), Error> {
        let permit = self.available_bytes.clone().try_acquire_many_owned(self.count_permits(size));
        self.items.send((item, permit.or(Err(Error::Full))?)).or(Err(Error::Closed))
    }

    /// Waits until the receiver is closed or dropped.
    pub async fn closed(&self) {
        self.items.closed().await;
    }

    fn count_permits(&self, size: usize) -> u32 {
        (size + ITEM_OVERHEAD_BYTES).min(self.budget as usize) as u32
    }
}

/// The receiving end.
#[derive(Debug)]
pub struct Receiver<T>(mpsc::UnboundedReceiver<Entry<T>>);

impl<T> Receiver<T> {
    /// Returns the next item, or `None` once the queue is empty and closed. Cancel-safe.
    pub async fn recv(&mut self) -> Option<T> {
        self.0.recv().await.map(|(item, _)| item)
    }

    /// Returns the next item, if one is queued.
    pub fn try_recv(&mut self) -> Option<T> {
        self.0.try_recv().ok().map(|(item, _)| item)
    }

    /// Rejects further items. Queued items can still be received.
    pub fn close(&mut self) {
        self.0.close();
    }

    /// Returns whether the queue is closed and empty.
    pub fn is_finished(&self) -> bool {
        self.0.is_closed() && self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn receiving_restores_budget() {
        let (sender, mut receiver) = bounded(1000);
        assert_eq!(sender.try_send("larger than the budget", 5000), Ok(()));
        assert_eq!(sender.try_send("empty", 0), Err(Error::Full));
        assert_eq!(receiver.try_recv(), Some("larger than the budget"));
        assert_eq!(sender.try_send("empty", 0), Ok(()));
    }

    #[test]
    fn senders_have_separate_budgets() {
        let (busy, mut receiver) = bounded(1000);
        busy.try_send(1, 1000).unwrap();
        busy.with_budget(1000).try_send(2, 1000).unwrap();
        assert_eq!([receiver.try_recv(), receiver.try_recv()], [Some(1), Some(2)]);
    }
}
