//! Fits the [`Ensemble`] of a model: its linear experts, mixture weights and novelty scales.

mod class_weights;
mod expert;
mod imported;
mod records;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use reticent_model::{Ensemble, LinearExpert, Model, Predictor};
use serde::{Deserialize, Serialize};

pub use self::expert::ExpertFitter;
pub use self::imported::ImportedModel;
use self::records::{MAX_RECORDS, PredictionRecords};
use crate::train::replay::{ReplayBuffer, sample_evenly};
use crate::{Example, Origin};

/// The long-term expert is fitted on this many examples, divided equally among the classes.
const LONG_TERM_SAMPLE_SIZE: usize = 3_072;
/// Its fits read at most this many values per training run on average, unless a class grows fast.
const LONG_TERM_VALUES_PER_RUN: usize = 400_000;
/// See [`ExpertFitter::fit`]. A higher exponent shrinks less.
const LONG_TERM_SHRINKAGE_EXPONENT: i32 = 8;
/// The recent expert is fitted on the examples of this many rounds up to the newest one, on at least
/// this many examples, and on this many of each class.
const RECENT_ROUNDS: u64 = 200;
const MIN_RECENT_SAMPLE_SIZE: usize = 100;
const RECENT_CLASS_SAMPLE_SIZE: usize = 20;
const RECENT_SHRINKAGE_EXPONENT: i32 = 4;
/// One span in this many is held out of the first part of a refit.
const HOLDOUT_PERIOD: usize = 5;
const MAX_HOLDOUT_SPAN: usize = 50;
/// An imported model's mixtures and novelty scales are used until there are this many records.
const MIN_LOCAL_RECORDS: usize = 100;

/// The long-term expert, which is refitted only when enough has changed to justify its cost.
#[derive(Clone, Debug)]
struct CachedExpert {
    expert: Arc<LinearExpert>,
    /// The size of each stratum when it was fitted.
    stratum_sizes: Vec<usize>,
    /// The training runs since then that added examples.
    run_count: usize,
}

impl CachedExpert {
    /// Whether no class has grown by a tenth, and the runs so far do not amortise another fit.
    fn is_current(&self, replay: &ReplayBuffer) -> bool {
        let input_count: usize = self.expert.blocks.iter().map(|block| block.inputs.len()).sum();
        let value_count = input_count * replay.len().min(LONG_TERM_SAMPLE_SIZE);
        let mut strata = replay.iter_strata().zip(&self.stratum_sizes);
        self.run_count * LONG_TERM_VALUES_PER_RUN <= value_count
            && strata.all(|(now, &then)| 10 * now.len() <= 11 * then)
    }
}

/// The state that fitting an [`Ensemble`] carries from one training run to the next.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct EnsembleTrainer {
    #[serde(rename = "records")]
    records: PredictionRecords,
    #[serde(skip)]
    long_term: Option<CachedExpert>,
}

impl EnsembleTrainer {
    /// Records what `predictor` makes of the newest `examples`, which it was not trained on.
    pub fn record_predictions<'a>(
        &mut self,
        predictor: &Predictor,
        examples: impl DoubleEndedIterator<Item = &'a Example>,
    ) {
        for example in examples.rev().take(MAX_RECORDS) {
            self.records.insert(predictor, example, false);
        }
    }

    pub fn has_records(&self) -> bool {
        self.records.len() > 0
    }

    /// Records a training run that added `example_count` examples.
    pub fn record_run(&mut self, example_count: usize) {
        self.long_term.iter_mut().for_each(|cached| cached.run_count += example_count.min(1));
    }

    /// Makes the next fit recompute the long-term expert.
    pub fn invalidate_expert(&mut self) {
        self.long_term = None;
    }

    pub fn has_expert(&self) -> bool {
        self.long_term.is_some()
    }

    /// Fits experts without the examples in `holdout`, and records the predictions of those.
    pub fn record_holdout(
        &mut self,
        fitter: ExpertFitter,
        replay: &ReplayBuffer,
        holdout: &BTreeSet<Origin>,
    ) {
        let fit_expert = |mut examples: Vec<_>, shrinkage_exponent| {
            examples.retain(|example: &&Example| !holdout.contains(&example.origin));
            Arc::new(fitter.fit(&examples, shrinkage_exponent))
        };
        let experts = [
            fit_expert(sample_long_term(replay), LONG_TERM_SHRINKAGE_EXPONENT),
            fit_expert(sample_recent(fitter, replay), RECENT_SHRINKAGE_EXPONENT),
        ];
        let mixtures = self.records.fit_mixtures(&fitter.model.task, replay);
        let ensemble = Some(Ensemble { experts, mixtures, novelty: None });
        // A network that is not finite is rejected when training ends.
        let Ok(predictor) = Predictor::new(Model { ensemble, ..fitter.model.clone() }) else {
            return;
        };
        for example in holdout.iter().filter_map(|&origin| replay.get(origin)) {
            self.records.insert(&predictor, &fitter.quantise_example(example), true);
        }
    }

    /// Fits the ensemble of `fitter.model`. If that was `imported` with one, the examples here may
    /// not cover its classes, so they only extend its long-term expert.
    pub fn fit(
        &mut self,
        fitter: ExpertFitter,
        replay: &ReplayBuffer,
        imported: Option<&ImportedModel>,
    ) -> Option<Ensemble> {
        let task = &fitter.model.task;
        let imported = imported.and_then(|imported| imported.adapt_ensemble(task, replay));
        if replay.len() == 0 {
            return imported;
        }
        self.long_term.take_if(|cached| !cached.is_current(replay));
        let long_term = self.long_term.get_or_insert_with(|| CachedExpert {
            expert: match &imported {
                Some(ensemble) => ensemble.experts[0].clone(),
                None => {
                    Arc::new(fitter.fit(&sample_long_term(replay), LONG_TERM_SHRINKAGE_EXPONENT))
                }
            },
            stratum_sizes: replay.iter_strata().map(<[_]>::len).collect(),
            run_count: 0,
        });
        let recent =
            Arc::new(fitter.fit(&sample_recent(fitter, replay), RECENT_SHRINKAGE_EXPONENT));
        let experts = [long_term.expert.clone(), recent];
        self.records.prune(task, replay);
        Some(match imported {
            Some(imported) if self.records.len() < MIN_LOCAL_RECORDS => {
                Ensemble { experts: [experts[0].clone(), imported.experts[1].clone()], ..imported }
            }
            _ => Ensemble {
                experts,
                mixtures: self.records.fit_mixtures(task, replay),
                novelty: self.records.fit_novelty_model(task),
            },
        })
    }
}

/// Selects up to [`MAX_RECORDS`] examples to hold out: whole spans, and never all of a class.
pub fn select_holdout(replay: &ReplayBuffer) -> BTreeSet<Origin> {
    let mut holdout = BTreeSet::new();
    for examples in replay.iter_strata() {
        let span_length = (examples.len() / (2 * HOLDOUT_PERIOD)).clamp(1, MAX_HOLDOUT_SPAN);
        let spans = examples.chunks(span_length).skip(HOLDOUT_PERIOD / 2).step_by(HOLDOUT_PERIOD);
        let newest = spans.rev().flatten().take(MAX_RECORDS / replay.iter_strata().len());
        holdout.extend(newest.map(|example| example.origin));
    }
    holdout
}

fn sample_long_term(replay: &ReplayBuffer) -> Vec<&Example> {
    let count = LONG_TERM_SAMPLE_SIZE / replay.iter_strata().len().max(1);
    replay.iter_strata().flat_map(|examples| sample_evenly(examples, count)).collect()
}

/// Without examples, the recent expert has no effect on the mixture.
fn sample_recent<'a>(fitter: ExpertFitter, replay: &'a ReplayBuffer) -> Vec<&'a Example> {
    if !fitter.corrects_drift {
        return Vec::new();
    }
    let by_class =
        replay.iter_strata().flat_map(|all| all.iter().rev().take(RECENT_CLASS_SAMPLE_SIZE));
    let newest_first = replay.iter().rev();
    let newest = newest_first.clone().next();
    let is_recent = |example: &&Example| {
        let age = newest.and_then(|newest| newest.origin.since(example.origin));
        age.is_some_and(|age| age < RECENT_ROUNDS)
    };
    let count = newest_first.clone().take_while(is_recent).count().max(MIN_RECENT_SAMPLE_SIZE);
    let examples = newest_first.take(count).chain(by_class);
    BTreeMap::from_iter(examples.map(|example| (example.origin, example))).into_values().collect()
}
