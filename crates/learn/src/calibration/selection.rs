//! Corrects for how users choose the rounds that they label: in spans, and often only mistakes.

/// Labelled rounds within one interval of this length count as one observation.
const OBSERVATION_ROUNDS: u64 = 10;
/// The fewest separate spans that can be recognised as a random sample.
const MIN_SAMPLE_SPANS: usize = 10;

/// Whether the prediction of a labelled round was correct.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// The round number.
    pub round: u64,
    /// Whether it gave the label's class, or an interval that holds the label's value.
    pub is_correct: bool,
}

/// Whether the rounds `first` and `second` are so close that they count as one observation.
pub fn is_same_observation(first: u64, second: u64) -> bool {
    first / OBSERVATION_ROUNDS == second / OBSERVATION_ROUNDS
}

/// Returns a weight for each of `outcomes`, which are in order of round. Neighbouring rounds are
/// near copies, so they share a total weight of 1.
pub fn compute_span_weights(outcomes: &[Outcome]) -> Vec<f32> {
    let spans = outcomes.chunk_by(|a, b| is_same_observation(a.round, b.round));
    spans.flat_map(|span| std::iter::repeat_n(1.0 / span.len() as f32, span.len())).collect()
}

fn iter_spans(outcomes: &[Outcome]) -> impl Iterator<Item = &[Outcome]> {
    outcomes.chunk_by(|a, b| a.round + 1 == b.round)
}

/// Whether most spans of consecutive `outcomes` contain no mistake.
pub fn is_mostly_confirmed(outcomes: &[Outcome]) -> bool {
    let is_correct = |span: &&[Outcome]| span.iter().all(|outcome| outcome.is_correct);
    2 * iter_spans(outcomes).filter(is_correct).count() > iter_spans(outcomes).count()
}

/// Returns how far `outcomes` represent all rounds from `first_round` to the last of them, from 0
/// to 1.
///
/// If most labelled spans contain no mistake, they were not chosen for their mistakes, and the
/// result is 1. Otherwise they represent only themselves, and the result is the fraction of rounds
/// that have a label. So labelling every mistake lowers confidence by at most the true error rate.
pub fn estimate_representativeness(first_round: u64, outcomes: &[Outcome]) -> f32 {
    let Some(last) = outcomes.last() else { return 1.0 };
    if iter_spans(outcomes).count() >= MIN_SAMPLE_SPANS && is_mostly_confirmed(outcomes) {
        return 1.0;
    }
    (outcomes.len() as f32 / (last.round.saturating_sub(first_round) + 1) as f32).min(1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_outcomes(stride: usize, is_correct: fn(u64) -> bool) -> Vec<Outcome> {
        let rounds = (stride as u64 - 1..1_000).step_by(stride);
        rounds.map(|round| Outcome { round, is_correct: is_correct(round) }).collect()
    }

    #[test]
    fn only_sparse_mistakes_are_unrepresentative() {
        assert_eq!(estimate_representativeness(0, &build_outcomes(1, |_| false)), 1.0);
        assert_eq!(estimate_representativeness(0, &build_outcomes(20, |r| r % 3 > 0)), 1.0);
        assert_eq!(estimate_representativeness(0, &build_outcomes(20, |_| false)), 0.05);
    }

    #[test]
    fn span_counts_as_one_observation() {
        let total =
            |stride| compute_span_weights(&build_outcomes(stride, |_| true)).iter().sum::<f32>();
        assert!((total(1) - 100.0).abs() < 0.01 && total(10) == 100.0);
    }
}
