//! How a change in one device's slice moves the prediction of the whole fleet.

use serde::{Deserialize, Serialize};

use crate::{DeviceId, FeatureTransform, LinearExpert, OutputSpec};

/// The most pairs of classes that a device monitors. The closest ones are kept.
const MAX_CLASS_PAIRS: usize = 32;
/// The change in a target's estimate that counts as one margin, in residual standard deviations.
const TARGET_MARGIN: f32 = 0.25;
/// The smallest residual variance that is assumed for a standardised target.
const MIN_RESIDUAL_VARIANCE: f32 = 0.01;

/// One device's block of a linear expert's weights.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sensitivity {
    /// The index and the transform of each feature that the expert reads.
    #[serde(rename = "inputs")]
    inputs: Vec<(usize, FeatureTransform)>,
    /// For each pair of classes or each target, a weight per input, in units of its margin.
    #[serde(rename = "rows")]
    rows: Vec<Vec<f32>>,
}

/// A weighted sum of an expert's outputs whose usual margin is 1.
pub type Contrast = Vec<(usize, f32)>;

impl Sensitivity {
    /// Returns the contrasts that a change must move to alter the prediction of `expert`.
    pub fn list_contrasts(expert: &LinearExpert, output_spec: OutputSpec) -> Vec<Contrast> {
        let kernel = expert.compute_kernel();
        let outputs = (0..kernel.nrows()).filter(|&output| expert.intercepts[output].is_some());
        if let OutputSpec::Regression(_) = output_spec {
            let build_contrast = |target| {
                let variance = (1.0 - kernel[(target, target)] as f32).max(MIN_RESIDUAL_VARIANCE);
                vec![(target, 1.0 / (TARGET_MARGIN * variance.sqrt()))]
            };
            return outputs.map(build_contrast).collect();
        }
        // At the centroid of one class, its logit exceeds another's by half their squared distance.
        let compute_margin =
            |a, b| ((kernel[(a, a)] + kernel[(b, b)]) / 2.0 - kernel[(a, b)]) as f32;
        let mut edges = find_spanning_tree(outputs.collect(), compute_margin);
        edges.retain(|edge| edge.length > 0.0);
        edges.sort_by(|left, right| left.length.total_cmp(&right.length));
        let build_contrast =
            |&Edge { from, to, length }: &Edge| vec![(from, 1.0 / length), (to, -1.0 / length)];
        edges.iter().take(MAX_CLASS_PAIRS).map(build_contrast).collect()
    }

    /// Extracts the weights of the features of `device` in each of `contrasts`.
    pub fn new(expert: &LinearExpert, contrasts: &[Contrast], device: DeviceId) -> Self {
        let (mut inputs, mut rows) = (Vec::new(), vec![Vec::new(); contrasts.len()]);
        for block in &expert.blocks {
            let columns = block.inputs.iter().zip(block.whitening.columns());
            for (input, direction) in columns.filter(|(input, _)| input.device == device) {
                inputs.push((input.feature, input.transform));
                let weights = block.loadings.dot(&direction);
                for (row, contrast) in rows.iter_mut().zip(contrasts) {
                    row.push(contrast.iter().map(|&(output, sign)| sign * weights[output]).sum());
                }
            }
        }
        Sensitivity { inputs, rows }
    }

    /// Returns the largest change of a contrast between two slices. Missing values change nothing.
    pub fn compute_max_effect(&self, left: &[f32], right: &[f32]) -> f32 {
        let changes = Vec::from_iter(self.inputs.iter().map(|(feature, transform)| {
            let values = left.get(*feature).zip(right.get(*feature));
            let change = values.map(|(&a, &b)| transform.apply(a) - transform.apply(b));
            change.filter(|change| !change.is_nan()).unwrap_or(0.0)
        }));
        let compute_effect =
            |row: &Vec<f32>| row.iter().zip(&changes).map(|(a, b)| a * b).sum::<f32>().abs();
        self.rows.iter().map(compute_effect).fold(0.0, f32::max)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Edge {
    from: usize,
    to: usize,
    length: f32,
}

/// Returns a minimum spanning tree of `nodes`, by Prim's algorithm.
fn find_spanning_tree(nodes: Vec<usize>, get_length: impl Fn(usize, usize) -> f32) -> Vec<Edge> {
    let Some((&root, others)) = nodes.split_first() else { return Vec::new() };
    let build_edge = |from, to| Edge { from, to, length: get_length(from, to) };
    let mut frontier = Vec::from_iter(others.iter().map(|&node| build_edge(root, node)));
    let mut tree = Vec::new();
    while let Some(index) =
        (0..frontier.len()).min_by(|&a, &b| frontier[a].length.total_cmp(&frontier[b].length))
    {
        let shortest = frontier.swap_remove(index);
        for edge in &mut frontier {
            let candidate = build_edge(shortest.to, edge.to);
            if candidate.length < edge.length {
                *edge = candidate;
            }
        }
        tree.push(shortest);
    }
    tree
}

#[cfg(test)]
mod tests {
    use ndarray::{Array2, array};

    use super::*;
    use crate::{ExpertBlock, ExpertInput};

    #[test]
    fn spanning_tree_joins_neighbours() {
        let positions = [0.0_f32, 10.0, 1.0, 12.0];
        let tree = find_spanning_tree(vec![0, 1, 2, 3], |a, b| (positions[a] - positions[b]).abs());
        let edges = Vec::from_iter(tree.iter().map(|edge| (edge.from, edge.to)));
        assert_eq!(edges, [(0, 2), (2, 1), (1, 3)]);
    }

    #[test]
    fn move_to_the_decision_boundary_is_one_margin() {
        let transform = FeatureTransform { log_scale: None, centre: 0.0, spread: 1.0 };
        let build_input =
            |device| ExpertInput { device: DeviceId(device), feature: 0, transform, offset: 0.0 };
        // Only the first device separates the classes, whose centroids are at -2 and 2.
        let block = ExpertBlock {
            inputs: vec![build_input(0), build_input(1)],
            whitening: Array2::eye(2),
            loadings: array![[-2.0, 0.0], [2.0, 0.0]],
            expected_distance: 1.0,
        };
        let expert = LinearExpert {
            blocks: vec![block],
            intercepts: vec![Some(0.0); 2],
            example_count: 100.0,
        };
        let contrasts = Sensitivity::list_contrasts(&expert, OutputSpec::Classification(2));
        let effects = [0, 1].map(|device| {
            Sensitivity::new(&expert, &contrasts, DeviceId(device))
                .compute_max_effect(&[2.0], &[0.0])
        });
        assert_eq!(effects, [1.0, 0.0]);
    }
}
