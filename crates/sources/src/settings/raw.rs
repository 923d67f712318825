//! A `[[source]]` table before validation. `docs/sources.md` describes the keys.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use reticent_service::mqtt::Address;
use reticent_signal::{DateOrder, DecimalMark, Feature, HumanDuration, TimeUnit};
use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct RawSource {
    pub stdin: Option<bool>,
    pub file: Option<PathBuf>,
    pub command: Option<String>,
    pub serial: Option<PathBuf>,
    pub baud: Option<u32>,
    pub mqtt: Option<Address>,
    pub username: Option<String>,
    pub password_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub certificate_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub topic: Option<String>,
    pub availability_topic: Option<String>,

    #[serde(deserialize_with = "deserialize_fields")]
    pub fields: Vec<RawField>,
    #[serde(rename = "match")]
    pub filters: Option<BTreeMap<String, Scalar>>,
    pub separator: Option<char>,
    pub decimal: Option<DecimalMark>,
    pub missing: Option<Vec<Scalar>>,
    pub words: Option<BTreeMap<String, f64>>,

    pub time: Option<String>,
    pub time_unit: Option<TimeUnit>,
    pub date_order: Option<DateOrder>,
    pub timezone: Option<String>,
    pub trust_time: Option<bool>,

    pub features: Option<Vec<Feature>>,
    pub max_age: Option<HumanDuration>,
    pub rate: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct RawField {
    pub name: String,
    pub path: Option<String>,
    pub topic: Option<String>,
    pub availability_topic: Option<String>,
    pub missing: Option<Vec<Scalar>>,
    pub words: Option<BTreeMap<String, f64>>,
    pub features: Option<Vec<Feature>>,
    pub max_age: Option<HumanDuration>,
    pub rate: Option<f64>,
}

/// A setting that is compared with the text of a cell.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(untagged, expecting = "expected a string, a number or a boolean")]
pub enum Scalar {
    Boolean(bool),
    Integer(i64),
    Float(f64),
    Text(String),
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Boolean(value) => value.fmt(f),
            Self::Integer(value) => value.fmt(f),
            Self::Float(value) => value.fmt(f),
            Self::Text(value) => value.fmt(f),
        }
    }
}

/// Accepts `"x"` for `{ name = "x" }`. An untagged enum would not report which key is invalid.
fn deserialize_fields<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<RawField>, D::Error> {
    struct Entry(RawField);

    impl<'de> Deserialize<'de> for Entry {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            deserializer.deserialize_any(FieldVisitor).map(Self)
        }
    }

    Ok(Vec::deserialize(deserializer)?.into_iter().map(|Entry(field)| field).collect())
}

struct FieldVisitor;

impl<'de> Visitor<'de> for FieldVisitor {
    type Value = RawField;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a name, or a table with a `name`")
    }

    fn visit_str<E>(self, name: &str) -> Result<RawField, E> {
        Ok(RawField { name: name.into(), ..RawField::default() })
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<RawField, A::Error> {
        RawField::deserialize(MapAccessDeserializer::new(table))
    }
}
