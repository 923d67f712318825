//! Encodes predictions, alerts and slices in InfluxDB's line protocol.

use std::fmt::Write;

use jiff::Timestamp;
use reticent_fusion::{Alert, Device, Estimate, Forecast, Prediction};
use reticent_protocol::Name;

pub const HEADERS: &[(&str, &str)] = &[("content-type", "text/plain; charset=utf-8")];

enum Field<'a> {
    Float(f32),
    Integer(u64),
    Boolean(bool),
    Text(&'a str),
}

/// The lines of one request body.
pub struct LineEncoder<'a> {
    pub fleet: &'a Name,
    pub text: String,
}

impl LineEncoder<'_> {
    pub fn encode_prediction(&mut self, prediction: &Prediction) {
        let time = prediction.time;
        let mut fields = vec![
            ("model_version", Field::Integer(prediction.model_version.0.into())),
            ("alarm", Field::Boolean(prediction.alarm)),
            ("unfamiliar", Field::Boolean(prediction.unfamiliar)),
            ("novelty", Field::Float(prediction.novelty)),
        ];
        match &prediction.forecast {
            Forecast::Classification { class, confidence, .. } => {
                fields.extend([
                    ("class", Field::Text(class)),
                    ("confidence", Field::Float(*confidence)),
                ]);
            }
            Forecast::Regression { targets } => {
                for Estimate { name, mean, low, high } in targets {
                    let fields = [("mean", mean), ("low", low), ("high", high)]
                        .map(|(key, &value)| (key, Field::Float(value)));
                    self.encode_line("target", &[("target", name)], &fields, time);
                }
            }
        }
        self.encode_line("prediction", &[], &fields, time);
        for (device, &fraction) in &prediction.contributions {
            let (tags, fields) =
                ([("device", device.as_str())], [("share", Field::Float(fraction))]);
            self.encode_line("contribution", &tags, &fields, time);
        }
    }

    /// The point is at the alert's start, so the cleared alert overwrites the open one.
    pub fn encode_alert(&mut self, alert: &Alert) {
        let (kind, device) = (alert.kind.to_string(), alert.device.as_ref());
        let tags = [("device", device.map_or("", Name::as_str)), ("kind", &kind)];
        let mut fields = vec![
            ("id", Field::Integer(alert.id)),
            ("open", Field::Boolean(alert.end.is_none())),
            ("reason", Field::Text(&alert.reason)),
        ];
        let duration = alert.end.map(|end| end.duration_since(alert.start).as_secs_f32());
        fields.extend(duration.map(|seconds| ("duration_seconds", Field::Float(seconds))));
        self.encode_line("alert", &tags, &fields, alert.start);
    }

    pub fn encode_slice(&mut self, device: &Device, slice: &[f32], time: Timestamp) {
        for (feature, &value) in device.features.iter().zip(slice) {
            let tags = [("device", device.name.as_str()), ("feature", feature)];
            self.encode_line("feature", &tags, &[("value", Field::Float(value))], time);
        }
    }

    /// Omits what the protocol cannot represent: an empty tag, a float that is not finite, and a
    /// line without fields.
    fn encode_line(
        &mut self,
        measurement: &str,
        tags: &[(&str, &str)],
        fields: &[(&str, Field)],
        time: Timestamp,
    ) {
        let format_field = |(key, field): &(&str, Field)| match field {
            Field::Float(value) => value.is_finite().then(|| format!("{key}={value}")),
            Field::Integer(value) => Some(format!("{key}={value}i")),
            Field::Boolean(value) => Some(format!("{key}={value}")),
            Field::Text(text) => Some(format!("{key}=\"{}\"", escape_text(text, &['"', '\\']))),
        };
        let fields = Vec::from_iter(fields.iter().filter_map(format_field)).join(",");
        if fields.is_empty() {
            return;
        }
        _ = write!(self.text, "reticent_{measurement},fleet={}", self.fleet);
        for (key, value) in tags.iter().filter(|(_, value)| !value.is_empty()) {
            // InfluxDB's versions disagree on how a tag escapes a backslash.
            let value = escape_text(&value.replace('\\', "/"), &[',', '=', ' ']);
            _ = write!(self.text, ",{key}={value}");
        }
        _ = writeln!(self.text, " {fields} {}", time.as_nanosecond());
    }
}

/// Replaces control characters with spaces, and prefixes each of `special` with a backslash.
fn escape_text(text: &str, special: &[char]) -> String {
    let characters =
        text.chars().map(|character| if character.is_control() { ' ' } else { character });
    characters
        .flat_map(|character| [special.contains(&character).then_some('\\'), Some(character)])
        .flatten()
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cannot_end_a_tag_a_field_or_a_line() {
        let mut encoder = LineEncoder { fleet: &"home".parse().unwrap(), text: String::new() };
        let (name, time) = ("a,b=\"c\"\nd\\", Timestamp::UNIX_EPOCH);
        let fields = [("nan", Field::Float(f32::NAN)), ("text", Field::Text(name))];
        encoder.encode_line("test", &[("empty", ""), ("tag", name)], &fields, time);
        encoder.encode_line("test", &[], &fields[..1], time);
        let expected = r#"reticent_test,fleet=home,tag=a\,b\="c"\ d/ text="a,b=\"c\" d\\" 0"#;
        assert_eq!(encoder.text, format!("{expected}\n"));
    }
}
