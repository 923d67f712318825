//! Decodes one line or message into a value for each field of a source.

mod json;
mod named;

use std::borrow::Cow;

use reticent_signal::{Value, ValueParser};

use self::json::Json;
use self::named::{NAME_DELIMITERS, split_named_values};
use crate::discard::DiscardReason;
use crate::settings::{Locator, SourceSettings};

/// In order of preference, since a comma may be a decimal mark. Otherwise, blanks separate cells.
const SEPARATORS: [char; 3] = ['\t', ';', ','];

pub struct Decoded {
    pub values: Vec<Value>,
    /// Whether a value is unavailable because it could not be parsed.
    pub has_bad_value: bool,
    pub timestamp: Option<String>,
}

/// `Ok(None)` is valid input that has none of the fields, or that `match` excludes.
pub type DecodeResult = Result<Option<Decoded>, DiscardReason>;

pub struct Decoder<'a> {
    pub settings: &'a SourceSettings,
    /// One parser per field.
    pub parsers: &'a mut [ValueParser],
}

impl Decoder<'_> {
    /// Decodes JSON, a printed tuple or list, positional cells, or named values.
    pub fn decode_line(&mut self, line: &str) -> DecodeResult {
        let sequence = line.strip_circumfix('(', ')').or(line.strip_circumfix('[', ']'));
        let json = line.starts_with(['{', '[']).then(|| Json::parse(line)).flatten();
        if let Some(json) = &json
            && let decoded @ Some(_) =
                self.decode_cells(None, |locator| json.find_scalar(&locator.path))
        {
            return Ok(decoded);
        }
        let cells = self.split_cells(sequence.unwrap_or(line)).filter(|_| !line.starts_with('{'));
        let decoded = if let Some(cells) = cells {
            self.decode_cells(None, |locator| Some(cells[locator.column?]))
        } else if json.is_some() {
            return Ok(None);
        } else {
            let pairs = split_named_values(line);
            if pairs.is_empty() || line.starts_with('{') {
                return Err(DiscardReason::Malformed);
            }
            let find_value = |Locator { path, .. }: &Locator| {
                let exact = pairs.iter().find(|pair| pair.long_name.eq_ignore_ascii_case(path));
                exact
                    .or(pairs.iter().find(|pair| pair.name.eq_ignore_ascii_case(path)))
                    .map(|pair| pair.value)
            };
            return Ok(self.decode_cells(None, find_value));
        };
        // Only their position identifies these cells, so one invalid cell invalidates all of them.
        if decoded.as_ref().is_some_and(|decoded| decoded.has_bad_value) {
            Err(DiscardReason::Malformed)
        } else {
            Ok(decoded)
        }
    }

    /// Decodes JSON, the bare value of the only field on `topic`, or named values.
    pub fn decode_message(&mut self, topic: &str, payload: &str) -> DecodeResult {
        if payload.starts_with(['{', '[']) {
            let json = Json::parse(payload).ok_or(DiscardReason::Malformed)?;
            return Ok(self.decode_cells(Some(topic), |locator| json.find_scalar(&locator.path)));
        }
        let fields = &self.settings.fields;
        let pairs = split_named_values(payload);
        if !pairs.is_empty() {
            let find_value = |locator: &Locator| {
                pairs.iter().find(|pair| pair.name.eq_ignore_ascii_case(&locator.path))
            };
            if let decoded @ Some(_) =
                self.decode_cells(Some(topic), |locator| Some(find_value(locator)?.value))
            {
                return Ok(decoded);
            }
        }
        let mut on_topic = fields.iter().filter(|field| field.topic.as_deref() == Some(topic));
        let (Some(field), payload) = (on_topic.next(), payload.trim_matches('"')) else {
            return Ok(None);
        };
        // A bare `unavailable` applies to all fields on the topic, but a bare number to only one.
        let is_shared = on_topic.next().is_some();
        if is_shared
            && !ValueParser::default().parse(payload).is_ok_and(|value| value.number().is_none())
        {
            return Err(DiscardReason::Malformed);
        }
        let is_field = |locator: &Locator| {
            *locator == field.locator
                || is_shared && fields.iter().any(|field| field.locator == *locator)
        };
        Ok(self.decode_cells(Some(topic), |locator| is_field(locator).then_some(payload)))
    }

    /// Splits `line` into one cell per entry of `fields`, and removes each cell's own name. Returns
    /// `None` if the count differs, or if a cell has another name.
    fn split_cells<'t>(&self, line: &'t str) -> Option<Vec<&'t str>> {
        let settings = self.settings;
        let separator =
            settings.separator.or_else(|| SEPARATORS.into_iter().find(|&c| line.contains(c)));
        let mut cells = match separator {
            None if settings.column_count == 1 => vec![line],
            None | Some(' ') => line.split_whitespace().collect(),
            Some(separator) => {
                line.split(separator).map(|cell| cell.trim().trim_matches(['"', '\''])).collect()
            }
        };
        let has_trailing_separator = cells.len() == settings.column_count + 1;
        cells.pop_if(|cell| has_trailing_separator && cell.is_empty());
        if cells.len() != settings.column_count {
            return None;
        }
        for Locator { column, path } in settings.list_locators() {
            let Some(cell) = column.map(|column| &mut cells[column]) else { continue };
            match cell.split_once(NAME_DELIMITERS) {
                Some((name, value))
                    if name == path && !value.is_empty() && !value.contains(' ') =>
                {
                    *cell = value
                }
                // The colons in a time, such as `12:30:00`, follow digits.
                Some((name, _)) if name.starts_with(char::is_alphabetic) && !name.contains(' ') => {
                    return None;
                }
                Some((name, _)) if !name.ends_with(char::is_numeric) => return None,
                _ => {}
            }
        }
        Some(cells)
    }

    /// Parses the cell that `find_cell` returns for each field on `topic`. Returns `None` if there
    /// is no such cell, or if `match` excludes the input.
    fn decode_cells<'t>(
        &mut self,
        topic: Option<&str>,
        find_cell: impl Fn(&Locator) -> Option<&'t str>,
    ) -> Option<Decoded> {
        let settings = self.settings;
        if !settings
            .filters
            .iter()
            .all(|filter| find_cell(&filter.locator).is_some_and(|cell| filter.accepts(cell)))
        {
            return None;
        }
        let (mut values, mut has_cell, mut has_bad_value) = (Vec::new(), false, false);
        for (field, parser) in settings.fields.iter().zip(&mut *self.parsers) {
            let cell = find_cell(&field.locator).filter(|_| field.topic.as_deref() == topic);
            let text = match cell.unwrap_or_default() {
                // Firmware does not group digits, so by default a comma in a value is decimal.
                text if settings.decimal.is_none() && text.contains(',') => {
                    Cow::Owned(text.replace(',', "."))
                }
                text => Cow::Borrowed(text),
            };
            // A number with no unit fails once after one with a unit, which may have been noise.
            let value = parser.parse(text.trim()).or_else(|_| parser.parse(text.trim()));
            has_cell |= cell.is_some();
            has_bad_value |= value.is_err();
            values.push(value.unwrap_or(Value::UNAVAILABLE));
        }
        let timestamp =
            settings.time.as_ref().and_then(|time| find_cell(&time.locator)).map(str::to_owned);
        has_cell.then_some(Decoded { values, has_bad_value, timestamp })
    }
}

/// Parses the payload of an availability topic. Returns whether the sensor is online.
pub fn parse_availability(payload: &str) -> Option<bool> {
    let json = Json::parse(payload);
    let state = json.as_ref().and_then(|json| json.find_scalar("state")).unwrap_or(payload);
    match &*state.trim().to_lowercase() {
        "online" | "available" | "connected" | "true" | "1" => Some(true),
        "offline" | "unavailable" | "disconnected" | "lost" | "false" | "0" => Some(false),
        _ => None,
    }
}
