//! A labelled round, as training stores it.

use reticent_model::{Evidence, Label};
use reticent_protocol::Round;
use serde::{Deserialize, Serialize};

/// The identity of an example. Table rows are ordered before all rounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Origin {
    /// A row of the table that the site was initialised from.
    #[serde(rename = "Row")]
    Row(u64),
    /// A round of the fleet.
    #[serde(rename = "Round")]
    Round(Round),
}

impl Origin {
    /// Returns the rounds or rows since `earlier`, or `None` if only one of them is a round.
    pub(crate) fn since(self, earlier: Origin) -> Option<u64> {
        let is_comparable = std::mem::discriminant(&self) == std::mem::discriminant(&earlier);
        is_comparable.then(|| self.index().saturating_sub(earlier.index()))
    }

    /// The row or round number.
    pub(crate) fn index(self) -> u64 {
        let (Origin::Row(index) | Origin::Round(Round(index))) = self;
        index
    }
}

/// A labelled round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Example {
    /// A later example with the same origin replaces this one.
    #[serde(rename = "origin")]
    pub origin: Origin,
    /// What each device sent, by device index.
    #[serde(rename = "evidence")]
    pub evidence: Vec<Evidence>,
    /// The class or the target values.
    #[serde(rename = "label")]
    pub label: Label,
}

impl Example {
    /// Whether any device sent a slice. An example without one is not trained on.
    pub fn has_slices(&self) -> bool {
        self.evidence.iter().any(|evidence| evidence.slice.is_some())
    }
}
