//! Turns a device's slices and the coordinator's recalls into frames.
//!
//! While the coordinator holds slices, the [`Holder`] decides when to report. Otherwise the
//! [`Framer`] reports in fixed frames.

mod framer;
mod holder;
mod noise;
mod send_policy;

use rand::rngs::Xoshiro256PlusPlus;
use reticent_protocol::{
    ChangeWeights, DeviceConfig, FrameBody, FrameFlags, Gate, GateParameters, MAX_FRAME_ROUNDS,
    Round, Rounds, Slice,
};

use self::framer::{Framer, Report};
use self::holder::{Distance, Holder, Reading};
use self::noise::NoiseEstimate;
use self::send_policy::SendPolicy;
use crate::event::ThrottleLevel;
use crate::snapshot::v1::{ReporterRecord, SendPolicyRecord};
use crate::store::Store;
use crate::weights::Weights;

/// The factor on the gate's threshold at [`ThrottleLevel::Slices`].
const THROTTLED_THRESHOLD_FACTOR: f32 = 8.0;
/// The slices of the budget that recalls leave for reports of changes.
const REPORT_RESERVE: usize = 4;
/// With more recalls than this waiting for a report, they are answered without one.
const MAX_DEFERRED_RECALLS: usize = 16;

/// The parts of the device that reporting reads.
pub struct Context<'a, S> {
    pub config: DeviceConfig,
    pub throttle_level: ThrottleLevel,
    pub feature_count: usize,
    pub weights: &'a mut Weights,
    pub store: &'a S,
}

impl<S: Store> Context<'_, S> {
    fn is_muted(&self) -> bool {
        self.throttle_level == ThrottleLevel::Reports
    }

    /// Returns the slices of `rounds` that are in the history.
    fn load_slices(&self, rounds: impl IntoIterator<Item = Round>) -> Vec<(Round, Slice)> {
        let load_slice = |round| {
            let values = self.store.load_slice(round)?;
            (values.len() == self.feature_count).then_some((round, Slice::Exact(values)))
        };
        rounds.into_iter().filter_map(load_slice).collect()
    }

    fn build_distance(&mut self, gate: HoldGate) -> impl Distance {
        move |left: &[f32], right: &[f32]| {
            self.weights.compute_distance([left, right], gate.weights) / gate.threshold
        }
    }
}

/// The terms and the threshold of the distance at which a held slice is misleading.
#[derive(Clone, Copy, Debug)]
struct HoldGate {
    weights: ChangeWeights,
    threshold: f32,
}

/// What [`Reporting`] has produced since the last [`Reporting::take_output`].
#[derive(Debug, Default)]
pub struct Output {
    /// Frames with exact slices, and no model version yet.
    pub frames: Vec<FrameBody>,
    /// The reports that were dropped because of the throttle.
    pub throttled_count: u64,
}

#[derive(Debug)]
pub struct Reporting {
    send_policy: SendPolicy,
    framer: Framer,
    holder: Holder,
    noise: NoiseEstimate,
    /// `Some` while `holder` is in use.
    hold_gate: Option<HoldGate>,
    /// The round through which `holder` reports as soon as it has ended.
    flush_through: Option<Round>,
    /// The recalls that wait for the next report.
    deferred_recalls: Vec<Rounds>,
    output: Output,
}

impl Reporting {
    pub fn restore(
        send_policy: SendPolicyRecord,
        framer: ReporterRecord,
        next_round: Round,
        rng: Xoshiro256PlusPlus,
    ) -> Self {
        Reporting {
            send_policy: SendPolicy::restore(send_policy, rng),
            framer: Framer::restore(framer, next_round),
            holder: Holder::default(),
            noise: NoiseEstimate::default(),
            hold_gate: None,
            flush_through: None,
            deferred_recalls: Vec::new(),
            output: Output::default(),
        }
    }

    pub fn snapshot(&self) -> (SendPolicyRecord, ReporterRecord) {
        (self.send_policy.snapshot(), self.framer.snapshot())
    }

    pub fn take_output(&mut self) -> Output {
        std::mem::take(&mut self.output)
    }

    /// The first round that has not been recorded.
    pub fn next_round(&self) -> Round {
        self.framer.next_round()
    }

    pub fn set_next_round(&mut self, round: Round) {
        self.framer.set_next_round(round);
    }

    pub fn set_gate_parameters(&mut self, parameters: GateParameters) {
        self.send_policy.set_gate_parameters(parameters);
    }

    /// Discards all unreported rounds.
    pub fn clear_rounds(&mut self) {
        (self.framer, self.holder, self.deferred_recalls) = Default::default();
    }

    /// Starts over with a coordinator that may know nothing of earlier reports, and that repeats its
    /// unanswered recalls.
    pub fn handle_accept(&mut self, throttle_level: ThrottleLevel) {
        // At this level nothing is retransmitted, so a lost alarm must be raised again.
        if throttle_level == ThrottleLevel::Reports {
            self.send_policy.reset_alarm();
        }
        self.framer.force_next_report();
        self.holder.forget_held_slice();
        self.deferred_recalls.clear();
    }

    /// Records the slice `values` of `round`, which must be in the history and follow
    /// [`close_rounds_before`](Self::close_rounds_before) for that round.
    pub fn record_slice(
        &mut self,
        context: &mut Context<impl Store>,
        round: Round,
        values: &[f32],
    ) {
        let (config, policy) = (context.config, &mut self.send_policy);
        let inference = context.weights.infer_slice(values);
        let inference = inference.as_ref();
        policy.refill_tokens(&config);
        let is_alarm = policy.detect_alarm(inference);
        if let Some(gate) = self.hold_gate {
            let is_outlier = inference.is_some_and(|inference| inference.is_outlier);
            self.noise.record_effect(
                context.weights.compute_fused_effect([values, policy.previous_slice()]),
            );
            let is_forced = policy.detect_transition(values, is_outlier);
            self.holder.push_reading(round, Reading { values: values.to_vec(), is_forced });
            if is_alarm {
                self.flush_holder(context, gate, round, true);
            }
            self.poll_holder(context, gate);
            self.set_next_round(round + 1);
        } else {
            let is_selected = is_alarm
                || (context.throttle_level == ThrottleLevel::None
                    && policy.select_slice(&config, round, inference));
            let verdict = inference.filter(|_| config.verdicts).map(|output| output.to_verdict());
            self.framer.record_round(&config.timing, round, verdict, is_selected);
            if is_alarm && let Some(report) = self.framer.take_partial_report(round) {
                self.emit_frame_report(context, report, true);
            }
        }
        self.close_rounds_before(context, round + 1);
    }

    /// Produces the reports that are due once the rounds before `round` have ended.
    pub fn close_rounds_before(&mut self, context: &mut Context<impl Store>, round: Round) {
        let flush_through = self.flush_through.take_if(|last| *last < round);
        let flush_through = flush_through.filter(|_| !context.is_muted());
        self.select_gate(context);
        if let Some(gate) = self.hold_gate {
            self.fill_gap(context, gate, round);
            flush_through.inspect(|&last| self.flush_holder(context, gate, last, false));
            return;
        }
        let partial = flush_through.and_then(|last| self.framer.take_partial_report(last));
        let output_spec = context.weights.branch().map(|weights| weights.branch.output_spec);
        let (timing, is_muted) = (context.config.timing, context.is_muted());
        let closed = self.framer.close_report_before(&timing, round, output_spec, is_muted);
        self.output.throttled_count += u64::from(closed.is_throttled);
        for report in partial.into_iter().chain(closed.report) {
            self.emit_frame_report(context, report, false);
        }
        self.select_gate(context);
    }

    /// Reports through `round` as soon as that round has ended.
    pub fn request_flush(&mut self, context: &mut Context<impl Store>, round: Round) {
        self.flush_through = Some(round);
        self.close_rounds_before(context, self.next_round());
    }

    /// Reports all recorded rounds now, before their numbers or their weights become invalid.
    pub fn close_report_early(&mut self, context: &mut Context<impl Store>) {
        if let Some(report) = self.framer.close_report_early() {
            self.emit_frame_report(context, report, false);
        }
        if let Some(gate) = self.hold_gate.take() {
            let last_round = self.holder.next_round().saturating_add_signed(-1);
            self.flush_holder(context, gate, last_round, false);
            self.holder = Holder::default();
        }
    }

    /// Answers the recall of `rounds` now or, if `is_deferred`, with the next report.
    pub fn handle_recall(
        &mut self,
        context: &Context<impl Store>,
        rounds: Rounds,
        is_deferred: bool,
    ) {
        self.deferred_recalls.push(rounds);
        if !is_deferred || self.deferred_recalls.len() > MAX_DEFERRED_RECALLS {
            self.answer_recalls(context);
        }
    }

    /// Starts or stops holding. A fixed frame that has begun is completed first. A device that has
    /// spent its budget reports verdicts, so that its held slice does not go stale.
    fn select_gate(&mut self, context: &mut Context<impl Store>) {
        let min_slices = if self.hold_gate.is_some() { 1 } else { REPORT_RESERVE };
        let gate = match (context.config.gate, self.send_policy.gate_parameters()) {
            (Some(Gate::Change(weights)), Some(parameters))
                if parameters.holds_slices
                    && context.weights.branch().is_some()
                    && self.send_policy.count_affordable_slices(&context.config) >= min_slices
                    && !self.framer.has_open_report() =>
            {
                let is_throttled = context.throttle_level != ThrottleLevel::None;
                let factor = if is_throttled { THROTTLED_THRESHOLD_FACTOR } else { 1.0 };
                let threshold = factor * parameters.threshold / parameters.balance;
                let weights = ChangeWeights { fused: weights.fused * self.noise.gain(), ..weights };
                Some(HoldGate { weights, threshold: threshold.max(f32::MIN_POSITIVE) })
            }
            _ => None,
        };
        if gate.is_none() && self.hold_gate.is_some() {
            self.close_report_early(context);
        }
        self.hold_gate = gate;
    }

    /// Records the rounds before `end` that had no reading. Of a long gap, two windows are enough to
    /// tell the coordinator. The rounds in which the agent did not run are left as they are.
    fn fill_gap(&mut self, context: &mut Context<impl Store>, gate: HoldGate, end: Round) {
        let start = match self.holder.next_round() == self.next_round() {
            true => self.next_round(),
            false => self.next_round().max(end.saturating_add_signed(-1)),
        };
        for round in start.until(end).take(2 * context.config.timing.frame_rounds as usize) {
            let values = vec![f32::NAN; context.feature_count];
            self.holder.push_reading(round, Reading { values, is_forced: false });
            self.poll_holder(context, gate);
        }
        self.set_next_round(end.max(self.next_round()));
    }

    fn poll_holder(&mut self, context: &mut Context<impl Store>, gate: HoldGate) {
        let config = context.config;
        let max_slices = self.send_policy.count_affordable_slices(&config);
        let report =
            self.holder.poll_report(&config.timing, max_slices, &mut context.build_distance(gate));
        report.into_iter().for_each(|report| self.emit_held_report(context, report, false));
    }

    fn flush_holder(
        &mut self,
        context: &mut Context<impl Store>,
        gate: HoldGate,
        last_round: Round,
        is_alarm: bool,
    ) {
        let affordable = self.send_policy.count_affordable_slices(&context.config);
        let max_slices = affordable.saturating_add(is_alarm.into());
        let report =
            self.holder.flush_through(last_round, max_slices, &mut context.build_distance(gate));
        report.into_iter().for_each(|report| self.emit_held_report(context, report, is_alarm));
    }

    fn emit_held_report(
        &mut self,
        context: &Context<impl Store>,
        mut body: FrameBody,
        is_alarm: bool,
    ) {
        if context.is_muted() && !is_alarm {
            self.holder.forget_held_slice();
            self.output.throttled_count += 1;
            return;
        }
        self.send_policy.consume_budget(body.slices.len() - usize::from(is_alarm));
        body.flags = FrameFlags { is_alarm, is_stuck: self.send_policy.is_stuck(), ..body.flags };
        self.output.frames.push(body);
        self.answer_recalls(context);
    }

    fn emit_frame_report(&mut self, context: &Context<impl Store>, report: Report, is_alarm: bool) {
        let Report { last_round, verdicts, selected_rounds } = report;
        let (flags, slices) = (
            FrameFlags { is_alarm, ..FrameFlags::default() },
            context.load_slices(selected_rounds),
        );
        self.output.frames.push(FrameBody { version: None, last_round, flags, verdicts, slices });
        self.answer_recalls(context);
    }

    /// Replies to each waiting recall with as many slices as the budget allows, newest first.
    fn answer_recalls(&mut self, context: &Context<impl Store>) {
        let recalls = std::mem::take(&mut self.deferred_recalls);
        for rounds in recalls.iter().filter(|_| !context.is_muted()) {
            let rounds = Vec::from_iter(rounds.iter().take(MAX_FRAME_ROUNDS as usize));
            let Some(&last_round) = rounds.last() else { continue };
            let reserve = self.hold_gate.map_or(0, |_| REPORT_RESERVE);
            let affordable = self.send_policy.count_affordable_slices(&context.config);
            let mut slices = context.load_slices(rounds);
            slices.drain(
                ..slices.len().saturating_sub(match context.throttle_level {
                    ThrottleLevel::None => affordable.saturating_sub(reserve),
                    _ => 0,
                }),
            );
            self.send_policy.consume_budget(slices.len());
            self.output.frames.push(FrameBody { last_round, slices, ..FrameBody::default() });
        }
    }
}
