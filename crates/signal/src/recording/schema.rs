//! Assigns a role to each column from its name and the options, across all files of a recording.

use std::collections::HashMap;
use std::time::Duration;

use reticent_protocol::Name;

use super::pattern::PatternList;
use crate::duration::HumanDuration;
use crate::error::{Error, ErrorKind};
use crate::limits::MAX_COLUMNS;
use crate::options::{Scoped, TableOptions};
use crate::summary::format_list;
use crate::target::{is_target_name, strip_target_prefix};
use crate::window::{Feature, WindowConfig};

/// The use of a column. The order of the variants is the order of a series' values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Role {
    /// The index in [`Schema::fields`].
    Field(usize),
    /// A positive `max_age` means that the column records only changes.
    Label {
        max_age: Duration,
    },
    /// `index` is the index in [`Schema::targets`].
    Target {
        index: usize,
        max_age: Duration,
    },
    Split,
}

/// A column of readings of one device, as a `[[source]]` field would provide it.
#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    /// The name of the device.
    pub device: String,
    /// The name from which the names of its features are derived.
    pub name: String,
    /// The name of the column in the input.
    pub column: String,
    /// How its readings become features.
    pub config: WindowConfig,
    /// Orders fields by `--device` option, and then by pattern.
    pub(super) rank: [usize; 2],
}

/// A column that may be a [`Field`].
pub(super) struct FieldCandidate<'a> {
    pub name: &'a str,
    /// Another name that patterns can match: `STEM.COLUMN`, if there are several files.
    pub alias: Option<String>,
    /// The device of the column if there is no `--device` option.
    pub default_device: Option<&'a str>,
    /// The `max_age` if there is no `--max-age` option.
    pub default_max_age: Duration,
}

pub(super) struct Target {
    pub name: String,
    pub column: String,
}

pub(super) struct Schema<'a> {
    options: &'a TableOptions,
    devices: Vec<PatternList>,
    features: ScopedOption<'a, Vec<Feature>>,
    max_ages: ScopedOption<'a, HumanDuration>,
    rates: ScopedOption<'a, f64>,
    pub fields: Vec<Field>,
    /// The index in `fields` by lower-case `device.name`.
    field_indexes: HashMap<String, usize>,
    pub targets: Vec<Target>,
    pub label_column: Option<String>,
    pub split_column: Option<String>,
    /// Every column name so far, for error messages.
    known_names: Vec<String>,
}

impl<'a> Schema<'a> {
    pub fn new(options: &'a TableOptions) -> Self {
        Self {
            options,
            devices: options.devices.iter().map(|device| PatternList::new(&device.globs)).collect(),
            features: ScopedOption::new(&options.features),
            max_ages: ScopedOption::new(&options.max_age),
            rates: ScopedOption::new(&options.rate),
            fields: Vec::new(),
            field_indexes: HashMap::new(),
            targets: Vec::new(),
            label_column: None,
            split_column: None,
            known_names: Vec::new(),
        }
    }

    /// Records that a column called `name` exists.
    pub fn add_name(&mut self, name: &str) -> Result<(), Error> {
        if !name.is_empty() && !self.known_names.iter().take(100).any(|known| known == name) {
            self.known_names.push(name.into());
        }
        match self.fields.len() {
            count @ MAX_COLUMNS.. => {
                Err(ErrorKind::TooManyColumns { count: count + 1, limit: MAX_COLUMNS }.into())
            }
            _ => Ok(()),
        }
    }

    /// Whether `name` is the label or a target, by option or by convention.
    pub fn is_outcome_name(&self, name: &str) -> bool {
        self.is_label(name)
            || self.is_target(name)
            || name.eq_ignore_ascii_case("label")
            || is_target_name(name)
    }

    fn has_outcome_option(&self) -> bool {
        self.options.columns.label.is_some() || !self.options.columns.targets.is_empty()
    }

    fn is_label(&self, name: &str) -> bool {
        let default = (!self.has_outcome_option()).then_some("label");
        self.options
            .columns
            .label
            .as_deref()
            .or(default)
            .is_some_and(|label| is_same_name(label, name))
    }

    fn is_target(&self, name: &str) -> bool {
        self.options.columns.targets.iter().any(|target| is_same_name(target, name))
            || !self.has_outcome_option() && is_target_name(name)
    }

    /// Returns the role of the column `name` if it is the label, a target or the split.
    /// `default_max_age` is positive if the column records only changes.
    pub fn assign_outcome(
        &mut self,
        name: &str,
        default_max_age: Duration,
    ) -> Result<Option<Role>, Error> {
        let mut resolve_max_age = || match default_max_age {
            Duration::ZERO => Duration::ZERO,
            default => self.max_ages.resolve(&[name]).last().map_or(default, |max_age| max_age.0),
        };
        let is_overridden = self.options.labels.is_some();
        let max_age = resolve_max_age();
        let (role, description) = if self.is_label(name) && !is_overridden {
            self.label_column = Some(name.into());
            (Role::Label { max_age }, "the label")
        } else if self.is_target(name) && !is_overridden {
            let target = strip_target_prefix(name);
            let index = self.targets.iter().position(|known| is_same_name(&known.name, target));
            let index = index.unwrap_or_else(|| {
                self.targets.push(Target { name: target.into(), column: name.into() });
                self.targets.len() - 1
            });
            (Role::Target { index, max_age }, "a target")
        } else if name.eq_ignore_ascii_case("split") {
            self.split_column = Some(name.into());
            (Role::Split, "the split")
        } else {
            return Ok(None);
        };
        self.check_is_no_field(name, description).map(|()| Some(role))
    }

    /// Fails if a `--device` option names the column `name`, whose role is `description`.
    pub fn check_is_no_field(&self, name: &str, description: &str) -> Result<(), Error> {
        match self.devices.iter().position(|patterns| patterns.contains(name)) {
            Some(index) => {
                let field = format!("a feature of {}", self.options.devices[index].name);
                Err(Error::from(ErrorKind::ConflictingRoles(description.into(), field))
                    .in_column(name))
            }
            None => Ok(()),
        }
    }

    /// Returns the role of `candidate` if it belongs to a device.
    pub fn assign_field(&mut self, candidate: &FieldCandidate) -> Result<Option<Role>, Error> {
        let in_column = |kind: ErrorKind| Error::from(kind).in_column(candidate.name);
        let Some((device, rank)) = self.find_device(candidate).map_err(in_column)? else {
            return Ok(None);
        };
        let device = parse_device_name(device)
            .ok_or_else(|| in_column(ErrorKind::DeviceName(device.into())))?;
        let name = match split_dotted(candidate.name) {
            Some((prefix, name)) if sanitize_device_name(prefix).eq_ignore_ascii_case(&device) => {
                name
            }
            _ => candidate.name,
        };
        let qualified_name = format!("{device}.{name}");
        let next_index = self.fields.len();
        let index = *self.field_indexes.entry(qualified_name.to_lowercase()).or_insert(next_index);
        if index == next_index {
            let names = [&device, candidate.name, name, &qualified_name];
            let features = self.features.resolve(&names).into_iter().flatten().copied();
            let config = WindowConfig {
                features: Some(Vec::from_iter(features))
                    .filter(|list| !list.is_empty())
                    .unwrap_or(vec![Feature::Last]),
                max_age: self
                    .max_ages
                    .resolve(&names)
                    .last()
                    .map_or(candidate.default_max_age, |max_age| max_age.0),
                rate: self.rates.resolve(&names).last().copied().copied(),
            };
            config.validate().map_err(|message| in_column(ErrorKind::InvalidOption(message)))?;
            self.fields.push(Field {
                device,
                name: name.into(),
                column: candidate.name.into(),
                config,
                rank,
            });
        }
        Ok(Some(Role::Field(index)))
    }

    /// Returns the device of `candidate`, and its rank.
    fn find_device<'b>(
        &mut self,
        candidate: &FieldCandidate<'b>,
    ) -> Result<Option<(&'b str, [usize; 2])>, ErrorKind>
    where
        'a: 'b,
    {
        // An outcome becomes a feature only by its exact name, so that it cannot leak by accident.
        let is_named = self.devices.iter().any(|patterns| patterns.contains(candidate.name));
        if candidate.name.is_empty() || self.is_outcome_name(candidate.name) && !is_named {
            return Ok(None);
        }
        if self.devices.is_empty() {
            return Ok(candidate.default_device.map(|device| (device, [0, 0])));
        }
        let mut found: Option<(&str, _)> = None;
        for (index, (patterns, device)) in
            self.devices.iter_mut().zip(&self.options.devices).enumerate()
        {
            let by_alias = candidate.alias.as_ref().and_then(|alias| patterns.match_name(alias));
            match (patterns.match_name(candidate.name).or(by_alias), found) {
                (Some(pattern), None) => found = Some((&device.name, [index, pattern])),
                (Some(_), Some((other, _))) if !other.eq_ignore_ascii_case(&device.name) => {
                    let [first, second] =
                        [other, &device.name].map(|name| format!("a feature of {name}"));
                    return Err(ErrorKind::ConflictingRoles(first, second));
                }
                _ => {}
            }
        }
        Ok(found)
    }

    /// Checks, once all columns are known, that there is an outcome and a device, and that every
    /// option matched a column.
    pub fn validate(&self) -> Result<(), ErrorKind> {
        let columns = format_list(&self.known_names, 24);
        let options = &self.options.columns;
        let has_labels_file = self.options.labels.is_some();
        let is_unknown = |name: &&String| {
            !has_labels_file && !self.known_names.iter().any(|known| is_same_name(name, known))
        };
        let unmatched = [
            ("--label", options.label.iter().find(is_unknown).map(String::as_str)),
            ("--target", options.targets.iter().find(is_unknown).map(String::as_str)),
            ("--device", self.devices.iter().find_map(PatternList::find_unmatched)),
        ];
        let unmatched_scopes = [
            ("--features", self.features.find_unmatched()),
            ("--max-age", self.max_ages.find_unmatched()),
            ("--rate", self.rates.find_unmatched()),
        ];
        let check = |unmatched: [(&'static str, Option<&str>); 3]| {
            unmatched.into_iter().try_for_each(|(option, name)| match name {
                Some(name) => Err(ErrorKind::NoSuchColumn {
                    option,
                    name: name.into(),
                    columns: columns.clone(),
                }),
                None => Ok(()),
            })
        };
        check(unmatched)?;
        match (&self.label_column, self.targets.is_empty()) {
            (None, true) if !has_labels_file => Err(ErrorKind::NoOutcome(columns)),
            (Some(_), false) => Err(ErrorKind::TwoOutcomes),
            _ if self.fields.is_empty() => Err(ErrorKind::NoDevices(columns)),
            _ => check(unmatched_scopes),
        }
    }
}

/// The values of a repeatable `[GLOB=]VALUE` option.
struct ScopedOption<'a, T> {
    values: &'a [Scoped<T>],
    patterns: Vec<Option<PatternList>>,
}

impl<'a, T> ScopedOption<'a, T> {
    fn new(values: &'a [Scoped<T>]) -> Self {
        let patterns = values.iter().map(|scoped| scoped.globs.as_deref().map(PatternList::new));
        Self { values, patterns: patterns.collect() }
    }

    /// Returns the last value whose pattern matches any of `names`, or else all unscoped values.
    fn resolve(&mut self, names: &[&str]) -> Vec<&'a T> {
        let (mut scoped, mut unscoped) = (None, Vec::new());
        for (Scoped { value, .. }, patterns) in self.values.iter().zip(&mut self.patterns) {
            match patterns
                .as_mut()
                .map(|patterns| names.iter().filter_map(|name| patterns.match_name(name)).count())
            {
                None => unscoped.push(value),
                Some(0) => {}
                Some(_) => scoped = Some(value),
            }
        }
        scoped.map_or(unscoped, |value| vec![value])
    }

    fn find_unmatched(&self) -> Option<&str> {
        self.patterns.iter().flatten().find_map(PatternList::find_unmatched)
    }
}

fn is_same_name(option: &str, column: &str) -> bool {
    option.trim().to_lowercase() == column.to_lowercase()
}

/// Splits `device.feature` at its first dot.
pub(super) fn split_dotted(name: &str) -> Option<(&str, &str)> {
    let (device, feature) = name.split_once('.')?;
    (!device.is_empty() && !feature.is_empty()).then(|| (device.trim(), feature.trim()))
}

/// Returns `text` with underscores for spaces, if that is a valid device name.
pub(super) fn parse_device_name(text: &str) -> Option<String> {
    Some(text.trim().replace(' ', "_")).filter(|name| name.parse::<Name>().is_ok())
}

/// Replaces each character that a device name cannot contain with an underscore.
pub(super) fn sanitize_device_name(text: &str) -> String {
    text.chars().map(|c| parse_device_name(&c.to_string()).unwrap_or("_".into())).collect()
}
