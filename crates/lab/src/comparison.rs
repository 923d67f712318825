//! Runs several variants and seeds on one table, and recommends one.

use std::sync::{Arc, OnceLock};

use anyhow::Result;
use rayon::prelude::*;
use reticent_fusion::{Policy, PolicyComponent, Sampling};
use reticent_learn::Imputation;
use reticent_signal::Table;
use serde::Serialize;

use crate::{Report, Scenario, SimulatedDevices, SimulationConfig};

/// A recommended variant loses at most this much live accuracy, overall and balanced.
pub const ACCURACY_TOLERANCE: f64 = 0.01;
/// A recommended variant increases the live error by at most this fraction.
pub const ERROR_TOLERANCE: f64 = 0.05;
/// A recommended variant misses at most this much more of a rare or alarm class's events.
pub const EVENT_TOLERANCE: f64 = 0.05;

/// The values of `sampling.tolerance` at which `adaptive` is tried without a budget.
const TOLERANCES: [f32; 3] = [0.005, 0.01, 0.02];
/// The thresholds at which send-on-delta is tried.
const DELTA_THRESHOLDS: [f32; 4] = [0.001, 0.003, 0.01, 0.03];

/// One sampling configuration.
#[derive(Clone, Debug, Serialize)]
pub struct Variant {
    /// The name in reports.
    pub name: String,
    /// The sampling settings.
    pub sampling: Sampling,
}

impl Variant {
    fn new(base: &Sampling, policy: Policy, budget: Option<f32>) -> Self {
        Variant { name: policy.to_string(), sampling: Sampling { policy, budget, ..base.clone() } }
    }

    /// Reports when the scaled features have changed by more than `threshold`. It keeps the learner,
    /// the confirmation of changes and the recalls of `adaptive`.
    fn build_send_on_delta(base: &Sampling, threshold: f32) -> Self {
        let mut sampling = Variant::new(base, Policy::Adaptive, None).sampling;
        sampling.without.extend([PolicyComponent::HeadChange, PolicyComponent::FusedChange]);
        sampling.threshold = Some(threshold);
        Variant { name: format!("send-on-delta, threshold {threshold}"), sampling }
    }

    /// Lists every policy, at each of `budgets` if it takes a budget, then `adaptive` at several
    /// tolerances.
    pub fn list_policies(base: &Sampling, budgets: &[f32]) -> Vec<Variant> {
        let at_tolerances = TOLERANCES.map(|tolerance| {
            let sampling =
                Sampling { tolerance, ..Variant::new(base, Policy::Adaptive, None).sampling };
            Variant { name: format!("adaptive, tolerance {tolerance}"), sampling }
        });
        let at_budgets = |policy: Policy| match policy.takes_budget() {
            true => {
                budgets.iter().map(|&budget| Variant::new(base, policy, Some(budget))).collect()
            }
            false => vec![Variant::new(base, policy, None)],
        };
        Policy::ALL.into_iter().flat_map(at_budgets).chain(at_tolerances).collect()
    }

    /// Lists the default policy and its closest baselines.
    pub fn list_baselines(base: &Sampling) -> Vec<Variant> {
        let policies = [
            Policy::Adaptive,
            Policy::SharedRandom,
            Policy::Passive,
            Policy::PassiveCompact,
            Policy::Frozen,
        ];
        let variants = policies.map(|policy| Variant::new(base, policy, base.budget));
        let on_delta =
            DELTA_THRESHOLDS.map(|threshold| Variant::build_send_on_delta(base, threshold));
        variants.into_iter().chain(on_delta).collect()
    }

    /// Lists the default policy, then the same without each of `parts`.
    pub fn list_ablations(base: &Sampling, parts: Vec<PolicyComponent>) -> Vec<Variant> {
        let complete = Variant::new(base, Policy::Adaptive, base.budget);
        let without = |part: PolicyComponent| {
            let mut sampling = complete.sampling.clone();
            sampling.without.insert(part);
            Variant { name: format!("without {part}"), sampling }
        };
        std::iter::once(complete.clone()).chain(parts.into_iter().map(without)).collect()
    }

    /// Lists the variants of the active-sampling paper's Tables I and II, with and without balance.
    pub fn list_paper_variants(base: &Sampling) -> Vec<Variant> {
        let new = |policy| Variant::new(base, policy, base.budget);
        let unbalanced = |policy| {
            let sampling = Sampling { balance: 0.0, ..new(policy).sampling };
            Variant { name: format!("{policy}, no balance"), sampling }
        };
        let methods = [Policy::Local, Policy::DelayedGlobal];
        let baselines = [Policy::Random, Policy::Passive, Policy::Frozen];
        [&methods.map(unbalanced)[..], &methods.map(new), &baselines.map(new)].concat()
    }
}

/// A variant's replays, one for each seed.
#[derive(Clone, Debug, Serialize)]
pub struct Trial {
    /// The configuration.
    #[serde(flatten)]
    pub variant: Variant,
    /// One report per seed.
    pub runs: Vec<Report>,
}

impl Trial {
    /// Returns the mean of `metric` over the seeds, if every run has it.
    pub fn compute_mean(&self, metric: impl Fn(&Report) -> Option<f64>) -> Option<f64> {
        Some(self.runs.iter().map(metric).sum::<Option<f64>>()? / self.runs.len() as f64)
    }

    /// Returns the sample standard deviation of `metric`, if there are at least two seeds.
    pub fn compute_deviation(&self, metric: impl Fn(&Report) -> Option<f64>) -> Option<f64> {
        let (mean, seeds) = (self.compute_mean(&metric)?, self.runs.len() as f64);
        let variance = self.compute_mean(|run| Some((metric(run)? - mean).powi(2)))?;
        (seeds > 1.0).then(|| (variance * seeds / (seeds - 1.0)).sqrt())
    }

    /// Returns the mean of the wire bytes.
    pub fn compute_mean_bytes(&self) -> f64 {
        self.compute_mean(|run| Some(run.wire.bytes as f64)).unwrap_or_default()
    }

    /// The policy that was run.
    pub fn policy(&self) -> Policy {
        self.variant.sampling.policy
    }

    /// Whether the live metrics are within the tolerances of those of `other`.
    fn is_within_tolerance(&self, other: &Trial) -> bool {
        let both = |metric: fn(&Report) -> Option<f64>| {
            self.compute_mean(metric).zip(other.compute_mean(metric))
        };
        let is_close = |(own, other): (f64, f64)| own >= other - ACCURACY_TOLERANCE;
        let detects_events = |class: &Arc<str>| {
            let missed = |run: &Report| {
                let events = run.classes.get(class)?.events;
                Some(events.missed as f64 / events.events.max(1) as f64)
            };
            self.compute_mean(missed)
                .zip(other.compute_mean(missed))
                .is_none_or(|(own, other)| own <= other + EVENT_TOLERANCE)
        };
        let classes = other.runs.iter().take(1).flat_map(|run| &run.classes);
        classes.filter(|(_, class)| class.is_scarce).all(|(name, _)| detects_events(name))
            && both(|run| run.live_accuracy).is_none_or(is_close)
            && both(|run| run.live_balanced_accuracy).is_none_or(is_close)
            && both(|run| run.live_mae)
                .is_none_or(|(own, other)| own <= other * (1.0 + ERROR_TOLERANCE))
    }
}

/// Runs each of `variants` in parallel, with `seeds` consecutive seeds from `base.seed`. Calls
/// `on_finished` after each run.
pub fn run_trials(
    table: &Table,
    base: &SimulationConfig,
    variants: Vec<Variant>,
    seeds: u64,
    on_finished: impl Fn() + Sync,
) -> Result<Vec<Trial>> {
    // The first model depends only on the seed and the imputation method.
    let first_models = Vec::from_iter((0..seeds).map(|_| [OnceLock::new(), OnceLock::new()]));
    let run = |variant: &Variant, offset: usize| {
        let seed = base.seed.wrapping_add(offset as u64);
        let scenario = Scenario::new(
            table,
            SimulationConfig { sampling: variant.sampling.clone(), seed, ..base.clone() },
        )?;
        let kind = usize::from(scenario.plan().imputation() == Imputation::FromLabels);
        let first = first_models[offset][kind].get_or_init(|| scenario.train_first_model()).clone();
        scenario
            .replay(first, &mut SimulatedDevices::new(&scenario), |_, _| {})
            .inspect(|_| on_finished())
    };
    let trial = |variant: Variant| {
        let runs = (0..first_models.len()).into_par_iter().map(|offset| run(&variant, offset));
        Ok(Trial { runs: runs.collect::<Result<_>>()?, variant })
    };
    variants.into_par_iter().map(trial).collect()
}

/// Returns the trial with the fewest bytes whose live metrics are within tolerance of `passive`: a
/// variant of `adaptive`, or a policy that sends every slice. Test rows do not affect the choice.
pub fn recommend_trial(trials: &[Trial]) -> Option<&Trial> {
    let passive = trials.iter().find(|trial| trial.policy() == Policy::Passive)?;
    let candidates = trials.iter().filter(|trial| {
        matches!(trial.policy(), Policy::Adaptive | Policy::PassiveCompact | Policy::Passive)
            && trial.is_within_tolerance(passive)
    });
    candidates.min_by(|a, b| a.compute_mean_bytes().total_cmp(&b.compute_mean_bytes()))
}
