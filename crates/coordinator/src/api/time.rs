//! Parses the times in requests.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::civil;
use jiff::tz::TimeZone;
use reticent_protocol::Round;
use reticent_signal::TimeFormat;

use crate::host::{FleetClock, FleetMetadata};
use crate::storage::ALL_ROUNDS;

/// The format of times in requests. A time without a zone is in the system's time zone.
pub fn local_time_format() -> TimeFormat {
    TimeFormat { zone: TimeZone::system(), ..TimeFormat::default() }
}

/// Converts `text` to fleet time. A time of day refers to the day of the fleet time `now`.
pub fn parse_time(text: &str, clock: &FleetClock, now: Duration) -> Result<Duration> {
    let format = local_time_format();
    let time_of_day =
        ["%H:%M:%S", "%H:%M"].iter().find_map(|pattern| civil::Time::strptime(pattern, text).ok());
    let wall_time = match time_of_day {
        Some(time) => {
            let today = clock.to_wall_time(now).to_zoned_datetime(format.zone);
            today.with().time(time).build()?.timestamp()
        }
        None => format.parse(text).with_context(|| format!("invalid time {text:?}"))?,
    };
    Ok(clock.to_fleet_time(wall_time))
}

/// A range of wall-clock times. An omitted bound is unlimited.
#[derive(Debug, clap::Args)]
pub struct TimeRange {
    /// Include only the rounds that start at or after this time
    #[arg(long, value_name = "TIME")]
    pub from: Option<String>,

    /// Include only the rounds that start before this time
    #[arg(long, value_name = "TIME")]
    pub to: Option<String>,
}

impl TimeRange {
    /// Returns the rounds that start in the range. `now` is the current fleet time.
    pub fn to_rounds(&self, metadata: &FleetMetadata, now: Duration) -> Result<Range<Round>> {
        let to_round = |text: &Option<String>, default: Round| -> Result<Round> {
            let Some(text) = text else { return Ok(default) };
            let time = parse_time(text, &metadata.clock, now)?;
            Ok(Round(time.as_nanos().div_ceil(metadata.period.as_nanos()) as u64))
        };
        let rounds = to_round(&self.from, ALL_ROUNDS.start)?..to_round(&self.to, ALL_ROUNDS.end)?;
        let [from, to] = [&self.from, &self.to].map(|text| text.as_deref().unwrap_or_default());
        ensure!(
            rounds.start <= rounds.end,
            "`to` is {to:?}; expected a time after `from`, {from:?}"
        );
        Ok(rounds)
    }
}
