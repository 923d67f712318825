//! Classifies each slice, and keeps the token buckets that limit what a device sends.

use rand::RngExt;
use rand::rngs::Xoshiro256PlusPlus;
use reticent_model::{LocalInference, RepeatStatistics, TokenBucket, is_coin_round};
use reticent_protocol::{Acquisition, DeviceConfig, Gate, GateParameters, RandomSampling, Round};

use crate::snapshot::v1::{DrawnTokens, SavedTokens, SendPolicyRecord};

/// The capacity and the refill per round of the buckets for alarms and for outliers.
const BURST_CAPACITY: f64 = 10.0;
const BURST_REFILL: f64 = 0.01;

/// The gate's parameters, the random sampling and the token buckets.
#[derive(Debug)]
pub struct SendPolicy {
    gate_parameters: Option<GateParameters>,
    budget: TokenBucket,
    /// The only limit on alarms, which do not consume `budget`.
    alarm_tokens: TokenBucket,
    /// Prevents a long series of outliers from consuming all of `budget`.
    outlier_tokens: TokenBucket,
    /// The alarm class of the previous slice.
    active_alarm: Option<u8>,
    was_outlier: bool,
    previous_slice: Vec<f32>,
    repeat_count: u32,
    repeats: RepeatStatistics,
    rng: Xoshiro256PlusPlus,
}

impl SendPolicy {
    pub fn restore(record: SendPolicyRecord, rng: Xoshiro256PlusPlus) -> Self {
        let restore_burst = |DrawnTokens { count }| TokenBucket(BURST_CAPACITY - f64::from(count));
        SendPolicy {
            gate_parameters: record.gate_parameters.map(Into::into),
            budget: TokenBucket(record.budget.count),
            alarm_tokens: restore_burst(record.alarm_tokens),
            outlier_tokens: restore_burst(record.outlier_tokens),
            active_alarm: record.active_alarm,
            was_outlier: false,
            previous_slice: Vec::new(),
            repeat_count: 0,
            repeats: RepeatStatistics::default(),
            rng,
        }
    }

    pub fn snapshot(&self) -> SendPolicyRecord {
        let save_burst =
            |TokenBucket(count)| DrawnTokens { count: (BURST_CAPACITY - count) as f32 };
        SendPolicyRecord {
            gate_parameters: self.gate_parameters.map(Into::into),
            budget: SavedTokens { count: self.budget.0 },
            alarm_tokens: save_burst(self.alarm_tokens),
            outlier_tokens: save_burst(self.outlier_tokens),
            active_alarm: self.active_alarm,
        }
    }

    pub fn gate_parameters(&self) -> Option<GateParameters> {
        self.gate_parameters
    }

    pub fn set_gate_parameters(&mut self, parameters: GateParameters) {
        self.gate_parameters = Some(parameters);
    }

    /// Adds the tokens that one slice earns.
    pub fn refill_tokens(&mut self, config: &DeviceConfig) {
        self.budget.refill_budget(config.hard_budget.unwrap_or(0.0), 1);
        self.alarm_tokens.refill(BURST_REFILL, BURST_CAPACITY);
        self.outlier_tokens.refill(BURST_REFILL, BURST_CAPACITY);
    }

    /// Returns whether the slice with this `inference` starts an alarm that may be sent.
    pub fn detect_alarm(&mut self, inference: Option<&LocalInference>) -> bool {
        let alarm = inference.and_then(|inference| inference.alarm);
        let has_changed = std::mem::replace(&mut self.active_alarm, alarm) != alarm;
        alarm.is_some() && has_changed && self.alarm_tokens.try_consume(1.0)
    }

    /// Makes an ongoing alarm count as a new one at the next slice.
    pub fn reset_alarm(&mut self) {
        self.active_alarm = None;
    }

    /// Returns whether `values` must be reported although they may be near the held slice: they
    /// have turned into an outlier, or the sensor has become stuck or has recovered.
    pub fn detect_transition(&mut self, values: &[f32], is_outlier: bool) -> bool {
        let was_stuck = self.is_stuck();
        if self.previous_slice == values {
            self.repeat_count = self.repeat_count.saturating_add(1);
        } else {
            self.repeats.record_run(std::mem::take(&mut self.repeat_count));
            values.clone_into(&mut self.previous_slice);
        }
        let was_outlier = std::mem::replace(&mut self.was_outlier, is_outlier);
        was_stuck != self.is_stuck()
            || (is_outlier && !was_outlier && self.outlier_tokens.try_consume(1.0))
    }

    /// The `values` of the last [`detect_transition`](Self::detect_transition).
    pub fn previous_slice(&self) -> &[f32] {
        &self.previous_slice
    }

    pub fn is_stuck(&self) -> bool {
        self.repeats.is_stuck(self.repeat_count)
    }

    /// Returns the number of slices that the budget allows now.
    pub fn count_affordable_slices(&self, config: &DeviceConfig) -> usize {
        config.hard_budget.map_or(usize::MAX, |_| self.budget.0 as usize)
    }

    /// Charges `count` affordable slices to the budget.
    pub fn consume_budget(&mut self, count: usize) {
        self.budget.try_consume(count as f64);
    }

    /// Returns whether the slice of `round` is sent with a fixed frame, and charges it if so.
    /// `inference` is `None` if the device has no weights.
    pub fn select_slice(
        &mut self,
        config: &DeviceConfig,
        round: Round,
        inference: Option<&LocalInference>,
    ) -> bool {
        // Until the device has weights, the coordinator can train only on its raw slices.
        if config.needs_weights() && inference.is_none() {
            return true;
        }
        let is_sampled = match config.random_sampling {
            RandomSampling::Independent(rate) => self.rng.random::<f32>() < rate,
            RandomSampling::Shared(rate) => is_coin_round(round, rate),
        };
        let is_selected = is_sampled
            || inference.is_some_and(|inference| {
                (inference.is_outlier && self.outlier_tokens.try_consume(1.0))
                    || self.is_uncertain(config, inference)
            });
        is_selected && (config.hard_budget.is_none() || self.budget.try_consume(1.0))
    }

    fn is_uncertain(&self, config: &DeviceConfig, inference: &LocalInference) -> bool {
        let (Some(Gate::Uncertainty(acquisition)), Some(parameters)) =
            (config.gate, self.gate_parameters)
        else {
            return false;
        };
        let uncertainty = inference.compute_uncertainty(match acquisition {
            Acquisition::LeastConfident => reticent_nn::Acquisition::LeastConfident,
            Acquisition::Margin => reticent_nn::Acquisition::Margin,
            Acquisition::Entropy => reticent_nn::Acquisition::Entropy,
            Acquisition::Variance => reticent_nn::Acquisition::Variance,
        });
        uncertainty * parameters.balance > parameters.threshold
    }
}
