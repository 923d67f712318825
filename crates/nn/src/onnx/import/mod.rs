//! Imports an ONNX graph: resolves names, and passes each node to its entry in the `registry`.

mod arithmetic;
mod builder;
mod call;
mod layers;
mod movement;
mod recurrent;
mod registry;
mod selection;
mod tensor;
mod windows;

use std::{collections::HashMap, path::Path};

use self::{
    builder::{GraphBuilder, Value},
    call::Call,
    registry::{ImportFunction, find_importer, is_default_domain},
    tensor::TensorDecoder,
};
use super::{
    error::{OnnxError, Rejection, reject, require},
    proto::{self, DOUBLE, FLOAT, INT32, INT64, format_data_type},
};
use crate::graph::{Model, NodeId, Operator};

/// Earlier operator sets have different broadcasting rules.
const MIN_OPSET: i64 = 7;

pub fn import_model(model: &proto::Model, directory: Option<&Path>) -> Result<Model, OnnxError> {
    let malformed = |reason: &str| OnnxError::Malformed(reason.into());
    let graph = model.graph.as_ref().ok_or_else(|| malformed("it has no graph"))?;
    let selection = selection::select_nodes(graph)?;
    let default_opset = model.opset_import.iter().find(|opset| is_default_domain(&opset.domain));
    if model.opset_import.is_empty() {
        return Err(malformed("it imports no operator set"));
    }
    let mut importer = Importer {
        builder: GraphBuilder::new(),
        decoder: TensorDecoder::new(directory),
        initializers: graph.initializers.iter().map(|tensor| (&*tensor.name, tensor)).collect(),
        values: HashMap::new(),
        non_float_types: HashMap::new(),

        opset: default_opset.map_or(0, |opset| opset.version),
    };
    // Older exporters also list the initializers as inputs.
    for input in &graph.inputs {
        if !importer.initializers.contains_key(&*input.name) {
            importer.import_input(input).map_err(to_tensor_error(&input.name))?;
        }
    }
    if importer.builder.nodes.is_empty() || selection.outputs.is_empty() {
        return Err(malformed("the graph has no input or no output"));
    }
    for node in selection.nodes {
        importer.import_node(node).map_err(|Rejection(reason)| OnnxError::Node {
            operator: node.operator.clone(),
            // A node's name is optional, but its output's is not.
            node: node
                .outputs
                .first()
                .filter(|_| node.name.is_empty())
                .unwrap_or(&node.name)
                .clone(),
            reason,
        })?;
    }
    let outputs = selection
        .outputs
        .iter()
        .map(|&name| importer.resolve_output(name).map_err(to_tensor_error(name)));
    Ok(Model {
        outputs: outputs.collect::<Result<_, _>>()?,
        nodes: importer.builder.nodes,
        omitted_outputs: selection.omitted_outputs.into_iter().map(String::from).collect(),
        validation_error: None,
    })
}

fn to_tensor_error(name: &str) -> impl FnOnce(Rejection) -> OnnxError {
    move |Rejection(reason)| OnnxError::Tensor { name: name.into(), reason }
}

struct Importer<'a> {
    builder: GraphBuilder,
    decoder: TensorDecoder<'a>,
    /// Decoded on first use.
    initializers: HashMap<&'a str, &'a proto::Tensor>,
    values: HashMap<&'a str, Value>,
    /// The run-time tensors that are not float32. They can only be cast, since all arithmetic is `f32`.
    non_float_types: HashMap<&'a str, i32>,

    opset: i64,
}

impl<'a> Importer<'a> {
    fn import_input(&mut self, input: &'a proto::ValueInfo) -> Result<(), Rejection> {
        let Some(proto::TensorType { data_type, shape: Some(shape) }) =
            input.kind.as_ref().and_then(|kind| kind.tensor.as_ref())
        else {
            reject!("the input is not a tensor with a declared shape");
        };
        match *data_type {
            FLOAT => {}
            DOUBLE | INT32 | INT64 => _ = self.non_float_types.insert(&input.name, *data_type),
            other => reject!("has type {}; expected float32", format_data_type(other)),
        }
        let get_size = |dimension: &proto::Dimension| dimension.size.filter(|&size| size >= 0);
        let sizes = Vec::from_iter(shape.dims.iter().map(get_size));
        let dynamic_count = sizes.iter().filter(|size| size.is_none()).count();
        require!(
            dynamic_count <= 1,
            "has {dynamic_count} dynamic axes; only the batch axis may be dynamic"
        );
        let shape =
            sizes.iter().map(|size| usize::try_from(size.unwrap_or(1)).unwrap_or(usize::MAX));
        let value = self.builder.add_node(Operator::Input, &[], shape.collect())?;
        self.define_value(&input.name, value)
    }

    fn import_node(&mut self, node: &'a proto::Node) -> Result<(), Rejection> {
        let importer = find_importer(node).expect("the selection has only supported operators");
        let opset = self.opset;
        require!(
            opset >= MIN_OPSET || !is_default_domain(&node.domain),
            "the model uses operator set {opset}; expected {MIN_OPSET} or later"
        );
        for proto::Attribute { name, .. } in &node.attributes {
            require!(
                importer.attributes.split(' ').any(|known| known == name),
                "attribute `{name}` is not supported"
            );
        }
        let mut inputs = Vec::new();
        for name in &node.inputs {
            inputs.push(if name.is_empty() {
                None
            } else {
                Some(self.resolve_input(name, importer.name)?)
            });
        }
        for tensor in node.attributes.iter().flat_map(|attribute| &attribute.tensor) {
            inputs.push(Some(Value::Constant(self.decoder.decode(tensor)?)));
        }
        self.builder.onnx_operator = importer.name;
        let call = Call { node, inputs, opset };
        let outputs = match importer.import {
            ImportFunction::SingleOutput(import) => vec![import(&mut self.builder, &call)?],
            ImportFunction::MultiOutput(import) => import(&mut self.builder, &call)?,
        };
        for (name, value) in node.outputs.iter().zip(outputs).filter(|(name, _)| !name.is_empty()) {
            if matches!(value, Value::Node(_)) && call.find_int("to") == Some(DOUBLE.into()) {
                self.non_float_types.insert(name, DOUBLE);
            }
            self.define_value(name, value)?;
        }
        Ok(())
    }

    /// Binds `name` to `value`. Each name of a run-time tensor gets its own node.
    fn define_value(&mut self, name: &'a str, mut value: Value) -> Result<(), Rejection> {
        if let Value::Node(id) = value {
            if !self.builder.nodes[id].name.is_empty() {
                value = self.builder.add_elementwise(Operator::Reshape, &[&value])?;
            }
            let id = self.builder.resolve_node(&value)?;
            self.builder.nodes[id].name = name.into();
        }
        require!(self.values.insert(name, value).is_none(), "tensor `{name}` is defined twice");
        Ok(())
    }

    fn resolve_input(&mut self, name: &'a str, operator: &str) -> Result<Value, Rejection> {
        let value = self.resolve_value(name)?;
        if operator == "Shape" {
            return Ok(value);
        }
        if let Some(&data_type) = self.non_float_types.get(name) {
            let data_type = format_data_type(data_type);
            require!(
                operator == "Cast",
                "input `{name}` has type {data_type}; export the model in float32"
            );
        }
        Ok(value)
    }

    fn resolve_output(&mut self, name: &'a str) -> Result<NodeId, Rejection> {
        let value = self.resolve_value(name)?;
        self.builder.resolve_node(&value)
    }

    fn resolve_value(&mut self, name: &'a str) -> Result<Value, Rejection> {
        if let Some(value) = self.values.get(name) {
            return Ok(value.clone());
        }
        let Some(tensor) = self.initializers.get(name) else {
            reject!("`{name}` is undefined, or is an optional output that is not supported");
        };
        let constant = self.decoder.decode(tensor);
        let constant = constant
            .map_err(|Rejection(reason)| Rejection(format!("tensor `{name}`: {reason}")))?;
        Ok(self.values.entry(name).or_insert(Value::Constant(constant)).clone())
    }
}
