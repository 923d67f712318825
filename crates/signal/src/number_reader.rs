//! Reads rows of numbers with an optional header, such as the inputs of a model.

use std::io::Read;

use crate::error::Error;
use crate::limits::RowLimits;
use crate::options::TextOptions;
use crate::records::RecordReader;
use crate::summary::{Note, TableSummary};
use crate::value::ValueParser;

/// A streaming reader of numeric rows. It returns each row as soon as its line is complete.
///
/// ```
/// use reticent_signal::{NumberReader, TextOptions};
///
/// let text = "Log\r\nx;y\r\n1,5;yes\r\n";
/// let mut reader = NumberReader::new(text.as_bytes(), &TextOptions::default(), 2)?;
/// let row = reader.next_row()?.expect("there is one row");
/// assert_eq!((row.line, row.values), (3, &[1.5, 1.0][..]));
/// # Ok::<(), reticent_signal::Error>(())
/// ```
pub struct NumberReader<R> {
    records: RecordReader<R>,
    /// 1 if the first column is unnamed, as the row index of pandas and R is, and otherwise 0.
    first_column: usize,
    /// A parser with no state, which is cloned for each new column.
    initial_parser: ValueParser,
    parsers: Vec<ValueParser>,
    values: Vec<f64>,
}

/// One row of a [`NumberReader`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NumberRow<'a> {
    /// The line number, from 1.
    pub line: u64,
    /// The values, without a row index or trailing separators. NaN is a missing value.
    pub values: &'a [f64],
}

impl<R: Read> NumberReader<R> {
    /// Reads `input` up to its first row of data. The limits on a row's size are raised to fit
    /// `expected_value_count` values, but a row may have any other number within them.
    pub fn new(
        input: R,
        options: &TextOptions,
        expected_value_count: usize,
    ) -> Result<Self, Error> {
        let limits = RowLimits::for_value_count(expected_value_count);
        let records = RecordReader::with_optional_header(input, options, limits)?;
        Ok(Self {
            first_column: records.header().first().is_some_and(String::is_empty).into(),
            initial_parser: records.build_value_parser(),
            parsers: Vec::new(),
            values: Vec::new(),
            records,
        })
    }

    /// Returns the next row, or `None` at the end of the input.
    pub fn next_row(&mut self) -> Result<Option<NumberRow<'_>>, Error> {
        let last_named = self.records.header().iter().rposition(|name| !name.is_empty());
        let Some(record) = self.records.next_record()? else { return Ok(None) };
        let last_filled = (0..record.cell_count()).rfind(|&column| !record.text(column).is_empty());
        let end = last_filled.max(last_named).map_or(0, |column| column + 1);
        self.parsers.resize_with(self.parsers.len().max(end), || self.initial_parser.clone());
        self.values.clear();
        for column in self.first_column..end {
            let value = record.parse_value(column, &mut self.parsers[column])?;
            self.values.push(value.number().unwrap_or(f64::NAN));
        }
        Ok(Some(NumberRow { line: record.line, values: &self.values }))
    }

    /// Reports what was assumed or left out so far.
    pub fn build_summary(&self) -> TableSummary {
        let index_note = Note::LeftOut("column 1 (no name, so it is a row index)".into());
        let index_note = (self.first_column == 1).then_some(index_note);
        let mut summary = TableSummary::default();
        summary.add_notes(self.records.list_notes().into_iter().chain(index_note));
        summary
    }
}
