//! The primitive data types of MQTT, section 1.5.

use super::error::{DecodeError, require};

/// The bytes of a packet that have not been decoded yet.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn read_bytes(&mut self, length: usize) -> Result<&'a [u8], DecodeError> {
        self.0.split_off(..length).ok_or(DecodeError::Truncated)
    }

    pub fn read_remaining(&mut self) -> &'a [u8] {
        std::mem::take(&mut self.0)
    }

    pub fn read_u8(&mut self) -> Result<u8, DecodeError> {
        self.read_array().map(u8::from_be_bytes)
    }

    pub fn read_u16(&mut self) -> Result<u16, DecodeError> {
        self.read_array().map(u16::from_be_bytes)
    }

    pub fn read_u32(&mut self) -> Result<u32, DecodeError> {
        self.read_array().map(u32::from_be_bytes)
    }

    /// Reads a variable byte integer.
    pub fn read_varint(&mut self) -> Result<u32, DecodeError> {
        let mut value = 0;
        for shift in [0, 7, 14, 21] {
            let byte = self.read_u8()?;
            value |= u32::from(byte & 0x7f) << shift;
            if byte & 0x80 == 0 {
                return Ok(value);
            }
        }
        Err(DecodeError::Invalid("a variable byte integer is longer than 4 bytes"))
    }

    pub fn read_packet_id(&mut self) -> Result<u16, DecodeError> {
        let packet_id = self.read_u16()?;
        require(packet_id != 0, "the packet id is 0").map(|()| packet_id)
    }

    /// Reads length-prefixed binary data.
    pub fn read_binary(&mut self) -> Result<&'a [u8], DecodeError> {
        let length = self.read_u16()?;
        self.read_bytes(length.into())
    }

    pub fn read_string(&mut self) -> Result<&'a str, DecodeError> {
        let string = str::from_utf8(self.read_binary()?);
        let string = string.or(Err(DecodeError::Invalid("a string is not valid UTF-8")))?;
        require(!string.contains('\0'), "a string contains NUL").map(|()| string)
    }

    fn read_array<const N: usize>(&mut self) -> Result<[u8; N], DecodeError> {
        let (array, remaining) = self.0.split_first_chunk().ok_or(DecodeError::Truncated)?;
        self.0 = remaining;
        Ok(*array)
    }
}
