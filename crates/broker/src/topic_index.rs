//! Subscriptions to one topic, or to the children of one topic, which are found by lookup.
//!
//! Each device and each fleet has such a filter. The router would compare every one of them with
//! every topic, and allocate buffers for each.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use crate::subscription::Subscription;
use crate::topic;

#[derive(Default)]
pub struct TopicIndex {
    by_filter: HashMap<String, Vec<Weak<Subscription>>>,
    /// The number of filters at which those without a subscription are removed.
    cleanup_size: usize,
}

impl TopicIndex {
    /// Returns whether `filter` has no wildcard, other than a last level of `+`.
    pub fn accepts(filter: &str) -> bool {
        !topic::has_wildcard(filter.strip_suffix("/+").unwrap_or(filter))
    }

    pub fn insert(&mut self, filter: &str, subscription: &Arc<Subscription>) {
        let is_active = |subscription: &Weak<_>| subscription.strong_count() > 0;
        if self.by_filter.len() >= self.cleanup_size {
            self.by_filter.retain(|_, subscriptions| subscriptions.iter().any(is_active));
            self.cleanup_size = 2 * self.by_filter.len();
        }
        let subscriptions = self.by_filter.entry(filter.to_owned()).or_default();
        subscriptions.retain(is_active);
        subscriptions.push(Arc::downgrade(subscription));
    }

    pub fn find_matches(&self, topic: &str) -> impl Iterator<Item = Arc<Subscription>> {
        let siblings = topic.rsplit_once('/').map(|(parent, _)| format!("{parent}/+"));
        let entries =
            [self.by_filter.get(topic), siblings.and_then(|filter| self.by_filter.get(&filter))];
        entries.into_iter().flatten().flatten().filter_map(Weak::upgrade)
    }
}
