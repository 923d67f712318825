//! The retained messages. rumqttd's own store is not used, because it replays at most 100.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::limits::MAX_RETAINED_BYTES;
use crate::message::Message;
use crate::topic;

#[derive(Default)]
pub struct RetainedMessages {
    by_topic: BTreeMap<String, Arc<Message>>,
    total_bytes: usize,
}

impl RetainedMessages {
    /// Replaces the retained message of the topic of `message`. An empty payload only deletes it.
    /// Returns `false` if `message` was not stored because of `MAX_RETAINED_BYTES`.
    pub fn insert(&mut self, message: &Arc<Message>) -> bool {
        self.total_bytes -= self.by_topic.remove(&message.topic).map_or(0, |old| old.size());
        if message.payload.is_empty() {
            return true;
        }
        if !self.has_capacity(message) {
            let expired = self.by_topic.extract_if(.., |_, old| old.is_expired());
            self.total_bytes -= expired.map(|(_, old)| old.size()).sum::<usize>();
        }
        let has_capacity = self.has_capacity(message);
        if has_capacity {
            self.total_bytes += message.size();
            self.by_topic.insert(message.topic.clone(), message.clone());
        }
        has_capacity
    }

    pub fn find_matches(&self, filter: &str) -> impl Iterator<Item = &Arc<Message>> {
        // `a/#` also matches `a`, so the prefix excludes the last separator.
        let prefix = filter.split(['+', '#']).next().unwrap_or_default().trim_end_matches('/');
        (self.by_topic.range(prefix.to_owned()..).map(|(_, message)| message))
            .take_while(move |message| message.topic.starts_with(prefix))
            .filter(move |message| topic::covers(filter, &message.topic) && !message.is_expired())
    }

    fn has_capacity(&self, message: &Message) -> bool {
        self.total_bytes + message.size() <= MAX_RETAINED_BYTES
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn expired_message_is_hidden_and_frees_capacity() {
        let build_message = |topic: &str, expiry_interval| {
            let payload = vec![0; MAX_RETAINED_BYTES / 2].into();
            Arc::new(Message { expiry_interval, ..Message::new(topic.into(), payload) })
        };
        let mut retained = RetainedMessages::default();
        assert!(retained.insert(&build_message("a", Some(Duration::ZERO))));
        assert_eq!(retained.find_matches("#").count(), 0);
        assert!(retained.insert(&build_message("b", None)));
        assert!(!retained.insert(&build_message("c", None)));
        assert_eq!(retained.find_matches("#").count(), 1);
    }
}
