//! Controls the devices' gates: one threshold for the fleet, which meets the budget, and one balance
//! score per device, which equalises their shares of it. It also decides whether slices are held.
//!
//! The threshold and the scores integrate the excess of slices sent. The active-sampling paper's softmax of raw counts is
//! not used: it multiplies a score by over 100 for a deficit of five slices, and overflows after a
//! device has been offline.

use std::sync::Arc;

use reticent_protocol::{Gate, GateParameters};
use serde::{Deserialize, Serialize};

use crate::plan::{Plan, PolicyComponent};
use crate::recall::WireCosts;

/// The change in the logarithm of a threshold or a balance score per unit of excess.
const PROPORTIONAL_GAIN: f32 = 0.5;
/// The fraction of the proportional term that is added to the integral term per batch.
const INTEGRAL_GAIN: f32 = 0.05;
/// The fraction of a device's excess that remains after one batch.
const EXCESS_DECAY: f32 = 0.99;
/// The bound on the magnitude of a balance score's logarithm.
const MAX_LOG_BALANCE: f32 = 9.0;
/// The same bound for a change gate, where a low score costs accuracy.
const MAX_HOLD_LOG_BALANCE: f32 = 0.2;
/// The initial threshold of an uncertainty gate.
const INITIAL_UNCERTAINTY_THRESHOLD: f32 = 0.2;
/// The initial threshold of a change gate, per unit of `sampling.tolerance`.
const THRESHOLD_PER_TOLERANCE: f32 = 2.0;
/// The fraction of `sampling.budget` that a change gate aims for. Recalls use the rest.
pub const HOLD_BUDGET_FRACTION: f32 = 0.6;
/// The weight of the latest batch in the moving averages `slice_rate` and `change_rate`.
const RATE_GAIN: f32 = 0.3;
/// Above this `change_rate`, rounds are unordered. No smoothing then corrects a missed change, which
/// audits assume, so the threshold of a change gate is multiplied by the factor.
const UNORDERED_CHANGE_RATE: f32 = 0.5;
const UNORDERED_THRESHOLD_FACTOR: f32 = 0.1;
/// Above this `slice_rate`, the gates withhold too little to pay for new weights.
const MAX_USEFUL_SLICE_RATE: f32 = 0.9;

/// One device's use of its gate.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct GateUsage {
    /// The rounds of the current batch in which the device was present.
    #[serde(rename = "rounds")]
    round_count: u32,
    /// The slices of the current batch that passed its gate.
    #[serde(rename = "picked")]
    slice_count: u32,
    /// The decayed sum of slices sent above the fleet's mean rate.
    #[serde(rename = "excess")]
    excess: f32,
}

impl GateUsage {
    pub fn record_rounds(&mut self, round_count: u32) {
        self.round_count += round_count;
    }

    pub fn record_slice(&mut self) {
        self.slice_count += 1;
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GateController {
    /// The fraction of slices that have recently passed the gates.
    #[serde(rename = "slice_rate", default)]
    slice_rate: f32,
    /// The fraction of recent predictions that differed from their predecessor.
    #[serde(rename = "change_rate", default)]
    change_rate: f32,
    /// Whether changes are so frequent that verdicts and recalls are cheaper than held slices.
    #[serde(rename = "prefers_verdicts", default)]
    prefers_verdicts: bool,
    /// The changed predictions of the current batch.
    #[serde(skip)]
    change_count: u32,
    /// The class of the last prediction.
    #[serde(skip)]
    last_class: Option<Arc<str>>,
    /// The sum of slices that the fleet has sent above its budget.
    #[serde(rename = "excess")]
    excess: f32,
    #[serde(rename = "drift")]
    integral: f32,
}

impl GateController {
    /// Whether the coordinator holds each device's last slice.
    pub fn holds_slices(&self, plan: &Plan) -> bool {
        plan.capabilities().can_hold_slices && !self.prefers_verdicts
    }

    /// Whether the devices send nearly every slice although they may be held.
    pub fn is_saturated(&self, plan: &Plan) -> bool {
        self.holds_slices(plan) && (self.slice_rate > MAX_USEFUL_SLICE_RATE || self.is_unordered())
    }

    fn is_unordered(&self) -> bool {
        self.change_rate > UNORDERED_CHANGE_RATE
    }

    /// Records the `class` of a published prediction.
    pub fn record_prediction(&mut self, class: Option<&Arc<str>>) {
        if self.last_class.as_ref() != class {
            (self.last_class, self.change_count) = (class.cloned(), self.change_count + 1);
        }
    }

    /// Updates the controller from one batch, and resets the counts of `usages`. An offline device
    /// has no rounds, so it gains no deficit.
    pub fn finish_batch(&mut self, plan: &Plan, costs: WireCosts, usages: &mut [&mut GateUsage]) {
        let batch_rounds = plan.batch_rounds as f32;
        let round_count: f32 = usages.iter().map(|usage| usage.round_count as f32).sum();
        let slice_count: f32 = usages.iter().map(|usage| usage.slice_count as f32).sum();
        let rate = slice_count / round_count.max(1.0);
        let limit = MAX_LOG_BALANCE / PROPORTIONAL_GAIN;
        // A change gate only tightens to meet a budget, and does not loosen to spend one.
        let (target_rate, min_excess) = match plan.device_config().hard_budget {
            _ if !plan.capabilities().can_hold_slices => (plan.budget(), -limit),
            budget => (budget.map_or(1.0, |budget| HOLD_BUDGET_FRACTION * budget), 0.0),
        };
        // The rate is approximately logistic in the log-threshold, with this slope at the target.
        let slope = (target_rate * (1.0 - target_rate)).max(0.1);
        if round_count > 0.0 {
            let excess = self.excess + (rate - target_rate) / slope;
            self.excess = excess.clamp(min_excess, limit);
            let step = INTEGRAL_GAIN * PROPORTIONAL_GAIN * excess.clamp(-limit, limit);
            self.integral = (self.integral + step).clamp(min_excess, limit);
            self.slice_rate += RATE_GAIN * (rate - self.slice_rate);
            let closed_count = usages.iter().map(|usage| usage.round_count).fold(1, u32::max);
            self.select_reporting(plan, costs, closed_count as f32);
        }
        for usage in usages {
            let surplus =
                (usage.slice_count as f32 - rate * usage.round_count as f32) / batch_rounds;
            let excess = (EXCESS_DECAY * usage.excess + surplus / slope).clamp(-limit, limit);
            **usage = GateUsage { excess, ..GateUsage::default() };
        }
    }

    /// Prefers verdicts if the slices of one frame's changes cost more than a recall's two messages,
    /// with a hysteresis of a factor of 2. The batch had `round_count` rounds.
    fn select_reporting(&mut self, plan: &Plan, costs: WireCosts, round_count: f32) {
        let change_count = std::mem::take(&mut self.change_count) as f32;
        self.change_rate += RATE_GAIN * ((change_count / round_count).min(1.0) - self.change_rate);
        let hysteresis = if self.prefers_verdicts { 0.5 } else { 1.0 };
        self.prefers_verdicts = plan.has(PolicyComponent::Verdicts)
            && self.change_rate * plan.timing.frame_rounds as f32 > hysteresis * costs.round_trip();
    }

    /// Returns the gate parameters of the device with `usage`, or `None` if the policy has no gate.
    /// `audit_factor` scales the threshold of a change gate.
    pub fn compute_parameters(
        &self,
        plan: &Plan,
        audit_factor: f32,
        usage: &GateUsage,
    ) -> Option<GateParameters> {
        let sampling = &plan.sampling;
        let order_factor = if self.is_unordered() { UNORDERED_THRESHOLD_FACTOR } else { 1.0 };
        let (initial, max_log_balance) = match plan.device_config().gate? {
            Gate::Uncertainty(_) => (INITIAL_UNCERTAINTY_THRESHOLD, MAX_LOG_BALANCE),
            Gate::Change(_) => (
                THRESHOLD_PER_TOLERANCE * sampling.tolerance * audit_factor * order_factor,
                // The threshold that meets a budget may need every device's share to be equal.
                MAX_HOLD_LOG_BALANCE * sampling.balance + self.integral.max(0.0),
            ),
        };
        let threshold = initial * (self.integral + PROPORTIONAL_GAIN * self.excess).exp();
        let log_balance = -PROPORTIONAL_GAIN * sampling.balance * usage.excess;
        Some(GateParameters {
            threshold: sampling.threshold.unwrap_or(threshold),
            balance: log_balance.clamp(-max_log_balance, max_log_balance).exp(),
            holds_slices: self.holds_slices(plan),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Policy;
    use crate::test_support::{build_plan, build_settings};

    const COSTS: WireCosts = WireCosts { slice_bytes: 80.0 };

    /// Runs one batch, given each device's round and slice counts.
    fn run_batch<const N: usize>(
        policy: Policy,
        budget: Option<f32>,
        counts: [(u32, u32); N],
    ) -> [GateParameters; N] {
        let (mut settings, mut controller) = (build_settings(), GateController::default());
        (settings.sampling.policy, settings.sampling.budget) = (policy, budget);
        let plan = settings.try_into().unwrap();
        let mut usages = counts.map(|(round_count, slice_count)| GateUsage {
            round_count,
            slice_count,
            excess: 0.0,
        });
        controller.finish_batch(&plan, COSTS, &mut usages.each_mut());
        usages.map(|usage| controller.compute_parameters(&plan, 1.0, &usage).unwrap())
    }

    #[test]
    fn uncertainty_threshold_follows_budget_error() {
        let [high, low] = [40, 0].map(|count| run_batch(Policy::Local, None, [(50, count)])[0]);
        assert!((low.threshold..high.threshold).contains(&INITIAL_UNCERTAINTY_THRESHOLD));
    }

    #[test]
    fn change_threshold_rises_only_to_meet_a_budget() {
        let get_threshold =
            |budget, count| run_batch(Policy::Adaptive, budget, [(50, count)])[0].threshold;
        let initial = get_threshold(None, 0);
        assert_eq!([get_threshold(None, 50), get_threshold(Some(0.2), 0)], [initial; 2]);
        assert!(get_threshold(Some(0.2), 10) > initial);
    }

    #[test]
    fn balance_favours_idle_device_and_ignores_offline_device() {
        let [busy, idle, offline] = run_batch(Policy::Adaptive, None, [(50, 10), (50, 0), (0, 0)]);
        assert!(busy.balance < 1.0 && idle.balance > 1.0);
        assert_eq!(offline.balance, 1.0);
    }

    #[test]
    fn frequent_changes_switch_to_verdicts_and_back() {
        let (plan, mut controller) = (build_plan(), GateController::default());
        let classes = ["a", "b"].map(Arc::<str>::from);
        let mut run_batches = |run_length: usize| {
            for _ in 0..10 {
                (0..50).for_each(|round| {
                    controller.record_prediction(Some(&classes[round / run_length % 2]))
                });
                let mut usage = GateUsage { round_count: 50, ..GateUsage::default() };
                controller.finish_batch(&plan, COSTS, &mut [&mut usage]);
            }
            controller.holds_slices(&plan)
        };
        assert_eq!([25, 1, 25].map(&mut run_batches), [true, false, true]);
    }
}
