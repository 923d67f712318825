//! The names under which devices appear in an export, in CSV columns and in model files.

use std::collections::HashSet;

use reticent_protocol::Name;

/// Returns a distinct name for each device, given all device `names` in id order.
///
/// A device whose name a later device reuses is called `NAME-ID`. If that is in use or too long,
/// it is called `replaced-N`, for the smallest free `N` from its id on.
pub fn list_export_names<'a>(names: impl IntoIterator<Item = &'a Name>) -> Vec<Name> {
    let names = Vec::from_iter(names);
    let mut used_names: HashSet<Name> = names.iter().copied().cloned().collect();
    let assign_name = |(id, &name): (usize, &&Name)| {
        if !names[id + 1..].contains(&name) {
            return name.clone();
        }
        let fallbacks = (id..).map(|number| format!("replaced-{number}"));
        let candidates = [format!("{name}-{id}")].into_iter().chain(fallbacks);
        let mut valid_candidates =
            candidates.filter_map(|candidate| candidate.parse::<Name>().ok());
        valid_candidates
            .find(|candidate| used_names.insert(candidate.clone()))
            .expect("the candidates are unbounded")
    };
    names.iter().enumerate().map(assign_name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_export_names(names: &[&str], expected: &[&str]) {
        let names = Vec::from_iter(names.iter().map(|name| name.parse::<Name>().unwrap()));
        let export_names = list_export_names(&names);
        assert_eq!(Vec::from_iter(export_names.iter().map(Name::as_str)), expected);
    }

    #[test]
    fn replaced_device_gets_its_id() {
        assert_export_names(
            &["desk", "door", "desk", "desk"],
            &["desk-0", "door", "desk-2", "desk"],
        );
    }

    #[test]
    fn names_stay_distinct_and_valid() {
        assert_export_names(&["desk", "desk", "desk-0"], &["replaced-0", "desk", "desk-0"]);
        let longest = "x".repeat(64);
        assert_export_names(&[&longest, &longest], &["replaced-0", &longest]);
    }
}
