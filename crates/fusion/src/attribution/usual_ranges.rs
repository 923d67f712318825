//! The range that each feature has in the training examples of the classes that are not alarms.

use std::collections::BTreeMap;
use std::fmt;

use reticent_learn::{Example, Learner};
use reticent_model::{DeviceId, Evidence, Label, Model, Scaling};
use reticent_protocol::Name;
use serde::{Deserialize, Serialize};

use crate::devices::Device;
use crate::plan::Plan;

/// The limit on sampled examples times features. The ranges are fitted after each training run.
const MAX_SAMPLED_VALUES: usize = 300_000;
const MIN_SAMPLED_EXAMPLES: usize = 50;
const MAX_SAMPLED_EXAMPLES: usize = 1_000;
/// The half width, in spreads, of a range that is derived from a model's scaling.
const FALLBACK_SPREADS: f32 = 2.0;

/// The 1st and 99th percentile of a feature.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct UsualRange {
    /// The lower bound.
    pub low: f32,
    /// The upper bound.
    pub high: f32,
}

impl UsualRange {
    fn from_values(values: &mut [f32]) -> Option<Self> {
        let last = values.len().checked_sub(1)?;
        let mut select_rank = |rank| *values.select_nth_unstable_by(rank, f32::total_cmp).1;
        Some(UsualRange { low: select_rank(last / 100), high: select_rank(last - last / 100) })
    }

    fn from_scaling(scaling: &Scaling, feature: usize) -> Option<Self> {
        let (centre, spread) = (scaling.centres[feature], scaling.spreads[feature]);
        let half_width = FALLBACK_SPREADS * spread.abs();
        (spread != Scaling::UNFITTED_SPREAD)
            .then_some(UsualRange { low: centre - half_width, high: centre + half_width })
    }

    /// Returns the distance of `value` from the range, in multiples of its width, or 0 if `value` is
    /// inside it or not finite. The width of a constant feature is its magnitude, or 1 for zero.
    pub(crate) fn compute_deviation(self, value: f32) -> f64 {
        let [low, high, value] = [self.low, self.high, value].map(f64::from);
        let width = [high - low, low.abs()].into_iter().find(|&width| width > 0.0).unwrap_or(1.0);
        if value.is_finite() { (low - value).max(value - high).max(0.0) / width } else { 0.0 }
    }
}

/// A feature's value in one round, with its usual range.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FeatureReading {
    /// The device that has the feature.
    pub device: Name,
    /// The feature's name.
    pub feature: String,
    /// The value, which is finite.
    pub value: f32,
    /// The range in the training examples.
    pub usual: UsualRange,
}

impl FeatureReading {
    pub(crate) fn compute_deviation(&self) -> f64 {
        self.usual.compute_deviation(self.value)
    }
}

/// Formats as `bearing.rms is 9.8, usually 0.8 to 1.2`.
impl fmt::Display for FeatureReading {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let FeatureReading { device, feature, value, usual: UsualRange { low, high } } = self;
        // Three significant digits, and more if the range is narrow for its magnitude.
        let extra_digits = (high.abs().max(low.abs()) / (high - low)).log10();
        let decimals = 2 + if extra_digits.is_finite() { extra_digits as usize } else { 0 };
        let format_number = |number: &f32| {
            let scientific = format!("{number:.decimals$e}");
            match scientific.parse::<f32>() {
                Ok(rounded) if rounded == 0.0 || (1e-4..1e9).contains(&rounded.abs()) => {
                    rounded.to_string()
                }
                _ => scientific,
            }
        };
        write!(formatter, "{device}.{feature} is {}", format_number(value))?;
        write!(formatter, ", usually {}", format_number(low))?;
        if low < high { write!(formatter, " to {}", format_number(high)) } else { Ok(()) }
    }
}

/// The usual ranges of a fleet. They are derived from the learner, and so are not stored.
#[derive(Debug, Default)]
pub struct UsualRanges(BTreeMap<DeviceId, Vec<Option<UsualRange>>>);

impl UsualRanges {
    /// Fits the ranges of the members of `model` to an even sample of the `learner`'s examples. A
    /// feature without examples, as in an imported model, gets its range from the model's scaling.
    pub fn fit(plan: &Plan, model: &Model, learner: &Learner) -> Self {
        let is_usual = |examples: &&[Example]| {
            let label = examples.first().map(|example| &example.label);
            !matches!(label, Some(Label::Class(class)) if plan.is_alarm(class))
        };
        let strata = Vec::from_iter(learner.iter_examples_by_class().filter(is_usual));
        let widths = model.members.iter().map(|member| member.branch.scaling.width());
        let sample_size = (MAX_SAMPLED_VALUES / widths.sum::<usize>().max(1))
            .clamp(MIN_SAMPLED_EXAMPLES, MAX_SAMPLED_EXAMPLES);
        let example_count: usize = strata.iter().map(|examples| examples.len()).sum();
        let step = example_count.div_ceil(sample_size).max(1);
        let sample = Vec::from_iter(strata.iter().flat_map(|stratum| stratum.iter().step_by(step)));

        let mut values = Vec::new();
        let ranges = model.members.iter().map(|member| {
            let slices = Vec::from_iter(sample.iter().filter_map(|example| {
                Evidence::get(&example.evidence, member.device).slice.as_deref()
            }));
            let scaling = &member.branch.scaling;
            let fit_feature = |feature| {
                values.clear();
                values.extend(slices.iter().filter_map(|slice| slice.get(feature).copied()));
                values.retain(|value: &f32| value.is_finite());
                UsualRange::from_values(&mut values)
                    .or_else(|| UsualRange::from_scaling(scaling, feature))
            };
            (member.device, (0..scaling.width()).map(fit_feature).collect())
        });
        UsualRanges(ranges.collect())
    }

    pub fn get(&self, device: DeviceId, feature: usize) -> Option<UsualRange> {
        *self.0.get(&device)?.get(feature)?
    }

    /// Returns the deviation of each feature of `slice` that has a usual range.
    pub fn compute_deviations(&self, device: DeviceId, slice: &[f32]) -> impl Iterator<Item = f64> {
        let ranges = self.0.get(&device).into_iter().flatten();
        ranges.zip(slice).filter_map(|(range, &value)| Some((*range)?.compute_deviation(value)))
    }

    /// Returns the features of the `slice` of `device` that are outside their usual range.
    pub fn list_unusual_features(
        &self,
        id: DeviceId,
        device: &Device,
        slice: &[f32],
    ) -> impl Iterator<Item = FeatureReading> {
        device.features.iter().zip(slice).enumerate().filter_map(move |(index, (name, &value))| {
            let usual = self.get(id, index).filter(|usual| usual.compute_deviation(value) > 0.0)?;
            Some(FeatureReading {
                device: device.name.clone(),
                feature: name.clone(),
                value,
                usual,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::{build_name, build_settings, train_predictor};

    #[test]
    fn reading_is_rounded_to_the_precision_of_its_range() {
        for (value, low, high, expected) in [
            (9.8012, 0.8, 1.2, "9.8, usually 0.8 to 1.2"),
            (1013.264, 1012.51, 1012.94, "1013.26, usually 1012.51 to 1012.94"),
            (-3e30, 0.0, 0.0, "-3.00e30, usually 0"),
        ] {
            let (device, usual) = (build_name(0), UsualRange { low, high });
            let reading = FeatureReading { device, feature: "x".into(), value, usual };
            assert_eq!(reading.to_string(), format!("device0.x is {expected}"));
        }
    }

    #[test]
    fn range_excludes_alarm_classes_and_extreme_percentiles() {
        let mut settings = build_settings();
        settings.alarms = vec!["high".into()];
        let (plan, mut learner) = (settings.try_into().unwrap(), Learner::new(0));
        let predictor = train_predictor(&plan);
        let fit_range = |learner: &Learner| {
            UsualRanges::fit(&plan, predictor.model(), learner).get(DeviceId(0), 0).unwrap()
        };
        let fallback = fit_range(&learner);
        assert!(fallback.low < 5.0 && fallback.high > 35.0, "{fallback:?}");
        for index in 0..400_u16 {
            learner.add_example(Example {
                origin: reticent_learn::Origin::Row(index.into()),
                label: Label::Class(["low", "high"][usize::from(index > 200)].into()),
                evidence: vec![Evidence::from_slice([f32::from(index)])],
            });
        }
        assert_eq!(fit_range(&learner), UsualRange { low: 2.0, high: 198.0 });
    }
}
