//! Parses the rows of each input file into series.

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::buffer::{MemoryUsage, RowError, RowInfo};
use super::clock::ClockCorrector;
use super::layout::{AssignedColumn, FileLayout};
use super::schema::{Role, Schema};
use super::series::Series;
use crate::class::ClassInterner;
use crate::error::{Error, ErrorKind};
use crate::input::{get_file_name, get_stem};
use crate::limits::MAX_COLUMNS;
use crate::options::TableOptions;
use crate::records::{Record, RecordReader};
use crate::summary::{Note, TableSummary, format_list};
use crate::table::Split;
use crate::target::parse_target;
use crate::value::{Value, ValueParser};

/// With `--period`, buffered rows are aggregated each time that they grow by this many values,
/// counting each row's time and location as two. A smaller recording may be in any order.
const STREAM_BLOCK_VALUES: usize = 1 << 22;
/// The step between the rows of a table that has no times.
const UNTIMED_STEP_NANOS: i64 = 1_000_000_000;

pub(super) struct Loader<'a> {
    pub options: &'a TableOptions,
    pub schema: Schema<'a>,
    pub classes: ClassInterner,
    pub series: Vec<Series>,
    /// The index in `series` by roles, so that files with the same columns continue one series.
    series_indexes: HashMap<Vec<Role>, usize>,
    pub usage: MemoryUsage,
    unstreamed_value_count: usize,
    pub files: Vec<LoadedFile>,
    has_several_files: bool,
    pub row_count: u64,
    /// Whether any file is a long table of single readings, which records only changes.
    pub is_event_log: bool,
    pub summary: TableSummary,
    pub notes: Vec<Note>,
}

pub(super) struct LoadedFile {
    pub path: Option<PathBuf>,
    pub time_column: Option<String>,
    pub key_hint: Option<String>,
}

/// How to read the rows of one key, or all rows of a wide table.
struct RowParser {
    series: usize,
    cells: Vec<(AssignedColumn, ValueParser)>,
}

impl<'a> Loader<'a> {
    pub fn new(options: &'a TableOptions, has_several_files: bool) -> Self {
        Self {
            options,
            schema: Schema::new(options),
            classes: ClassInterner::new(&options.text.missing),
            series: Vec::new(),
            series_indexes: HashMap::new(),
            usage: MemoryUsage::default(),
            unstreamed_value_count: 0,
            files: Vec::new(),
            has_several_files,
            row_count: 0,
            is_event_log: false,
            summary: TableSummary::default(),
            notes: Vec::new(),
        }
    }

    pub fn load_file(&mut self, input: impl Read, path: Option<&Path>) -> Result<(), Error> {
        let name = path.filter(|_| self.has_several_files).map(get_file_name);
        let mut reader = match (RecordReader::with_header(input, &self.options.text), &name) {
            (Err(error), Some(name)) if matches!(*error.kind, ErrorKind::NoRows) => {
                self.notes.push(Note::LeftOut(format!("{name} (empty)")));
                return Ok(());
            }
            (result, _) => result?,
        };
        let header_line = Some(reader.header_line());
        let in_header = |error: Error| Error { line: error.line.or(header_line), ..error };
        let stem = path.filter(|_| self.has_several_files).map(get_stem);
        let mut layout = FileLayout::detect(&mut reader, stem, self.options, &mut self.schema)
            .map_err(in_header)?;
        let time_column = layout.time.as_ref().map(|time| time.name.clone());
        self.summary.add_entry("time", time_column.clone().unwrap_or("none; see --time".into()));
        if self.options.period.is_some() && time_column.is_none() {
            return Err(ErrorKind::NoTime("--period").into());
        }
        self.files.push(LoadedFile {
            path: path.map(Path::to_owned),
            time_column,
            key_hint: layout.key_hint.clone(),
        });
        self.is_event_log |= layout.value_column.is_some();

        let template = reader.build_value_parser();
        let mut parsers = Vec::new();
        if layout.key_columns.is_empty() {
            let columns = layout.assign_columns("", &mut self.schema).map_err(in_header)?;
            parsers.push(self.build_row_parser(
                columns,
                name.clone().unwrap_or_default(),
                &layout,
                &template,
            ));
            if !self.has_several_files {
                self.schema.validate().map_err(|kind| self.add_key_hint(in_header(kind.into())))?;
            }
        }
        let empty_columns = self.load_rows(&mut reader, &mut layout, &mut parsers)?;

        let cells = parsers.iter().flat_map(|parser| &parser.cells);
        let mut units = Vec::from_iter(cells.filter_map(|(_, parser)| parser.unit()));
        units.sort_unstable();
        units.dedup();
        let units = (!units.is_empty())
            .then(|| Note::LeftOut(format!("the units in cells: {}", format_list(units, 12))));
        let notes = layout
            .list_notes(&empty_columns, &self.schema)
            .into_iter()
            .chain(reader.list_notes())
            .chain(units);
        let prefix = name.map_or_default(|name| format!("{name}: "));
        self.notes.extend(notes.map(|note| note.with_prefix(&prefix)));
        self.notes.extend(layout.time.and_then(|time| time.note));
        Ok(())
    }

    /// Reads all rows, adding to `parsers` for each new key. Returns the unused, empty columns.
    fn load_rows(
        &mut self,
        reader: &mut RecordReader<impl Read>,
        layout: &mut FileLayout,
        parsers: &mut Vec<RowParser>,
    ) -> Result<Vec<usize>, Error> {
        let (template, file) = (reader.build_value_parser(), self.files.len() as u32 - 1);
        let mut empty_columns = layout.unused_columns.clone();
        let (mut parser_indexes, mut values) = (HashMap::new(), Vec::new());
        reader.for_each(|record| {
            let time = match &layout.time {
                Some(time) => time.parse_nanos(record)?,
                None => self.row_count.cast_signed().saturating_mul(UNTIMED_STEP_NANOS),
            };
            let mut index = 0;
            if !layout.key_columns.is_empty() {
                let key =
                    Vec::from_iter(layout.key_columns.iter().map(|&column| record.text(column)))
                        .join(".");
                index = *parser_indexes.entry(key.clone()).or_insert(parsers.len());
                if index == MAX_COLUMNS {
                    let error = ErrorKind::TooManyColumns { count: index + 1, limit: MAX_COLUMNS };
                    return Err(error.on_line(record.line));
                } else if index == parsers.len() {
                    let columns = layout.assign_columns(&key, &mut self.schema);
                    let columns =
                        columns.map_err(|error| Error { line: Some(record.line), ..error })?;
                    parsers.push(self.build_row_parser(columns, key, layout, &template));
                }
            }
            let parser = &mut parsers[index];
            parser.parse(record, &mut self.classes, &mut values)?;
            if !empty_columns.is_empty() {
                empty_columns.retain(|&column| record.text(column).is_empty());
            }
            let line = u32::try_from(record.line).unwrap_or(u32::MAX);
            self.add_row(parser.series, RowInfo { time, file, line }, &values)
        })?;
        Ok(empty_columns)
    }

    fn build_row_parser(
        &mut self,
        columns: Vec<AssignedColumn>,
        name: String,
        layout: &FileLayout,
        template: &ValueParser,
    ) -> RowParser {
        let roles = Vec::from_iter(columns.iter().map(|column| column.role));
        let series = *self.series_indexes.entry(roles.clone()).or_insert(self.series.len());
        if series == self.series.len() {
            let clock = ClockCorrector::new(layout.time.as_ref(), self.options.backward_time);
            self.series.push(Series::new(name, roles, clock));
        }
        RowParser {
            series,
            cells: columns.into_iter().map(|column| (column, template.clone())).collect(),
        }
    }

    #[inline]
    fn add_row(&mut self, series: usize, row: RowInfo, values: &[Value]) -> Result<(), Error> {
        if values.is_empty() {
            return Ok(());
        }
        self.usage.reserve(1, values.len())?;
        self.series[series].push(row, values);
        self.row_count += 1;
        self.unstreamed_value_count += values.len() + 2;
        if let Some(period) =
            self.options.period.filter(|_| self.unstreamed_value_count >= STREAM_BLOCK_VALUES)
        {
            self.unstreamed_value_count = 0;
            let streamed = self
                .series
                .iter_mut()
                .try_for_each(|series| series.stream_rows(period, &self.schema, &mut self.usage));
            streamed.map_err(|error| self.locate_error(error))?;
        }
        Ok(())
    }

    /// Adds the file and the time column of the row to its error.
    pub fn locate_error(&self, RowError { row, error }: RowError) -> Error {
        let Some(file) = row.map(|row| &self.files[row.file as usize]) else { return error };
        self.add_key_hint(Error {
            file: file.path.clone(),
            column: file.time_column.clone(),
            ..error
        })
    }

    /// Adds the advice for a long table, if any file looks like one.
    pub fn add_key_hint(&self, error: Error) -> Error {
        Error { hint: self.files.iter().find_map(|file| file.key_hint.clone()), ..error }
    }
}

impl RowParser {
    /// Replaces `values` with those of `record`. A class or a split is stored as its index.
    #[inline]
    fn parse(
        &mut self,
        record: &Record,
        classes: &mut ClassInterner,
        values: &mut Vec<Value>,
    ) -> Result<(), Error> {
        values.clear();
        for &mut (AssignedColumn { column, role }, ref mut parser) in &mut self.cells {
            if let Role::Field(_) = role
                && let Some(value) = parser.parse_plain(record.untrimmed_text(column))
            {
                values.push(value);
                continue;
            }
            values.push(match role {
                Role::Field(_) => record.parse_value(column, parser)?,
                Role::Target { .. } => parse_target(record, column, parser)?,
                Role::Label { max_age } => {
                    // Home Assistant records `unknown` when an entity has no state.
                    let cell = Some(record.text(column))
                        .filter(|&cell| max_age.is_zero() || cell != "unknown");
                    let class = classes
                        .intern(cell.unwrap_or_default())
                        .map_err(|error| record.build_error(column, error))?;
                    class.map_or(Value::UNAVAILABLE, |class| (class as f64).into())
                }
                Role::Split => {
                    let split = record
                        .text(column)
                        .parse::<Split>()
                        .map_err(|error| record.build_error(column, error))?;
                    f64::from(split as u8).into()
                }
            });
        }
        Ok(())
    }
}
