//! Entropy coding of the levels of a frame's slices.
//!
//! Each level is a sequence of binary decisions: whether it is zero, its sign, its exponent in
//! unary, and its mantissa. A range coder writes them with probabilities that follow the levels
//! before it in the frame. The model is parametric, because a frame is too short to learn a
//! histogram from, and uses only integers, so every processor decodes the same levels.

use std::borrow::Borrow;
use std::num::NonZeroU8;

use constriction::backends::Cursor;
use constriction::stream::model::{DecoderModel, EncoderModel, EntropyModel};
use constriction::stream::queue::{RangeDecoder, RangeEncoder};
use constriction::stream::{Decode, Encode};

use crate::frame::Level;

/// Every level costs at least `log2(32 / 31)` bits. This bounds the work that a payload can cause.
const MAX_LEVELS_PER_BYTE: usize = 175;
/// The weight of a prior probability, in observed decisions.
const PRIOR_COUNT: u64 = 4;
/// The fixed-point representation of a magnitude of 1.
const UNIT: u64 = 16;
const INITIAL_MAGNITUDE: u64 = 8 * UNIT;
/// The running mean of the magnitudes forgets at a rate of one in this many.
const MAGNITUDE_WINDOW: u64 = 4;

/// Encodes `slices`, which must all have the same width.
pub(crate) fn encode_levels(slices: &[&[Level]]) -> Vec<u8> {
    let has_escapes = slices.iter().copied().flatten().any(|level| get_steps(*level).is_none());
    let encode = |is_differential| {
        let mut encoder = RangeEncoder::new();
        let mut model = LevelModel::new(&mut encoder, slices.len(), has_escapes, is_differential)?;
        for levels in slices {
            model.code_slice(&mut encoder, levels)?;
        }
        Some(Vec::from(encoder))
    };
    let modes = [false, true].into_iter().take(slices.len().max(1));
    modes.filter_map(encode).min_by_key(Vec::len).expect("every decision has a probability")
}

/// Decodes `slice_count` slices of `width` levels. Returns `None` if `bytes` is malformed.
pub(crate) fn decode_levels(
    bytes: &[u8],
    slice_count: usize,
    width: usize,
) -> Option<Vec<Vec<Level>>> {
    if slice_count.checked_mul(width)?.div_ceil(MAX_LEVELS_PER_BYTE) > bytes.len() {
        return None;
    }
    let mut decoder = RangeDecoder::from_compressed(bytes).ok()?;
    let mut model = LevelModel::new(&mut decoder, slice_count, false, false)?;
    let placeholders = vec![Level::Steps(0); width];
    (0..slice_count).map(|_| model.code_slice(&mut decoder, &placeholders)).collect()
}

fn get_steps(level: Level) -> Option<i16> {
    if let Level::Steps(steps) = level { Some(steps) } else { None }
}

/// The adaptive model. Its methods return the value that was coded, so that one definition serves
/// both directions: an encoder writes their argument, and a decoder ignores it.
struct LevelModel {
    /// Whether the frame has a level that is missing or exact.
    has_escapes: bool,
    /// Whether each level is coded as its difference from the previous slice's.
    is_differential: bool,
    /// Each feature of the previous slice.
    previous: Vec<CodedLevel>,
    /// The running mean of the non-zero magnitudes, times [`UNIT`].
    magnitude: u64,
    /// The weight of `magnitude`, in levels.
    magnitude_count: u64,
    was_nonzero: bool,
    /// Indexed by whether the same feature of the previous slice was an escape.
    escapes: [AdaptiveBit; 2],
    /// Indexed by `was_nonzero`.
    nonzeros: [AdaptiveBit; 2],
    signs: AdaptiveBit,
}

#[derive(Clone, Copy)]
struct CodedLevel {
    /// `None` for an escape.
    steps: Option<i16>,
    /// The magnitude of the difference that was coded.
    magnitude: u16,
}

impl LevelModel {
    /// Codes the header of a frame with `slice_count` slices.
    fn new(
        coder: &mut impl BitCoder,
        slice_count: usize,
        has_escapes: bool,
        is_differential: bool,
    ) -> Option<Self> {
        Some(LevelModel {
            has_escapes: coder.code_bit(has_escapes, Probability::RARE)?,
            is_differential: slice_count > 1
                && coder.code_bit(is_differential, Probability::EVEN)?,
            previous: Vec::new(),
            magnitude: INITIAL_MAGNITUDE,
            magnitude_count: 1,
            was_nonzero: false,
            escapes: Default::default(),
            nonzeros: Default::default(),
            signs: AdaptiveBit::default(),
        })
    }

    fn code_slice(&mut self, coder: &mut impl BitCoder, levels: &[Level]) -> Option<Vec<Level>> {
        let (mut result, mut coded) = (Vec::new(), Vec::new());
        self.magnitude_count = 1;
        for (feature, &level) in levels.iter().enumerate() {
            let (above, steps) = (self.previous.get(feature).copied(), get_steps(level));
            let escapes = &mut self.escapes[usize::from(above.is_some_and(|a| a.steps.is_none()))];
            if self.has_escapes && escapes.code(coder, steps.is_none(), Probability::RARE)? {
                result.push(code_escape(coder, level)?);
                coded.push(CodedLevel { steps: None, magnitude: 0 });
                continue;
            }
            let base = above.filter(|_| self.is_differential).and_then(|a| a.steps).unwrap_or(0);
            let difference = steps.unwrap_or(0).wrapping_sub(base);
            let difference = self.code_integer(coder, difference, above.map(|a| a.magnitude))?;
            let steps = base.wrapping_add(difference);
            result.push(Level::Steps(steps));
            coded.push(CodedLevel { steps: Some(steps), magnitude: difference.unsigned_abs() });
        }
        self.previous = coded;
        Some(result)
    }

    /// Codes `value`. `above` is the magnitude of the same feature in the previous slice.
    fn code_integer(
        &mut self,
        coder: &mut impl BitCoder,
        value: i16,
        above: Option<u16>,
    ) -> Option<i16> {
        let above = above.map_or(self.magnitude, |magnitude| UNIT * u64::from(magnitude));
        // A magnitude that reaches `t` reaches `2 * t` with a probability of `scale / (scale + t)`.
        let scale = (3 * self.magnitude + 2 * above) / 10;
        let compute_probability = |threshold| Probability::new(scale, scale + threshold);
        let nonzeros = &mut self.nonzeros[usize::from(self.was_nonzero)];
        self.was_nonzero = nonzeros.code(coder, value != 0, compute_probability(UNIT / 2))?;
        if !self.was_nonzero {
            return Some(0);
        }
        let is_negative = self.signs.code(coder, value < 0, Probability::EVEN)?;
        let (magnitude, mut exponent) = (u32::from(value.unsigned_abs()), 0);
        while exponent < u16::BITS - 1
            && coder.code_bit(magnitude >> exponent > 1, compute_probability(UNIT << exponent))?
        {
            exponent += 1;
        }
        let magnitude = 1 << exponent | coder.code_bits(magnitude, exponent)?;
        self.magnitude_count = (self.magnitude_count + 1).min(MAGNITUDE_WINDOW);
        let total = self.magnitude * (self.magnitude_count - 1) + UNIT * u64::from(magnitude);
        self.magnitude = total / self.magnitude_count;
        Some(if is_negative { magnitude.wrapping_neg() } else { magnitude } as i16)
    }
}

/// Codes a `level` that is missing or exact.
fn code_escape(coder: &mut impl BitCoder, level: Level) -> Option<Level> {
    let bits = if let Level::Exact(value) = level { Some(value.to_bits()) } else { None };
    if !coder.code_bit(bits.is_some(), Probability::EVEN)? {
        return Some(Level::Missing);
    }
    Some(Level::Exact(f32::from_bits(coder.code_bits(bits.unwrap_or(0), u32::BITS)?)))
}

/// The outcomes of one kind of decision so far in a frame.
#[derive(Default)]
struct AdaptiveBit {
    one_count: u64,
    count: u64,
}

impl AdaptiveBit {
    /// Codes `bit` with a probability between `prior` and the observed frequency.
    fn code(&mut self, coder: &mut impl BitCoder, bit: bool, prior: Probability) -> Option<bool> {
        let probability = Probability::new(
            Probability::TOTAL * self.one_count + PRIOR_COUNT * u64::from(prior.0),
            Probability::TOTAL * (self.count + PRIOR_COUNT),
        );
        let bit = coder.code_bit(bit, probability)?;
        self.one_count += u64::from(bit);
        self.count += 1;
        Some(bit)
    }
}

/// The probability that a bit is 1, in 256ths. It is between 1/32 and 31/32.
#[derive(Clone, Copy)]
struct Probability(u8);

impl Probability {
    const TOTAL: u64 = 256;
    const EVEN: Self = Probability(128);
    const RARE: Self = Probability(16);

    fn new(numerator: u64, denominator: u64) -> Self {
        Probability((Self::TOTAL * numerator / denominator).clamp(8, 248) as u8)
    }

    /// Returns the start and the length of the interval of `bit`.
    fn get_interval(self, bit: bool) -> (u8, NonZeroU8) {
        let (start, length) = if bit { (0, self.0) } else { (self.0, self.0.wrapping_neg()) };
        (start, NonZeroU8::new(length).expect("a probability is neither 0 nor 1"))
    }
}

impl EntropyModel<8> for Probability {
    type Symbol = bool;
    type Probability = u8;
}

impl EncoderModel<8> for Probability {
    fn left_cumulative_and_probability(&self, bit: impl Borrow<bool>) -> Option<(u8, NonZeroU8)> {
        Some(self.get_interval(*bit.borrow()))
    }
}

impl DecoderModel<8> for Probability {
    fn quantile_function(&self, quantile: u8) -> (bool, u8, NonZeroU8) {
        let (start, length) = self.get_interval(quantile < self.0);
        (quantile < self.0, start, length)
    }
}

/// Either direction of a range coder whose words are bytes.
trait BitCoder {
    /// Writes `bit` and returns it, or reads a bit. Returns `None` if the input is malformed.
    fn code_bit(&mut self, bit: bool, probability: Probability) -> Option<bool>;

    /// Codes the lowest `bit_count` bits of `value`, as equally probable.
    fn code_bits(&mut self, value: u32, bit_count: u32) -> Option<u32> {
        (0..bit_count).try_fold(0, |result, index| {
            let bit = self.code_bit(value >> index & 1 == 1, Probability::EVEN)?;
            Some(result | u32::from(bit) << index)
        })
    }
}

impl BitCoder for RangeEncoder<u8, u32> {
    fn code_bit(&mut self, bit: bool, probability: Probability) -> Option<bool> {
        self.encode_symbol(bit, probability).ok().map(|()| bit)
    }
}

impl BitCoder for RangeDecoder<u8, u32, Cursor<u8, &[u8]>> {
    fn code_bit(&mut self, _: bool, probability: Probability) -> Option<bool> {
        self.decode_symbol(probability).ok()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn encode(slices: &[Vec<Level>]) -> Vec<u8> {
        encode_levels(&Vec::from_iter(slices.iter().map(Vec::as_slice)))
    }

    fn slices_strategy() -> impl Strategy<Value = Vec<Vec<Level>>> {
        (0usize..40, 0u32..2).prop_flat_map(|(width, escape_weight)| {
            let level = prop_oneof![
                30 => Just(Level::Steps(0)),
                30 => (-9i16..9).prop_map(Level::Steps),
                5 => any::<i16>().prop_map(Level::Steps),
                5 => prop_oneof![Just(i16::MIN), Just(i16::MAX)].prop_map(Level::Steps),
                5 * escape_weight => any::<f32>().prop_map(Level::Exact),
                5 * escape_weight => Just(Level::Missing),
            ];
            (vec(vec(level, width), 1..5), 1usize..4).prop_map(|(slices, repeat_count)| {
                slices.into_iter().flat_map(|levels| vec![levels; repeat_count]).collect()
            })
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn levels_round_trip(slices in slices_strategy()) {
            let decoded = decode_levels(&encode(&slices), slices.len(), slices[0].len());
            prop_assert_eq!(decoded, Some(slices));
        }

        #[test]
        fn arbitrary_bytes_give_the_requested_shape_or_an_error(bytes in vec(any::<u8>(), 0..64)) {
            if let Some(slices) = decode_levels(&bytes, 3, 20) {
                prop_assert!(slices.len() == 3 && slices.iter().all(|levels| levels.len() == 20));
            }
        }
    }

    #[test]
    fn cheapest_frame_is_within_the_level_limit() {
        let slices = vec![vec![Level::Steps(0); 1_000]; 100];
        let bytes = encode(&slices);
        assert_eq!(decode_levels(&bytes, 100, 1_000), Some(slices));
        assert_eq!(decode_levels(&bytes, 101, 1_000), None);
    }

    #[test]
    fn redundant_levels_are_cheap() {
        let noise = Vec::from_iter((0..40).map(|index| Level::Steps(index * 7 % 15 - 7)));
        let size = encode(std::slice::from_ref(&noise)).len();
        assert!(size <= 24, "15 equally frequent levels took {size} bytes");
        assert!(encode(&vec![noise; 10]).len() < 2 * size);
        assert!(encode(&[vec![Level::Steps(0); 112]]).len() <= 3);
    }
}
