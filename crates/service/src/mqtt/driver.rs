//! The task behind a session. It connects, subscribes, exchanges messages and reconnects.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use rumqttc::QoS::{self, AtLeastOnce};
use rumqttc::{
    Connect, ConnectReturnCode, LastWill, Packet, PubAck, Publish, SubAck, Subscribe,
    SubscribeFilter, SubscribeReasonCode,
};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_rustls::TlsConnector;
use tracing::{error, info, warn};

use super::connection::{Connection, InflightMessage};
use super::discards::DiscardCounters;
use super::error::ConnectionError;
use super::message::{Event, OutgoingMessage, packet_size};
use super::meter::Meter;
use super::options::Options;
use super::reconnect::{LikelyCause, ReconnectPolicy};
use super::transport::Transport;
use crate::{queue, settings};

/// Queue capacity reserved for `Connected` and `Disconnected`, which must never be dropped.
const STATE_EVENT_BYTES: u32 = 16 << 10;

pub struct Driver {
    options: Options,
    tls: Option<TlsConnector>,
    outgoing: queue::Receiver<OutgoingMessage>,
    message_events: queue::Sender<Event>,
    state_events: queue::Sender<Event>,
    counters: Arc<DiscardCounters>,
    ping_interval: watch::Receiver<Duration>,
}

impl Driver {
    pub fn new(
        options: Options,
        outgoing: queue::Receiver<OutgoingMessage>,
        message_events: queue::Sender<Event>,
        counters: Arc<DiscardCounters>,
        ping_interval: watch::Receiver<Duration>,
    ) -> Result<Self, settings::Error> {
        let mut filters = options.subscriptions.iter();
        if let Some(filter) = filters.find(|filter| !rumqttc::valid_filter(filter)) {
            let message = "invalid topic filter: `+` must be a whole level, and `#` the last level";
            return Err(settings::Error::new(format_args!("`{filter}`"), message));
        }
        let tls = options.build_tls_connector()?;
        let state_events = message_events.with_budget(STATE_EVENT_BYTES);
        Ok(Self { options, tls, outgoing, message_events, state_events, counters, ping_interval })
    }

    /// Runs until the session is closed, which closes both `outgoing` and `close_receiver`.
    pub async fn run(mut self, mut close_receiver: oneshot::Receiver<()>) {
        let (mut policy, mut delay) = (ReconnectPolicy::default(), None);
        loop {
            let ready_to_connect = async {
                if let Some(delay) = delay {
                    sleep(delay).await;
                }
                if let Some(meter) = &self.options.meter {
                    meter.wait_for_budget().await;
                }
            };
            tokio::select! {
                biased;
                () = ready_to_connect => {}
                _ = &mut close_receiver => return,
            }
            let mut connection = Connection::new();
            let result = self.run_connection(&mut connection, policy.diagnosis_duration()).await;
            let Err(error) = result else { return };

            let was_established = connection.established_at.is_some();
            let likely_cause = policy.record_disconnect(&connection, &error);
            log_disconnect(&self.options, &error, was_established, likely_cause);
            delay = Some(policy.compute_delay());
            if was_established {
                self.counters.unacknowledged.fetch_add(connection.inflight.len() as u64, Relaxed);
                self.send_state_event(Event::Disconnected).await;
            }
        }
    }

    /// Returns `Ok` only when the session is closed and the broker has read every message. For the
    /// first `diagnosis_duration`, every message is published at QoS 1.
    async fn run_connection(
        &mut self,
        connection: &mut Connection,
        diagnosis_duration: Duration,
    ) -> Result<(), ConnectionError> {
        let Options { address, meter, keep_alive, .. } = self.options.clone();
        let mut transport = Transport::open(&address, self.tls.as_ref(), meter.as_ref()).await?;
        transport.send(Packet::Connect(build_connect_packet(&self.options))).await?;
        // The timeout for the CONNACK starts now.
        *connection = Connection::new();
        let diagnosis_end = Instant::now() + diagnosis_duration;
        while !meter.as_ref().is_some_and(Meter::is_exhausted) {
            let is_closing = self.outgoing.is_finished();
            let awaits_puback = !connection.inflight.is_empty();
            let awaits_response = connection.keep_alive.awaits_response();
            let ping_interval = keep_alive.min(*self.ping_interval.borrow());
            let mut deadline = connection.keep_alive.compute_deadline(ping_interval, awaits_puback);
            if is_closing && !awaits_puback && !awaits_response {
                if !connection.has_unconfirmed_messages {
                    return transport.send(Packet::Disconnect).await;
                }
                deadline = Instant::now();
            }
            let packet = tokio::select! {
                packet = transport.receive() => self.handle_packet(connection, packet?).await?,
                message = self.outgoing.recv(), if !is_closing && connection.can_send() => {
                    let is_diagnosing = Instant::now() < diagnosis_end;
                    message.and_then(|message| {
                        self.build_publish_packet(connection, message, is_diagnosing)
                    })
                }
                Ok(()) = self.ping_interval.changed() => None,
                () = sleep_until(deadline) => {
                    if awaits_response {
                        return Err(ConnectionError::Timeout);
                    }
                    connection.keep_alive.record_ping(Instant::now());
                    connection.has_unconfirmed_messages = false;
                    Some(Packet::PingReq)
                }
            };
            if let Some(packet) = packet {
                transport.send(packet).await?;
                connection.keep_alive.record_sent(Instant::now());
            }
        }
        Err(ConnectionError::BudgetExhausted)
    }

    /// Handles a `packet` from the broker, and returns the reply to send.
    async fn handle_packet(
        &self,
        connection: &mut Connection,
        packet: Packet,
    ) -> Result<Option<Packet>, ConnectionError> {
        connection.keep_alive.record_received(Instant::now());
        match packet {
            Packet::Publish(publish) => {
                let ack = (publish.qos == AtLeastOnce).then(|| PubAck::new(publish.pkid));
                self.handle_publish(publish);
                return Ok(ack.map(Packet::PubAck));
            }
            Packet::ConnAck(ack) if ack.code != ConnectReturnCode::Success => {
                return Err(ConnectionError::Refused(ack.code));
            }
            Packet::ConnAck(_) if !self.options.subscriptions.is_empty() => {
                let paths = self.options.subscriptions.iter();
                let filters = paths
                    .map(|path| SubscribeFilter::new(path.clone(), self.options.select_qos(path)))
                    .collect();
                let pkid = connection.next_packet_id();
                return Ok(Some(Packet::Subscribe(Subscribe { pkid, filters })));
            }
            Packet::ConnAck(_) => self.mark_established(connection).await,
            Packet::SubAck(ack) => {
                self.log_refused_subscriptions(&ack);
                // A broker cluster that has just lost a node refuses subscriptions temporarily.
                if self.options.requires_all_subscriptions
                    && ack.return_codes.contains(&SubscribeReasonCode::Failure)
                {
                    return Err(ConnectionError::SubscriptionRefused);
                }
                self.mark_established(connection).await;
            }
            Packet::PubAck(_) => connection.acknowledge_oldest(),
            Packet::PingResp => connection.keep_alive.record_response(),
            _ => {}
        }
        Ok(None)
    }

    fn build_publish_packet(
        &self,
        connection: &mut Connection,
        OutgoingMessage { topic, payload, retained }: OutgoingMessage,
        is_diagnosing: bool,
    ) -> Option<Packet> {
        if !rumqttc::valid_topic(&topic) {
            self.counters.unsent.fetch_add(1, Relaxed);
            error!(
                event = "mqtt_topic_invalid",
                topic, "cannot publish to {topic:?}; remove the wildcards `+` and `#`"
            );
            return None;
        }
        let qos = if is_diagnosing { AtLeastOnce } else { self.options.select_qos(&topic) };
        let mut publish = Publish { retain: retained, ..Publish::from_bytes(topic, qos, payload) };
        if qos == QoS::AtMostOnce {
            connection.has_unconfirmed_messages = true;
        } else {
            let bytes = packet_size(&publish.topic, &publish.payload);
            connection.inflight.push_back(InflightMessage { topic: publish.topic.clone(), bytes });
            publish.pkid = connection.next_packet_id();
        }
        Some(Packet::Publish(publish))
    }

    fn handle_publish(&self, Publish { topic, payload, retain, .. }: Publish) {
        let size = packet_size(&topic, &payload);
        if size > self.options.max_packet_bytes {
            return self.counters.report_oversized(&topic, size, self.options.max_packet_bytes);
        }
        // Copied, because a small payload would keep the whole read buffer allocated.
        let payload = Bytes::copy_from_slice(&payload);
        let event = Event::Message { topic, payload, retained: retain };
        if self.message_events.try_send(event, size) == Err(queue::Error::Full) {
            self.counters.unread.fetch_add(1, Relaxed);
            warn!(
                event = "mqtt_receive_queue_full",
                "dropped a message from {} because the receive queue is full; check the CPU load",
                self.options.address
            );
        }
    }

    async fn mark_established(&self, connection: &mut Connection) {
        connection.established_at = Some(Instant::now());
        connection.keep_alive.record_response();
        let broker = &self.options.address;
        info!(event = "mqtt_connected", %broker, "connected to {broker}");
        self.send_state_event(Event::Connected).await;
    }

    async fn send_state_event(&self, event: Event) {
        // This fails only if the session has been dropped.
        _ = self.state_events.send(event, 0).await;
    }

    fn log_refused_subscriptions(&self, ack: &SubAck) {
        let broker = &self.options.address;
        for (filter, code) in self.options.subscriptions.iter().zip(&ack.return_codes) {
            if *code == SubscribeReasonCode::Failure {
                error!(
                    event = "mqtt_subscription_refused",
                    %broker,
                    filter,
                    "{broker} refused the subscription to {filter:?}; allow this login to read it"
                );
            }
        }
    }
}

fn build_connect_packet(options: &Options) -> Connect {
    let login = options.login.as_ref();
    let will = options.will.clone();
    Connect {
        keep_alive: options.keep_alive.as_secs().clamp(1, u16::MAX.into()) as u16,
        login: login.map(|login| rumqttc::Login::new(&login.username, login.password.expose())),
        last_will: will
            .map(|will| LastWill::new(will.topic, will.payload, AtLeastOnce, will.retained)),
        ..Connect::new(&options.client_id)
    }
}

fn log_disconnect(
    options: &Options,
    error: &ConnectionError,
    was_established: bool,
    likely_cause: Option<LikelyCause>,
) {
    use ConnectReturnCode::{BadUserNamePassword, NotAuthorized};
    let Options { address: broker, client_id, login, .. } = options;
    let username = login.as_ref().map(|login| login.username.as_str());
    match (error, likely_cause) {
        (ConnectionError::Refused(BadUserNamePassword | NotAuthorized), _) => error!(
            event = "mqtt_login_refused",
            %broker,
            username,
            "{broker} refused the login of {}; check the username and token, or enroll again",
            username.unwrap_or("an anonymous client")
        ),
        (ConnectionError::BudgetExhausted, _) => warn!(
            event = "link_budget_spent",
            "disconnected from {broker} until the link budget refills; if this repeats, raise \
             `link.budget`"
        ),
        (ConnectionError::Tls(_), _) => {
            error!(event = "mqtt_tls_failed", %broker, %error, "TLS with {broker} failed: {error}");
        }
        _ if !was_established => warn!(
            event = "mqtt_unreachable",
            %broker,
            %error,
            "cannot connect to {broker}: {error}; retrying; check the address and that the broker \
             is running"
        ),
        (_, Some(LikelyCause::RejectedMessage { message, max_acknowledged_bytes })) => {
            let InflightMessage { topic, bytes } = message;
            error!(
                event = "mqtt_message_rejected",
                %broker,
                topic,
                bytes,
                "{broker} repeatedly closes the connection instead of acknowledging a message of \
                 {bytes} bytes on {topic:?}, and has acknowledged at most {max_acknowledged_bytes} \
                 bytes; raise its packet size limit, and check that this login may publish there"
            );
        }
        (_, Some(LikelyCause::DuplicateClientId)) => error!(
            event = "mqtt_client_id_clash",
            %broker,
            client_id,
            "{broker} repeatedly closes the connection, probably because another client has the id \
             {client_id:?}, as after cloning an SD card; give each its own name, or see the \
             broker's log"
        ),
        (_, None) => warn!(
            event = "mqtt_disconnected",
            %broker,
            %error,
            "disconnected from {broker}: {error}; reconnecting"
        ),
    }
}
