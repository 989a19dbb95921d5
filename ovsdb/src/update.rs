//! A batch of row changes, kept as the bytes that the server sent.

use std::fmt;
use std::sync::{Arc, OnceLock};

use bytes::{Buf, Bytes};
use serde::de::DeserializeOwned;

use crate::monitor::Layout;
use crate::{Error, Uuid};

/// Changes to give to [`Replica::apply`](crate::Replica::apply), in the order of their arrival.
#[must_use = "a replica that misses an update is wrong from then on"]
pub struct Update {
    pub(crate) layout: Arc<Layout>,
    /// The JSON of `<table-updates2>`.
    pub(crate) tables: Bytes,
    /// Where the replica tells a session that this update did not apply.
    pub(crate) failure: Option<Arc<OnceLock<Error>>>,
    replaces: bool,
    last_transaction: Uuid,
}

impl Update {
    /// Whether this holds every row, and so takes the place of all that the replica has.
    pub fn is_replacement(&self) -> bool {
        self.replaces
    }

    /// The id from which a monitor resumes after this. It is zero if the server keeps no history.
    pub fn last_transaction(&self) -> Uuid {
        self.last_transaction
    }

    /// The size of the changes on the wire.
    pub fn byte_len(&self) -> usize {
        self.tables.len()
    }

    /// Reads `[first, last-txn-id, table-updates2]`, the shape of both a monitor's reply and its
    /// notifications, without a pass over the last element. `interpret` turns the first into the
    /// layout, and whether this is a replacement.
    pub(crate) fn parse<T: DeserializeOwned>(
        mut json: Bytes,
        interpret: impl FnOnce(T) -> Result<(Arc<Layout>, bool), Error>,
    ) -> Result<Self, Error> {
        skip_past(&mut json, b'[')?;
        let (layout, replaces) = interpret(take_element(&mut json)?)?;
        let last_transaction = take_element(&mut json)?;
        let tables = (json.trim_ascii_end().strip_suffix(b"]")).ok_or_else(malformed_update)?;
        Ok(Self {
            layout,
            tables: json.slice_ref(tables),
            failure: None,
            replaces,
            last_transaction,
        })
    }
}

fn malformed_update() -> Error {
    Error::Protocol("a monitor's update is not an array of three elements".into())
}

fn skip_past(json: &mut Bytes, punctuation: u8) -> Result<(), Error> {
    let rest =
        (json.trim_ascii_start().strip_prefix(&[punctuation])).ok_or_else(malformed_update)?;
    json.advance(json.len() - rest.len());
    Ok(())
}

fn take_element<T: DeserializeOwned>(json: &mut Bytes) -> Result<T, Error> {
    let mut values = serde_json::Deserializer::from_slice(json).into_iter();
    let value = values.next().ok_or_else(malformed_update)?;
    let length = values.byte_offset();
    let value = value.map_err(Error::decoding("a monitor's update"))?;
    json.advance(length);
    skip_past(json, b',')?;
    Ok(value)
}

impl fmt::Debug for Update {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Update")
            .field("replaces", &self.replaces)
            .field("last_transaction", &self.last_transaction)
            .field("byte_len", &self.byte_len())
            .finish_non_exhaustive()
    }
}
