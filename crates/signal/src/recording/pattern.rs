//! Matches column names against the names and shell patterns in an option.

use globset::{GlobBuilder, GlobMatcher};

/// A comma-separated list of case-insensitive patterns. It records which of them have matched.
pub(super) struct PatternList {
    /// The whole list, which may be one name that contains commas.
    text: String,
    patterns: Vec<Pattern>,
}

struct Pattern {
    text: String,
    /// `None` if `text` is not a valid pattern, and so can only be a name.
    glob: Option<GlobMatcher>,
    has_matched: bool,
}

impl PatternList {
    pub fn new(list: &str) -> Self {
        let patterns = list.split(',').map(|text| {
            let glob = GlobBuilder::new(&text.trim().to_lowercase()).build();
            let glob = glob.ok().map(|glob| glob.compile_matcher());
            Pattern { text: text.trim().to_owned(), glob, has_matched: false }
        });
        Self { text: list.trim().to_lowercase(), patterns: patterns.collect() }
    }

    /// Returns the index of the first pattern that matches `name`.
    pub fn match_name(&mut self, name: &str) -> Option<usize> {
        let name = name.to_lowercase();
        let mut first = None;
        for (index, pattern) in self.patterns.iter_mut().enumerate() {
            let is_exact = name == self.text || name == pattern.text.to_lowercase();
            if is_exact || pattern.glob.as_ref().is_some_and(|glob| glob.is_match(&name)) {
                pattern.has_matched = true;
                first.get_or_insert(index);
            }
        }
        first
    }

    /// Whether `name` is in the list literally.
    pub fn contains(&self, name: &str) -> bool {
        self.patterns.iter().any(|pattern| pattern.text.eq_ignore_ascii_case(name))
    }

    /// Returns the first pattern that has matched no name.
    pub fn find_unmatched(&self) -> Option<&str> {
        self.patterns.iter().find(|pattern| !pattern.has_matched).map(|pattern| &*pattern.text)
    }
}
