//! The report of how input was read, including everything that was assumed or left out.

use std::collections::BTreeMap;
use std::fmt;

use crate::error::escape_controls;

/// The roles of the columns, the period and span, and all assumptions, omissions and warnings.
/// It displays as one line per entry.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TableSummary {
    entries: Vec<Entry>,
}

#[derive(Clone, Debug, PartialEq)]
struct Entry {
    heading: String,
    text: String,
}

/// An entry that reports something other than the plain content of the input.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Note {
    Assumed(String),
    LeftOut(String),
    Warning(String),
}

impl Note {
    /// Returns the note with `prefix` before its text.
    pub fn with_prefix(mut self, prefix: &str) -> Self {
        let (Self::Assumed(text) | Self::LeftOut(text) | Self::Warning(text)) = &mut self;
        text.insert_str(0, prefix);
        self
    }
}

impl TableSummary {
    /// Appends a line, unless an identical one exists.
    pub fn add_entry(&mut self, heading: &str, text: String) {
        let entry = Entry { heading: heading.into(), text };
        if !self.entries.contains(&entry) {
            self.entries.push(entry);
        }
    }

    /// Whether there are no lines.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Appends a line, followed by the indented lines of `section`.
    pub(crate) fn add_section(&mut self, heading: &str, text: String, section: &Self) {
        self.add_entry(heading, text);
        for Entry { heading, text } in &section.entries {
            self.add_entry(&format!("  {heading}"), text.clone());
        }
    }

    /// Appends `notes`, grouped by kind with the warnings last.
    pub(crate) fn add_notes(&mut self, notes: impl IntoIterator<Item = Note>) {
        let mut entries = Vec::from_iter(notes.into_iter().map(|note| match note {
            Note::Assumed(text) => ("assumed", text),
            Note::LeftOut(text) => ("left out", text),
            Note::Warning(text) => ("warning", text),
        }));
        entries.sort_by_key(|&(heading, _)| heading);
        entries.into_iter().for_each(|(heading, text)| self.add_entry(heading, text));
    }

    /// Appends the count of each class, which makes a misspelt class visible.
    pub(crate) fn add_class_counts<'a>(&mut self, labels: impl Iterator<Item = Option<&'a str>>) {
        let mut counts = BTreeMap::<_, usize>::new();
        labels.for_each(|label| *counts.entry(label.unwrap_or("no label")).or_default() += 1);
        let classes = counts.into_iter().map(|(class, count)| format!("{class} ({count})"));
        self.add_entry("classes", format_list(classes, 24));
    }
}

impl fmt::Display for TableSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.entries.iter().map(|entry| entry.heading.len()).max().unwrap_or(0);
        let lines = self
            .entries
            .iter()
            .map(|Entry { heading, text }| escape_controls(&format!("{heading:width$}  {text}")));
        f.write_str(&Vec::from_iter(lines).join("\n"))
    }
}

/// Joins about `max_count` of `names` with commas, followed by the count of the rest.
pub(crate) fn format_list(names: impl IntoIterator<Item: ToString>, max_count: usize) -> String {
    let names = Vec::from_iter(names.into_iter().map(|name| name.to_string()));
    match names.split_at_checked(max_count) {
        Some((shown, rest @ [_, _, ..])) => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

/// Counts the rows that meet a condition, and keeps the line number of the first.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RowCounter {
    count: u64,
    first_line: u64,
}

impl RowCounter {
    pub fn add(&mut self, line: u64) {
        self.first_line = if self.count == 0 { line } else { self.first_line };
        self.count += 1;
    }

    /// Returns `line 5: description`, with the count if it exceeds 1, or `None` if it is 0.
    pub fn describe(self, description: &str) -> Option<String> {
        match self.count {
            0 => None,
            1 => Some(format!("line {}: {description}", self.first_line)),
            count => {
                Some(format!("line {} and {} more: {description}", self.first_line, count - 1))
            }
        }
    }
}
