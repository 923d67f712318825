//! A bounded buffer of labelled rounds to train on.
//!
//! When it is full, examples of the largest class are evicted, so that a long run of one class
//! does not displace the others.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use rand::RngExt;
use rand::seq::IndexedRandom;
use reticent_model::{Evidence, Label, is_rare};

use crate::{Example, Origin, Random};

/// The number of most recently inserted examples that [`ReplayBuffer::sample`] oversamples.
const RECENT_COUNT: usize = 50;
/// The bytes of a slice's reference counts and allocation header.
const SLICE_OVERHEAD: usize = 32;

/// A class name, or `None` for all examples with targets.
type StratumKey = Option<Arc<str>>;

fn get_stratum_key(example: &Example) -> StratumKey {
    match &example.label {
        Label::Class(name) => Some(name.clone()),
        Label::Targets(_) => None,
    }
}

fn count_bytes(example: &Example) -> usize {
    let slices = example.evidence.iter().flat_map(|evidence| evidence.slice.as_deref());
    let slice_bytes: usize = slices.map(|slice| SLICE_OVERHEAD + size_of_val(slice)).sum();
    size_of::<Example>() + size_of_val::<[Evidence]>(&example.evidence) + slice_bytes
}

/// Returns at most `count` of `items`, evenly spaced and ending with the last.
pub fn sample_evenly<T>(items: &[T], count: usize) -> impl Iterator<Item = &T> + Clone {
    let count = count.min(items.len());
    (1..=count as u64)
        .map(move |rank| &items[(rank * items.len() as u64 / count as u64) as usize - 1])
}

#[derive(Clone, Debug)]
struct Location {
    stratum: StratumKey,
    index: usize,
}

/// Examples by class, with at most one per [`Origin`].
#[derive(Clone, Debug, Default)]
pub struct ReplayBuffer {
    /// Each stratum is in order of insertion, except where a removal moved its last example.
    strata: BTreeMap<StratumKey, Vec<Example>>,
    locations: BTreeMap<Origin, Location>,
    recent: VecDeque<Origin>,
    byte_count: usize,
}

impl ReplayBuffer {
    pub fn len(&self) -> usize {
        self.locations.len()
    }

    pub fn byte_count(&self) -> usize {
        self.byte_count
    }

    pub fn get(&self, origin: Origin) -> Option<&Example> {
        self.locations.get(&origin).map(|location| &self.strata[&location.stratum][location.index])
    }

    /// Iterates in order of origin, from the oldest.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Example> + Clone {
        self.locations.values().map(|location| &self.strata[&location.stratum][location.index])
    }

    /// Iterates over the examples of each class, or over all examples with targets as one stratum.
    pub fn iter_strata(&self) -> impl ExactSizeIterator<Item = &[Example]> + Clone {
        self.strata.values().map(Vec::as_slice)
    }

    /// Iterates over the strata that are much smaller than the others.
    pub fn iter_rare_classes(&self) -> impl Iterator<Item = &[Example]> {
        self.iter_strata()
            .filter(|examples| is_rare(examples.len() as f64, self.len() as f64, self.strata.len()))
    }

    pub fn get_class(&self, class: &Arc<str>) -> &[Example] {
        self.strata.get(&Some(class.clone())).map_or_default(Vec::as_slice)
    }

    /// Returns the number of examples in the stratum of `example`.
    pub fn count_stratum(&self, example: &Example) -> usize {
        self.strata.get(&get_stratum_key(example)).map_or(0, Vec::len)
    }

    /// Inserts `example`, and returns the example of the same origin that it replaces.
    pub fn insert(&mut self, example: Example) -> Option<Example> {
        let replaced = self.remove(example.origin);
        if replaced.is_none() {
            self.recent.push_back(example.origin);
            if self.recent.len() > RECENT_COUNT {
                self.recent.pop_front();
            }
        }
        self.byte_count += count_bytes(&example);
        let stratum = get_stratum_key(&example);
        let examples = self.strata.entry(stratum.clone()).or_default();
        self.locations.insert(example.origin, Location { stratum, index: examples.len() });
        examples.push(example);
        replaced
    }

    pub fn remove(&mut self, origin: Origin) -> Option<Example> {
        let location = self.locations.remove(&origin)?;
        let examples = self.strata.get_mut(&location.stratum)?;
        let removed = examples.swap_remove(location.index);
        self.byte_count -= count_bytes(&removed);
        if let Some(moved) = examples.get(location.index) {
            self.locations.insert(moved.origin, location);
        } else if examples.is_empty() {
            self.strata.remove(&location.stratum);
        }
        Some(removed)
    }

    /// Applies `update` to the evidence of every example.
    pub fn update_evidence(&mut self, mut update: impl FnMut(&mut Vec<Evidence>)) {
        for example in self.strata.values_mut().flatten() {
            self.byte_count -= count_bytes(example);
            update(&mut example.evidence);
            self.byte_count += count_bytes(example);
        }
    }

    /// Evicts examples until at most `max_bytes` are in use, and returns their origins.
    pub fn shrink_to(&mut self, max_bytes: usize, rng: &mut Random) -> Vec<Origin> {
        let mut evicted = Vec::new();
        while self.byte_count > max_bytes
            && let Some(largest) = self.strata.values().max_by_key(|examples| examples.len())
            && largest.len() > 1
            && let Some(origin) = largest.choose(rng).map(|example| example.origin)
        {
            self.remove(origin);
            evicted.push(origin);
        }
        evicted
    }

    /// Returns about `count` examples, evenly spaced within each class and in proportion to it.
    pub fn sample_evenly(&self, count: usize) -> Vec<&Example> {
        let strata = self.iter_strata();
        strata
            .flat_map(|all| sample_evenly(all, (count * all.len()).div_ceil(self.len())))
            .collect()
    }

    /// Draws `count` examples, about `recent_fraction` of them from the newest. The others are
    /// drawn by the square root of their class's size, which oversamples rare classes moderately.
    pub fn sample(&self, count: usize, recent_fraction: f32, rng: &mut Random) -> Vec<&Example> {
        let strata = Vec::from_iter(self.strata.values());
        let mut total = 0.0;
        let bounds = Vec::from_iter(strata.iter().map(|examples| {
            total += (examples.len() as f32).sqrt();
            total
        }));
        let draw_example = |_| {
            if rng.random::<f32>() < recent_fraction {
                let origin = self.recent.get(rng.random_range(0..self.recent.len().max(1)));
                if let Some(example) = origin.and_then(|&origin| self.get(origin)) {
                    return Some(example);
                }
            }
            let point = rng.random::<f32>() * total;
            strata.get(bounds.partition_point(|&bound| bound < point))?.choose(rng)
        };
        (0..count).filter_map(draw_example).collect()
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use reticent_protocol::Round;

    use super::*;

    fn build_example(round: u64, class: &str) -> Example {
        Example {
            origin: Origin::Round(Round(round)),
            evidence: Vec::new(),
            label: Label::Class(class.into()),
        }
    }

    fn count_class<'a>(examples: impl IntoIterator<Item = &'a Example>, class: &str) -> usize {
        examples.into_iter().filter(|example| example.label == Label::Class(class.into())).count()
    }

    #[test]
    fn eviction_preserves_rare_class() {
        let (mut replay, mut rng) = (ReplayBuffer::default(), Random::seed_from_u64(0));
        for round in 0..5_000 {
            replay.insert(build_example(round, if round < 10 { "rare" } else { "common" }));
            replay.shrink_to(100 * size_of::<Example>(), &mut rng);
        }
        assert_eq!((replay.len(), count_class(replay.iter(), "rare")), (100, 10));
        assert!(count_class(replay.sample(1_000, 0.0, &mut rng), "rare") > 200);
    }

    #[test]
    fn insert_replaces_same_origin() {
        let mut replay = ReplayBuffer::default();
        for example in [build_example(1, "a"), build_example(2, "a"), build_example(1, "b")] {
            replay.insert(example);
        }
        assert_eq!((count_class(replay.iter(), "a"), count_class(replay.iter(), "b")), (1, 1));
    }
}
