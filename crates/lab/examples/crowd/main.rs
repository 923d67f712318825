//! Simulates every device of a site on one thread, for `scripts/check load` and `fleets`.
//!
//! It reads a [`Workload`], runs the agent's state machine and MQTT session for each device on
//! simulated readings, and posts their labels. Once every device has weights, it prints a line and
//! measures. It then prints a [`Measurements`] as JSON.

mod scene;

use std::cell::Cell;
use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use reticent_edge::{Edge, Event, MemoryStore};
use reticent_fusion::{Contribution, Prediction};
use reticent_protocol::{ModelVersion, Name, Round, Topics};
use reticent_service::Secret;
use reticent_service::mqtt::{self, Login, Options, Session};
use reticent_service::tls::Trust;
use serde::Serialize;
use serde_json::json;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{sleep, timeout};

use self::scene::{SPAN_ROUNDS, Workload};

const APPLICATION: &str = "app";
const LABEL_DELAY_ROUNDS: u64 = 10;
/// The rounds between the last device's weights and the first measured round.
const SETTLING_ROUNDS: u64 = 10;
/// How long after the last measured round its prediction may arrive.
const DRAIN_DURATION: Duration = Duration::from_secs(10);

struct Crowd {
    workload: Workload,
    devices_without_weights: Cell<usize>,
    uplink_count: Cell<u64>,
}

/// One prediction of a measured round.
#[derive(Serialize)]
struct Observation {
    fleet: usize,
    /// Counted from the first measured round.
    round: u64,
    /// From the end of the round, in seconds.
    latency: f64,
    is_correct: bool,
    absent_count: usize,
    model_version: ModelVersion,
}

#[derive(Serialize)]
struct Measurements {
    uplink_count: u64,
    predictions: Vec<Observation>,
}

fn read_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn main() -> Result<()> {
    let workload: Workload = serde_json::from_reader(std::io::stdin().lock())?;
    let devices_without_weights = Cell::new(workload.fleets.len() * workload.centres.len());
    let crowd = Rc::new(Crowd { workload, devices_without_weights, uplink_count: Cell::new(0) });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, async {
        let workload = &crowd.workload;
        for (fleet_index, fleet) in workload.fleets.iter().enumerate() {
            for name in workload.centres.keys() {
                let topics = Topics(fleet.clone());
                let directory = workload.boards.join(fleet.as_str()).join(name.as_str());
                let session = Session::start(Options {
                    subscriptions: vec![topics.downlink(name)],
                    qos_0_filters: vec![topics.uplink(name), topics.downlink(name)],
                    ..build_options(workload, &directory, name.as_str(), topics.client_id(name))?
                })?;
                spawn_local(run_device(crowd.clone(), fleet_index, name.clone(), session));
            }
        }
        let build =
            |id: &str| build_options(workload, &workload.application, APPLICATION, id.into());
        spawn_local(post_labels(crowd.clone(), Session::start(build("labeller")?)?));
        let subscriptions = vec!["+/predictions".to_owned()];
        let session = Session::start(Options { subscriptions, ..build("observer")? })?;
        println!("{}", json!(measure_predictions(&crowd, session).await?));
        Ok(())
    })
}

fn build_options(workload: &Workload, directory: &Path, name: &str, id: String) -> Result<Options> {
    let password = Secret::read(&directory.join("token"))?;
    Ok(Options {
        trust: Trust::Fleet(directory.join("ca.pem")),
        login: Some(Login { username: name.to_owned(), password }),
        keep_alive: Duration::from_mins(20),
        ..Options::new(workload.broker.parse()?, id)
    })
}

async fn run_device(crowd: Rc<Crowd>, fleet_index: usize, name: Name, mut session: Session) {
    let (workload, centres) = (&crowd.workload, &crowd.workload.centres[&name]);
    let seed = u64::from(centres[0][0].to_bits()) ^ (fleet_index as u64) << 32;
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    let uplink = Topics(workload.fleets[fleet_index].clone()).uplink(&name);
    let features = (0..centres[0].len()).map(|feature| format!("f{feature}")).collect();
    let mut edge = Edge::new(features, MemoryStore::default(), seed);
    loop {
        let (round, had_weights) = (edge.next_round(), edge.branch().is_some());
        let round_end = edge.timing().map(|timing| timing.start_of(round + 1));
        let delay = round_end.map_or(Duration::from_secs(1), |end| {
            end.saturating_sub(edge.offset().fleet_time(read_clock()))
        });
        let messages = tokio::select! {
            event = session.next_event() => match event {
                mqtt::Event::Connected => edge.handle(read_clock(), Event::Connected),
                mqtt::Event::Disconnected => edge.handle(read_clock(), Event::Disconnected),
                mqtt::Event::Message { payload, .. } => edge.handle(read_clock(), Event::Message(&payload)),
            },
            () = sleep(delay) => {
                let centre = centres[workload.compute_class(fleet_index, round)].iter();
                let values = Vec::from_iter(centre.map(|mean| mean + rng.sample::<f32, _>(StandardNormal)));
                edge.handle(read_clock(), round_end.map_or(Event::Tick, |_| Event::Slice(round, &values)))
            }
        };
        let has_first_weights = !had_weights && edge.branch().is_some();
        crowd.devices_without_weights.update(|count| count - usize::from(has_first_weights));
        crowd.uplink_count.update(|count| count + messages.len() as u64);
        messages.into_iter().for_each(|message| session.publish(uplink.clone(), message));
    }
}

/// Posts the label of each labelled span shortly after its end.
async fn post_labels(crowd: Rc<Crowd>, session: Session) {
    let workload = &crowd.workload;
    for round in workload.to_round(read_clock()).until(Round(u64::MAX)) {
        sleep(workload.to_start_time(round + LABEL_DELAY_ROUNDS).saturating_sub(read_clock()))
            .await;
        let start = Round(round.0 - SPAN_ROUNDS);
        for (fleet_index, fleet) in workload.fleets.iter().enumerate() {
            let (span, position) = workload.locate_round(fleet_index, start);
            if position == 0 && span.is_multiple_of(workload.label_interval) {
                let class = workload.compute_class(fleet_index, start);
                let label = json!({ "label": class, "rounds": start..round });
                session.publish(Topics(fleet.clone()).labels(), label.to_string());
            }
        }
    }
}

async fn measure_predictions(crowd: &Crowd, mut session: Session) -> Result<Measurements> {
    let workload = &crowd.workload;
    while crowd.devices_without_weights.get() > 0 {
        _ = timeout(workload.period(), session.next_event()).await;
    }
    let first_round = workload.to_round(read_clock()) + SETTLING_ROUNDS;
    let start_time = workload.to_start_time(first_round);
    let end_time = start_time + Duration::from_secs(workload.seconds);
    let rounds = first_round..workload.to_round(end_time);
    spawn_local(async move {
        sleep(start_time.saturating_sub(read_clock())).await;
        println!("measuring");
    });
    let topics = workload.fleets.iter().map(|fleet| Topics(fleet.clone()).predictions());
    let fleet_indices = HashMap::<_, _>::from_iter(topics.zip(0..));
    let (mut predictions, mut uplink_counts) = (Vec::new(), 0..0);
    while let Some(remaining) = (end_time + DRAIN_DURATION).checked_sub(read_clock())
        && let Ok(event) = timeout(remaining, session.next_event()).await
    {
        let mqtt::Event::Message { topic, payload, .. } = event else { continue };
        let (arrival_time, fleet) = (read_clock(), fleet_indices[&topic]);
        if arrival_time < start_time {
            uplink_counts.start = crowd.uplink_count.get();
        } else if arrival_time < end_time {
            uplink_counts.end = crowd.uplink_count.get();
        }
        let Prediction { round, forecast, devices, model_version, .. } =
            serde_json::from_slice(&payload)?;
        if rounds.contains(&round) {
            let expected_class = workload.compute_class(fleet, round).to_string();
            let reported_count =
                devices.values().filter(|&&kind| kind != Contribution::Nothing).count();
            predictions.push(Observation {
                fleet,
                round: round.since(first_round),
                latency: arrival_time
                    .saturating_sub(workload.to_start_time(round + 1))
                    .as_secs_f64(),
                is_correct: forecast.class().is_some_and(|class| **class == *expected_class),
                absent_count: workload.centres.len() - reported_count,
                model_version,
            });
        }
    }
    Ok(Measurements { uplink_count: uplink_counts.count() as u64, predictions })
}
