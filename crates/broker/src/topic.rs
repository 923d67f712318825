//! Validation and set operations for topics and filters. A topic is a filter with no wildcard.

use crate::limits::MAX_NAME_BYTES;

/// Returns whether a client may publish to `topic`, subject to its permissions.
pub fn is_valid_topic(topic: &str) -> bool {
    is_allowed_name(topic) && !has_wildcard(topic)
}

/// Returns whether `filter` has the syntax of MQTT, section 4.7.1.
pub fn is_valid_filter(filter: &str) -> bool {
    let mut levels = filter.strip_suffix("/#").unwrap_or(filter).split('/');
    filter == "#"
        || (!filter.is_empty() && levels.all(|level| level == "+" || !has_wildcard(level)))
}

/// Returns whether the topic or filter `name` is within the length limit and is not reserved.
pub fn is_allowed_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.starts_with('$') && !name.contains('\0')
}

pub fn has_wildcard(name: &str) -> bool {
    name.contains(['+', '#'])
}

/// Shortens an invalid `name` to the length limit, for logging.
pub fn truncate_name(name: &str) -> &str {
    &name[..name.floor_char_boundary(MAX_NAME_BYTES)]
}

/// Returns whether the filter `wide` matches every topic that the filter `narrow` matches.
pub fn covers(wide: &str, narrow: &str) -> bool {
    let (mut wide, mut narrow) = (wide.split('/'), narrow.split('/'));
    loop {
        match (wide.next(), narrow.next()) {
            (Some("#"), _) | (None, None) => return true,
            (Some("+"), Some(level)) if level != "#" => {}
            (wide_level, narrow_level) if wide_level == narrow_level => {}
            _ => return false,
        }
    }
}

/// Returns the filter for the topics that match both `first` and `second`, if there are any.
pub fn intersect(first: &str, second: &str) -> Option<String> {
    let (mut first, mut second) = (first.split('/'), second.split('/'));
    let mut levels = Vec::new();
    loop {
        match (first.next(), second.next()) {
            (None, None) => break,
            (Some("#"), level) => break levels.extend(level.into_iter().chain(second)),
            (level, Some("#")) => break levels.extend(level.into_iter().chain(first)),
            (Some("+"), Some(level)) | (Some(level), Some("+")) => levels.push(level),
            (Some(level), Some(other)) if level == other => levels.push(level),
            _ => return None,
        }
    }
    Some(levels.join("/"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const TOPIC: &str = "[ab](/[ab]?){0,3}";
    const FILTER: &str = "#|[ab+](/[ab+]?){0,2}(/#)?";

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 4000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn covers_agrees_with_router(filter in FILTER, topic in TOPIC) {
            prop_assert_eq!(covers(&filter, &topic), rumqttd::protocol::matches(&topic, &filter));
        }

        #[test]
        fn intersection_matches_common_topics(a in FILTER, b in FILTER, topic in TOPIC) {
            let matches = intersect(&a, &b).is_some_and(|both| covers(&both, &topic));
            prop_assert_eq!(matches, covers(&a, &topic) && covers(&b, &topic));
        }

        #[test]
        fn covers_is_transitive(wide in FILTER, narrow in FILTER, topic in TOPIC) {
            let implied = covers(&wide, &narrow) && covers(&narrow, &topic);
            prop_assert!(!implied || covers(&wide, &topic));
        }
    }
}
