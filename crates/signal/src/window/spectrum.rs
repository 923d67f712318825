//! Power spectra in bounded memory: the mean periodogram of Hann-windowed segments (Bartlett).
//!
//! All frequencies in this module are in cycles per sample.

use std::f64::consts::PI;
use std::ops::Range;

use rustfft::algorithm::Radix4;
use rustfft::num_complex::Complex;
use rustfft::{Fft, FftDirection};

/// At 10 kHz, a segment of this length resolves 0.6 Hz.
pub(super) const SEGMENT_SAMPLES: usize = 1 << 14;
/// The envelope is that of the signal above this frequency, where impacts excite resonances.
pub(super) const ENVELOPE_CUTOFF: f64 = 0.125;
const MIN_SAMPLES: usize = 4;

/// Accumulates the spectrum of a signal, of its envelope, or of both.
pub(super) struct SpectrumAnalyzer {
    segment: Vec<f64>,
    pub signal: Option<Periodogram>,
    pub envelope: Option<Periodogram>,
}

impl SpectrumAnalyzer {
    pub fn new(has_signal: bool, has_envelope: bool) -> Self {
        Self {
            segment: Vec::new(),
            signal: has_signal.then(Periodogram::default),
            envelope: has_envelope.then(Periodogram::default),
        }
    }

    pub fn push(&mut self, value: f64) {
        self.segment.push(value);
        if self.segment.len() == SEGMENT_SAMPLES {
            self.flush();
        }
    }

    /// Adds the buffered samples to the periodograms.
    pub fn flush(&mut self) {
        if self.segment.len() >= MIN_SAMPLES {
            self.signal.iter_mut().for_each(|signal| signal.add_segment(&self.segment));
            if let Some(envelope) = &mut self.envelope {
                envelope.add_segment(&compute_envelope(&self.segment));
            }
        }
        self.segment.clear();
    }
}

#[derive(Default)]
pub(super) struct Periodogram {
    /// The energy per bin, from 0 to the Nyquist frequency.
    energies: Vec<f64>,
    /// The sum of the squared window coefficients, which converts energy to power.
    window_energy: f64,
}

impl Periodogram {
    fn add_segment(&mut self, samples: &[f64]) {
        let count = samples.len();
        let length =
            if self.energies.is_empty() { count.next_power_of_two() } else { SEGMENT_SAMPLES };
        let mut bins = center_and_pad(samples, length);
        for (index, bin) in bins[..count].iter_mut().enumerate() {
            let coefficient = (PI * (index as f64 + 0.5) / count as f64).sin().powi(2);
            bin.re *= coefficient;
            self.window_energy += coefficient * coefficient;
        }
        transform(&mut bins, FftDirection::Forward);
        self.energies.resize(length / 2 + 1, 0.0);
        for (index, (energy, bin)) in self.energies.iter_mut().zip(bins).enumerate() {
            let sides = if index == 0 || index == length / 2 { 1.0 } else { 2.0 };
            *energy += sides * bin.norm_sqr() / length as f64;
        }
    }

    /// Returns the power in `band`, weighted by `gain` at each frequency. NaN if there is no segment.
    pub fn integrate(&self, band: Range<f64>, gain: impl Fn(f64) -> f64) -> f64 {
        let length = 2.0 * (self.energies.len() as f64 - 1.0);
        let (low, high) = (band.start * length, band.end * length);
        // A bin on an edge counts in part, so that one sample more or less changes little.
        let overlap = |bin: f64| (high.min(bin + 0.5) - low.max(bin - 0.5)).max(0.0);
        let bins = self.energies.iter().enumerate().take((high + 2.0) as usize).skip(low as usize);
        let energies = bins.map(|(index, energy)| {
            // Bin 0 extends only upward, so it is half as wide as the others.
            let fraction = if index == 0 { 2.0 * overlap(0.0) } else { overlap(index as f64) };
            energy * fraction * gain(index as f64 / length)
        });
        energies.fold(0.0, |sum, energy| sum + energy) / self.window_energy
    }
}

/// Returns the magnitude of the analytic signal of `samples` above [`ENVELOPE_CUTOFF`].
fn compute_envelope(samples: &[f64]) -> Vec<f64> {
    let length = samples.len().next_power_of_two();
    let mut bins = center_and_pad(samples, length);
    transform(&mut bins, FftDirection::Forward);
    bins[..(ENVELOPE_CUTOFF * length as f64).ceil() as usize].fill(Complex::ZERO);
    bins[length / 2] /= 2.0;
    bins[length / 2 + 1..].fill(Complex::ZERO);
    transform(&mut bins, FftDirection::Inverse);
    bins[..samples.len()].iter().map(|bin| 2.0 * bin.norm_sqr().sqrt() / length as f64).collect()
}

/// Subtracts the mean from `samples`, and pads them with zeros to `length`.
fn center_and_pad(samples: &[f64], length: usize) -> Vec<Complex<f64>> {
    let mean = samples.iter().sum::<f64>() / samples.len() as f64;
    let centered = samples.iter().map(|sample| Complex::from(sample - mean));
    centered.chain(std::iter::repeat(Complex::ZERO)).take(length).collect()
}

/// Uses one algorithm on powers of two, because the planner would link all of them into the agent.
fn transform(bins: &mut [Complex<f64>], direction: FftDirection) {
    Radix4::new(bins.len(), direction).process(bins);
}
