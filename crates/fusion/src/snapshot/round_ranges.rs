//! Encodes a set of rounds as ranges, for `#[serde(with = "round_ranges")]`. A label of a week
//! queues over half a million rounds, and the queue is encoded at every commit.

use std::collections::BTreeSet;

use reticent_protocol::Round;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Shorter runs keep the encoding of release 0.1.
const MIN_RANGE_LENGTH: u64 = 1_000;

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Entry {
    /// The only form in release 0.1.
    Single(Round),
    /// The first and the last round.
    Range(Round, Round),
}

pub fn serialize<S: Serializer>(
    rounds: &BTreeSet<Round>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let mut ranges: Vec<(Round, Round)> = Vec::new();
    for &round in rounds {
        match ranges.last_mut() {
            Some((_, last)) if *last + 1 == round => *last = round,
            _ => ranges.push((round, round)),
        }
    }
    let mut entries = Vec::new();
    for (first, last) in ranges {
        match last.since(first) >= MIN_RANGE_LENGTH {
            true => entries.push(Entry::Range(first, last)),
            false => entries.extend(first.until(last + 1).map(Entry::Single)),
        }
    }
    entries.serialize(serializer)
}

pub fn deserialize<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeSet<Round>, D::Error> {
    let expand = |entry| match entry {
        Entry::Single(round) => round.until(round + 1),
        Entry::Range(first, last) => first.until(last + 1),
    };
    Ok(Vec::<Entry>::deserialize(deserializer)?.into_iter().flat_map(expand).collect())
}
