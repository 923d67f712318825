//! Edits of classes and devices, on trained and on imported models.

use std::convert::identity;
use std::sync::Arc;

use reticent_learn::{Edit, Example, Replacement};
use reticent_model::{DeviceId, Evidence};

use crate::harness::{SPAN_ROUNDS, Site, build_evidence, build_example, build_examples};

fn train_site() -> Site {
    let mut site = Site::new(0);
    site.fit(&[], &build_examples(0..600));
    site
}

/// Returns a site that has the model of `source` and no examples.
fn import_site(source: &Site) -> Site {
    let mut site = Site { published: source.published.clone(), ..Site::new(1) };
    site.learner.load_model(source.predictor().model().clone());
    site
}

fn rename(from: &str, to: &str) -> Edit {
    Edit::RenameClass { from: from.into(), to: to.into() }
}

#[test]
fn classes_are_renamed_merged_and_deleted() {
    for mut site in [train_site(), import_site(&train_site())] {
        site.fit(&[rename("fault", "leak")], &[]);
        assert_eq!(site.list_classes(), ["idle", "running", "leak"]);
        site.fit(&[rename("leak", "fault")], &[]);
        assert!(site.evaluate(identity).accuracy > 0.93);
        let mut merged = site.clone();
        merged.fit(&[rename("running", "idle")], &[]);
        assert_eq!(merged.list_classes(), ["idle", "fault"]);
        site.fit(&[Edit::DeleteClass("idle".into())], &[]);
        assert_eq!(site.list_classes(), ["running", "fault"]);
        assert!(site.evaluate(identity).accuracy > 0.64);
    }
}

#[test]
fn imported_model_keeps_classes_and_novelty() {
    let mut site = import_site(&train_site());
    site.fit(&[], &[build_example(1, "idel")]);
    for start in (0..1_500).step_by(3 * SPAN_ROUNDS as usize) {
        site.fit(&[], &build_examples(start..start + SPAN_ROUNDS));
    }
    assert_eq!(site.list_classes(), ["idle", "running", "fault"]);
    let metrics = site.evaluate(identity);
    assert!(metrics.accuracy > 0.9 && metrics.unfamiliar_fraction < 0.02, "{metrics:?}");
    let novelty = site.infer(&build_evidence(&[&[0.0, 20.0], &[7.0, -7.0]])).novelty;
    assert!(novelty > Some(1.0), "{novelty:?}");
}

#[test]
fn changed_features_keep_classes_and_novelty() {
    // The second device becomes the third, with its features swapped around a new one.
    let sources = vec![Some(1), None, Some(0)];
    let edit = Edit::ReplaceDevice(Replacement { old: DeviceId(1), new: DeviceId(2), sources });
    let convert = |mut round: Vec<Evidence>| {
        let old = round[1].slice.take().unwrap();
        let slice = Arc::from([old[1], 50.0 + (100.0 * old[0]).sin(), old[0]]);
        round.push(Evidence { slice: Some(slice), verdict: None, held_since: None });
        round
    };
    for mut site in [train_site(), import_site(&train_site())] {
        site.fit(std::slice::from_ref(&edit), &[]);
        for start in (600..1_200).step_by(3 * SPAN_ROUNDS as usize) {
            let metrics = site.evaluate(convert);
            assert!(
                metrics.accuracy > 0.9 && metrics.unfamiliar_fraction < 0.05,
                "{start}: {metrics:?}"
            );
            let examples = build_examples(start..start + SPAN_ROUNDS).into_iter();
            let examples = examples.map(|old| Example { evidence: convert(old.evidence), ..old });
            site.fit(&[], &Vec::from_iter(examples));
        }
    }
}

#[test]
fn fleet_of_new_devices_has_novelty() {
    let convert = |round: Vec<Evidence>| [vec![Evidence::default(); 2], round].concat();
    let mut site = Site { retired: vec![DeviceId(0), DeviceId(1)], ..train_site() };
    for start in (600..1_500).step_by(3 * SPAN_ROUNDS as usize) {
        let examples = build_examples(start..start + 3 * SPAN_ROUNDS).into_iter();
        let examples = examples.map(|old| Example { evidence: convert(old.evidence), ..old });
        site.fit(&[], &Vec::from_iter(examples));
    }
    let metrics = site.evaluate(convert);
    assert!(metrics.accuracy > 0.9 && metrics.unfamiliar_fraction < 0.02, "{metrics:?}");
    let novelty = site.infer(&convert(build_evidence(&[&[0.0, 20.0], &[7.0, -7.0]]))).novelty;
    assert!(novelty > Some(1.0), "{novelty:?}");
}
