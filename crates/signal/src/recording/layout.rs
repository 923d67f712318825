//! Decides how the columns of one file are read, for each key if it is a long table.

use std::collections::HashMap;
use std::io::Read;
use std::time::Duration;

use jiff::tz::TimeZone;

use super::profile::FileProfile;
use super::schema::{
    FieldCandidate, Role, Schema, parse_device_name, sanitize_device_name, split_dotted,
};
use crate::error::{Error, ErrorKind};
use crate::options::TableOptions;
use crate::records::RecordReader;
use crate::summary::{Note, format_list};
use crate::time_column::{TimeColumn, find_time_columns};
use crate::window::WindowConfig;

/// A column of a file, and its role.
#[derive(Clone, Copy)]
pub(super) struct AssignedColumn {
    pub column: usize,
    pub role: Role,
}

pub(super) struct FileLayout {
    header: Vec<String>,
    pub time: Option<TimeColumn>,
    /// The columns whose cells, joined by dots, are a row's key. Empty in a wide table.
    pub key_columns: Vec<usize>,
    pub value_column: Option<usize>,
    /// The label, targets and split, which all keys share.
    outcomes: Vec<AssignedColumn>,
    /// The columns that have none of the roles above.
    candidates: Vec<usize>,
    /// The candidates that are not a field of any key so far.
    pub unused_columns: Vec<usize>,
    unused_keys: Vec<String>,
    /// The name of the file without its extension, if there are several files.
    stem: Option<String>,
    profile: FileProfile,
    has_device_option: bool,
    has_labels_file: bool,
    /// Advice for a file that looks like a long table but is read as a wide one.
    pub key_hint: Option<String>,
}

impl FileLayout {
    pub fn detect(
        reader: &mut RecordReader<impl Read>,
        stem: Option<String>,
        options: &TableOptions,
        schema: &mut Schema,
    ) -> Result<Self, Error> {
        // Among several files, an option applies to those that have its columns.
        let resolve = |option, lists: &[String]| match reader.resolve_columns(option, lists) {
            Err(_) if stem.is_some() => Ok(Vec::new()),
            result => result,
        };
        let key_columns = resolve("--key", &options.key)?;
        let value_column = match key_columns.is_empty() {
            true => None,
            false => reader.resolve_columns("--value", options.value.as_slice())?.pop(),
        };
        let mut time_columns = resolve("--time", &options.columns.time)?;
        let header = reader.header().to_vec();
        if time_columns.is_empty() {
            time_columns = find_time_columns(reader)?;
            // An option can give a column with a conventional name another role.
            time_columns.retain(|&column| {
                !schema.is_outcome_name(&header[column])
                    && schema.check_is_no_field(&header[column], "").is_ok()
            });
        }
        let (mut outcomes, mut candidates) = (Vec::new(), Vec::new());
        for (column, name) in header.iter().enumerate() {
            schema.add_name(name)?;
            if time_columns.contains(&column) {
                schema.check_is_no_field(name, "the time")?;
            } else if !key_columns.contains(&column) && value_column != Some(column) {
                match schema.assign_outcome(name, Duration::ZERO)? {
                    Some(role) => outcomes.push(AssignedColumn { column, role }),
                    None => candidates.push(column),
                }
            }
        }
        let time = (!time_columns.is_empty())
            .then(|| TimeColumn::detect(reader, time_columns, &options.time, &TimeZone::UTC))
            .transpose()?;
        let profile = FileProfile::sample(reader)?;
        let may_be_long = time.is_some() && key_columns.is_empty();
        Ok(Self {
            key_hint: profile.suggest_key(&header, &candidates).filter(|_| may_be_long),
            unused_columns: candidates.clone(),
            unused_keys: Vec::new(),
            has_device_option: !options.devices.is_empty(),
            has_labels_file: options.labels.is_some(),
            header,
            time,
            key_columns,
            value_column,
            outcomes,
            candidates,
            stem,
            profile,
        })
    }

    /// Returns the columns that are read in the rows of `key`, ordered by role.
    pub fn assign_columns(
        &mut self,
        key: &str,
        schema: &mut Schema,
    ) -> Result<Vec<AssignedColumn>, Error> {
        let mut columns = match self.value_column {
            Some(column) => Vec::from_iter(
                self.assign_value(key, schema)?.map(|role| AssignedColumn { column, role }),
            ),
            None => self.assign_fields(key, schema)?,
        };
        self.unused_columns
            .retain(|&unused| columns.iter().all(|assigned| assigned.column != unused));
        columns.extend(&self.outcomes);
        columns.sort_by_key(|assigned| assigned.role);
        match columns.array_windows().find(|[first, second]| first.role == second.role) {
            Some([first, _]) => {
                Err(Error::from(ErrorKind::DuplicateName).in_column(&self.header[first.column]))
            }
            None => Ok(columns),
        }
    }

    /// Assigns the role of `key`, which is the name of a column in a table of single readings.
    fn assign_value(&mut self, key: &str, schema: &mut Schema) -> Result<Option<Role>, Error> {
        schema.add_name(key)?;
        let device = sanitize_device_name(split_dotted(key).map_or(key, |(device, _)| device));
        let default_max_age = WindowConfig::UNLIMITED_AGE;
        let candidate = FieldCandidate {
            name: key,
            alias: None,
            default_device: Some(&device),
            default_max_age,
        };
        let role = match schema.assign_outcome(key, default_max_age)? {
            None => schema.assign_field(&candidate)?,
            role => role,
        };
        self.unused_keys.extend(role.is_none().then(|| key.to_owned()));
        Ok(role)
    }

    fn assign_fields(&self, key: &str, schema: &mut Schema) -> Result<Vec<AssignedColumn>, Error> {
        let is_long = !self.key_columns.is_empty();
        let dotted_devices = self.find_dotted_devices(schema);
        let implicit_device = match &self.stem {
            _ if is_long => Some(sanitize_device_name(key)),
            Some(stem) if dotted_devices.is_empty() => Some(sanitize_device_name(stem)),
            _ => None,
        };
        let mut columns = Vec::new();
        for &column in &self.candidates {
            let header_name = &self.header[column];
            if header_name.is_empty() || is_long && schema.is_outcome_name(header_name) {
                continue;
            }
            let name = match &implicit_device {
                Some(device) if is_long => &format!("{device}.{header_name}"),
                _ => header_name,
            };
            schema.add_name(name)?;
            let default_device = match &implicit_device {
                Some(device) => (!self.profile.columns[column].is_text()).then_some(&**device),
                None => dotted_devices.get(&column).copied(),
            };
            let alias = self.stem.as_ref().map(|stem| format!("{stem}.{name}"));
            let candidate =
                FieldCandidate { name, alias, default_device, default_max_age: Duration::ZERO };
            columns.extend(
                schema.assign_field(&candidate)?.map(|role| AssignedColumn { column, role }),
            );
        }
        Ok(columns)
    }

    /// Returns the device of each column that is named `device.feature`.
    ///
    /// The dot in `PM2.5` or `Temp (deg. C)` is part of the name. Such a column counts only if
    /// another one has the same prefix, or if all columns have a dot.
    fn find_dotted_devices(&self, schema: &Schema) -> HashMap<usize, &str> {
        let is_reading = |&&column: &&usize| {
            !self.header[column].is_empty() && !schema.is_outcome_name(&self.header[column])
        };
        let columns = self.candidates.iter().filter(is_reading);
        let dotted = Vec::from_iter(
            columns
                .clone()
                .filter_map(|&column| Some((column, split_dotted(&self.header[column])?))),
        );
        let is_all_dotted = dotted.len() == columns.count() && self.stem.is_none();
        let mut prefix_counts = HashMap::<&str, usize>::new();
        dotted.iter().for_each(|(_, (prefix, _))| *prefix_counts.entry(prefix).or_default() += 1);
        let is_device = |prefix: &str, feature: &str| {
            let is_decimal =
                prefix.ends_with(char::is_numeric) && feature.starts_with(char::is_numeric);
            !is_decimal && parse_device_name(prefix).is_some()
                || prefix_counts[prefix] > 1
                || is_all_dotted
        };
        let devices = dotted.iter().filter(|(_, (prefix, feature))| is_device(prefix, feature));
        devices.map(|&(column, (prefix, _))| (column, prefix)).collect()
    }

    /// Reports the columns and keys that were left out. `empty_columns` had no content.
    pub fn list_notes(&self, empty_columns: &[usize], schema: &Schema) -> Vec<Note> {
        let unmatched = if self.has_device_option {
            "in no --device"
        } else {
            "not named like device.feature; see --device"
        };
        let get_reason = |column: usize| match &*self.header[column] {
            _ if empty_columns.contains(&column) => "empty",
            "" => "no name",
            name if self.has_labels_file && schema.is_outcome_name(name) => "replaced by --labels",
            _ if self.value_column.is_some() => "not in --key or --value",
            _ if self.profile.columns[column].is_text() && !self.has_device_option => {
                "text; see --word and --device"
            }
            _ => unmatched,
        };
        let mut columns = self.unused_columns.clone();
        columns.sort_by_key(|&column| (empty_columns.contains(&column), get_reason(column)));
        let groups = columns.chunk_by(|&first, &second| get_reason(first) == get_reason(second));
        let format_name = |&column: &usize| match &*self.header[column] {
            "" => format!("column {}", column + 1),
            name => name.to_owned(),
        };
        let texts = groups.map(|group| {
            format!(
                "{} ({})",
                format_list(group.iter().map(format_name), 100),
                get_reason(group[0])
            )
        });
        let keys = (!self.unused_keys.is_empty())
            .then(|| format!("{} ({unmatched})", format_list(&self.unused_keys, 100)));
        texts
            .chain(keys)
            .map(Note::LeftOut)
            .chain(self.key_hint.clone().map(Note::Warning))
            .collect()
    }
}
