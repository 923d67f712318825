//! Prints the microseconds of one training step, in the fastest of many bursts.
//!
//! `scripts/bench pytorch` runs it.
//!
//! The model is the default one without dropout, for seven devices of 112 features and ten classes.
//! It trains as it does in the coordinator, so the time includes drawing the examples.

use std::time::{Duration, Instant};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use reticent_learn::{Example, FitRequest, Learner, ModelConfig, Origin, TrainingConfig};
use reticent_model::{Evidence, Label};

const DEVICES: usize = 7;
const FEATURES: usize = 112;
const CLASSES: u32 = 10;
const EXAMPLES: u64 = 1_000;
const BATCH_SIZE: usize = 50;
/// The steps in a burst.
const BURST_STEPS: usize = 32;
const DURATION: Duration = Duration::from_secs(1);

fn main() {
    let (mut learner, mut rng) = (Learner::new(0), Xoshiro256PlusPlus::seed_from_u64(0));
    for row in 0..EXAMPLES {
        let evidence = |_| Evidence {
            slice: Some((0..FEATURES).map(|_| rng.random()).collect()),
            verdict: None,
            held_since: None,
        };
        learner.add_example(Example {
            origin: Origin::Row(row),
            evidence: (0..DEVICES).map(evidence).collect(),
            label: Label::Class(rng.random_range(0..CLASSES).to_string().into()),
        });
    }
    let model = ModelConfig { dropout: 0.0, ..ModelConfig::default() };
    let training = TrainingConfig {
        step_examples: BATCH_SIZE,
        first_steps: BURST_STEPS,
        batch_steps: BURST_STEPS,
        ..TrainingConfig::default()
    };
    let request = FitRequest { batch_count: 1, ..FitRequest::new(&model, &training) };
    learner.fit(&request).candidate.expect("there are examples").expect("the model is valid");
    let (start, mut best) = (Instant::now(), Duration::MAX);
    while start.elapsed() < DURATION {
        let burst = Instant::now();
        learner.run_steps(&request, BURST_STEPS);
        best = best.min(burst.elapsed());
    }
    println!("{:.1}", best.as_secs_f64() * 1e6 / BURST_STEPS as f64);
}
