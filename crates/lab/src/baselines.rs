//! Simple alternatives to the fleet, scored on the `test` rows.

use std::collections::BTreeMap;

use faer::Mat;
use reticent_learn::table;
use reticent_model::Label;
use reticent_model::linalg::{compute_gram, invert_cholesky_factor, multiply};
use reticent_signal::Table;
use serde::Serialize;

/// The relative amount that is added to the diagonal of the covariance.
const SHRINKAGE: f64 = 1e-4;
/// The linear model is not fitted to wider tables, since its cost is cubic in the width.
const MAX_FEATURES: usize = 2_048;
/// The linear model is fitted to the latest rows, up to this many values.
const MAX_VALUES: usize = 16_000_000;

/// Test scores of models that receive every slice and the same labels as the fleet. A score is an
/// accuracy for classes, and a mean absolute error for targets.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Baselines {
    /// Always predicting the most frequent training class, or the mean of each target.
    pub constant: Option<f64>,
    /// Linear discriminant analysis, or ridge regression, on all features.
    pub linear: Option<f64>,
    /// The best score of one device's head alone.
    pub best_device: Option<f64>,
}

/// Labelled rows of a table.
struct Dataset {
    rows: Vec<usize>,
    labels: Vec<Label>,
}

impl Dataset {
    fn new(table: &Table, rows: impl Iterator<Item = usize>) -> Self {
        let (rows, labels) =
            rows.filter_map(|row| Some((row, table::get_label(table, row)?))).unzip();
        Dataset { rows, labels }
    }
}

impl Baselines {
    /// Fits on `training_rows`, and scores on `test_rows`. `best_device` is left empty.
    pub(crate) fn evaluate(
        table: &Table,
        training_rows: &[usize],
        test_rows: impl Iterator<Item = usize>,
    ) -> Self {
        let width = table.values.ncols();
        let first_index = training_rows.len().saturating_sub(MAX_VALUES / width.max(1));
        let training = Dataset::new(table, training_rows[first_index..].iter().copied());
        let has_values = |&row: &usize| table.values.row(row).iter().any(|value| value.is_finite());
        let test = Dataset::new(table, test_rows.filter(has_values));
        let score_with = |feature_count| {
            let [inputs, queries] = standardise(table, &training, &test, feature_count);
            match training.labels.first()? {
                Label::Class(_) => {
                    score_discriminant(inputs, &training.labels, &queries, &test.labels)
                }
                Label::Targets(_) => score_ridge(&inputs, &training.labels, &queries, &test.labels),
            }
        };
        // Without features, either model reduces to the best constant.
        let linear = (width <= MAX_FEATURES).then(|| score_with(width)).flatten();
        Baselines { constant: score_with(0), linear, best_device: None }
    }
}

fn compute_mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let finite = values.filter(|value| value.is_finite());
    let (sum, count) = finite.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

/// Returns the first `feature_count` features of both sets, standardised by the moments of
/// `training`. A missing value becomes the mean.
fn standardise(
    table: &Table,
    training: &Dataset,
    test: &Dataset,
    feature_count: usize,
) -> [Mat<f64>; 2] {
    let mut matrices = [training, test].map(|Dataset { rows, .. }| {
        Mat::from_fn(rows.len(), feature_count, |row, column| {
            f64::from(table.values[(rows[row], column)])
        })
    });
    for column in 0..feature_count {
        let values = matrices[0].col_as_slice(column).iter().copied();
        let mean = compute_mean(values.clone()).unwrap_or(0.0);
        let deviation =
            compute_mean(values.map(|value| (value - mean).powi(2))).unwrap_or(0.0).sqrt();
        for value in matrices.iter_mut().flat_map(|matrix| matrix.col_as_slice_mut(column)) {
            let scaled = (*value - mean) / deviation;
            *value = if scaled.is_finite() { scaled } else { 0.0 };
        }
    }
    matrices
}

/// Solves `covariance(inputs) * weights = right_side`, with shrinkage.
fn solve(inputs: &Mat<f64>, right_side: &Mat<f64>) -> Option<Mat<f64>> {
    let mut covariance = compute_gram(inputs.as_ref()) / inputs.nrows() as f64;
    for index in 0..covariance.nrows() {
        covariance[(index, index)] += SHRINKAGE * (covariance[(index, index)] + SHRINKAGE);
    }
    let factor = invert_cholesky_factor(covariance.as_ref())?;
    Some(multiply(factor.transpose(), multiply(factor.as_ref(), right_side.as_ref()).as_ref()))
}

fn score_discriminant(
    mut inputs: Mat<f64>,
    labels: &[Label],
    queries: &Mat<f64>,
    expected: &[Label],
) -> Option<f64> {
    let mut rows_by_class = BTreeMap::<&str, Vec<usize>>::new();
    for (row, label) in labels.iter().enumerate() {
        let Label::Class(class) = label else { return None };
        rows_by_class.entry(class).or_default().push(row);
    }
    let classes = Vec::from_iter(rows_by_class);
    let means = Mat::from_fn(inputs.ncols(), classes.len(), |column, class| {
        let rows = &classes[class].1;
        let mean = rows.iter().map(|&row| inputs[(row, column)]).sum::<f64>() / rows.len() as f64;
        rows.iter().for_each(|&row| inputs[(row, column)] -= mean);
        mean
    });
    let weights = solve(&inputs, &means)?;
    let biases = Vec::from_iter(classes.iter().enumerate().map(|(class, (_, rows))| {
        (rows.len() as f64).ln() - means.col(class).transpose() * weights.col(class) / 2.0
    }));
    let logits = multiply(queries.as_ref(), weights.as_ref());
    compute_mean(expected.iter().enumerate().map(|(row, label)| {
        let get_logit = |class: &usize| logits[(row, *class)] + biases[*class];
        let best = (0..classes.len()).max_by(|a, b| get_logit(a).total_cmp(&get_logit(b)));
        f64::from(best.is_some_and(|best| *label == Label::Class(classes[best].0.into())))
    }))
}

fn score_ridge(
    inputs: &Mat<f64>,
    labels: &[Label],
    queries: &Mat<f64>,
    expected: &[Label],
) -> Option<f64> {
    let Label::Targets(first) = labels.first()? else { return None };
    let get_value = |label: &Label, target: usize| match label {
        Label::Targets(values) => f64::from(values[target]),
        Label::Class(_) => f64::NAN,
    };
    let mut errors = Vec::new();
    for target in 0..first.len() {
        let rows = Vec::from_iter(
            (0..labels.len()).filter(|&row| get_value(&labels[row], target).is_finite()),
        );
        let Some(mean) = compute_mean(labels.iter().map(|label| get_value(label, target))) else {
            continue;
        };
        let known =
            Mat::from_fn(rows.len(), inputs.ncols(), |row, column| inputs[(rows[row], column)]);
        let centred =
            Mat::from_fn(rows.len(), 1, |row, _| get_value(&labels[rows[row]], target) - mean);
        let weights =
            solve(&known, &(multiply(known.transpose(), centred.as_ref()) / rows.len() as f64))?;
        let outputs = multiply(queries.as_ref(), weights.as_ref());
        let compute_error =
            |(row, label)| (mean + outputs[(row, 0)] - get_value(label, target)).abs();
        errors.extend(expected.iter().enumerate().map(compute_error));
    }
    compute_mean(errors.into_iter())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn discriminant_removes_noise_that_features_share() {
        // The class is visible only in the difference of the two features.
        let inputs = Mat::from_fn(60, 2, |row, column| {
            (row * 37 % 100) as f64
                + column as f64 * (f64::from(row % 3 == 0) + (row % 5) as f64 / 50.0)
        });
        let labels =
            Vec::from_iter((0..60).map(|row| Label::Class(["a", "b", "b"][row % 3].into())));
        assert_eq!(score_discriminant(inputs.clone(), &labels, &inputs, &labels), Some(1.0));
        let empty = Mat::zeros(60, 0);
        assert_eq!(score_discriminant(empty.clone(), &labels, &empty, &labels), Some(2.0 / 3.0));
    }

    #[test]
    fn ridge_recovers_linear_target() {
        let inputs = Mat::from_fn(5, 1, |row, _| row as f64 - 2.0);
        let labels =
            Vec::from_iter((0..5).map(|row| Label::Targets(vec![10.0 + 3.0 * row as f32])));
        assert!(score_ridge(&inputs, &labels, &inputs, &labels).unwrap() < 1e-3);
        let empty = Mat::zeros(5, 0);
        assert_eq!(score_ridge(&empty, &labels, &empty, &labels), Some(3.6));
    }
}
