//! Structured logs on standard error.
//!
//! Every event has an `event` field with a stable name. Warnings and errors say how to resolve them:
//!
//! ```
//! tracing::warn!(event = "disk_full", device = "porch", "porch has a full disk; free some space");
//! ```
//!
//! The message must be self-contained, because plain `journalctl` shows no other field.
//!
//! `RETICENT_LOG` sets the level. `RETICENT_LOG_FORMAT` is `text`, `json` or `journald`; by default
//! a terminal gets text, the journal its native fields, and anything else JSON lines.

mod fleet_span;
mod json;
mod rate_limit;

use std::env;
use std::fs::File;
use std::io::{IsTerminal, stderr};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::str::FromStr;
use std::sync::OnceLock;

pub use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry, fmt};

pub use self::fleet_span::create_fleet_span;
pub(crate) use self::rate_limit::report_suppressed;
use crate::settings::{Error, LOG_FORMAT_VARIABLE, LOG_LEVEL_VARIABLE};

/// The callers of these libraries log their errors, and their debug events can contain passwords.
const DISABLED_TARGETS: [&str; 3] = ["rumqttc", "rumqttd", "rustls"];

static FORMAT: OnceLock<Format> = OnceLock::new();

/// Constant fields that identify the process, such as `fleet`. They are added to every event,
/// except in the text format. In JSON, the `fleet` of [`create_fleet_span`] replaces them.
pub type Origin<'a> = &'a [(&'a str, &'a str)];

/// Starts logging at `default_level`, unless `RETICENT_LOG` overrides it. Call it once.
pub fn init(default_level: Level, origin: Origin) -> Result<(), Error> {
    let level = parse_variable(LOG_LEVEL_VARIABLE)?.unwrap_or(default_level);
    let format = parse_variable(LOG_FORMAT_VARIABLE)?.unwrap_or_else(Format::detect);
    let disabled_targets = DISABLED_TARGETS.map(|library| (library, LevelFilter::OFF));
    tracing_subscriber::registry()
        .with(format.build_layer(origin)?)
        .with(fleet_span::FleetSpanLayer)
        .with(rate_limit::RateLimitLayer)
        .with(Targets::new().with_default(level).with_targets(disabled_targets))
        .try_init()
        .map_err(|error| Error::new("logs", error))?;
    FORMAT.get_or_init(|| format);
    Ok(())
}

/// Returns whether standard error is machine-readable, and so may contain only log events.
pub(crate) fn is_structured() -> bool {
    matches!(FORMAT.get(), Some(Format::Json | Format::Journald))
}

fn parse_variable<T: FromStr<Err: std::fmt::Display>>(name: &str) -> Result<Option<T>, Error> {
    let value = env::var(name).ok().filter(|value| !value.is_empty());
    value.map(|value| value.parse()).transpose().map_err(|error| Error::new(name, error))
}

#[derive(Clone, Copy)]
enum Format {
    Text,
    Json,
    Journald,
}

impl Format {
    fn detect() -> Self {
        if stderr().is_terminal() {
            Self::Text
        } else if is_stderr_journal() {
            Self::Journald
        } else {
            Self::Json
        }
    }

    fn build_layer(self, origin: Origin) -> Result<Box<dyn Layer<Registry> + Send + Sync>, Error> {
        let layer = fmt::layer().with_writer(stderr).with_target(false);
        Ok(match self {
            Self::Text if stderr().is_terminal() => {
                layer.with_timer(write_local_time as fn(&mut Writer) -> _).boxed()
            }
            Self::Text => layer.with_ansi(false).boxed(),
            Self::Json => layer.event_format(json::JsonLines::new(origin)).boxed(),
            Self::Journald => {
                let journal = tracing_journald::layer().map_err(|error| {
                    Error::new("the journal", format!("{error}; set {LOG_FORMAT_VARIABLE}=json"))
                })?;
                let origin = origin.iter().map(|(key, value)| (key.to_uppercase(), value));
                journal.with_field_prefix(None).with_custom_fields(origin).boxed()
            }
        })
    }
}

impl FromStr for Format {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "text" => Ok(Self::Text),
            "json" => Ok(Self::Json),
            "journald" => Ok(Self::Journald),
            _ => Err("expected `text`, `json` or `journald`"),
        }
    }
}

fn write_local_time(writer: &mut Writer) -> std::fmt::Result {
    let now = jiff::Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::system());
    write!(writer, "{}", now.strftime("%F %T"))
}

/// Compares the device and inode, because a child process inherits `JOURNAL_STREAM` even when its
/// standard error is redirected.
fn is_stderr_journal() -> bool {
    let stream = stderr().as_fd().try_clone_to_owned().and_then(|fd| File::from(fd).metadata());
    let stream_id = stream.map(|metadata| format!("{}:{}", metadata.dev(), metadata.ino()));
    stream_id.is_ok_and(|stream_id| env::var("JOURNAL_STREAM") == Ok(stream_id))
}
