//! Protobuf's encoding: a message is a sequence of numbered fields. Nothing is copied.

use serde::de::Error as _;
use serde_json::{Error, Result};

/// A field's value, whose meaning depends on its type.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Raw<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

impl<'a> Raw<'a> {
    pub fn number(self) -> Result<u64> {
        match self {
            Self::Number(number) => Ok(number),
            Self::Bytes(_) => Err(malformed()),
        }
    }

    pub fn bytes(self) -> Result<&'a [u8]> {
        match self {
            Self::Bytes(bytes) => Ok(bytes),
            Self::Number(_) => Err(malformed()),
        }
    }
}

pub(super) fn malformed() -> Error {
    Error::custom("the protobuf encoding is malformed")
}

/// The fields of a message that are yet to be read.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    /// The next field, with its number.
    pub fn read(&mut self) -> Result<Option<(u64, Raw<'a>)>> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let key = self.varint()?;
        let length = match key & 7 {
            0 => return Ok(Some((key >> 3, Raw::Number(self.varint()?)))),
            1 => 8,
            2 => usize::try_from(self.varint()?).map_err(|_| malformed())?,
            5 => 4,
            _ => return Err(malformed()),
        };
        let bytes = self.0.split_off(..length).ok_or_else(malformed)?;
        Ok(Some((key >> 3, Raw::Bytes(bytes))))
    }

    fn varint(&mut self) -> Result<u64> {
        let mut number = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let byte = *self.0.split_off_first().ok_or_else(malformed)?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(malformed())
    }

    fn find(mut self, wanted: u64) -> Result<Option<Raw<'a>>> {
        while let Some((number, raw)) = self.read()? {
            if number == wanted {
                return Ok(Some(raw));
            }
        }
        Ok(None)
    }

    /// A string or a message. It is empty if the field is absent.
    pub fn bytes(self, field: u64) -> Result<&'a [u8]> {
        self.find(field)?.map_or(Ok(&[]), Raw::bytes)
    }

    /// Zero if the field is absent.
    pub fn number(self, field: u64) -> Result<u64> {
        self.find(field)?.map_or(Ok(0), Raw::number)
    }
}
