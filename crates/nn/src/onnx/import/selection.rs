//! Selects the outputs to compute, and the nodes that they depend on.

use std::collections::{BTreeSet, HashSet};

use super::registry::{ML_DOMAIN, find_importer, is_default_domain};
use crate::onnx::{error::OnnxError, proto};

/// The operators that turn the result of `ArgMax` into a class label.
const LABEL_OPERATORS: [&str; 8] = [
    "ArrayFeatureExtractor",
    "Cast",
    "Gather",
    "Identity",
    "LabelEncoder",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
];

pub struct Selection<'a> {
    pub outputs: Vec<&'a str>,
    /// Class labels, which have no mean or variance.
    pub omitted_outputs: Vec<&'a str>,
    /// In the graph's order, which ONNX requires to be topological.
    pub nodes: Vec<&'a proto::Node>,
}

/// Fails with the names of all unsupported operators that the selected outputs depend on.
pub fn select_nodes(graph: &proto::Graph) -> Result<Selection<'_>, OnnxError> {
    let mut labels = HashSet::new();
    for node in &graph.nodes {
        let converts_label = LABEL_OPERATORS.contains(&&*node.operator)
            && node.inputs.iter().any(|input| labels.contains(input.as_str()));
        if node.operator == "ArgMax" || converts_label {
            labels.extend(node.outputs.iter().map(String::as_str));
        }
    }
    let names = graph.outputs.iter().map(|output| output.name.as_str());
    let (mut omitted_outputs, mut outputs): (Vec<_>, Vec<_>) =
        names.partition(|name| labels.contains(name));
    if outputs.is_empty() {
        outputs.append(&mut omitted_outputs);
    }

    let (mut required, mut nodes) =
        (HashSet::<&str>::from_iter(outputs.iter().copied()), Vec::new());
    for node in graph.nodes.iter().rev() {
        if node
            .outputs
            .iter()
            .any(|output| !output.is_empty() && required.contains(output.as_str()))
        {
            required.extend(node.inputs.iter().map(String::as_str));
            nodes.push(node);
        }
    }
    nodes.reverse();

    let format_operator = |node: &&proto::Node| match &*node.domain {
        domain if is_default_domain(domain) || domain == ML_DOMAIN => node.operator.clone(),
        domain => format!("{domain}.{}", node.operator),
    };
    let unsupported = BTreeSet::from_iter(
        nodes.iter().filter(|node| find_importer(node).is_none()).map(format_operator),
    );
    if !unsupported.is_empty() {
        return Err(OnnxError::UnsupportedOperators(unsupported.into_iter().collect()));
    }
    Ok(Selection { outputs, omitted_outputs, nodes })
}
