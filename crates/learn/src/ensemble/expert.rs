//! Fits a linear expert in closed form.

use faer::{Mat, MatRef};
use ndarray::Array2;
use reticent_model::linalg::{compute_gram, invert_cholesky_factor, multiply};
use reticent_model::{
    DeviceId, Evidence, ExpertBlock, ExpertInput, FeatureTransform, LinearExpert, Member, Model,
    Scaling, Task,
};

use crate::train::loss::EncodedLabel;
use crate::{Example, FitRequest};

/// The most inputs of one block. The cost of a fit grows with its square per example.
const MAX_BLOCK_WIDTH: usize = 256;
/// Blocks are narrower in a wide fleet, so that all whitening matrices have about this many values.
const MAX_WHITENING_SIZE: usize = 1 << 18;
/// A device joins a block only if at least one in this many examples of each class stays complete.
const MAX_EXAMPLE_REDUCTION: usize = 3;
/// The most values from which a [`FeatureTransform`] is fitted.
const TRANSFORM_SAMPLE_SIZE: usize = 256;
/// The variance assumed for an input that is constant within each class.
const CONSTANT_INPUT_VARIANCE: f64 = 0.01;
/// The least fraction by which each variance is increased.
const MIN_SHRINKAGE: f64 = 1e-6;
/// The weight of the newest example of a class, relative to that of its oldest.
const NEWEST_WEIGHT: f64 = 8.0;

/// The inputs of a fit that do not depend on the examples.
#[derive(Clone, Copy, Debug)]
pub struct ExpertFitter<'a> {
    /// Gives the task, the devices and their quantisers.
    pub model: &'a Model,
    /// Devices that send no more slices, and are left out.
    pub retired: &'a [DeviceId],
    /// Whether slices arrive quantised. Exact examples are then quantised too, because an expert
    /// would otherwise depend on differences that the codec erases.
    pub is_quantised: bool,
    /// Whether the expert of the newest examples is in use.
    pub corrects_drift: bool,
}

#[derive(Clone, Copy)]
struct Row<'a> {
    example: &'a Example,
    /// 0 for targets.
    class: usize,
    weight: f64,
}

/// Devices that are modelled jointly, and the examples that have a slice of each.
struct DeviceGroup<'a> {
    members: Vec<&'a Member>,
    rows: Vec<Row<'a>>,
    /// The examples per class of the first member alone.
    initial_counts: Vec<usize>,
}

impl<'a> ExpertFitter<'a> {
    pub fn new(model: &'a Model, request: &FitRequest<'a>) -> Self {
        let &FitRequest { retired, is_quantised, corrects_drift, .. } = request;
        ExpertFitter { model, retired, is_quantised, corrects_drift }
    }

    /// Returns `example` with the precision that its slices would have in a live round.
    pub fn quantise_example(&self, example: &Example) -> Example {
        let mut example = example.clone();
        for member in self.model.members.iter().filter(|_| self.is_quantised) {
            if let Some(Evidence { slice: Some(slice), .. }) =
                example.evidence.get_mut(member.device.0)
            {
                let quantiser = &member.branch.scaling.quantiser;
                *slice = (0..).zip(&**slice).map(|(index, &x)| quantiser.round(index, x)).collect();
            }
        }
        example
    }

    /// Fits to `examples`. Each variance is increased by the ratio of inputs to examples, raised to
    /// `shrinkage_exponent`.
    pub fn fit(&self, examples: &[&'a Example], shrinkage_exponent: i32) -> LinearExpert {
        let task = &self.model.task;
        let rows = build_rows(task, examples);
        let members = self.model.members.iter().filter(|m| !self.retired.contains(&m.device));
        let feature_count = members.clone().map(|m| m.branch.scaling.width()).sum::<usize>();
        let max_width = (MAX_WHITENING_SIZE / feature_count.max(1)).clamp(1, MAX_BLOCK_WIDTH);
        let mut groups = self.group_devices(members, &rows, max_width);

        // A group without examples of some class could not tell that class from any other.
        let counts = groups.first().map_or_default(|group| group.initial_counts.clone());
        let is_covered = |class: usize| counts.get(class).is_some_and(|&count| count > 0);
        groups.retain(|group| {
            (0..counts.len()).all(|class| !is_covered(class) || group.initial_counts[class] > 0)
        });
        let intercepts = match task {
            Task::Classification(classes) => {
                Vec::from_iter((0..classes.len()).map(|class| is_covered(class).then_some(0.0)))
            }
            Task::Regression(targets) => {
                let rows = groups.first().map_or_default(|group| &group.rows[..]);
                (0..targets.len())
                    .map(|target| compute_mean(&self.read_target(rows, target)))
                    .collect()
            }
        };
        let mut blocks = Vec::new();
        for group in &groups {
            let features = Vec::from_iter(group.members.iter().flat_map(|&member| {
                (0..member.branch.scaling.width()).map(move |feature| (member, feature))
            }));
            let width = features.len().div_ceil(features.len().div_ceil(max_width));
            let fit_block =
                |features| self.fit_block(features, &group.rows, &intercepts, shrinkage_exponent);
            blocks.extend(features.chunks(width).filter_map(fit_block));
        }
        if let Task::Regression(_) = task {
            // Each block predicts the targets by itself, and the expert gives their mean.
            let block_count = blocks.len() as f32;
            blocks.iter_mut().for_each(|block| block.loadings /= block_count);
        }
        let counts = groups.iter().map(|group| count_effective_rows(&group.rows));
        let example_count = counts.reduce(f64::min).map_or(1.0, |count| count.max(1.0) as f32);
        LinearExpert { blocks, intercepts, example_count }
    }

    /// Groups `members` greedily, starting from the one with the most slices in `rows`.
    fn group_devices(
        &self,
        members: impl Iterator<Item = &'a Member>,
        rows: &[Row<'a>],
        max_width: usize,
    ) -> Vec<DeviceGroup<'a>> {
        let select_rows = |rows: &[Row<'a>], member: &Member| {
            let has_slice =
                |row: &Row| Evidence::get(&row.example.evidence, member.device).slice.is_some();
            Vec::from_iter(rows.iter().copied().filter(has_slice))
        };
        let count_classes = |rows: &[Row]| {
            let mut counts = vec![0; self.model.task.classes().len().max(1)];
            rows.iter().for_each(|row| counts[row.class] += 1);
            counts
        };
        let mut members = Vec::from_iter(members);
        members.sort_by_cached_key(|member| std::cmp::Reverse(select_rows(rows, member).len()));
        let mut groups: Vec<DeviceGroup> = Vec::new();
        for member in members {
            if let Some(group) = groups.last_mut() {
                let widths =
                    group.members.iter().chain([&member]).map(|m| m.branch.scaling.width());
                let complete_rows = select_rows(&group.rows, member);
                let mut counts =
                    count_classes(&complete_rows).into_iter().zip(&group.initial_counts);
                if widths.sum::<usize>() <= max_width
                    && counts.all(|(count, &initial)| count * MAX_EXAMPLE_REDUCTION >= initial)
                {
                    group.members.push(member);
                    group.rows = complete_rows;
                    continue;
                }
            }
            let rows = select_rows(rows, member);
            if !rows.is_empty() {
                let initial_counts = count_classes(&rows);
                groups.push(DeviceGroup { members: vec![member], rows, initial_counts });
            }
        }
        groups
    }

    /// Returns the standardised and clipped values of `target`, with NaN for an unknown one.
    fn read_target(&self, rows: &[Row], target: usize) -> Vec<f32> {
        let read_value = |row: &Row| match EncodedLabel::new(&self.model.task, &row.example.label) {
            EncodedLabel::Targets(targets, values) => targets[target].standardise(values[target]),
            _ => f32::NAN,
        };
        let limit = Scaling::CLIP_LIMIT;
        rows.iter().map(|row| read_value(row).clamp(-limit, limit)).collect()
    }

    /// Fits the transform of `feature` of `member`, and returns it with the transformed values.
    fn read_feature(
        &self,
        member: &Member,
        feature: usize,
        rows: &[Row],
    ) -> (ExpertInput, Vec<f32>) {
        let mut values = Vec::from_iter(rows.iter().map(|Row { example, .. }| {
            let slice = Evidence::get(&example.evidence, member.device).slice.as_deref();
            slice.and_then(|slice| slice.get(feature)).copied().unwrap_or(f32::NAN)
        }));
        if self.is_quantised {
            let quantiser = &member.branch.scaling.quantiser;
            values.iter_mut().for_each(|value| *value = quantiser.round(feature, *value));
        }
        let stride = values.len().div_ceil(TRANSFORM_SAMPLE_SIZE);
        let transform = FeatureTransform::fit(values.iter().copied().step_by(stride));
        values.iter_mut().for_each(|value| *value = transform.apply(*value));
        (ExpertInput { device: member.device, feature, transform, offset: 0.0 }, values)
    }

    /// Returns `None` if the covariance is not positive definite.
    fn fit_block(
        &self,
        features: &[(&Member, usize)],
        rows: &[Row],
        intercepts: &[Option<f32>],
        shrinkage_exponent: i32,
    ) -> Option<ExpertBlock> {
        let (row_count, width) = (rows.len(), features.len());
        let total_weight: f64 = rows.iter().map(|row| row.weight).sum();
        let effective_count = count_effective_rows(rows);
        let factors = Vec::from_iter(rows.iter().map(|row| (row.weight / total_weight).sqrt()));
        let class_count = self.model.task.classes().len().max(1);
        let mut residuals = Mat::<f64>::zeros(row_count, width);
        let mut centroids = Mat::<f64>::zeros(class_count, width);
        let (mut inputs, mut coverages) = (Vec::new(), Vec::new());
        for (column, &(member, feature)) in features.iter().enumerate() {
            let (input, values) = self.read_feature(member, feature, rows);
            let means = compute_class_means(rows, &values, class_count);
            let offset = compute_mean(&means).unwrap_or_default();
            let mut coverage = 0.0;
            for (index, residual) in residuals.col_as_slice_mut(column).iter_mut().enumerate() {
                let (value, mean) = (values[index], means[rows[index].class]);
                if !value.is_nan() {
                    *residual = factors[index] * (f64::from(value) - f64::from(mean));
                    coverage += factors[index] * factors[index];
                }
            }
            for (class, &mean) in means.iter().enumerate().filter(|(_, mean)| !mean.is_nan()) {
                centroids[(class, column)] = f64::from(mean) - f64::from(offset);
            }
            inputs.push(ExpertInput { offset, ..input });
            coverages.push(coverage);
        }
        let loadings = match self.model.task {
            Task::Classification(_) => centroids,
            Task::Regression(_) => self.compute_cross_covariance(rows, intercepts, &residuals),
        };
        let (whitening, rank) =
            compute_whitening(&residuals, &coverages, effective_count, shrinkage_exponent)?;
        // The leave-one-out distance, for an example whose leverage is the mean.
        let expected_distance = rank / (1.0 - rank / effective_count).max(0.1) / width as f64;
        Some(ExpertBlock {
            inputs,
            loadings: narrow_matrix(multiply(loadings.as_ref(), whitening.transpose()).as_ref()),
            whitening: narrow_matrix(whitening.as_ref()),
            expected_distance: expected_distance as f32,
        })
    }

    /// Returns the covariance of each target with each column of `residuals`, whose `rows` have
    /// equal weights.
    fn compute_cross_covariance(
        &self,
        rows: &[Row],
        intercepts: &[Option<f32>],
        residuals: &Mat<f64>,
    ) -> Mat<f64> {
        let mut deviations = Mat::<f64>::zeros(rows.len(), intercepts.len());
        for (target, intercept) in intercepts.iter().enumerate() {
            let values = self.read_target(rows, target);
            let count = values.iter().filter(|value| !value.is_nan()).count() as f64;
            let factor = (rows.len() as f64).sqrt() / count;
            for (row, value) in values.iter().enumerate().filter(|(_, value)| !value.is_nan()) {
                deviations[(row, target)] = f64::from(value - intercept.unwrap_or(*value)) * factor;
            }
        }
        multiply(deviations.transpose(), residuals.as_ref())
    }
}

/// Returns the rows of the `examples` whose label `task` knows. A class's weights fall with age as
/// a hyperbola, which follows drift without forgetting any earlier state.
fn build_rows<'a>(task: &Task, examples: &[&'a Example]) -> Vec<Row<'a>> {
    let mut rows = Vec::from_iter(examples.iter().filter_map(|&example| {
        match EncodedLabel::new(task, &example.label) {
            EncodedLabel::Class(class) => Some(Row { example, class, weight: 1.0 }),
            EncodedLabel::Targets(..) => Some(Row { example, class: 0, weight: 1.0 }),
            EncodedLabel::Unknown => None,
        }
    }));
    if let Task::Classification(_) = task {
        rows.sort_by_key(|row| (row.class, std::cmp::Reverse(row.example.origin)));
        for rows in rows.chunk_by_mut(|a, b| a.class == b.class) {
            let slope = (NEWEST_WEIGHT - 1.0) / rows.len() as f64;
            (0..)
                .zip(rows)
                .for_each(|(age, row)| row.weight = 1.0 / (1.0 + slope * f64::from(age)));
        }
    }
    rows
}

/// Returns the number of equally weighted rows whose mean is as precise as that of `rows`.
fn count_effective_rows(rows: &[Row]) -> f64 {
    let weights = rows.iter().map(|row| row.weight);
    weights.clone().sum::<f64>().powi(2) / weights.map(|weight| weight.powi(2)).sum::<f64>()
}

/// Returns the mean of the `values` that are not NaN.
fn compute_mean(values: &[f32]) -> Option<f32> {
    let known = values.iter().filter(|value| !value.is_nan()).map(|&value| f64::from(value));
    let count = known.clone().count();
    (count > 0).then(|| (known.sum::<f64>() / count as f64) as f32)
}

/// Returns each class's weighted mean of `values`, or NaN if it has none.
fn compute_class_means(rows: &[Row], values: &[f32], class_count: usize) -> Vec<f32> {
    let (mut sums, mut counts) = (vec![0.0; class_count], vec![0.0; class_count]);
    for (row, &value) in rows.iter().zip(values).filter(|(_, value)| !value.is_nan()) {
        sums[row.class] += row.weight * f64::from(value);
        counts[row.class] += row.weight;
    }
    sums.iter().zip(counts).map(|(sum, count)| (sum / count) as f32).collect()
}

/// Returns the inverse Cholesky factor of the shrunk covariance, and its effective rank. The
/// covariance is the Gram matrix of `residuals`, which count as `row_count` examples. `coverages`
/// has the weighted fraction of each column that was not missing.
fn compute_whitening(
    residuals: &Mat<f64>,
    coverages: &[f64],
    row_count: f64,
    shrinkage_exponent: i32,
) -> Option<(Mat<f64>, f64)> {
    let (mut covariance, width) = (compute_gram(residuals.as_ref()), residuals.ncols());
    // Small eigenvalues carry much of the signal, so shrinkage is negligible until the sample
    // covariance is nearly singular.
    let shrinkage = MIN_SHRINKAGE + (width as f64 / row_count).min(1.0).powi(shrinkage_exponent);
    let mut increments = Vec::new();
    for (column, coverage) in coverages.iter().enumerate() {
        let variance = covariance[(column, column)] / coverage.max(f64::MIN_POSITIVE);
        let shrunk =
            if variance < 1e-9 { CONSTANT_INPUT_VARIANCE } else { (1.0 + shrinkage) * variance };
        increments.push(shrunk - variance);
        covariance[(column, column)] = shrunk;
    }
    let whitening = invert_cholesky_factor(covariance.as_ref())?;
    let columns = whitening.col_iter().zip(increments);
    let rank = columns
        .map(|(column, increment)| 1.0 - increment * column.iter().map(|x| x * x).sum::<f64>());
    let rank = rank.sum::<f64>().max(1.0);
    Some((whitening, rank))
}

fn narrow_matrix(matrix: MatRef<f64>) -> Array2<f32> {
    Array2::from_shape_fn(matrix.shape(), |index| matrix[index] as f32)
}
