//! Runs the whole model on a round's evidence: slices, verdicts or nothing from each device.

use faer::Mat;
use ndarray::ArrayView1;
use reticent_nn::{Moments, Network, Scratch};

use crate::ensemble::compress_logits;
use crate::expert::Projection;
use crate::{
    DeviceId, Evidence, LinearExpert, LocalHead, Model, NoveltyFeatures, OutputScores,
    PredictiveDistribution,
};

/// The network's probabilities are raised to this before the logarithm.
const MIN_PROBABILITY: f32 = 1e-12;

/// A model whose weights are packed for inference. It has no access to labels.
#[derive(Debug)]
pub struct Predictor {
    model: Model,
    heads: Vec<LocalHead>,
    trunk: Network,
    /// The Gram matrix of each linear expert's loadings.
    kernels: Vec<Mat<f64>>,
}

/// The model's result for one round.
#[derive(Clone, Debug)]
pub struct Inference {
    /// The ensemble's prediction if most slices arrived, and otherwise the network's.
    pub distribution: PredictiveDistribution,
    /// The round's novelty, if most slices arrived.
    pub novelty: Option<f32>,
    /// The prediction of the network alone.
    pub network: PredictiveDistribution,
}

/// The outputs of each part of the model for one round.
#[derive(Clone, Debug)]
pub struct ForwardPass {
    /// The network's prediction.
    pub network: PredictiveDistribution,
    /// `None` unless the model has an ensemble, and most devices that reported sent a slice.
    pub ensemble: Option<EnsembleOutputs>,
}

/// The inputs of the mixture and of the novelty score.
#[derive(Clone, Debug)]
pub struct EnsembleOutputs {
    /// One per class or target.
    pub scores: Vec<OutputScores>,
    /// The distances from the training examples.
    pub novelty: NoveltyFeatures,
}

impl Predictor {
    /// Packs the weights for this processor. Fails if a weight of the network is not finite.
    pub fn new(model: Model) -> Result<Self, reticent_nn::Error> {
        let branches = || model.members.iter().map(|member| &member.branch);
        let experts = model.ensemble.iter().flat_map(|ensemble| &ensemble.experts);
        Ok(Predictor {
            heads: branches().map(LocalHead::new).collect::<Result<_, _>>()?,
            trunk: Network::new(&model.trunk)?,
            kernels: experts.map(|expert| expert.compute_kernel()).collect(),
            model,
        })
    }

    /// The unpacked model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Each member's local head.
    pub fn heads(&self) -> impl Iterator<Item = (DeviceId, &LocalHead)> {
        self.model.members.iter().map(|member| member.device).zip(&self.heads)
    }

    /// Predicts `round`, and scores its novelty.
    pub fn infer(&self, round: &[Evidence], scratch: &mut Scratch) -> Inference {
        let ForwardPass { network, ensemble } = self.run_forward_pass(round, scratch);
        match self.model.ensemble.as_ref().zip(ensemble) {
            Some((ensemble, outputs)) => Inference {
                distribution: ensemble.combine(&network, &outputs.scores),
                novelty: ensemble
                    .novelty
                    .as_ref()
                    .map(|model| model.compute_score(&outputs.novelty)),
                network,
            },
            None => Inference { distribution: network.clone(), novelty: None, network },
        }
    }

    /// Runs the network and the linear experts on `round`, without combining them.
    pub fn run_forward_pass(&self, round: &[Evidence], scratch: &mut Scratch) -> ForwardPass {
        let network = self.run_network(round, scratch);
        ForwardPass { ensemble: self.run_experts(round, &network), network }
    }

    /// Runs only the network on `round`.
    pub fn run_network(&self, round: &[Evidence], scratch: &mut Scratch) -> PredictiveDistribution {
        let (mean, variance) = self.embed(round, scratch);
        let embeddings = Moments { mean: &mean, variance: &variance };
        self.model
            .output_spec()
            .decode_outputs(self.trunk.predict_diagonal_from(embeddings, scratch))
    }

    fn run_experts(
        &self,
        round: &[Evidence],
        network: &PredictiveDistribution,
    ) -> Option<EnsembleOutputs> {
        // The experts cannot read verdicts, so with few slices the network is better informed.
        let slice_count = round.iter().filter(|evidence| evidence.slice.is_some()).count();
        if 2 * slice_count <= round.iter().filter(|evidence| !evidence.is_empty()).count() {
            return None;
        }
        let [long_term, recent] = &self.model.ensemble.as_ref()?.experts;
        let projection = long_term.project(&self.kernels[0], round)?;
        let novelty = NoveltyFeatures::new(long_term, &projection, network)?;
        let first = compute_expert_scores(long_term, &projection, network);
        let second =
            compute_expert_scores(recent, &recent.project(&self.kernels[1], round)?, network);
        let own = match network {
            PredictiveDistribution::Classification(probabilities) => {
                let logits = probabilities.iter().map(|p| Some(p.max(MIN_PROBABILITY).ln().into()));
                compress_logits(&Vec::from_iter(logits))
            }
            PredictiveDistribution::Regression(estimates) => {
                estimates.iter().map(|(mean, _)| *mean).collect()
            }
        };
        let scores = (0..own.len()).map(|output| [own[output], first[output], second[output]]);
        Some(EnsembleOutputs { scores: scores.collect(), novelty })
    }

    /// Returns, for each member, the other members' contribution to the trunk's first layer.
    pub fn compute_contexts(&self, round: &[Evidence], scratch: &mut Scratch) -> Vec<Vec<f32>> {
        let (mean, _) = self.embed(round, scratch);
        let all = ArrayView1::from(&mean).dot(&self.model.trunk[0].weights);
        let own = mean.chunks(self.model.embedding_width()).map(ArrayView1::from).enumerate();
        own.map(|(index, own)| (&all - own.dot(&self.model.trunk_block(index))).to_vec()).collect()
    }

    /// Returns the mean and variance of the concatenated embeddings.
    pub fn embed(&self, round: &[Evidence], scratch: &mut Scratch) -> (Vec<f32>, Vec<f32>) {
        let width = self.model.embedding_width();
        let mut mean = vec![0.0; self.trunk.input_count()];
        let mut variance = mean.clone();
        let mut scaled = Vec::new();
        let blocks = mean.chunks_mut(width).zip(variance.chunks_mut(width));
        for ((member, head), (mean, variance)) in
            self.model.members.iter().zip(&self.heads).zip(blocks)
        {
            let evidence = Evidence::get(round, member.device);
            if let Some(slice) = &evidence.slice {
                scaled.clear();
                scaled.extend(member.branch.scaling.apply(slice));
                let embedding = head.network.predict_hidden(&scaled, scratch);
                mean.copy_from_slice(embedding.mean);
                variance.copy_from_slice(embedding.variance);
            } else {
                member.impute_embedding(evidence.verdict.as_ref(), mean);
            }
        }
        (mean, variance)
    }
}

/// Returns the score of each output. For a target without examples it is the `network`'s mean.
fn compute_expert_scores(
    expert: &LinearExpert,
    projection: &Projection,
    network: &PredictiveDistribution,
) -> Vec<f32> {
    match network {
        PredictiveDistribution::Classification(_) => {
            compress_logits(&expert.compute_logits(projection))
        }
        PredictiveDistribution::Regression(estimates) => {
            let means = expert.compute_means(projection).into_iter().zip(estimates);
            means.map(|(mean, estimate)| mean.unwrap_or(estimate.0)).collect()
        }
    }
}
