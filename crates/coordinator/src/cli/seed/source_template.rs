//! Writes, for each device of a recording, a `[[source]]` table that computes the same features.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use reticent_signal::{Feature, Field, HumanDuration, TextOptions, WindowConfig};
use toml_edit::{Array, InlineTable, Table, Value, value};

const LINE_INPUT: &str = "\
# This source gives the same features as the recording. Replace `stdin` with the board's input.
# If its lines have other cells, add them to `fields` as \"_\", or as the field that `time` names.
[[source]]
stdin = true
";
const MQTT_INPUT: &str = "\
# This source gives the same features as the recording. Set the broker and each field's topic.
[[source]]
mqtt = \"mqtt://localhost\"
";

/// Writes `DEVICE.toml` in `directory` for each device in `fields`.
pub fn write_templates(directory: &Path, fields: &[Field], text: &TextOptions) -> Result<()> {
    fs::create_dir_all(directory)?;
    for fields in fields.chunk_by(|first, second| first.device == second.device) {
        fs::write(
            directory.join(format!("{}.toml", fields[0].device)),
            render_source(fields, text),
        )?;
    }
    Ok(())
}

fn render_source(fields: &[Field], text: &TextOptions) -> String {
    // A recording of changes comes from sensors on MQTT, where values are held by default.
    let is_mqtt = fields.iter().any(|field| field.config.max_age == WindowConfig::UNLIMITED_AGE);
    let default_max_age = if is_mqtt { WindowConfig::UNLIMITED_AGE } else { Duration::ZERO };
    let is_uniform = !is_mqtt && fields.iter().all(|field| field.config == fields[0].config);

    let mut source = Table::new();
    if is_uniform {
        source["fields"] = value(Array::from_iter(fields.iter().map(|field| &field.name)));
        source.extend(list_window_settings(&fields[0].config, default_max_age));
    } else {
        let entries = fields.iter().map(|field| {
            let mut entry = InlineTable::from_iter([("name", &field.name)]);
            entry.extend(is_mqtt.then_some(("topic", &field.column)));
            entry.extend(list_window_settings(&field.config, default_max_age));
            Value::from(entry).decorated("\n  ", "")
        });
        let mut entries = Array::from_iter(entries);
        entries.set_trailing_comma(true);
        entries.set_trailing("\n");
        source["fields"] = value(entries);
    }
    if !text.missing.is_empty() {
        source["missing"] = value(Array::from_iter(&text.missing));
    }
    if !text.words.is_empty() {
        source["words"] =
            value(InlineTable::from_iter(text.words.iter().map(|word| (&word.text, word.number))));
    }
    format!("{}{source}", if is_mqtt { MQTT_INPUT } else { LINE_INPUT })
}

/// Returns the keys and values in which `config` differs from a source's defaults.
fn list_window_settings(
    config: &WindowConfig,
    default_max_age: Duration,
) -> impl Iterator<Item = (&'static str, Value)> {
    let features = Array::from_iter(config.features.iter().map(Feature::to_string));
    let settings = [
        (config.features != [Feature::Last]).then(|| ("features", features.into())),
        config.rate.map(|rate| ("rate", rate.into())),
        (config.max_age != default_max_age)
            .then(|| ("max_age", HumanDuration(config.max_age).to_string().into())),
    ];
    settings.into_iter().flatten()
}
