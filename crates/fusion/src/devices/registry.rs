//! The set of devices, and the operations that span them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use reticent_learn::Replacement;
use reticent_model::{Branch, DeviceId, Evidence, Model};
use reticent_protocol::{
    Command, DecodeError, DownlinkMessage, FrameBody, GateParameters, Hello, MAX_FEATURES,
    ModelVersion, Name, Round, RoundTiming, UplinkMessage, decode_uplink, encode,
};
use tracing::{info, warn};

use crate::archive::Archive;
use crate::devices::device::{Device, EvidenceUse};
use crate::devices::ingest::{Ingest, StoredFrame};
use crate::devices::pending_recalls::Urgency;
use crate::devices::session::{Coverage, DeviceSession};
use crate::gate_controller::GateUsage;
use crate::plan::{Plan, SliceReason};
use crate::prediction::LabelledRound;
use crate::snapshot::v1::{DeviceRecord, ProfilesRecord};

/// The maximum number of active devices in a fleet.
pub const MAX_DEVICES: usize = 2_000;
/// The messages of one payload beyond this are ignored, and frames among them are retransmitted.
const MAX_PAYLOAD_MESSAGES: usize = 256;

/// The result of one uplink message.
#[derive(Debug, PartialEq)]
pub enum Received {
    Handled,
    /// Send this payload to the sender immediately.
    Reply(Bytes),
    /// The message was dropped for this reason.
    Dropped(&'static str),
    /// Pass this frame to [`DeviceRegistry::store_frame`].
    Frame(DeviceId, FrameBody),
}

#[derive(Debug)]
pub struct DeviceRegistry {
    /// Every device that ever joined, indexed by [`DeviceId`].
    devices: Vec<Device>,
    /// The ids of the devices that are not retired.
    active_ids: BTreeMap<Name, DeviceId>,
    /// The total number of features of those devices.
    feature_count: usize,
    /// The devices that the next [`poll_transmit`](Self::poll_transmit) examines.
    pending_transmit: BTreeSet<DeviceId>,
    are_profiles_modified: bool,
    /// The devices that changed their features since [`take_replacements`](Self::take_replacements).
    replacements: Vec<Replacement>,
}

impl DeviceRegistry {
    pub fn new(devices: Vec<Device>) -> Self {
        let active = devices.iter().enumerate().filter(|(_, device)| !device.retired);
        DeviceRegistry {
            feature_count: active.clone().map(|(_, device)| device.features.len()).sum(),
            active_ids: active.map(|(id, device)| (device.name.clone(), DeviceId(id))).collect(),
            devices,
            pending_transmit: BTreeSet::new(),
            are_profiles_modified: true,
            replacements: Vec::new(),
        }
    }

    pub fn snapshot(&self) -> Vec<DeviceRecord> {
        self.devices.iter().map(Device::snapshot).collect()
    }

    pub fn save_modified_parts(&mut self, archive: &mut impl Archive) {
        if std::mem::take(&mut self.are_profiles_modified) {
            let profiles = self.devices.iter().map(Device::snapshot_profile).collect();
            archive.save_part(&ProfilesRecord(profiles));
        }
    }

    pub fn all(&self) -> &[Device] {
        &self.devices
    }

    /// The devices that are not retired, in name order.
    pub fn active(&self) -> impl ExactSizeIterator<Item = (DeviceId, &Device)> {
        self.active_ids.values().map(|&id| (id, &self.devices[id.0]))
    }

    /// The total number of features of the active devices.
    pub fn feature_count(&self) -> usize {
        self.feature_count
    }

    /// The devices that are within their heartbeat at `now`.
    pub fn present(&self, timing: &RoundTiming, now: Duration) -> impl Iterator<Item = DeviceId> {
        self.active().filter(move |(_, device)| device.is_present(timing, now)).map(|(id, _)| id)
    }

    pub fn find(&self, name: &Name) -> Option<DeviceId> {
        self.active_ids.get(name).copied()
    }

    pub fn gate_usages_mut(&mut self) -> Vec<&mut GateUsage> {
        self.devices.iter_mut().map(|device| &mut device.gate_usage).collect()
    }

    /// Returns the device `id`, for a change that may make a downlink message due.
    fn modify(&mut self, id: DeviceId) -> &mut Device {
        self.pending_transmit.insert(id);
        &mut self.devices[id.0]
    }

    /// Returns the id of the device `name` with `features`. Other features than before give it
    /// another id, because stored slices have the old layout, and queue a [`Replacement`].
    pub fn enroll(&mut self, name: &Name, features: Vec<String>) -> DeviceId {
        let last_named =
            || self.devices.iter().rposition(|device| device.name == *name).map(DeviceId);
        let previous = self.find(name).or_else(last_named);
        let is_same = |device: &Device| device.name == *name && device.features == features;
        let id = DeviceId(self.devices.iter().position(is_same).unwrap_or_else(|| {
            self.devices.push(Device::new(name.clone(), features));
            self.devices.len() - 1
        }));
        self.devices[id.0].retired = false;
        let displaced = self.active_ids.insert(name.clone(), id);
        self.feature_count += self.devices[id.0].features.len();
        self.feature_count -= displaced.map_or(0, |id| self.devices[id.0].features.len());
        self.are_profiles_modified |= displaced != Some(id);
        previous.filter(|&previous| previous != id).inspect(|&previous| self.replace(previous, id));
        id
    }

    fn replace(&mut self, old: DeviceId, new: DeviceId) {
        let [previous, device] =
            self.devices.get_disjoint_mut([old.0, new.0]).expect("the ids differ");
        // The session knows the earlier instances, and so still detects a duplicate agent.
        (previous.retired, device.session) = (true, previous.session.take());
        device.session.iter_mut().for_each(DeviceSession::clear_reports);
        let find_source = |feature| previous.features.iter().position(|other| other == feature);
        let sources = Vec::from_iter(device.features.iter().map(find_source));
        let (name, kept) = (&device.name, sources.iter().flatten().count());
        info!(event = "features_changed", device = %name, "the features of {name} changed: the model keeps what it learned of {kept} of {}", previous.features.len());
        if kept > 0 {
            self.replacements.push(Replacement { old, new, sources });
        }
    }

    pub fn take_replacements(&mut self) -> Vec<Replacement> {
        std::mem::take(&mut self.replacements)
    }

    pub fn retire(&mut self, name: &Name) {
        if let Some(id) = self.active_ids.remove(name) {
            let device = &mut self.devices[id.0];
            (device.retired, device.session) = (true, None);
            self.feature_count -= device.features.len();
            info!(event = "retired", device = %name, "{name} was removed from the fleet");
        }
    }

    /// Decodes the uplink `payload` of the device `name`, and updates its session. It stops at the
    /// first message that needs a reply of its own.
    pub fn handle_payload(
        &mut self,
        plan: &Plan,
        now: Duration,
        name: &Name,
        payload: &[u8],
    ) -> Vec<Received> {
        if let Some(id) = self.find(name) {
            self.devices[id.0].traffic.record_pings(&plan.timing, now);
            self.devices[id.0].traffic.record_uplink(&plan.topics.uplink(name), payload.len());
        }
        let mut results = Vec::new();
        for message in decode_uplink(payload).take(MAX_PAYLOAD_MESSAGES) {
            match message {
                Ok(message) => results.push(self.handle_message(plan, now, name, message)),
                Err(error) => {
                    warn!(event = "dropped", device = %name, "dropped a message from {name}: {error}");
                    results.push(Received::Dropped("malformed message"));
                    if let DecodeError::Version(_) = error {
                        // Any reply makes the device log the mismatch too.
                        results.push(Received::Reply(encode(&DownlinkMessage::new())));
                    }
                }
            }
            if let Some(Received::Reply(_)) = results.last() {
                break;
            }
        }
        results
    }

    fn handle_message(
        &mut self,
        plan: &Plan,
        now: Duration,
        name: &Name,
        message: UplinkMessage,
    ) -> Received {
        let id = self.find(name);
        let connected = id.and_then(|id| {
            let Device { session, weights, .. } = self.modify(id);
            Some((id, session.as_mut()?, weights))
        });
        let reply = match (message, connected) {
            (UplinkMessage::Hello(hello), _) => match self.handle_hello(plan, now, name, &hello) {
                Ok(()) => return Received::Handled,
                Err(reason) => {
                    warn!(event = "refused", device = %name, "refused {name}: {reason}");
                    Command::Reject(reason)
                }
            },
            (UplinkMessage::Frame(frame), Some((id, session, weights))) => 'frame: {
                if frame.instance != session.instance()
                    || !weights.accept_version(frame.body.version)
                {
                    break 'frame Command::RequestHello;
                }
                if session.accept_frame(&plan.timing, now, &frame) {
                    return Received::Frame(id, frame.body);
                }
                let round = frame.body.last_round.0;
                warn!(event = "dropped", device = %name, round, "refused a frame from {name}, which will send it again: round {round} is in the future");
                return Received::Dropped("frame from the future");
            }
            (UplinkMessage::Progress { version, received }, Some((.., weights))) => {
                weights.handle_progress(now, version, received as usize);
                return Received::Handled;
            }
            (UplinkMessage::Clock { device_time }, Some((_, session, _))) => {
                let reply = session.handle_time_request(now, device_time);
                session.queue_command(reply);
                return Received::Handled;
            }
            (UplinkMessage::ClockClaim(claim), Some(_)) => {
                Command::FinalClock { request_time: claim.device_time, fleet_time: now }
            }
            (UplinkMessage::MissingFeatures(indices), Some((id, ..))) => {
                self.devices[id.0].set_missing_features(indices);
                return Received::Handled;
            }
            (_, None) => Command::RequestHello,
        };
        Received::Reply(match id {
            Some(id) => self.devices[id.0].encode_downlink(plan, &vec![reply]),
            None => encode(&vec![reply]),
        })
    }

    /// Starts a session, or returns why the device is rejected.
    fn handle_hello(
        &mut self,
        plan: &Plan,
        now: Duration,
        name: &Name,
        hello: &Hello,
    ) -> Result<(), String> {
        let feature_count = hello.features.len();
        if !(1..=MAX_FEATURES).contains(&feature_count) {
            return Err(format!("it has {feature_count} features, expected 1 to {MAX_FEATURES}"));
        } else if let Some(id) = self.find(name) {
            self.devices[id.0].validate_hello(&plan.timing, now, hello)?;
        } else if self.active_ids.len() >= MAX_DEVICES {
            return Err(format!("the fleet is full, at {MAX_DEVICES} devices"));
        }
        let id = self.enroll(name, hello.features.clone());
        self.modify(id).accept_hello(plan, now, hello);
        Ok(())
    }

    /// Stores the frame that `ingest` describes.
    pub fn store_frame(&mut self, ingest: &Ingest, archive: &mut impl Archive) -> StoredFrame {
        ingest.store(self.modify(ingest.id), archive)
    }

    /// Credits device `id` with one round that it reported after the round had closed.
    pub fn credit_late_round(&mut self, id: DeviceId) {
        self.devices[id.0].credit_rounds(1);
    }

    /// Returns the first round that some present device has not reported, or else a device that has
    /// not reported `round`. The search is circular, from the index `start`.
    pub fn find_reported_end(
        &self,
        timing: &RoundTiming,
        now: Duration,
        round: Round,
        start: usize,
    ) -> Result<Option<Round>, DeviceId> {
        let mut end = None;
        for index in (start..self.devices.len()).chain(0..start) {
            let session = self.devices[index].session.as_ref();
            let present = session.filter(|session| session.is_present(timing, now));
            match present.map(DeviceSession::first_unreported_round) {
                Some(unreported) if unreported <= round => return Err(DeviceId(index)),
                unreported => end = end.into_iter().chain(unreported).min(),
            }
        }
        Ok(end)
    }

    /// Asks every device that has not reported `round` to do so immediately.
    pub fn request_flush(&mut self, round: Round) {
        for (index, device) in self.devices.iter_mut().enumerate() {
            if device.session.as_mut().is_some_and(|session| session.request_flush(round)) {
                self.pending_transmit.insert(DeviceId(index));
            }
        }
    }

    /// Stores the implicit evidence of silent devices for `rounds`, and credits each device that
    /// covers one with `earned_rounds`. Returns whether any device does.
    pub fn close_rounds(
        &mut self,
        plan: &Plan,
        rounds: &Range<Round>,
        earned_rounds: u64,
        archive: &mut impl Archive,
    ) -> bool {
        let mut has_reporters = false;
        for (id, device) in (0..).map(DeviceId).zip(&mut self.devices) {
            let Some(session) = &device.session else { continue };
            let mut is_covered = false;
            for round in rounds.start.until(rounds.end) {
                let coverage = session.find_coverage(&plan.timing, round);
                is_covered |= coverage != Coverage::Missing;
                if let Coverage::Implicit(implied) = coverage
                    && !implied.is_empty()
                    && archive.load_device_evidence(round, id).is_empty()
                {
                    archive.save_evidence(round, id, implied);
                }
            }
            if is_covered {
                device.credit_rounds(earned_rounds);
                has_reporters = true;
            }
        }
        has_reporters
    }

    /// Flags failed sensors, unless half of the fleet is suspect: then the scene has changed.
    pub fn update_faults(&mut self) {
        let suspects = self.active().filter(|(_, device)| device.health.detect_fault().is_some());
        let is_minority = 2 * suspects.count() < self.active_ids.len();
        for device in &mut self.devices {
            device.set_fault(device.health.detect_fault().filter(|_| is_minority));
        }
    }

    /// Passes the labels of `rounds` to each device's sensor health. `model` is the published one.
    pub fn record_labels(&mut self, rounds: &[LabelledRound], model: Option<&Model>) {
        for (id, device) in (0..).map(DeviceId).zip(&mut self.devices) {
            let context = model.and_then(|model| Some((model.find_branch(id)?, &model.task)));
            for LabelledRound { round, evidence, label, .. } in rounds {
                let slice = Evidence::get(evidence, id).measured_slice();
                device.health.record_label(*round, slice, label, context);
            }
        }
    }

    /// Clears the entries of a round's `evidence` that must not be used for `purpose`.
    pub fn filter_evidence(
        &self,
        mut evidence: Vec<Evidence>,
        purpose: EvidenceUse,
    ) -> Vec<Evidence> {
        for (index, (entry, device)) in evidence.iter_mut().zip(&self.devices).enumerate() {
            if !device.is_usable(DeviceId(index), entry, purpose) {
                *entry = Evidence::default();
            }
        }
        evidence
    }

    /// Requests the slices of `round` from those of `holders` that are present and have not been
    /// asked for it, and returns them.
    pub fn request_slices(
        &mut self,
        timing: &RoundTiming,
        now: Duration,
        round: Round,
        mut holders: Vec<DeviceId>,
        reason: SliceReason,
        urgency: Urgency,
    ) -> Vec<DeviceId> {
        holders.retain(|id| {
            let device = &self.devices[id.0];
            device.is_present(timing, now) && !device.recalls.contains(round)
        });
        holders.iter().for_each(|&id| self.modify(id).recalls.insert(round, reason, urgency));
        holders
    }

    /// Sends the deferred recalls of the devices `ids` immediately.
    pub fn expedite_recalls(&mut self, ids: &BTreeSet<DeviceId>) {
        ids.iter().for_each(|&id| self.modify(id).recalls.expedite());
    }

    pub fn queue_contexts(&mut self, contexts: Vec<(DeviceId, Vec<f32>)>) {
        for (id, context) in contexts {
            if let Some(session) = &mut self.modify(id).session {
                session.queue_command(Command::Context(context));
            }
        }
    }

    /// Logs the devices that have timed out, and has every device's deadlines checked.
    pub fn finish_frame(&mut self, timing: &RoundTiming, now: Duration) {
        self.devices.iter_mut().for_each(|device| device.check_heartbeat(timing, now));
        self.pending_transmit.extend(self.active_ids.values());
    }

    /// Records that a new model has a branch for device `id`, and whether to push it.
    pub fn handle_new_model(&mut self, id: DeviceId, needs_push: bool) {
        let weights = &mut self.modify(id).weights;
        if needs_push {
            weights.mark_stale();
        }
    }

    /// Returns the downlink messages that are due, each with its recipient.
    pub fn poll_transmit(
        &mut self,
        plan: &Plan,
        now: Duration,
        build_branch: impl Fn(DeviceId) -> Option<(ModelVersion, Branch)>,
        compute_gate: impl Fn(&GateUsage) -> Option<GateParameters>,
    ) -> Vec<(Name, Bytes)> {
        let mut messages = Vec::new();
        for id in std::mem::take(&mut self.pending_transmit) {
            let device = &mut self.devices[id.0];
            if !device.is_present(&plan.timing, now) {
                continue;
            }
            if plan.device_config().needs_weights()
                && device.weights.needs_transfer()
                && let Some((version, branch)) = build_branch(id)
            {
                self.are_profiles_modified |= device.push_branch(plan, now, version, &branch);
            }
            let gate = compute_gate(&device.gate_usage);
            while let Some(payload) = device.poll_message(plan, now, gate) {
                messages.push((device.name.clone(), payload));
            }
        }
        messages
    }
}

#[cfg(test)]
mod tests {
    use reticent_protocol::{InstanceId, decode};

    use super::*;
    use crate::test_support::{INSTANCE, build_hello, build_name, build_plan, connect_devices};

    /// Sends a hello as the first device, and returns the reason if it is rejected.
    fn send_hello(
        devices: &mut DeviceRegistry,
        instance: InstanceId,
        feature: &str,
    ) -> Option<String> {
        let hello = encode(&build_hello(instance, feature));
        let received =
            devices.handle_payload(&build_plan(), Duration::ZERO, &build_name(0), &hello).remove(0);
        let Received::Reply(reply) = received else { return None };
        match &decode::<DownlinkMessage>(&reply).unwrap()[..] {
            [Command::Reject(reason)] => Some(reason.clone()),
            commands => panic!("expected a rejection, got {commands:?}"),
        }
    }

    #[test]
    fn replaced_instance_is_rejected() {
        let mut devices = connect_devices(&build_plan(), 1);
        assert_eq!(send_hello(&mut devices, InstanceId([2; 4]), "x"), None);
        assert!(send_hello(&mut devices, INSTANCE, "x").unwrap().contains("same name"));
    }

    #[test]
    fn changed_features_queue_replacement() {
        let (mut devices, name) = (connect_devices(&build_plan(), 1), build_name(0));
        let new = devices.enroll(&name, vec!["y".to_owned(), "x".to_owned()]);
        let expected = Replacement { old: DeviceId(0), new, sources: vec![None, Some(0)] };
        assert_eq!(devices.take_replacements(), [expected]);
        assert_eq!(send_hello(&mut devices, InstanceId([2; 4]), "z"), None);
        assert_eq!((devices.find(&name), devices.active().len()), (Some(DeviceId(2)), 1));
        assert!(send_hello(&mut devices, INSTANCE, "x").unwrap().contains("same name"));
    }

    #[test]
    fn retired_device_regains_id_only_with_same_features() {
        let (mut devices, name) = (connect_devices(&build_plan(), 1), build_name(0));
        for (feature, expected) in [("y", 1), ("x", 0)] {
            devices.retire(&name);
            assert_eq!(devices.enroll(&name, vec![feature.to_owned()]), DeviceId(expected));
        }
    }
}
