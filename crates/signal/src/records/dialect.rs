//! Detects a file's separator, header, unit rows and decimal mark from its first lines.

use std::cmp::Reverse;

use super::cells::{CellSplitter, Separator};
use crate::class::strip_formula_guard;
use crate::number::{DecimalMark, Notation, NumberError};
use crate::options::{HeaderLine, TextOptions};
use crate::time::{TimeError, TimeFormat};
use crate::value::{ValueParser, split_unit};

/// In order of preference: a comma may be a decimal mark, but a tab is always a separator.
const SEPARATORS: [u8; 4] = *b"\t;|,";
/// R numbers rows from 1. A first column of larger numbers is more likely a time.
const MAX_ROW_NAME: u32 = 10_000_000;
const MAX_UNIT_ROWS: usize = 3;
/// The prefixes of metadata lines that are as wide as the data: InfluxDB's and Campbell's.
const METADATA_PREFIXES: [&str; 5] = ["#group,", "#datatype,", "#default,", "TOA5,", "\"TOA5\","];

type Row = Vec<String>;

pub(super) struct Dialect {
    pub separator: Separator,
    pub notation: Notation,
    /// The number of lines above the header, or above the first row if there is no header.
    pub title_line_count: usize,
    pub header: Option<Row>,
    /// The rows between the header and the data.
    pub unit_rows: Vec<Row>,
    /// Whether the first row is `0,1,2,...`, which is both valid data and pandas' default header.
    pub has_numbered_first_row: bool,
}

impl Dialect {
    pub fn detect(lines: &[String], is_header_required: bool, options: &TextOptions) -> Self {
        let header_index = match options.header {
            Some(HeaderLine::Number(number)) => Some((number - 1).min(lines.len())),
            _ => None,
        };
        let separator = match options.separator {
            Some(separator) if separator != b' ' => Separator::Byte(separator),
            _ => detect_separator(&lines[header_index.unwrap_or(0)..]),
        };
        let mut splitter = CellSplitter::new(separator);
        let rows = Vec::from_iter(lines.iter().map(|line| match is_comment(line) {
            true => Row::new(),
            false => split_row(&mut splitter, line),
        }));
        // NumPy writes its header as a comment.
        let mut split_header = |index: usize| {
            split_row(&mut splitter, lines[index].strip_prefix("# ").unwrap_or(&lines[index]))
        };
        let first_data_index = rows.iter().position(|row| is_data_row(row)).unwrap_or(0);
        let header_index = match options.header {
            Some(_) => header_index.filter(|&index| index < lines.len()),
            None => find_header(&rows).or_else(|| {
                let width = compute_typical_width(&rows)?;
                let above = first_data_index.checked_sub(1);
                let commented = above.filter(|&index| split_header(index).len() == width);
                let commented = commented.filter(|&index| is_text_row(&split_header(index)));
                let is_full = |row: &Row| count_filled(row) + 1 >= width && row.len() >= width;
                let is_expected =
                    is_header_required || has_pandas_header(&rows[first_data_index..]);
                commented.or(rows.iter().position(is_full).filter(|_| is_expected))
            }),
        };
        let below = &rows[header_index.map_or(first_data_index, |index| index + 1)..];
        let (unit_rows, body) = below.split_at(header_index.map_or(0, |_| count_unit_rows(below)));
        let cells = body.iter().flatten().map(|cell| split_unit(cell).0);
        let notation = match options.decimal.or_else(|| DecimalMark::detect(cells)) {
            Some(mark) => Notation::Known(mark),
            None if separator == Separator::Byte(b';') => Notation::Unknown,
            None => Notation::LikelyPoint,
        };
        Self {
            separator,
            notation,
            title_line_count: header_index.unwrap_or(first_data_index),
            header: header_index.map(|index| normalize_header(split_header(index), body)),
            unit_rows: unit_rows.to_vec(),
            has_numbered_first_row: options.header.is_none()
                && rows.get(first_data_index).is_some_and(|row| is_numbered(row))
                && header_index.is_none_or(|index| index == first_data_index),
        }
    }
}

/// Whether `line` is a comment or metadata. `#,x,y` is not: `#` is a common name of a row number.
#[inline]
pub(super) fn is_comment(line: &str) -> bool {
    line.starts_with(['#', 'T', '"'])
        && (line.starts_with("# ")
            || line.starts_with('#') && !line.contains(SEPARATORS.map(char::from))
            || METADATA_PREFIXES.iter().any(|prefix| line.starts_with(prefix)))
}

/// Whether `line` is enough to detect the dialect of a file whose header is optional.
pub(super) fn is_conclusive(line: &str) -> bool {
    let separator = detect_separator(&[line.to_owned()]);
    let row = split_row(&mut CellSplitter::new(separator), line);
    let is_title =
        row.len() > 1 && separator.byte() == b' ' && !row.iter().all(|cell| is_value(cell));
    !is_comment(line) && is_data_row(&row) && !is_title && !(row.len() > 2 && is_numbered(&row))
}

/// Whether `cell` is a number or a time.
fn is_numeric(cell: &str) -> bool {
    let number = || Notation::Unknown.parse(split_unit(cell).0);
    let time = || TimeFormat::default().parse_any(cell);
    cell.contains(char::is_numeric)
        && (!matches!(number(), Err(NumberError::Malformed(_)))
            || !matches!(time(), Err(TimeError::Malformed(_))))
}

/// Whether `cell` is valid in a numeric column. Some such words, like `NO`, are also column names.
fn is_value(cell: &str) -> bool {
    is_numeric(cell) || ValueParser::default().parse(cell).is_ok()
}

fn is_text_row(row: &[String]) -> bool {
    !row.iter().any(|cell| is_numeric(cell)) && !row.iter().all(|cell| is_value(cell))
}

fn is_data_row(row: &[String]) -> bool {
    count_filled(row) > 0 && !is_text_row(row)
}

fn count_filled(row: &[String]) -> usize {
    row.iter().filter(|cell| !cell.is_empty()).count()
}

fn is_numbered(row: &[String]) -> bool {
    let names = row.strip_prefix(&[String::new()]).unwrap_or(row);
    names.len() > 1 && names.iter().enumerate().all(|(index, name)| *name == index.to_string())
}

/// Whether `rows` start with `0,1,2,...`, which differs in format from the row below it.
fn has_pandas_header(rows: &[Row]) -> bool {
    let [first, second, ..] = rows else { return false };
    is_numbered(first) && (first[0].is_empty() || second.iter().any(|cell| cell.contains('.')))
}

fn split_row(splitter: &mut CellSplitter, line: &str) -> Row {
    splitter.split_quoted(line);
    splitter.cells(line).iter().map(str::to_owned).collect()
}

/// Returns the separator that splits the most lines. Spaces count only if no other splits any.
fn detect_separator(lines: &[String]) -> Separator {
    let lines =
        Vec::from_iter(lines.iter().filter(|line| !line.trim().is_empty() && !is_comment(line)));
    let list_widths = |separator| {
        let mut splitter = CellSplitter::new(separator);
        Vec::from_iter(lines.iter().map(|line| split_row(&mut splitter, line).len()))
    };
    let count_split_lines =
        |separator| list_widths(separator).into_iter().filter(|&width| width > 1).count();
    let is_uniform = |separator| list_widths(separator).array_windows().all(|[a, b]| a == b);
    let candidates = SEPARATORS.map(Separator::Byte).into_iter();
    let best = candidates.min_by_key(|&separator| Reverse(count_split_lines(separator)));
    let has_spaces = lines.last().is_some_and(|line| line.trim().contains(' '));
    match best.filter(|&separator| count_split_lines(separator) > 0) {
        // A comma in the title of a space-separated file is not a separator.
        Some(separator) if !has_spaces || 4 * count_split_lines(separator) > lines.len() => {
            separator
        }
        Some(separator) if list_widths(separator).last() > Some(&1) => separator,
        _ if !has_spaces => Separator::Byte(b','),
        // Two adjacent spaces enclose an empty cell if only that gives all rows the same width.
        _ if is_uniform(Separator::Byte(b' ')) && !is_uniform(Separator::Spaces) => {
            Separator::Byte(b' ')
        }
        _ => Separator::Spaces,
    }
}

/// Returns the median number of filled cells in the data rows, or in all rows if none is data.
fn compute_typical_width(rows: &[Row]) -> Option<usize> {
    let has_data = rows.iter().any(|row| is_data_row(row));
    let rows = rows.iter().filter(|row| !has_data || is_data_row(row));
    let mut widths = Vec::from_iter(rows.map(|row| count_filled(row)).filter(|&width| width > 0));
    widths.sort_unstable();
    widths.get(widths.len() / 2).copied()
}

/// Returns the index of the first of the fullest text rows. Titles have fewer cells.
fn find_header(rows: &[Row]) -> Option<usize> {
    let width = compute_typical_width(rows)?;
    // R and pandas leave the column of row names unnamed.
    let min_width = if width > 2 { width - 1 } else { width };
    let is_candidate = |row: &Row| count_filled(row) >= min_width && is_text_row(row);
    let candidates = (0..rows.len()).filter(|&index| is_candidate(&rows[index]));
    candidates.min_by_key(|&index| Reverse(count_filled(&rows[index])))
}

/// Counts the rows such as `s,°C,%` at the start of `rows`. A unit row has no numbers, has a word
/// above a numeric column, and has no word that recurs in its column, as a class would.
fn count_unit_rows(rows: &[Row]) -> usize {
    // A dash stands for no unit.
    let is_dashes =
        |row: &Row| count_filled(row) > 0 && row.iter().all(|cell| cell.is_empty() || cell == "-");
    let is_candidate = |row: &&Row| is_text_row(row) || is_dashes(row);
    let text_row_count = rows.iter().take(MAX_UNIT_ROWS).take_while(is_candidate).count();
    let (candidates, body) = rows.split_at(text_row_count);
    let list_column = |index| body.iter().filter_map(move |row: &Row| row.get(index));
    let is_unit_row = |row: &&Row| {
        let words = || row.iter().enumerate().filter(|(_, cell)| !is_value(cell));
        words().any(|(index, _)| list_column(index).any(|cell| is_numeric(cell)))
            && words().all(|(index, word)| list_column(index).all(|cell| cell != word))
    };
    candidates.iter().take_while(|row| is_dashes(row) || is_unit_row(row)).count()
}

fn normalize_header(header: Row, body: &[Row]) -> Row {
    let normalize =
        |name: &String| Vec::from_iter(strip_formula_guard(name).split_whitespace()).join(" ");
    let mut names = Vec::from_iter(header.iter().map(normalize));
    if let Some(first) = names.first_mut().filter(|first| first.len() > 1) {
        *first = first.trim_start_matches('#').to_owned();
    }
    if has_row_names(names.len(), body) {
        names.insert(0, String::new());
    }
    names
}

/// R's `write.table` numbers the rows, and omits that column from the header.
fn has_row_names(name_count: usize, body: &[Row]) -> bool {
    let rows = || body.iter().filter(|row| count_filled(row) > 0);
    let parse_row_name = |row: &Row| {
        let number = row[0].parse::<u32>().ok();
        number.filter(|number| row.len() == name_count + 1 && (1..MAX_ROW_NAME).contains(number))
    };
    let numbers: Option<Vec<_>> = rows().map(parse_row_name).collect();
    numbers.is_some_and(|numbers| numbers.is_sorted_by(|a, b| a < b))
        && rows().any(|row| !row[name_count].is_empty())
}
