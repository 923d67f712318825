//! Rewrites slices and frames: to other round numbers, and between exact values and levels.

use std::ops::Range;

use reticent_protocol::{FrameBody, Round, Slice};
use tracing::info;

use crate::clock::Shift;
use crate::snapshot::VersionedBranch;
use crate::store::Store;

/// Renumbers the slices and frames that `shift` names.
pub fn renumber_rounds(store: &mut impl Store, shift: Shift) {
    let Shift { rounds, sequences, round_count } = shift;
    let renumber = |round: Round| round.saturating_add_signed(round_count);
    store.move_slices(rounds.clone(), renumber(rounds.start));
    rewrite_frames(store, sequences, |body, _| {
        let first_slice = body.slices.first().map_or(body.last_round, |(round, _)| *round);
        if first_slice.min(body.first_round()).0.checked_add_signed(round_count).is_some() {
            body.last_round = renumber(body.last_round);
            body.slices.iter_mut().for_each(|(round, _)| *round = renumber(*round));
        }
    });
    info!(
        event = "redated",
        rounds = round_count,
        "renumbered stored rounds by {round_count:+} to match the fleet clock"
    );
}

/// Replaces the exact slices of `body` with the levels of `weights`.
pub fn quantise_frame(body: &mut FrameBody, weights: &VersionedBranch) {
    for (_, slice) in &mut body.slices {
        if let Slice::Exact(values) = slice {
            *slice = weights.branch.scaling.quantiser.quantise(values);
        }
    }
}

/// Makes every frame independent of the model: clears its verdicts, and replaces its levels with
/// the values in the history. Returns the number of slices that could not be recovered, because
/// they have left the history and were quantised by other weights than `weights`.
pub fn dequantise_frames(store: &mut impl Store, weights: &VersionedBranch) -> u64 {
    let mut lost_count = 0;
    rewrite_frames(store, 0..u64::MAX, |body, store| {
        let has_known_scale = body.version.take() == Some(weights.version);
        body.verdicts.fill(None);
        body.slices.retain_mut(|(round, slice)| {
            let Slice::Levels(levels) = slice else { return true };
            let dequantise = || weights.branch.scaling.quantiser.dequantise(levels).collect();
            match store.load_slice(*round).or_else(|| has_known_scale.then(dequantise)) {
                Some(values) => *slice = Slice::Exact(values),
                None => lost_count += 1,
            }
            matches!(slice, Slice::Exact(_))
        });
    });
    lost_count
}

fn rewrite_frames<S: Store>(
    store: &mut S,
    sequences: Range<u64>,
    mut edit: impl FnMut(&mut FrameBody, &S),
) {
    let stored = store.outbox_range();
    for sequence in sequences.start.max(stored.start)..sequences.end.min(stored.end) {
        if let Some(mut body) = store.load_frame(sequence) {
            edit(&mut body, store);
            store.replace_frame(sequence, &body);
        }
    }
}
