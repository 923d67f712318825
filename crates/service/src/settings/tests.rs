use serde::Deserialize;

use super::*;

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    fleet: String,
    names: Vec<String>,
    mqtt: Mqtt,
    source: Option<Sensor>,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
struct Mqtt {
    port: u16,
    client_id: String,
}

#[derive(Debug, Deserialize, PartialEq)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum Sensor {
    Serial { baud: u32 },
}

fn parse_settings(text: &str, variables: &[(&str, &str)]) -> Result<Settings, String> {
    let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
    let environment = Environment::default().source(Some(variables.collect()));
    let overrides = Override::collect("RETICENT", environment).unwrap();
    Document { path: Path::new("a.toml"), text }
        .deserialize(overrides)
        .map_err(|error| error.to_string())
}

#[test]
fn environment_overrides_file() {
    let variables = [("RETICENT_MQTT__PORT", "2"), ("RETICENT_NAMES", r#"["a", "b"]"#)];
    let settings = parse_settings("[mqtt]\nport = 1\nclient_id = 'x'", &variables).unwrap();
    assert_eq!(settings.mqtt, Mqtt { port: 2, client_id: "x".into() });
    assert_eq!(settings.names, ["a", "b"]);
}

#[test]
fn string_override_is_verbatim() {
    for text in ["007", "1.10", "42", "true", "2026-01-02", "[", ""] {
        assert_eq!(parse_settings("", &[("RETICENT_FLEET", text)]).unwrap().fleet, text);
    }
}

#[test]
fn override_applies_inside_tagged_enum() {
    let settings = parse_settings("source.kind = 'serial'", &[("RETICENT_SOURCE__BAUD", "9600")]);
    assert_eq!(settings.unwrap().source, Some(Sensor::Serial { baud: 9600 }));
}

#[test]
fn float_is_not_rounded_to_integer() {
    assert_eq!(
        parse_settings("[mqtt]\nport = 1.6", &[]).unwrap_err(),
        "a.toml:2:8: `mqtt.port`: invalid type: floating point `1.6`, expected u16"
    );
}

#[test]
fn unknown_key_gets_suggestion() {
    assert_eq!(
        parse_settings("[mqtt]\nprot = 1", &[]).unwrap_err(),
        "a.toml:2:8: `mqtt.prot`: unknown field `prot`; did you mean `port`?"
    );
}

#[test]
fn error_names_invalid_variable() {
    for (variable, value) in [("RETICENT_MQTT__PORT", "70000"), ("RETICENT_MQT__PORT", "1")] {
        let error = parse_settings("mqtt.port = 1", &[(variable, value)]).unwrap_err();
        assert!(error.starts_with(variable), "{error}");
    }
}

#[test]
fn syntax_error_omits_line_content() {
    let error = parse_settings("\nfleet = 'hunter2", &[]).unwrap_err();
    assert!(error.starts_with("a.toml:2:") && !error.contains("hunter2"), "{error}");
}

#[test]
fn log_variables_are_not_overrides() {
    assert_eq!(parse_settings("", &[("RETICENT_LOG", "debug")]), Ok(Settings::default()));
}
