//! Inspects the first rows of a file, to find its text columns and to recognise a long table.

use std::collections::HashSet;
use std::io::Read;
use std::ops::ControlFlow;

use crate::error::Error;
use crate::number::NumberError;
use crate::records::RecordReader;
use crate::time_column::find_named_column;

const SAMPLE_ROWS: usize = 256;
/// Column names that identify a key even if the first rows all have the same one.
const SENSOR_KEY_NAMES: [&str; 3] = ["entityid", "entity", "field"];
const KEY_NAMES: [&str; 12] = [
    "node", "nodeid", "device", "deviceid", "sensor", "sensorid", "id", "key", "name", "metric",
    "variable", "topic",
];
const VALUE_NAMES: [&str; 3] = ["value", "state", "reading"];

#[derive(Clone, Default)]
pub(super) struct ColumnProfile {
    has_numbers: bool,
    has_words: bool,
    /// The distinct cells, which are collected only in a possible key.
    distinct_cells: HashSet<String>,
    previous_cell: String,
    change_count: usize,
}

impl ColumnProfile {
    pub fn is_text(&self) -> bool {
        self.has_words && !self.has_numbers
    }
}

pub(super) struct FileProfile {
    pub columns: Vec<ColumnProfile>,
    row_count: usize,
}

impl FileProfile {
    pub fn sample(reader: &mut RecordReader<impl Read>) -> Result<Self, Error> {
        let (parser, named_key) =
            (reader.build_value_parser(), find_named_column(reader.header(), &KEY_NAMES));
        let mut profile =
            Self { columns: vec![ColumnProfile::default(); reader.header().len()], row_count: 0 };
        reader.peek(|record| {
            for (index, column) in profile.columns.iter_mut().enumerate() {
                let cell = record.text(index);
                if !column.has_numbers {
                    match parser.clone().parse(cell) {
                        Err(NumberError::Malformed(_)) => column.has_words = true,
                        result => {
                            column.has_numbers =
                                result.ok().is_none_or(|value| value.number().is_some())
                        }
                    }
                }
                if (column.is_text() || named_key == Some(index)) && column.previous_cell != cell {
                    column.change_count += 1;
                    column.distinct_cells.insert(cell.into());
                    cell.clone_into(&mut column.previous_cell);
                }
            }
            profile.row_count += 1;
            if profile.row_count < SAMPLE_ROWS {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        })?;
        Ok(profile)
    }

    /// Returns advice on the options for a long table, if one of `candidates` looks like its key.
    pub fn suggest_key(&self, header: &[String], candidates: &[usize]) -> Option<String> {
        let named_key = find_named_column(header, &KEY_NAMES);
        let is_key = |&&index: &&usize| {
            let column = &self.columns[index];
            let is_interleaved = 2 * column.change_count > self.row_count;
            (2..=self.row_count / 4).contains(&column.distinct_cells.len())
                && (is_interleaved || named_key == Some(index))
        };
        let value = find_named_column(header, &VALUE_NAMES);
        let sensor_key = value.and(find_named_column(header, &SENSOR_KEY_NAMES));
        let key = &header[sensor_key.or(candidates.iter().find(is_key).copied())?];
        let value = value.map_or_default(|column| format!(" --value '{}'", header[column]));
        Some(format!(
            "this looks like a long table, with separate rows for each `{key}`; if so, pass --key '{key}'{value}"
        ))
    }
}
