//! A client in the broker's own process, with the same interface as an MQTT session.

use std::sync::Arc;

use bytes::Bytes;
use reticent_service::mqtt::Event;
use reticent_service::queue;

use crate::discards::DiscardReason;
use crate::dispatcher::DispatcherHandle;
use crate::error::Error;
use crate::limits::MAX_LOCAL_BACKLOG_BYTES;
use crate::message::{Delivery, Message};
use crate::state::BrokerState;
use crate::subscription::{Subscriber, Subscription, SubscriptionOptions};
use crate::topic;

/// An in-process client. It may use every topic, is not counted as traffic, and cannot be displaced
/// by another client. Messages beyond its backlog of 64 MiB are counted in
/// [`Broker::discards`](crate::Broker::discards).
pub struct LocalClient {
    state: Arc<BrokerState>,
    dispatcher: DispatcherHandle,
    backlog: queue::Receiver<Delivery>,
    _subscription: Arc<Subscription>,
    initial_event: Option<Event>,
}

impl LocalClient {
    pub(crate) async fn connect(
        state: Arc<BrokerState>,
        filters: &[String],
    ) -> Result<Self, Error> {
        let dispatcher = state.dispatcher.with_budget(MAX_LOCAL_BACKLOG_BYTES);
        let (sender, backlog) = queue::bounded(MAX_LOCAL_BACKLOG_BYTES);
        let subscriber = Arc::new(Subscriber { principal: None, connection_id: None, sender });
        let options = SubscriptionOptions::default();
        let subscription = Arc::new(Subscription { subscriber, options });
        for filter in filters {
            if !(topic::is_valid_filter(filter) && topic::is_allowed_name(filter))
                || !dispatcher.subscribe(vec![filter.clone()], &subscription, true).await?
            {
                return Err(Error::Subscribe(filter.clone()));
            }
        }
        let initial_event = Some(Event::Connected);
        Ok(Self { state, dispatcher, backlog, _subscription: subscription, initial_event })
    }

    /// Queues a message at QoS 1. Never blocks.
    pub fn publish(&self, topic: impl Into<String>, payload: impl Into<Bytes>) {
        self.enqueue(Message::new(topic.into(), payload.into()));
    }

    /// Like [`publish`](Self::publish), with the retain flag set.
    pub fn publish_retained(&self, topic: impl Into<String>, payload: impl Into<Bytes>) {
        self.enqueue(Message { retained: true, ..Message::new(topic.into(), payload.into()) });
    }

    /// Returns [`Event::Connected`] once, then messages until the router stops. Cancel-safe.
    pub async fn next_event(&mut self) -> Result<Event, Error> {
        if let Some(event) = self.initial_event.take() {
            return Ok(event);
        }
        tokio::select! {
            biased;
            Some(Delivery { message, retained, .. }) = self.backlog.recv() => {
                let Message { topic, payload, .. } = Arc::unwrap_or_clone(message);
                Ok(Event::Message { topic, payload, retained })
            }
            () = self.dispatcher.wait_until_stopped() => Err(Error::RouterStopped),
        }
    }

    fn enqueue(&self, message: Message) {
        let discards = &self.state.discards;
        if !topic::is_valid_topic(&message.topic) {
            discards.report(DiscardReason::BadTopic, None, Some(&message.topic));
        } else if message.size() > self.state.limits.packet_bytes {
            discards.report(DiscardReason::Oversized, None, Some(&message.topic));
        } else if self.dispatcher.try_publish(message).is_err() {
            discards.report(DiscardReason::LocalClientOverrun, None, None);
        }
    }
}
