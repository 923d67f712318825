//! Topic matching by rumqttd's router, restricted to the operations that it handles reliably.
//!
//! - It reuses the ids of dropped links, and panics on a late event for one. So there is one link
//!   for each distinct filter instead of each client, and no link is ever dropped.
//! - It stores each filter's messages in a ring buffer, and overwrites unread ones. So messages are
//!   routed in batches that fit the buffer, and each batch is read before the next is sent.
//! - It drops a message's QoS. So it is given only the topic and a sequence number, which
//!   identifies the message in the batch.
//! - It panics on a topic whose first character is not ASCII. So every topic gets a prefix.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use futures_util::stream::{self, BoxStream, SelectAll};
use futures_util::{FutureExt, StreamExt};
use rumqttd::local::{LinkBuilder, LinkError, LinkRx, LinkTx};
use rumqttd::protocol::{Packet, PingReq, Publish};
use rumqttd::{Notification, RouterConfig};

use crate::error::Error;
use crate::limits::MAX_FILTERS;
use crate::message::Message;

/// Below the 199 notifications at which the router pauses a link.
const MAX_BATCH_MESSAGES: usize = 128;
/// A batch is full at the size of one segment, so it spans at most the ring buffer's two segments.
const SEGMENT_BYTES: usize = 16 << 10;
const TOPIC_PREFIX: &str = "t/";

/// Filters are numbered from 0, in the order in which they were added.
pub type FilterId = usize;

/// A closure, because the type of the router's handle is private to rumqttd.
type OpenLink = Box<dyn Fn(&str) -> Result<Link, Error> + Send>;

struct Link {
    sender: LinkTx,
    receiver: LinkRx,
}

/// The router's report that the message `sequence` matches the filter `filter_id`.
struct Match {
    filter_id: FilterId,
    sequence: u64,
}

pub struct Router {
    open_link: OpenLink,
    batch: Vec<Arc<Message>>,
    /// An upper bound on the space that `batch` takes in a ring buffer, plus its payloads.
    batch_bytes: usize,
    /// The sequence number of `batch[0]`.
    first_sequence: u64,
    publisher: Link,
    /// The router serves links in order, so it answers a ping on this link after every match.
    barrier: Link,
    matches: SelectAll<BoxStream<'static, Match>>,
}

impl From<LinkError> for Error {
    fn from(_: LinkError) -> Self {
        Self::RouterStopped
    }
}

impl Router {
    /// Starts the router's thread. The thread cannot be stopped; it blocks after this is dropped.
    pub fn spawn() -> Result<Self, Error> {
        let config = RouterConfig {
            max_connections: MAX_FILTERS + 2,
            max_outgoing_packet_count: MAX_BATCH_MESSAGES as u64,
            max_segment_size: SEGMENT_BYTES,
            max_segment_count: 2,
            ..RouterConfig::default()
        };
        let handle = rumqttd::Router::new(0, config).spawn();
        // `build` blocks until the router replies, which is brief because the router is idle then.
        let open_link: OpenLink = Box::new(move |name| {
            let (sender, receiver, _) = LinkBuilder::new(name, handle.clone()).build()?;
            Ok(Link { sender, receiver })
        });
        Ok(Self {
            publisher: open_link("publisher")?,
            barrier: open_link("barrier")?,
            open_link,
            batch: Vec::new(),
            batch_bytes: 0,
            first_sequence: 0,
            matches: SelectAll::new(),
        })
    }

    /// Adds `filter`, and returns the id under which later messages that match it are reported.
    pub async fn add_filter(&mut self, filter: &str) -> Result<FilterId, Error> {
        let filter_id = self.matches.len();
        let Link { mut sender, mut receiver } = (self.open_link)(&filter_id.to_string())?;
        sender.subscribe([TOPIC_PREFIX, filter].concat())?;
        receive_notification(&mut receiver).await?;
        let matches = stream::unfold(receiver, move |mut receiver| async move {
            let Ok(Notification::Forward(mut forward)) = receive_notification(&mut receiver).await
            else {
                return None;
            };
            Some((Match { filter_id, sequence: forward.publish.payload.get_u64() }, receiver))
        });
        self.matches.push(matches.boxed());
        Ok(filter_id)
    }

    /// Adds `message` to the batch. The caller must route the batch as soon as it is full.
    pub fn push(&mut self, message: Arc<Message>) {
        self.batch_bytes += message.size() + TOPIC_PREFIX.len() + size_of::<u64>();
        self.batch.push(message);
    }

    pub fn is_batch_full(&self) -> bool {
        self.batch.len() >= MAX_BATCH_MESSAGES || self.batch_bytes >= SEGMENT_BYTES
    }

    /// Empties the batch, calling `deliver` once for each filter that each message matches.
    pub async fn route_batch(
        &mut self,
        mut deliver: impl FnMut(FilterId, &Arc<Message>),
    ) -> Result<(), Error> {
        let mut packets: Vec<_> =
            self.batch.iter().zip(self.first_sequence..).map(build_packet).collect();
        let Some(last_packet) = packets.pop() else { return Ok(()) };
        self.publisher.sender.buffer().extend(packets);
        self.publisher.sender.send(last_packet).await?;
        self.wait_for_router().await?;
        while let Some(Some(Match { filter_id, sequence })) = self.matches.next().now_or_never() {
            deliver(filter_id, &self.batch[(sequence - self.first_sequence) as usize]);
        }
        self.first_sequence += self.batch.len() as u64;
        self.batch.clear();
        self.batch_bytes = 0;
        Ok(())
    }

    /// Waits until the router has handled every packet that was sent before this call.
    async fn wait_for_router(&mut self) -> Result<(), Error> {
        self.barrier.sender.send(Packet::PingReq(PingReq)).await?;
        receive_notification(&mut self.barrier.receiver).await.map(drop)
    }
}

fn build_packet((message, sequence): (&Arc<Message>, u64)) -> Packet {
    let topic = Bytes::from([TOPIC_PREFIX, &message.topic].concat());
    let payload = Bytes::copy_from_slice(&sequence.to_be_bytes());
    Packet::Publish(Publish::new(topic, payload, false), None)
}

async fn receive_notification(receiver: &mut LinkRx) -> Result<Notification, Error> {
    loop {
        if let Some(notification) = receiver.next().await? {
            return Ok(notification);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    #[tokio::test]
    async fn router_panic_is_reported_as_error() {
        let mut router = Router::spawn().unwrap();
        router.add_filter("#").await.unwrap();
        let unprefixed = Packet::Publish(Publish::new("é/x", "payload", false), None);
        router.publisher.sender.buffer().push_back(unprefixed);
        router.push(Message::new("t".into(), Bytes::new()).into());
        assert_matches!(router.route_batch(|_, _| {}).await, Err(Error::RouterStopped));
    }
}
