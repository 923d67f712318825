//! Reads one or more files into a [`Table`].
//!
//! The rows of each file are parsed into series (`loader`, `layout`, `schema`), ordered by time
//! (`clock`), aggregated into rounds (`aggregator`), and joined by time (`join`).

mod aggregator;
mod buffer;
mod clock;
mod join;
mod layout;
mod loader;
mod pattern;
mod period;
mod profile;
mod report;
mod schema;
mod sentinel;
mod series;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;

use self::buffer::{RoundBuffer, RowError};
use self::join::{JoinInput, JoinedRounds, apply_spans, join_rounds};
use self::loader::Loader;
use self::period::{estimate_period, number_rounds};
use self::report::{PeriodChoice, build_summary, format_span};
pub use self::schema::Field;
use self::schema::Role;
use crate::error::{Error, ErrorKind};
use crate::input;
use crate::label_file::LabelFile;
use crate::options::{ColumnOptions, TableOptions};
use crate::summary::{Note, TableSummary, format_list};
use crate::table::{Outcomes, Split, Table};
use crate::time_column::from_nanos;

const DEFAULT_PERIOD: Duration = Duration::from_secs(1);

/// A [`Table`], and how it was derived from its files.
#[derive(Clone, Debug, PartialEq)]
pub struct Recording {
    /// The rounds.
    pub table: Table,
    /// The start of each row's round. If the files have no dates, it counts from the Unix epoch.
    pub times: Vec<Timestamp>,
    /// The columns of readings, in the order of their features in `table`.
    pub fields: Vec<Field>,
    /// The report for the user.
    pub summary: TableSummary,
}

impl Table {
    /// Reads one file, plain or gzipped.
    pub fn read(path: &Path, options: &TableOptions) -> Result<(Self, TableSummary), Error> {
        Recording::read(&[path.to_owned()], options)
            .map(|recording| (recording.table, recording.summary))
    }

    /// Reads delimited text.
    pub fn from_reader(
        input: impl Read,
        options: &TableOptions,
    ) -> Result<(Self, TableSummary), Error> {
        let labels = validate_and_read_labels(options)?;
        let mut loader = Loader::new(options, false);
        loader.load_file(input, None)?;
        Recording::build(loader, labels).map(|recording| (recording.table, recording.summary))
    }
}

impl Recording {
    /// Reads `paths` and joins them by time. Each is a file, a directory, or `-` for standard input.
    pub fn read(paths: &[PathBuf], options: &TableOptions) -> Result<Self, Error> {
        let labels = validate_and_read_labels(options)?;
        let (mut files, mut ignored) = (Vec::new(), Vec::new());
        let labels_path = options.labels.as_ref().and_then(|path| path.canonicalize().ok());
        for path in paths {
            if path.is_dir() {
                let listing = input::list_directory(path).map_err(|error| error.in_file(path))?;
                let is_data = |file: &PathBuf| {
                    labels_path.is_none() || file.canonicalize().ok() != labels_path
                };
                files.extend(listing.tables.into_iter().filter(is_data));
                ignored.extend(listing.others.iter().map(|path| input::get_file_name(path)));
            } else {
                files.push(path.clone());
            }
        }
        let has_several_files = paths.len() > 1 || paths.iter().any(|path| path.is_dir());
        let mut loader = Loader::new(options, has_several_files);
        if has_several_files {
            loader.summary.add_entry(
                "files",
                format_list(files.iter().map(|path| input::get_file_name(path)), 12),
            );
        }
        if !ignored.is_empty() {
            loader.notes.push(Note::LeftOut(format!(
                "{} (not named like a table)",
                format_list(ignored, 12)
            )));
        }
        for path in &files {
            input::open(path)
                .and_then(|input| loader.load_file(input, Some(path)))
                .map_err(|error| error.in_file(path))?;
        }
        Self::build(loader, labels).map_err(|error| match &files[..] {
            [path] => error.in_file(path),
            _ => error,
        })
    }

    fn build(mut loader: Loader, labels: Option<LabelFile>) -> Result<Self, Error> {
        let options = loader.options;
        if loader.row_count == 0 && loader.schema.validate().is_ok() || loader.files.is_empty() {
            return Err(ErrorKind::NoRows.into());
        }
        loader.schema.validate().map_err(|kind| loader.add_key_hint(kind.into()))?;
        loader.series.retain(|series| !series.buffer.rows.is_empty());
        let is_joined = loader.series.len() > 1 || !options.key.is_empty();
        check_times(&loader, is_joined)?;
        let (choice, buffers) =
            finish_series(&mut loader, is_joined).map_err(|error| loader.locate_error(error))?;
        let inputs = loader
            .series
            .iter()
            .zip(buffers)
            .map(|(series, buffer)| JoinInput { roles: &series.roles, buffer });
        let mut joined =
            join_rounds(inputs.collect(), loader.is_event_log, &loader.schema, &loader.classes)?;
        let is_dated = loader.series.iter().any(|series| series.clock.is_dated());
        if let Some(labels) = &labels {
            let (outcomes, unused) = apply_spans(labels, &joined.starts, choice.period);
            if !(0..joined.starts.len()).any(|row| outcomes.is_labelled(row)) {
                let (spans, rows) =
                    (labels.format_interval(), format_span(&joined, &choice, is_dated));
                return Err(Error {
                    file: options.labels.clone(),
                    ..ErrorKind::DisjointSpans { spans, rows }.into()
                });
            }
            joined.outcomes = outcomes;
            let unused = unused.describe("the span is outside the recording");
            loader.notes.extend(unused.map(|text| Note::LeftOut(format!("--labels: {text}"))));
        }

        let rounds = number_rounds(&joined.starts, choice.period);
        let mut summary = build_summary(&loader, &joined, &choice, &rounds);
        if let (Some(path), Some(labels)) = (&options.labels, &labels) {
            summary.add_section("labels", path.display().to_string(), &labels.summary);
        }
        let JoinedRounds { starts, fields, devices, values, outcomes, splits, .. } = joined;
        let splits = splits.unwrap_or_else(|| match is_joined || labels.is_some() {
            true => split_by_labelled_rows(&outcomes, starts.len()),
            false => Split::assign_defaults(starts.len()),
        });
        let times = Vec::from_iter(starts.into_iter().map(from_nanos));
        let start = is_dated.then_some(times[0]);
        let table =
            Table { devices, values, outcomes, rounds, period: choice.period, start, splits };
        Ok(Self { table, times, fields, summary })
    }
}

/// Checks the options that need no data, and reads the file of `--labels`.
fn validate_and_read_labels(options: &TableOptions) -> Result<Option<LabelFile>, Error> {
    let invalid = |message: &str| Err(ErrorKind::InvalidOption(message.into()).into());
    let has_span_columns = !options.columns.start.is_empty() || !options.columns.end.is_empty();
    let has_windows =
        !options.features.is_empty() || !options.max_age.is_empty() && options.key.is_empty();
    match &options.labels {
        _ if options.period.is_some_and(|period| period.is_zero()) => {
            invalid("--period must be above zero")
        }
        _ if options.period.is_none() && has_windows => {
            invalid("--features and --max-age need --period")
        }
        None if has_span_columns => {
            invalid("--start and --end name columns of a label file; pass --labels FILE too")
        }
        None => Ok(None),
        Some(path) => {
            // `--time` names a column of the data files.
            let columns = ColumnOptions { time: Vec::new(), ..options.columns.clone() };
            LabelFile::read(path, None, &columns, &options.time, &options.text, &TimeZone::UTC)
                .map(Some)
        }
    }
}

/// Checks that the files have times if they need them, and that these are comparable.
fn check_times(loader: &Loader, is_joined: bool) -> Result<(), Error> {
    let needs_times = is_joined
        || loader.options.labels.is_some()
        || loader.files.iter().any(|file| file.time_column.is_some());
    if let Some(file) = loader.files.iter().find(|file| needs_times && file.time_column.is_none()) {
        return Err(Error {
            file: file.path.clone(),
            ..ErrorKind::NoTime("joining by time").into()
        });
    }
    let find = |is_dated| loader.series.iter().find(|series| series.clock.is_dated() == is_dated);
    match (find(true), find(false)) {
        (Some(dated), Some(undated)) => {
            Err(ErrorKind::MixedTimeKinds(dated.name.clone(), undated.name.clone()).into())
        }
        _ => Ok(()),
    }
}

/// Orders the remaining rows, chooses the period, and returns the rounds of each series.
fn finish_series(
    loader: &mut Loader,
    is_joined: bool,
) -> Result<(PeriodChoice, Vec<RoundBuffer>), RowError> {
    loader.series.iter_mut().try_for_each(|series| series.order_rows(&mut loader.usage))?;
    let choice = choose_period(loader, is_joined);
    let last_rows = loader.series.iter().filter_map(|series| series.buffer.rows.last());
    let end_time = last_rows.map(|row| row.time).max().unwrap_or_default();
    let is_aggregated = is_joined || loader.options.period.is_some();
    let buffers = loader.series.iter_mut().map(|series| match is_aggregated {
        true => {
            series.finish_aggregated(choice.period, end_time, &loader.schema, &mut loader.usage)
        }
        false => series.finish_unaggregated(),
    });
    let buffers = buffers.collect::<Result<_, _>>()?;
    Ok((choice, buffers))
}

/// Returns `--period`, or else an estimate from the rows that are not for testing.
fn choose_period(loader: &mut Loader, is_joined: bool) -> PeriodChoice {
    if let Some(period) = loader.options.period {
        return PeriodChoice { period, reason: "--period" };
    }
    let series = loader.series.iter().filter(|series| matches!(series.roles[0], Role::Field(_)));
    let mut estimates =
        Vec::from_iter(series.filter_map(|series| estimate_period(&series.list_training_times())));
    estimates.sort_by_key(|estimate| estimate.period);
    // Values in an event log are held, so its slowest key need not have a row in each round.
    let estimate = if loader.is_event_log {
        estimates.get(estimates.len().saturating_sub(1) / 2)
    } else {
        estimates.last()
    };
    let Some(estimate) = estimate.filter(|_| loader.files[0].time_column.is_some()) else {
        return PeriodChoice { period: DEFAULT_PERIOD, reason: "the default" };
    };
    if estimate.is_uneven {
        loader.notes.push(Note::Warning(
            "the steps between rows are uneven; pass --period to aggregate them".into(),
        ));
    }
    let (period, reason) = match (is_joined, estimate.is_uneven) {
        (true, _) => (estimate.mean, "from the steps between rows; see --period"),
        (false, true) => (estimate.period, "the mean step between rows"),
        (false, false) => (estimate.period, "the median step between rows"),
    };
    PeriodChoice { period, reason }
}

/// Assigns the default splits by rank among the labelled rows, so that each split has labels.
fn split_by_labelled_rows(outcomes: &Outcomes, row_count: usize) -> Vec<Split> {
    let labelled_count = (0..row_count).filter(|&row| outcomes.is_labelled(row)).count().max(1);
    let splits = (0..row_count).scan(0, |rank, row| {
        let split = Split::from_rank(*rank, labelled_count);
        *rank += usize::from(outcomes.is_labelled(row));
        Some(split)
    });
    splits.collect()
}
