//! Parses the cells of one numeric column or field: numbers, units, words and sentinels.

use crate::number::{Notation, NumberError, is_absent_word, is_unavailable_word, parse_boolean};

/// Unit symbols that may follow a number, with or without an SI prefix.
const UNITS: &str = "A Ah B b bar C cd dB dBA dBm deg F g G h Hz J K l L lm lux lx m m3 m³ min \
    mmHg inHg mph N Nm Pa ppb ppm psi rad rpm s S T V VA var W Wh Ω";
const SI_PREFIXES: [char; 11] = ['n', 'u', 'µ', 'μ', 'm', 'c', 'd', 'h', 'k', 'M', 'G'];

/// The content of a numeric cell: a finite number, [`ABSENT`](Self::ABSENT) or
/// [`UNAVAILABLE`](Self::UNAVAILABLE). It is stored in one `f64`, since a recording holds millions.
#[derive(Clone, Copy, Debug)]
pub struct Value(f64);

impl Value {
    /// There is no reading. A held value stays valid.
    pub const ABSENT: Self = Self(f64::NAN);
    /// The sensor stated that it has no value. This ends a held value.
    pub const UNAVAILABLE: Self = Self(f64::INFINITY);

    /// The number, unless the value is missing.
    #[inline]
    pub fn number(self) -> Option<f64> {
        self.0.is_finite().then_some(self.0)
    }

    /// Whether this is [`ABSENT`](Self::ABSENT).
    #[inline]
    pub fn is_absent(self) -> bool {
        self.0.is_nan()
    }
}

impl From<f64> for Value {
    /// A number that is not finite becomes [`UNAVAILABLE`](Self::UNAVAILABLE).
    fn from(number: f64) -> Self {
        if number.is_finite() { Self(number) } else { Self::UNAVAILABLE }
    }
}

/// Parses the successive cells of one column, which must all have the same unit or none.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ValueParser {
    notation: Notation,
    /// User-defined words, including the sentinels that are not numbers.
    words: Vec<(String, f64)>,
    /// Compared by value, so that the sentinel `-200` also matches `-200,0`.
    sentinels: Vec<f64>,
    unit: Unit,
}

/// The unit of the previous number.
#[derive(Clone, Debug, Default, PartialEq)]
enum Unit {
    #[default]
    Undetermined,
    None,
    Symbol(String),
}

impl ValueParser {
    /// Creates a parser that maps `words` to their numbers and `missing` to
    /// [`Value::UNAVAILABLE`]. Both are case-insensitive.
    pub fn new(
        notation: Notation,
        missing: &[String],
        words: impl IntoIterator<Item = (String, f64)>,
    ) -> Self {
        let sentinels = missing.iter().filter_map(|text| Notation::LikelyPoint.parse(text).ok());
        let words = words.into_iter().chain(missing.iter().map(|text| (text.clone(), f64::NAN)));
        let mut parser = Self { notation, sentinels: sentinels.collect(), ..Self::default() };
        parser.words.extend(words.map(|(word, number)| (word.to_lowercase(), number)));
        parser
    }

    /// The unit symbol that was removed from the numbers, if any.
    pub fn unit(&self) -> Option<&str> {
        if let Unit::Symbol(symbol) = &self.unit { Some(symbol) } else { None }
    }

    /// Parses `cell`, which has no surrounding blanks. A boolean is 1 or 0.
    #[inline(always)]
    pub fn parse(&mut self, cell: &str) -> Result<Value, NumberError> {
        self.parse_plain(cell).map_or_else(|| self.parse_general(cell), Ok)
    }

    /// The fast path of [`parse`](Self::parse), for a plain number in a column of such numbers.
    #[inline(always)]
    pub(crate) fn parse_plain(&self, cell: &str) -> Option<Value> {
        let is_plain_column = self.words.is_empty() && matches!(self.unit, Unit::None);
        if is_plain_column { self.notation.parse_plain(cell).map(Value) } else { None }
    }

    #[inline(never)]
    fn parse_general(&mut self, cell: &str) -> Result<Value, NumberError> {
        let is_match = |word: &str| cell.chars().flat_map(char::to_lowercase).eq(word.chars());
        if let Some(&(_, number)) = self.words.iter().find(|(word, _)| is_match(word)) {
            return Ok(number.into());
        }
        let (number, symbol) = match self.notation.parse_plain(cell) {
            Some(number) => (number, None),
            None if is_absent_word(cell) => return Ok(Value::ABSENT),
            None if is_unavailable_word(cell) => return Ok(Value::UNAVAILABLE),
            None if let Some(boolean) = parse_boolean(cell) => return Ok(Value(boolean.into())),
            None => {
                let (digits, symbol) = split_unit(cell);
                match self.notation.parse(digits) {
                    Err(NumberError::Malformed(_)) => {
                        return Err(NumberError::Malformed(cell.into()));
                    }
                    result => (result?, symbol),
                }
            }
        };
        if self.sentinels.contains(&number) {
            return Ok(Value::UNAVAILABLE);
        }
        self.check_unit(cell, symbol).map(|()| Value(number))
    }

    /// Rejects a change of unit, such as from `900 W` to `1.2 kW`. A number with no unit also
    /// resets the expected unit, so that one corrupt line cannot block a live source.
    fn check_unit(&mut self, cell: &str, symbol: Option<&str>) -> Result<(), NumberError> {
        let is_consistent = self.unit == Unit::Undetermined || self.unit() == symbol;
        let expected = || self.unit().map_or("none".into(), |unit| format!("`{unit}`"));
        let error = || NumberError::OtherUnit { cell: cell.into(), expected: expected() };
        let result = if is_consistent { Ok(()) } else { Err(error()) };
        match symbol {
            None => self.unit = Unit::None,
            Some(symbol) if self.unit == Unit::Undetermined => {
                self.unit = Unit::Symbol(symbol.into())
            }
            Some(_) => {}
        }
        result
    }
}

/// Splits `20.5 °C` into its number and unit. Also removes the apostrophe that exporters put
/// before a negative number to stop spreadsheets from evaluating it.
pub(crate) fn split_unit(cell: &str) -> (&str, Option<&str>) {
    let cell = cell.strip_prefix('\'').unwrap_or(cell);
    let is_symbol_start =
        |c: char| c.is_alphabetic() && !"eE".contains(c) || "%°\u{fffd}".contains(c);
    match cell.find(is_symbol_start).map(|index| cell.split_at(index)) {
        Some((digits, symbol)) if !digits.is_empty() && is_unit(symbol) => {
            (digits.trim_end(), Some(symbol))
        }
        _ => (cell, None),
    }
}

fn is_unit(symbol: &str) -> bool {
    let numerator = symbol.split('/').next().unwrap_or(symbol);
    let is_listed = |symbol| UNITS.split_whitespace().any(|unit| unit == symbol);
    // U+FFFD is a degree sign from another encoding.
    matches!(symbol, "\u{fffd}C" | "\u{fffd}F")
        || symbol.starts_with(['%', '°']) && !symbol.contains(char::is_numeric)
        || is_listed(numerator)
        || numerator.strip_prefix(SI_PREFIXES).is_some_and(is_listed)
}
