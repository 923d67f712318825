//! Subscriptions, and queueing a message for one.

use std::sync::Arc;

use reticent_service::queue;

use crate::discards::{DiscardCounters, DiscardReason};
use crate::message::{Delivery, Message, QoS};

/// When a subscription receives the retained messages that match it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum RetainHandling {
    #[default]
    Always,
    /// Only if it does not replace a subscription with the same filter.
    IfNew,
    Never,
}

/// The options of MQTT 5, section 3.8.3.1. An MQTT 3.1.1 client can set only `max_qos`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SubscriptionOptions {
    pub max_qos: QoS,
    /// Excludes messages that were published on the subscriber's own connection.
    pub no_local: bool,
    /// Keeps the retain flag of live messages, which is otherwise cleared.
    pub retain_as_published: bool,
    pub retain_handling: RetainHandling,
    /// The identifier that is returned to the client with each message.
    pub subscription_id: Option<u32>,
}

/// One client's backlog, shared by its subscriptions.
#[derive(Debug)]
pub struct Subscriber {
    /// `None` for a local client.
    pub principal: Option<String>,
    /// `None` for a local client.
    pub connection_id: Option<u64>,
    pub sender: queue::Sender<Delivery>,
}

/// An active subscription. The dispatcher holds only weak references, so dropping it unsubscribes.
#[derive(Debug)]
pub struct Subscription {
    pub subscriber: Arc<Subscriber>,
    pub options: SubscriptionOptions,
}

impl Subscription {
    /// Queues a `message` that has just been published.
    pub fn deliver_live(&self, message: &Arc<Message>, discards: &DiscardCounters) {
        if !(self.options.no_local && message.connection_id == self.subscriber.connection_id) {
            self.enqueue(message, message.retained && self.options.retain_as_published, discards);
        }
    }

    /// Queues a `message` that was retained before this subscription was made.
    pub fn deliver_retained(&self, message: &Arc<Message>, discards: &DiscardCounters) {
        self.enqueue(message, true, discards);
    }

    fn enqueue(&self, message: &Arc<Message>, retained: bool, discards: &DiscardCounters) {
        let Subscriber { principal, sender, .. } = &*self.subscriber;
        let delivery = Delivery {
            message: message.clone(),
            qos: message.qos.min(self.options.max_qos),
            retained,
            subscription_id: self.options.subscription_id,
        };
        match sender.try_send(delivery, message.size()) {
            Ok(()) => {}
            Err(queue::Error::Closed) => discards.count(DiscardReason::SubscriberDisconnected, 1),
            Err(queue::Error::Full) => {
                let topic = Some(message.topic.as_str());
                discards.report(DiscardReason::SlowSubscriber, principal.as_deref(), topic);
            }
        }
    }
}
