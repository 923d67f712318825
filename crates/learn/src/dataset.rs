//! The examples and classes that the labels in force define, and the edits that change them.

use std::collections::BTreeSet;
use std::sync::Arc;

use reticent_model::{DeviceId, Evidence, Label, MAX_CLASSES};
use reticent_protocol::Round;
use serde::{Deserialize, Serialize};

use crate::train::replay::ReplayBuffer;
use crate::{Example, Origin};

/// A change to the examples other than a new label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Edit {
    /// Deletes the examples of these rounds.
    #[serde(rename = "clear_labels")]
    ClearLabels(Vec<Round>),
    /// Renames a class, or merges it into an existing one.
    #[serde(rename = "rename_class")]
    RenameClass {
        /// The current name.
        #[serde(rename = "from")]
        from: Arc<str>,
        /// The new name.
        #[serde(rename = "to")]
        to: Arc<str>,
    },
    /// Deletes a class and its examples, even if it came with an imported model.
    #[serde(rename = "delete_class")]
    DeleteClass(Arc<str>),
    /// Transfers what was learned of one device to its successor.
    #[serde(rename = "replace_device")]
    ReplaceDevice(Replacement),
}

/// A device that continues another one, possibly with other features.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Replacement {
    /// The retired device.
    #[serde(rename = "old")]
    pub old: DeviceId,
    /// Its successor.
    #[serde(rename = "new")]
    pub new: DeviceId,
    /// For each feature of `new`, its index among those of `old`.
    #[serde(rename = "sources")]
    pub sources: Vec<Option<usize>>,
}

impl Replacement {
    /// Moves the evidence of `old` to `new`. A feature that `old` lacked becomes NaN.
    fn apply(&self, round: &mut Vec<Evidence>) {
        let Evidence { slice, verdict, held_since } =
            round.get_mut(self.old.0).map_or_default(std::mem::take);
        let slice = slice.map(|slice| {
            let get_value = |source: &Option<usize>| slice.get((*source)?).copied();
            self.sources.iter().map(|source| get_value(source).unwrap_or(f32::NAN)).collect()
        });
        let moved = Evidence { slice, verdict, held_since };
        if !moved.is_empty() && Evidence::get(round, self.new).slice.is_none() {
            moved.insert_into(round, self.new);
        }
    }
}

/// The examples, and the state that is needed to load them again.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Dataset {
    /// Applied in order to every example that is added, so stored examples need no rewriting.
    #[serde(rename = "replacements")]
    replacements: Vec<Replacement>,
    /// Verdicts up to this origin refer to an earlier order of the classes, and are dropped.
    #[serde(rename = "verdict_cutoff")]
    verdict_cutoff: Option<Origin>,
    /// The sum, over examples changed since the network was built, of one over their class's size.
    #[serde(rename = "edited_fraction")]
    pub edited_fraction: f32,
    #[serde(skip)]
    pub replay: ReplayBuffer,
}

impl Dataset {
    /// Returns a copy without the examples.
    pub fn copy_metadata(&self) -> Self {
        let (replacements, replay) = (self.replacements.clone(), ReplayBuffer::default());
        Dataset { replacements, replay, ..*self }
    }

    /// Inserts `example`, and returns whether that changed an earlier label. An example without
    /// slices only relabels an earlier one, whose round may have expired from the archive since.
    pub fn insert(&mut self, mut example: Example) -> bool {
        let earlier = self.replay.get(example.origin);
        match earlier {
            _ if example.has_slices() => self.normalise(&mut example),
            Some(earlier) => example.evidence.clone_from(&earlier.evidence),
            None => return false,
        }
        let relabelled = earlier.filter(|earlier| earlier.label != example.label);
        let class_size = relabelled.map(|earlier| {
            self.replay.count_stratum(earlier).min(self.replay.count_stratum(&example) + 1)
        });
        self.edited_fraction += class_size.map_or(0.0, |size| 1.0 / size as f32);
        self.replay.insert(example);
        class_size.is_some()
    }

    /// Applies the device replacements and the verdict cutoff to `example`.
    pub fn normalise(&self, example: &mut Example) {
        self.replacements.iter().for_each(|replacement| replacement.apply(&mut example.evidence));
        if Some(example.origin) <= self.verdict_cutoff {
            example.evidence.iter_mut().for_each(|evidence| evidence.verdict = None);
        }
    }

    /// Applies `edit` to the examples, and returns the origins that must be stored again or deleted.
    pub fn apply_edit(&mut self, edit: &Edit) -> BTreeSet<Origin> {
        let list_origins =
            |class| self.replay.get_class(class).iter().map(|example| example.origin).collect();
        let origins: BTreeSet<_> = match edit {
            Edit::ClearLabels(rounds) => rounds.iter().copied().map(Origin::Round).collect(),
            Edit::RenameClass { from: class, .. } | Edit::DeleteClass(class) => list_origins(class),
            Edit::ReplaceDevice(replacement) => {
                self.replay.update_evidence(|round| replacement.apply(round));
                self.replacements.retain(|earlier| earlier.old != replacement.new);
                self.replacements.push(replacement.clone());
                self.edited_fraction = 1.0;
                BTreeSet::new()
            }
        };
        for &origin in &origins {
            let Some(example) = self.replay.remove(origin) else { continue };
            if let Edit::RenameClass { to, .. } = edit {
                self.replay.insert(Example { label: Label::Class(to.clone()), ..example });
            } else {
                self.edited_fraction += 1.0 / (self.replay.count_stratum(&example) + 1) as f32;
            }
        }
        origins
    }

    /// Drops all verdicts so far, because the class indices in them have changed.
    pub fn invalidate_verdicts(&mut self) {
        self.verdict_cutoff = self.replay.iter().next_back().map(|example| example.origin);
        self.replay
            .update_evidence(|round| round.iter_mut().for_each(|evidence| evidence.verdict = None));
    }

    /// Returns those of `known` that have examples or are `imported`, then the classes that are not
    /// in `known`, in the order of their first examples.
    pub fn list_classes(&self, known: &[Arc<str>], imported: &[Option<Arc<str>>]) -> Vec<Arc<str>> {
        let is_retained = |class: &&Arc<str>| {
            !self.replay.get_class(class).is_empty() || imported.contains(&Some((*class).clone()))
        };
        let mut first_examples = Vec::from_iter(self.replay.iter_strata().map(|all| &all[0]));
        first_examples.sort_by_key(|example| example.origin);
        let named = first_examples.into_iter().filter_map(|example| match &example.label {
            Label::Class(name) => Some(name),
            Label::Targets(_) => None,
        });
        let mut seen = BTreeSet::new();
        let classes = known.iter().filter(is_retained).chain(named);
        classes.filter(|&class| seen.insert(class)).take(MAX_CLASSES).cloned().collect()
    }
}
