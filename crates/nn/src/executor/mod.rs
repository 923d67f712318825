//! Compiles a graph, and runs the three uncertainty methods on it.
//!
//! `correlated` has three stages: moment propagation (`forward`), one reverse sweep per output
//! (`sweep`), and finite differences for the most influential mask entries (`secants`).

mod forward;
mod lowering;
mod operators;
mod plan;
mod reliability;
mod rewrites;
mod sampler;
mod secants;
mod sweep;

use std::iter::zip;

use rand::rngs::Xoshiro256PlusPlus;

pub use self::reliability::SamplingReason;
use self::{
    forward::Workspace,
    plan::Plan,
    reliability::{NoiseSource, analyse_plan, check_components},
    sampler::Sampler,
    secants::Secants,
    sweep::Sweep,
};
use crate::{error::Error, graph::Model, kernel::InstructionSet, moments::Moments};

#[derive(Debug)]
pub(crate) struct Executor {
    plan: Plan,
    workspace: Workspace,
    sweep: Sweep,
    secants: Secants,
    sampler: Sampler,
    has_stacked_nonlinearities: bool,
    /// Applies to every input.
    structural_reason: Option<SamplingReason>,
    /// Applies to the latest input.
    input_reason: Option<SamplingReason>,
    mean: Vec<f32>,
    variance: Vec<f32>,
}

impl Executor {
    pub fn new(model: &Model, instruction_set: InstructionSet) -> Result<Self, Error> {
        let plan = lowering::lower_model(model, instruction_set)?;
        let analysis = analyse_plan(&plan);
        Ok(Self {
            workspace: Workspace::new(&plan),
            sweep: Sweep::new(&plan, analysis.noise_sources),
            secants: Secants::new(analysis.nonlinear_dropouts),
            sampler: Sampler::default(),
            has_stacked_nonlinearities: analysis.has_stacked_nonlinearities,
            structural_reason: analysis.sampling_reason,
            input_reason: None,
            mean: vec![0.0; plan.output_count],
            variance: vec![0.0; plan.output_count],
            plan,
        })
    }

    pub fn input_count(&self) -> usize {
        self.plan.input_count()
    }

    pub fn output_count(&self) -> usize {
        self.plan.output_count
    }

    pub fn sampling_reason(&self) -> Option<SamplingReason> {
        self.structural_reason.or(self.input_reason)
    }

    pub fn predict_diagonal(&mut self, input: &[f32]) -> Moments<'_> {
        let [mean, variance] = self.workspace.propagate(&self.plan, input);
        Moments { mean, variance }
    }

    pub fn predict_correlated(
        &mut self,
        input: &[f32],
        rng: &mut Xoshiro256PlusPlus,
    ) -> Moments<'_> {
        let Self { plan, workspace, sweep, secants, sampler, mean, variance, .. } = self;
        if self.structural_reason.is_none() {
            mean.copy_from_slice(workspace.propagate(plan, input)[0]);
            sweep.compute_variances(plan, workspace, variance);
            self.input_reason = check_components(&sweep.components, variance);
        }
        if self.structural_reason.or(self.input_reason).is_some() {
            return sampler.estimate_moments(plan, workspace, input, None, rng);
        }
        secants.correct_variances(plan, workspace, input, &sweep.mask_effects, variance);
        if self.has_stacked_nonlinearities {
            // The sweep treats the noises of successive activations as independent, but they are
            // functions of the same masks. On trained networks, that omits about half their effect.
            let noises = &sweep.components[NoiseSource::Activation as usize];
            zip(&mut *variance, noises).for_each(|(variance, noise)| *variance += noise);
        }
        Moments { mean, variance }
    }

    pub fn predict_monte_carlo(
        &mut self,
        input: &[f32],
        sample_count: usize,
        rng: &mut Xoshiro256PlusPlus,
    ) -> Moments<'_> {
        self.sampler.estimate_moments(
            &self.plan,
            &mut self.workspace,
            input,
            Some(sample_count),
            rng,
        )
    }
}
