//! The state machine, which sequences the components.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use reticent_protocol::{
    Chunk, Command, DeviceConfig, DownlinkMessage, Hello, InstanceId, ModelVersion, Round,
    RoundTiming, Rounds, UplinkMessage, decode, encode_uplink,
};
use tracing::{info, warn};

use crate::clock::{ClockSync, Offset, Renumbering, SyncOutcome, TimeReply};
use crate::connection::Connection;
use crate::event::{Event, ThrottleLevel};
use crate::outbox::Outbox;
use crate::reporting::{Context, Output, Reporting};
use crate::rewrite::{dequantise_frames, quantise_frame, renumber_rounds};
use crate::snapshot::{PersistentState, VersionedBranch};
use crate::store::Store;
use crate::weights::Weights;

/// The state machine of one device.
#[derive(Debug)]
pub struct Edge<S> {
    store: S,
    instance: InstanceId,
    /// The configured features. It is the same allocation as `accepted_features` if they are equal.
    features: Arc<[String]>,
    accepted_features: Arc<[String]>,
    missing_features: Vec<u32>,
    /// The last configuration received. It applies to `accepted_features`.
    config: Option<DeviceConfig>,
    rejection: Option<String>,
    throttle_level: ThrottleLevel,
    connection: Option<Connection>,
    clock: ClockSync,
    weights: Weights,
    reporting: Reporting,
    outbox: Outbox,
    /// The messages that the current event has produced.
    uplink: Vec<UplinkMessage>,
    drop_counts: BTreeMap<&'static str, u64>,
}

impl<S: Store> Edge<S> {
    /// Resumes from the contents of `store`. `seed` must differ between starts.
    ///
    /// If `features` differ from the stored ones, the store is unchanged until the coordinator
    /// accepts them, so a mistake in the settings deletes nothing.
    pub fn new(features: Vec<String>, store: S, seed: u64) -> Self {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let instance = InstanceId(rng.random());
        let state =
            store.load_state().filter(|state| state.config.is_some()).unwrap_or_else(|| {
                PersistentState { unsynced_range: Some(Default::default()), ..Default::default() }
            });
        let is_accepted = *state.features == *features;
        let unsynced_ranges = state.earlier_unsynced_ranges.into_iter().chain(state.unsynced_range);
        Edge {
            weights: Weights::new(features.len(), store.load_weights().filter(|_| is_accepted)),
            features: if is_accepted { state.features.clone() } else { features.into() },
            accepted_features: state.features,
            missing_features: Vec::new(),
            config: state.config.map(Into::into),
            rejection: state.rejection,
            throttle_level: ThrottleLevel::None,
            connection: None,
            clock: ClockSync::restore(state.offset, unsynced_ranges),
            reporting: Reporting::restore(state.send_policy, state.reporter, state.next_round, rng),
            outbox: Outbox::new(instance),
            uplink: Vec::new(),
            drop_counts: BTreeMap::new(),
            instance,
            store,
        }
    }

    /// Handles `event` at time `now` on the device clock, which must not step. Returns the messages
    /// to publish after the store has committed.
    pub fn handle(&mut self, now: Duration, event: Event) -> Vec<Bytes> {
        match event {
            Event::Rebooted => self.handle_reboot(now),
            Event::Connected => self.connection = Some(Connection::new(now)),
            Event::Disconnected => self.connection = None,
            Event::Message(payload) => self.handle_downlink(now, payload),
            Event::Slice(round, values) => self.handle_slice(round, values),
            Event::MissingFeatures(indices) if indices != self.missing_features => {
                self.missing_features = indices.to_vec();
                self.report_missing_features();
            }
            Event::MissingFeatures(_) => {}
            Event::Tick => {
                if let Some(timing) = self.timing() {
                    let round = timing.round_at(self.offset().fleet_time(now));
                    self.report(|reporting, context| reporting.close_rounds_before(context, round));
                }
            }
        }
        self.finish_event(now)
    }

    /// Enqueues the incomplete report before a shutdown. Returns messages as `handle` does.
    pub fn flush(&mut self, now: Duration) -> Vec<Bytes> {
        self.close_report_early();
        self.finish_event(now)
    }

    /// Sets the uplink throttle to `level`. Alarms are sent at every level.
    pub fn set_throttle_level(&mut self, level: ThrottleLevel) {
        self.throttle_level = level;
    }

    /// The fleet's timing, once a coordinator has accepted the configured features.
    pub fn timing(&self) -> Option<RoundTiming> {
        self.active_config().map(|config| config.timing)
    }

    /// The offset between the device clock and the fleet clock.
    pub fn offset(&self) -> Offset {
        self.clock.offset()
    }

    /// The first round for which a slice is accepted.
    pub fn next_round(&self) -> Round {
        self.reporting.next_round()
    }

    /// When a `Tick` is needed to send a hello. Otherwise one `Tick` after each round is enough.
    pub fn poll_timeout(&self) -> Option<Duration> {
        self.connection.as_ref()?.next_hello_at()
    }

    /// Whether the coordinator has accepted the device on the current connection.
    pub fn is_accepted(&self) -> bool {
        self.connection.as_ref().is_some_and(Connection::is_accepted)
    }

    /// The active weights.
    pub fn branch(&self) -> Option<&VersionedBranch> {
        self.weights.branch()
    }

    /// The number of items dropped in this run, by reason.
    pub fn drop_counts(&self) -> &BTreeMap<&'static str, u64> {
        &self.drop_counts
    }

    /// The store, which the host commits.
    pub fn store(&mut self) -> &mut S {
        &mut self.store
    }

    fn has_accepted_features(&self) -> bool {
        Arc::ptr_eq(&self.accepted_features, &self.features)
    }

    fn active_config(&self) -> Option<DeviceConfig> {
        self.config.filter(|_| self.has_accepted_features())
    }

    fn finish_event(&mut self, now: Duration) -> Vec<Bytes> {
        self.poll_uplink(now);
        let (offset, unsynced_ranges) = self.clock.snapshot();
        let (send_policy, reporter) = self.reporting.snapshot();
        let split = unsynced_ranges.split_last();
        self.store.save_state(PersistentState {
            features: self.accepted_features.clone(),
            rejection: self.rejection.clone(),
            config: self.config.map(Into::into),
            send_policy,
            reporter,
            offset,
            unsynced_range: split.map(|(last, _)| *last),
            earlier_unsynced_ranges: split.map_or_default(|(_, earlier)| earlier.to_vec()),
            next_round: self.next_round(),
        });
        encode_uplink(self.uplink.drain(..))
    }

    /// Appends the hello, the frames and the time request that are due to `uplink`.
    fn poll_uplink(&mut self, now: Duration) {
        if self.connection.as_mut().is_some_and(|connection| connection.poll_hello(now)) {
            self.clock.record_request(now);
            let (features, weights) = (self.features.to_vec(), self.weights.compute_fingerprint());
            let hello = Hello { instance: self.instance, features, weights, device_time: now };
            self.uplink.push(UplinkMessage::Hello(hello));
        }
        let Some(timing) = self.timing().filter(|_| self.is_accepted()) else {
            return self.outbox.defer_unsent();
        };
        let mut frames = self.outbox.poll_unsent(&self.store);
        let is_muted = self.throttle_level == ThrottleLevel::Reports;
        if !is_muted {
            frames.extend(self.outbox.poll_retransmissions(now, &timing, &self.store));
        }
        self.uplink.extend(frames.into_iter().map(UplinkMessage::Frame));
        // The request waits for another message, at the latest a heartbeat.
        if !is_muted && !self.uplink.is_empty() && self.clock.is_request_due(now) {
            self.clock.record_request(now);
            self.uplink.push(UplinkMessage::Clock { device_time: now });
        }
    }

    fn report_missing_features(&mut self) {
        if self.is_accepted() {
            self.uplink.push(UplinkMessage::MissingFeatures(self.missing_features.clone()));
        }
    }

    fn handle_reboot(&mut self, now: Duration) {
        let Some(DeviceConfig { timing, .. }) = self.config else { return };
        // The open report belongs to the previous boot, and must not be renumbered with this one.
        self.close_report_early();
        let next_sequence = self.store.outbox_range().end;
        let first_round = self.clock.handle_reboot(now, &timing, self.next_round(), next_sequence);
        self.reporting.set_next_round(first_round);
    }

    fn handle_downlink(&mut self, now: Duration, payload: &[u8]) {
        match decode::<DownlinkMessage>(payload) {
            Ok(commands) => commands.into_iter().for_each(|next| self.handle_command(now, next)),
            Err(error) => {
                warn!(event = "dropped", "skipped a message from the coordinator: {error}");
                self.record_drop("malformed_messages", 1);
            }
        }
    }

    fn handle_command(&mut self, now: Duration, command: Command) {
        match command {
            Command::Accept(config) => self.handle_accept(now, config),
            Command::Reject(reason) => {
                warn!(event = "refused", "the coordinator refused this device: {reason}");
                self.connection.iter_mut().for_each(|connection| connection.restart_handshake(now));
                self.rejection = Some(reason);
            }
            Command::RequestHello => {
                self.connection.iter_mut().for_each(|connection| connection.request_hello(now));
            }
            Command::Clock { request_time, fleet_time } => {
                self.handle_time(now, TimeReply { request_time, fleet_time, is_final: false });
            }
            Command::FinalClock { request_time, fleet_time } => {
                self.handle_time(now, TimeReply { request_time, fleet_time, is_final: true });
            }
            Command::Ack { instance, below } => {
                self.outbox.handle_ack(now, instance, below, &mut self.store);
            }
            Command::Recall(rounds) => self.handle_recall(rounds, false),
            Command::DeferredRecall(rounds) => self.handle_recall(rounds, true),
            Command::SetGate(parameters) => self.reporting.set_gate_parameters(parameters),
            Command::FlushThrough(round) if self.has_accepted_features() => {
                self.report(|reporting, context| reporting.request_flush(context, round));
            }
            Command::FlushThrough(_) => {}
            Command::Context(context) => self.weights.set_context(context),
            Command::Weights(chunk) => self.handle_chunk(now, chunk),
            Command::DiscardWeights { version, checksum } => {
                self.discard_weights(version, checksum);
            }
        }
    }

    /// Has no effect until the clock is synchronised, so the hello is retransmitted until then.
    fn handle_accept(&mut self, now: Duration, config: DeviceConfig) {
        let timing = config.timing;
        if !timing.is_valid() {
            warn!(event = "dropped", "skipped a configuration with invalid timing: {timing:?}");
            return self.record_drop("malformed_messages", 1);
        }
        if self.connection.is_none() || !self.clock.is_synchronized() {
            return;
        }
        match self.config.map(|previous| previous.timing) {
            _ if !self.has_accepted_features() => {
                self.clear_history("features_changed");
                self.store.save_weights(self.weights.branch());
                self.accepted_features = self.features.clone();
            }
            Some(old) if old.period != timing.period => self.clear_history("period_changed"),
            Some(old) if old.frame_rounds != timing.frame_rounds => self.close_report_early(),
            _ => {}
        }
        if self.next_round() == Round(0) {
            self.reporting.set_next_round(timing.round_at(self.offset().fleet_time(now)));
        }
        if !self.is_accepted() {
            info!(event = "joined", "the coordinator accepted this device");
        }
        self.connection.iter_mut().for_each(Connection::handle_accept);
        (self.config, self.rejection) = (Some(config), None);
        if !self.missing_features.is_empty() {
            self.report_missing_features();
        }
        self.reporting.handle_accept(self.throttle_level);
        self.outbox.retransmit_all(now, &self.store);
    }

    fn handle_time(&mut self, now: Duration, reply: TimeReply) {
        let timing = self.config.map(|config| config.timing);
        match self.clock.handle_reply(now, reply, timing, self.next_round()) {
            SyncOutcome::Ignored => {}
            SyncOutcome::Disputed(claim) => {
                self.connection.iter_mut().for_each(|connection| connection.restart_handshake(now));
                self.uplink.push(UplinkMessage::ClockClaim(claim));
            }
            SyncOutcome::Synchronized(Renumbering { shifts, next_round }) => {
                if !shifts.is_empty() {
                    self.close_report_early();
                    self.outbox.defer_unsent();
                }
                shifts.into_iter().for_each(|shift| renumber_rounds(&mut self.store, shift));
                self.reporting.set_next_round(next_round);
                if let Some(connection) = self.connection.as_mut().filter(|_| reply.is_final) {
                    *connection = Connection::new(now);
                }
            }
        }
    }

    /// Schedules a hello whenever the coordinator may be wrong about the active weights.
    fn handle_chunk(&mut self, now: Duration, chunk: Chunk) {
        let (version, total) = (chunk.version, chunk.total);
        let is_out_of_order = self.weights.is_out_of_order(&chunk);
        let must_announce = match self.weights.handle_chunk(chunk, &mut self.store) {
            Ok(received) => {
                self.uplink.push(UplinkMessage::Progress { version, received });
                is_out_of_order && received >= total
            }
            Err(error) => {
                warn!(event = "weights_refused", "refused model version {version}: {error}");
                self.record_drop("refused_weights", 1);
                true
            }
        };
        if let Some(connection) = self.connection.as_mut().filter(|_| must_announce) {
            connection.announce_weights(now);
        }
    }

    fn discard_weights(&mut self, version: ModelVersion, checksum: u32) {
        if self.weights.compute_fingerprint() != Some((version, checksum)) {
            return;
        }
        warn!(
            event = "weights_discarded",
            model_version = version.0,
            "deleted model version {version}, which the coordinator does not know"
        );
        self.close_report_early();
        self.outbox.defer_unsent();
        let dequantise = |weights| dequantise_frames(&mut self.store, weights);
        let lost_count = self.weights.branch().map_or(0, dequantise);
        self.record_drop("unusable_slices", lost_count);
        self.weights.delete_branch(&mut self.store);
    }

    fn handle_slice(&mut self, round: Round, values: &[f32]) {
        if self.active_config().is_none() {
            return;
        }
        let (next_round, expected, actual) = (self.next_round(), self.features.len(), values.len());
        if round < next_round || actual != expected {
            warn!(
                event = "dropped",
                round = round.0,
                "dropped slice: expected {expected} values for round {next_round} or later, got \
                 {actual} for round {round}"
            );
            return self.record_drop("unusable_slices", 1);
        }
        self.store.insert_slice(round, values);
        self.report(|reporting, context| {
            reporting.close_rounds_before(context, round);
            reporting.record_slice(context, round, values);
        });
    }

    fn handle_recall(&mut self, rounds: Rounds, is_deferred: bool) {
        if self.has_accepted_features() && self.clock.is_synchronized() {
            self.report(|reporting, context| reporting.handle_recall(context, rounds, is_deferred));
        }
    }

    fn close_report_early(&mut self) {
        self.report(|reporting, context| reporting.close_report_early(context));
    }

    /// Runs `action` under the last configuration, and enqueues the frames that it produces.
    fn report(&mut self, action: impl FnOnce(&mut Reporting, &mut Context<S>)) {
        let Some(config) = self.config else { return };
        let mut context = Context {
            config,
            throttle_level: self.throttle_level,
            feature_count: self.accepted_features.len(),
            weights: &mut self.weights,
            store: &self.store,
        };
        action(&mut self.reporting, &mut context);
        let Output { frames, throttled_count } = self.reporting.take_output();
        for mut body in frames {
            if let Some(weights) = self.weights.branch() {
                body.version = Some(weights.version);
                if config.compact {
                    quantise_frame(&mut body, weights);
                }
            }
            self.outbox.enqueue_frame(body, &mut self.store);
        }
        if throttled_count > 0 {
            self.record_drop("reports_over_budget", throttled_count);
        }
    }

    /// Deletes the history and the outbox, whose round numbers or features no longer apply.
    fn clear_history(&mut self, reason: &str) {
        let slices = self.store.clear_history();
        let frames = self.outbox.clear_frames(&mut self.store);
        self.reporting.clear_rounds();
        if slices + frames > 0 {
            warn!(
                event = "discarded",
                reason, slices, frames, "deleted {slices} slices and {frames} frames: {reason}"
            );
            self.record_drop("unusable_slices", slices);
            self.record_drop("unusable_frames", frames);
        }
    }

    fn record_drop(&mut self, reason: &'static str, count: u64) {
        *self.drop_counts.entry(reason).or_default() += count;
    }
}
