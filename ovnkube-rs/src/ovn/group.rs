//! What the port groups and address sets of a pod selection are named after.

use std::fmt;

use sha2::{Digest, Sha256};

/// A cryptographic hash of a selection. With a weaker one, a tenant could craft a selector that
/// shares another's rows, and gain its access.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct SelectionId(pub [u8; 10]);

impl SelectionId {
    pub fn of(text: &str) -> Self {
        let digest = Sha256::digest(text);
        Self(std::array::from_fn(|index| digest[index]))
    }
}

/// A selection's port group or address sets; for a named port, those of one number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Group {
    pub selection: SelectionId,
    pub port: Option<u16>,
}

impl From<SelectionId> for Group {
    fn from(selection: SelectionId) -> Self {
        Self {
            selection,
            port: None,
        }
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = self.selection.0.iter();
        write!(
            f,
            "s{:020x}",
            bytes.fold(0, |all, &byte| all << 8 | u128::from(byte))
        )?;
        self.port.map_or(Ok(()), |port| write!(f, "_p{port}"))
    }
}
