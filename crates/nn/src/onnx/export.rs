//! Exports a sequential model as a chain of standard operators.

use ndarray::{ArrayView, Dimension, aview0};

use super::{
    error::OnnxError,
    proto::{self, Attribute, FLOAT, FLOAT_ATTRIBUTE, Graph, Node, Tensor, ValueInfo},
};
use crate::{
    activation::Activation,
    classes::OutputTransform,
    sequential::{Sequential, Step},
};

// The versions of ONNX 1.8, which every current runtime reads.
const IR_VERSION: i64 = 7;
const OPERATOR_SET: i64 = 13;

pub fn build_model(model: &Sequential) -> Result<proto::Model, OnnxError> {
    model.validate()?;
    let mut graph = Graph {
        name: "reticent".into(),
        inputs: vec![declare_matrix("input", model.input_count())],
        outputs: vec![declare_matrix("output", model.output_count())],
        ..Graph::default()
    };
    for step in &model.steps {
        append_step(&mut graph, step)?;
    }
    let last_operator = match model.transform {
        OutputTransform::None => "Identity",
        OutputTransform::Softmax => "Softmax",
        OutputTransform::LogSoftmax => "LogSoftmax",
    };
    append_node(&mut graph, last_operator, []).outputs = vec!["output".into()];
    Ok(proto::Model {
        ir_version: IR_VERSION,
        producer_name: "reticent".into(),
        graph: Some(graph),
        opset_import: vec![proto::OperatorSet { domain: String::new(), version: OPERATOR_SET }],
    })
}

fn append_step(graph: &mut Graph, step: &Step) -> Result<(), OnnxError> {
    match step {
        Step::Linear { weights, bias } => {
            append_node(graph, "Gemm", [encode_tensor(weights.view()), encode_tensor(bias.view())]);
        }
        Step::Affine { scale, shift } => {
            if scale.iter().any(|&scale| scale != 1.0) {
                append_node(graph, "Mul", [encode_tensor(scale.view())]);
            }
            if shift.iter().any(|&shift| shift != 0.0) {
                append_node(graph, "Add", [encode_tensor(shift.view())]);
            }
        }
        Step::Dropout(rate) => _ = append_node(graph, "Dropout", [encode_tensor(aview0(rate))]),
        Step::Activation(activation) => match activation {
            Activation::Identity => {}
            Activation::Relu => _ = append_node(graph, "Relu", []),
            Activation::Tanh => _ = append_node(graph, "Tanh", []),
            Activation::Sigmoid => _ = append_node(graph, "Sigmoid", []),
            Activation::Clip { min, max } => {
                append_node(
                    graph,
                    "Clip",
                    [encode_tensor(aview0(min)), encode_tensor(aview0(max))],
                );
            }
            Activation::LeakyRelu(slope) => {
                append_node(graph, "LeakyRelu", []).attributes.push(Attribute {
                    name: "alpha".into(),
                    float: Some(*slope),
                    kind: FLOAT_ATTRIBUTE,
                    ..Attribute::default()
                });
            }
            Activation::TanhPieces => return Err(OnnxError::TanhPieces),
        },
    }
    Ok(())
}

/// Appends a node whose inputs are the previous node's output and then `constants`.
fn append_node<'g, const N: usize>(
    graph: &'g mut Graph,
    operator: &str,
    constants: [Tensor; N],
) -> &'g mut Node {
    let name = format!("{operator}_{}", graph.nodes.len());
    let mut inputs = vec![graph.nodes.last().map_or("input", |last| &last.name).to_owned()];
    for tensor in constants {
        let name = format!("{name}.{}", inputs.len());
        inputs.push(name.clone());
        graph.initializers.push(Tensor { name, ..tensor });
    }
    let (outputs, operator) = (vec![name.clone()], operator.into());
    graph.nodes.push_mut(Node { inputs, outputs, name, operator, ..Node::default() })
}

fn encode_tensor<D: Dimension>(values: ArrayView<f32, D>) -> Tensor {
    Tensor {
        dims: values.shape().iter().map(|&size| size as i64).collect(),
        data_type: FLOAT,
        floats: values.iter().copied().collect(),
        ..Tensor::default()
    }
}

/// Declares a matrix with `width` columns and a dynamic number of rows.
fn declare_matrix(name: &str, width: usize) -> ValueInfo {
    let dims = vec![
        proto::Dimension { size: None, name: Some("rows".into()) },
        proto::Dimension { size: Some(width as i64), name: None },
    ];
    let tensor = proto::TensorType { data_type: FLOAT, shape: Some(proto::Shape { dims }) };
    ValueInfo { name: name.into(), kind: Some(proto::Type { tensor: Some(tensor) }) }
}
