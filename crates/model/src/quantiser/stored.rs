//! Serialises a feature's quantiser as `[low, step, log_scale, prediction]`. A uniform grid without
//! a prediction is `[low, step]`, which is the only form that format 1 has.

use std::fmt;

use serde::de::{Error, SeqAccess, Visitor};
use serde::ser::SerializeSeq;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{FeatureQuantiser, Grid, Prediction};

impl Serialize for FeatureQuantiser {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Grid { low, step, log_scale } = self.grid;
        let is_plain = log_scale.is_none() && self.prediction == Prediction::default();
        let mut sequence = serializer.serialize_seq(Some(if is_plain { 2 } else { 4 }))?;
        sequence.serialize_element(&low)?;
        sequence.serialize_element(&step)?;
        if !is_plain {
            sequence.serialize_element(&log_scale)?;
            sequence.serialize_element(&self.prediction)?;
        }
        sequence.end()
    }
}

impl<'de> Deserialize<'de> for FeatureQuantiser {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(FeatureVisitor)
    }
}

struct FeatureVisitor;

impl<'de> Visitor<'de> for FeatureVisitor {
    type Value = FeatureQuantiser;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("[low, step] or [low, step, log_scale, prediction]")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<Self::Value, A::Error> {
        let low = sequence.next_element()?.ok_or_else(|| Error::invalid_length(0, &self))?;
        let step = sequence.next_element()?.ok_or_else(|| Error::invalid_length(1, &self))?;
        let (log_scale, prediction) = match sequence.next_element()? {
            Some(log_scale) => (log_scale, sequence.next_element()?.unwrap_or_default()),
            None => (None, Prediction::default()),
        };
        Ok(FeatureQuantiser { grid: Grid { low, step, log_scale }, prediction })
    }
}
