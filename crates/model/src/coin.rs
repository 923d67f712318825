//! The shared coin: a selection of rounds that every device computes identically, without messages.

use reticent_protocol::Round;

/// Whether `round` is among the fraction `rate` of rounds that every device sends.
///
/// Multiples of the golden ratio are a low-discrepancy sequence, which does not alias with periodic
/// data. Integer arithmetic keeps it exact on every platform, for any round number.
pub fn is_coin_round(round: Round, rate: f32) -> bool {
    const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;
    const BITS: u32 = f32::MANTISSA_DIGITS;
    let fraction = round.0.wrapping_mul(GOLDEN_RATIO) >> (u64::BITS - BITS);
    (fraction as f32) < rate * (1 << BITS) as f32
}
