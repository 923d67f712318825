//! The recall queue: which withheld slices are worth their bytes.
//!
//! A request for a round has a value, in wrong predictions avoided. Its cost is the slices that it
//! needs, plus two messages per device unless it can wait for messages that are sent anyway. The
//! fleet earns an allowance each round, and the price of a slice rises as that is spent.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use rand::RngExt;
use rand::rngs::Xoshiro256PlusPlus;
use reticent_model::{DeviceId, Evidence, Predictor, TokenBucket, verdict};
use reticent_nn::Scratch;
use reticent_protocol::{MAX_FRAME_ROUNDS, Round};

use crate::archive::Archive;
use crate::devices::{DeviceRegistry, Urgency};
use crate::forecast::{DraftForecast, RoundInference};
use crate::gate_controller::HOLD_BUDGET_FRACTION;
use crate::plan::{Plan, PolicyComponent, SliceReason};
use crate::prediction::LabelledRound;
use crate::snapshot::v1::RecallsRecord;

/// The bytes per device and round that the allowance gains while slices are held, and the most
/// complete rounds that this may amount to.
const HOLD_ALLOWANCE_BYTES: f32 = 2.0;
const MAX_HOLD_ALLOWANCE: f32 = 0.12;
/// The complete rounds that it gains per round with verdicts, unless `sampling.budget` is set.
const VERDICT_ALLOWANCE: f32 = 0.35;
/// The price of a complete round is `exp(-allowance / PRICE_SCALE)`.
const PRICE_SCALE: f64 = 3.0;
/// The allowance that must remain if a recall that could wait pays for its own messages.
const MIN_SURPLUS: f64 = 20.0;
/// A lower probability of a wrong class never justifies a round trip.
const MIN_RECALL_UNCERTAINTY: f32 = 0.03;
/// The mean value of a labelled round as an example, if its prediction was wrong and if not.
const MISTAKE_VALUE: f32 = 0.1;
const EXAMPLE_VALUE: f32 = 0.005;
/// The error from which a round without a prediction counts as a mistake.
const MIN_MISTAKE_ERROR: f32 = 0.5;
const MAX_QUEUED_MISTAKES: usize = 64;
/// The attempts per mistake. The device's history may no longer have the slice.
const MAX_ATTEMPTS: u8 = 3;
/// The approximate wire bytes of a message without its slices, of a slice's round number, and of
/// one quantised value.
const MESSAGE_BYTES: f32 = 165.0;
const SLICE_HEADER_BYTES: f32 = 2.0;
const VALUE_BYTES: f32 = 0.5;

/// The wire bytes that an average device needs for a slice, and for a recall's two messages.
#[derive(Clone, Copy, Debug)]
pub struct WireCosts {
    pub slice_bytes: f32,
}

impl WireCosts {
    pub fn estimate(devices: &DeviceRegistry) -> Self {
        let mean_count = devices.feature_count() as f32 / devices.active().len().max(1) as f32;
        WireCosts { slice_bytes: SLICE_HEADER_BYTES + VALUE_BYTES * mean_count }
    }

    /// The cost of a request and its reply, in slices.
    pub fn round_trip(self) -> f32 {
        2.0 * MESSAGE_BYTES / self.slice_bytes
    }
}

/// A request for the slices of one round.
#[derive(Clone, Copy, Debug)]
struct Request {
    round: Round,
    reason: SliceReason,
    value: f32,
    remaining_attempts: u8,
}

impl Request {
    fn new(round: Round, reason: SliceReason, value: f32) -> Self {
        Request { round, reason, value, remaining_attempts: MAX_ATTEMPTS }
    }
}

#[derive(Debug)]
pub struct RecallQueue {
    /// In complete rounds.
    allowance: TokenBucket,
    /// The requests that the next [`serve_requests`](Self::serve_requests) considers.
    requests: Vec<Request>,
    rng: Xoshiro256PlusPlus,
    scratch: Scratch,
}

impl RecallQueue {
    pub fn restore(RecallsRecord { allowance, mistakes, rng }: RecallsRecord) -> Self {
        let restore_request = |(round, remaining_attempts)| Request {
            remaining_attempts,
            ..Request::new(round, SliceReason::Mistake, MISTAKE_VALUE)
        };
        let requests = mistakes.into_iter().map(restore_request).collect();
        let allowance = TokenBucket(allowance.into());
        RecallQueue { allowance, requests, rng, scratch: Scratch::default() }
    }

    pub fn snapshot(&self) -> RecallsRecord {
        let mistakes =
            self.requests.iter().filter(|request| request.reason == SliceReason::Mistake);
        RecallsRecord {
            allowance: self.allowance.0 as f32,
            mistakes: mistakes.map(|request| (request.round, request.remaining_attempts)).collect(),
            rng: self.rng.clone(),
        }
    }

    /// Adds the allowance of `round_count` rounds.
    pub fn earn_allowance(
        &mut self,
        plan: &Plan,
        costs: WireCosts,
        holds_slices: bool,
        round_count: u64,
    ) {
        let max_rate = MAX_HOLD_ALLOWANCE.min((1.0 - HOLD_BUDGET_FRACTION) * plan.budget());
        let rate = match holds_slices {
            true => max_rate.min(HOLD_ALLOWANCE_BYTES / costs.slice_bytes),
            false => plan.device_config().hard_budget.unwrap_or(VERDICT_ALLOWANCE),
        };
        self.allowance.refill_budget(rate, round_count);
    }

    /// Queues newly labelled `rounds` for training. Their values are random, so that each is
    /// recalled with a probability in proportion to its mean value.
    pub fn enqueue_examples(
        &mut self,
        plan: &Plan,
        predictor: Option<&Predictor>,
        rounds: &[LabelledRound],
    ) {
        for round in rounds.iter().filter(|_| plan.capabilities().recalls_slices) {
            let (reason, mean_value) = match self.is_mistake(plan, predictor, round) {
                true => (SliceReason::Mistake, MISTAKE_VALUE),
                false => (SliceReason::Spare, EXAMPLE_VALUE),
            };
            let value = mean_value / -self.rng.random::<f32>().ln();
            self.requests.push(Request::new(round.round, reason, value));
        }
    }

    /// A round without a stored prediction is judged by the current `predictor`.
    fn is_mistake(
        &mut self,
        plan: &Plan,
        predictor: Option<&Predictor>,
        round: &LabelledRound,
    ) -> bool {
        match (&round.record, predictor) {
            _ if !plan.has(PolicyComponent::Mistake) => false,
            (Some(record), _) => record.prediction.forecast.is_contradicted_by(&round.label),
            (None, Some(predictor)) => {
                let distribution = predictor.infer(&round.evidence, &mut self.scratch).distribution;
                predictor.model().task.compute_error(&distribution, &round.label)
                    >= MIN_MISTAKE_ERROR
            }
            (None, None) => false,
        }
    }

    /// Recalls the queued rounds that are worth their price. They get their own messages if the
    /// allowance is ample, as when labels are scarce. Mistakes stay queued until their slices arrive.
    pub fn serve_requests(
        &mut self,
        plan: &Plan,
        now: Duration,
        devices: &mut DeviceRegistry,
        archive: &impl Archive,
    ) {
        let mut requests = std::mem::take(&mut self.requests);
        requests.sort_by(|left, right| right.value.total_cmp(&left.value));
        let mut seen = BTreeSet::new();
        requests.retain(|request| seen.insert(request.round));
        requests.truncate(MAX_FRAME_ROUNDS as usize);
        let mut recalled_devices = BTreeSet::new();
        for mut request in requests {
            // A device that has no evidence for the round is asked only once.
            let is_first_attempt = request.remaining_attempts == MAX_ATTEMPTS;
            let reason = if is_first_attempt { request.reason } else { SliceReason::Spare };
            let holders =
                find_slice_holders(devices, &archive.load_evidence(request.round), reason);
            let is_incomplete = !holders.is_empty();
            let requested = self.recall_at_price(plan, now, request, holders, devices);
            request.remaining_attempts -= u8::from(!requested.is_empty());
            recalled_devices.extend(requested);
            if request.reason == SliceReason::Mistake
                && is_incomplete
                && request.remaining_attempts > 0
                && self.requests.len() < MAX_QUEUED_MISTAKES
            {
                self.requests.push(request);
            }
        }
        let round_trip = f64::from(WireCosts::estimate(devices).round_trip());
        if !recalled_devices.is_empty() && self.allowance.0 >= round_trip + MIN_SURPLUS {
            self.allowance.0 -= round_trip;
            devices.expedite_recalls(&recalled_devices);
        }
    }

    /// Recalls the most uncertain rounds of `frame` that are worth their price, including the round
    /// trip. `drafts` are their forecasts. Returns the devices asked.
    pub fn recall_uncertain(
        &mut self,
        plan: &Plan,
        now: Duration,
        frame: &[RoundInference],
        drafts: &[DraftForecast],
        devices: &mut DeviceRegistry,
    ) -> BTreeSet<DeviceId> {
        let mut candidates =
            Vec::from_iter(frame.iter().zip(drafts).filter(|(inference, draft)| {
                let is_confident =
                    draft.forecast.class().is_some() && draft.uncertainty < MIN_RECALL_UNCERTAINTY;
                !is_confident && !inference.has_most_slices()
            }));
        candidates.sort_by(|left, right| right.1.uncertainty.total_cmp(&left.1.uncertainty));
        let round_trip = f64::from(WireCosts::estimate(devices).round_trip());
        let mut recalled_devices = BTreeSet::new();
        self.allowance.0 -= round_trip;
        for (RoundInference { round, evidence, .. }, draft) in candidates {
            let request = Request::new(*round, SliceReason::Doubt, draft.uncertainty);
            let holders = find_slice_holders(devices, evidence, request.reason);
            recalled_devices.extend(self.recall_at_price(plan, now, request, holders, devices));
        }
        if recalled_devices.is_empty() {
            self.allowance.0 += round_trip;
        }
        devices.expedite_recalls(&recalled_devices);
        recalled_devices
    }

    /// Sends `request` to `holders` if its value exceeds the price. Returns the devices asked.
    fn recall_at_price(
        &mut self,
        plan: &Plan,
        now: Duration,
        request: Request,
        holders: Vec<DeviceId>,
        devices: &mut DeviceRegistry,
    ) -> Vec<DeviceId> {
        let price = match self.allowance.0 {
            ..1.0 => f64::INFINITY,
            allowance => (-allowance / PRICE_SCALE).exp(),
        };
        if f64::from(request.value) <= price {
            return Vec::new();
        }
        let Request { round, reason, .. } = request;
        let requested =
            devices.request_slices(&plan.timing, now, round, holders, reason, Urgency::Deferred);
        if !requested.is_empty() {
            // Relative to the present devices, so that they do not spend the absent ones' share.
            let present_count = devices.present(&plan.timing, now).count();
            self.allowance.0 -= requested.len() as f64 / present_count as f64;
        }
        requested
    }
}

/// Recalls `rounds` free of charge, for an operator or an audit.
pub fn recall_span(
    plan: &Plan,
    now: Duration,
    rounds: Range<Round>,
    (reason, urgency): (SliceReason, Urgency),
    devices: &mut DeviceRegistry,
    archive: &impl Archive,
) {
    for round in rounds.start.until(rounds.end) {
        let holders = find_slice_holders(devices, &archive.load_evidence(round), reason);
        devices.request_slices(&plan.timing, now, round, holders, reason, urgency);
    }
}

/// Recalls, free of charge, each round of `frame` in which a device sent a slice with an alarm
/// verdict and others only their verdicts. Returns the devices asked.
pub fn recall_alarms(
    plan: &Plan,
    now: Duration,
    predictor: &Predictor,
    frame: &[RoundInference],
    devices: &mut DeviceRegistry,
) -> BTreeSet<DeviceId> {
    let alarm_classes = Vec::from_iter(plan.find_alarm_classes(&predictor.model().task));
    let is_alarm = |evidence: &Evidence| {
        let class = evidence.verdict.as_ref().and_then(verdict::get_class);
        evidence.slice.is_some() && class.is_some_and(|class| alarm_classes.contains(&class.into()))
    };
    let reason = SliceReason::Alarm;
    frame
        .iter()
        .filter(|inference| inference.evidence.iter().any(is_alarm))
        .flat_map(|RoundInference { round, evidence, .. }| {
            let holders = find_slice_holders(devices, evidence, reason);
            devices.request_slices(&plan.timing, now, *round, holders, reason, Urgency::Immediate)
        })
        .collect()
}

/// Returns the devices that may have withheld their slice of the round with this `evidence`. A
/// device that sent nothing may have been powered off, so it is asked only for a strong `reason`.
fn find_slice_holders(
    devices: &DeviceRegistry,
    evidence: &[Evidence],
    reason: SliceReason,
) -> Vec<DeviceId> {
    let is_for_prediction = matches!(reason, SliceReason::Alarm | SliceReason::Doubt);
    let asks_absent = matches!(reason, SliceReason::Mistake | SliceReason::Requested);
    let holders = devices.active().filter(|&(id, device)| {
        let entry = Evidence::get(evidence, id);
        // A label may show that a suspected sensor fault was a real event.
        entry.measured_slice().is_none()
            && (asks_absent || !entry.is_empty())
            && !(is_for_prediction && device.fault().is_some())
    });
    holders.map(|(id, _)| id).collect()
}

#[cfg(test)]
mod tests {
    use reticent_model::Label;
    use reticent_protocol::{Command, DownlinkMessage, GateParameters, decode};

    use super::*;
    use crate::archive::MemoryArchive;
    use crate::test_support::{build_plan, connect_devices};

    /// Labels 50 held rounds after `saved_rounds` rounds without a recall. Returns the number of
    /// rounds that are recalled, and whether immediately.
    fn recall_after(saved_rounds: u64) -> (usize, bool) {
        let (plan, mut archive) = (build_plan(), MemoryArchive::new(100));
        let (mut devices, mut queue) =
            (connect_devices(&plan, 1), RecallQueue::restore(RecallsRecord::new(0)));
        let held = Evidence { held_since: Some(Round(0)), ..Evidence::from_slice([0.0]) };
        let rounds = Vec::from_iter(Round(0).until(Round(50)).map(|round| {
            archive.save_evidence(round, DeviceId(0), &held);
            let label = Label::Class("low".into());
            LabelledRound {
                round,
                record: None,
                evidence: Vec::new(),
                label,
                equals_previous_label: None,
            }
        }));
        devices.poll_transmit(&plan, Duration::ZERO, |_| None, |_| None);
        queue.earn_allowance(&plan, WireCosts::estimate(&devices), true, saved_rounds);
        queue.enqueue_examples(&plan, None, &rounds);
        queue.serve_requests(&plan, Duration::ZERO, &mut devices, &archive);
        // The first gate parameters cause a message.
        let gate = GateParameters { threshold: 1.0, balance: 1.0, holds_slices: true };
        let messages = devices.poll_transmit(&plan, Duration::ZERO, |_| None, |_| Some(gate));
        let mut commands =
            messages.iter().flat_map(|(_, payload)| decode::<DownlinkMessage>(payload).unwrap());
        let recall = commands.find_map(|command| match command {
            Command::Recall(rounds) => Some((rounds.iter().count(), true)),
            Command::DeferredRecall(rounds) => Some((rounds.iter().count(), false)),
            _ => None,
        });
        recall.unwrap_or_default()
    }

    #[test]
    fn allowance_buys_slices_first_and_messages_last() {
        assert_eq!(recall_after(0), (0, false));
        assert!(matches!(recall_after(100), (1..24, false)));
        assert_eq!(recall_after(800), (50, false));
        assert_eq!(recall_after(5_000), (50, true));
    }
}
