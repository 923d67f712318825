//! Number syntax: decimal marks, digit grouping, booleans and words for a missing value.

/// Words for a cell that was not filled in.
const ABSENT_WORDS: [&str; 9] = ["", "na", "n/a", "n.a.", "#n/a", "<na>", "\\n", "?", "-"];
/// Words with which a sensor states that it has no value.
const UNAVAILABLE_WORDS: [&str; 4] = ["nan", "-nan", "null", "unavailable"];
/// Words that mean a missing value in a numeric column, but are valid class names.
const NUMERIC_ABSENT_WORDS: [&str; 2] = ["--", "\u{2014}"];
const NUMERIC_UNAVAILABLE_WORDS: [&str; 4] = ["none", "nil", "missing", "unknown"];
const TRUE_WORDS: [&str; 3] = ["true", "yes", "on"];
const FALSE_WORDS: [&str; 3] = ["false", "no", "off"];

/// The character between the integer part and the fraction of a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum DecimalMark {
    /// 1,234.5
    Point,
    /// 1.234,5
    Comma,
}

/// What is known about the decimal mark of a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Notation {
    /// This is the decimal mark, and the other mark groups digits.
    Known(DecimalMark),
    /// A point is decimal. A comma is decimal too, except that `1,234` is ambiguous.
    #[default]
    LikelyPoint,
    /// Either mark is decimal, except that `1,234` and `1.234` are ambiguous.
    Unknown,
}

/// The reason that a cell is not a number.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum NumberError {
    #[error(
        "`{0}` is not a number; if it stands for one, pass --word '{0}=NUMBER', and if it marks a \
         missing value, pass it to --missing"
    )]
    Malformed(String),
    #[error("`{0}` is too large for a 32-bit float; if it marks a missing value, pass --missing")]
    TooLarge(String),
    #[error("`{0}` is ambiguous; pass --decimal point or --decimal comma")]
    Ambiguous(String),
    #[error("`{0}` has a different decimal mark from the rest of the file")]
    OtherMark(String),
    #[error("`{cell}` has a different unit from the previous value, which has {expected}")]
    OtherUnit { cell: String, expected: String },
}

impl Notation {
    /// Parses a number that fits an `f32`.
    pub fn parse(self, cell: &str) -> Result<f64, NumberError> {
        let point = DecimalMark::Point.parse(cell);
        let value = match (self, point, DecimalMark::Comma.parse(cell)) {
            (_, None, None) => return Err(NumberError::Malformed(cell.into())),
            (Self::Known(DecimalMark::Point), value, _) => value,
            (Self::Known(DecimalMark::Comma), _, value) => value,
            (Self::LikelyPoint, Some(value), _) if !cell.contains(',') => Some(value),
            (_, Some(point), Some(comma)) if point != comma => {
                return Err(NumberError::Ambiguous(cell.into()));
            }
            (_, point, comma) => point.or(comma),
        };
        match value {
            Some(value) if fits_f32(value) => Ok(value),
            Some(_) => Err(NumberError::TooLarge(cell.into())),
            None => Err(NumberError::OtherMark(cell.into())),
        }
    }

    /// The fast path of [`parse`](Self::parse), for a number with no digit grouping or blanks.
    #[inline(always)]
    pub(crate) fn parse_plain(self, cell: &str) -> Option<f64> {
        let mark = match self {
            Self::Known(DecimalMark::Comma) => b',',
            Self::Unknown if cell.contains('.') => return None,
            _ => b'.',
        };
        match Decimal::parse(cell, mark) {
            Some(decimal) if decimal.mantissa.unsigned_abs() < 1 << f64::MANTISSA_DIGITS => {
                // Both operands are exact, so the quotient is correctly rounded (Clinger, 1990).
                let value = decimal.mantissa as f64 / POWERS_OF_TEN[decimal.scale] as f64;
                // This keeps the sign of `-0.0`, with no branch on a sign that is often random.
                Some(f64::from_bits(value.to_bits() | u64::from(cell.starts_with('-')) << 63))
            }
            _ if mark == b'.' => cell.parse().ok().filter(|&value| fits_f32(value)),
            _ => None,
        }
    }
}

pub(crate) const POWERS_OF_TEN: [i64; 19] = {
    let (mut powers, mut exponent) = ([1; 19], 1);
    while exponent < powers.len() {
        powers[exponent] = 10 * powers[exponent - 1];
        exponent += 1;
    }
    powers
};

/// The exact value `mantissa / 10^scale` of a short number such as `-12.50`.
#[derive(Clone, Copy)]
pub(crate) struct Decimal {
    pub mantissa: i64,
    pub scale: usize,
}

impl Decimal {
    /// Parses an optional minus sign and up to 19 characters: digits, and at most one `mark`.
    #[inline(always)]
    pub fn parse(cell: &str, mark: u8) -> Option<Self> {
        let is_negative = cell.starts_with('-');
        let digits = &cell.as_bytes()[usize::from(is_negative)..];
        if digits.len() > POWERS_OF_TEN.len() || digits.is_empty() || digits == [mark] {
            return None;
        }
        let sign = 1 - 2 * i64::from(is_negative);
        if let Some(Self { mantissa, scale }) = Self::parse_short(digits, mark) {
            return Some(Self { mantissa: sign * mantissa, scale });
        }
        let (mut magnitude, mut scale, mut digits) = (0_u64, None, digits);
        while let Some((&chunk, rest)) = digits.split_first_chunk()
            && let Some(value) = combine_digits(u64::from_le_bytes(chunk) ^ repeat_byte(b'0'))
        {
            (magnitude, digits) = (magnitude * 100_000_000 + value, rest);
        }
        for (index, &byte) in digits.iter().enumerate() {
            match byte.wrapping_sub(b'0') {
                digit @ ..10 => magnitude = magnitude * 10 + u64::from(digit),
                _ if byte == mark && scale.is_none() => scale = Some(digits.len() - index - 1),
                _ => return None,
            }
        }
        Some(Self { mantissa: sign * i64::try_from(magnitude).ok()?, scale: scale.unwrap_or(0) })
    }

    /// Parses four to eight characters in one word. A loop over them would mispredict its exit
    /// whenever the length of a column's cells changes.
    #[inline(always)]
    fn parse_short(text: &[u8], mark: u8) -> Option<Self> {
        let padding_bits = 8 * 8_usize.checked_sub(text.len())?;
        let load = |chunk: &[u8; 4]| u64::from(u32::from_le_bytes(*chunk) ^ 0x3030_3030);
        // The halves overlap, and the padding becomes leading zeros.
        let word = load(text.first_chunk()?) << padding_bits | load(text.last_chunk()?) << 32;
        let (digits, scale) = match find_non_digits(word).trailing_zeros() as usize / 8 {
            8 => (word, 0),
            index if (word >> (8 * index)) as u8 ^ b'0' == mark => {
                let integer_mask = (1 << (8 * index)) - 1;
                ((word & integer_mask) << 8 | word & !integer_mask << 8, 7 - index)
            }
            _ => return None,
        };
        Some(Self { mantissa: combine_digits(digits)?.cast_signed(), scale })
    }
}

const fn repeat_byte(byte: u8) -> u64 {
    u64::from_ne_bytes([byte; 8])
}

/// Returns a mask with the top bit set in the lowest byte of `word` that is above 9. The bytes
/// below it are zero, and those above it are unspecified.
#[inline]
fn find_non_digits(word: u64) -> u64 {
    (word | word.wrapping_add(repeat_byte(0x76))) & repeat_byte(0x80)
}

/// Combines eight `digits`, one per byte, in pairs, then fours, then all (Lemire, 2021).
#[inline]
fn combine_digits(digits: u64) -> Option<u64> {
    if find_non_digits(digits) != 0 {
        return None;
    }
    let pairs = (digits * 10 + (digits >> 8)) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs * 100 + (pairs >> 16)) & 0x0000_ffff_0000_ffff;
    Some((fours.wrapping_mul(10_000) + (fours >> 32)) & 0xffff_ffff)
}

impl DecimalMark {
    /// Returns the majority mark among the `cells` that are valid with only one mark.
    pub(crate) fn detect<'a>(cells: impl Iterator<Item = &'a str>) -> Option<Self> {
        let vote = |mark: Self, cell| i64::from(mark.parse(cell).is_some());
        match cells.map(|cell| vote(Self::Point, cell) - vote(Self::Comma, cell)).sum() {
            1_i64.. => Some(Self::Point),
            0 => None,
            _ => Some(Self::Comma),
        }
    }

    fn parse(self, cell: &str) -> Option<f64> {
        let (mark, group_mark) = match self {
            Self::Point => ('.', ','),
            Self::Comma => (',', '.'),
        };
        let (sign, digits) = match cell.strip_prefix(['-', '\u{2212}']) {
            Some(digits) => ("-", digits),
            None => ("", cell),
        };
        let (integer, fraction) = digits.split_once(mark).unwrap_or((digits, ""));
        let groups = Vec::from_iter(integer.split([group_mark, ' ', '\u{a0}', '\u{202f}', '\'']));
        let (first, rest) = groups.split_first()?;
        let is_grouped_by_thousands = (1..=3).contains(&first.len())
            && !first.starts_with('0')
            && rest.iter().all(|group| group.len() == 3);
        if !rest.is_empty() && !is_grouped_by_thousands {
            return None;
        }
        let point = if digits.contains(mark) { "." } else { "" };
        let value = format!("{sign}{}{point}{fraction}", groups.concat()).parse::<f64>().ok();
        value.filter(|value| !value.is_nan())
    }
}

/// Whether `cell` is empty or a placeholder, in a numeric column.
pub(crate) fn is_absent_word(cell: &str) -> bool {
    contains_word(&ABSENT_WORDS, cell) || contains_word(&NUMERIC_ABSENT_WORDS, cell)
}

/// Whether `cell` states that a sensor has no value, in a numeric column.
pub(crate) fn is_unavailable_word(cell: &str) -> bool {
    contains_word(&UNAVAILABLE_WORDS, cell) || contains_word(&NUMERIC_UNAVAILABLE_WORDS, cell)
}

/// Whether `cell` means a missing value in any column, including a column of classes.
pub(crate) fn is_missing_word(cell: &str) -> bool {
    contains_word(&ABSENT_WORDS, cell) || contains_word(&UNAVAILABLE_WORDS, cell)
}

pub(crate) fn parse_boolean(cell: &str) -> Option<bool> {
    let is_true = contains_word(&TRUE_WORDS, cell);
    (is_true || contains_word(&FALSE_WORDS, cell)).then_some(is_true)
}

fn contains_word(words: &[&str], cell: &str) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(cell))
}

fn fits_f32(value: f64) -> bool {
    value.abs() <= f32::MAX.into()
}
