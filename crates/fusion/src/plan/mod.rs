//! The settings of a fleet, their validation, and the policy resolved into capabilities.

mod capabilities;
mod policy;
mod resolved;
mod sampling;
mod settings;

pub use self::capabilities::{PushEncoding, PushSchedule};
pub use self::policy::{Policy, PolicyComponent, SliceReason};
pub use self::resolved::{Plan, ends_interval};
pub use self::sampling::Sampling;
pub use self::settings::{InvalidSetting, Settings};
