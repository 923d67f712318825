//! The running statistics of one channel within one round.

use std::time::Duration;

use super::feature::{Bands, Feature, VELOCITY_BAND, WindowConfig};
use super::spectrum::{ENVELOPE_CUTOFF, Periodogram, SEGMENT_SAMPLES, SpectrumAnalyzer};
use crate::value::Value;

/// The floor of a band's power before its logarithm is taken, for a constant signal.
const MIN_POWER: f64 = 1e-30;
/// Automatic bands span at most this ratio of frequencies: 10 Hz to 5 kHz at a rate of 10 kHz.
const MAX_FREQUENCY_RATIO: f64 = 500.0;
/// Automatic bands start at this many cycles per segment or more: the Hann window's half-width.
const MIN_CYCLES: f64 = 2.0;

/// One reading of one channel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample {
    /// The time since the epoch.
    pub time: Duration,
    /// The finite value.
    pub value: f64,
}

pub(super) struct Accumulator {
    last: Option<Sample>,
    /// The time at which the sensor last stated that it has no value, unless a reading followed.
    unavailable_at: Option<Duration>,
    count: u64,
    min: f64,
    max: f64,
    /// The first reading. Sums about it stay accurate with a large mean, and unlike Welford's
    /// method they need no division per reading.
    origin: f64,
    /// The sums of the first to fourth powers of the readings minus `origin`.
    power_sums: [f64; 4],
    analyzer: Option<Box<SpectrumAnalyzer>>,
}

impl Accumulator {
    pub fn new(config: &WindowConfig) -> Self {
        let has = |predicate: fn(&Feature) -> bool| config.features.iter().any(predicate);
        let has_spectrum =
            has(|feature| matches!(feature, Feature::Spectrum(_) | Feature::Velocity));
        let has_envelope = has(|feature| matches!(feature, Feature::Envelope(_)));
        Self {
            last: None,
            unavailable_at: None,
            count: 0,
            min: f64::INFINITY,
            max: f64::NEG_INFINITY,
            origin: 0.0,
            power_sums: [0.0; 4],
            analyzer: (has_spectrum || has_envelope)
                .then(|| Box::new(SpectrumAnalyzer::new(has_spectrum, has_envelope))),
        }
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    #[inline]
    pub fn push(&mut self, time: Duration, value: Value) {
        let is_latest = self.last.is_none_or(|last| last.time <= time);
        let Some(value) = value.number() else {
            if is_latest && !value.is_absent() {
                self.unavailable_at = Some(time);
            }
            return;
        };
        if is_latest {
            self.last = Some(Sample { time, value });
            self.unavailable_at.take_if(|unavailable_at| *unavailable_at <= time);
        }
        if self.count == 0 {
            self.origin = value;
        }
        self.count += 1;
        let deviation = value - self.origin;
        let square = deviation * deviation;
        let powers = [deviation, square, square * deviation, square * square];
        self.power_sums = std::array::from_fn(|index| self.power_sums[index] + powers[index]);
        // `value` is finite, so the NaN handling of `f64::min` and `f64::max` would be wasted.
        self.min = if value < self.min { value } else { self.min };
        self.max = if value > self.max { value } else { self.max };
        if let Some(analyzer) = &mut self.analyzer {
            analyzer.push(value);
        }
    }

    /// Replaces `held` with the value that this round leaves for later rounds.
    pub fn update_held(&self, held: &mut Option<Sample>) {
        *held = self.last.or(*held).filter(|_| self.unavailable_at.is_none());
    }

    /// Processes the buffered samples. It must be called before `compute_feature`.
    pub fn flush(&mut self) {
        self.analyzer.iter_mut().for_each(|analyzer| analyzer.flush());
    }

    /// Returns value `index` of `feature`, for samples at `rate` hertz in a round of `period`.
    /// The result is `None` or NaN if there are too few samples.
    pub fn compute_feature(
        &self,
        feature: Feature,
        index: usize,
        rate: f64,
        period: Duration,
    ) -> Option<f64> {
        let last = self.last?.value;
        let [offset, second, third, fourth] = self.power_sums.map(|sum| sum / self.count as f64);
        let (mean, square) = (self.origin + offset, offset * offset);
        let variance = (second - square).max(0.0);
        let compute_band = |periodogram: &Periodogram, bands, max_frequency: f64| match bands {
            Bands::Fixed { low, high } => periodogram.integrate(low / rate..high / rate, |_| 1.0),
            Bands::Automatic(band_count) => {
                let segment_samples = (rate * period.as_secs_f64()).min(SEGMENT_SAMPLES as f64);
                let ratio =
                    (max_frequency * segment_samples / MIN_CYCLES).clamp(2.0, MAX_FREQUENCY_RATIO);
                let edge = |index: usize| match index {
                    0 => 0.0,
                    _ => max_frequency * ratio.powf(index as f64 / band_count as f64 - 1.0),
                };
                let power = periodogram.integrate(edge(index)..edge(index + 1), |_| 1.0);
                (power + MIN_POWER).log10()
            }
        };
        let analyzer = self.analyzer.as_ref();
        Some(match feature {
            Feature::Last => last,
            Feature::Mean => mean,
            Feature::Sd => variance.sqrt(),
            Feature::Min => self.min,
            Feature::Max => self.max,
            Feature::Rms => (variance + mean * mean).sqrt(),
            Feature::PeakToPeak => self.max - self.min,
            Feature::Crest => (self.max - mean).max(mean - self.min) / variance.sqrt(),
            Feature::Skewness => {
                (third - offset * (3.0 * second - 2.0 * square)) / variance.powf(1.5)
            }
            Feature::Kurtosis => {
                let moment = fourth - 4.0 * offset * third + square * (6.0 * second - 3.0 * square);
                moment / variance.powi(2) - 3.0
            }
            Feature::Spectrum(bands) => compute_band(analyzer?.signal.as_ref()?, bands, 0.5),
            Feature::Envelope(bands) => {
                compute_band(analyzer?.envelope.as_ref()?, bands, ENVELOPE_CUTOFF)
            }
            Feature::Velocity => {
                // Integrating over time divides the amplitude at each frequency by 2πf.
                let gain = |frequency: f64| {
                    (std::f64::consts::TAU * (frequency * rate).max(VELOCITY_BAND.start / 2.0))
                        .powi(-2)
                };
                let band = VELOCITY_BAND.start / rate..VELOCITY_BAND.end / rate;
                1e3 * analyzer?.signal.as_ref()?.integrate(band, gain).sqrt()
            }
        })
    }
}
