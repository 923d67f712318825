//! The split model, and the rules that devices and the coordinator must apply identically.

mod attribution;
mod branch;
mod budget;
mod change;
mod coin;
mod ensemble;
mod expert;
pub mod linalg;
mod novelty;
mod predictor;
mod quantiser;
mod repeats;
mod scaling;
mod sensitivity;
mod split;
mod statistics;
mod task;
mod transform;
mod triggers;
mod update;
pub mod verdict;

pub use attribution::{attribute_distance, attribute_outputs};
pub use branch::{Branch, LocalHead, LocalInference};
pub use budget::TokenBucket;
pub use change::ChangeMeter;
pub use coin::is_coin_round;
pub use ensemble::{ENSEMBLE_SIZE, Ensemble, Mixture, OutputScores};
pub use expert::{ExpertBlock, ExpertInput, LinearExpert};
pub use novelty::{
    NOVELTY_THRESHOLD, NoveltyFeatures, NoveltyModel, NoveltyScale, apply_outlier_floor,
};
pub use predictor::{EnsembleOutputs, ForwardPass, Inference, Predictor};
pub use quantiser::Quantiser;
pub use repeats::RepeatStatistics;
pub use scaling::Scaling;
pub use sensitivity::{Contrast, Sensitivity};
pub use split::{DeviceId, Evidence, Member, Model};
pub use task::{
    Label, MAX_CLASSES, MAX_TARGETS, OutputSpec, PredictiveDistribution, Target, Task, is_rare,
    is_same_class,
};
pub use transform::FeatureTransform;
pub use triggers::{TrainingBounds, Triggers};
pub use update::{UpdateError, WeightUpdate};
