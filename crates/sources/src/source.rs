//! Converts the events of one input into readings and into its part of a slice. It does no I/O.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use reticent_signal::{MAX_OPEN_ROUNDS, ParsedTime, Slice, Value, ValueParser, Windows};
use tracing::{debug, info, warn};

use crate::decode::{Decoded, Decoder, parse_availability};
use crate::discard::DiscardReason;
use crate::event::InputEvent;
use crate::field::{FieldState, LastReading, MissingDetector};
use crate::lines::{Line, LineAssembler};
use crate::sensor_clock::SensorClock;
use crate::settings::{Input, SourceSettings};

/// The maximum by which a trusted time may be ahead of the fleet's clock.
const MAX_TIME_LEAD: Duration = Duration::from_secs(60);
/// Values with no `max_age` expire after the broker has been unreachable for this long.
const BROKER_TIMEOUT: Duration = Duration::from_mins(15);
const MAX_LOGGED_BYTES: usize = 120;

/// The values in one line or message. It displays as `x=1.5 y=2`.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    /// The index of its source in the settings.
    pub source: usize,
    /// Its time on the fleet's clock.
    pub time: Duration,
    /// The names of its source's fields.
    pub fields: Arc<[String]>,
    /// One value per field. NaN is a missing value.
    pub values: Vec<f64>,
}

impl fmt::Display for Reading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs = self.fields.iter().zip(&self.values).filter(|(_, value)| !value.is_nan());
        f.write_str(
            &Vec::from_iter(pairs.map(|(field, value)| format!("{field}={value}"))).join(" "),
        )
    }
}

/// The decoder and the open rounds of one source.
pub struct Source {
    index: usize,
    settings: SourceSettings,
    period: Duration,
    lines: LineAssembler,
    windows: Windows,
    /// These four have one element per field.
    field_names: Arc<[String]>,
    parsers: Vec<ValueParser>,
    states: Vec<FieldState>,
    detectors: Vec<MissingDetector>,
    /// One clock per topic, or a single one for lines.
    sensor_clocks: HashMap<Option<String>, SensorClock>,
    clock_skew: SignedDuration,
    /// How long the MQTT client has had no connection, or `None` if it has one or is not used.
    disconnected_for: Option<Duration>,
    discards: BTreeMap<DiscardReason, u64>,
}

/// A line or a message.
#[derive(Clone, Copy)]
struct Received<'a> {
    text: &'a str,
    topic: Option<&'a str>,
    retained: bool,
    arrival_time: Duration,
}

impl Source {
    /// Creates the source at `index` in a device's settings, with rounds of `period`.
    ///
    /// # Panics
    /// If `period` is zero.
    pub fn new(index: usize, settings: &SourceSettings, period: Duration) -> Self {
        let fields = settings.fields.iter();
        let states = fields.clone().map(|field| FieldState {
            name: field.name.clone(),
            origin: format!(
                "{} {} {}",
                settings.input,
                field.topic.as_deref().unwrap_or("-"),
                field.locator.path
            ),
            last_reading: None,
            is_offline: false,
        });
        Self {
            index,
            settings: settings.clone(),
            period,
            lines: LineAssembler::new(),
            windows: Windows::new(period, fields.clone().map(|field| field.window.clone())),
            field_names: fields.clone().map(|field| field.name.clone()).collect(),
            parsers: fields.map(|field| field.parser.clone()).collect(),
            states: states.collect(),
            detectors: vec![MissingDetector::default(); settings.fields.len()],
            sensor_clocks: HashMap::new(),
            clock_skew: SignedDuration::ZERO,
            disconnected_for: matches!(settings.input, Input::Mqtt(_)).then_some(Duration::ZERO),
            discards: BTreeMap::new(),
        }
    }

    /// Adds the readings in `event` to their rounds, and returns them.
    pub fn handle_event(&mut self, event: InputEvent, arrival_time: Duration) -> Vec<Reading> {
        let mut lines = Vec::new();
        match event {
            InputEvent::Bytes(bytes) => lines = self.lines.push(&bytes),
            InputEvent::Opened { mid_line } => lines.extend(self.lines.restart_stream(mid_line)),
            InputEvent::Message { topic, payload, retained } => {
                let text = &String::from_utf8_lossy(&payload);
                self.update_availability(&topic, text);
                return Vec::from_iter(self.handle_text(Received {
                    text,
                    topic: Some(&topic),
                    retained,
                    arrival_time,
                }));
            }
            InputEvent::Connected => self.disconnected_for = None,
            InputEvent::Disconnected => _ = self.disconnected_for.get_or_insert_default(),
            InputEvent::Dropped(reason, count) => self.record_discards(reason, count, arrival_time),
        }
        lines.into_iter().filter_map(|line| self.handle_line(line, arrival_time)).collect()
    }

    /// Closes `round`, and returns this source's part of its slice.
    pub fn close_round(&mut self, round: u64) -> Slice {
        let mut slice = self.windows.close_round(round);
        self.disconnected_for =
            self.disconnected_for.map(|duration| duration.saturating_add(self.period));
        let is_unreachable =
            self.disconnected_for.is_some_and(|duration| duration > BROKER_TIMEOUT);
        let (source, mut remaining) = (&self.settings.input, &mut slice.values[..]);
        for ((settings, state), detector) in
            self.settings.fields.iter().zip(&self.states).zip(&mut self.detectors)
        {
            let values = remaining.split_off_mut(..settings.window.width()).unwrap_or_default();
            if state.is_offline || is_unreachable && settings.has_unlimited_age() {
                values.fill(f32::NAN);
            }
            if !detector.record_round(values.iter().any(|value| !value.is_nan()), self.period) {
                continue;
            }
            let field = &settings.name;
            if detector.is_missing() {
                let cause = match state.last_reading {
                    _ if state.is_offline => "its availability topic says that it is offline",
                    _ if is_unreachable => "the broker is unreachable",
                    None => {
                        "no reading has arrived; check the input, and the field's name, `path` and `topic`"
                    }
                    Some(LastReading { value: None, .. }) => "the sensor reports that it has none",
                    Some(_) => "its last reading has expired; if the sensor is slow, set `max_age`",
                };
                warn!(event = "field_missing", %source, field, "the field {field} of {source} has no value: {cause}");
            } else {
                info!(event = "field_recovered", %source, field, "the field {field} of {source} has a value again");
            }
        }
        slice
    }

    pub(crate) fn set_period(&mut self, period: Duration) {
        *self.discards.entry(DiscardReason::Unclosed).or_default() += self.windows.unclosed_count();
        self.period = period;
        self.windows =
            Windows::new(period, self.settings.fields.iter().map(|field| field.window.clone()));
        for (index, state) in self.states.iter().enumerate() {
            self.windows.set_held_sample(index, state.held_sample());
        }
    }

    pub(crate) fn set_clock_skew(&mut self, skew: SignedDuration) {
        self.clock_skew = skew;
    }

    pub(crate) fn count_discards(&self) -> impl Iterator<Item = (DiscardReason, u64)> {
        let unclosed = (DiscardReason::Unclosed, self.windows.unclosed_count());
        self.discards.clone().into_iter().chain([unclosed]).filter(|&(_, count)| count > 0)
    }

    pub(crate) fn list_field_states(&self) -> Vec<FieldState> {
        self.states.clone()
    }

    pub(crate) fn restore_field_states(&mut self, stored: &[FieldState], now: Duration) {
        for (index, (state, settings)) in
            self.states.iter_mut().zip(&self.settings.fields).enumerate()
        {
            let is_same_field =
                |stored: &&FieldState| stored.name == state.name && stored.origin == state.origin;
            // After the clock was set back, the age of a reading is unknown.
            let is_usable = |stored: &&FieldState| {
                settings.has_unlimited_age()
                    || stored.last_reading.is_some_and(|reading| reading.time <= now)
            };
            if let Some(stored) = stored.iter().find(is_same_field).filter(is_usable) {
                state.is_offline = stored.is_offline && settings.availability_topic.is_some();
                state.last_reading = stored
                    .last_reading
                    .map(|reading| LastReading { time: reading.time.min(now), ..reading });
                self.windows.set_held_sample(index, state.held_sample());
            }
        }
    }

    /// Returns, for each feature, whether its field is missing.
    pub(crate) fn flag_missing_features(&self) -> impl Iterator<Item = bool> {
        let fields = self.settings.fields.iter().zip(&self.detectors);
        fields.flat_map(|(field, detector)| {
            std::iter::repeat_n(detector.is_missing(), field.window.width())
        })
    }

    fn update_availability(&mut self, topic: &str, payload: &str) {
        for (field, state) in self.settings.fields.iter().zip(&mut self.states) {
            if field.availability_topic.as_deref() == Some(topic)
                && let Some(is_online) = parse_availability(payload)
            {
                state.is_offline = !is_online;
            }
        }
    }

    fn handle_line(&mut self, line: Line, arrival_time: Duration) -> Option<Reading> {
        let line = line.inspect_err(|&reason| self.log_discard(reason, "", arrival_time)).ok()?;
        let text = &String::from_utf8_lossy(&line);
        self.handle_text(Received { text, topic: None, retained: false, arrival_time })
    }

    fn handle_text(&mut self, received: Received) -> Option<Reading> {
        let result = self.add_reading(received);
        result
            .inspect_err(|&reason| self.log_discard(reason, received.text, received.arrival_time))
            .ok()?
    }

    fn add_reading(&mut self, received: Received) -> Result<Option<Reading>, DiscardReason> {
        // Tabs are kept, because one at either end delimits an empty cell.
        let text = received.text.trim_matches([' ', '\0', '\r', '\n', '\u{feff}']);
        let mut decoder = Decoder { settings: &self.settings, parsers: &mut self.parsers };
        let decoded = match received.topic {
            Some(topic) => decoder.decode_message(topic, text)?,
            None => decoder.decode_line(text)?,
        };
        let Some(Decoded { mut values, has_bad_value, timestamp }) = decoded else {
            return Ok(None);
        };
        let time = match self.resolve_time(timestamp.as_deref().unwrap_or_default(), received)? {
            Some(time) => {
                self.windows.push(time, &values).or(Err(DiscardReason::Late))?;
                for (state, value) in
                    self.states.iter_mut().zip(&values).filter(|(_, value)| !value.is_absent())
                {
                    state.last_reading = Some(LastReading { time, value: value.number() });
                    state.is_offline &= received.retained;
                }
                time
            }
            None => self.hold_retained_values(&mut values, received.arrival_time)?,
        };
        if has_bad_value {
            self.log_discard(DiscardReason::BadValue, text, time);
        }
        let values = values.iter().map(|value| value.number().unwrap_or(f64::NAN)).collect();
        Ok(Some(Reading { source: self.index, time, fields: self.field_names.clone(), values }))
    }

    /// A retained message is the current state of a sensor, but it is not a new sample. It becomes
    /// the held value of the fields that have no `max_age`, and the other `values` are removed.
    fn hold_retained_values(
        &mut self,
        values: &mut [Value],
        now: Duration,
    ) -> Result<Duration, DiscardReason> {
        for (index, (state, value)) in self.states.iter_mut().zip(&mut *values).enumerate() {
            if !self.settings.fields[index].has_unlimited_age() {
                *value = Value::ABSENT;
            } else if !value.is_absent()
                && state.last_reading.is_none_or(|last| last.value != value.number())
            {
                state.last_reading = Some(LastReading { time: now, value: value.number() });
                self.windows.set_held_sample(index, state.held_sample());
            }
        }
        if values.iter().all(|value| value.is_absent()) {
            Err(DiscardReason::Retained)
        } else {
            Ok(now)
        }
    }

    /// Returns the fleet's time of a reading, or `None` if its age is unknown.
    fn resolve_time(
        &mut self,
        timestamp: &str,
        received: Received,
    ) -> Result<Option<Duration>, DiscardReason> {
        let Received { topic, retained, arrival_time, .. } = received;
        let time_field = self.settings.time.as_ref().filter(|time| time.is_trusted || !retained);
        let Some(time_field) = time_field else { return Ok((!retained).then_some(arrival_time)) };
        let parsed = time_field.format.parse_any(timestamp).or(Err(DiscardReason::BadTime))?;
        if time_field.is_trusted {
            return self.resolve_trusted_time(parsed, arrival_time).map(Some);
        }
        let clock = self.sensor_clocks.entry(topic.map(str::to_owned)).or_default();
        Ok(Some(clock.map_timestamp(parsed.time, arrival_time)))
    }

    fn resolve_trusted_time(
        &self,
        parsed: ParsedTime,
        arrival_time: Duration,
    ) -> Result<Duration, DiscardReason> {
        let max_lead = MAX_TIME_LEAD.min(self.period.saturating_mul(MAX_OPEN_ROUNDS as u32 / 2));
        let to_fleet_time = |time: Timestamp, skew| {
            Duration::try_from(time.as_duration().saturating_add(skew)).ok()
        };
        let stated = to_fleet_time(parsed.time, SignedDuration::ZERO).filter(|_| parsed.is_dated());
        let stated = stated.ok_or(DiscardReason::BadTime)?;
        // The alternatives are the second occurrence of a repeated local time, and a time from the
        // system clock while the fleet's clock differs from that.
        let times = [Some(parsed.time), parsed.later].into_iter().flatten();
        let mut candidates = times
            .flat_map(|time| {
                [SignedDuration::ZERO, self.clock_skew].map(|skew| to_fleet_time(time, skew))
            })
            .flatten();
        let is_future = |time: Duration| time.saturating_sub(arrival_time) > max_lead;
        let open = candidates.find(|&time| !is_future(time) && !self.windows.is_closed(time));
        open.or((!is_future(stated)).then_some(stated)).ok_or(DiscardReason::Future)
    }

    fn log_discard(&mut self, reason: DiscardReason, text: &str, time: Duration) {
        self.record_discards(reason, 1, time);
        let source = &self.settings.input;
        let text = &text[..text.floor_char_boundary(MAX_LOGGED_BYTES)];
        let quoted =
            fmt::from_fn(|f| if text.is_empty() { Ok(()) } else { write!(f, ": {text:?}") });
        if reason.is_expected() {
            debug!(event = "source_discarded", %source, reason = reason.name(), text, "the source {source} {reason}{quoted}");
        } else {
            warn!(event = "source_discarded", %source, reason = reason.name(), text, "the source {source} {reason}{quoted}");
        }
    }

    fn record_discards(&mut self, reason: DiscardReason, count: u64, time: Duration) {
        *self.discards.entry(reason).or_default() += count;
        if reason.is_sample_loss() {
            self.windows.mark_lost(time);
        }
    }
}

#[cfg(test)]
mod tests;
