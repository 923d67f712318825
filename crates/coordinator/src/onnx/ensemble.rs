//! Appends a model's linear experts and mixture to the ONNX graph of its network.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use ndarray::{Array1, Array2, ArrayView, Axis, Dimension, aview0};
use prost::Message;
use reticent_model::{Ensemble, ExpertInput, FeatureTransform, LinearExpert, Model, Task};
use reticent_nn::proto::{
    self, Attribute, FLOAT, Graph, INT_ATTRIBUTE, INT64, INTS_ATTRIBUTE, Node, Tensor,
};

/// Returns the ONNX model `network` with `ensemble` appended. `network` must give the
/// log-probabilities of the classes, or the targets in their units.
pub fn append_ensemble(network: &[u8], model: &Model, ensemble: &Ensemble) -> Result<Vec<u8>> {
    let mut onnx = proto::Model::decode(network)?;
    let mut builder = GraphBuilder(onnx.graph.as_mut().context("the network has no graph")?);
    let network = builder.rename_last_output("network");
    let (mut terms, weights) = (Vec::new(), |index: usize| {
        Array1::from_iter(ensemble.mixtures.iter().map(|mixture| mixture.weights[index]))
    });
    terms.push(match model.task {
        Task::Classification(_) => builder.append_scores(&network, -weights(0)),
        Task::Regression(_) => builder.append_with("Mul", &network, weights(0).view()),
    });
    for (index, expert) in (1..).zip(&ensemble.experts) {
        let outputs = builder.append_expert(model, expert);
        let coverage = Array1::from_iter(expert.intercepts.iter().map(|i| f32::from(i.is_some())));
        // An output without examples has a class score of 0, or the network's mean.
        match model.task {
            Task::Classification(_) => {
                terms.push(builder.append_scores(&outputs, -weights(index) * coverage))
            }
            Task::Regression(_) => {
                let own_weights = weights(index) * coverage;
                terms.push(builder.append_with("Mul", &outputs, own_weights.view()));
                terms.push(builder.append_with(
                    "Mul",
                    &network,
                    (weights(index) - own_weights).view(),
                ));
            }
        }
    }
    let sum = builder.append("Sum", terms, None);
    if let Task::Classification(_) = model.task {
        builder.append("Softmax", vec![sum], None);
    }
    builder.rename_last_output("output");
    Ok(onnx.encode_to_vec())
}

/// Its methods return the name of the value that they add.
struct GraphBuilder<'a>(&'a mut Graph);

impl GraphBuilder<'_> {
    fn rename_last_output(&mut self, name: &str) -> String {
        self.0.nodes.last_mut().into_iter().for_each(|node| node.outputs = vec![name.to_owned()]);
        name.to_owned()
    }

    fn append(
        &mut self,
        operator: &str,
        inputs: Vec<String>,
        attribute: Option<Attribute>,
    ) -> String {
        let name = format!("{operator}_{}", self.0.nodes.len());
        self.0.nodes.push(Node {
            inputs,
            outputs: vec![name.clone()],
            name: name.clone(),
            operator: operator.to_owned(),
            attributes: attribute.into_iter().collect(),
            ..Node::default()
        });
        name
    }

    fn add_tensor(&mut self, shape: &[usize], tensor: Tensor) -> String {
        let name = format!("constant_{}", self.0.initializers.len());
        let dims = shape.iter().map(|&size| size as i64).collect();
        self.0.initializers.push(Tensor { name: name.clone(), dims, ..tensor });
        name
    }

    fn add_constant<D: Dimension>(&mut self, values: ArrayView<f32, D>) -> String {
        let floats = values.iter().copied().collect();
        self.add_tensor(values.shape(), Tensor { data_type: FLOAT, floats, ..Tensor::default() })
    }

    /// Appends a binary `operator` on `input` and `constant`.
    fn append_with<D: Dimension>(
        &mut self,
        operator: &str,
        input: &str,
        constant: ArrayView<f32, D>,
    ) -> String {
        let constant = self.add_constant(constant);
        self.append(operator, vec![input.to_owned(), constant], None)
    }

    /// Appends the maximum of each row of `values`.
    fn append_row_max(&mut self, values: &str) -> String {
        let axes = Attribute {
            name: "axes".into(),
            ints: vec![1],
            kind: INTS_ATTRIBUTE,
            ..Attribute::default()
        };
        self.append("ReduceMax", vec![values.to_owned()], Some(axes))
    }

    /// Appends the `columns` of `values`.
    fn append_columns(&mut self, values: &str, columns: impl Iterator<Item = usize>) -> String {
        let int64s = Vec::from_iter(columns.map(|column| column as i64));
        let columns = self
            .add_tensor(&[int64s.len()], Tensor { data_type: INT64, int64s, ..Tensor::default() });
        let axis = Attribute {
            name: "axis".into(),
            int: Some(1),
            kind: INT_ATTRIBUTE,
            ..Attribute::default()
        };
        self.append("Gather", vec![values.to_owned(), columns], Some(axis))
    }

    /// Appends `factors * ln(1 + max(logits) - logits)`.
    fn append_scores(&mut self, logits: &str, factors: Array1<f32>) -> String {
        let max = self.append_row_max(logits);
        let gaps = self.append("Sub", vec![max, logits.to_owned()], None);
        let gaps = self.append_with("Add", &gaps, aview0(&1.0));
        let logarithms = self.append("Log", vec![gaps], None);
        self.append_with("Mul", &logarithms, factors.view())
    }

    /// Appends the class logits of `expert`, or its target means in their units.
    fn append_expert(&mut self, model: &Model, expert: &LinearExpert) -> String {
        let inputs = Vec::from_iter(expert.blocks.iter().flat_map(|block| &block.inputs));
        let (weights, bias) = compute_affine_map(&model.task, expert);
        if inputs.is_empty() {
            let zeros = self.append_with("Mul", "network", aview0(&0.0));
            return self.append_with("Add", &zeros, bias.view());
        }
        let features = self.append_transform(model, &inputs);
        let products = self.append_with("MatMul", &features, weights.view());
        let outputs = self.append_with("Add", &products, bias.view());
        match model.task {
            Task::Classification(_) => self.append_student_logits(expert, &features, outputs),
            Task::Regression(_) => outputs,
        }
    }

    /// Scales the Gaussian `logits` of `expert` by the distance of `features` from the nearest class,
    /// as the coordinator does.
    fn append_student_logits(
        &mut self,
        expert: &LinearExpert,
        features: &str,
        logits: String,
    ) -> String {
        // The squared distance is the squared norm of the whitened inputs, less twice the logit.
        let max = self.append_row_max(&logits);
        let mut terms = vec![self.append_with("Mul", &max, aview0(&-2.0))];
        let (mut start, mut expected_distance) = (0, 0.0);
        for block in &expert.blocks {
            let width = block.inputs.len();
            let values = self.append_columns(features, start..start + width);
            let whitened = self.append_with("MatMul", &values, block.whitening.t());
            let squares = self.append("Mul", vec![whitened.clone(), whitened], None);
            terms.push(self.append_with("MatMul", &squares, Array2::ones((width, 1)).view()));
            start += width;
            expected_distance += block.expected_distance * width as f32;
        }
        let distance = self.append("Sum", terms, None);
        let distance = self.append_with("Max", &distance, aview0(&0.0));
        let divisor = self.append_with("Add", &distance, aview0(&expert.example_count));
        let logits = self.append("Div", vec![logits, divisor], None);
        self.append_with("Mul", &logits, aview0(&(expert.example_count + expected_distance)))
    }

    /// Selects `inputs` from the graph's input, and applies their [`FeatureTransform`]s.
    fn append_transform(&mut self, model: &Model, inputs: &[&ExpertInput]) -> String {
        let mut end = 0;
        let ranges = BTreeMap::from_iter(model.members.iter().map(|member| {
            let start = end;
            end += member.branch.scaling.width();
            (member.device, start..end)
        }));
        let find_column =
            |input: &ExpertInput| ranges.get(&input.device)?.clone().nth(input.feature);
        let columns = inputs.iter().map(|input| find_column(input).unwrap_or(0));
        let values = self.append_columns("input", columns);

        let collect = |get: &dyn Fn(&ExpertInput) -> f32| {
            Array1::from_iter(inputs.iter().map(|input| get(input)))
        };
        // Each feature has a factor of 0 in either the logarithmic or the linear term.
        let log_factors = collect(&|input| input.transform.log_scale.map_or(0.0, f32::recip));
        let scaled = self.append_with("Mul", &values, log_factors.view());
        let logarithmic = self.append("Asinh", vec![scaled], None);
        let linear_factors = collect(&|input| f32::from(input.transform.log_scale.is_none()));
        let linear = self.append_with("Mul", &values, linear_factors.view());
        let values = self.append("Add", vec![logarithmic, linear], None);
        let values =
            self.append_with("Sub", &values, collect(&|input| input.transform.centre).view());
        let values =
            self.append_with("Div", &values, collect(&|input| input.transform.spread).view());
        let values = self.append_with("Min", &values, aview0(&FeatureTransform::CLIP_LIMIT));
        let values = self.append_with("Max", &values, aview0(&-FeatureTransform::CLIP_LIMIT));
        let values = self.append_with("Sub", &values, collect(&|input| input.offset).view());
        // A feature that its device no longer has is imputed by its mean.
        self.append_with(
            "Mul",
            &values,
            collect(&|input| f32::from(find_column(input).is_some())).view(),
        )
    }
}

/// Returns the weights and the bias that map the transformed inputs of `expert` to its outputs.
fn compute_affine_map(task: &Task, expert: &LinearExpert) -> (Array2<f32>, Array1<f32>) {
    let output_count = expert.intercepts.len();
    let mut weights = Array2::<f64>::zeros((0, output_count));
    let mut squared_norms = Array1::<f64>::zeros(output_count);
    for block in &expert.blocks {
        let loadings = block.loadings.mapv(f64::from);
        let block_weights = loadings.dot(&block.whitening.mapv(f64::from));
        weights.append(Axis(0), block_weights.t()).expect("every block has all outputs");
        squared_norms += &loadings.pow2().sum_axis(Axis(1));
    }
    let intercepts = expert.intercepts.iter();
    let bias = match task {
        Task::Classification(_) => {
            let biases = intercepts.zip(&squared_norms);
            biases
                .map(|(intercept, norm)| intercept.map_or(-1e30, |_| -norm as f32 / 2.0))
                .collect()
        }
        Task::Regression(targets) => {
            weights *= &Array1::from_iter(targets.iter().map(|target| f64::from(target.spread)));
            intercepts
                .zip(targets)
                .map(|(mean, target)| target.unstandardise(mean.unwrap_or(0.0)))
                .collect()
        }
    };
    (weights.mapv(|weight| weight as f32), bias)
}
