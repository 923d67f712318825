//! The streaming reader of delimited text that tables, label files and `infer` inputs share.

mod cells;
mod dialect;
mod lines;

use std::io::Read;
use std::ops::{ControlFlow, Range};

use self::cells::{CellSplitter, Cells};
use self::dialect::Dialect;
use self::lines::{Line, LineReader};
use crate::error::{Error, ErrorKind};
use crate::limits::RowLimits;
use crate::options::{HeaderLine, RaggedRows, TextOptions};
use crate::summary::{Note, RowCounter, format_list};
use crate::value::{Value, ValueParser};

/// The number of lines from which the dialect is detected.
const PREVIEW_LINES: usize = 64;

/// Reads rows, and skips titles, unit rows, comments, repeated headers and empty rows.
pub(crate) struct RecordReader<R> {
    lines: LineReader<R>,
    splitter: CellSplitter,
    dialect: Dialect,
    options: TextOptions,
    limits: RowLimits,
    /// The number of columns, from the header or else from the first row.
    width: Option<usize>,
    /// The number of columns without trailing unnamed ones, which rows may omit.
    named_width: usize,
    /// Whether the header or a unit row starts with a digit.
    has_numeric_header: bool,
    anomalies: Anomalies,
}

/// The rows that precede the data.
#[derive(Clone, Copy, PartialEq)]
enum Layout {
    /// A header, and any rows of units.
    Header,
    OptionalHeader,
    /// A header alone, because rows of units could not be told from data.
    Text,
}

/// The rows that were irregular but did not stop the reader.
#[derive(Clone, Copy, Default)]
struct Anomalies {
    truncated: RowCounter,
    skipped: RowCounter,
    padded: RowCounter,
    unterminated: RowCounter,
}

impl<R: Read> RecordReader<R> {
    /// Opens text that has a header.
    pub fn with_header(input: R, options: &TextOptions) -> Result<Self, Error> {
        let reader = Self::new(input, options, RowLimits::DEFAULT, Layout::Header)?;
        match (&reader.dialect.header, options.header) {
            (Some(_), _) => Ok(reader),
            (None, Some(HeaderLine::None)) => {
                Err(ErrorKind::InvalidOption("--header is none, but this file needs one".into())
                    .into())
            }
            (None, _) => Err(ErrorKind::NoRows.into()),
        }
    }

    /// Opens a table of text whose header is on line `header_line`. Every later line is data.
    pub fn with_text_cells(input: R, header_line: usize) -> Result<Self, Error> {
        let header = Some(HeaderLine::Number(header_line));
        let options = TextOptions { header, ..TextOptions::default() };
        Self::new(input, &options, RowLimits::DEFAULT, Layout::Text)
    }

    /// Opens text that may have a header. It does not read ahead of the row that it returns, so it
    /// does not block on a pipe.
    pub fn with_optional_header(
        input: R,
        options: &TextOptions,
        limits: RowLimits,
    ) -> Result<Self, Error> {
        Self::new(input, options, limits, Layout::OptionalHeader)
    }

    fn new(
        input: R,
        options: &TextOptions,
        limits: RowLimits,
        layout: Layout,
    ) -> Result<Self, Error> {
        let is_header_required = layout != Layout::OptionalHeader;
        let encoding = options.encoding.unwrap_or(encoding_rs::UTF_8);
        let mut lines = LineReader::new(input, encoding, limits.max_bytes);
        let min_lines =
            if let Some(HeaderLine::Number(number)) = options.header { number } else { 0 };
        let mut preview = Vec::new();
        lines.begin_lookahead();
        while preview.len() < min_lines.saturating_add(PREVIEW_LINES)
            && let Some(line) = lines.next_line()?
        {
            let text = lines.text()[line.range].trim_matches('\0');
            preview.push(text.to_owned());
            if !is_header_required && preview.len() > min_lines && dialect::is_conclusive(text) {
                break;
            }
        }
        lines.end_lookahead();
        let mut dialect = Dialect::detect(&preview, is_header_required, options);
        if layout == Layout::Text {
            dialect.unit_rows.clear();
        }
        let header = dialect.header.as_deref();
        for _ in 0..dialect.title_line_count + header.iter().len() + dialect.unit_rows.len() {
            lines.next_line()?;
        }
        let width = header.map(<[_]>::len);
        let limit = limits.max_columns;
        if let Some(count) = width.filter(|&width| width > limit) {
            return Err(ErrorKind::TooManyColumns { count, limit }.on_line(lines.line_number()));
        }
        let last_named = header.and_then(|names| names.iter().rposition(|name| !name.is_empty()));
        let mut header_rows = dialect.header.iter().chain(&dialect.unit_rows);
        let has_numeric_header =
            header_rows.any(|row| row.first().is_some_and(|name| starts_with_digit(name)));
        Ok(Self {
            lines,
            has_numeric_header,
            splitter: CellSplitter::new(dialect.separator),
            options: options.clone(),
            limits,
            width,
            named_width: last_named.map_or(0, |index| index + 1),
            anomalies: Anomalies::default(),
            dialect,
        })
    }

    /// The column names, some of which may be empty. The list is empty if there is no header.
    pub fn header(&self) -> &[String] {
        self.dialect.header.as_deref().unwrap_or_default()
    }

    /// The line number of the header.
    pub fn header_line(&self) -> u64 {
        self.dialect.title_line_count as u64 + 1
    }

    /// The cell of the first unit row in `column`.
    pub fn unit(&self, column: usize) -> Option<&str> {
        self.dialect.unit_rows.first()?.get(column).map(String::as_str)
    }

    /// Returns the first column called `name`, ignoring case.
    pub fn find_column(&self, name: &str) -> Option<usize> {
        let name = name.trim().to_lowercase();
        self.header().iter().position(|column| column.to_lowercase() == name)
    }

    /// Resolves the values of `option`. Each is one column name, or several separated by commas.
    pub fn resolve_columns(
        &self,
        option: &'static str,
        lists: &[String],
    ) -> Result<Vec<usize>, Error> {
        let names = lists.iter().flat_map(|list| match self.find_column(list) {
            Some(_) => vec![list.as_str()],
            None => list.split(',').collect(),
        });
        let resolve = |name: &str| {
            self.find_column(name).ok_or_else(|| {
                let (name, columns) = (name.into(), self.format_columns());
                ErrorKind::NoSuchColumn { option, name, columns }.on_line(self.header_line())
            })
        };
        names.map(resolve).collect()
    }

    /// Lists the column names for an error message.
    pub fn format_columns(&self) -> String {
        format_list(self.header().iter().filter(|name| !name.is_empty()), 24)
    }

    /// Returns a parser for one numeric column of this file.
    pub fn build_value_parser(&self) -> ValueParser {
        let words = self.options.words.iter().map(|word| (word.text.clone(), word.number));
        ValueParser::new(self.dialect.notation, &self.options.missing, words)
    }

    /// Calls `visit` on the upcoming rows without consuming them, until it breaks, a row is
    /// invalid, or the look-ahead limit is reached.
    pub fn peek(&mut self, mut visit: impl FnMut(&Record) -> ControlFlow<()>) -> Result<(), Error> {
        let anomalies = self.anomalies;
        self.lines.begin_lookahead();
        let result = loop {
            match self.next_record() {
                Ok(Some(record)) if visit(&record).is_continue() => {}
                // Any other error recurs when the row is read.
                Err(error) if matches!(*error.kind, ErrorKind::Io(_)) => break Err(error),
                _ => break Ok(()),
            }
        };
        self.lines.end_lookahead();
        self.anomalies = anomalies;
        result
    }

    /// Calls `visit` on each remaining row. If it fails on a last line that has no line ending,
    /// that line was truncated, and is left out.
    #[inline]
    pub fn for_each(
        &mut self,
        mut visit: impl FnMut(&Record) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut is_first = true;
        while let Some(record) = self.next_record()? {
            match visit(&record) {
                Err(error) if !record.is_terminated && !is_first && error.is_in_cell() => {
                    let line = record.line;
                    self.anomalies.truncated.add(line);
                    self.anomalies.unterminated = RowCounter::default();
                }
                result => result?,
            }
            is_first = false;
        }
        Ok(())
    }

    /// Returns the next row of data.
    #[inline]
    pub fn next_record(&mut self) -> Result<Option<Record<'_>>, Error> {
        loop {
            self.lines.discard_consumed();
            let Some(mut row) = self.lines.next_line()? else { return Ok(None) };
            let line = self.lines.line_number();
            let text = &self.lines.text()[row.range.clone()];
            if dialect::is_comment(text) {
                continue;
            }
            if self.lines.is_plain(&row) {
                self.splitter.split_plain(text);
            } else {
                row = self.split_irregular(row)?;
            }
            if self.is_regular(&row) || self.accept_row(&row, line)? {
                let cells = self.splitter.cells(&self.lines.text()[row.range]);
                let (header, is_terminated) = (self.header(), row.is_terminated);
                return Ok(Some(Record { cells, header, line, is_terminated }));
            }
        }
    }

    /// Splits a row that contains NUL bytes or quotes, and returns its extent.
    fn split_irregular(&mut self, mut row: Line) -> Result<Line, Error> {
        let line = self.lines.line_number();
        row.range = self.skip_truncated_text(row.range);
        let separator = char::from(self.dialect.separator.byte());
        while !self.splitter.split_quoted(&self.lines.text()[row.range.clone()])
            && row.is_terminated
        {
            // A quoted cell may contain line breaks, but not entire rows.
            let next = self.lines.next_line()?.filter(|next| {
                let text = &self.lines.text()[next.range.clone()];
                text.contains('"') || Some(text.split(separator).count()) != self.width
            });
            let next = next.filter(|_| self.lines.line_number() - line < PREVIEW_LINES as u64);
            let next = next.ok_or_else(|| ErrorKind::UnclosedQuote.on_line(line))?;
            row = Line { range: row.range.start..next.range.end, ..next };
            if row.range.len() > self.limits.max_bytes {
                return Err(ErrorKind::RowTooLong(self.limits.max_bytes).on_line(line));
            }
        }
        Ok(row)
    }

    /// After a power failure, a log has a partial row, then NUL bytes, then the next row. Returns
    /// the range of that next row. NUL bytes at the end of a cell are only padding.
    fn skip_truncated_text(&mut self, range: Range<usize>) -> Range<usize> {
        let bytes = &self.lines.text().as_bytes()[range.clone()];
        let separator = self.dialect.separator.byte();
        let is_restart =
            |&[byte, next]: &[u8; 2]| byte == 0 && ![0, b'"', separator].contains(&next);
        let Some(index) = bytes.array_windows().rposition(is_restart) else { return range };
        self.anomalies.truncated.add(self.lines.line_number());
        range.start + index + 1..range.end
    }

    /// The fast path of `accept_row`: a complete row that cannot be empty or a repeated header.
    #[inline(always)]
    fn is_regular(&self, row: &Line) -> bool {
        let text = &self.lines.text()[row.range.clone()];
        row.is_terminated
            && Some(self.splitter.cells(text).len()) == self.width
            && starts_with_digit(text)
            && !self.has_numeric_header
    }

    /// Returns whether the row that was just split is data, or an error if its width is wrong.
    fn accept_row(&mut self, row: &Line, line: u64) -> Result<bool, Error> {
        let text = &self.lines.text()[row.range.clone()];
        let cells = self.splitter.cells(text);
        let Some(last_filled) = cells.iter().rposition(|cell| !cell.is_empty()) else {
            return Ok(false);
        };
        // Concatenated logs repeat the header and the unit rows.
        let is_equal = |names: &Vec<String>| {
            names.get(last_filled).is_some_and(|name| name == cells.get(last_filled))
                && cells.iter().eq(names)
        };
        if self.dialect.header.iter().chain(&self.dialect.unit_rows).any(is_equal)
            && !self.dialect.has_numbered_first_row
        {
            return Ok(false);
        }
        let expected = *self.width.get_or_insert(cells.len().min(self.limits.max_columns));
        let has_header = self.dialect.header.is_some();
        let min_width = if has_header { self.named_width } else { expected };
        let (found, is_too_wide) = (cells.len(), last_filled >= expected);
        let anomalies = &mut self.anomalies;
        let (counter, is_accepted) = match self.options.ragged_rows {
            _ if !is_too_wide && found >= min_width && row.is_terminated => return Ok(true),
            _ if !is_too_wide && found >= min_width => (&mut anomalies.unterminated, true),
            _ if !is_too_wide && (!row.is_terminated || text.ends_with('\0')) => {
                (&mut anomalies.truncated, false)
            }
            Some(RaggedRows::Skip) => (&mut anomalies.skipped, false),
            Some(RaggedRows::Pad) if !is_too_wide => (&mut anomalies.padded, true),
            None if has_header && found > 1 && found + 1 == min_width => {
                (&mut anomalies.padded, true)
            }
            _ => return Err(ErrorKind::RowWidth { found, expected }.on_line(line)),
        };
        counter.add(line);
        Ok(is_accepted)
    }

    /// Reports what was skipped or assumed so far.
    pub fn list_notes(&self) -> Vec<Note> {
        let (dialect, anomalies, first_line) = (&self.dialect, self.anomalies, self.header_line());
        let unit_lines = (1..=dialect.unit_rows.len() as u64).map(|offset| first_line + offset);
        let undecodable =
            self.header().iter().find(|name| name.contains(char::REPLACEMENT_CHARACTER));
        let numbered_row = match dialect.header {
            Some(_) => format!("line {first_line} is a header; if it is data, pass --header none"),
            None => {
                format!("line {first_line} is data; if it is a header, pass --header {first_line}")
            }
        };
        let notes = [
            (first_line > 1).then(|| format!("the text above line {first_line}")).map(Note::LeftOut),
            anomalies.truncated.describe("an unfinished row, or NUL bytes before a row").map(Note::LeftOut),
            anomalies.skipped.describe("the wrong number of cells").map(Note::LeftOut),
            anomalies
                .padded
                .describe("the row is short, so its last cell is empty; to omit it, pass --ragged-rows skip")
                .map(Note::Assumed),
            dialect.has_numbered_first_row.then_some(numbered_row).map(Note::Assumed),
            anomalies
                .unterminated
                .describe("the last line has no line ending, so its last value may be cut short")
                .map(Note::Warning),
            undecodable.map(|name| {
                Note::Warning(format!("`{name}` is not valid UTF-8; pass --encoding, such as windows-1252"))
            }),
        ];
        let units = unit_lines.map(|line| Note::LeftOut(format!("the units on line {line}")));
        units.chain(notes.into_iter().flatten()).collect()
    }
}

#[inline]
fn starts_with_digit(text: &str) -> bool {
    text.as_bytes().first().is_some_and(u8::is_ascii_digit)
}

/// One row of data. Columns count from 0.
pub(crate) struct Record<'a> {
    cells: Cells<'a>,
    header: &'a [String],
    /// The number of the row's first line, from 1.
    pub line: u64,
    is_terminated: bool,
}

impl<'a> Record<'a> {
    pub fn cell_count(&self) -> usize {
        self.cells.len()
    }

    /// The cell in `column`, without padding or quotes.
    #[inline(always)]
    pub fn text(&self, column: usize) -> &'a str {
        self.cells.get(column)
    }

    /// The cell in `column`, with any padding. This is faster than [`text`](Self::text).
    #[inline(always)]
    pub fn untrimmed_text(&self, column: usize) -> &'a str {
        self.cells.get_untrimmed(column)
    }

    /// Parses the cell in `column` with that column's `parser`.
    #[inline(always)]
    pub fn parse_value(&self, column: usize, parser: &mut ValueParser) -> Result<Value, Error> {
        parser.parse(self.text(column)).map_err(|error| self.build_error(column, error))
    }

    /// Returns an error that is located at the cell in `column`.
    #[cold]
    pub fn build_error(&self, column: usize, kind: impl Into<ErrorKind>) -> Error {
        let name = self.header.get(column).filter(|name| !name.is_empty()).cloned();
        kind.into().on_line(self.line).in_column(&name.unwrap_or_else(|| (column + 1).to_string()))
    }
}
