//! One labelled row of a label file.

use std::sync::Arc;

use jiff::Timestamp;

/// One labelled row.
#[derive(Clone, Debug, PartialEq)]
pub struct LabelSpan {
    /// The line number, from 1.
    pub line: u64,
    /// The start.
    pub start: Timestamp,
    /// The end, which equals `start` for a span of zero length.
    pub end: Timestamp,
    /// The label.
    pub label: SpanLabel,
}

/// A class, or values of targets.
#[derive(Clone, Debug, PartialEq)]
pub enum SpanLabel {
    /// A class.
    Class(Arc<str>),
    /// A value for each of the file's targets. NaN is a missing value.
    Targets(Vec<f32>),
}

impl SpanLabel {
    /// The class, if this is one.
    pub fn class(&self) -> Option<&str> {
        if let Self::Class(class) = self { Some(class) } else { None }
    }
}
