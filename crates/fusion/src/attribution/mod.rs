//! Explains predictions: which devices and features they rest on, and what each device is worth.

mod contributions;
mod device_value;
mod usual_ranges;

pub use self::contributions::{RoundInput, compute_contributions};
pub use self::device_value::{DeviceValue, DeviceValueEstimator};
pub use self::usual_ranges::{FeatureReading, UsualRange, UsualRanges};
