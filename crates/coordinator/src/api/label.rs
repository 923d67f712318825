//! Label requests. Every interface parses, limits and resolves them with these functions.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reticent_model::{Label, MAX_CLASSES, is_same_class};
use reticent_protocol::{Round, RoundTiming};
use reticent_signal::HumanDuration;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::class::parse_class;
use super::time::parse_time;
use super::view::FleetView;
use crate::host::{FleetClock, LabelSpan, LabelSummary};

/// The maximum number of rounds in one request: 11.5 days at the default period.
pub const MAX_LABEL_ROUNDS: u64 = 1_000_000;
/// The maximum number of [`LabelRequest`]s in one request.
pub const MAX_LABEL_ENTRIES: usize = 200_000;
const MAX_TARGET_MAGNITUDE: f32 = reticent_signal::MAX_TARGET as f32;
/// A time further in the future is probably a mistyped date.
const MAX_FUTURE_OFFSET: Duration = Duration::from_hours(24);

/// A class or target values, for a time or a span. Without a time it applies to the current round.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LabelRequest {
    /// An arbitrary value, which the MQTT acknowledgement repeats.
    pub id: Option<Value>,
    pub label: Option<Value>,
    pub target: Option<TargetValues>,
    /// Deletes the labels of the span. It excludes `label` and `target`.
    pub clear: bool,
    pub at: Option<Value>,
    pub from: Option<Value>,
    pub to: Option<Value>,
    /// The length of a span that ends at `to`, or now.
    pub last: Option<HumanDuration>,
    /// An alternative to times.
    pub rounds: Option<Range<Round>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged, expecting = "a number, or an object that maps target names to numbers")]
pub enum TargetValues {
    Single(f32),
    Named(BTreeMap<String, f32>),
}

/// A validated request.
#[derive(Debug, Default)]
pub struct ResolvedLabels {
    pub spans: Vec<LabelSpan>,
    /// The classes in `spans` that the fleet does not have yet.
    pub new_classes: Vec<Arc<str>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LabelResponse {
    #[serde(flatten)]
    pub summary: LabelSummary,
    pub new_classes: Vec<Arc<str>>,
}

impl fmt::Display for LabelResponse {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let LabelSummary { rounds, reached, ahead, unreported, overwritten, cleared } =
            self.summary;
        write!(
            formatter,
            "Labelled {rounds} rounds: {reached} with data, {ahead} still open, {unreported} with no data."
        )?;
        if overwritten > 0 {
            write!(formatter, " Overwrote a different label in {overwritten} rounds.")?;
        }
        if cleared > 0 {
            write!(formatter, " Cleared {cleared} labels.")?;
        }
        self.new_classes
            .iter()
            .try_for_each(|class| write!(formatter, " Created the class {class:?}."))
    }
}

/// Parses a JSON object or an array of objects.
pub fn parse_label_requests(json: &[u8]) -> Result<Vec<LabelRequest>> {
    let requests = match json.trim_ascii_start() {
        [b'[', ..] => serde_json::from_slice(json),
        _ => serde_json::from_slice(json).map(|request| vec![request]),
    };
    requests.context("invalid label request: expected a JSON object or an array of objects")
}

/// Checks `requests` against [`MAX_LABEL_ENTRIES`] and [`MAX_LABEL_ROUNDS`]. Entries with an
/// invalid time count as zero rounds.
pub fn validate_label_size<H>(view: &FleetView<H>, requests: &[LabelRequest]) -> Result<()> {
    let (clock, timing) = (&view.metadata.clock, &view.fusion.plan().timing);
    let ranges =
        requests.iter().flat_map(|request| request.resolve_rounds(view.now, clock, timing));
    validate_size(requests.len(), ranges.flatten())
}

fn validate_size(entry_count: usize, ranges: impl Iterator<Item = Range<Round>>) -> Result<()> {
    ensure!(
        entry_count <= MAX_LABEL_ENTRIES,
        "the request has {entry_count} labels; expected at most {MAX_LABEL_ENTRIES}. Split it"
    );
    let round_count =
        ranges.map(|rounds| rounds.end.since(rounds.start)).fold(0, u64::saturating_add);
    ensure!(
        round_count <= MAX_LABEL_ROUNDS,
        "the request labels {round_count} rounds; expected at most {MAX_LABEL_ROUNDS}. Split it"
    );
    Ok(())
}

/// Validates `requests`, and converts their times to rounds and their names to labels.
pub fn resolve_labels<H>(view: &FleetView<H>, requests: &[LabelRequest]) -> Result<ResolvedLabels> {
    let (metadata, timing) = (view.metadata, &view.fusion.plan().timing);
    let mut resolved = ResolvedLabels::default();
    for request in requests {
        let label = if request.clear {
            ensure!(
                request.label.is_none() && request.target.is_none(),
                "`clear` is true; expected no `label` and no `target`"
            );
            None
        } else {
            Some(request.resolve_label(
                &metadata.targets,
                &metadata.classes,
                &mut resolved.new_classes,
            )?)
        };
        for rounds in request.resolve_rounds(view.now, &metadata.clock, timing)? {
            resolved.spans.push(LabelSpan { rounds, label: label.clone() });
        }
    }
    validate_size(requests.len(), resolved.spans.iter().map(|span| span.rounds.clone()))?;
    Ok(resolved)
}

/// Returns the same text for the JSON values `2` and `"2"`.
fn to_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

impl LabelRequest {
    /// Parses command-line `words`: one class, one number, or `TARGET=NUMBER` for each target.
    pub fn from_words(words: &[String], targets: &[String]) -> Result<Self> {
        let parse_number = |text: &str| {
            text.trim()
                .parse()
                .with_context(|| format!("invalid value {text:?}; expected a number"))
        };
        let parse_assignment = |word: &String| {
            let (name, value) = word
                .rsplit_once('=')
                .with_context(|| format!("invalid value {word:?}; expected TARGET=NUMBER"))?;
            Ok((name.to_owned(), parse_number(value)?))
        };
        let target = match words {
            [class] if targets.is_empty() => {
                return Ok(LabelRequest { label: Some(class.as_str().into()), ..Self::default() });
            }
            _ if targets.is_empty() => {
                bail!("got {words:?}; expected one class. Quote a name that contains spaces")
            }
            [value] if !value.contains('=') => TargetValues::Single(parse_number(value)?),
            _ => TargetValues::Named(words.iter().map(parse_assignment).collect::<Result<_>>()?),
        };
        Ok(LabelRequest { target: Some(target), ..Self::default() })
    }

    /// Returns the label, for a regression on `targets` or, if there are none, a classification.
    /// Class names match case-insensitively, and an unknown name is appended to `new_classes`.
    fn resolve_label(
        &self,
        targets: &[String],
        classes: &[Arc<str>],
        new_classes: &mut Vec<Arc<str>>,
    ) -> Result<Label> {
        match (&self.label, &self.target, targets) {
            (Some(label @ (Value::Array(_) | Value::Object(_))), None, []) => {
                bail!("`label` is {label}; expected a string or a number")
            }
            (Some(label), None, []) => {
                let name = parse_class(&to_text(label))?;
                let mut known_classes = classes.iter().chain(new_classes.iter());
                if let Some(class) = known_classes.find(|class| is_same_class(class, &name)) {
                    return Ok(Label::Class(class.clone()));
                }
                ensure!(
                    classes.len() + new_classes.len() < MAX_CLASSES,
                    "cannot add the class {name:?}: the fleet has the maximum of {MAX_CLASSES} classes"
                );
                let class = Arc::<str>::from(name);
                new_classes.push(class.clone());
                Ok(Label::Class(class))
            }
            (_, _, []) => bail!("this fleet predicts classes; expected `label` and no `target`"),
            (None, Some(values), _) => values.to_vector(targets).map(Label::Targets),
            _ => bail!(
                "this fleet predicts {}; expected `target` and no `label`",
                targets.join(" and ")
            ),
        }
    }

    /// Returns the rounds that are mostly inside the span or, if there are none, the round that
    /// contains its midpoint.
    pub(super) fn resolve_rounds(
        &self,
        now: Duration,
        clock: &FleetClock,
        timing: &RoundTiming,
    ) -> Result<Vec<Range<Round>>> {
        let parse = |time: &Value| parse_time(&to_text(time), clock, now);
        let to = self.to.as_ref().map(parse).transpose()?;
        let (from, to) = match (&self.at, &self.from, self.last) {
            (None, None, None) if let (Some(Range { start, end }), None) = (&self.rounds, to) => {
                ensure!(start < end, "`rounds.end` is {end}; expected more than `start`, {start}");
                (timing.start_of(*start), timing.start_of(*end))
            }
            _ if self.rounds.is_some() => bail!("expected either `rounds` or times, not both"),
            (None, None, None) if to.is_none() => (now, now),
            (Some(at), None, None) if to.is_none() => (parse(at)?, parse(at)?),
            (None, Some(from), None) => (parse(from)?, to.unwrap_or(now)),
            (None, None, Some(HumanDuration(last))) => {
                (clock.subtract_elapsed(to.unwrap_or(now), last), to.unwrap_or(now))
            }
            _ => bail!("expected the time as `at`, as `from` and `to`, or as `last`"),
        };
        let [wall_from, wall_to] = [from, to].map(|time| clock.to_wall_time(time));
        ensure!(from <= to, "the span ends at {wall_to}, before it starts at {wall_from}");
        ensure!(to <= now + MAX_FUTURE_OFFSET, "{wall_to} is more than a day in the future");
        if let Some(rounds) = &self.rounds {
            return Ok(vec![rounds.clone()]);
        }
        let to_rounds = |Range { start: from, end: to }: Range<Duration>| {
            let [start, end] = [from, to].map(|time| timing.round_at(time + timing.period / 2));
            let midpoint = timing.round_at((from + to) / 2);
            if start < end { start..end } else { midpoint..midpoint + 1 }
        };
        Ok(clock.resolve_span(from..to).into_iter().map(to_rounds).collect())
    }
}

impl TargetValues {
    /// Returns one value for each of `targets`, with NaN for those that are omitted.
    fn to_vector(&self, targets: &[String]) -> Result<Vec<f32>> {
        let expected_names = || targets.join(", ");
        let named_values = match self {
            TargetValues::Single(value) if targets.len() == 1 => vec![(&targets[0], value)],
            TargetValues::Single(value) => {
                bail!("{value} has no target name; expected one of: {}", expected_names())
            }
            TargetValues::Named(values) => values.iter().collect(),
        };
        ensure!(!named_values.is_empty(), "`target` is empty; expected {}", expected_names());
        let mut vector = vec![f32::NAN; targets.len()];
        for (name, &value) in named_values {
            let index = targets.iter().position(|target| target.eq_ignore_ascii_case(name));
            let index = index.with_context(|| {
                format!("unknown target {name:?}; expected one of: {}", expected_names())
            })?;
            ensure!(
                value.abs() <= MAX_TARGET_MAGNITUDE,
                "the target {name:?} is {value:e}; expected a magnitude of at most {MAX_TARGET_MAGNITUDE:e}"
            );
            vector[index] = value;
        }
        Ok(vector)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const NOW: u64 = 1_800_000_000;

    fn parse_request(json: Value) -> LabelRequest {
        serde_json::from_value(json).unwrap()
    }

    /// Returns the rounds of a request relative to the current round, with a period of 10 s.
    fn resolve_offsets(json: Value) -> Result<Range<i64>> {
        let timing =
            RoundTiming { period: Duration::from_secs(10), frame_rounds: 1, heartbeat_rounds: 1 };
        let (now, clock) = (Duration::from_secs(NOW), FleetClock::default());
        let ranges = parse_request(json).resolve_rounds(now, &clock, &timing)?;
        let [rounds] = &ranges[..] else { panic!("expected one range, got {ranges:?}") };
        let [start, end] = [rounds.start, rounds.end].map(|round| round.0 as i64 - NOW as i64 / 10);
        Ok(start..end)
    }

    #[test]
    fn span_selects_rounds_mostly_inside() {
        let (start, end) = (NOW / 10 - 7, NOW / 10 - 2);
        for (json, expected) in [
            (json!({}), 0..1),
            (json!({ "at": NOW - 11 }), -2..-1),
            (json!({ "last": "1m" }), -6..0),
            (json!({ "rounds": { "start": start, "end": end } }), -7..-2),
            (json!({ "from": "2027-01-15T07:59:07Z", "to": "2027-01-15 08:59:46+01:00" }), -5..-1),
        ] {
            assert_eq!(resolve_offsets(json).unwrap(), expected);
        }
    }

    #[test]
    fn invalid_times_are_rejected() {
        for json in [
            json!({ "from": NOW, "to": NOW - 5 }),
            json!({ "at": NOW + 200_000 }),
            json!({ "at": "soon" }),
            json!({ "to": NOW }),
            json!({ "rounds": { "start": 5, "end": 5 } }),
            json!({ "rounds": { "start": 5, "end": u64::MAX } }),
            json!({ "rounds": { "start": 5, "end": 6 }, "at": NOW }),
            json!({ "at": NOW, "last": "1m" }),
        ] {
            assert!(resolve_offsets(json.clone()).is_err(), "{json}");
        }
    }

    #[test]
    fn class_spellings_are_normalised() {
        let (classes, mut new_classes) = (["Busy".into()], Vec::new());
        for label in [json!("busy "), json!("BUSY"), json!(2), json!("2"), json!(2.0)] {
            let request = parse_request(json!({ "label": label }));
            request.resolve_label(&[], &classes, &mut new_classes).unwrap();
        }
        assert_eq!(new_classes, ["2".into()]);
    }

    #[test]
    fn target_values_are_matched_by_name_and_bounded() {
        let targets = ["co".into(), "nox".into()];
        let resolve = |json| parse_request(json).resolve_label(&targets, &[], &mut Vec::new());
        assert_eq!(
            resolve(json!({ "target": { "NOx": -1e15 } })).unwrap(),
            Label::Targets(vec![f32::NAN, -1e15])
        );
        for json in [
            json!({ "target": 1 }),
            json!({ "target": { "so2": 1 } }),
            json!({ "label": "high" }),
            json!({ "target": { "co": 1e300 } }),
            json!({ "target": { "co": 1e30 } }),
            json!({ "target": { "co": -2e15 } }),
        ] {
            assert!(resolve(json.clone()).is_err(), "{json}");
        }
    }
}
