//! Durations as users write them in settings, options and labels.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use jiff::fmt::serde::unsigned_duration::friendly::compact;
use jiff::{SignedDuration, Span, SpanRelativeTo};
use serde::{Deserialize, Deserializer, Serialize, de};

/// A duration written like `100ms`, `1h 30m` or `7d`. A day is 24 hours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct HumanDuration(#[serde(serialize_with = "compact::required::serialize")] pub Duration);

/// The error for text that is not a [`HumanDuration`].
#[derive(Debug, thiserror::Error)]
#[error(r#"expected a length of time, such as "100ms", "10m" or "7d""#)]
pub struct InvalidDuration;

impl FromStr for HumanDuration {
    type Err = InvalidDuration;

    fn from_str(text: &str) -> Result<Self, InvalidDuration> {
        let days = SpanRelativeTo::days_are_24_hours();
        let duration = text.parse::<Span>().and_then(|span| span.to_duration(days)?.try_into());
        duration.map(Self).map_err(|_| InvalidDuration)
    }
}

impl fmt::Display for HumanDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", SignedDuration::try_from(self.0).unwrap_or(SignedDuration::MAX))
    }
}

impl<'de> Deserialize<'de> for HumanDuration {
    /// A value that is not a string gives the same error as an invalid string.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).unwrap_or_default().parse().map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_days_and_rejects_negative_durations() {
        for (text, millis) in
            [("100ms", 100), ("1.5s", 1_500), ("2d", 172_800_000), ("PT1M", 60_000)]
        {
            assert_eq!(text.parse::<HumanDuration>().unwrap().0, Duration::from_millis(millis));
        }
        for text in ["", "10", "-10s", "10m ago", "1 month"] {
            assert!(text.parse::<HumanDuration>().is_err(), "{text}");
        }
    }
}
