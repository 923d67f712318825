//! Reads columns of text, such as a list of names.

use std::path::Path;

use crate::error::{Error, ErrorKind};
use crate::input;
use crate::limits::MAX_ROWS;
use crate::records::RecordReader;

/// The number of lines in which the header is searched.
const MAX_HEADER_LINE: usize = 16;

/// One row of [`read_text_columns`].
#[derive(Debug, PartialEq, Eq)]
pub struct TextRow<const N: usize> {
    /// The line number, from 1.
    pub line: u64,
    /// The trimmed cells. A column that the file lacks is empty.
    pub cells: [String; N],
}

/// Reads the columns `names` of the table at `path`, ignoring the case of their names. Only the
/// first is required. `option` is the command-line option that named the file, for errors.
pub fn read_text_columns<const N: usize>(
    path: &Path,
    option: &'static str,
    names: [&str; N],
) -> Result<Vec<TextRow<N>>, Error> {
    let open_at = |line| RecordReader::with_text_cells(input::open(path)?, line);
    let read = || {
        // No cell type distinguishes the header of a table of text, so it is found by its name.
        let mut readers = (1..=MAX_HEADER_LINE).filter_map(|line| open_at(line).ok());
        let found = readers.find(|reader| reader.find_column(names[0]).is_some());
        let mut reader = found.map_or_else(|| open_at(1), Ok)?;
        reader.resolve_columns(option, &[names[0].to_owned()])?;
        let (columns, mut rows) = (names.map(|name| reader.find_column(name)), Vec::new());
        reader.for_each(|record| {
            let cells = columns.map(|column| column.map_or("", |index| record.text(index)).into());
            rows.push(TextRow { line: record.line, cells });
            if rows.len() > MAX_ROWS { Err(ErrorKind::TooLarge.into()) } else { Ok(()) }
        })?;
        if rows.is_empty() { Err(ErrorKind::NoRows.into()) } else { Ok(rows) }
    };
    read().map_err(|error: Error| error.in_file(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_above_a_numeric_cell_are_data() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "Boards\n\nFleet;NAME\npress;bearing\npress;motor\npress;007\n")
            .unwrap();
        let rows = read_text_columns(file.path(), "--file", ["name", "fleet", "room"]).unwrap();
        let cells = Vec::from_iter(rows.into_iter().map(|row| row.cells.join(" ")));
        assert_eq!(cells, ["bearing press ", "motor press ", "007 press "]);
    }
}
