//! Means and variances, and their estimation from samples.

/// The mean and the variance of each element of a vector.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moments<'a> {
    /// The means.
    pub mean: &'a [f32],
    /// The variances, in the same order.
    pub variance: &'a [f32],
}

/// The running mean and variance of each output over weighted samples, by Welford's algorithm.
#[derive(Debug, Default)]
pub(crate) struct RunningMoments {
    total_weight: f64,
    accumulators: Vec<Accumulator>,
    mean: Vec<f32>,
    variance: Vec<f32>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Accumulator {
    mean: f64,
    squared_deviations: f64,
}

impl RunningMoments {
    /// Discards all samples.
    pub fn reset(&mut self, output_count: usize) {
        self.total_weight = 0.0;
        self.accumulators.clear();
        self.accumulators.resize(output_count, Accumulator::default());
    }

    /// Adds `sample` with a positive frequency `weight`. Values past the output count are ignored.
    pub fn add_sample(&mut self, sample: &[f32], weight: f64) {
        self.total_weight += weight;
        let fraction = weight / self.total_weight;
        for (accumulator, &value) in self.accumulators.iter_mut().zip(sample) {
            let deviation = f64::from(value) - accumulator.mean;
            accumulator.mean += deviation * fraction;
            accumulator.squared_deviations +=
                weight * deviation * (f64::from(value) - accumulator.mean);
        }
    }

    pub fn iter_means(&self) -> impl Iterator<Item = f32> {
        self.accumulators.iter().map(|accumulator| accumulator.mean as f32)
    }

    /// Computes the sample mean and the unbiased sample variance.
    pub fn compute_moments(&mut self) -> Moments<'_> {
        let degrees_of_freedom = (self.total_weight - 1.0).max(1.0);
        self.mean.clear();
        self.variance.clear();
        for accumulator in &self.accumulators {
            self.mean.push(accumulator.mean as f32);
            self.variance.push((accumulator.squared_deviations / degrees_of_freedom) as f32);
        }
        Moments { mean: &self.mean, variance: &self.variance }
    }
}
