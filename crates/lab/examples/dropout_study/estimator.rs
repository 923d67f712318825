//! The methods that compute a prediction and its uncertainty from one trained network.

use std::num::NonZeroUsize;

use ndarray::s;
use reticent_model::{OutputSpec, PredictiveDistribution};
use reticent_nn::{Dense, Error, Method, Model, OutputTransform, Predictor, Sequential};

const SAMPLE_COUNTS: [usize; 5] = [3, 5, 10, 30, 50];

pub struct Estimator {
    pub name: String,
    /// Whether the outputs are decoded as a fleet's are, instead of as in `device-agent infer`.
    pub uses_fleet_decoding: bool,
    predictor: Predictor,
    output_spec: OutputSpec,
}

impl Estimator {
    pub fn build_all(layers: &[Dense], output_spec: OutputSpec) -> Result<Vec<Self>, Error> {
        let build_estimator = |name: &str, model: &Model, method, uses_fleet_decoding| {
            let predictor = Predictor::new(model, method)?;
            Ok::<_, Error>(Estimator {
                name: name.into(),
                uses_fleet_decoding,
                predictor,
                output_spec,
            })
        };
        let exported = build_exported_model(layers, output_spec);
        let mut estimators = vec![
            build_estimator("`diagonal`", &exported, Method::Diagonal, false)?,
            build_estimator("`correlated`", &exported, Method::Correlated, false)?,
        ];
        for samples in SAMPLE_COUNTS.into_iter().filter_map(NonZeroUsize::new) {
            let method = Method::MonteCarlo { samples, seed: 0 };
            estimators.push(build_estimator(
                &format!("MCDrop-{samples}"),
                &exported,
                method,
                false,
            )?);
        }
        let name = match output_spec {
            OutputSpec::Classification(_) => "fleet readout",
            OutputSpec::Regression(_) => "learned noise",
        };
        estimators.push(build_estimator(name, &Model::new(layers), Method::Diagonal, true)?);
        Ok(estimators)
    }

    pub fn predict(&mut self, features: &[f32]) -> PredictiveDistribution {
        let outputs = self.predictor.predict(features);
        match self.output_spec {
            _ if self.uses_fleet_decoding => self.output_spec.decode_outputs(outputs),
            OutputSpec::Classification(_) => {
                PredictiveDistribution::Classification(outputs.mean.to_vec())
            }
            OutputSpec::Regression(_) => PredictiveDistribution::Regression(vec![(
                outputs.mean[0],
                outputs.variance[0].sqrt(),
            )]),
        }
    }
}

/// Builds the model that a user would export: with a final softmax, or without the noise outputs.
fn build_exported_model(layers: &[Dense], output_spec: OutputSpec) -> Model {
    let OutputSpec::Regression(target_count) = output_spec else {
        return Sequential { transform: OutputTransform::Softmax, ..Sequential::new(layers) }
            .into();
    };
    let mut layers = layers.to_vec();
    if let Some(last) = layers.last_mut() {
        last.weights = last.weights.slice(s![.., ..target_count]).to_owned();
        last.bias = last.bias.slice(s![..target_count]).to_owned();
    }
    Model::new(&layers)
}
