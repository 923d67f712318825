//! The caller's handle to the MQTT client.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::Instrument;

use super::address::Address;
use super::discards::{DiscardCounters, Discards};
use super::driver::Driver;
use super::message::{Event, OutgoingMessage, packet_size};
use super::options::Options;
use crate::{queue, settings};

const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// A connection to a broker that is re-established whenever it breaks. Dropping the session closes
/// the socket without a DISCONNECT.
#[derive(Debug)]
pub struct Session {
    broker: Address,
    send_queue: queue::Sender<OutgoingMessage>,
    events: queue::Receiver<Event>,
    counters: Arc<DiscardCounters>,
    max_packet_bytes: usize,
    ping_interval: watch::Sender<Duration>,
    /// Dropping it interrupts the driver's reconnect delay.
    close_sender: oneshot::Sender<()>,
    driver_task: JoinSet<()>,
}

impl Session {
    /// Validates `options` and starts connecting on the current tokio runtime.
    pub fn start(options: Options) -> Result<Self, settings::Error> {
        let (send_queue, outgoing) = queue::bounded(options.queue_bytes);
        let (event_sender, events) = queue::bounded(options.queue_bytes);
        let (close_sender, close_receiver) = oneshot::channel();
        let counters = Arc::<DiscardCounters>::default();
        let (broker, max_packet_bytes) = (options.address.clone(), options.max_packet_bytes);
        let ping_interval = watch::Sender::new(options.keep_alive);
        let driver = Driver::new(
            options,
            outgoing,
            event_sender,
            counters.clone(),
            ping_interval.subscribe(),
        )?;
        let mut driver_task = JoinSet::new();
        driver_task.spawn(driver.run(close_receiver).in_current_span());
        Ok(Self {
            broker,
            send_queue,
            events,
            counters,
            max_packet_bytes,
            ping_interval,
            close_sender,
            driver_task,
        })
    }

    /// Queues a message, which is sent as soon as there is a connection. Never blocks.
    pub fn publish(&self, topic: impl Into<String>, payload: impl Into<Bytes>) {
        self.enqueue(topic.into(), payload.into(), false);
    }

    /// Like [`publish`](Self::publish), with the retain flag set.
    pub fn publish_retained(&self, topic: impl Into<String>, payload: impl Into<Bytes>) {
        self.enqueue(topic.into(), payload.into(), true);
    }

    /// Sets the idle time before a ping. It is limited to [`Options::keep_alive`].
    pub fn set_ping_interval(&self, interval: Duration) {
        self.ping_interval
            .send_if_modified(|current| std::mem::replace(current, interval) != interval);
    }

    /// Waits for the next event. Cancel-safe.
    pub async fn next_event(&mut self) -> Event {
        self.events.recv().await.expect("the driver runs until the session is closed")
    }

    /// Returns the number of messages discarded since the start.
    pub fn discards(&self) -> Discards {
        self.counters.load()
    }

    /// Sends the queued messages and a DISCONNECT, so the will is not published. Returns after at
    /// most five seconds, and immediately if the broker is unreachable.
    pub async fn close(self) {
        let Self { broker, send_queue, close_sender, mut driver_task, .. } = self;
        drop((send_queue, close_sender));
        if timeout(CLOSE_TIMEOUT, driver_task.join_next()).await.is_err() {
            tracing::warn!(
                event = "mqtt_close_timed_out",
                "{broker} did not acknowledge the last messages within {CLOSE_TIMEOUT:?} of \
                 shutdown; check the network link"
            );
        }
    }

    fn enqueue(&self, topic: String, payload: Bytes, retained: bool) {
        let size = packet_size(&topic, &payload);
        if size > self.max_packet_bytes {
            return self.counters.report_oversized(&topic, size, self.max_packet_bytes);
        }
        if self.send_queue.try_send(OutgoingMessage { topic, payload, retained }, size).is_err() {
            self.counters.unsent.fetch_add(1, Relaxed);
            tracing::warn!(
                event = "mqtt_send_queue_full",
                "dropped a message because the send queue for {} is full; check the network link",
                self.broker
            );
        }
    }
}
