//! The features that can be computed from one round of readings, and their names.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

/// The band of [`Feature::Velocity`] in hertz, as in ISO 20816.
pub(super) const VELOCITY_BAND: Range<f64> = 10.0..1_000.0;
const MAX_BAND_COUNT: usize = 64;

/// A statistic of the readings of one channel in one round.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize, serde::Serialize)]
#[serde(try_from = "String", into = "String")]
pub enum Feature {
    /// The latest reading.
    Last,
    /// The mean.
    Mean,
    /// The population standard deviation.
    Sd,
    /// The minimum.
    Min,
    /// The maximum.
    Max,
    /// The root mean square.
    Rms,
    /// The maximum minus the minimum.
    PeakToPeak,
    /// The crest factor about the mean: the largest deviation divided by the standard deviation.
    Crest,
    /// The population skewness.
    Skewness,
    /// The population excess kurtosis, which is 0 for Gaussian noise.
    Kurtosis,
    /// The power of the signal in frequency bands, written `band:10-100` or `bands:8`.
    Spectrum(Bands),
    /// The power of the high-frequency envelope in bands, written `envelope:80-120` or `envelope:8`.
    Envelope(Bands),
    /// The RMS velocity from 10 to 1,000 Hz in mm/s, for readings of acceleration in m/s².
    Velocity,
}

/// The frequency bands of a spectral [`Feature`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bands {
    /// One band, whose value is its power.
    Fixed {
        /// The lower edge in hertz.
        low: f64,
        /// The upper edge in hertz.
        high: f64,
    },
    /// This number of log-spaced bands. Each value is the base-10 logarithm of a band's power.
    Automatic(usize),
}

/// The error for text that is not a [`Feature`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "`{0}` is not a feature; expected last, mean, sd, min, max, rms, peak-to-peak, crest, \
     skewness, kurtosis, velocity, band:LOW-HIGH or envelope:LOW-HIGH in hertz, or bands:N or \
     envelope:N with N from 1 to {MAX_BAND_COUNT}"
)]
pub struct InvalidFeature(String);

impl Feature {
    const SCALARS: [Self; 11] = [
        Self::Last,
        Self::Mean,
        Self::Sd,
        Self::Min,
        Self::Max,
        Self::Rms,
        Self::PeakToPeak,
        Self::Crest,
        Self::Skewness,
        Self::Kurtosis,
        Self::Velocity,
    ];

    /// The number of values that this feature adds to a slice.
    pub fn width(self) -> usize {
        match self {
            Self::Spectrum(Bands::Automatic(count)) | Self::Envelope(Bands::Automatic(count)) => {
                count
            }
            _ => 1,
        }
    }

    /// Returns the name of the value at `index` for `channel`, such as `x_sd` or `x_band_2_of_8`.
    fn format_name(self, channel: &str, index: usize) -> String {
        match self {
            Self::Last => channel.to_owned(),
            Self::Spectrum(Bands::Automatic(count)) => {
                format!("{channel}_band_{}_of_{count}", index + 1)
            }
            Self::Envelope(Bands::Automatic(count)) => {
                format!("{channel}_envelope_{}_of_{count}", index + 1)
            }
            _ => format!("{channel}_{}", self.to_string().replace([':', '-'], "_")),
        }
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Last => "last",
            Self::Mean => "mean",
            Self::Sd => "sd",
            Self::Min => "min",
            Self::Max => "max",
            Self::Rms => "rms",
            Self::PeakToPeak => "peak-to-peak",
            Self::Crest => "crest",
            Self::Skewness => "skewness",
            Self::Kurtosis => "kurtosis",
            Self::Velocity => "velocity",
            Self::Spectrum(Bands::Fixed { low, high }) => return write!(f, "band:{low}-{high}"),
            Self::Spectrum(Bands::Automatic(count)) => return write!(f, "bands:{count}"),
            Self::Envelope(Bands::Fixed { low, high }) => {
                return write!(f, "envelope:{low}-{high}");
            }
            Self::Envelope(Bands::Automatic(count)) => return write!(f, "envelope:{count}"),
        })
    }
}

impl FromStr for Feature {
    type Err = InvalidFeature;

    fn from_str(text: &str) -> Result<Self, InvalidFeature> {
        let name = text.trim().to_ascii_lowercase().replace('_', "-");
        let feature = match name.split_once(':') {
            Some(("band" | "bands", bands)) => Bands::parse(bands).map(Self::Spectrum),
            Some(("envelope", bands)) => Bands::parse(bands).map(Self::Envelope),
            _ => Self::SCALARS.into_iter().find(|feature| feature.to_string() == name),
        };
        feature.ok_or_else(|| InvalidFeature(text.into()))
    }
}

impl Bands {
    fn parse(text: &str) -> Option<Self> {
        let Some((low, high)) = text.split_once('-') else {
            let count = text.parse().ok().filter(|count| (1..=MAX_BAND_COUNT).contains(count));
            return count.map(Self::Automatic);
        };
        let (low, high) = (low.parse().ok()?, high.parse().ok()?);
        (low < high).then_some(Self::Fixed { low, high })
    }
}

impl TryFrom<String> for Feature {
    type Error = InvalidFeature;

    fn try_from(text: String) -> Result<Self, InvalidFeature> {
        text.parse()
    }
}

impl From<Feature> for String {
    fn from(feature: Feature) -> Self {
        feature.to_string()
    }
}

/// How the readings of one channel, such as one axis, become part of a slice.
#[derive(Clone, Debug, PartialEq)]
pub struct WindowConfig {
    /// The features, in slice order.
    pub features: Vec<Feature>,
    /// The maximum age, at the end of a round, of an earlier reading that is used as its `last`.
    pub max_age: Duration,
    /// The sampling rate in hertz. If `None`, a round's readings are assumed to fill it evenly.
    pub rate: Option<f64>,
}

impl Default for WindowConfig {
    fn default() -> Self {
        Self { features: vec![Feature::Last], max_age: Duration::ZERO, rate: None }
    }
}

impl WindowConfig {
    /// The `max_age` of a sensor that reports only changes, whose value never expires.
    pub const UNLIMITED_AGE: Duration = Duration::MAX;

    /// The number of values that this channel adds to a slice.
    pub fn width(&self) -> usize {
        self.features.iter().map(|feature| feature.width()).sum()
    }

    /// Returns the names of the values for `channel`: `x` for `last`, or `x_sd`, `x_band_10_100`.
    pub fn list_names(&self, channel: &str) -> impl Iterator<Item = String> {
        self.features.iter().flat_map(move |feature| {
            (0..feature.width()).map(move |index| feature.format_name(channel, index))
        })
    }

    /// Checks that there are features, and that `rate` is positive and high enough for them.
    pub fn validate(&self) -> Result<(), String> {
        let rate = self.rate.unwrap_or(f64::MAX);
        let is_aliased = |feature: &&Feature| match feature {
            Feature::Spectrum(Bands::Fixed { low, .. })
            | Feature::Envelope(Bands::Fixed { low, .. }) => *low >= rate / 2.0,
            Feature::Velocity => VELOCITY_BAND.start >= rate / 2.0,
            _ => false,
        };
        let mut features = self.features.iter().enumerate();
        if self.features.is_empty() {
            Err("`features` is empty; expected at least one, such as \"last\"".into())
        } else if !rate.is_normal() || rate < 0.0 {
            Err(format!("`rate` must be above zero, but is {rate}"))
        } else if let Some(feature) = self.features.iter().find(is_aliased) {
            Err(format!("the band of `{feature}` is above half of `rate`, which is {rate}"))
        } else if let Some((_, feature)) =
            features.find(|&(index, feature)| self.features[..index].contains(feature))
        {
            Err(format!("the feature `{feature}` is listed twice"))
        } else {
            Ok(())
        }
    }

    /// Whether any feature depends on all readings of a round, and so is affected by lost ones.
    pub(crate) fn uses_all_samples(&self) -> bool {
        self.features.iter().any(|&feature| feature != Feature::Last)
    }
}
