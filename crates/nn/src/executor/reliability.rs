//! Decides whether moment propagation is reliable: from the graph's structure, and for each input
//! from the sources of its variance.
//!
//! The thresholds are empirical. On trained networks, sds beyond them were often over 15% wrong.

use std::fmt;

use super::{
    operators::{Add, OperatorKind},
    plan::{Instruction, Plan},
    secants::MAX_SECANTS,
};

/// With more outputs, the reverse sweep costs about as much as sampling.
const MAX_SWEPT_OUTPUTS: usize = 512;
/// The maximum number of values that a reverse sweep or a batch of secants may hold.
const MAX_SWEEP_VALUES: usize = 1 << 26;
/// Clark's approximation is biased for larger pooling windows.
const MAX_POOLING_TAPS: usize = 9;
/// The odds of a dropout rate of 0.2, with a margin for rounding. Stronger dropout inflates the
/// scale of a later layer normalisation, which the secants' forward passes do not reproduce.
const MAX_NORMALISED_ODDS: f32 = 0.251;

// The maximum fraction of an output's variance from each `NoiseSource`.
const MAX_POOLING_FRACTION: f32 = 0.05;
const MAX_ACTIVATION_FRACTION: f32 = 0.18;
/// A classifier's gates saturate, which makes its tails heavier than those of a single regression.
const MAX_GATED_FRACTION_MULTI_OUTPUT: f32 = 0.3;
const MAX_GATED_FRACTION_SINGLE_OUTPUT: f32 = 0.75;

/// Why [`Method::Correlated`](crate::Method::Correlated) falls back to Monte Carlo sampling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SamplingReason {
    /// This ONNX operator follows dropout, and has no accurate moment rule.
    Operator(&'static str),
    /// An output is a nonlinear function of the last layer, so rare masks dominate its variance.
    OutputNonlinearity,
    /// No dropout follows a recurrent or gated layer, so rare masks dominate the variance.
    GateWithoutDropout,
    /// An activation or max pooling follows dropout with no layer between them, so its input is not
    /// Gaussian.
    MaskedNonlinearity,
    /// A max pooling window with this many taps follows dropout.
    WidePooling(usize),
    /// Max pooling or a recurrent or gated layer follows channel dropout.
    ChannelDropout,
    /// Layer normalisation follows dropout with a rate above 0.2.
    NormalisedDropout,
    /// Layer normalisation at several positions follows dropout.
    NormalisedSequence,
    /// One reverse sweep per output would take too much time or memory.
    TooManyOutputs,
    /// For this input, too much of an output's variance comes from the named kind of operator.
    NonlinearVariance(&'static str),
}

impl fmt::Display for SamplingReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Operator(name) => {
                write!(f, "{name} follows dropout and has no accurate moment rule")
            }
            Self::OutputNonlinearity => write!(f, "a nonlinear function follows the last layer"),
            Self::GateWithoutDropout => {
                write!(f, "no dropout follows the last recurrent or gated layer")
            }
            Self::MaskedNonlinearity => {
                write!(f, "an activation or max pooling follows dropout with no layer between them")
            }
            Self::WidePooling(tap_count) => write!(
                f,
                "max pooling over {tap_count} values follows dropout; the limit is {MAX_POOLING_TAPS}"
            ),
            Self::ChannelDropout => {
                write!(f, "max pooling or a gated layer follows channel dropout")
            }
            Self::NormalisedDropout => {
                write!(f, "layer normalisation follows a dropout rate above 0.2")
            }
            Self::NormalisedSequence => {
                write!(f, "layer normalisation at several positions follows dropout")
            }
            Self::TooManyOutputs => {
                write!(f, "the model is too large for one reverse sweep per output")
            }
            Self::NonlinearVariance(source) => {
                write!(f, "too much of the variance comes from {source}")
            }
        }
    }
}

/// The class of an instruction's noise, by how accurately the sweep accounts for it.
#[derive(Clone, Copy, Debug, Default)]
pub enum NoiseSource {
    /// A mask with no gate after it.
    #[default]
    Dropout,
    Activation,
    Pooling,
    /// Any noise that passes through a gate.
    Gated,
}

/// For each [`NoiseSource`], its contribution to the variance of each output.
pub type VarianceComponents = [Vec<f32>; 4];

/// Which kinds of path lead from an instruction's result to the output.
#[derive(Clone, Copy, Debug, Default)]
struct Paths {
    has_nonlinearity: bool,
    has_gate: bool,
    has_normalisation: bool,
    lacks_mixing: bool,
    lacks_dropout: bool,
    /// Reaches max pooling, or an activation other than a rectifier, before any layer.
    has_unmixed_nonlinearity: bool,
    /// Reaches a rectifier before any layer or sum. After a residual sum, rectifiers are accurate.
    has_unmixed_rectifier: bool,
}

#[derive(Debug)]
pub struct Analysis {
    /// A reason that applies to every input.
    pub sampling_reason: Option<SamplingReason>,
    /// The dropout instructions that a nonlinearity follows.
    pub nonlinear_dropouts: Vec<usize>,
    /// Whether one nonlinearity follows another, both after dropout.
    pub has_stacked_nonlinearities: bool,
    /// One per instruction.
    pub noise_sources: Vec<NoiseSource>,
}

pub fn analyse_plan(plan: &Plan) -> Analysis {
    let noise_sources = vec![NoiseSource::default(); plan.instructions.len()];
    let mut analysis = Analysis {
        sampling_reason: None,
        nonlinear_dropouts: Vec::new(),
        has_stacked_nonlinearities: false,
        noise_sources,
    };
    let mut paths = vec![Paths::default(); plan.instructions.len()];
    paths[plan.output.source] =
        Paths { lacks_mixing: true, lacks_dropout: true, ..Paths::default() };
    let instructions = plan.instructions.iter().enumerate().rev();
    for (index, instruction) in instructions.filter(|(_, instruction)| instruction.is_random()) {
        let (downstream, kind) = (paths[index], instruction.operator.kind());
        analysis.sampling_reason =
            analysis.sampling_reason.or(check_instruction(instruction, downstream));
        analysis.noise_sources[index] = match kind {
            _ if downstream.has_gate || kind == OperatorKind::Gate => NoiseSource::Gated,
            OperatorKind::Pooling(_) => NoiseSource::Pooling,
            _ if kind.is_linear() => NoiseSource::Dropout,
            _ => NoiseSource::Activation,
        };
        analysis.has_stacked_nonlinearities |= !kind.is_linear() && downstream.has_nonlinearity;
        if instruction.dropout.is_some() && downstream.has_nonlinearity {
            analysis.nonlinear_dropouts.push(index);
        }
        let (is_rectifier, is_pointwise) =
            (instruction.is_rectifier(), kind == OperatorKind::Pointwise);
        let has_unmixed_nonlinearity = match kind {
            _ if is_rectifier || is_pointwise => downstream.has_unmixed_nonlinearity,
            OperatorKind::Activation | OperatorKind::Pooling(_) => true,
            _ => false,
        };
        let is_sum = instruction.downcast_operator::<Add>().is_some();
        let has_unmixed_rectifier =
            is_rectifier || is_pointwise && !is_sum && downstream.has_unmixed_rectifier;
        for operand in &instruction.operands {
            let upstream = &mut paths[operand.source];
            upstream.has_nonlinearity |= downstream.has_nonlinearity || !kind.is_linear();
            upstream.has_gate |= downstream.has_gate || kind == OperatorKind::Gate;
            upstream.has_normalisation |=
                downstream.has_normalisation || kind == OperatorKind::Normalisation;
            upstream.lacks_mixing |= downstream.lacks_mixing && kind != OperatorKind::Mixing;
            upstream.lacks_dropout |= downstream.lacks_dropout && instruction.dropout.is_none();
            upstream.has_unmixed_nonlinearity |= has_unmixed_nonlinearity;
            upstream.has_unmixed_rectifier |= has_unmixed_rectifier;
        }
    }
    let dropouts = plan.instructions.iter().flat_map(|instruction| &instruction.dropout);
    let values_per_row =
        plan.compute_working_set() + dropouts.map(|dropout| dropout.mask_len()).sum::<usize>();
    let sweep_values = values_per_row.saturating_mul(plan.output_count.max(1 + MAX_SECANTS));
    if plan.output_count > MAX_SWEPT_OUTPUTS || sweep_values > MAX_SWEEP_VALUES {
        analysis.sampling_reason.get_or_insert(SamplingReason::TooManyOutputs);
    }
    analysis
}

/// Checks an `instruction` that depends on dropout, given the paths `downstream` of it.
fn check_instruction(instruction: &Instruction, downstream: Paths) -> Option<SamplingReason> {
    let is_strong_dropout =
        instruction.dropout.is_some_and(|dropout| dropout.odds > MAX_NORMALISED_ODDS);
    let is_masked_nonlinearity = instruction.dropout.is_some()
        && (downstream.has_unmixed_nonlinearity || downstream.has_unmixed_rectifier);
    Some(match instruction.operator.kind() {
        OperatorKind::Approximate(name) => SamplingReason::Operator(name),
        OperatorKind::Gate if downstream.lacks_dropout => SamplingReason::GateWithoutDropout,
        OperatorKind::Pooling(tap_count) if tap_count > MAX_POOLING_TAPS => {
            SamplingReason::WidePooling(tap_count)
        }
        OperatorKind::Gate | OperatorKind::Pooling(_) if instruction.has_shared_variance() => {
            SamplingReason::ChannelDropout
        }
        OperatorKind::Normalisation if instruction.extent.row_count > 1 => {
            SamplingReason::NormalisedSequence
        }
        kind if !kind.is_linear() && downstream.lacks_mixing => SamplingReason::OutputNonlinearity,
        _ if is_strong_dropout && downstream.has_normalisation => SamplingReason::NormalisedDropout,
        _ if is_masked_nonlinearity => SamplingReason::MaskedNonlinearity,
        _ => return None,
    })
}

/// Checks the `components` of the swept `variances` of one input.
pub fn check_components(
    components: &VarianceComponents,
    variances: &[f32],
) -> Option<SamplingReason> {
    let max_gated_fraction = match variances.len() {
        1 => MAX_GATED_FRACTION_SINGLE_OUTPUT,
        _ => MAX_GATED_FRACTION_MULTI_OUTPUT,
    };
    let limits = [
        (NoiseSource::Gated, max_gated_fraction, "recurrent or gated layers"),
        (NoiseSource::Pooling, MAX_POOLING_FRACTION, "max pooling"),
        (NoiseSource::Activation, MAX_ACTIVATION_FRACTION, "activations"),
    ];
    limits.into_iter().find_map(|(source, max_fraction, name)| {
        let mut pairs = components[source as usize].iter().zip(variances);
        let is_exceeded = pairs.any(|(component, total)| *component > max_fraction * total);
        is_exceeded.then_some(SamplingReason::NonlinearVariance(name))
    })
}
