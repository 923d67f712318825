//! A write-ahead queue that splits label requests into batches of bounded size.
//!
//! The event loop applies one batch per iteration, so a large request delays no prediction. Each
//! commit stores the batches that are still queued, so a request is atomic: after a crash it is
//! either absent, or resumed at its first unapplied batch.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::class_edit::PendingClassEdit;
use super::labels::{LabelSpan, LabelSummary};
use crate::storage::Store;

const STORAGE_KEY_PREFIX: &str = "label_queue/";

/// Receives the summary of a request after its last batch is committed.
pub type LabelCallback = Box<dyn FnOnce(LabelSummary) + Send>;

#[derive(Serialize, Deserialize)]
pub struct LabelBatch {
    #[serde(rename = "sequence")]
    sequence: u64,
    #[serde(rename = "spans")]
    pub spans: Vec<LabelSpan>,
    /// Set in the last batch of a request.
    #[serde(rename = "completion")]
    pub completion: Option<Completion>,
}

/// The work that follows the last batch of a request.
#[derive(Default, Serialize, Deserialize)]
pub struct Completion {
    /// The request stays at the front of the queue until this edit is finished.
    #[serde(rename = "class_edit")]
    pub class_edit: Option<PendingClassEdit>,
    /// `None` after a restart.
    #[serde(skip)]
    pub callback: Option<LabelCallback>,
}

impl LabelBatch {
    pub fn count_rounds(&self) -> u64 {
        self.spans.iter().map(LabelSpan::round_count).sum()
    }

    fn format_storage_key(&self) -> String {
        format!("{STORAGE_KEY_PREFIX}{:020}", self.sequence)
    }
}

pub struct LabelQueue {
    batches: VecDeque<LabelBatch>,
    /// The number of batches at the front of `batches` that are in the store.
    stored_count: usize,
    /// The number of rounds in `batches`.
    round_count: u64,
}

impl LabelQueue {
    pub fn load(store: &Store) -> Self {
        let batches = VecDeque::from(store.load_values::<LabelBatch>(STORAGE_KEY_PREFIX));
        let round_count = batches.iter().map(LabelBatch::count_rounds).sum();
        LabelQueue { stored_count: batches.len(), round_count, batches }
    }

    /// Writes the batches that are not yet in `store`.
    pub fn save(&mut self, store: &Store) {
        for batch in self.batches.range(self.stored_count..) {
            store.save_value(&batch.format_storage_key(), batch);
        }
        self.stored_count = self.batches.len();
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    pub fn round_count(&self) -> u64 {
        self.round_count
    }

    /// Appends one request, in batches of at most `batch_rounds` rounds.
    pub fn push_request(
        &mut self,
        spans: Vec<LabelSpan>,
        batch_rounds: u64,
        completion: Completion,
    ) {
        let (mut batch_spans, mut free_rounds) = (Vec::new(), batch_rounds);
        for mut span in spans {
            self.round_count += span.round_count();
            while span.round_count() > free_rounds {
                let split_round = span.rounds.start + free_rounds;
                let rounds = std::mem::replace(&mut span.rounds.start, split_round)..split_round;
                if !rounds.is_empty() {
                    batch_spans.push(LabelSpan { rounds, label: span.label.clone() });
                }
                self.push_batch(std::mem::take(&mut batch_spans), None);
                free_rounds = batch_rounds;
            }
            free_rounds -= span.round_count();
            batch_spans.push(span);
        }
        self.push_batch(batch_spans, Some(completion));
    }

    fn push_batch(&mut self, spans: Vec<LabelSpan>, completion: Option<Completion>) {
        let sequence = self.batches.back().map_or(0, |last| last.sequence + 1);
        self.batches.push_back(LabelBatch { sequence, spans, completion });
    }

    /// Removes the oldest batch from the queue and from `store`.
    pub fn pop_batch(&mut self, store: &Store) -> Option<LabelBatch> {
        let batch = self.batches.pop_front()?;
        self.round_count -= batch.count_rounds();
        if self.stored_count > 0 {
            self.stored_count -= 1;
            store.delete_value(&batch.format_storage_key());
        }
        Some(batch)
    }

    /// Returns a popped `batch` to the front of the queue, and to `store`.
    pub fn restore_batch(&mut self, batch: LabelBatch, store: &Store) {
        store.save_value(&batch.format_storage_key(), &batch);
        self.stored_count += 1;
        self.round_count += batch.count_rounds();
        self.batches.push_front(batch);
    }
}

#[cfg(test)]
mod tests {
    use reticent_model::Label;
    use reticent_protocol::Round;

    use super::*;

    #[test]
    fn batches_are_bounded_and_resume_in_order_after_restart() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(directory.path()).unwrap();
        let spans = [(0, 25, "a"), (3, 8, "b"), (40, 41, "a"), (100, 130, "c")].map(
            |(start, end, class)| LabelSpan {
                rounds: Round(start)..Round(end),
                label: Some(Label::Class(class.into())),
            },
        );
        for batch_rounds in 1..=70 {
            let mut queue = LabelQueue::load(&store);
            queue.push_request(spans.to_vec(), batch_rounds, Completion::default());
            let mut labels = Vec::new();
            while let Some(batch) = queue.pop_batch(&store) {
                assert!((1..=batch_rounds).contains(&batch.count_rounds()));
                assert_eq!(batch.completion.is_some(), queue.is_empty());
                labels.extend(batch.spans.iter().flat_map(LabelSpan::expand));
                queue.save(&store);
                queue = LabelQueue::load(&store);
                assert_eq!(queue.round_count() + labels.len() as u64, 61);
            }
            assert_eq!(labels, Vec::from_iter(spans.iter().flat_map(LabelSpan::expand)));
        }
        store.commit().unwrap();
    }
}
