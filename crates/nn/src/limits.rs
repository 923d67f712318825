//! Limits on the size of a model. `docs/uncertainty.md` lists them for users.

/// The maximum size of an ONNX file.
pub const MAX_FILE_BYTES: u64 = 128 << 20;
/// The maximum number of nodes, initializers, inputs and outputs in an ONNX file, in total.
pub const MAX_GRAPH_ITEMS: usize = 20_000;
/// The maximum number of nodes after recurrent layers are unrolled.
pub const MAX_UNROLLED_NODES: usize = 200_000;
/// The maximum number of axes of a tensor.
pub const MAX_RANK: usize = 8;
/// The maximum number of weights, including those that folding and packing add.
pub const MAX_WEIGHTS: usize = 1 << 25;
/// The maximum number of elements in one tensor that is computed at run time.
pub const MAX_TENSOR_ELEMENTS: usize = 1 << 22;
/// The maximum number of elements in all run-time tensors and index tables.
pub const MAX_TOTAL_ELEMENTS: usize = 1 << 24;
/// The maximum number of multiply-adds in one forward pass.
pub const MAX_OPERATIONS: usize = 1 << 30;

/// A model exceeds a size limit.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the model has {count} or more {quantity}; the limit is {limit}")]
pub struct LimitError {
    quantity: &'static str,
    count: usize,
    limit: usize,
}

/// The running total of one limited quantity.
#[derive(Debug)]
pub(crate) struct Quota {
    quantity: &'static str,
    count: usize,
    limit: usize,
}

impl Quota {
    pub const fn new(quantity: &'static str, limit: usize) -> Self {
        Self { quantity, count: 0, limit }
    }

    pub const fn for_weights() -> Self {
        Self::new("weights", MAX_WEIGHTS)
    }

    /// Adds the product of `factors` to the total. Call it before the allocation that it covers.
    /// A zero factor counts as 1, so that an empty tensor cannot hide an oversized axis.
    pub fn reserve(&mut self, factors: &[usize]) -> Result<(), LimitError> {
        let product = factors.iter().fold(1usize, |product, &n| product.saturating_mul(n.max(1)));
        self.count = self.count.saturating_add(product);
        let Self { quantity, count, limit } = *self;
        (count <= limit).ok_or(LimitError { quantity, count, limit })
    }
}

/// The quotas of one graph.
#[derive(Debug)]
pub(crate) struct GraphQuotas {
    nodes: Quota,
    pub elements: Quota,
    pub operations: Quota,
    pub weights: Quota,
}

impl GraphQuotas {
    pub const fn new() -> Self {
        Self {
            nodes: Quota::new("nodes after unrolling", MAX_UNROLLED_NODES),
            elements: Quota::new("tensor elements in total", MAX_TOTAL_ELEMENTS),
            operations: Quota::new("multiply-adds per pass", MAX_OPERATIONS),
            weights: Quota::for_weights(),
        }
    }

    /// Accounts for one node whose output has this `shape`.
    pub fn reserve_node(&mut self, shape: &[usize]) -> Result<(), LimitError> {
        check_tensor_size(shape)?;
        self.nodes.reserve(&[1])?;
        self.elements.reserve(shape)
    }
}

/// Checks `shape` against [`MAX_TENSOR_ELEMENTS`].
pub(crate) fn check_tensor_size(shape: &[usize]) -> Result<(), LimitError> {
    Quota::new("elements in one tensor", MAX_TENSOR_ELEMENTS).reserve(shape)
}
