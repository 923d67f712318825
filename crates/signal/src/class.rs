//! Class names: normalisation, validation and interning.

use std::collections::HashMap;
use std::sync::Arc;

use unicode_normalization::UnicodeNormalization;

use crate::limits::{MAX_CLASS_BYTES, MAX_CLASSES};
use crate::number::{is_missing_word, parse_boolean};

/// The reason that a label is not accepted as a class.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum ClassError {
    #[error("the class name has {0} bytes, but the limit is {MAX_CLASS_BYTES}")]
    TooLong(usize),
    #[error("the class name {0:?} contains a control character")]
    ControlCharacter(String),
    #[error("the class name `{0}` is not valid UTF-8; pass --encoding, such as windows-1252")]
    Undecodable(String),
    #[error(
        "`{0}` would exceed the limit of {MAX_CLASSES} classes; if the column holds numbers to \
         predict, pass it to --target"
    )]
    TooMany(String),
}

/// Returns the normalised class name in `cell`, or `None` if the cell is a missing value.
///
/// Programs reformat some labels when saving them, so `2.0` becomes `2`, `TRUE` becomes `true`,
/// and text is converted to Unicode NFC.
pub fn parse_class_name(cell: &str) -> Option<String> {
    let cell = cell.trim_matches(|c: char| c.is_whitespace() || c == '\0');
    let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_digit());
    match cell.split_once(['.', ',']) {
        _ if is_missing_word(cell) => None,
        Some((integer, "0" | "00")) if is_digits(integer.trim_start_matches('-')) => {
            Some(integer.into())
        }
        _ if parse_boolean(cell).is_some() => Some(cell.to_ascii_lowercase()),
        _ => Some(cell.nfc().collect()),
    }
}

/// Checks the limits on a class name, which are the same in files and in label requests.
pub fn validate_class_name(name: &str) -> Result<(), ClassError> {
    if name.len() > MAX_CLASS_BYTES {
        Err(ClassError::TooLong(name.len()))
    } else if name.contains(char::is_control) {
        Err(ClassError::ControlCharacter(name.into()))
    } else {
        Ok(())
    }
}

/// Removes the apostrophe that exporters put before text that a spreadsheet would evaluate.
pub(crate) fn strip_formula_guard(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|text| text.starts_with(['=', '+', '-', '@'])).unwrap_or(cell)
}

/// Assigns an index to each class. Names that differ only in case are one class.
#[derive(Default)]
pub(crate) struct ClassInterner {
    /// The first spelling of each class.
    names: Vec<Arc<str>>,
    indexes_by_lowercase: HashMap<String, usize>,
    missing: Vec<String>,
    /// Caches the previous result, since consecutive rows usually have the same label.
    previous_cell: String,
    previous_index: Option<usize>,
}

impl ClassInterner {
    /// Creates an interner that also treats the words in `missing` as no label.
    pub fn new(missing: &[String]) -> Self {
        Self { missing: missing.to_vec(), ..Self::default() }
    }

    pub fn name(&self, index: usize) -> &Arc<str> {
        &self.names[index]
    }

    /// Returns the index of the class in `cell`, or `None` if the cell is a missing value.
    pub fn intern(&mut self, cell: &str) -> Result<Option<usize>, ClassError> {
        if cell != self.previous_cell {
            let is_class =
                |name: &String| !self.missing.iter().any(|word| word.eq_ignore_ascii_case(name));
            let name = parse_class_name(strip_formula_guard(cell)).filter(is_class);
            self.previous_index = name.map(|name| self.insert(name)).transpose()?;
            cell.clone_into(&mut self.previous_cell);
        }
        Ok(self.previous_index)
    }

    fn insert(&mut self, name: String) -> Result<usize, ClassError> {
        let lowercase = name.to_lowercase();
        if let Some(&index) = self.indexes_by_lowercase.get(&lowercase) {
            return Ok(index);
        }
        validate_class_name(&name)?;
        if name.contains(char::REPLACEMENT_CHARACTER) {
            return Err(ClassError::Undecodable(name));
        }
        if self.names.len() == MAX_CLASSES {
            return Err(ClassError::TooMany(name));
        }
        self.indexes_by_lowercase.insert(lowercase, self.names.len());
        self.names.push(name.into());
        Ok(self.names.len() - 1)
    }
}
