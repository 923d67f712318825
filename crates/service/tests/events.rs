//! Checks of every log call in the workspace's source code.
#![allow(clippy::unwrap_used, reason = "a fixture that fails should fail its test")]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};

const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const LEVELS: [&str; 5] = ["trace", "debug", "info", "warn", "error"];

/// The levels and the possible fields of each event.
type Events = BTreeMap<String, BTreeSet<String>>;

#[derive(Debug)]
struct LogCall {
    level: String,
    event: String,
    fields: Vec<String>,
    /// The format string, or empty if there is none.
    message: String,
}

impl LogCall {
    /// Parses `arguments` of the form `event = "lost", device = %name, "message"`.
    fn parse(level: String, arguments: TokenStream) -> Self {
        let tokens = Vec::from_iter(arguments.into_iter().map(|token| token.to_string()));
        let mut arguments = tokens.split(|token| token == ",");
        let event = match arguments.next() {
            Some([key, _, name]) if key == "event" && name.starts_with('"') => name,
            _ => panic!("a log call must start with `event = \"name\"`: {}", tokens.join(" ")),
        };
        let first_tokens = Vec::from_iter(arguments.filter_map(|argument| {
            argument.iter().find(|&token| token != "%" && token != "?").cloned()
        }));
        let message = first_tokens.iter().find(|token| token.starts_with('"')).cloned();
        Self {
            level,
            event: event.trim_matches('"').to_owned(),
            fields: first_tokens.into_iter().take_while(|token| !token.starts_with('"')).collect(),
            message: message.unwrap_or_default(),
        }
    }
}

fn list_directory(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    directory.read_dir().unwrap().map(|entry| entry.unwrap().path())
}

fn collect_log_calls() -> Vec<LogCall> {
    let mut calls = Vec::new();
    for package in list_directory(&Path::new(REPOSITORY).join("crates")) {
        scan_path(&package.join("src"), &mut calls);
    }
    assert!(!calls.is_empty());
    calls
}

fn scan_path(path: &Path, calls: &mut Vec<LogCall>) {
    if path.is_dir() {
        list_directory(path).for_each(|path| scan_path(&path, calls));
    } else if path.extension() == Some("rs".as_ref()) {
        scan_tokens(fs::read_to_string(path).unwrap().parse().unwrap(), calls);
    }
}

fn scan_tokens(code: TokenStream, calls: &mut Vec<LogCall>) {
    let tokens = Vec::from_iter(code);
    for (index, token) in tokens.iter().enumerate() {
        let TokenTree::Group(group) = token else { continue };
        match &tokens[..index] {
            [.., TokenTree::Ident(level), TokenTree::Punct(bang)]
                if bang.as_char() == '!' && LEVELS.iter().any(|known| level == known) =>
            {
                calls.push(LogCall::parse(level.to_string(), group.stream()));
            }
            _ => scan_tokens(group.stream(), calls),
        }
    }
}

/// Parses the rows `| event | levels | fields | meaning |` under "Events".
fn parse_manual(manual: &str) -> Events {
    let mut events = Events::new();
    for row in manual.split_once("\n## Events").unwrap().1.lines() {
        if let ["", event, levels, fields, _, ""] = Vec::from_iter(row.split('|'))[..]
            && let Some(event) = event.split('`').nth(1)
        {
            let names =
                levels.split(',').map(str::trim).chain(fields.split('`').skip(1).step_by(2));
            events.entry(event.to_owned()).or_default().extend(names.map(str::to_owned));
        }
    }
    events
}

/// Operators build alerts on events and their fields, so the manual must list exactly those.
#[test]
fn manual_matches_logged_events() {
    let manual = fs::read_to_string(Path::new(REPOSITORY).join("docs/operation.md")).unwrap();
    let listed = parse_manual(&manual);
    let mut logged = Events::new();
    for LogCall { level, event, fields, .. } in collect_log_calls() {
        logged.entry(event).or_default().extend(fields.into_iter().chain([level]));
    }
    let differences: String = BTreeSet::from_iter(logged.keys().chain(listed.keys()))
        .into_iter()
        .map(|event| (event, logged.get(event), listed.get(event)))
        .filter(|(_, logged, listed)| logged != listed)
        .map(|(event, logged, listed)| format!("{event}: logs {logged:?}, lists {listed:?}\n"))
        .collect();
    assert!(differences.is_empty(), "update docs/operation.md:\n{differences}");
}

/// `journalctl` shows only the message. So a warning or an error that has fields must format a
/// value into its message, and must include its field `error`.
#[test]
fn warning_messages_are_self_contained() {
    let mut violations = collect_log_calls();
    violations.retain(|LogCall { level, fields, message, .. }| {
        let expected = if fields.iter().any(|field| field == "error") { "{error" } else { "{" };
        ["warn", "error"].contains(&level.as_str())
            && !fields.is_empty()
            && !message.contains(expected)
    });
    assert!(violations.is_empty(), "{violations:#?}");
}
