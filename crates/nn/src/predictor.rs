//! Runs a [`Model`] with a chosen uncertainty method.

use std::{iter::zip, num::NonZeroUsize};

use rand::{SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::{
    classes::OutputTransform,
    error::Error,
    executor::{Executor, SamplingReason},
    graph::Model,
    kernel::{InstructionSet, Precision},
    layer::Dense,
    moments::Moments,
    network::{MAX_CLASSES, Network, Quadrature, Scratch},
    sequential::{FusedLayers, Step},
};

/// How a [`Predictor`] computes the variance that dropout causes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Moment propagation with one reverse sweep per output, which captures correlations between
    /// units. It samples on graphs where that is unreliable: see [`Predictor::sampling_reason`].
    Correlated,
    /// Moment propagation that treats units as independent. It underestimates the variance of
    /// trained networks.
    Diagonal,
    /// Monte Carlo dropout.
    MonteCarlo {
        /// The number of passes per input.
        samples: NonZeroUsize,
        /// The seed of the dropout masks.
        seed: u64,
    },
}

/// A compiled model that computes the mean and the variance of each output.
///
/// ```no_run
/// use reticent_nn::{Method, Model, Predictor};
///
/// let mut model = Model::read_onnx("model.onnx".as_ref())?;
/// if !model.has_dropout() {
///     model.set_dropout(&[0.2])?;
/// }
/// let mut predictor = Predictor::new(&model, Method::Correlated)?;
/// let output = predictor.predict(&[0.3, -1.2, 0.8]);
/// println!("{} ± {}", output.mean[0], output.variance[0].sqrt());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Predictor {
    backend: Backend,
    method: Method,
    rng: Xoshiro256PlusPlus,
}

#[derive(Debug)]
enum Backend {
    Chain(Box<FusedChain>),
    Graph(Box<Executor>),
}

impl Predictor {
    /// Validates `model` and compiles it for this processor.
    pub fn new(model: &Model, method: Method) -> Result<Self, Error> {
        Self::with_instruction_set(model, method, InstructionSet::detect())
    }

    /// Like [`new`](Self::new), for the given `instruction_set`.
    pub fn with_instruction_set(
        model: &Model,
        method: Method,
        instruction_set: InstructionSet,
    ) -> Result<Self, Error> {
        model.validate()?;
        let backend = match FusedChain::new(model, method, instruction_set) {
            Some(chain) => Backend::Chain(Box::new(chain)),
            None => Backend::Graph(Box::new(Executor::new(model, instruction_set)?)),
        };
        // Without dropout, every method equals one forward pass.
        let single_pass = Method::MonteCarlo { samples: NonZeroUsize::MIN, seed: 0 };
        let method = if model.has_dropout() { method } else { single_pass };
        let seed = if let Method::MonteCarlo { seed, .. } = method { seed } else { 0 };
        Ok(Self { backend, method, rng: Xoshiro256PlusPlus::seed_from_u64(seed) })
    }

    /// The number of values in an input row.
    pub fn input_count(&self) -> usize {
        match &self.backend {
            Backend::Chain(chain) => chain.input.len(),
            Backend::Graph(executor) => executor.input_count(),
        }
    }

    /// The number of values in an output row.
    pub fn output_count(&self) -> usize {
        match &self.backend {
            Backend::Chain(chain) => chain.network.output_count(),
            Backend::Graph(executor) => executor.output_count(),
        }
    }

    /// Why [`Method::Correlated`] used Monte Carlo sampling for the latest input, if it did. Before
    /// the first input, only a reason that applies to every input is reported.
    pub fn sampling_reason(&self) -> Option<SamplingReason> {
        match (&self.backend, self.method) {
            (Backend::Graph(executor), Method::Correlated) => executor.sampling_reason(),
            _ => None,
        }
    }

    /// Computes the moments of the outputs under dropout. They exclude observation noise.
    ///
    /// # Panics
    /// Unless `input` has [`input_count`](Self::input_count) values.
    pub fn predict(&mut self, input: &[f32]) -> Moments<'_> {
        assert_eq!(input.len(), self.input_count(), "expected one value per model input");
        match &mut self.backend {
            Backend::Chain(chain) => chain.predict(input, self.method, &mut self.rng),
            Backend::Graph(executor) => match self.method {
                Method::Correlated => executor.predict_correlated(input, &mut self.rng),
                Method::Diagonal => executor.predict_diagonal(input),
                Method::MonteCarlo { samples, .. } => {
                    executor.predict_monte_carlo(input, samples.get(), &mut self.rng)
                }
            },
        }
    }
}

/// The fast path for a graph that is a chain of dense layers.
#[derive(Debug)]
struct FusedChain {
    preprocessing: Vec<Step>,
    precise_layer: Option<PreciseLayer>,
    network: Network,
    transform: OutputTransform,
    quadrature: Quadrature,
    input: Vec<f32>,
    scratch: Scratch,
}

impl FusedChain {
    fn new(model: &Model, method: Method, instruction_set: InstructionSet) -> Option<Self> {
        let sequential = model.to_sequential().ok()?;
        if method == Method::Correlated && sequential.has_masked_activation() {
            // Only the graph executor can fall back to sampling.
            return None;
        }
        let (transform, FusedLayers { preprocessing, mut layers }) =
            (sequential.transform, sequential.fuse_layers().ok()?);
        let input = vec![0.0; sequential.input_count()];
        drop(sequential);
        let precise_layer = PreciseLayer::split_off(&mut layers);
        // An imported model may receive raw readings, which would amplify any quantisation error.
        let network = Network::with_precision(&layers, Precision::Exact, instruction_set).ok()?;
        let class_count =
            if transform == OutputTransform::None { 0 } else { network.output_count() };
        (class_count <= MAX_CLASSES).then(|| Self {
            preprocessing,
            transform,
            quadrature: Quadrature::new(transform, class_count),
            precise_layer,
            input,
            scratch: Scratch::default(),
            network,
        })
    }

    fn predict(
        &mut self,
        input: &[f32],
        method: Method,
        rng: &mut Xoshiro256PlusPlus,
    ) -> Moments<'_> {
        self.input.copy_from_slice(input);
        let Self { preprocessing, precise_layer, network, quadrature, input, scratch, transform } =
            self;
        preprocessing.iter().for_each(|step| step.preprocess(input));
        let input = match precise_layer {
            Some(layer) => layer.evaluate(input),
            None => input.as_slice(),
        };
        match (method, *transform) {
            (Method::MonteCarlo { samples, .. }, transform) => {
                network.sample_transformed(input, samples, transform, rng, scratch)
            }
            (Method::Correlated, OutputTransform::None) => {
                network.predict_correlated(input, scratch)
            }
            (Method::Diagonal, OutputTransform::None) => network.predict_diagonal(input, scratch),
            (Method::Correlated, _) => quadrature.predict_correlated(network, input, scratch),
            (Method::Diagonal, _) => quadrature.predict_diagonal(network, input, scratch),
        }
    }
}

/// A first layer that is evaluated in `f64`.
///
/// When the standardisation of raw readings is folded into a layer, its bias cancels a sum that is
/// orders of magnitude larger than the result. In `f32`, that loses most significant digits.
#[derive(Debug)]
struct PreciseLayer {
    layer: Dense,
    sums: Vec<f64>,
    output: Vec<f32>,
}

impl PreciseLayer {
    /// A trained layer with standardised inputs has biases far below this.
    const MIN_CANCELLING_BIAS: f32 = 256.0;

    /// Removes the first of several `layers`, if it has no dropout and a cancelling bias.
    fn split_off(layers: &mut Vec<Dense>) -> Option<Self> {
        let [Dense { dropout: 0.0, bias, .. }, _, ..] = &layers[..] else { return None };
        let has_large_bias = bias.iter().any(|bias| bias.abs() >= Self::MIN_CANCELLING_BIAS);
        has_large_bias.then(|| Self {
            layer: layers.remove(0),
            sums: Vec::new(),
            output: Vec::new(),
        })
    }

    fn evaluate(&mut self, input: &[f32]) -> &[f32] {
        let Self { layer, sums, output } = self;
        sums.clear();
        sums.extend(layer.bias.iter().map(|&bias| f64::from(bias)));
        for (&value, weights) in zip(input, layer.weights.rows()) {
            zip(&mut *sums, weights)
                .for_each(|(sum, &weight)| *sum += f64::from(value) * f64::from(weight));
        }
        output.clear();
        output.extend(sums.iter().map(|&sum| layer.activation.apply(sum as f32)));
        output
    }
}
