//! The event loop of one fleet, which connects its [`Host`] to the network.
//!
//! Each iteration handles one input and at most one batch of queued labels. It then commits, if any
//! output is due, and only after the commit publishes, responds and starts training. It yields after
//! each iteration, so that a busy fleet alternates with the others.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use futures_util::FutureExt;
use reticent_fusion::{Action, Event};
use reticent_protocol::{Name, Topics};
use reticent_service::{mqtt, systemd};
use tokio::sync::watch;
use tokio::task::{block_in_place, coop, yield_now};
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use super::committer::Committer;
use super::context::SiteContext;
use super::history_reader::HistoryReader;
use super::home_assistant::HomeAssistant;
use super::mqtt_status;
use super::outputs::OutputDiscards;
use super::pending_labels::{LabelSource, PendingLabels};
use super::reference::ReferenceSensor;
use super::training::{FleetTraining, TrainingEvent};
use super::transport::MqttTransport;
use crate::api::{
    self, ApiError, Backend, Command, FleetView, HistoryContext, HistoryQuery, LabelRequest,
    Request, RequestReceiver, Responder, dispatch, retry_while_locked,
};
use crate::host::Host;
use crate::site::Fleet;
use crate::storage::History;

/// The time between MQTT status messages. One follows the first commit in this range, or else causes
/// a commit at its end.
const STATUS_INTERVAL: Range<Duration> = Duration::from_secs(8)..Duration::from_secs(10);
/// How long one iteration keeps handling queued messages.
const MAX_DRAIN_DURATION: Duration = Duration::from_millis(10);
const MAX_COMMIT_DELAY: Duration = Duration::from_millis(10);

struct EventLoop<'a> {
    context: &'a SiteContext,
    fleet: Fleet,
    host: Host,
    transport: MqttTransport,
    is_broker_connected: bool,
    topics: Topics,
    home_assistant: Option<HomeAssistant>,
    output_discards: OutputDiscards,
    history_reader: HistoryReader,
    committer: Committer,
    training: FleetTraining,
    pending_labels: PendingLabels,
    /// The discard counts of `transport` that are already included in the drop counters.
    recorded_discards: BTreeMap<&'static str, u64>,
    /// Downlink messages are batched until this time, which bounds the fraction of time spent in
    /// commits regardless of the number of devices.
    next_commit_at: Instant,
    /// When the last status was published.
    status_time: Instant,
}

/// Awaits `future`, or returns `None` at once if its component is not configured.
async fn await_optional<T>(future: Option<impl Future<Output = T>>) -> Option<T> {
    Some(future?.await)
}

/// Serves the fleet `name` until `stop` is set.
pub async fn run_fleet(
    context: &SiteContext,
    name: &Name,
    requests: &mut RequestReceiver,
    mut stop: watch::Receiver<bool>,
) -> Result<()> {
    let mut fleet = tokio::select! {
        fleet = EventLoop::start(context, name) => Box::new(fleet?),
        _ = stop.wait_for(|&is_set| is_set).map(drop) => return Ok(()),
    };
    let clock = fleet.host.clock().clone();
    let mut reference = ReferenceSensor::start(&fleet.fleet, clock.clone())?;
    fleet.resume_fleet();

    while !*stop.borrow_and_update() {
        let home_assistant_event = fleet.home_assistant.as_mut().map(HomeAssistant::next_labels);
        let reference_label = reference.as_mut().map(ReferenceSensor::next_label);
        tokio::select! {
            Ok(()) = stop.changed() => {}
            event = fleet.transport.next_event() => fleet.drain_mqtt_events(event?).await?,
            Some((request, responder)) = requests.recv() => fleet.handle_request(request, responder).await?,
            event = fleet.training.next_event() => fleet.handle_training_event(event?).await?,
            () = clock.sleep_until(fleet.host.poll_timeout()) => fleet.host.handle_event(Event::Tick),
            Some(labels) = await_optional(home_assistant_event) => {
                fleet.submit_labels(LabelSource::HomeAssistant, labels.map_err(ApiError::from));
            }
            Some(label) = await_optional(reference_label) => {
                fleet.submit_labels(LabelSource::Reference, Ok(vec![label]));
            }
            Some(outcome) = fleet.pending_labels.next_outcome() => {
                outcome.report(&mut fleet.transport, &fleet.topics);
                fleet.report_label_outcomes();
            }
            () = sleep_until(fleet.status_time + STATUS_INTERVAL.end) => fleet.commit_and_dispatch().await?,
            () = fleet.committer.wait_until_flush_is_due() => fleet.commit_and_dispatch().await?,
            () = sleep_until(fleet.next_commit_at), if fleet.host.has_actions() => {}
            () = async {}, if fleet.host.has_queued_labels() => {}
            () = async {}, if fleet.host.may_have_stale_rollups() => fleet.host.rebuild_rollups(),
        }
        if fleet.host.has_queued_labels() {
            fleet.host.apply_queued_labels();
        }
        if fleet.is_commit_due() {
            fleet.commit_and_dispatch().await?;
        }
        fleet.training.manage_learner(&mut fleet.host, context.compute_learner_limit());
        yield_now().await;
    }
    fleet.shut_down().await
}

impl Backend for EventLoop<'_> {
    fn view(&mut self) -> FleetView<'_, impl History> {
        self.record_discards();
        FleetView { is_broker_connected: self.is_broker_connected, ..self.host.view() }
    }

    fn read_history(&mut self, query: HistoryQuery, responder: Responder) {
        let context = HistoryContext::new(&self.host.view());
        self.history_reader.spawn_query(query, context, responder);
    }

    fn execute(&mut self, command: Command, responder: Responder) {
        self.host.execute(command, responder);
    }
}

impl<'a> EventLoop<'a> {
    async fn start(context: &'a SiteContext, name: &Name) -> Result<Self> {
        // Messages are queued from here on, so those that arrive while the state opens are not lost.
        let topics = Topics(name.clone());
        let transport = MqttTransport::connect(context, &topics).await?;
        let recorded_discards = BTreeMap::from_iter(transport.count_discards(context, &topics));
        let _permit = context.open_permits.acquire().await?;
        let mut training = FleetTraining::new(context.training_pool.clone());
        let (fleet, mut host) = block_in_place(|| {
            retry_while_locked(|| context.lock.recover_fleet(name))?;
            context.ensure_free_memory()?;
            context.load_members(Some(name))?;
            let mut fleet = context.site.open_fleet(Some(name))?;
            fleet.plan.close_lead = context.sample_close_lead(fleet.plan.grace);
            retry_while_locked(|| Host::open(&fleet)).map(|host| (fleet, host))
        })?;
        if let Some(model) = host.fusion().find_model_to_republish() {
            host.install_model(model)?;
        }
        training.manage_learner(&mut host, context.compute_learner_limit());
        Ok(EventLoop {
            home_assistant: HomeAssistant::start(&context.site, &fleet)?,
            output_discards: context.outputs.attach_fleet(&mut host),
            is_broker_connected: false,
            committer: Committer::new(),
            pending_labels: PendingLabels::default(),
            recorded_discards,
            history_reader: context.history_pool.create_reader(&fleet),
            next_commit_at: Instant::now(),
            status_time: Instant::now(),
            context,
            fleet,
            host,
            transport,
            topics,
            training,
        })
    }

    /// Catches up with the time, and logs the fleet's state.
    fn resume_fleet(&mut self) {
        self.host.handle_event(Event::Tick);
        let status = api::build_status(&self.view()).status;
        if let Some(home_assistant) = &mut self.home_assistant {
            home_assistant.update_classes(&self.host.metadata().classes);
            home_assistant.update_devices(&status.devices);
        }
        info!(
            event = "started",
            model_version = status.model_version.map(|version| version.0),
            waiting_for = status.waiting_for,
            "the coordinator has started"
        );
        for alarm in status.unlearned_alarms {
            warn!(
                event = "alarm_unlearned",
                "the alarm {alarm:?} is not a class of the model and cannot trigger; label an example of it, or check its spelling in `alarms`"
            );
        }
    }

    async fn handle_request(&mut self, request: Request, responder: Responder) -> Result<()> {
        // The database is read on another connection, or by another process.
        if let Request::History(_) | Request::Command(Command::Flush) = request
            && self.committer.request_flush()
        {
            self.commit_and_dispatch().await?;
        }
        dispatch(self, request, responder);
        Ok(())
    }

    async fn handle_training_event(&mut self, event: TrainingEvent) -> Result<()> {
        match event {
            TrainingEvent::Loaded(learner) => self.host.restore_learner(*learner),
            TrainingEvent::Trained(job) => self.host.finish_training(*job),
        }
        self.commit_and_dispatch().await
    }

    async fn shut_down(mut self) -> Result<()> {
        self.committer.request_flush();
        self.commit_and_dispatch().await?;
        self.report_label_outcomes();
        if let Some(home_assistant) = self.home_assistant {
            home_assistant.close().await;
        }
        self.transport.close().await;
        block_in_place(|| drop(self.host));
        Ok(())
    }

    /// Reports every outcome that is ready. One per iteration would fall behind a client that resends
    /// its unacknowledged labels.
    fn report_label_outcomes(&mut self) {
        while let Some(Some(outcome)) =
            coop::unconstrained(self.pending_labels.next_outcome()).now_or_never()
        {
            outcome.report(&mut self.transport, &self.topics);
        }
    }

    /// Handles `first_event` and the events that are already queued, so that they share a commit.
    async fn drain_mqtt_events(&mut self, first_event: mqtt::Event) -> Result<()> {
        let deadline = Instant::now() + MAX_DRAIN_DURATION;
        self.handle_mqtt_event(first_event).await?;
        while Instant::now() < deadline
            && let Some(event) = coop::unconstrained(self.transport.next_event()).now_or_never()
        {
            self.handle_mqtt_event(event?).await?;
        }
        Ok(())
    }

    async fn handle_mqtt_event(&mut self, event: mqtt::Event) -> Result<()> {
        match event {
            // A retained message has an unknown age, and is delivered again at every start.
            mqtt::Event::Message { retained: true, .. } => {
                self.host.record_drops("retained message", 1);
            }
            mqtt::Event::Message { topic, payload, .. } => match self.topics.parse_uplink(&topic) {
                Some(device) => self.host.handle_event(Event::Message(&device, &payload)),
                None if topic == self.topics.labels() => self.handle_label_message(&payload),
                None => self.host.record_drops("unknown topic", 1),
            },
            mqtt::Event::Connected => {
                self.is_broker_connected = true;
                // Devices that stayed connected to the broker cannot detect the outage.
                self.host.request_hellos();
                self.commit_and_dispatch().await?;
                self.publish_status()?;
                self.publish_open_alerts()?;
            }
            mqtt::Event::Disconnected => self.is_broker_connected = false,
        }
        Ok(())
    }

    /// Submits each entry of `payload` separately, so that each is acknowledged with its own `id`.
    /// The size limits apply to the whole message.
    fn handle_label_message(&mut self, payload: &[u8]) {
        let requests = match api::parse_label_requests(payload) {
            Ok(requests) => requests,
            Err(error) => {
                return self.submit_labels(LabelSource::Mqtt { id: None }, Err(error.into()));
            }
        };
        let size_check = api::validate_label_size(&self.view(), &requests).map_err(ApiError::from);
        for request in requests {
            let source = LabelSource::Mqtt { id: request.id.clone() };
            self.submit_labels(source, size_check.clone().map(|()| vec![request]));
        }
    }

    fn submit_labels(
        &mut self,
        source: LabelSource,
        requests: Result<Vec<LabelRequest>, ApiError>,
    ) {
        let responder = self.pending_labels.register_request(source);
        match requests {
            Ok(requests) => self.execute(Command::Label(requests), responder),
            Err(error) => responder.send(Err(error)),
        }
    }

    /// Adds the new discards of `transport` and of the HTTP outputs to the fleet's drop counters.
    fn record_discards(&mut self) {
        self.output_discards.record_drops(&mut self.host);
        for (reason, total) in self.transport.count_discards(self.context, &self.topics) {
            let recorded = self.recorded_discards.insert(reason, total).unwrap_or(0);
            self.host.record_drops(&format!("MQTT message: {reason}"), total - recorded);
        }
    }

    /// Must follow a commit.
    fn publish_status(&mut self) -> Result<()> {
        self.status_time = Instant::now();
        let response = api::build_status(&self.view());
        if self.context.fleets.count_fleets() == 1 {
            systemd::notify_status(&match &response.status.waiting_for {
                Some(requirement) => format!("waiting for {requirement}"),
                None => "predicting".to_owned(),
            });
        }
        if let Some(home_assistant) = &mut self.home_assistant {
            home_assistant.update_devices(&response.status.devices);
        }
        self.transport
            .publish_retained(self.topics.status(), mqtt_status::encode_status(response)?);
        Ok(())
    }

    fn publish_open_alerts(&self) -> Result<()> {
        let mut alerts = self.host.fusion().list_open_alerts();
        alerts.iter_mut().for_each(|alert| self.host.metadata().set_alert_times(alert));
        self.transport.publish_retained(self.topics.alerts(), mqtt_status::encode_alerts(alerts)?);
        Ok(())
    }

    fn is_commit_due(&self) -> bool {
        self.host.has_urgent_output()
            || (self.host.has_actions() && Instant::now() >= self.next_commit_at)
    }

    async fn commit_and_dispatch(&mut self) -> Result<()> {
        let (start_time, mut latest_prediction) = (Instant::now(), None);
        let is_status_due = self.status_time.elapsed() >= STATUS_INTERVAL.start;
        if is_status_due {
            self.record_discards();
            self.host.update_trend();
        }
        let actions = self.committer.commit(self.context, &mut self.host).await?;
        self.next_commit_at = Instant::now() + (2 * start_time.elapsed()).min(MAX_COMMIT_DELAY);
        self.context.outputs.publish_committed(&mut self.host, &actions, &self.output_discards)?;
        if actions.iter().any(|action| matches!(action, Action::Alert(_))) {
            self.publish_open_alerts()?;
        }
        for action in actions {
            match action {
                Action::Send(device, message) => {
                    self.transport.publish(self.topics.downlink(&device), message);
                }
                Action::Train(job) => self.training.start_job(&self.host, job),
                Action::Alert(_) => {}
                Action::Publish(prediction) => {
                    let payload = serde_json::to_vec(&prediction)?;
                    self.transport.publish(self.topics.predictions(), payload);
                    latest_prediction = Some(prediction);
                }
            }
        }
        if let Some(home_assistant) = &mut self.home_assistant {
            home_assistant.update_classes(&self.host.metadata().classes);
            if let Some(prediction) = latest_prediction {
                home_assistant.publish_prediction(&prediction)?;
            }
        }
        if is_status_due { self.publish_status() } else { Ok(()) }
    }
}
