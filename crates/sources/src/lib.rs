//! A device's live sources: lines from standard input, a file, a command or a serial port, and
//! sensors on an MQTT broker.
//!
//! One task per source reads bytes and timestamps their arrival. [`Sources`] decodes them,
//! accumulates the readings by round, and returns a slice when its caller closes a round.

mod decode;
mod discard;
mod event;
mod field;
mod input;
mod lines;
mod sensor_clock;
mod settings;
mod source;

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::path::Path;
use std::time::Duration;

use jiff::SignedDuration;
use reticent_service::settings::Error;
pub use reticent_signal::Slice;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

pub use self::discard::DiscardReason;
pub use self::event::{Clock, InputEvent};
use self::event::{InputSender, TimedEvent};
pub use self::field::{FieldState, LastReading};
pub use self::lines::MAX_LINE_BYTES;
use self::settings::Input;
pub use self::settings::SourceSettings;
pub use self::source::{Reading, Source};

/// Each event holds at most one read or one message. Inputs block while the queue is full.
const MAX_QUEUED_EVENTS: usize = 64;

const EXAMPLE_SOURCE: &str = r#"[[source]]
command = "cat /sys/class/thermal/thermal_zone0/temp"
fields = ["temperature"]"#;

/// Returns the names of the values in a device's slice, or an error if the sources conflict.
pub fn collect_feature_names(settings: &[SourceSettings]) -> Result<Vec<String>, Error> {
    let names = Vec::from_iter(settings.iter().flat_map(SourceSettings::feature_names));
    let mut unique_names = HashSet::new();
    let message = if settings.is_empty() {
        format!("there is none; add at least one source of readings, such as\n\n{EXAMPLE_SOURCE}")
    } else if let Some(name) = names.iter().find(|&name| !unique_names.insert(name)) {
        format!("two features are named `{name}`; rename one of the fields")
    } else if settings.iter().filter(|source| source.input == Input::Stdin).count() > 1 {
        "only one can read standard input".into()
    } else {
        return Ok(names);
    };
    Err(Error::new("[[source]]", message))
}

/// The running sources of a device. Dropping this value stops them and their commands.
pub struct Sources {
    sources: Vec<Source>,
    feature_names: Vec<String>,
    clock: Clock,
    events: mpsc::Receiver<TimedEvent>,
    /// Readings that were added to their rounds, but not yet returned by `next_reading`.
    pending_readings: VecDeque<Reading>,
    _input_tasks: JoinSet<()>,
}

impl Sources {
    /// Starts the inputs on the current tokio runtime. `directory` is the base of relative paths
    /// and the working directory of commands. An input that cannot be opened is retried.
    ///
    /// # Panics
    /// If `period` is zero.
    pub fn start(
        settings: &[SourceSettings],
        directory: &Path,
        period: Duration,
        clock: Clock,
    ) -> Result<Self, Error> {
        let feature_names = collect_feature_names(settings)?;
        let (queue, events) = mpsc::channel(MAX_QUEUED_EVENTS);
        let (mut sources, mut tasks) = (Vec::new(), JoinSet::new());
        for (index, settings) in settings.iter().enumerate() {
            let name = settings.input.to_string();
            let sender =
                InputSender { source: index, name, queue: queue.clone(), clock: clock.clone() };
            input::spawn(settings, directory, sender, &mut tasks)?;
            sources.push(Source::new(index, settings, period));
        }
        let pending_readings = VecDeque::new();
        Ok(Self { sources, feature_names, clock, events, pending_readings, _input_tasks: tasks })
    }

    /// The names of the values in a slice.
    pub fn feature_names(&self) -> &[String] {
        &self.feature_names
    }

    /// Waits for a reading, adds it to its round, and returns it. The inputs block unless this is
    /// called regularly. Cancel-safe.
    ///
    /// Returns `None` if standard input was the only source, and has ended.
    pub async fn next_reading(&mut self) -> Option<Reading> {
        while self.pending_readings.is_empty() {
            let event = self.events.recv().await?;
            self.pending_readings = self.dispatch_event(event).into();
        }
        self.pending_readings.pop_front()
    }

    /// Closes `round` and returns its slice, or `None` if all values are missing. Queued readings
    /// are included, and are not returned by [`next_reading`](Self::next_reading).
    pub fn close_round(&mut self, round: u64) -> Option<Slice> {
        for _ in 0..self.events.len() {
            if let Ok(event) = self.events.try_recv() {
                self.dispatch_event(event);
            }
        }
        let mut slice = Slice::default();
        for source in &mut self.sources {
            let Slice { values, lost_samples } = source.close_round(round);
            slice.values.extend(values);
            slice.lost_samples |= lost_samples;
        }
        slice.has_values().then_some(slice)
    }

    /// Changes the duration of a round. This discards the open rounds, but keeps held values.
    pub fn set_period(&mut self, period: Duration) {
        self.sources.iter_mut().for_each(|source| source.set_period(period));
    }

    /// Sets how far the fleet's clock is ahead of the system clock, for sources with `trust_time`.
    pub fn set_clock_skew(&mut self, skew: SignedDuration) {
        self.sources.iter_mut().for_each(|source| source.set_clock_skew(skew));
    }

    /// Returns the number of discards so far, by reason.
    pub fn count_discards(&self) -> BTreeMap<DiscardReason, u64> {
        let mut totals = BTreeMap::new();
        for (reason, count) in self.sources.iter().flat_map(Source::count_discards) {
            *totals.entry(reason).or_default() += count;
        }
        totals
    }

    /// Returns the last reading of each field, to display it or to store it across a restart.
    pub fn list_field_states(&self) -> Vec<FieldState> {
        self.sources.iter().flat_map(Source::list_field_states).collect()
    }

    /// Restores the held values in `states`, for the fields whose name and origin are unchanged.
    pub fn restore_field_states(&mut self, states: &[FieldState]) {
        let now = (self.clock)();
        self.sources.iter_mut().for_each(|source| source.restore_field_states(states, now));
    }

    /// Returns the indexes of the features whose fields have had no value for several rounds.
    pub fn list_missing_features(&self) -> Vec<u32> {
        let flags = self.sources.iter().flat_map(Source::flag_missing_features);
        (0..).zip(flags).filter_map(|(index, is_missing)| is_missing.then_some(index)).collect()
    }

    fn dispatch_event(
        &mut self,
        TimedEvent { source, arrival_time, event }: TimedEvent,
    ) -> Vec<Reading> {
        self.sources[source].handle_event(event, arrival_time)
    }
}
