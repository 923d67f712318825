//! The activation functions of dense layers.

use serde::{Deserialize, Serialize};

/// The knots `(x, y)` of the minimax seven-piece approximation of tanh.
pub(crate) const TANH_KNOTS: ([f32; 6], [f32; 6]) = (
    [-2.3638, -1.2269, -0.588, 0.588, 1.2269, 2.3638],
    [-1.0, -0.8594, -0.5455, 0.5455, 0.8594, 1.0],
);

/// The function that a layer applies to each of its outputs.
///
/// The variant order is part of the wire protocol, and the names are part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Activation {
    /// `x`.
    Identity,
    /// `max(x, 0)`.
    Relu,
    /// `x` for positive `x`, and this slope times `x` otherwise.
    LeakyRelu(f32),
    /// `x` clamped to two bounds, either of which may be infinite.
    Clip {
        /// The lower bound.
        min: f32,
        /// The upper bound.
        max: f32,
    },
    /// The hyperbolic tangent.
    Tanh,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// ApDeepSense's approximation of tanh by seven linear pieces. The maximum error is 0.018.
    TanhPieces,
}

impl Activation {
    /// Whether this is a ReLU or a leaky ReLU. They are positively homogeneous, so they commute
    /// with dropout.
    pub(crate) fn is_rectifier(self) -> bool {
        matches!(self, Self::Relu | Self::LeakyRelu(_))
    }

    /// Evaluates the function at `x`.
    #[inline]
    pub fn apply(self, x: f32) -> f32 {
        match self {
            Self::Identity => x,
            Self::Relu => x.max(0.0),
            Self::LeakyRelu(slope) => x.max(0.0) + slope * x.min(0.0),
            Self::Clip { min, max } => x.max(min).min(max),
            Self::Tanh => x.tanh(),
            Self::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Self::TanhPieces => interpolate_tanh(x),
        }
    }

    /// Whether a slope is finite, and bounds are in increasing order.
    pub(crate) fn is_valid(self) -> bool {
        match self {
            Self::LeakyRelu(slope) => slope.is_finite(),
            Self::Clip { min, max } => min < max,
            _ => true,
        }
    }
}

fn interpolate_tanh(x: f32) -> f32 {
    let (xs, ys) = TANH_KNOTS;
    let previous = xs.iter().rposition(|&knot| x > knot);
    let slope = match previous {
        Some(k) if k + 1 < xs.len() => (ys[k + 1] - ys[k]) / (xs[k + 1] - xs[k]),
        _ => 0.0,
    };
    let k = previous.unwrap_or(0);
    ys[k] + slope * (x - xs[k])
}
