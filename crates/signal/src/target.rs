//! The names and values of target columns, in tables and in label files.

use crate::error::{Error, ErrorKind};
use crate::limits::MAX_TARGET;
use crate::records::Record;
use crate::value::{Value, ValueParser};

/// Whether a column called `name` is a target by convention.
pub(crate) fn is_target_name(name: &str) -> bool {
    name.eq_ignore_ascii_case("target") || strip_target_prefix(name) != name
}

/// Returns `co` for `target.co`.
pub(crate) fn strip_target_prefix(name: &str) -> &str {
    match name.split_once('.') {
        Some((prefix, target)) if prefix.trim().eq_ignore_ascii_case("target") => target.trim(),
        _ => name,
    }
}

/// Parses the target in `column`, rounded to the precision in which it is stored.
pub(crate) fn parse_target(
    record: &Record,
    column: usize,
    parser: &mut ValueParser,
) -> Result<Value, Error> {
    let value = record.parse_value(column, parser)?;
    match value.number() {
        Some(number) if number.abs() > MAX_TARGET => {
            Err(record.build_error(column, ErrorKind::TargetTooLarge(number)))
        }
        Some(number) => Ok(f64::from(number as f32).into()),
        None => Ok(value),
    }
}
