//! A bounded queue of request bodies, which a task of its own posts in order and retries.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use reticent_service::{Backoff, queue};
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::warn;

use super::client::{HttpClient, PostError};

const QUEUE_BYTES: u32 = 8 << 20;
const BACKOFF: Backoff = Backoff { min: Duration::from_secs(1), max: Duration::from_secs(60) };
/// With [`BACKOFF`], a request is retried for about an hour.
const MAX_ATTEMPTS: u32 = 85;
/// A batch is complete at this size.
const BATCH_BYTES: usize = 512 << 10;

/// The number of one fleet's bodies that were discarded.
pub type DiscardCounter = Arc<AtomicU64>;

pub struct DeliveryQueue {
    sender: queue::Sender<(String, DiscardCounter)>,
    close_sender: watch::Sender<()>,
}

impl DeliveryQueue {
    /// With a `batch_interval`, queued bodies are concatenated, and at most one incomplete batch is
    /// posted in each interval.
    pub fn start(client: HttpClient, batch_interval: Option<Duration>) -> Self {
        let ((sender, receiver), (close_sender, close_receiver)) =
            (queue::bounded(QUEUE_BYTES), watch::channel(()));
        tokio::spawn(post_bodies(client, receiver, batch_interval, close_receiver));
        DeliveryQueue { sender, close_sender }
    }

    /// Never blocks. Discards `body` if the queue is full.
    pub fn push(&self, body: String, discards: &DiscardCounter) {
        let size = body.len();
        if self.sender.try_send((body, discards.clone()), size).is_err() {
            discards.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Waits until the queued bodies have been posted, and ends the task.
    pub async fn close(&self) {
        self.close_sender.send_replace(());
        self.close_sender.closed().await;
    }
}

async fn post_bodies(
    client: HttpClient,
    mut receiver: queue::Receiver<(String, DiscardCounter)>,
    batch_interval: Option<Duration>,
    mut close_receiver: watch::Receiver<()>,
) {
    loop {
        let (mut body, discards) = tokio::select! {
            biased;
            Some(entry) = receiver.recv() => entry,
            _ = close_receiver.changed() => return,
        };
        let mut counters = vec![discards];
        while batch_interval.is_some()
            && body.len() < BATCH_BYTES
            && let Some((next_body, discards)) = receiver.try_recv()
        {
            body += &next_body;
            counters.push(discards);
        }
        let pause = batch_interval.filter(|_| body.len() < BATCH_BYTES);
        if let Err(error) = post_with_retries(&client, body.into()).await {
            counters.iter().for_each(|discards| _ = discards.fetch_add(1, Ordering::Relaxed));
            let url = client.url();
            warn!(event = "post_discarded", %url, %error, "discarded a request to {url}: {error}");
        }
        sleep(pause.unwrap_or_default()).await;
    }
}

async fn post_with_retries(client: &HttpClient, body: Bytes) -> Result<(), PostError> {
    for failure_count in 0..MAX_ATTEMPTS - 1 {
        let error = match client.post(body.clone()).await {
            Err(error @ PostError::Transient(_)) => error,
            result => return result,
        };
        let url = client.url();
        warn!(event = "post_failed", %url, %error, "a request to {url} failed, and will be retried: {error}");
        sleep(BACKOFF.compute_delay(failure_count)).await;
    }
    client.post(body).await
}
