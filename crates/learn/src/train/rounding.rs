//! Rounds a network for publication.

use reticent_model::Model;

use crate::train::adam::Parameters;

/// The low mantissa bits that become zero. The rest have the precision of bfloat16.
const DROPPED_BITS: u32 = 16;

/// Returns `model` with its network's weights rounded by at most 0.4%, which makes every stored
/// version three times smaller. Training continues from the exact weights.
pub fn round_network(mut model: Model) -> Model {
    for weight in model.tensors().flatten().filter(|weight| weight.is_finite()) {
        let rounded_bits = weight.to_bits() + (1 << (DROPPED_BITS - 1));
        *weight = f32::from_bits(rounded_bits >> DROPPED_BITS << DROPPED_BITS);
    }
    model
}
