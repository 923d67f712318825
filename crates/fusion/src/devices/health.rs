//! Detects a failed sensor from a device's slices and their labels.

use std::ops::Range;
use std::sync::Arc;

use reticent_model::{Branch, Label, RepeatStatistics, Task};
use reticent_protocol::Round;
use serde::{Deserialize, Serialize};

/// The number of consecutive saturated slices that indicates garbage.
const SATURATED_RUN_LENGTH: u32 = 4;
/// The number of consecutive repeats from which a labelled slice counts as a constant.
const CONSTANT_RUN_LENGTH: u32 = 3;
const MAX_CONSTANTS: usize = 4;

/// A sensor failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    /// The readings no longer change.
    #[serde(rename = "stuck")]
    Stuck,
    /// The readings are far outside the range of the training data.
    #[serde(rename = "garbage")]
    Garbage,
}

/// Counts the consecutive repeats of a slice.
#[derive(Clone, Debug)]
struct Run {
    slice: Arc<[f32]>,
    first_round: Round,
    repeat_count: u32,
}

impl Run {
    /// Extends `run` with `slice`, or replaces it. Returns the run that has ended.
    fn push(run: &mut Option<Run>, round: Round, slice: &Arc<[f32]>) -> Option<Run> {
        match run {
            Some(run) if run.slice == *slice => {
                run.repeat_count = run.repeat_count.saturating_add(1);
                None
            }
            _ => run.replace(Run { slice: slice.clone(), first_round: round, repeat_count: 0 }),
        }
    }
}

/// A repeated slice that has a label, such as 0 W for the class `off`.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct LabelledConstant {
    #[serde(rename = "slice")]
    slice: Arc<[f32]>,
    /// The first labelled round, and its label.
    #[serde(rename = "round")]
    round: Round,
    #[serde(rename = "label")]
    label: Label,
    /// False if its first run continued into a different label, which indicates a stuck sensor.
    #[serde(rename = "is_valid")]
    is_valid: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Health {
    #[serde(flatten)]
    repeats: RepeatStatistics,
    /// Whether the device, which sees every slice, reported that its sensor is stuck.
    #[serde(skip)]
    is_reported_stuck: bool,
    /// The repeats of the current run, while it is not a valid constant.
    #[serde(rename = "equal_run")]
    suspect_run_length: u32,
    #[serde(rename = "wild_run")]
    saturated_run_length: u32,
    #[serde(rename = "constants", default, skip_serializing_if = "Vec::is_empty")]
    constants: Vec<LabelledConstant>,
    /// The run of the latest current slice.
    #[serde(skip)]
    current_run: Option<Run>,
    /// The run of the latest labelled slice.
    #[serde(skip)]
    labelled_run: Option<Run>,
}

impl Health {
    pub fn latest_slice(&self) -> Option<&Arc<[f32]>> {
        self.current_run.as_ref().map(|run| &run.slice)
    }

    /// Records the current `slice`. `branch` is the device's branch of the published model. Without
    /// one, no reading is known to be abnormal.
    pub fn record_slice(&mut self, round: Round, slice: &Arc<[f32]>, branch: Option<&Branch>) {
        if let Some(ended) = Run::push(&mut self.current_run, round, slice) {
            self.repeats.record_run(ended.repeat_count);
            self.is_reported_stuck = false;
        }
        self.update_suspect_run(branch);
        self.update_saturated_run(slice, 1, branch);
    }

    /// Records a `slice` that stands for `rounds` and is then held. Equal held slices are no sign of
    /// a fault, so only the device's own `is_stuck` starts a run of repeats.
    pub fn record_held_slice(
        &mut self,
        rounds: Range<Round>,
        slice: &Arc<[f32]>,
        is_stuck: bool,
        branch: Option<&Branch>,
    ) {
        // An agent that restarts forgets that it is stuck.
        let continues_run =
            self.is_reported_stuck && (is_stuck || self.latest_slice() == Some(slice));
        if !continues_run {
            let repeat_count = if is_stuck { RepeatStatistics::STUCK_RUN_LENGTH } else { 0 };
            let first_round = rounds.start.saturating_add_signed(-i64::from(repeat_count));
            self.current_run = Some(Run { slice: slice.clone(), first_round, repeat_count });
            self.is_reported_stuck = is_stuck;
        }
        self.update_suspect_run(branch);
        self.update_saturated_run(slice, rounds.end.since(rounds.start) as u32, branch);
    }

    fn update_saturated_run(&mut self, slice: &[f32], round_count: u32, branch: Option<&Branch>) {
        self.saturated_run_length = match branch.is_some_and(|branch| branch.is_saturated(slice)) {
            true => self.saturated_run_length.saturating_add(round_count),
            false => 0,
        };
    }

    /// Records the `label` of `round`, with the device's `slice` if it was sent. `model` has the
    /// device's branch and the task of the published model.
    pub fn record_label(
        &mut self,
        round: Round,
        slice: Option<&Arc<[f32]>>,
        label: &Label,
        model: Option<(&Branch, &Task)>,
    ) {
        slice.inspect(|slice| _ = Run::push(&mut self.labelled_run, round, slice));
        let current_run = self.current_run.as_ref().filter(|run| round >= run.first_round);
        let Some(run) = current_run
            .or(slice.and(self.labelled_run.as_ref()))
            .filter(|run| run.repeat_count >= CONSTANT_RUN_LENGTH)
        else {
            return;
        };
        let branch = model.map(|(branch, _)| branch);
        match self.constants.iter_mut().find(|constant| constant.matches(&run.slice, branch)) {
            Some(constant) if round == constant.round => {
                (constant.label, constant.is_valid) = (label.clone(), true);
            }
            Some(constant) if constant.round >= run.first_round => {
                constant.is_valid &=
                    model.is_none_or(|(_, task)| are_similar(task, &constant.label, label));
            }
            // A later run is a new opportunity to validate it.
            Some(constant) if !constant.is_valid => {
                (constant.round, constant.label, constant.is_valid) = (round, label.clone(), true);
            }
            Some(_) => {}
            None => {
                if self.constants.len() == MAX_CONSTANTS {
                    self.constants.remove(0);
                }
                let (slice, label) = (run.slice.clone(), label.clone());
                self.constants.push(LabelledConstant { slice, round, label, is_valid: true });
            }
        }
        self.update_suspect_run(branch);
    }

    fn update_suspect_run(&mut self, branch: Option<&Branch>) {
        let is_suspect = |run: &&Run| {
            let validates = |constant: &LabelledConstant| {
                constant.is_valid && constant.matches(&run.slice, branch)
            };
            branch.is_some() && !self.constants.iter().any(validates)
        };
        self.suspect_run_length =
            self.current_run.as_ref().filter(is_suspect).map_or(0, |run| run.repeat_count);
    }

    pub fn detect_fault(&self) -> Option<Fault> {
        let run_length = self.suspect_run_length;
        if self.repeats.is_stuck(run_length) || (self.is_reported_stuck && run_length > 0) {
            Some(Fault::Stuck)
        } else {
            (self.saturated_run_length >= SATURATED_RUN_LENGTH).then_some(Fault::Garbage)
        }
    }

    /// Whether the sensor is stuck, and has been since `round` or earlier.
    pub fn is_stuck_in(&self, round: Round) -> bool {
        self.detect_fault() == Some(Fault::Stuck)
            && self.current_run.as_ref().is_some_and(|run| round >= run.first_round)
    }
}

impl LabelledConstant {
    /// Either slice may have been quantised, so they are compared within one quantisation step.
    fn matches(&self, slice: &[f32], branch: Option<&Branch>) -> bool {
        match branch {
            Some(branch) => branch.scaling.quantiser.are_within_step(&self.slice, slice),
            None => *self.slice == *slice,
        }
    }
}

/// Whether two labels have the same class, or target values within one spread of each other.
fn are_similar(task: &Task, left: &Label, right: &Label) -> bool {
    match (task, left, right) {
        (Task::Regression(targets), Label::Targets(left), Label::Targets(right)) => {
            let mut pairs = targets.iter().zip(left.iter().zip(right));
            !pairs.any(|(target, (left, right))| (left - right).abs() > target.spread)
        }
        _ => left == right,
    }
}

#[cfg(test)]
mod tests {
    use reticent_model::Predictor;

    use super::*;
    use crate::test_support::{build_plan, train_predictor};

    /// A one-feature sensor of a fleet that has a model.
    struct Sensor {
        health: Health,
        predictor: Arc<Predictor>,
        values: Vec<u16>,
    }

    impl Sensor {
        /// The sensor has sent 200 varying slices.
        fn new() -> Self {
            let predictor = train_predictor(&build_plan());
            let mut sensor = Sensor { health: Health::default(), predictor, values: Vec::new() };
            sensor.send((0..200).map(|index| 20 + index % 20));
            sensor
        }

        fn send(&mut self, values: impl IntoIterator<Item = u16>) -> Option<Fault> {
            for value in values {
                let branch = &self.predictor.model().members[0].branch;
                let round = Round(self.values.len() as u64);
                self.health.record_slice(round, &[value.into()].into(), Some(branch));
                self.values.push(value);
            }
            self.health.detect_fault()
        }

        fn label(&mut self, rounds: std::ops::Range<u64>, class: &str) -> Option<Fault> {
            let (model, label) = (self.predictor.model(), Label::Class(class.into()));
            for round in rounds {
                let slice = Arc::from([self.values[round as usize].into()]);
                let context = Some((&model.members[0].branch, &model.task));
                self.health.record_label(Round(round), Some(&slice), &label, context);
            }
            self.health.detect_fault()
        }
    }

    #[test]
    fn fault_covers_only_the_constant_run() {
        let mut sensor = Sensor::new();
        assert_eq!(sensor.send([0; 9]), Some(Fault::Stuck));
        assert_eq!([199, 200].map(|round| sensor.health.is_stuck_in(Round(round))), [false, true]);
        assert_eq!(sensor.send([25]), None);
    }

    #[test]
    fn sensor_that_often_repeats_is_not_stuck() {
        assert_eq!(Sensor::new().send((0..1_000).map(|index| index / 20 % 2)), None);
    }

    #[test]
    fn label_clears_fault_until_run_reaches_another_class() {
        let mut sensor = Sensor::new();
        assert_eq!(sensor.send([0; 20]), Some(Fault::Stuck));
        assert_eq!(sensor.label(200..210, "low"), None);
        assert_eq!(sensor.label(210..220, "high"), Some(Fault::Stuck));
        assert_eq!(sensor.label(200..220, "low"), None, "the correction validates the constant");
    }

    #[test]
    fn constant_of_an_earlier_labelled_run_is_valid_in_every_class() {
        let mut sensor = Sensor::new();
        sensor.send([0; 20].into_iter().chain(20..40));
        sensor.label(200..220, "low");
        assert_eq!(sensor.send([0; 20]), None);
        assert_eq!(sensor.label(240..260, "high"), None);
    }
}
