//! The checks of the sensors and of their features.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, bail, ensure};
use reticent_edge::{PersistentState, Store};
use reticent_protocol::Round;
use reticent_service::clock::Clock;
use reticent_sources::{FieldState, Sources};

use super::warning_capture::WarningCapture;
use crate::settings::Settings;
use crate::store::SqliteStore;

/// Independent of the fleet's period, because the command is interactive.
const PERIOD: Duration = Duration::from_secs(1);
/// For each source and round.
const MAX_PRINTED_READINGS: usize = 3;
const MAX_PRINTED_WARNINGS: usize = 3;

/// Reads the sources for `round_count` rounds, and prints their readings and slices. Fails if a
/// feature never has a value.
pub async fn sample_sources(settings: &Settings, round_count: u64) -> Result<String> {
    let mut warnings = WarningCapture::start();
    let clock = Clock::new(&Default::default())?;
    let read_time = Arc::new({
        let clock = clock.clone();
        move || clock.now()
    });
    let mut sources = Sources::start(&settings.sources, &settings.directory, PERIOD, read_time)?;
    let mut missing_features = BTreeSet::from_iter(sources.feature_names().to_vec());
    let mut printed_warnings = BTreeSet::new();
    for round in (clock.now().as_secs()..).take(round_count as usize) {
        let mut reading_counts = vec![0; settings.sources.len()];
        loop {
            let may_print_warning = printed_warnings.len() < MAX_PRINTED_WARNINGS;
            tokio::select! {
                () = clock.sleep_until(Some(Duration::from_secs(round + 1))) => break,
                Some(reading) = sources.next_reading() => {
                    reading_counts[reading.source] += 1;
                    if reading_counts[reading.source] <= MAX_PRINTED_READINGS {
                        if reading.values.iter().all(|value| value.is_nan()) {
                            println!("  reading  no value");
                        } else {
                            println!("  reading  {reading}");
                        }
                    }
                }
                Some(warning) = warnings.messages.recv(), if may_print_warning => {
                    if printed_warnings.insert(warning.clone()) {
                        println!("  problem  {warning}");
                    }
                }
            }
        }
        let values = sources.close_round(round).unwrap_or_default().values;
        print_slice(sources.feature_names(), &values);
        for (name, value) in sources.feature_names().iter().zip(values) {
            if !value.is_nan() {
                missing_features.remove(name);
            }
        }
    }
    print_fields(&sources.list_field_states(), clock.now());
    let missing = Vec::from_iter(missing_features).join(", ");
    ensure!(
        missing.is_empty(),
        "no value for {missing}; check `fields`, or if a sensor is slow, raise --rounds"
    );
    Ok("every feature has a value".into())
}

/// Prints the slices of the last `round_count` rounds in the `store` of a running agent.
pub fn print_history(store: &SqliteStore, round_count: u64) -> Result<String> {
    let (Some(state), Some(newest)) = (store.load_state(), store.newest_round()) else {
        print_fields(&store.load_field_states(), UNIX_EPOCH.elapsed()?);
        bail!("the running agent has stored no slice yet; see its log, or stop it and check again");
    };
    let rounds = Round((newest + 1).0.saturating_sub(round_count)).until(newest + 1);
    for values in rounds.filter_map(|round| store.load_slice(round)) {
        print_slice(&state.features, &values);
    }
    print_fields(&store.load_field_states(), UNIX_EPOCH.elapsed()?);
    let start = state.timing().map_or_default(|timing| timing.start_of(newest));
    let time = jiff::Timestamp::from_second(start.as_secs() as i64)?;
    Ok(format!("left to the running agent, whose latest stored slice is from {time}"))
}

fn print_fields(states: &[FieldState], now: Duration) {
    states.iter().for_each(|state| println!("  field    {}", state.describe(now)));
}

fn print_slice(features: &[String], values: &[f32]) {
    let pairs = features.iter().zip(values).map(|(name, value)| format!("{name}={value}"));
    let text = if values.is_empty() { "none".into() } else { Vec::from_iter(pairs).join(" ") };
    println!("  slice    {text}");
}

/// Compares `features` with the coordinator's last response in `state`. Asking the coordinator
/// would take a hello, which registers the features.
pub fn check_features(features: &[String], state: Option<PersistentState>) -> Result<String> {
    let PersistentState { features: accepted, rejection, .. } = state.unwrap_or_default();
    match rejection {
        Some(reason) => bail!("the coordinator rejected the agent's last hello: {reason}"),
        None if accepted.is_empty() => Ok("the first run will register them".into()),
        None if *accepted == *features => {
            Ok("unchanged since the coordinator accepted them".into())
        }
        None => bail!(
            "the coordinator accepted [{}], and now they are [{}]; restore them, or run \
             `coordinator revoke` and `coordinator enroll` to join as a new device",
            accepted.join(", "),
            features.join(", ")
        ),
    }
}
