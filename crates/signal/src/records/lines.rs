//! Decodes bytes to text and splits it into lines, with a bounded look-ahead.

use std::io::{self, Read};
use std::ops::Range;

use encoding_rs::{Decoder, Encoding};

use crate::error::{Error, ErrorKind};

const READ_BYTES: usize = 1 << 16;
/// A look-ahead reaches the end of the input after this much text.
const MAX_LOOKAHEAD_BYTES: usize = 32 << 20;

/// Reads lines that end in LF, CRLF or CR. It blocks only until the current line is complete.
pub(super) struct LineReader<R> {
    input: R,
    max_line_bytes: usize,
    decoder: Decoder,
    bytes: Vec<u8>,
    /// Decoded text. Line ranges index it, and are valid until the next `discard_consumed`.
    text: String,
    /// From this offset on, `text` contains no quote and no NUL.
    plain_start: usize,
    cursor: Cursor,
    /// The position that `end_lookahead` returns to.
    checkpoint: Option<Cursor>,
    is_input_exhausted: bool,
}

#[derive(Clone, Copy, Default)]
struct Cursor {
    offset: usize,
    line_number: u64,
    follows_carriage_return: bool,
}

pub(super) struct Line {
    /// The text, without the line ending.
    pub range: Range<usize>,
    /// False only for a last line with no line ending.
    pub is_terminated: bool,
}

impl<R: Read> LineReader<R> {
    /// A byte-order mark overrides `encoding`. Invalid bytes decode to U+FFFD.
    pub fn new(input: R, encoding: &'static Encoding, max_line_bytes: usize) -> Self {
        Self {
            input,
            max_line_bytes,
            decoder: encoding.new_decoder(),
            bytes: vec![0; READ_BYTES],
            text: String::new(),
            plain_start: 0,
            cursor: Cursor::default(),
            checkpoint: None,
            is_input_exhausted: false,
        }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The number of the most recent line, from 1.
    pub fn line_number(&self) -> u64 {
        self.cursor.line_number
    }

    /// Whether `line` contains no quote and no NUL.
    #[inline]
    pub fn is_plain(&self, line: &Line) -> bool {
        let bytes = &self.text.as_bytes()[line.range.clone()];
        line.range.start >= self.plain_start || memchr::memchr2(b'"', b'\0', bytes).is_none()
    }

    pub fn begin_lookahead(&mut self) {
        self.checkpoint = Some(self.cursor);
    }

    pub fn end_lookahead(&mut self) {
        self.cursor = self.checkpoint.take().unwrap_or(self.cursor);
    }

    /// Frees the text of the lines that were read, except during a look-ahead.
    #[inline]
    pub fn discard_consumed(&mut self) {
        // Waiting until half is consumed makes the cost of moving the rest linear in total.
        if self.cursor.offset >= READ_BYTES.max(self.text.len() / 2) && self.checkpoint.is_none() {
            self.plain_start = self.plain_start.saturating_sub(self.cursor.offset);
            self.text.drain(..std::mem::take(&mut self.cursor.offset));
        }
    }

    #[inline]
    pub fn next_line(&mut self) -> Result<Option<Line>, Error> {
        let cursor = self.cursor;
        if self.checkpoint.is_some_and(|start| cursor.offset - start.offset > MAX_LOOKAHEAD_BYTES) {
            return Ok(None);
        }
        let (mut start, mut search_start) = (cursor.offset, cursor.offset);
        let line = loop {
            let bytes = self.text.as_bytes();
            let ending = memchr::memchr2(b'\n', b'\r', &bytes[search_start..]);
            let end = ending.map_or(bytes.len(), |index| search_start + index);
            match ending {
                _ if end - start > self.max_line_bytes => {
                    let error = ErrorKind::RowTooLong(self.max_line_bytes);
                    return Err(error.on_line(cursor.line_number + 1));
                }
                Some(_)
                    if end == cursor.offset
                        && cursor.follows_carriage_return
                        && bytes[end] == b'\n' =>
                {
                    (start, search_start) = (end + 1, end + 1);
                }
                Some(_) => break Line { range: start..end, is_terminated: true },
                None if !self.is_input_exhausted => {
                    search_start = end;
                    self.decode_more()?;
                }
                None if start == end => return Ok(None),
                None => break Line { range: start..end, is_terminated: false },
            }
        };
        self.cursor = Cursor {
            offset: line.range.end + usize::from(line.is_terminated),
            line_number: cursor.line_number + 1,
            follows_carriage_return: self.text.as_bytes().get(line.range.end) == Some(&b'\r'),
        };
        Ok(Some(line))
    }

    fn decode_more(&mut self) -> io::Result<()> {
        let byte_count = match self.input.read(&mut self.bytes) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(()),
            result => result?,
        };
        self.is_input_exhausted = byte_count == 0;
        let start = self.text.len();
        // With this capacity, the decoder always consumes all of its input.
        self.text.reserve(self.decoder.max_utf8_buffer_length(byte_count).unwrap_or(0));
        _ = self.decoder.decode_to_string(
            &self.bytes[..byte_count],
            &mut self.text,
            byte_count == 0,
        );
        if let Some(index) = memchr::memrchr2(b'"', b'\0', &self.text.as_bytes()[start..]) {
            self.plain_start = start + index + 1;
        }
        Ok(())
    }
}
