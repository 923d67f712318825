//! Tests that import small ONNX graphs, written as text.

mod import;
mod methods;

use prost::Message;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use reticent_nn::proto::{self, Attribute, FLOAT, INT64, Node, Tensor, ValueInfo};
use reticent_nn::{Method, Model, OnnxError, Predictor};

/// Builds a model with the input `x` of `input_shape`, and the output `y`.
///
/// Each line is `outputs = Operator inputs attribute=value`. An input is a name, an integer list
/// such as `[1,-1]`, a float list such as `(0.5,2)`, or seeded random weights such as `<4,2>`.
fn build_model(input_shape: &[i64], lines: &[&str]) -> proto::Model {
    let mut graph = proto::Graph {
        inputs: vec![declare_tensor("x", FLOAT, input_shape)],
        outputs: vec![ValueInfo { name: "y".into(), kind: None }],
        ..proto::Graph::default()
    };
    for line in lines {
        let (outputs, call) = line.split_once(" = ").unwrap();
        let mut words = call.split(' ');
        let (domain, operator) =
            words.next().map(|name| name.rsplit_once('.').unwrap_or(("", name))).unwrap();
        let outputs = outputs.split(' ').map(String::from).collect();
        let mut node =
            Node { outputs, operator: operator.into(), domain: domain.into(), ..Node::default() };
        for word in words {
            if let Some((name, value)) = word.split_once('=') {
                node.attributes.push(parse_attribute(name, value));
            } else if word.starts_with(['[', '(', '<']) {
                let name = format!("constant_{}", graph.initializers.len());
                graph.initializers.push(Tensor {
                    name: name.clone(),
                    ..parse_tensor(word, graph.initializers.len())
                });
                node.inputs.push(name);
            } else {
                node.inputs.push(word.into());
            }
        }
        graph.nodes.push(node);
    }
    let opset_import = vec![proto::OperatorSet { domain: String::new(), version: 20 }];
    proto::Model { graph: Some(graph), opset_import, ..proto::Model::default() }
}

/// A negative size is a dynamic axis.
fn declare_tensor(name: &str, data_type: i32, shape: &[i64]) -> ValueInfo {
    let dims = shape
        .iter()
        .map(|&size| proto::Dimension { size: (size >= 0).then_some(size), name: None });
    let tensor =
        proto::TensorType { data_type, shape: Some(proto::Shape { dims: dims.collect() }) };
    ValueInfo { name: name.into(), kind: Some(proto::Type { tensor: Some(tensor) }) }
}

fn parse_list<T: std::str::FromStr>(text: &str) -> Vec<T> {
    text.split(['[', ']', '(', ')', '<', '>', ',']).filter_map(|item| item.parse().ok()).collect()
}

/// An empty value encodes no scalar, as a proto3 writer does for zero.
fn parse_attribute(name: &str, value: &str) -> Attribute {
    Attribute {
        name: name.into(),
        float: value.parse().ok(),
        int: value.parse().ok(),
        string: value.to_owned().into(),
        floats: parse_list(value),
        ints: parse_list(value),
        ..Attribute::default()
    }
}

fn parse_tensor(text: &str, seed: usize) -> Tensor {
    let dims = vec![parse_list::<f32>(text).len() as i64];
    match &text[..1] {
        "[" => Tensor { dims, data_type: INT64, int64s: parse_list(text), ..Tensor::default() },
        "(" => Tensor { dims, data_type: FLOAT, floats: parse_list(text), ..Tensor::default() },
        _ => {
            let dims: Vec<i64> = parse_list(text);
            let count = dims.iter().product::<i64>();
            // The scale keeps the activations near unit variance for the usual weight layouts.
            let fan_in = if dims[0] == 1 { dims[dims.len() - 1] } else { count / dims[0] };
            let scale = (3.0 / fan_in as f32).sqrt();
            let floats =
                generate_values(count as usize, seed as u64).iter().map(|x| x * scale).collect();
            Tensor { dims, data_type: FLOAT, floats, ..Tensor::default() }
        }
    }
}

fn generate_values(count: usize, seed: u64) -> Vec<f32> {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    (0..count).map(|_| rng.random_range(-1.0..1.0)).collect()
}

fn import(model: &proto::Model) -> Result<Model, OnnxError> {
    Model::from_onnx(model.encode_to_vec())
}

fn import_text(input_shape: &[i64], lines: &[&str]) -> Model {
    import(&build_model(input_shape, lines)).unwrap()
}

fn predict_mean(model: &Model, input: &[f32]) -> Vec<f32> {
    Predictor::new(model, Method::Correlated).unwrap().predict(input).mean.to_vec()
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32]) {
    let is_close =
        actual.iter().zip(expected).all(|(actual, expected)| (actual - expected).abs() < 1e-5);
    assert!(is_close && actual.len() == expected.len(), "got {actual:?}, expected {expected:?}");
}

#[track_caller]
fn assert_rejected<T>(result: Result<T, impl std::error::Error>, expected: &str) {
    let message = result.err().expect("the model should be rejected").to_string();
    assert!(message.contains(expected), "`{message}` does not contain `{expected}`");
}
