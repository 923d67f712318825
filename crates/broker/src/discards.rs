//! Counters of the messages that the broker has discarded.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The reason why a message was discarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DiscardReason {
    /// The sender may not publish to the topic.
    Forbidden,
    /// The topic is invalid.
    BadTopic,
    /// The packet exceeds the size limit of the broker, or that of an MQTT 5 subscriber.
    Oversized,
    /// The topic is new, and the broker has reached its limit on topics.
    TooManyTopics,
    /// The message was delivered, but the retained messages have reached their size limit.
    NotRetained,
    /// A subscriber's backlog was full.
    SlowSubscriber,
    /// A subscriber disconnected before it received or acknowledged the message.
    SubscriberDisconnected,
    /// A local client published while its queue to the router was full or closed.
    LocalClientOverrun,
    /// The MQTT 5 expiry interval elapsed before delivery.
    Expired,
}

impl DiscardReason {
    /// The stable name that logs and metrics use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Forbidden => "forbidden",
            Self::BadTopic => "bad_topic",
            Self::Oversized => "oversized",
            Self::TooManyTopics => "too_many_topics",
            Self::NotRetained => "not_retained",
            Self::SlowSubscriber => "slow_subscriber",
            Self::SubscriberDisconnected => "subscriber_left",
            Self::LocalClientOverrun => "link_overrun",
            Self::Expired => "expired",
        }
    }

    fn description(self) -> &'static str {
        match self {
            Self::Forbidden => "the client may not publish to this topic; check its settings",
            Self::BadTopic => "the topic is invalid, reserved or too long; rename it",
            Self::Oversized => "it exceeds the packet size limit; send less, or raise the limit",
            Self::TooManyTopics => "the broker has too many topics; use fewer, and restart it",
            Self::NotRetained => "it was delivered but not retained; clear other retained messages",
            Self::SlowSubscriber => "the subscriber's backlog is full; check its network link",
            Self::SubscriberDisconnected => "the subscriber disconnected",
            Self::LocalClientOverrun => "the router's queue is full; check the CPU load",
            Self::Expired => "its expiry interval elapsed",
        }
    }
}

#[derive(Debug, Default)]
pub struct DiscardCounters(Mutex<BTreeMap<DiscardReason, u64>>);

impl DiscardCounters {
    /// Counts and logs one message. `principal` is its sender or its subscriber.
    pub fn report(&self, reason: DiscardReason, principal: Option<&str>, topic: Option<&str>) {
        self.count(reason, 1);
        tracing::warn!(
            event = "message_discarded",
            reason = reason.name(),
            principal,
            topic,
            "discarded a message{}{}: {}",
            topic.map_or_default(|topic| format!(" on {topic:?}")),
            principal.map_or_default(|principal| format!(" of the client {principal}")),
            reason.description()
        );
    }

    /// Counts messages without logging them, for reasons that occur in normal operation.
    pub fn count(&self, reason: DiscardReason, message_count: usize) {
        if message_count > 0 {
            *self.lock_counts().entry(reason).or_default() += message_count as u64;
        }
    }

    pub fn lock_counts(&self) -> MutexGuard<'_, BTreeMap<DiscardReason, u64>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
