//! A lenient parser for the JSON that firmware and Python print: `nan`, `None`, `007`, single
//! quotes and trailing commas.

use serde_json::Value;

/// A document in which every scalar is a string, so that `12.5` and `"12.5"` are equivalent.
pub struct Json(Value);

impl Json {
    pub fn parse(text: &str) -> Option<Self> {
        serde_json::from_str(&repair(text)).ok().map(Self)
    }

    /// Returns the scalar at a `path` such as `Probe.Temperature` or `axes.0`.
    pub fn find_scalar(&self, path: &str) -> Option<&str> {
        resolve_path(&self.0, path)?.as_str()
    }
}

fn resolve_path<'a>(value: &'a Value, path: &str) -> Option<&'a Value> {
    let get_child = |key: &str| value.get(key).or_else(|| value.get(key.parse::<usize>().ok()?));
    // Any dot may be part of a key, as in `PMS5003.PM2.5`.
    let resolve_rest = |(dot, _)| resolve_path(get_child(&path[..dot])?, &path[dot + 1..]);
    get_child(path).or_else(|| path.match_indices('.').find_map(resolve_rest))
}

/// Quotes bare words, converts single-quoted strings, and removes trailing commas.
fn repair(text: &str) -> String {
    let mut json = String::with_capacity(2 * text.len());
    let mut chars = text.chars().peekable();
    let is_bare = |c: &char| !c.is_whitespace() && !"{}[]:,\"'".contains(*c);
    while let Some(first) = chars.next() {
        match first {
            '"' | '\'' => {
                json.push('"');
                while let Some(c) = chars.next_if(|&c| c != first) {
                    match c {
                        '\\' if chars.next_if_eq(&'\'').is_some() => json.push('\''),
                        '\\' => json.extend([c].into_iter().chain(chars.next())),
                        '"' => json.push_str("\\\""),
                        _ => json.push(c),
                    }
                }
                json.extend(chars.next().map(|_| '"'));
            }
            '}' | ']' => {
                json.truncate(json.trim_end().trim_end_matches(',').len());
                json.push(first);
            }
            _ if is_bare(&first) => {
                json.extend(['"', first]);
                json.extend(std::iter::from_fn(|| chars.next_if(is_bare)));
                json.push('"');
            }
            _ => json.push(first),
        }
    }
    json
}
