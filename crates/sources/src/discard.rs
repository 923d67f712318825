//! The reasons for which input is discarded.

/// The reason for a discard. It displays as a description and advice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum DiscardReason {
    #[error("skipped a line or message above the size limit; check `baud` and the line endings")]
    TooLong,
    #[error("skipped a partial line, because the input opened or closed in the middle of it")]
    Truncated,
    #[error("skipped text that is not a reading; if it should be one, compare it with `fields`")]
    Malformed,
    #[error("treated a value that is not a number as missing; add it to `words` or `missing`")]
    BadValue,
    #[error("skipped a reading whose time is absent or invalid; check `time` and `time_unit`")]
    BadTime,
    #[error("skipped a retained message, because its age is unknown and `max_age` is set")]
    Retained,
    #[error("skipped a reading that arrived after its round was closed")]
    Late,
    #[error("skipped a reading from the future; set the sensor's clock, or remove `trust_time`")]
    Future,
    #[error("skipped messages because the receive queue was full")]
    Overflow,
    #[error("skipped a round that was never closed")]
    Unclosed,
}

impl DiscardReason {
    /// The stable name in logs and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::TooLong => "too_long",
            Self::Truncated => "cut",
            Self::Malformed => "malformed",
            Self::BadValue => "bad_value",
            Self::BadTime => "bad_time",
            Self::Retained => "retained",
            Self::Late => "late",
            Self::Future => "future",
            Self::Overflow => "overflow",
            Self::Unclosed => "unclosed",
        }
    }

    /// Whether it occurs in normal operation.
    pub(crate) fn is_expected(self) -> bool {
        matches!(self, Self::Truncated | Self::Retained)
    }

    /// Whether the round in which it occurs may lack a sample as a result.
    pub(crate) fn is_sample_loss(self) -> bool {
        !matches!(self, Self::Retained | Self::Late | Self::Unclosed)
    }
}
