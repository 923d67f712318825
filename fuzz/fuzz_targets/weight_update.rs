//! Weight updates: decoding, application, and inference with the resulting branch.
#![no_main]

use reticent_fuzz::{MODEL, assert_stable_encoding};
use reticent_model::{Branch, LocalHead, WeightUpdate};
use reticent_protocol::decode;

fn run_inference(branch: &Branch) {
    let Ok(head) = LocalHead::new(branch) else { return };
    let slice = vec![0.5; branch.scaling.width()];
    branch.scaling.quantiser.quantise(&slice);
    head.infer(&slice, &mut Default::default(), &mut Default::default()).to_verdict();
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    assert_stable_encoding::<WeightUpdate>(bytes);
    if let Ok(update) = decode::<WeightUpdate>(bytes) {
        for base in [None, Some(&MODEL.members[0].branch)] {
            update.apply(base).iter().for_each(run_inference);
        }
    }
    // A mutated update fails its checksum, so mutated branches are also tested without one.
    decode(bytes).ok().filter(Branch::is_consistent).inspect(run_inference);
});
