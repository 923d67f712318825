//! Renames, merges or deletes a class in bounded steps, so that it delays no prediction.

use std::sync::Arc;

use reticent_fusion::{Archive, Event};
use reticent_model::Label;
use reticent_protocol::Round;
use serde::{Deserialize, Serialize};

use super::Host;
use super::label_queue::{Completion, LabelCallback};

/// The most labels that one step reads.
const MAX_SCANNED_LABELS: usize = 10_000;

/// An edit that has reached the labels before `next_round`.
#[derive(Serialize, Deserialize)]
pub struct PendingClassEdit {
    #[serde(rename = "class")]
    class: Arc<str>,
    /// `None` deletes the class.
    #[serde(rename = "replacement")]
    replacement: Option<Arc<str>>,
    #[serde(rename = "next_round")]
    next_round: Round,
}

impl Host {
    /// Queues the renaming of `class` to `replacement`, which merges the two if that exists. With
    /// `None`, the class and its labels are deleted. `callback` gets the number of changed labels as
    /// `rounds`. The model changes with the next training job.
    pub fn enqueue_class_edit(
        &mut self,
        class: Arc<str>,
        replacement: Option<Arc<str>>,
        callback: LabelCallback,
    ) {
        let class_edit = Some(PendingClassEdit { class, replacement, next_round: Round(0) });
        let completion = Completion { class_edit, callback: Some(callback) };
        self.label_queue.push_request(Vec::new(), self.compute_batch_rounds(), completion);
    }

    /// Changes at most one batch of labels, and returns whether that finished `edit`.
    pub(super) fn advance_class_edit(&mut self, edit: &mut PendingClassEdit) -> bool {
        let PendingClassEdit { class, replacement, next_round } = edit;
        let scanned = self.store.scan_labels(class, *next_round, MAX_SCANNED_LABELS);
        let matches = scanned.iter().filter(|(_, is_match)| *is_match).map(|(round, _)| *round);
        let batch_rounds = self.compute_batch_rounds() as usize;
        let rounds = Vec::from_iter(matches.take(batch_rounds));
        self.label_summary.rounds += rounds.len() as u64;
        match replacement {
            Some(replacement) => {
                let label = Label::Class(replacement.clone());
                rounds.iter().for_each(|&round| self.store.save_label(round, &label));
            }
            None => self.handle_event(Event::ClearLabels(&rounds)),
        }

        let last_scanned = scanned.get(MAX_SCANNED_LABELS - 1).map(|(round, _)| round);
        if let Some(&last_round) = rounds.get(batch_rounds - 1).or(last_scanned) {
            *next_round = last_round + 1;
            return false;
        }
        match replacement {
            Some(replacement) => {
                self.store.rename_predicted_class(class, replacement);
                self.metadata.rename_class(class, replacement);
                self.handle_event(Event::RenameClass { from: class, to: replacement });
            }
            None => {
                self.metadata.classes.retain(|other| other != class);
                self.handle_event(Event::DeleteClass(class));
            }
        }
        true
    }
}
