//! The single task that passes every message, in order, to its subscribers.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use reticent_service::queue;
use tokio::sync::oneshot;

use crate::discards::{DiscardCounters, DiscardReason};
use crate::error::Error;
use crate::limits::{MAX_FILTERS, MAX_TOPICS};
use crate::message::Message;
use crate::retained::RetainedMessages;
use crate::router::{FilterId, Router};
use crate::subscription::Subscription;
use crate::topic_index::TopicIndex;

#[derive(Debug)]
enum Request {
    Publish(Arc<Message>),
    Subscribe {
        filters: Vec<String>,
        subscription: Arc<Subscription>,
        sends_retained: bool,
        reply: oneshot::Sender<bool>,
    },
    Stop,
}

/// One client's sender to the dispatcher, with its own budget in the request queue.
#[derive(Debug)]
pub struct DispatcherHandle(queue::Sender<Request>);

impl DispatcherHandle {
    pub fn with_budget(&self, bytes: u32) -> Self {
        Self(self.0.with_budget(bytes))
    }

    pub async fn publish(&self, message: Message) -> Result<(), Error> {
        let size = message.size();
        self.send_request(Request::Publish(message.into()), size).await
    }

    pub fn try_publish(&self, message: Message) -> Result<(), queue::Error> {
        let size = message.size();
        self.0.try_send(Request::Publish(message.into()), size)
    }

    /// Activates `subscription` for `filters`. Returns `false` if that would exceed `MAX_FILTERS`.
    pub async fn subscribe(
        &self,
        filters: Vec<String>,
        subscription: &Arc<Subscription>,
        sends_retained: bool,
    ) -> Result<bool, Error> {
        let (reply, is_active) = oneshot::channel();
        let subscription = subscription.clone();
        let request = Request::Subscribe { filters, subscription, sends_retained, reply };
        self.send_request(request, 0).await?;
        is_active.await.or(Err(Error::RouterStopped))
    }

    /// Stops the dispatcher after it has handled the requests that are already queued.
    pub async fn stop(&self) {
        if self.send_request(Request::Stop, 0).await.is_ok() {
            self.wait_until_stopped().await;
        }
    }

    pub async fn wait_until_stopped(&self) {
        self.0.closed().await;
    }

    async fn send_request(&self, request: Request, size: usize) -> Result<(), Error> {
        self.0.send(request, size).await.or(Err(Error::RouterStopped))
    }
}

pub struct Dispatcher {
    requests: queue::Receiver<Request>,
    topic_index: TopicIndex,
    /// Matches the filters that `topic_index` does not accept.
    router: Router,
    /// The topics that `router` has seen.
    topics: HashSet<String>,
    filter_ids: HashMap<String, FilterId>,
    /// Indexed by [`FilterId`].
    subscriptions: Vec<Vec<Weak<Subscription>>>,
    retained: RetainedMessages,
    discards: Arc<DiscardCounters>,
}

impl Dispatcher {
    pub fn new(discards: Arc<DiscardCounters>) -> Result<(Self, DispatcherHandle), Error> {
        let (sender, requests) = queue::bounded(1);
        let dispatcher = Self {
            requests,
            topic_index: TopicIndex::default(),
            router: Router::spawn()?,
            topics: HashSet::new(),
            filter_ids: HashMap::new(),
            subscriptions: Vec::new(),
            retained: RetainedMessages::default(),
            discards,
        };
        Ok((dispatcher, DispatcherHandle(sender)))
    }

    pub async fn run(mut self) {
        if let Err(error) = self.handle_requests().await {
            tracing::error!(event = "router_stopped", "{error}; restart, and report this as a bug");
        }
    }

    async fn handle_requests(&mut self) -> Result<(), Error> {
        loop {
            // The batch is routed as soon as the queue is empty, so batching adds no delay.
            let request = match self.requests.try_recv() {
                Some(request) => request,
                None => {
                    self.route_batch().await?;
                    self.requests.recv().await.unwrap_or(Request::Stop)
                }
            };
            match request {
                Request::Publish(message) => self.publish(message).await?,
                Request::Subscribe { filters, subscription, sends_retained, reply } => {
                    self.route_batch().await?;
                    let is_active = self.subscribe(&filters, subscription, sends_retained).await?;
                    _ = reply.send(is_active);
                }
                Request::Stop => return self.route_batch().await,
            }
        }
    }

    async fn publish(&mut self, message: Arc<Message>) -> Result<(), Error> {
        if message.retained && !self.retained.insert(&message) {
            self.discards.report(DiscardReason::NotRetained, None, Some(&message.topic));
        }
        for subscription in self.topic_index.find_matches(&message.topic) {
            subscription.deliver_live(&message, &self.discards);
        }
        if self.filter_ids.is_empty() {
            return Ok(());
        }
        if !self.topics.contains(&message.topic) {
            if self.topics.len() >= MAX_TOPICS {
                self.discards.report(DiscardReason::TooManyTopics, None, Some(&message.topic));
                return Ok(());
            }
            self.topics.insert(message.topic.clone());
        }
        self.router.push(message);
        if self.router.is_batch_full() { self.route_batch().await } else { Ok(()) }
    }

    async fn route_batch(&mut self) -> Result<(), Error> {
        let Self { router, subscriptions, discards, .. } = self;
        let deliver = |filter_id: FilterId, message: &Arc<Message>| {
            subscriptions[filter_id].retain(|subscription| {
                let Some(subscription) = subscription.upgrade() else { return false };
                subscription.deliver_live(message, discards);
                true
            });
        };
        router.route_batch(deliver).await
    }

    async fn subscribe(
        &mut self,
        filters: &[String],
        subscription: Arc<Subscription>,
        sends_retained: bool,
    ) -> Result<bool, Error> {
        let is_new = |filter: &&String| {
            !TopicIndex::accepts(filter) && !self.filter_ids.contains_key(*filter)
        };
        let new_filters = Vec::from_iter(filters.iter().filter(is_new));
        if self.filter_ids.len() + new_filters.len() > MAX_FILTERS {
            return Ok(false);
        }
        for filter in new_filters {
            self.filter_ids.insert(filter.clone(), self.router.add_filter(filter).await?);
            self.subscriptions.push(Vec::new());
        }
        for filter in filters {
            if let Some(&filter_id) = self.filter_ids.get(filter) {
                let subscriptions = &mut self.subscriptions[filter_id];
                subscriptions.retain(|existing| existing.strong_count() > 0);
                subscriptions.push(Arc::downgrade(&subscription));
            } else {
                self.topic_index.insert(filter, &subscription);
            }
            if sends_retained {
                for message in self.retained.find_matches(filter) {
                    subscription.deliver_retained(message, &self.discards);
                }
            }
        }
        Ok(true)
    }
}
