//! The validated settings of one field, with the defaults of its source applied.

use std::time::Duration;

use reticent_signal::{Feature, Notation, ValueParser, WindowConfig};

use super::raw::{RawField, RawSource};

/// What Arduino and C print for a float that is out of range.
const OVERFLOW_WORDS: [&str; 4] = ["ovf", "-ovf", "inf", "-inf"];

/// Where to find a cell in a line or message.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Locator {
    /// The index in a positional line, if the cell is listed in `fields`.
    pub column: Option<usize>,
    /// The path in JSON, or the name in a line of named values.
    pub path: String,
}

impl Locator {
    /// Locates the cell called `name`, which need not be listed in `fields`.
    pub(super) fn from_name(name: &str, source: &RawSource) -> Self {
        let column = source.fields.iter().position(|field| field.name == name);
        let path = column.and_then(|column| source.fields[column].path.as_deref()).unwrap_or(name);
        Self { column, path: path.into() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct FieldSettings {
    pub name: String,
    pub locator: Locator,
    pub topic: Option<String>,
    pub availability_topic: Option<String>,
    pub parser: ValueParser,
    pub window: WindowConfig,
}

impl FieldSettings {
    /// Validates the entry of `source.fields` at `column`. The error describes the field's fault.
    pub(super) fn new(column: usize, field: &RawField, source: &RawSource) -> Result<Self, String> {
        let is_mqtt = source.mqtt.is_some();
        let topic = field.topic.clone().or(source.topic.clone());
        let availability_topic =
            match field.availability_topic.as_ref().or(source.availability_topic.as_ref()) {
                Some(topic) => Some(topic.clone()).filter(|topic| !topic.is_empty()),
                None => topic.as_deref().and_then(derive_availability_topic),
            };
        let mut topics = topic.iter().chain(&availability_topic);
        match topics.clone().next() {
            _ if is_mqtt && topic.is_none() => return Err("needs a `topic`".into()),
            Some(_) if !is_mqtt => return Err("has a topic, which needs `mqtt`".into()),
            _ if let Some(invalid) =
                topics.find(|topic| topic.is_empty() || topic.contains(['+', '#'])) =>
            {
                return Err(format!(
                    "has the topic {invalid:?}; expected one whole topic, with no `+` or `#`"
                ));
            }
            _ => {}
        }
        // Sensors on MQTT usually publish only when their value changes.
        let default_max_age = if is_mqtt { WindowConfig::UNLIMITED_AGE } else { Duration::ZERO };
        let window = WindowConfig {
            features: field
                .features
                .clone()
                .or(source.features.clone())
                .unwrap_or(vec![Feature::Last]),
            max_age: field.max_age.or(source.max_age).map_or(default_max_age, |max_age| max_age.0),
            rate: field.rate.or(source.rate),
        };
        window.validate().map_err(|message| format!("is invalid: {message}"))?;
        let missing = field.missing.as_ref().or(source.missing.as_ref()).into_iter().flatten();
        let missing = Vec::from_iter(
            missing.map(ToString::to_string).chain(OVERFLOW_WORDS.map(String::from)),
        );
        let words = field.words.clone().or(source.words.clone()).unwrap_or_default();
        Ok(Self {
            name: field.name.clone(),
            locator: Locator {
                column: Some(column),
                path: field.path.clone().unwrap_or(field.name.clone()),
            },
            topic,
            availability_topic,
            parser: ValueParser::new(
                source.decimal.map_or_default(Notation::Known),
                &missing,
                words,
            ),
            window,
        })
    }

    pub fn has_unlimited_age(&self) -> bool {
        self.window.max_age == WindowConfig::UNLIMITED_AGE
    }
}

/// Returns the default availability topic for a state `topic` of Zigbee2MQTT, Tasmota or ESPHome.
fn derive_availability_topic(topic: &str) -> Option<String> {
    match Vec::from_iter(topic.split('/'))[..] {
        ["zigbee2mqtt", _, ..] => Some(format!("{topic}/availability")),
        ["tele" | "stat", device, _] => Some(format!("tele/{device}/LWT")),
        [ref node @ .., "sensor" | "binary_sensor" | "switch" | "number", _, "state"]
            if !node.is_empty() =>
        {
            Some(format!("{}/status", node.join("/")))
        }
        _ => None,
    }
}
