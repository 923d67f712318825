//! The table of supported ONNX operators.

use super::{
    arithmetic::*,
    builder::{GraphBuilder, Value},
    call::Call,
    layers::*,
    movement::*,
    recurrent::import_recurrent,
    windows::*,
};
use crate::onnx::{error::Rejection, proto};

pub const ML_DOMAIN: &str = "ai.onnx.ml";

#[derive(Clone, Copy)]
pub enum ImportFunction {
    SingleOutput(fn(&mut GraphBuilder, &Call) -> Result<Value, Rejection>),
    MultiOutput(fn(&mut GraphBuilder, &Call) -> Result<Vec<Value>, Rejection>),
}

pub struct OperatorImporter {
    pub name: &'static str,
    /// The attributes that `import` understands or may ignore, separated by spaces. Any other
    /// attribute could change the result, so it is rejected.
    pub attributes: &'static str,
    pub import: ImportFunction,
}

const fn single(
    name: &'static str,
    attributes: &'static str,
    import: fn(&mut GraphBuilder, &Call) -> Result<Value, Rejection>,
) -> OperatorImporter {
    OperatorImporter { name, attributes, import: ImportFunction::SingleOutput(import) }
}

const fn multi(
    name: &'static str,
    attributes: &'static str,
    import: fn(&mut GraphBuilder, &Call) -> Result<Vec<Value>, Rejection>,
) -> OperatorImporter {
    OperatorImporter { name, attributes, import: ImportFunction::MultiOutput(import) }
}

const POOL_ATTRIBUTES: &str =
    "auto_pad ceil_mode count_include_pad dilations kernel_shape pads storage_order strides";
const RANDOM_ATTRIBUTES: &str = "dtype high low seed shape";
const RECURRENT_ATTRIBUTES: &str =
    "activations direction hidden_size input_forget layout linear_before_reset";
const REDUCE_ATTRIBUTES: &str = "axes keepdims noop_with_empty_axes";

const DEFAULT_OPERATORS: &[OperatorImporter] = &[
    single("Abs", "", import_function),
    single("Add", "", import_add),
    single("AveragePool", POOL_ATTRIBUTES, import_pool),
    single(
        "BatchNormalization",
        "epsilon momentum spatial training_mode",
        import_batch_normalization,
    ),
    single("Cast", "round_mode saturate to", import_cast),
    single("Clip", "max min", import_function),
    single("Concat", "axis", import_concat),
    single("Constant", "value value_float value_floats value_int value_ints", import_constant),
    single("ConstantOfShape", "value", import_constant_of_shape),
    single("Conv", "auto_pad dilations group kernel_shape pads strides", import_conv),
    single("Div", "", import_div),
    single("Dropout", "ratio seed", import_dropout),
    single("Elu", "alpha", import_function),
    single("Equal", "", import_comparison),
    single("Erf", "", import_function),
    single("Exp", "", import_function),
    single("Expand", "", import_expand),
    single("Flatten", "axis", import_flatten),
    multi("GRU", RECURRENT_ATTRIBUTES, import_recurrent),
    single("Gather", "axis", import_gather),
    single("Gelu", "approximate", import_function),
    single("Gemm", "alpha beta transA transB", import_gemm),
    single("GlobalAveragePool", "", import_global_pool),
    single("GlobalMaxPool", "", import_global_pool),
    single("Greater", "", import_comparison),
    single("GreaterOrEqual", "", import_comparison),
    single("HardSigmoid", "alpha beta", import_hard_sigmoid),
    single("HardSwish", "", import_function),
    single("Identity", "", import_identity),
    multi("LSTM", RECURRENT_ATTRIBUTES, import_recurrent),
    single("LayerNormalization", "axis epsilon stash_type", import_layer_normalization),
    single("LeakyRelu", "alpha", import_function),
    single("Less", "", import_comparison),
    single("LessOrEqual", "", import_comparison),
    single("Log", "", import_function),
    single("LogSoftmax", "axis", import_softmax),
    single("MatMul", "", import_matmul),
    single("Max", "", import_extremum),
    single("MaxPool", POOL_ATTRIBUTES, import_pool),
    single("Min", "", import_extremum),
    single("Mul", "", import_mul),
    single("Neg", "", import_neg),
    single("Not", "", import_not),
    single("Pad", "mode pads value", import_pad),
    single("Pow", "", import_pow),
    multi("RNN", RECURRENT_ATTRIBUTES, import_recurrent),
    single("RandomUniform", RANDOM_ATTRIBUTES, import_random_uniform),
    single("RandomUniformLike", RANDOM_ATTRIBUTES, import_random_uniform),
    single("Reciprocal", "", import_function),
    single("ReduceMax", REDUCE_ATTRIBUTES, import_reduce),
    single("ReduceMean", REDUCE_ATTRIBUTES, import_reduce),
    single("ReduceSum", REDUCE_ATTRIBUTES, import_reduce),
    single("Relu", "", import_function),
    single("Reshape", "allowzero", import_reshape),
    single("Selu", "alpha gamma", import_selu),
    single("Shape", "end start", import_shape),
    single("Sigmoid", "", import_function),
    single("Slice", "axes ends starts", import_slice),
    single("Softmax", "axis", import_softmax),
    single("Softplus", "", import_function),
    multi("Split", "axis num_outputs split", import_split),
    single("Sqrt", "", import_function),
    single("Squeeze", "axes", import_squeeze),
    single("Sub", "", import_sub),
    single("Sum", "", import_add),
    single("Swish", "alpha", import_function),
    single("Tanh", "", import_function),
    single("Tile", "", import_tile),
    single("Transpose", "perm", import_transpose),
    single("Unsqueeze", "axes", import_unsqueeze),
    single("Where", "", import_where),
];

const ML_OPERATORS: &[OperatorImporter] = &[
    single("ArrayFeatureExtractor", "", import_array_feature_extractor),
    single("Scaler", "offset scale", import_scaler),
    // It only attaches class names to the columns.
    single("ZipMap", "classlabels_int64s classlabels_strings", import_identity),
];

pub fn is_default_domain(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

pub fn find_importer(node: &proto::Node) -> Option<&'static OperatorImporter> {
    let importers = match &*node.domain {
        ML_DOMAIN => ML_OPERATORS,
        domain if is_default_domain(domain) => DEFAULT_OPERATORS,
        _ => &[],
    };
    importers.iter().find(|importer| importer.name == node.operator)
}
