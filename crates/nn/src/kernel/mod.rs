//! The SIMD kernels. Each is written once and compiled for every instruction set.
//!
//! Code that is generic over `Simd` is `#[inline(always)]`: only code that is inlined into a
//! `dispatch!` may use the instructions that it selects.

mod activation;
mod batch;
pub(crate) mod elementwise;
mod function;
mod gaussian;
mod matrix;
mod padded_matrix;
mod panels;
mod piecewise_linear;
pub(crate) mod rows;
pub(crate) mod shared_variance;
mod simd;
pub(crate) mod sparse;
mod tanh;

pub(crate) use activation::{ActivationKernel, Linearisation};
pub(crate) use batch::Batch;
pub(crate) use function::{Function, ScalarFunction, SmoothFunction};
pub(crate) use gaussian::exp_in_place;
pub(crate) use matrix::{PADDING_OFFSET, PackedMatrix, Patches};
pub(crate) use padded_matrix::{Gaussians, PaddedMatrix};
pub(crate) use panels::Precision;
pub use simd::InstructionSet;
