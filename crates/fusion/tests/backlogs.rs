//! Reports and labels that arrive late and in bulk.

use std::ops::Range;
use std::time::Duration;

use reticent_fusion::{
    Action, Archive, Event, Forecast, Fusion, MAX_DEVICES, MemoryArchive, Policy, PolicyComponent,
    Prediction, Sampling, Settings, TrainingJob,
};
use reticent_learn::{Example, Origin, TrainingConfig};
use reticent_model::{DeviceId, Evidence, Label};
use reticent_protocol::{
    Command, DownlinkMessage, Frame, FrameBody, Hello, InstanceId, Name, Round, RoundTiming, Slice,
    Topics, UplinkMessage, Verdict, decode, encode,
};

const FRAME_ROUNDS: u64 = 10;
const INSTANCE: InstanceId = InstanceId([1; 4]);

fn build_settings() -> Settings {
    let period = Duration::from_secs(1);
    Settings {
        topics: Topics("home".parse().expect("a valid name")),
        sampling: Sampling { without: [PolicyComponent::Gate].into(), ..Sampling::default() },
        timing: RoundTiming {
            period,
            frame_rounds: FRAME_ROUNDS as u32,
            heartbeat_rounds: FRAME_ROUNDS as u32,
        },
        grace: period,
        batch_rounds: 50,
        first_labels: 100,
        targets: Vec::new(),
        alarms: Vec::new(),
        model_config: Default::default(),
        training_config: TrainingConfig { first_steps: 1, ..TrainingConfig::default() },
    }
}

fn build_fusion() -> Fusion {
    Fusion::new(build_settings().try_into().expect("valid settings"), 0)
}

fn build_hello() -> UplinkMessage {
    let features = vec!["x".to_owned()];
    UplinkMessage::Hello(Hello {
        instance: INSTANCE,
        features,
        weights: None,
        device_time: Duration::ZERO,
    })
}

fn build_report(sequence: u64) -> UplinkMessage {
    let body = FrameBody {
        version: None,
        last_round: Round((sequence + 1) * FRAME_ROUNDS - 1),
        flags: Default::default(),
        verdicts: vec![Some(Verdict([0, 1, 0, 3].into_iter().collect())); FRAME_ROUNDS as usize],
        slices: Vec::new(),
    };
    UplinkMessage::Frame(Frame {
        instance: INSTANCE,
        sequence,
        backlog: 0,
        is_retransmission: sequence > 0,
        body,
    })
}

#[test]
fn late_and_duplicate_reports_are_counted_once() {
    let (mut fusion, mut archive) = (build_fusion(), MemoryArchive::new(1_000));
    let name: Name = "porch".parse().expect("a valid name");
    let mut at = |second: u64, message: Option<UplinkMessage>| {
        let bytes = message.as_ref().map(encode);
        let event = bytes.as_ref().map_or(Event::Tick, |bytes| Event::Message(&name, bytes));
        fusion.handle(Duration::from_secs(second), event, &mut archive);
        fusion.devices()[0].rounds
    };
    at(0, Some(build_hello()));
    assert_eq!(at(FRAME_ROUNDS, Some(build_report(0))), FRAME_ROUNDS);

    // The last verdict applies to three more frames, and the other six close without the device.
    let silent = (FRAME_ROUNDS..10 * FRAME_ROUNDS + 2).map(|second| at(second, None)).max();
    assert_eq!(silent, Some(4 * FRAME_ROUNDS));
    for _repeat in 0..2 {
        let caught_up =
            (1..10).map(|sequence| at(10 * FRAME_ROUNDS + 2, Some(build_report(sequence)))).max();
        assert_eq!(caught_up, Some(10 * FRAME_ROUNDS));
    }
}

#[test]
fn late_alarm_gives_other_devices_full_grace() {
    let (mut fusion, mut archive) = (build_fusion(), MemoryArchive::new(1_000));
    let UplinkMessage::Frame(mut alarm) = build_report(0) else { panic!() };
    alarm.body.last_round = Round(2);
    alarm.body.verdicts.truncate(3);
    alarm.body.flags.is_alarm = true;
    for (second, name, message) in
        [(0, "a", build_hello()), (0, "b", build_hello()), (7, "a", UplinkMessage::Frame(alarm))]
    {
        let (name, bytes) = (name.parse().unwrap(), encode(&message));
        fusion.handle(Duration::from_secs(second), Event::Message(&name, &bytes), &mut archive);
    }
    assert_eq!(fusion.next_round(), Some(Round(0)));
    assert_eq!(fusion.poll_timeout(), Some(Duration::from_secs(8)));
}

#[test]
fn large_label_batch_loads_in_parts_and_trains_once() {
    let (mut fusion, mut archive) = (build_fusion(), MemoryArchive::new(1_000));
    let (now, name) = (Duration::from_secs(300), "porch".parse().expect("a valid name"));
    for message in [build_hello(), build_report(29)] {
        fusion.handle(now, Event::Message(&name, &encode(&message)), &mut archive);
    }
    for device in 1..MAX_DEVICES {
        fusion.enroll_device(
            &format!("d{device}").parse().expect("a valid name"),
            vec!["x".to_owned()],
        );
    }
    let labels = Vec::from_iter((0..220u8).map(|round| {
        let given = Evidence::from_slice([round.into()]);
        archive.save_evidence(Round(round.into()), DeviceId(0), &given);
        (Round(round.into()), Label::Class((round % 2).to_string().into()))
    }));

    let (mut event, mut jobs) = (Event::Labels(&labels), Vec::new());
    let extract_job = |action| if let Action::Train(job) = action { Some(job) } else { None };
    while let Some(job) = fusion.handle(now, event, &mut archive).into_iter().find_map(extract_job)
    {
        let trained = job.run();
        jobs.push((trained.added.len(), trained.model().is_some()));
        event = Event::Trained(trained);
    }
    assert_eq!(jobs, [(50, false), (50, false), (50, false), (50, false), (20, true)]);
}

#[test]
fn recalls_for_uncertain_rounds_pay_for_their_messages() {
    let mut settings = build_settings();
    settings.sampling.budget = Some(0.2);
    let (mut fusion, mut archive) =
        (Fusion::new(settings.try_into().unwrap(), 0), MemoryArchive::new(1_000));
    let names: [Name; 4] = ["a", "b", "c", "d"].map(|name| name.parse().expect("a valid name"));
    names.iter().for_each(|name| _ = fusion.enroll_device(name, vec!["x".to_owned()]));
    let example = |row: u64| Example {
        origin: Origin::Row(row),
        evidence: vec![Evidence::from_slice([row as f32]); names.len()],
        label: Label::Class((row % 2).to_string().into()),
    };
    let uncertain_model =
        TrainingJob::from_examples(fusion.plan(), 0, (0..40).map(example).collect()).run();
    fusion.handle(Duration::ZERO, Event::Trained(uncertain_model), &mut archive);

    let mut recalled = 0;
    for (frames, message) in
        (0..).zip([build_hello()].into_iter().chain((0..100).map(build_report)))
    {
        let (now, bytes) = (Duration::from_secs(frames * FRAME_ROUNDS), encode(&message));
        for action in fusion.handle(now, Event::Message(&names[0], &bytes), &mut archive) {
            let Action::Send(_, bytes) = action else { continue };
            for order in decode::<DownlinkMessage>(&bytes).unwrap() {
                recalled +=
                    if let Command::Recall(rounds) = order { rounds.iter().count() } else { 0 };
            }
        }
    }
    // Of 200 rounds in the budget, a round trip for one narrow slice takes 132. The price falls only
    // after that is saved, and the rounds of one frame are then recalled together.
    assert!((1..=10).contains(&recalled), "{recalled} of 1,000 rounds");
}

/// One device that sends every reading, and a first model that predicts the reading as the target.
struct RegressionFleet {
    fusion: Fusion,
    archive: MemoryArchive,
    name: Name,
    frames: u64,
}

impl RegressionFleet {
    fn new() -> Self {
        let sampling = Sampling { policy: Policy::Passive, ..Sampling::default() };
        let (targets, training_config) = (vec!["y".to_owned()], TrainingConfig::default());
        let plan = Settings { sampling, targets, training_config, ..build_settings() }
            .try_into()
            .expect("valid");
        let example = |row| Example {
            origin: Origin::Row(row),
            evidence: vec![Evidence::from_slice([Self::compute_reading(row)])],
            label: Label::Targets(vec![Self::compute_reading(row)]),
        };
        let first = TrainingJob::from_examples(&plan, 0, (0..400).map(example).collect()).run();
        let (fusion, name) = (Fusion::new(plan, 0), "porch".parse().expect("a valid name"));
        let mut fleet =
            RegressionFleet { fusion, archive: MemoryArchive::new(10_000), name, frames: 0 };
        fleet.send_message(&build_hello());
        fleet.handle(Event::Trained(first));
        fleet
    }

    fn compute_reading(round: u64) -> f32 {
        (round as f32).sin()
    }

    /// Runs each training job, and returns each prediction minus its reading.
    fn handle(&mut self, event: Event) -> Vec<f32> {
        let now = Duration::from_secs(self.frames * FRAME_ROUNDS);
        let actions = self.fusion.handle(now, event, &mut self.archive);
        let offsets = |action| match action {
            Action::Train(job) => self.handle(Event::Trained(job.run())),
            Action::Publish(Prediction {
                round,
                forecast: Forecast::Regression { targets },
                ..
            }) => {
                vec![targets[0].mean - Self::compute_reading(round.0)]
            }
            _ => Vec::new(),
        };
        actions.into_iter().flat_map(offsets).collect()
    }

    fn send_message(&mut self, message: &UplinkMessage) -> Vec<f32> {
        self.handle(Event::Message(&self.name.clone(), &encode(message)))
    }

    /// Returns the mean offset.
    fn play_frame(&mut self) -> f32 {
        let UplinkMessage::Frame(mut frame) = build_report(self.frames) else {
            panic!("it is a frame")
        };
        let slice = |round: Round| (round, Slice::Exact(vec![Self::compute_reading(round.0)]));
        frame.body.slices =
            frame.body.first_round().until(frame.body.last_round + 1).map(slice).collect();
        frame.body.verdicts.fill(None);
        self.frames += 1;
        let offsets = self.send_message(&UplinkMessage::Frame(frame));
        offsets.iter().sum::<f32>() / offsets.len() as f32
    }

    fn send_labels(&mut self, rounds: Range<u64>, offset: f32) {
        let label =
            |round| (Round(round), Label::Targets(vec![Self::compute_reading(round) + offset]));
        self.handle(Event::Labels(&Vec::from_iter(rounds.map(label))));
    }
}

#[test]
fn label_backlog_corrects_drift_once() {
    let mut fleet = RegressionFleet::new();
    (0..300).for_each(|_| _ = fleet.play_frame());
    fleet.send_labels(0..3_000, 0.3);
    let offset = fleet.play_frame();
    assert!((offset - 0.3).abs() < 0.1, "{offset}");
}

#[test]
fn labels_before_rollback_do_not_bias_restored_model() {
    let mut fleet = RegressionFleet::new();
    let unbiased = fleet.fusion.model().unwrap().1.clone();
    let mut biased = unbiased.clone();
    // The linear experts would outweigh the network.
    biased.ensemble = None;
    biased.trunk[1].bias[0] += 1.0;
    fleet.fusion.install_model(biased).unwrap();
    assert!((0..40).all(|_| fleet.play_frame() > 0.5));
    fleet.fusion.install_model(unbiased).unwrap();
    (0..8).for_each(|batch| fleet.send_labels(50 * batch..50 * (batch + 1), 0.0));
    let offset = fleet.play_frame();
    assert!(offset.abs() < 0.07, "{offset}");
}
