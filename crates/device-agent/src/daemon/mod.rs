//! The daemon: one event loop that drives the state machine, commits its store, and publishes.

mod drop_reporter;
mod sampler;

use std::collections::BTreeMap;
use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use reticent_edge::{Edge, Event};
use reticent_protocol::MIN_PING_INTERVAL;
use reticent_service::clock::Clock;
use reticent_service::mqtt::{self, Session};
use reticent_service::settings;
use reticent_service::systemd::{self, Watchdog};
use tracing::info;

use self::drop_reporter::DropReporter;
use self::sampler::Sampler;
use crate::data_quota::{DataQuota, QuotaLimit};
use crate::settings::Settings;
use crate::store::{Boot, SqliteStore};

/// The maximum time that new slices wait for a commit. It limits writes to SD cards, and bounds the
/// data loss on power failure.
const MAX_COMMIT_DELAY: Duration = Duration::from_secs(30);

pub struct Daemon {
    settings: Settings,
    clock: Clock,
    edge: Edge<SqliteStore>,
    session: Session,
    /// `None` unless the link is metered.
    data_quota: Option<DataQuota>,
    /// `None` until the period is known.
    sampler: Option<Sampler>,
    /// The messages to publish after the next commit.
    uplink: Vec<Bytes>,
    next_commit_at: Option<Duration>,
    drop_reporter: DropReporter,
    systemd_status: &'static str,
}

impl Daemon {
    pub fn start(settings: Settings) -> Result<Self> {
        let features = settings.feature_names()?;
        let (clock, boot) = (Clock::new(&settings.clock)?, Boot::read_current());
        let options = settings.build_mqtt_options()?;
        let mut store = SqliteStore::open(&settings.state_dir(), settings.storage)?;
        let has_rebooted = !store.replace_boot(boot);
        let mut usage = store.load_quota_usage().unwrap_or_default();
        if has_rebooted {
            usage.clear_update_time();
        }
        let data_quota = settings.link.budget.clone().map(|limit| DataQuota::new(limit, usage));
        let data_quota =
            data_quota.transpose().map_err(|error| settings::Error::new("link.budget", error))?;
        let meter = data_quota.as_ref().map(|quota| quota.meter().clone());
        let session = Session::start(mqtt::Options { meter, ..options })?;
        let broker = &settings.broker;
        info!(event = "started", features = features.len(), %broker, "started, with broker {broker}");
        let mut edge = Edge::new(features, store, fastrand::u64(..));
        if has_rebooted {
            edge.handle(clock.now(), Event::Rebooted);
        }
        edge.store().commit()?;
        Ok(Daemon {
            settings,
            clock,
            edge,
            session,
            data_quota,
            sampler: None,
            uplink: Vec::new(),
            next_commit_at: None,
            drop_reporter: DropReporter::default(),
            systemd_status: "",
        })
    }

    /// Runs until `shutdown_signal` completes or the store fails.
    pub async fn run(mut self, shutdown_signal: impl Future<Output = ()>) -> Result<()> {
        let mut shutdown_signal = pin!(shutdown_signal);
        let mut watchdog = Watchdog::from_environment();
        self.process_elapsed_rounds()?;
        systemd::notify_ready();
        loop {
            self.update_systemd_status();
            self.session.set_ping_interval(self.compute_ping_interval());
            let deadline = self.poll_timeout();
            tokio::select! {
                () = &mut shutdown_signal => return self.shut_down().await,
                () = watchdog.send_keepalive() => continue,
                () = collect_readings(&mut self.sampler) => {}
                () = self.clock.sleep_until(deadline) => {}
                event = self.session.next_event() => self.handle_mqtt_event(event),
            }
            self.process_elapsed_rounds()?;
            self.commit_and_publish()?;
        }
    }

    async fn shut_down(mut self) -> Result<()> {
        systemd::notify_stopping();
        self.process_elapsed_rounds()?;
        self.uplink.extend(self.edge.flush(self.clock.now()));
        self.next_commit_at = Some(Duration::ZERO);
        self.commit_and_publish()?;
        self.log_drops();
        self.session.close().await;
        if let Some(quota) = &mut self.data_quota {
            quota.update_usage(self.clock.now());
            self.edge.store().save_quota_usage(quota.usage());
            self.edge.store().commit()?;
            quota.log_usage();
        }
        info!(event = "stopped", "stopped");
        Ok(())
    }

    fn poll_timeout(&self) -> Option<Duration> {
        let round = self.sampler.as_ref().map(Sampler::poll_timeout);
        let hello =
            self.edge.poll_timeout().filter(|&due| self.can_tick(due.max(self.clock.now())));
        let quota = self.data_quota.as_ref().and_then(DataQuota::poll_timeout);
        [round, hello, quota, self.next_commit_at].into_iter().flatten().min()
    }

    /// Heartbeats replace pings while the coordinator has accepted this device.
    fn compute_ping_interval(&self) -> Duration {
        let timing = self.edge.timing().filter(|_| self.edge.is_accepted());
        let budget = self.settings.link.budget.as_ref();
        let interval = timing.map_or(MIN_PING_INTERVAL, |timing| timing.ping_interval());
        interval.max(budget.map_or_default(QuotaLimit::compute_ping_interval))
    }

    /// A tick must not close the frame of a round that still waits for its last readings.
    fn can_tick(&self, time: Duration) -> bool {
        self.sampler.as_ref().is_none_or(|sampler| sampler.has_closed_elapsed_rounds(time))
    }

    fn handle_mqtt_event(&mut self, event: mqtt::Event) {
        let event = match &event {
            mqtt::Event::Connected => Event::Connected,
            mqtt::Event::Disconnected => Event::Disconnected,
            mqtt::Event::Message { payload, .. } => Event::Message(payload),
        };
        self.handle_event(self.clock.now(), event);
    }

    fn handle_event(&mut self, now: Duration, event: Event) {
        self.uplink.extend(self.edge.handle(now, event));
        self.next_commit_at.get_or_insert(now + MAX_COMMIT_DELAY);
    }

    /// Passes the slices of the rounds that have ended to the state machine, and then a tick.
    fn process_elapsed_rounds(&mut self) -> Result<()> {
        let now = self.clock.now();
        if let Some(quota) = &mut self.data_quota {
            self.edge.set_throttle_level(quota.update_usage(now));
        }
        self.update_sampler(now)?;
        let slices = self.sampler.as_mut().map_or_default(|sampler| sampler.close_due_rounds(now));
        for (round, values) in slices {
            self.handle_event(now, Event::Slice(round, &values));
        }
        if self.can_tick(now) {
            let missing = self
                .sampler
                .as_ref()
                .map_or_default(|sampler| sampler.sources.list_missing_features());
            self.uplink.extend(self.edge.handle(now, Event::MissingFeatures(&missing)));
            self.uplink.extend(self.edge.handle(now, Event::Tick));
        }
        Ok(())
    }

    /// Starts the sampler once the timing is known, and synchronises it with the fleet clock.
    fn update_sampler(&mut self, now: Duration) -> Result<()> {
        let Some(timing) = self.edge.timing() else { return Ok(()) };
        let offset = self.edge.offset();
        let round = timing.round_at(offset.fleet_time(now)).max(self.edge.next_round());
        match &mut self.sampler {
            Some(sampler) => sampler.update_clock(timing, offset, round),
            None => {
                let clock = self.clock.clone();
                let mut sampler = Sampler::start(&self.settings, clock, timing, offset, round)?;
                sampler.sources.restore_field_states(&self.edge.store().load_field_states());
                self.sampler = Some(sampler);
            }
        }
        self.sampler.iter_mut().for_each(|sampler| sampler.update_clock_skew(&self.clock));
        Ok(())
    }

    fn commit_and_publish(&mut self) -> Result<()> {
        let (now, store) = (self.clock.now(), self.edge.store());
        let is_due = self.data_quota.as_mut().is_some_and(DataQuota::poll_commit)
            || self.next_commit_at.is_some_and(|deadline| deadline <= now);
        if is_due || store.needs_commit() {
            self.data_quota.iter().for_each(|quota| store.save_quota_usage(quota.usage()));
            self.sampler
                .iter()
                .for_each(|sampler| store.save_field_states(&sampler.sources.list_field_states()));
            store.commit()?;
            self.next_commit_at = None;
        }
        for message in self.uplink.drain(..) {
            self.session.publish(self.settings.uplink(), message);
        }
        if self.drop_reporter.is_due(now) {
            self.data_quota.iter().for_each(DataQuota::log_usage);
            self.log_drops();
        }
        Ok(())
    }

    fn log_drops(&mut self) {
        let mqtt::Discards { unsent, unacknowledged, unread, oversized } = self.session.discards();
        let mut totals = BTreeMap::from([
            ("unsent_messages", unsent),
            ("unacknowledged_messages", unacknowledged),
            ("unread_messages", unread),
            ("oversized_messages", oversized),
        ]);
        totals.extend(self.edge.drop_counts());
        totals.extend(self.edge.store().drop_counts());
        totals.extend(self.sampler.iter().flat_map(Sampler::count_drops));
        self.drop_reporter.log_totals(self.clock.now(), totals);
    }

    fn update_systemd_status(&mut self) {
        let status = match (self.edge.is_accepted(), self.edge.timing()) {
            (true, _) => "connected to the coordinator",
            (false, Some(_)) => "recording, and reconnecting to the coordinator",
            (false, None) => "waiting to be accepted by the coordinator",
        };
        if std::mem::replace(&mut self.systemd_status, status) != status {
            systemd::notify_status(status);
        }
    }
}

async fn collect_readings(sampler: &mut Option<Sampler>) {
    match sampler {
        Some(sampler) => sampler.collect_readings().await,
        None => pending().await,
    }
}
