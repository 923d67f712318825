//! Assembles complete lines from bytes that arrive in arbitrary chunks.

use std::mem;

use crate::discard::DiscardReason;

/// The maximum length of a line or an MQTT message.
pub const MAX_LINE_BYTES: usize = 16 << 10;

pub type Line = Result<Vec<u8>, DiscardReason>;

/// Holds the current partial line, or the reason that it is being skipped.
pub struct LineAssembler(Line);

impl LineAssembler {
    pub fn new() -> Self {
        Self(Ok(Vec::new()))
    }

    /// Returns the non-empty lines that `bytes` complete.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<Line> {
        let mut lines = Vec::new();
        for (index, chunk) in bytes.split(|byte| b"\r\n".contains(byte)).enumerate() {
            if index > 0 {
                lines.extend(self.take_line());
            }
            match &mut self.0 {
                Ok(line) if line.len() + chunk.len() <= MAX_LINE_BYTES => line.extend(chunk),
                Ok(_) => self.0 = Err(DiscardReason::TooLong),
                Err(_) => {}
            }
        }
        lines
    }

    /// Starts a new stream, and returns the old stream's partial line as an error: `12.` must be
    /// neither parsed nor joined to the next bytes. If `mid_line`, the first line is skipped too.
    pub fn restart_stream(&mut self, mid_line: bool) -> Option<Line> {
        let partial = self.take_line().map(|line| line.and(Err(DiscardReason::Truncated)));
        if mid_line {
            self.0 = Err(DiscardReason::Truncated);
        }
        partial
    }

    fn take_line(&mut self) -> Option<Line> {
        let line = mem::replace(self, Self::new()).0;
        (!line.as_ref().is_ok_and(|line| line.trim_ascii().is_empty())).then_some(line)
    }
}
