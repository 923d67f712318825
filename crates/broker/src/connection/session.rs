//! The MQTT session of one connection: subscriptions, acknowledgements and keep-alive.

use std::collections::{HashMap, HashSet};
use std::iter;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use reticent_service::queue;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::warn;

use super::client::{Authorization, Client};
use super::disconnect::DisconnectReason;
use super::inflight::{InflightWindow, MAX_INFLIGHT_BYTES};
use super::rate_limiter::RateLimiter;
use crate::codec::{ClientPacket, DecodeError, ReasonCode, ServerPacket, SubscribeRequest};
use crate::discards::DiscardReason;
use crate::dispatcher::DispatcherHandle;
use crate::error::Error;
use crate::limits::{MAX_BACKLOG_BYTES, MAX_SUBSCRIPTIONS};
use crate::message::{Delivery, Message, QoS};
use crate::state::BrokerState;
use crate::stream::{PacketStream, Progress};
use crate::subscription::{RetainHandling, Subscriber, Subscription};
use crate::topic;

/// The budget of one client in the dispatcher's queue. Beyond it, TCP flow control applies.
const MAX_UNROUTED_BYTES: u32 = 64 << 10;
/// The time to flush the last packets to a client that the broker disconnects.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Session<'a> {
    state: &'a BrokerState,
    client: &'a Client,
    stream: PacketStream,
    dispatcher: DispatcherHandle,
    rate_limiter: RateLimiter,
    /// Keyed by the filter that the client requested.
    subscriptions: HashMap<String, Arc<Subscription>>,
    subscriber: Arc<Subscriber>,
    backlog: queue::Receiver<Delivery>,
    inflight: InflightWindow,
    /// The packet ids of QoS 2 messages that were published and await their PUBREL.
    unreleased_ids: HashSet<u16>,
}

impl<'a> Session<'a> {
    pub fn new(
        state: &'a BrokerState,
        stream: PacketStream,
        client: &'a Client,
        connection_id: u64,
    ) -> Self {
        let (sender, backlog) = queue::bounded(MAX_BACKLOG_BYTES);
        let (principal, connection_id) = (Some(client.principal().into()), Some(connection_id));
        Self {
            state,
            client,
            stream,
            dispatcher: state.dispatcher.with_budget(MAX_UNROUTED_BYTES),
            rate_limiter: RateLimiter::new(state.limits.messages_per_second, Instant::now()),
            subscriptions: HashMap::new(),
            subscriber: Arc::new(Subscriber { principal, connection_id, sender }),
            backlog,
            inflight: InflightWindow::new(client.connect.receive_maximum),
            unreleased_ids: HashSet::new(),
        }
    }

    /// Exchanges packets until the connection must end.
    pub async fn run(&mut self) -> Result<!, DisconnectReason> {
        let idle_timeout = self.client.connect.keep_alive * 3 / 2;
        let mut idle_timer = pin!(sleep(idle_timeout));
        let mut broker_stop = pin!(self.state.dispatcher.wait_until_stopped());
        let mut is_stopping = false;
        // A client need not wait for its CONNACK, so packets may have arrived with the CONNECT.
        let mut has_input = true;
        loop {
            if has_input {
                self.handle_buffered_packets().await?;
                idle_timer.as_mut().reset(Instant::now() + idle_timeout);
            }
            while self.can_deliver()
                && let Some(delivery) = self.backlog.try_recv()
            {
                self.deliver(&delivery);
            }
            if self.backlog.is_finished() && self.inflight.is_empty() && self.stream.is_flushed() {
                return Err(Error::RouterStopped.into());
            }
            let resume_at = self.rate_limiter.compute_resume_time(Instant::now());
            // Reading stops when the client does not read its acknowledgements.
            let max_unwritten_bytes = 2 * MAX_INFLIGHT_BYTES + self.state.limits.packet_bytes;
            let may_read =
                resume_at.is_none() && self.stream.unwritten_bytes() <= max_unwritten_bytes;
            let may_deliver = self.can_deliver() && !self.backlog.is_finished();
            has_input = tokio::select! {
                progress = self.stream.transfer(may_read) => progress? == Progress::Read,
                Some(()) = OptionFuture::from(resume_at.map(sleep_until)) => true,
                delivery = self.backlog.recv(), if may_deliver => {
                    delivery.inspect(|delivery| self.deliver(delivery));
                    false
                }
                () = &mut idle_timer, if !idle_timeout.is_zero() => {
                    return Err(DisconnectReason::KeepAliveTimeout);
                }
                () = &mut broker_stop, if !is_stopping => {
                    is_stopping = true;
                    self.backlog.close();
                    false
                }
            };
        }
    }

    /// Publishes the will if `reason` calls for it, counts undelivered messages, and closes the
    /// stream.
    pub async fn close(mut self, reason: DisconnectReason) {
        self.subscriptions.clear();
        self.backlog.close();
        let queued_count = iter::from_fn(|| self.backlog.try_recv()).count();
        let undelivered_count = queued_count + self.inflight.len();
        self.state.discards.count(DiscardReason::SubscriberDisconnected, undelivered_count);
        if let Some(will) = self.client.connect.will.clone()
            && reason.publishes_will()
        {
            let will = Message { published_at: std::time::Instant::now(), ..will };
            _ = self.dispatcher.publish(will).await;
        }
        if let Some(code) = reason.reason_code() {
            self.stream.queue_packet(&ServerPacket::Disconnect(code));
            _ = timeout(CLOSE_TIMEOUT, self.stream.close()).await;
        }
    }

    fn can_deliver(&self) -> bool {
        self.inflight.is_open() && self.stream.unwritten_bytes() < MAX_INFLIGHT_BYTES
    }

    fn deliver(&mut self, delivery: &Delivery) {
        let Delivery { message, qos, .. } = delivery;
        if message.is_expired() {
            return self.state.discards.count(DiscardReason::Expired, 1);
        }
        let packet_id = (*qos > QoS::AtMostOnce).then(|| self.inflight.insert(message.size()));
        let packet = ServerPacket::Publish { delivery, packet_id };
        if !self.stream.try_queue_packet(&packet, self.client.connect.max_packet_bytes) {
            packet_id.inspect(|&packet_id| _ = self.inflight.remove(packet_id));
            self.report_discard(DiscardReason::Oversized, Some(&message.topic));
        }
    }

    /// Handles the packets in the read buffer, as far as the rate limit allows.
    async fn handle_buffered_packets(&mut self) -> Result<(), DisconnectReason> {
        loop {
            let now = Instant::now();
            if self.rate_limiter.compute_resume_time(now).is_some() {
                self.log_throttling();
                return Ok(());
            }
            let packet = match self.stream.decode_packet(self.state.limits.packet_bytes) {
                Err(DecodeError::TooLarge { .. }) => {
                    self.report_discard(DiscardReason::Oversized, None);
                    return Err(DisconnectReason::MessageRefused(DiscardReason::Oversized));
                }
                result => result?,
            };
            let Some(packet) = packet else { return Ok(()) };
            // The rate of PUBACKs is set by the broker's deliveries, not by the client.
            if !matches!(packet, ClientPacket::PubAck { .. }) {
                self.rate_limiter.record_packet(now);
            }
            if let Some(reply) = self.handle_packet(packet).await? {
                self.stream.queue_packet(&reply);
            }
        }
    }

    /// Returns the reply to `packet`.
    async fn handle_packet(
        &mut self,
        packet: ClientPacket,
    ) -> Result<Option<ServerPacket<'static>>, DisconnectReason> {
        Ok(Some(match packet {
            ClientPacket::Connect(_) => unreachable!("the decoder rejects a second CONNECT"),
            ClientPacket::Publish { message, packet_id } => {
                return self.handle_publish(message, packet_id).await;
            }
            ClientPacket::PubAck { packet_id } => {
                let was_inflight = self.inflight.remove(packet_id);
                return was_inflight
                    .then_some(None)
                    .ok_or(DisconnectReason::UnexpectedAck(packet_id));
            }
            ClientPacket::PubRel { packet_id } => {
                self.unreleased_ids.remove(&packet_id);
                ServerPacket::PubComp { packet_id }
            }
            ClientPacket::Subscribe { packet_id, requests } => {
                let mut codes = Vec::new();
                for request in requests {
                    codes.push(self.subscribe(request).await?);
                }
                ServerPacket::SubAck { packet_id, codes }
            }
            ClientPacket::Unsubscribe { packet_id, filters } => {
                let codes = filters.iter().map(|filter| match self.subscriptions.remove(filter) {
                    Some(_) => ReasonCode::Success,
                    None => ReasonCode::NoSubscriptionExisted,
                });
                ServerPacket::UnsubAck { packet_id, codes: codes.collect() }
            }
            ClientPacket::PingReq => ServerPacket::PingResp,
            ClientPacket::Disconnect { publishes_will } => {
                return Err(DisconnectReason::Graceful { publishes_will });
            }
        }))
    }

    async fn handle_publish(
        &mut self,
        mut message: Message,
        packet_id: Option<u16>,
    ) -> Result<Option<ServerPacket<'static>>, DisconnectReason> {
        let is_exactly_once = message.qos == QoS::ExactlyOnce;
        let code = match self.client.authorize_topic(&message.topic) {
            Authorization::Publish => {
                let is_duplicate =
                    is_exactly_once && packet_id.is_some_and(|id| !self.unreleased_ids.insert(id));
                if !is_duplicate {
                    message.connection_id = self.subscriber.connection_id;
                    self.dispatcher.publish(message).await?;
                }
                ReasonCode::Success
            }
            Authorization::Ignore => ReasonCode::Success,
            Authorization::Discard => {
                self.report_discard(DiscardReason::Forbidden, Some(&message.topic));
                ReasonCode::NotAuthorized
            }
            Authorization::Disconnect(reason) => {
                self.report_discard(reason, Some(topic::truncate_name(&message.topic)));
                return Err(DisconnectReason::MessageRefused(reason));
            }
        };
        Ok(packet_id.map(|packet_id| match is_exactly_once {
            true => ServerPacket::PubRec { packet_id, code },
            false => ServerPacket::PubAck { packet_id, code },
        }))
    }

    async fn subscribe(&mut self, request: SubscribeRequest) -> Result<ReasonCode, Error> {
        let SubscribeRequest { filter, mut options } = request;
        options.max_qos = options.max_qos.min(QoS::AtLeastOnce);
        // A bridge forwards in both directions, and would otherwise loop its own messages.
        options.no_local |= self.client.connect.is_bridge;
        options.retain_as_published |= self.client.connect.is_bridge;
        let subscription = Arc::new(Subscription { subscriber: self.subscriber.clone(), options });

        let is_new = !self.subscriptions.contains_key(&filter);
        let sends_retained = match options.retain_handling {
            RetainHandling::Always => true,
            RetainHandling::IfNew => is_new,
            RetainHandling::Never => false,
        };
        let permitted_filters = self.client.permissions.restrict_filter(&filter);
        let (code, cause) = if !topic::is_allowed_name(&filter) {
            (ReasonCode::TopicFilterInvalid, "the filter is reserved or too long")
        } else if permitted_filters.is_empty() {
            (ReasonCode::NotAuthorized, "the client may not read any matching topic")
        } else if is_new && self.subscriptions.len() >= MAX_SUBSCRIPTIONS {
            (ReasonCode::QuotaExceeded, "the client has too many subscriptions")
        } else if !self
            .dispatcher
            .subscribe(permitted_filters, &subscription, sends_retained)
            .await?
        {
            (ReasonCode::QuotaExceeded, "the broker has too many filters")
        } else {
            self.subscriptions.insert(filter, subscription);
            let is_qos_0 = options.max_qos == QoS::AtMostOnce;
            return Ok(if is_qos_0 { ReasonCode::Success } else { ReasonCode::GrantedQoS1 });
        };
        let (principal, filter) = (self.client.principal(), topic::truncate_name(&filter));
        warn!(
            event = "subscription_refused",
            principal,
            filter,
            "refused the subscription of {principal} to {filter:?}: {cause}; check the client"
        );
        Ok(code)
    }

    fn report_discard(&self, reason: DiscardReason, topic: Option<&str>) {
        self.state.discards.report(reason, Some(self.client.principal()), topic);
    }

    fn log_throttling(&self) {
        let (principal, limit) = (self.client.principal(), self.state.limits.messages_per_second);
        warn!(
            event = "client_throttled",
            principal,
            limit,
            "throttling {principal} to {limit} packets per second; make it send less, or raise \
             `mqtt.limits.messages_per_second`"
        );
    }
}
