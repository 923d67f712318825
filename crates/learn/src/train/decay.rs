//! Decoupled weight decay (Loshchilov and Hutter, 2019), inversely proportional to the number of
//! examples.
//!
//! Without it, branches trained on few examples fit spurious correlations. The trunk is exempt:
//! decay would equalise its weights across devices, and suppress the one device that observes a
//! rare class.

use reticent_model::{Model, OutputSpec};

use super::adam::Parameters;
use crate::vectorised;

/// The decay rate is this divided by the number of examples, as under a fixed Gaussian prior.
const PRIOR_STRENGTH: f32 = 300.0;
/// The rate does not increase further below this many examples, or the branches would underfit.
const MIN_EXAMPLES: usize = 100;
/// Classification uses no decay from this many examples, where it harms rare classes as much as it
/// helps. Regression still benefits.
const MAX_CLASSIFICATION_EXAMPLES: usize = 400;
/// Smaller weights do not decay, because their products would be subnormal and many times slower.
const MIN_DECAYED_WEIGHT: f32 = 1e-4;

/// Returns the decay per step and unit of learning rate, or `None` for no decay.
pub fn compute_rate(output_spec: OutputSpec, example_count: usize) -> Option<f32> {
    let is_needed = matches!(output_spec, OutputSpec::Regression(_))
        || example_count < MAX_CLASSIFICATION_EXAMPLES;
    is_needed.then(|| PRIOR_STRENGTH / example_count.max(MIN_EXAMPLES) as f32)
}

/// Divides the branch weights by `1 + decay`, which never changes a sign.
pub fn decay_branches(model: &mut Model, decay: f32) {
    let factor = 1.0 / (1.0 + decay);
    for weights in model.members.iter_mut().flat_map(|member| member.branch.layers.tensors()) {
        vectorised!(for weight in weights {
            *weight *= if weight.abs() < MIN_DECAYED_WEIGHT { 1.0 } else { factor };
        });
    }
}
