//! Splits the text of one row into cells.

use std::ops::Range;

use csv_core::{ReadFieldResult, Reader, ReaderBuilder, Terminator};

const BLOCK_BYTES: usize = u64::BITS as usize;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Separator {
    Byte(u8),
    /// Any run of spaces, as in a file with aligned columns.
    Spaces,
}

impl Separator {
    pub fn byte(self) -> u8 {
        if let Self::Byte(byte) = self { byte } else { b' ' }
    }
}

/// The cells of the most recently split row.
pub(super) struct CellSplitter {
    separator: Separator,
    /// Handles rows that contain quotes. It is several times slower than splitting in place.
    quote_parser: Reader,
    /// The unquoted cells, if the row contained quotes.
    unquoted: Option<String>,
    /// Each cell's range in `unquoted`, or else in the row.
    ranges: Vec<Range<usize>>,
}

impl CellSplitter {
    pub fn new(separator: Separator) -> Self {
        // 0xFF cannot occur in UTF-8, so the parser never finds the end of a record.
        let quote_parser = ReaderBuilder::new()
            .delimiter(separator.byte())
            .terminator(Terminator::Any(0xff))
            .build();
        Self { separator, quote_parser, unquoted: None, ranges: Vec::new() }
    }

    /// Returns the cells of the row that was last split, which must be `row`.
    #[inline]
    pub fn cells<'a>(&'a self, row: &'a str) -> Cells<'a> {
        Cells { text: self.unquoted.as_deref().unwrap_or(row), ranges: &self.ranges }
    }

    /// Splits a `row` that contains no quotes.
    #[inline]
    pub fn split_plain(&mut self, row: &str) {
        self.ranges.clear();
        self.unquoted = None;
        let mut start = 0;
        for block_start in (0..row.len()).step_by(BLOCK_BYTES) {
            let mut matches = find_in_block(row.as_bytes(), block_start, self.separator.byte());
            while matches != 0 {
                let end = block_start + matches.trailing_zeros() as usize;
                self.ranges.push(start..end);
                (start, matches) = (end + 1, matches & (matches - 1));
            }
        }
        self.ranges.push(start..row.len());
        if self.separator == Separator::Spaces {
            self.ranges.retain(|range| !range.is_empty());
        }
    }

    /// Splits any `row`. Returns false if it ends inside a quoted cell.
    pub fn split_quoted(&mut self, row: &str) -> bool {
        self.ranges.clear();
        self.quote_parser.reset();
        // The appended separator ends the last cell, unless that cell has an open quote.
        let terminated = [row.as_bytes(), &[self.separator.byte()]].concat();
        let (mut input, mut output, mut start) = (&terminated[..], vec![0; terminated.len()], 0);
        let mut is_closed = true;
        while !input.is_empty() {
            let (result, read, written) = self.quote_parser.read_field(input, &mut output[start..]);
            is_closed = matches!(result, ReadFieldResult::Field { .. });
            if self.separator != Separator::Spaces || read > 1 {
                self.ranges.push(start..start + written);
            }
            (input, start) = (&input[read..], start + written);
        }
        output.truncate(start);
        self.unquoted = Some(String::from_utf8_lossy_owned(output));
        is_closed
    }
}

/// Returns one bit for each `needle`, which is not NUL, in the block of `bytes` at `start`.
///
/// It compares eight bytes at a time. Cells are too short to amortise a call of `memchr`.
#[inline]
fn find_in_block(bytes: &[u8], start: usize, needle: u8) -> u64 {
    const LOW_BITS: u64 = u64::from_ne_bytes([0x7f; 8]);
    /// Multiplying by this moves the lowest bit of each byte into the top byte.
    const GATHER: u64 = 0x0102_0408_1020_4080;
    let mut matches = 0;
    for offset in (start..bytes.len().min(start + BLOCK_BYTES)).step_by(8) {
        let word = match (bytes[offset..].first_chunk(), bytes.last_chunk()) {
            (Some(&word), _) => u64::from_le_bytes(word),
            (None, Some(&last)) => u64::from_le_bytes(last) >> (8 * (offset + 8 - bytes.len())),
            (None, None) => bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)),
        };
        let difference = word ^ u64::from_ne_bytes([needle; 8]);
        let is_equal = !(((difference & LOW_BITS) + LOW_BITS) | difference | LOW_BITS);
        matches |= ((is_equal >> 7).wrapping_mul(GATHER) >> 56) << (offset - start);
    }
    matches
}

#[derive(Clone, Copy)]
pub(super) struct Cells<'a> {
    text: &'a str,
    ranges: &'a [Range<usize>],
}

impl<'a> Cells<'a> {
    pub fn len(self) -> usize {
        self.ranges.len()
    }

    /// Returns the cell at `index`, or an empty string if there is no such cell.
    #[inline(always)]
    pub fn get_untrimmed(self, index: usize) -> &'a str {
        self.ranges.get(index).map_or("", |range| &self.text[range.clone()])
    }

    /// Returns the cell at `index` without padding, or an empty string if there is no such cell.
    #[inline(always)]
    pub fn get(self, index: usize) -> &'a str {
        let cell = self.get_untrimmed(index);
        let is_content = |byte: &u8| (b'#'..=b'~').contains(byte);
        let bytes = cell.as_bytes();
        let is_trimmed =
            bytes.first().is_none_or(is_content) && bytes.last().is_none_or(is_content);
        if is_trimmed { cell } else { trim_cell(cell) }
    }

    pub fn iter(self) -> impl DoubleEndedIterator<Item = &'a str> + ExactSizeIterator {
        (0..self.len()).map(move |index| self.get(index))
    }
}

#[cold]
fn trim_cell(cell: &str) -> &str {
    let cell = cell.trim_matches(|c: char| c.is_whitespace() || "\0\u{1a}\u{feff}".contains(c));
    // The parser keeps the quotes of a cell that has a space before them.
    cell.strip_circumfix('"', '"').map_or(cell, str::trim)
}
