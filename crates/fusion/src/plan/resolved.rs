//! Validated settings, with everything that is derived from them.

use std::collections::BTreeSet;
use std::ops::{Deref, Range};
use std::time::Duration;

use reticent_learn::Imputation;
use reticent_model::{Task, is_same_class};
use reticent_protocol::{DeviceConfig, Round};

use crate::plan::capabilities::Capabilities;
use crate::plan::policy::{Policy, PolicyComponent};
use crate::plan::settings::{InvalidSetting, Settings};

/// Validated [`Settings`], to which it dereferences.
#[derive(Clone, Debug)]
pub struct Plan {
    /// How much earlier than necessary a round with held slices closes. It is at most `grace`. With
    /// zero, the default, consecutive rounds close together and share a commit.
    pub close_lead: Duration,
    settings: Settings,
    components: BTreeSet<PolicyComponent>,
    capabilities: Capabilities,
    device_config: DeviceConfig,
}

impl TryFrom<Settings> for Plan {
    type Error = InvalidSetting;

    fn try_from(settings: Settings) -> Result<Plan, InvalidSetting> {
        settings.validate()?;
        let Settings { sampling, timing, .. } = &settings;
        Ok(Plan {
            close_lead: Duration::ZERO,
            components: sampling.list_components(),
            capabilities: Capabilities::resolve(sampling, timing),
            device_config: sampling.build_device_config(*timing),
            settings,
        })
    }
}

impl Deref for Plan {
    type Target = Settings;

    fn deref(&self) -> &Settings {
        &self.settings
    }
}

impl Plan {
    /// The sampling policy.
    pub fn policy(&self) -> Policy {
        self.sampling.policy
    }

    /// The fraction of slices that may be sent.
    pub fn budget(&self) -> f32 {
        self.sampling.resolve_budget()
    }

    /// How a withheld slice is imputed.
    pub fn imputation(&self) -> Imputation {
        self.capabilities.imputation
    }

    /// Whether `class` is in the `alarms` setting.
    pub fn is_alarm(&self, class: &str) -> bool {
        self.alarms.iter().any(|alarm| is_same_class(alarm, class))
    }

    /// Returns the policy and its disabled components, such as `adaptive -gate`.
    pub(crate) fn describe_policy(&self) -> String {
        let disabled = self.sampling.without.iter().map(|component| format!(" -{component}"));
        self.policy().to_string() + &String::from_iter(disabled)
    }

    pub(crate) fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    pub(crate) fn device_config(&self) -> DeviceConfig {
        self.device_config
    }

    pub(crate) fn has(&self, component: PolicyComponent) -> bool {
        self.components.contains(&component)
    }

    /// Returns the indices of the classes of `task` that are alarms.
    pub(crate) fn find_alarm_classes(&self, task: &Task) -> impl Iterator<Item = usize> {
        (0..task.classes().len()).filter(|&class| self.is_alarm(&task.classes()[class]))
    }

    /// Whether `rounds` contains the last round of a batch.
    pub(crate) fn ends_batch(&self, rounds: &Range<Round>) -> bool {
        ends_interval(rounds, self.batch_rounds.into())
    }
}

/// Whether `rounds` contains the last round of an interval. Intervals start at multiples of
/// `interval_rounds`.
pub fn ends_interval(rounds: &Range<Round>, interval_rounds: u64) -> bool {
    rounds.start.0 / interval_rounds < rounds.end.0 / interval_rounds
}
