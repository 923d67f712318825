//! Splits a line such as `temp:21.5,hum:40` or `Temp = 21.5 °C  Hum = 40 %` into named values.

pub const NAME_DELIMITERS: [char; 2] = [':', '='];
const PAIR_SEPARATORS: [char; 5] = [' ', '\t', ',', ';', '|'];

pub struct NamedValue<'a> {
    /// The last word before the delimiter.
    pub name: &'a str,
    /// All text since the previous separator other than a space, as in `Soil moisture`.
    pub long_name: &'a str,
    pub value: &'a str,
}

/// Returns the named values in `line`, in order.
pub fn split_named_values(line: &str) -> Vec<NamedValue<'_>> {
    let mut pairs: Vec<NamedValue> = Vec::new();
    let mut value_start = 0;
    for (delimiter, _) in line.match_indices(NAME_DELIMITERS) {
        // The previous value, if any, and then this name.
        let text = line[value_start..delimiter].trim_end();
        let name = text.rsplit(PAIR_SEPARATORS).next().unwrap_or(text);
        let is_in_value = !pairs.is_empty() && name.len() == text.len();
        // A colon inside a value, such as `12:30:00`, does not follow a name.
        if is_in_value || !name.starts_with(|c: char| c.is_alphabetic() || c == '_') {
            continue;
        }
        let long_name = text.rsplit(&PAIR_SEPARATORS[1..]).next().unwrap_or(text).trim_start();
        if let Some(previous) = pairs.last_mut() {
            let is_separated = long_name.len() < text.trim_start().len()
                && long_name.starts_with(char::is_alphabetic);
            previous.value =
                trim_value(&text[..text.len() - if is_separated { long_name } else { name }.len()]);
        }
        value_start = delimiter + 1;
        pairs.push(NamedValue { name, long_name, value: trim_value(&line[value_start..]) });
    }
    pairs
}

fn trim_value(text: &str) -> &str {
    text.trim_matches(PAIR_SEPARATORS).trim_matches('"')
}
