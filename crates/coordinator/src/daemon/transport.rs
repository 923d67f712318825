//! A fleet's MQTT connection, to the embedded broker or to an external one.

use std::collections::VecDeque;

use anyhow::{Context, Result};
use bytes::Bytes;
use reticent_broker::{Broker, Listener, LocalClient, identity};
use reticent_protocol::Topics;
use reticent_service::mqtt::{Address, BrokerSettings, Discards, Event, Options, Session};
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use super::claim::{ClaimStep, FleetClaim};
use super::context::SiteContext;
use crate::site::{AccessControl, Site, TLS_DIRECTORY};

/// The messages in each direction that are kept while a claim is pending. Devices retransmit theirs.
const MAX_DEFERRED_MESSAGES: usize = 16_384;

/// Starts the embedded broker, unless the site uses an external one.
pub fn start_broker(site: &Site, access: AccessControl) -> Result<Option<Broker>> {
    let settings = &site.config.mqtt;
    if settings.broker.is_some() {
        return Ok(None);
    }
    let tls_listener = Listener {
        address: settings.listen,
        tls: Some(identity::load_broker_config(&site.directory.join(TLS_DIRECTORY))?),
    };
    let plain_listener = settings.plain.map(|address| Listener { address, tls: None });
    let broker = Broker::start(
        [tls_listener].into_iter().chain(plain_listener),
        move |credentials: &_| access.authenticate(credentials),
        settings.limits,
    )?;
    for (&socket_address, has_tls) in broker.addresses().iter().zip([true, false]) {
        let address = Address::from_socket(socket_address, has_tls);
        info!(event = "listening", %address, "the MQTT broker is listening on {address}");
    }
    Ok(Some(broker))
}

pub enum MqttTransport {
    Embedded(LocalClient),
    External(Box<ClaimedSession>),
}

impl MqttTransport {
    pub async fn connect(context: &SiteContext, topics: &Topics) -> Result<Self> {
        let subscriptions = vec![topics.uplink_filter(), topics.labels()];
        if let Some(settings) = &context.site.config.mqtt.broker {
            let session = ClaimedSession::start(&context.site, settings, topics, subscriptions)?;
            return Ok(MqttTransport::External(Box::new(session)));
        }
        let broker = context.broker.as_ref().context("there is no broker")?.read().await;
        Ok(MqttTransport::Embedded(broker.connect_local(&subscriptions).await?))
    }

    /// Cancel-safe. An error means that the embedded broker has stopped, or is a
    /// [`Conflict`](super::claim::Conflict).
    pub async fn next_event(&mut self) -> Result<Event> {
        match self {
            MqttTransport::Embedded(client) => Ok(client.next_event().await?),
            MqttTransport::External(session) => session.next_event().await,
        }
    }

    pub fn publish(&mut self, topic: String, payload: impl Into<Bytes>) {
        match self {
            MqttTransport::Embedded(client) => client.publish(topic, payload),
            MqttTransport::External(session) => session.publish(topic, payload.into()),
        }
    }

    /// The caller must publish the message again after [`Event::Connected`], or periodically.
    pub fn publish_retained(&self, topic: String, payload: impl Into<Bytes>) {
        match self {
            MqttTransport::Embedded(client) => client.publish_retained(topic, payload),
            MqttTransport::External(claimed) if claimed.claim.is_serving() => {
                claimed.session.publish_retained(topic, payload);
            }
            MqttTransport::External(_) => {}
        }
    }

    /// Returns the number of messages discarded since the start, by reason. Those of the embedded
    /// broker are counted for the site's own fleet.
    pub fn count_discards(
        &self,
        context: &SiteContext,
        topics: &Topics,
    ) -> Vec<(&'static str, u64)> {
        match self {
            MqttTransport::Embedded(_) => {
                let broker =
                    context.broker.as_ref().filter(|_| topics.0 == context.site.config.fleet);
                let discards = broker.and_then(|broker| Some(broker.try_read().ok()?.discards()));
                discards
                    .into_iter()
                    .flatten()
                    .map(|(reason, count)| (reason.name(), count))
                    .collect()
            }
            MqttTransport::External(claimed) => {
                let Discards { unsent, unacknowledged, unread, oversized } =
                    claimed.session.discards();
                vec![
                    ("unsent", unsent + claimed.overflow.unsent),
                    ("unacknowledged", unacknowledged),
                    ("unread", unread + claimed.overflow.unread),
                    ("oversized", oversized),
                ]
            }
        }
    }

    pub async fn close(self) {
        if let MqttTransport::External(claimed) = self {
            claimed.session.close().await;
        }
    }
}

/// A session with an external broker that defers its messages while the fleet's claim is pending.
pub struct ClaimedSession {
    session: Session,
    claim: FleetClaim,
    claim_topic: String,
    incoming: VecDeque<Event>,
    outgoing: Vec<(String, Bytes)>,
    /// The messages beyond [`MAX_DEFERRED_MESSAGES`].
    overflow: Discards,
}

impl ClaimedSession {
    fn start(
        site: &Site,
        settings: &BrokerSettings,
        topics: &Topics,
        mut subscriptions: Vec<String>,
    ) -> Result<Self> {
        let (claim, claim_topic) = (FleetClaim::new(), topics.coordinator());
        // With the same client id, a second coordinator would disconnect the first.
        let options =
            settings.build_options(&site.directory, format!("{}.{}", topics.0, claim.id()))?;
        let qos_0_filters =
            vec![topics.uplink_filter(), topics.downlink_filter(), claim_topic.clone()];
        subscriptions.push(claim_topic.clone());
        Ok(ClaimedSession {
            session: Session::start(Options { subscriptions, qos_0_filters, ..options })?,
            claim,
            claim_topic,
            incoming: VecDeque::new(),
            outgoing: Vec::new(),
            overflow: Discards::default(),
        })
    }

    async fn next_event(&mut self) -> Result<Event> {
        loop {
            if self.claim.is_serving()
                && let Some(event) = self.incoming.pop_front()
            {
                return Ok(event);
            }
            let deadline = self.claim.deadline();
            // An answer that has already arrived must be seen before the deadline.
            let event = tokio::select! {
                biased;
                event = self.session.next_event() => event,
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                    self.handle_deadline();
                    continue;
                }
            };
            match event {
                Event::Connected => {
                    self.claim.handle_connect();
                    self.publish_claim();
                }
                Event::Disconnected => {
                    self.claim.handle_disconnect();
                    return Ok(event);
                }
                Event::Message { topic, payload, retained } if topic == self.claim_topic => {
                    if !retained && self.claim.handle_message(&payload)? {
                        self.publish_claim();
                    }
                }
                _ if self.incoming.len() < MAX_DEFERRED_MESSAGES => self.incoming.push_back(event),
                _ => self.overflow.unread += 1,
            }
        }
    }

    fn handle_deadline(&mut self) {
        match self.claim.handle_deadline() {
            ClaimStep::Retry => {
                let topic = &self.claim_topic;
                warn!(
                    event = "claim_unconfirmed",
                    topic,
                    "the broker has not returned the claim on {topic}, so the fleet is not served; let this login read and write that topic"
                );
            }
            ClaimStep::Serve => {
                self.incoming.push_front(Event::Connected);
                for (topic, payload) in std::mem::take(&mut self.outgoing) {
                    self.session.publish(topic, payload);
                }
            }
            ClaimStep::Renew => {}
        }
        self.publish_claim();
    }

    fn publish_claim(&self) {
        self.session.publish(self.claim_topic.clone(), self.claim.encode());
    }

    fn publish(&mut self, topic: String, payload: Bytes) {
        if self.claim.is_serving() {
            self.session.publish(topic, payload);
        } else if self.outgoing.len() < MAX_DEFERRED_MESSAGES {
            self.outgoing.push((topic, payload));
        } else {
            self.overflow.unsent += 1;
        }
    }
}
