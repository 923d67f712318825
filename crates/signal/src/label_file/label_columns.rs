//! Finds and parses the columns that give each span's class or targets.

use std::io::Read;

use super::span::SpanLabel;
use crate::class::ClassInterner;
use crate::error::{Error, ErrorKind};
use crate::options::{ColumnOptions, TextOptions};
use crate::records::{Record, RecordReader};
use crate::summary::Note;
use crate::target::{is_target_name, parse_target, strip_target_prefix};
use crate::time_column::find_named_column;
use crate::value::ValueParser;

/// The columns of a span's label.
pub(super) enum LabelColumns {
    Class { column: usize, classes: ClassInterner },
    Targets(Vec<TargetColumn>),
}

pub(super) struct TargetColumn {
    name: String,
    column: Option<usize>,
    parser: ValueParser,
}

impl LabelColumns {
    pub fn resolve(
        reader: &RecordReader<impl Read>,
        site_targets: Option<&[String]>,
        options: &ColumnOptions,
        text: &TextOptions,
    ) -> Result<Self, Error> {
        let header = reader.header();
        let class_column = reader.resolve_columns("--label", options.label.as_slice())?.pop();
        let class_column = class_column.or(find_named_column(header, &["label", "class"]));
        let mut named_targets = Vec::new();
        for target in &options.targets {
            // `NAME=COLUMN` assigns a column to a target of another name.
            let assignment =
                target.split_once('=').filter(|_| reader.find_column(target).is_none());
            let (name, column) = assignment.unwrap_or((target, target));
            let column = reader.resolve_columns("--target", &[column.into()])?[0];
            named_targets.push((strip_target_prefix(name), column));
        }
        if named_targets.is_empty() && (class_column.is_none() || site_targets.is_some()) {
            let conventional = header.iter().zip(0..).filter(|(name, _)| is_target_name(name));
            named_targets
                .extend(conventional.map(|(name, column)| (strip_target_prefix(name), column)));
        }
        let names = site_targets.map_or_else(
            || named_targets.iter().map(|&(name, _)| name.to_owned()).collect(),
            <[_]>::to_vec,
        );
        let find_column = |name: &str| {
            let named = named_targets.iter().find(|(target, _)| target.eq_ignore_ascii_case(name));
            let only =
                named_targets.first().filter(|_| names.len() == 1 && named_targets.len() == 1);
            named.or(only).map(|&(_, column)| column).or(reader.find_column(name))
        };
        let targets = Vec::from_iter(names.iter().map(|name| TargetColumn {
            name: name.clone(),
            column: find_column(name),
            parser: reader.build_value_parser(),
        }));
        match class_column {
            Some(column) if names.is_empty() => {
                Ok(Self::Class { column, classes: ClassInterner::new(&text.missing) })
            }
            _ if targets.iter().any(|target| target.column.is_some()) => Ok(Self::Targets(targets)),
            _ => Err(ErrorKind::NoOutcome(reader.format_columns()).on_line(reader.header_line())),
        }
    }

    pub fn parse(&mut self, record: &Record) -> Result<Option<SpanLabel>, Error> {
        match self {
            Self::Class { column, classes } => {
                let index = classes.intern(record.text(*column));
                let index = index.map_err(|error| record.build_error(*column, error))?;
                Ok(index.map(|index| SpanLabel::Class(classes.name(index).clone())))
            }
            Self::Targets(targets) => {
                let values = targets.iter_mut().map(|TargetColumn { column, parser, .. }| {
                    let value =
                        column.map(|column| parse_target(record, column, parser)).transpose()?;
                    Ok(value
                        .and_then(|value| value.number())
                        .map_or(f32::NAN, |number| number as f32))
                });
                let values = values.collect::<Result<Vec<_>, Error>>()?;
                Ok(values.iter().any(|value| !value.is_nan()).then_some(SpanLabel::Targets(values)))
            }
        }
    }

    fn targets(&self) -> &[TargetColumn] {
        if let Self::Targets(targets) = self { targets } else { &[] }
    }

    pub fn target_names(&self) -> Vec<String> {
        self.targets().iter().map(|target| target.name.clone()).collect()
    }

    pub fn list_roles(&self) -> [(&'static str, Vec<usize>); 1] {
        match self {
            Self::Class { column, .. } => [("label", vec![*column])],
            Self::Targets(targets) => {
                [("target", targets.iter().filter_map(|target| target.column).collect())]
            }
        }
    }

    pub fn list_warnings(&self) -> impl Iterator<Item = Note> {
        self.targets().iter().filter(|target| target.column.is_none()).map(
            |TargetColumn { name, .. }| {
                Note::Warning(format!(
                    "the target `{name}` has no column; pass --target '{name}=COLUMN'"
                ))
            },
        )
    }
}
