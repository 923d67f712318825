//! The exponential function and the standard normal distribution, on vectors.

use std::f32::consts::{LN_2, LOG2_E};

use fearless_simd::{dispatch, prelude::*};

use super::simd::{InstructionSet, WIDE, Wide};

/// Tails beyond this many standard deviations are flushed to zero, which avoids subnormals.
const MAX_Z_SCORE: f32 = 6.5;

/// `2^x` for `x` from -126 to 127, to a relative error of 4e-7.
#[inline(always)]
pub fn exp2<S: Simd>(x: Wide<S>) -> Wide<S> {
    // A least-squares fit of 2^x on [-1/2, 1/2].
    const FIT: [f32; 6] = [1.0, LN_2, 0.240_224_2, 0.055_505_12, 0.009_660_87, 0.001_331_81];
    // Adding 1.5 * 2^23 rounds to an integer and leaves it, with the exponent's bias, in the low bits.
    const ROUND: f32 = 12_582_912.0 + 127.0;
    let rounded = x + ROUND;
    let power = Wide::from_bits(rounded.to_bits() << 23);
    let [fraction] = evaluate_polynomial([x - (rounded - ROUND)], FIT);
    power * fraction
}

/// Replaces each value with its exponential. No value may be positive.
pub fn exp_in_place(instruction_set: InstructionSet, values: &mut [f32]) {
    #[inline(always)]
    fn exp<S: Simd>(x: Wide<S>) -> Wide<S> {
        let power = x * LOG2_E;
        power.simd_lt(-125.0).select(Wide::splat(x.token(), 0.0), exp2(power))
    }
    #[inline(always)]
    fn exp_slice<S: Simd>(simd: S, values: &mut [f32]) {
        let (vectors, remainder) = values.as_chunks_mut::<WIDE>();
        for vector in vectors {
            exp(Wide::from_slice(simd, vector)).store_slice(vector);
        }
        let last = exp(Wide::from_fn(simd, |i| remainder.get(i).copied().unwrap_or(0.0)));
        remainder.copy_from_slice(&last.as_slice()[..remainder.len()]);
    }
    dispatch!(instruction_set.0, simd => exp_slice(simd, values));
}

/// The upper tail of the standard normal distribution, by the moments of `max(z - start, 0)`.
///
/// Relative errors are about a millionth up to a start of 3, and grow to 3e-4 at [`MAX_Z_SCORE`].
#[derive(Clone, Copy)]
pub struct Tail<S: Simd> {
    start: Wide<S>,
    /// `E[max(z - start, 0)]`.
    pub first: Wide<S>,
    /// `E[max(z - start, 0)^2]`.
    pub second: Wide<S>,
}

impl<S: Simd> Tail<S> {
    /// Computes the tail beyond `|z|` for each `z`. The `K` dependency chains are interleaved.
    #[inline(always)]
    pub fn beyond<const K: usize>(mut z: [Wide<S>; K]) -> [Self; K] {
        // Weighted minimax fits of the sixteenth root of `second`, and of `first / second`. Both
        // are smooth, so no exponential and no division is needed.
        const ROOT: [f32; 9] = [
            0.957_603_3,
            -9.550_679e-2,
            -1.159_328_1e-2,
            6.330_533e-8,
            2.557_009_3e-4,
            2.331_242_3e-5,
            -9.423_1e-6,
            8.076_903e-7,
            -2.364_026_8e-8,
        ];
        const RATIO: [f32; 8] = [
            0.797_884_6,
            0.273_239_43,
            3.707_752_4e-2,
            -1.816_732e-3,
            -6.843_037e-4,
            1.809_396_9e-4,
            -1.928_347_2e-5,
            8.119_375e-7,
        ];
        for z in &mut z {
            *z = z.abs().min(MAX_Z_SCORE);
        }
        let mut powers = evaluate_polynomial(z, ROOT);
        for _ in 0..4 {
            for power in &mut powers {
                *power *= *power;
            }
        }
        let (ratios, zero) = (evaluate_polynomial(z, RATIO), Wide::splat(z[0].token(), 0.0));
        let mut tails = [Self { start: zero, first: zero, second: zero }; K];
        for k in 0..K {
            let second = z[k].simd_lt(MAX_Z_SCORE).select(powers[k], zero);
            tails[k] = Self { start: z[k], first: second * ratios[k], second };
        }
        tails
    }

    /// `P(z > start)`.
    #[inline(always)]
    pub fn probability(&self) -> Wide<S> {
        self.start.mul_add(self.first, self.second)
    }

    /// The probability density at `start`.
    #[inline(always)]
    pub fn density(&self) -> Wide<S> {
        self.start.mul_add(self.probability(), self.first)
    }
}

/// Evaluates the polynomial with `coefficients`, in ascending degree, at each `x`.
#[inline(always)]
fn evaluate_polynomial<S: Simd, const K: usize, const N: usize>(
    x: [Wide<S>; K],
    coefficients: [f32; N],
) -> [Wide<S>; K] {
    let mut sums = [Wide::splat(x[0].token(), coefficients[N - 1]); K];
    for n in (0..N - 1).rev() {
        for k in 0..K {
            sums[k] = sums[k].mul_add(x[k], coefficients[n]);
        }
    }
    sums
}
