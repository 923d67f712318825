//! The component that owns the label statistics.

use std::sync::Arc;

use reticent_model::{Evidence, Label, OutputSpec};
use reticent_protocol::{Round, RoundTiming};

use crate::archive::Archive;
use crate::dirty::DirtyTracked;
use crate::labels::metrics::PredictionMetrics;
use crate::labels::queries::{LabelQuery, LabelQueryPool, SpanBuilder};
use crate::plan::Plan;
use crate::prediction::Prediction;

/// A label that is new, or differs from the `previous` one.
#[derive(Debug, PartialEq)]
pub struct LabelChange<'a> {
    pub round: Round,
    pub label: &'a Label,
    pub previous: Option<Label>,
}

#[derive(Debug)]
pub struct LabelTracker {
    labelled_round_count: u64,
    span_builder: SpanBuilder,
    metrics: DirtyTracked<PredictionMetrics>,
    queries: DirtyTracked<LabelQueryPool>,
}

impl LabelTracker {
    pub fn restore(
        labelled_round_count: u64,
        span_builder: SpanBuilder,
        metrics: PredictionMetrics,
        queries: LabelQueryPool,
    ) -> Self {
        let (metrics, queries) = (DirtyTracked::new(metrics), DirtyTracked::new(queries));
        LabelTracker { labelled_round_count, span_builder, metrics, queries }
    }

    pub fn save_modified_parts(&mut self, archive: &mut impl Archive) {
        self.metrics.take_if_dirty().inspect(|&part| archive.save_part(part));
        self.queries.take_if_dirty().inspect(|&part| archive.save_part(part));
    }

    pub fn labelled_round_count(&self) -> u64 {
        self.labelled_round_count
    }

    pub fn span_builder(&self) -> &SpanBuilder {
        &self.span_builder
    }

    pub fn metrics(&self) -> &PredictionMetrics {
        &self.metrics
    }

    /// Saves `labels`, and returns those that changed the archive.
    pub fn store_labels<'a>(
        &mut self,
        labels: &'a [(Round, Label)],
        archive: &mut impl Archive,
    ) -> Vec<LabelChange<'a>> {
        let changes = Vec::from_iter(labels.iter().filter_map(|&(round, ref label)| {
            let previous = archive.load_label(round);
            (previous.as_ref() != Some(label)).then(|| {
                archive.save_label(round, label);
                LabelChange { round, label, previous }
            })
        }));
        let new_count = changes.iter().filter(|change| change.previous.is_none()).count() as u64;
        self.labelled_round_count += new_count;
        self.queries.decay_priorities(new_count);
        changes
    }

    /// Deletes the label of `round`, and returns whether it had one. Its score is removed if the
    /// round `is_past`, since only then was it scored.
    pub fn clear_label(&mut self, round: Round, is_past: bool, archive: &mut impl Archive) -> bool {
        let Some(label) = archive.load_label(round) else { return false };
        archive.delete_label(round);
        self.labelled_round_count = self.labelled_round_count.saturating_sub(1);
        if let Some(record) = archive.load_prediction(round).filter(|_| is_past) {
            self.metrics.clear(&record.prediction, &label);
        }
        true
    }

    pub fn rename_class(&mut self, from: &str, to: &Arc<str>) {
        self.metrics.rename_class(from, to);
    }

    pub fn delete_class(&mut self, class: &str) {
        self.metrics.delete_class(class);
    }

    /// Scores the prediction of `round`, if it has one, against `label` in place of `previous`.
    pub fn score_label(
        &mut self,
        round: Round,
        label: &Label,
        previous: Option<&Label>,
        archive: &impl Archive,
    ) {
        let Some(record) = archive.load_prediction(round) else { return };
        self.queries.record_label(round);
        self.metrics.record(&record.prediction, label);
        if let Some(previous) = previous {
            self.metrics.retract(&record.prediction.forecast, previous);
        }
    }

    /// Adds a published `prediction` to the current span. A finished span without a label becomes a
    /// candidate query.
    pub fn record_prediction(
        &mut self,
        plan: &Plan,
        prediction: &Prediction,
        uncertainty: f32,
        output_spec: OutputSpec,
        evidence: &[Evidence],
        archive: &impl Archive,
    ) {
        if let Some(span) = self.span_builder.push(prediction, uncertainty, output_spec, evidence)
            && archive.load_labels(span.rounds()).is_empty()
        {
            self.queries.insert_candidate(span, &plan.timing);
        }
    }

    pub fn list_queries(&self, timing: &RoundTiming) -> Vec<LabelQuery> {
        self.queries.list_queries(timing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::archive::MemoryArchive;

    #[test]
    fn repeated_label_is_no_change_and_correction_counts_once() {
        let mut tracker =
            LabelTracker::restore(0, Default::default(), Default::default(), Default::default());
        let labels =
            ["idle", "idle", "running"].map(|class| (Round(7), Label::Class(class.into())));
        let changes = tracker.store_labels(&labels, &mut MemoryArchive::new(10));
        let previous = Vec::from_iter(changes.into_iter().map(|change| change.previous));
        assert_eq!(previous, [None, Some(labels[0].1.clone())]);
        assert_eq!(tracker.labelled_round_count(), 1);
    }
}
