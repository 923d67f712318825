//! Replays a table's stream, round by round.
//!
//! A round starts once the recalls, training and weight updates of the previous one are complete.
//! The coordinator receives only what devices send, and a row's label only after the last
//! prediction of its batch is final.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, Result};
use reticent_fusion::{
    Action, Archive, Event, Fusion, MemoryArchive, PredictionMetrics, TrainingJob, TrainingResult,
};
use reticent_learn::table;
use reticent_protocol::{Round, Topics, WireTraffic};
use reticent_signal::Split;

use crate::baselines::Baselines;
use crate::labeller::Labeller;
use crate::{DeviceInput, Devices, FrameSnapshot, Report, Scenario, SimulatedDevices};

/// A deferred recall is answered within this many rounds, for which the archive must keep its rounds.
const MAX_RECALL_DELAY_ROUNDS: u64 = 1_000;

impl Scenario<'_> {
    /// The topics of a replayed fleet.
    pub fn topics() -> Topics {
        Topics("demo".parse().expect("a valid name"))
    }

    /// Replays with every device in this process.
    pub fn simulate(&self) -> Result<Report> {
        self.replay(self.train_first_model(), &mut SimulatedDevices::new(self), |_, _| {})
    }

    /// Trains on the `init` rows.
    pub fn train_first_model(&self) -> TrainingResult {
        TrainingJob::from_examples(
            &self.plan,
            self.seed,
            table::build_examples(self.table, self.rows(Split::Init)),
        )
        .run()
    }

    /// Replays with `devices`, starting from the model in `first`. `on_progress` receives the
    /// number of replayed rounds and the metrics so far.
    pub fn replay(
        &self,
        first: TrainingResult,
        devices: &mut impl Devices,
        mut on_progress: impl FnMut(u64, &PredictionMetrics),
    ) -> Result<Report> {
        let timing = self.plan.timing;
        let mut replay = Replay::start(self, first, devices)?;
        let first_model = self.evaluate_test_rows(
            replay.fusion.predictor().context("the init rows hold no slice to train on")?,
        );
        let (mut next_round, mut labeller) = (Round(0), Labeller::new(self));
        let mut labelled_rows = Vec::from_iter(self.rows(Split::Init));
        // The last rounds are predicted up to two frames after they end.
        for round in Round(0).until(Round(self.round_count()) + 2 * u64::from(timing.frame_rounds))
        {
            replay.replay_round(round)?;
            match replay.fusion.next_round() {
                Some(round) if round > next_round => next_round = round,
                _ => continue,
            }
            replay.pause(next_round, false)?;
            let rounds = labeller.select_rounds(next_round, &replay.fusion).into_iter();
            // An observer's label takes precedence over the table's.
            let rounds = rounds.filter(|&round| replay.archive.load_label(round).is_none());
            let labels = Vec::from_iter(rounds.filter_map(|round| {
                Some((round, table::get_label(self.table, self.stream[round.0 as usize])?))
            }));
            labelled_rows.extend(labels.iter().map(|(round, _)| self.stream[round.0 as usize]));
            replay.handle(Event::Labels(&labels))?;
            replay.drain_messages()?;
            on_progress(next_round.0.min(self.round_count()), &replay.live.metrics);
            if next_round.0 >= self.round_count() {
                break;
            }
        }
        replay.pause(next_round, true)?;
        let last_model = self.evaluate_test_rows(
            replay.fusion.predictor().context("no model is published after the replay")?,
        );
        Ok(Report::new(
            self,
            &replay.fusion,
            &replay.devices.traffic()?,
            &replay.live,
            first_model,
            last_model,
            Baselines::evaluate(self.table, &labelled_rows, self.rows(Split::Test)),
        ))
    }
}

/// The totals over the published predictions.
#[derive(Debug, Default)]
pub struct LiveMetrics {
    pub metrics: PredictionMetrics,
    pub predictions: u64,
    pub unfamiliar: u64,
    /// The total time from the ends of rounds to their predictions.
    pub delay: Duration,
    /// Each device's traffic before the first round.
    pub join_traffic: Vec<WireTraffic>,
}

struct Replay<'a, D> {
    scenario: &'a Scenario<'a>,
    devices: &'a mut D,
    fusion: Fusion,
    archive: MemoryArchive,
    now: Duration,
    /// The pending input of each device.
    steps: Vec<DeviceInput<'a>>,
    live: LiveMetrics,
}

impl<'a, D: Devices> Replay<'a, D> {
    /// Starts the coordinator and connects the devices.
    fn start(
        scenario: &'a Scenario<'a>,
        first: TrainingResult,
        devices: &'a mut D,
    ) -> Result<Self> {
        let mut fusion = Fusion::new(scenario.plan.clone(), scenario.seed);
        for (name, features, _) in scenario.devices() {
            fusion.enroll_device(name, features.to_vec());
        }
        let window_rounds = scenario.plan.timing.frame_rounds + scenario.plan.batch_rounds;
        let delay =
            scenario.schedule.spans.map_or(scenario.schedule.delay, |_| scenario.round_count());
        let retained_rounds =
            (2 * u64::from(window_rounds) + MAX_RECALL_DELAY_ROUNDS).saturating_add(delay) as usize;
        let mut replay = Replay {
            archive: MemoryArchive::new(retained_rounds.max(devices.history_rounds())),
            now: Duration::ZERO,
            steps: vec![DeviceInput::default(); scenario.names.len()],
            live: LiveMetrics::default(),
            scenario,
            devices,
            fusion,
        };
        replay.handle(Event::Trained(first))?;
        replay.exchange_messages()?;
        replay.drain_messages()?;
        replay.live.join_traffic =
            replay.fusion.devices().iter().map(|device| device.traffic.wire).collect();
        Ok(replay)
    }

    /// Passes `round` to the devices, and runs the coordinator until the next round ends.
    fn replay_round(&mut self, round: Round) -> Result<()> {
        let (scenario, timing) = (self.scenario, self.scenario.plan.timing);
        if let Some(&row) = scenario.stream.get(round.0 as usize) {
            for (step, device) in self.steps.iter_mut().zip(&scenario.table.devices) {
                step.slices.extend(
                    table::get_slice(scenario.table, row, device).map(|slice| (round, slice)),
                );
            }
        }
        self.now = timing.start_of(round + 1);
        self.exchange_messages()?;
        self.drain_messages()?;
        while self.fusion.poll_timeout().is_some_and(|time| time < timing.start_of(round + 2)) {
            self.advance_to_deadline()?;
        }
        Ok(())
    }

    /// Advances the clock to the coordinator's next timeout.
    fn advance_to_deadline(&mut self) -> Result<()> {
        self.now = self.fusion.poll_timeout().map_or(self.now, |timeout| timeout.max(self.now));
        self.handle(Event::Tick)?;
        self.drain_messages()
    }

    fn pause(&mut self, next_round: Round, is_last: bool) -> Result<()> {
        let next_round = next_round.min(Round(self.scenario.round_count()));
        loop {
            let pause =
                FrameSnapshot { fusion: &self.fusion, archive: &self.archive, next_round, is_last };
            let labels = self.devices.pause(pause)?;
            if labels.is_empty() {
                return Ok(());
            }
            self.handle(Event::Labels(&labels))?;
            self.drain_messages()?;
        }
    }

    /// Exchanges messages until none is pending.
    fn drain_messages(&mut self) -> Result<()> {
        while self.steps.iter().any(|step| !step.messages.is_empty()) {
            self.exchange_messages()?;
        }
        Ok(())
    }

    fn exchange_messages(&mut self) -> Result<()> {
        let steps = self.steps.iter_mut().map(std::mem::take).collect();
        for (name, messages) in self.scenario.names.iter().zip(self.devices.step(self.now, steps)?)
        {
            messages.iter().try_for_each(|message| self.handle(Event::Message(name, message)))?;
        }
        Ok(())
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        let mut actions = VecDeque::from(self.fusion.handle(self.now, event, &mut self.archive));
        while let Some(action) = actions.pop_front() {
            match action {
                Action::Send(name, message) => {
                    let device = self
                        .fusion
                        .find_device(&name)
                        .context("a downlink message names an unknown device")?;
                    self.steps[device.0].messages.push(message);
                }
                Action::Alert(_) => {}
                Action::Train(job) => {
                    actions.extend(self.fusion.handle(
                        self.now,
                        Event::Trained(job.run()),
                        &mut self.archive,
                    ));
                }
                Action::Publish(prediction) => {
                    // The last frame may run past the end of the stream.
                    let Some(&row) = self.scenario.stream.get(prediction.round.0 as usize) else {
                        continue;
                    };
                    if let Some(label) = table::get_label(self.scenario.table, row) {
                        self.live.metrics.record(&prediction, &label);
                    }
                    self.live.predictions += 1;
                    self.live.unfamiliar += u64::from(prediction.unfamiliar);
                    self.live.delay +=
                        self.now - self.scenario.plan.timing.start_of(prediction.round + 1);
                    self.devices.publish(&prediction)?;
                }
            }
        }
        Ok(())
    }
}
