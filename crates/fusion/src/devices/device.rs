//! The coordinator's state for one device.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use reticent_model::{Branch, DeviceId, Evidence, Model};
use reticent_protocol::{
    Command, DownlinkMessage, GateParameters, Hello, MessageSize, ModelVersion, Name, Round,
    RoundTiming, Slice, Traffic, encode,
};
use tracing::{info, warn};

use crate::attribution::DeviceValue;
use crate::devices::health::{Fault, Health};
use crate::devices::pending_recalls::PendingRecalls;
use crate::devices::session::DeviceSession;
use crate::devices::weight_sync::WeightSync;
use crate::gate_controller::GateUsage;
use crate::plan::{Plan, SliceReason};
use crate::snapshot::v1::{DeviceRecord, ProfileRecord};
use crate::status::DeviceStatus;

/// The approximate size of a frame without its slices.
const FRAME_HEADER_BYTES: usize = 20;

/// One device of the fleet.
#[derive(Debug)]
pub struct Device {
    /// The device's name.
    pub name: Name,
    /// The names of its features, in slice order.
    pub features: Vec<String>,
    /// Whether it has been revoked. It keeps its id and its branch of the model.
    pub retired: bool,
    /// The number of closed rounds in which it was present.
    pub rounds: u64,
    /// The number of slices received from it, by reason.
    pub slice_counts: BTreeMap<SliceReason, u64>,
    /// The bytes of its messages in both directions.
    pub traffic: Traffic,
    pub(super) recalls: PendingRecalls,
    pub(super) gate_usage: GateUsage,
    pub(super) weights: WeightSync,
    pub(super) session: Option<DeviceSession>,
    pub(super) health: Health,
    /// The fault for which its readings are excluded.
    fault: Option<Fault>,
    /// Whether its absence has been logged.
    is_lost: bool,
}

/// The purpose for which a device's evidence is filtered.
#[derive(Clone, Copy)]
pub enum EvidenceUse<'a> {
    Prediction,
    Training {
        round: Round,
        model: Option<&'a Model>,
        /// Whether a saturated slice of the device may be a real reading: it continues the
        /// previous one, or the device has no example of the round's class yet.
        is_plausible: &'a dyn Fn(DeviceId) -> bool,
    },
}

impl Device {
    pub(crate) fn new(name: Name, features: Vec<String>) -> Self {
        Self::restore(DeviceRecord::new(name), ProfileRecord(features, BTreeMap::new()))
    }

    pub(crate) fn restore(record: DeviceRecord, profile: ProfileRecord) -> Self {
        let ProfileRecord(features, quantisers) = profile;
        Device {
            name: record.name,
            features,
            retired: record.is_retired,
            rounds: record.round_count,
            slice_counts: record.slice_counts,
            traffic: record.traffic,
            recalls: record.recalls,
            gate_usage: record.gate_usage,
            weights: WeightSync::restore(record.weights, quantisers),
            session: None,
            health: record.health,
            fault: record.fault,
            is_lost: false,
        }
    }

    pub(super) fn snapshot(&self) -> DeviceRecord {
        DeviceRecord {
            name: self.name.clone(),
            is_retired: self.retired,
            round_count: self.rounds,
            slice_counts: self.slice_counts.clone(),
            traffic: self.traffic,
            recalls: self.recalls.clone(),
            gate_usage: self.gate_usage,
            weights: self.weights.snapshot(),
            health: self.health.clone(),
            fault: self.fault,
        }
    }

    pub(super) fn snapshot_profile(&self) -> ProfileRecord {
        ProfileRecord(self.features.clone(), self.weights.quantisers().clone())
    }

    pub(crate) fn fault(&self) -> Option<Fault> {
        self.fault
    }

    pub(crate) fn latest_slice(&self) -> Option<&Arc<[f32]>> {
        self.health.latest_slice()
    }

    /// Whether it has connected since the coordinator started.
    pub(crate) fn has_session(&self) -> bool {
        self.session.is_some()
    }

    pub(crate) fn is_present(&self, timing: &RoundTiming, now: Duration) -> bool {
        self.session.as_ref().is_some_and(|session| session.is_present(timing, now))
    }

    /// Whether `evidence` from this device, whose id is `id`, may be used for `purpose`.
    pub(super) fn is_usable(
        &self,
        id: DeviceId,
        evidence: &Evidence,
        purpose: EvidenceUse,
    ) -> bool {
        let EvidenceUse::Training { round, model, is_plausible } = purpose else {
            return self.fault.is_none();
        };
        let branch = model.and_then(|model| model.find_branch(id));
        let is_garbage = match branch.zip(evidence.slice.as_ref()) {
            Some((branch, slice)) => branch.is_saturated(slice),
            None => self.fault == Some(Fault::Garbage),
        };
        let is_stuck = self.fault.is_some() && self.health.is_stuck_in(round);
        !is_stuck && (!is_garbage || is_plausible(id))
    }

    /// Adds `round_count` rounds of presence.
    pub(super) fn credit_rounds(&mut self, round_count: u64) {
        self.rounds += round_count;
        self.traffic.wire.rounds += round_count;
        self.gate_usage.record_rounds(round_count as u32);
    }

    /// Counts a slice that was sent for `reason`.
    pub(super) fn count_slice(&mut self, reason: SliceReason) {
        *self.slice_counts.entry(reason).or_default() += 1;
        if matches!(reason, SliceReason::Gate | SliceReason::Unfamiliar) {
            self.gate_usage.record_slice();
        }
    }

    /// Returns why `hello` must be rejected, if it must.
    pub(super) fn validate_hello(
        &self,
        timing: &RoundTiming,
        now: Duration,
        hello: &Hello,
    ) -> Result<(), String> {
        let has_duplicate = self.is_present(timing, now)
            && self.session.as_ref().is_some_and(|session| session.has_replaced(hello.instance));
        if has_duplicate {
            return Err("another agent is running under the same name, as after cloning an SD \
                        card. Enroll each board under a different name"
                .to_owned());
        }
        Ok(())
    }

    pub(super) fn accept_hello(&mut self, plan: &Plan, now: Duration, hello: &Hello) {
        let mut session = DeviceSession::resume_or_start(
            self.session.take(),
            hello.instance,
            plan.timing.round_at(now),
        );
        session.handle_hello(now, hello.device_time);
        self.weights.reconcile(hello.weights);
        if let Some((version, checksum)) = self.weights.foreign() {
            session.queue_command(Command::DiscardWeights { version, checksum });
        }
        session.queue_command(Command::Accept(plan.device_config()));
        let name = &self.name;
        info!(event = "joined", device = %name, clock_skew = session.clock_skew(), "{name} joined");
        self.session = Some(session);
        self.recalls.resend_all();
    }

    /// Returns the values of `slice`, which was encoded under `version`, or `None` if its width is
    /// wrong or its quantiser is unknown.
    pub(super) fn decode_slice(
        &self,
        slice: &Slice,
        version: Option<ModelVersion>,
    ) -> Option<Arc<[f32]>> {
        match slice {
            _ if slice.width() != self.features.len() => None,
            Slice::Exact(values) => Some(values[..].into()),
            Slice::Levels(levels) => {
                Some(self.weights.find_quantiser(version?)?.dequantise(levels).collect())
            }
        }
    }

    /// Records the `indices` of the features that have no value, and logs a change.
    pub(super) fn set_missing_features(&mut self, indices: Vec<u32>) {
        let is_valid = |&index: &u32| (index as usize) < self.features.len();
        let indices = BTreeSet::from_iter(indices.into_iter().filter(is_valid));
        let is_empty = indices.is_empty();
        if self.session.as_mut().is_some_and(|session| session.set_missing_features(indices))
            && !is_empty
        {
            let (name, features) = (&self.name, self.list_missing_features().join(", "));
            warn!(event = "features_missing", device = %name, features, "{name} has no value for {features}. Run `device-agent check` on it");
        }
    }

    pub(crate) fn list_missing_features(&self) -> Vec<String> {
        let indices = self.session.iter().flat_map(DeviceSession::missing_features);
        indices.map(|&index| self.features[index as usize].clone()).collect()
    }

    /// Sets the fault for which readings are excluded, and logs a transition.
    pub(super) fn set_fault(&mut self, fault: Option<Fault>) {
        let name = &self.name;
        match (std::mem::replace(&mut self.fault, fault), fault) {
            (None, Some(fault)) => {
                warn!(event = "faulty", device = %name, ?fault, "excluding the readings of {name} ({fault:?}). Check its sensors")
            }
            (Some(_), None) => {
                info!(event = "recovered", device = %name, "using the readings of {name} again")
            }
            _ => {}
        }
    }

    /// Logs once when the device's heartbeat has timed out.
    pub(super) fn check_heartbeat(&mut self, timing: &RoundTiming, now: Duration) {
        let Some(session) = &self.session else { return };
        let was_lost = std::mem::replace(&mut self.is_lost, !session.is_present(timing, now));
        if self.is_lost && !was_lost {
            let name = &self.name;
            warn!(event = "lost", device = %name, "{name} missed its heartbeat, so predictions continue without it. Check its power and network");
        }
    }

    /// Starts the transfer of `branch`. Returns whether the device's profile has changed.
    pub(super) fn push_branch(
        &mut self,
        plan: &Plan,
        now: Duration,
        version: ModelVersion,
        branch: &Branch,
    ) -> bool {
        let is_new_quantiser = self.weights.record_quantiser(version, &branch.scaling.quantiser);
        let encoding = plan.capabilities().push_encoding;
        let bytes = self.weights.start_transfer(now, version, branch, encoding);
        let (name, model_version) = (&self.name, version.0);
        info!(event = "pushed", device = %name, model_version, bytes, "sending model {version} to {name}");
        is_new_quantiser
    }

    /// Returns the next downlink message that is due. Acknowledgements, recalls and `gate`
    /// parameters share messages, and cause one of their own only when they are due.
    pub(super) fn poll_message(
        &mut self,
        plan: &Plan,
        now: Duration,
        gate: Option<GateParameters>,
    ) -> Option<Bytes> {
        let session = self.session.as_mut()?;
        let mut commands = Vec::from_iter(self.weights.poll_chunk(now).map(Command::Weights));
        let is_due = !commands.is_empty()
            || self.recalls.is_due()
            || session.is_message_due(now, gate, plan.capabilities().max_gate_delay);
        if !is_due {
            return None;
        }
        commands.extend(session.take_commands(now, gate));
        commands.extend(self.recalls.take_commands());
        (!commands.is_empty()).then(|| self.encode_downlink(plan, &commands))
    }

    /// Encodes `commands`, and adds them to the device's traffic.
    pub(super) fn encode_downlink(&mut self, plan: &Plan, commands: &DownlinkMessage) -> Bytes {
        let payload = encode(commands);
        self.traffic.record_downlink(&plan.topics.downlink(&self.name), payload.len());
        payload
    }

    pub(crate) fn build_status(
        &self,
        plan: &Plan,
        now: Duration,
        value: Option<DeviceValue>,
    ) -> DeviceStatus {
        let (wire, frame_rounds) = (self.traffic.wire, u64::from(plan.timing.frame_rounds));
        let passive_frame = self.estimate_passive_frame(plan);
        DeviceStatus {
            name: self.name.clone(),
            present: self.is_present(&plan.timing, now),
            fault: self.fault,
            missing_features: self.list_missing_features(),
            model_version: self.weights.version(),
            rounds: self.rounds,
            slices: self.slice_counts.clone(),
            uplink_bytes: self.traffic.uplink,
            downlink_bytes: self.traffic.downlink,
            passive_bytes: passive_frame.mqtt_bytes * self.rounds / frame_rounds,
            wire_bytes: wire.total_bytes(),
            messages: wire.messages,
            passive_wire_bytes: passive_frame.wire_bytes() * wire.rounds / frame_rounds,
            clock_skew: self.session.as_ref().map(DeviceSession::clock_skew),
            backlog: self.session.as_ref().map(DeviceSession::backlog),
            value,
        }
    }

    /// Models the size of a frame that has every slice as f32.
    fn estimate_passive_frame(&self, plan: &Plan) -> MessageSize {
        let slice_bytes =
            plan.timing.frame_rounds as usize * self.features.len() * size_of::<f32>();
        MessageSize::new(&plan.topics.uplink(&self.name), FRAME_HEADER_BYTES + slice_bytes)
    }
}
