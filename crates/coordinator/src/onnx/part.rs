//! One ONNX file of a split model: its conversion to dense layers, and the check of that conversion.

use std::iter::zip;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ndarray::Array1;
use reticent_learn::ModelConfig;
use reticent_model::Scaling;
use reticent_nn::{
    Activation, Dense, FusedLayers, Method, Model, Network, OutputTransform, Predictor, Scratch,
    Sequential, Step,
};

/// An output agrees if it differs by at most this fraction of the row's largest output, or of 1.
const TOLERANCE: f32 = 1e-3;
/// The site clips outliers by design, so this fraction of the rows may disagree.
const MAX_MISMATCH_FRACTION: f32 = 0.05;

pub struct ModelPart {
    path: PathBuf,
    /// The file's own computation, without dropout and without a final softmax.
    reference: Predictor,
    preprocessing: Vec<Step>,
    pub layers: Vec<Dense>,
}

impl ModelPart {
    /// Reads the file at `path`. The site applies the softmax to logits itself, so a final softmax
    /// is removed if the part `outputs_logits`, and is an error otherwise.
    pub fn read(path: &Path, outputs_logits: bool) -> Result<Self> {
        let read = || {
            let mut model = Model::read_onnx(path)?;
            let transform = model.to_sequential()?.transform;
            ensure!(
                outputs_logits || transform == OutputTransform::None,
                "it ends with {transform:?}, which only a classifier's head or trunk may have"
            );
            if !model.has_dropout() {
                let rates = model.set_dropout(&[ModelConfig::default().dropout])?;
                eprintln!("{} has no dropout; its layers get the rates {rates:?}", path.display());
            }
            let mut steps = model.to_sequential()?.steps;
            let transform = OutputTransform::None;
            let FusedLayers { preprocessing, layers } =
                Sequential { steps: steps.clone(), transform }.fuse_layers()?;
            steps.retain(|step| !matches!(step, Step::Dropout(_)));
            let reference =
                Predictor::new(&Sequential { steps, transform }.into(), Method::Diagonal)?;
            Ok(Self { path: path.into(), reference, preprocessing, layers })
        };
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    pub fn input_count(&self) -> usize {
        self.reference.input_count()
    }

    pub fn output_count(&self) -> usize {
        self.reference.output_count()
    }

    /// Whether any step, such as standardisation, precedes the first layer.
    pub fn has_preprocessing(&self) -> bool {
        !self.preprocessing.is_empty()
    }

    /// Converts the steps before the first layer to the site's standardisation.
    pub fn build_scaling(&self) -> Result<Scaling> {
        let (mut centres, mut spreads) =
            (Array1::zeros(self.input_count()), Array1::ones(self.input_count()));
        let path = self.path.display();
        for step in &self.preprocessing {
            match step {
                Step::Affine { scale, shift } => {
                    spreads /= scale;
                    centres -= &(&spreads * shift);
                }
                // The site clips at this limit itself.
                &Step::Activation(Activation::Clip { min, max })
                    if [-min, max] == [Scaling::CLIP_LIMIT; 2] => {}
                other => bail!(
                    "{path} applies {other:?} before its first layer; expected only standardisation"
                ),
            }
        }
        let is_finite = spreads.iter().chain(&centres).all(|value: &f32| value.is_finite());
        ensure!(is_finite, "{path} multiplies a feature by zero");
        Ok(Scaling::from_moments(centres.to_vec(), spreads.to_vec()))
    }

    /// Checks that the site, with `scaling` and then the layers, reproduces the file's outputs on
    /// `inputs`. Returns those outputs.
    pub fn verify_outputs(
        &mut self,
        inputs: &[Vec<f32>],
        scaling: Option<&Scaling>,
    ) -> Result<Vec<Vec<f32>>> {
        let remove_dropout = |layer: &Dense| Dense { dropout: 0.0, ..layer.clone() };
        let network = Network::new(&Vec::from_iter(self.layers.iter().map(remove_dropout)))?;
        let (mut scratch, mut outputs, mut mismatch_count) = (Scratch::default(), Vec::new(), 0);
        for input in inputs {
            let expected = self.reference.predict(input).mean.to_vec();
            let scaled =
                scaling.map_or_else(|| input.clone(), |scaling| scaling.apply(input).collect());
            let actual = network.predict_diagonal(&scaled, &mut scratch).mean;
            let tolerance =
                TOLERANCE * expected.iter().fold(1.0, |max, value| value.abs().max(max));
            let is_match = zip(actual, &expected)
                .all(|(actual, expected)| (actual - expected).abs() <= tolerance);
            mismatch_count += usize::from(!is_match);
            outputs.push(expected);
        }
        ensure!(
            mismatch_count as f32 <= MAX_MISMATCH_FRACTION * inputs.len() as f32,
            "the site would not reproduce the outputs of {} on {mismatch_count} of {} typical inputs. \
             The site clips a branch's features at ±{} after the branch's own standardisation, so \
             each branch must start by subtracting the features' means and dividing by their \
             standard deviations",
            self.path.display(),
            inputs.len(),
            Scaling::CLIP_LIMIT
        );
        Ok(outputs)
    }
}
