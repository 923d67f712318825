//! Instruction set selection, and the vector types that the kernels share.

use std::fmt;

use fearless_simd::{Level, dispatch, f32x16, mask32x16, prelude::*};

/// The operand of activation kernels. Their long dependency chains would stall the pipeline, so
/// this type spans several native vectors, whose instructions interleave.
pub(super) type Wide<S> = f32x16<S>;
/// The number of lanes in a [`Wide`].
pub(super) const WIDE: usize = 16;

/// A function's value and derivative at one point.
pub(super) struct Tangent<S: Simd> {
    pub value: Wide<S>,
    pub slope: Wide<S>,
}

/// The moments of `f(x)` for a Gaussian `x`, and the expected slope `E[f'(x)]`.
pub(super) struct ActivationMoments<S: Simd> {
    pub mean: Wide<S>,
    pub variance: Wide<S>,
    pub slope: Wide<S>,
}

impl<S: Simd> ActivationMoments<S> {
    #[inline(always)]
    pub fn select(mask: mask32x16<S>, if_true: Self, if_false: Self) -> Self {
        Self {
            mean: mask.select(if_true.mean, if_false.mean),
            variance: mask.select(if_true.variance, if_false.variance),
            slope: mask.select(if_true.slope, if_false.slope),
        }
    }
}

/// A SIMD instruction set that this processor supports.
#[derive(Clone, Copy, Debug)]
pub struct InstructionSet(pub(super) Level);

impl InstructionSet {
    /// Detects the fastest supported instruction set.
    pub fn detect() -> Self {
        Self(Level::new())
    }

    /// Detects all supported instruction sets, fastest first.
    pub fn detect_all() -> Vec<Self> {
        let best = Level::new();
        #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
        if let Some(sse2) = best.as_sse2() {
            let levels = [
                best.as_avx512().map(Level::Avx512),
                best.as_avx2().map(Level::Avx2),
                best.as_sse4_2().map(Level::Sse4_2),
                Some(Level::Sse2(sse2)),
            ];
            return levels.into_iter().flatten().map(Self).collect();
        }
        vec![Self(best)]
    }

    /// The number of `f32` values in a native vector.
    pub fn lane_count(self) -> usize {
        fn lane_count<S: Simd>(_: S) -> usize {
            S::f32s::LEN
        }
        dispatch!(self.0, simd => lane_count(simd))
    }

    /// Whether it has fused multiply-add, which makes large matrix products memory-bound.
    pub(super) fn has_fma(self) -> bool {
        cfg!(target_arch = "aarch64") || self.lane_count() > 4
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self.0 {
            #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
            Level::Avx512(_) => "avx512",
            #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
            Level::Avx2(_) => "avx2",
            #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
            Level::Sse4_2(_) => "sse4.2",
            #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
            Level::Sse2(_) => "sse2",
            #[cfg(target_arch = "aarch64")]
            Level::Neon(_) => "neon",
            _ => "portable",
        })
    }
}
