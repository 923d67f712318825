//! The settings of a source, validated during deserialisation and with all defaults applied.

mod field;
mod raw;

use std::fmt;
use std::path::PathBuf;

use jiff::tz::TimeZone;
use reticent_service::mqtt::{Address, BrokerSettings};
use reticent_signal::{DecimalMark, TimeError, TimeFormat, parse_time_zone};
use serde::{Deserialize, Serialize};

pub(crate) use self::field::{FieldSettings, Locator};
use self::raw::RawSource;

const DEFAULT_BAUD: u32 = 115_200;
/// The name in `fields` of a cell that is skipped.
const SKIPPED_FIELD: &str = "_";

/// One validated `[[source]]` table.
///
/// ```
/// let source: reticent_sources::SourceSettings = toml::from_str(r#"
///     serial = "/dev/ttyACM0"
///     fields = ["x", "y"]
///     features = ["mean", "sd"]
/// "#)?;
/// assert!(source.feature_names().eq(["x_mean", "x_sd", "y_mean", "y_sd"]));
/// # Ok::<(), toml::de::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "RawSource", into = "RawSource")]
pub struct SourceSettings {
    pub(crate) input: Input,
    pub(crate) fields: Vec<FieldSettings>,
    pub(crate) time: Option<TimeField>,
    pub(crate) filters: Vec<Filter>,
    /// The number of cells in a positional line.
    pub(crate) column_count: usize,
    pub(crate) separator: Option<char>,
    pub(crate) decimal: Option<DecimalMark>,
    raw: RawSource,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Input {
    Stdin,
    File(PathBuf),
    Command(String),
    Serial { port: PathBuf, baud: u32 },
    Mqtt(BrokerSettings),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TimeField {
    pub locator: Locator,
    pub format: TimeFormat,
    /// Whether the time is used as it is, instead of as that of a clock with an unknown offset.
    pub is_trusted: bool,
}

/// One entry of `match`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Filter {
    pub locator: Locator,
    expected: String,
}

#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error("expected exactly one of `stdin = true`, `file`, `command`, `serial` and `mqtt`")]
    InputCount,
    #[error("`{0}` needs `{1}`")]
    MissingKey(&'static str, &'static str),
    #[error("`baud` must be above zero")]
    ZeroBaud,
    #[error("`fields` must name at least one value, such as fields = [\"temperature\"]")]
    NoFields,
    #[error("every field needs a `name`")]
    UnnamedField,
    #[error("the field `{0}` {1}")]
    Field(String, String),
    #[error(transparent)]
    Time(#[from] TimeError),
}

impl SourceSettings {
    /// The names of this source's values in a slice.
    pub fn feature_names(&self) -> impl Iterator<Item = String> {
        self.fields.iter().flat_map(|field| field.window.list_names(&field.name))
    }

    /// Removes a command's arguments, which may contain a password, from the serialised form.
    pub fn redact_arguments(&mut self) {
        let program = self.input.to_string();
        if let Some(command) = self.raw.command.as_mut().filter(|command| **command != program) {
            *command = format!("{program} (arguments hidden)");
        }
    }

    /// Returns the locators of the fields, the time and the filters.
    pub(crate) fn list_locators(&self) -> impl Iterator<Item = &Locator> {
        let fields = self.fields.iter().map(|field| &field.locator);
        let filters = self.filters.iter().map(|filter| &filter.locator);
        fields.chain(self.time.iter().map(|time| &time.locator)).chain(filters)
    }
}

impl TryFrom<RawSource> for SourceSettings {
    type Error = SourceError;

    fn try_from(raw: RawSource) -> Result<Self, SourceError> {
        let input = Input::new(&raw)?;
        validate_keys(&raw)?;
        let time = raw.time.as_ref().map(|name| TimeField::new(name, &raw)).transpose()?;
        let filters = Vec::from_iter(raw.filters.iter().flatten().map(|(name, expected)| Filter {
            locator: Locator::from_name(name, &raw),
            expected: expected.to_string(),
        }));
        let mut fields = Vec::new();
        for (column, field) in raw.fields.iter().enumerate() {
            let is_filter = filters.iter().any(|filter| filter.locator.column == Some(column));
            if field.name.is_empty() {
                return Err(SourceError::UnnamedField);
            } else if field.name != SKIPPED_FIELD
                && Some(&field.name) != raw.time.as_ref()
                && !is_filter
            {
                let settings = FieldSettings::new(column, field, &raw);
                fields.push(
                    settings.map_err(|message| SourceError::Field(field.name.clone(), message))?,
                );
            }
        }
        if fields.is_empty() {
            return Err(SourceError::NoFields);
        }
        let (column_count, separator, decimal) = (raw.fields.len(), raw.separator, raw.decimal);
        Ok(Self { input, fields, time, filters, column_count, separator, decimal, raw })
    }
}

impl From<SourceSettings> for RawSource {
    fn from(settings: SourceSettings) -> Self {
        settings.raw
    }
}

/// Rejects a key that would have no effect without another key.
fn validate_keys(source: &RawSource) -> Result<(), SourceError> {
    macro_rules! require {
        ($($key:ident => $required:ident),*) => {$(
            if source.$key.is_some() && source.$required.is_none() {
                return Err(SourceError::MissingKey(stringify!($key), stringify!($required)));
            }
        )*};
    }
    require!(baud => serial, time_unit => time, trust_time => time, date_order => time, timezone => time);
    require!(topic => mqtt, availability_topic => mqtt, username => mqtt);
    require!(ca_file => mqtt, certificate_file => mqtt);
    require!(username => password_file, password_file => username);
    require!(certificate_file => key_file, key_file => certificate_file);
    match source {
        RawSource { ca_file: Some(_), mqtt: Some(Address { tls: false, .. }), .. } => {
            Err(SourceError::MissingKey("ca_file", "mqtts://"))
        }
        RawSource { baud: Some(0), .. } => Err(SourceError::ZeroBaud),
        _ => Ok(()),
    }
}

impl Input {
    fn new(source: &RawSource) -> Result<Self, SourceError> {
        let baud = source.baud.unwrap_or(DEFAULT_BAUD);
        let build_broker = |url| BrokerSettings {
            url,
            username: source.username.clone(),
            password_file: source.password_file.clone(),
            ca_file: source.ca_file.clone(),
            certificate_file: source.certificate_file.clone(),
            key_file: source.key_file.clone(),
        };
        let inputs = [
            (source.stdin == Some(true)).then_some(Self::Stdin),
            source.file.clone().map(Self::File),
            source.command.clone().map(Self::Command),
            source.serial.clone().map(|port| Self::Serial { port, baud }),
            source.mqtt.clone().map(build_broker).map(Self::Mqtt),
        ];
        let mut inputs = inputs.into_iter().flatten();
        inputs.next().filter(|_| inputs.next().is_none()).ok_or(SourceError::InputCount)
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stdin => f.write_str("standard input"),
            Self::File(path) | Self::Serial { port: path, .. } => path.display().fmt(f),
            // Only the program is shown, because the arguments may contain a password. After a
            // quote or an expansion, the program cannot be identified.
            Self::Command(command) => {
                let is_literal = |word: &&str| !word.contains(['\'', '"', '\\', '`', '$', '(']);
                let mut words = command.split_whitespace().take_while(is_literal);
                f.write_str(words.find(|word| !word.contains('=')).unwrap_or("command"))
            }
            Self::Mqtt(broker) => broker.url.fmt(f),
        }
    }
}

impl TimeField {
    fn new(name: &str, source: &RawSource) -> Result<Self, TimeError> {
        let zone =
            source.timezone.as_deref().map_or_else(|| Ok(TimeZone::system()), parse_time_zone)?;
        Ok(Self {
            locator: Locator::from_name(name, source),
            format: TimeFormat { date_order: source.date_order, unit: source.time_unit, zone },
            is_trusted: source.trust_time.unwrap_or(false),
        })
    }
}

impl Filter {
    /// Whether `cell` equals the expected value, ignoring case and the format of a number.
    pub fn accepts(&self, cell: &str) -> bool {
        // Long ids differ beyond the precision of a float.
        let parse = |text: &str| text.parse::<f64>().ok().filter(|number| number.abs() < 1e15);
        cell.eq_ignore_ascii_case(&self.expected)
            || parse(cell).is_some_and(|number| Some(number) == parse(&self.expected))
    }
}
