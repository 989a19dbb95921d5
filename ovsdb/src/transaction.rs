//! Builds transactions, straight into the bytes that are sent.

mod clause;
mod outcome;

use std::borrow::Borrow;
use std::fmt;
use std::time::Duration;

use memchr::memmem;
use serde::Serialize;

use crate::{Datum, Uuid};
pub use clause::{Condition, Function, Mutation, Mutator, Until};
pub(crate) use outcome::outcomes;
pub use outcome::{Outcome, TransactionError};

/// Operations that take effect together or not at all (RFC 7047, section 5.2).
///
/// Each method returns its operation's index, which is also that of its [`Outcome`]. A row is
/// any iterator of `(column, datum)`. An operation acts on the rows that meet all its conditions.
#[derive(Clone)]
pub struct Transaction {
    /// The request's `params`, without the closing bracket.
    json: Vec<u8>,
    operations: usize,
    operation_start: usize,
    first_with_nul: Option<usize>,
}

impl Transaction {
    /// An empty transaction on this database.
    pub fn new(database: &str) -> Self {
        let mut transaction = Self {
            json: Vec::with_capacity(512),
            operations: 0,
            operation_start: 0,
            first_with_nul: None,
        };
        transaction.raw("[").value(database);
        transaction
    }

    /// The number of operations.
    pub fn len(&self) -> usize {
        self.operations
    }

    /// Whether there are no operations.
    pub fn is_empty(&self) -> bool {
        self.operations == 0
    }

    /// The size on the wire so far, for keeping batches bounded.
    pub fn byte_len(&self) -> usize {
        self.json.len()
    }

    /// Inserts a row.
    pub fn insert(
        &mut self,
        table: &str,
        row: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Datum>)>,
    ) -> usize {
        self.begin("insert").member("table", table).end_with(row)
    }

    /// Inserts a row that any operation of this transaction can refer to as
    /// [`Atom::NamedUuid`](crate::Atom::NamedUuid). The name must match `[a-zA-Z_][a-zA-Z0-9_]*`.
    pub fn insert_named(
        &mut self,
        table: &str,
        uuid_name: &str,
        row: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Datum>)>,
    ) -> usize {
        self.begin("insert").member("table", table);
        self.member("uuid-name", uuid_name).end_with(row)
    }

    /// Inserts a row with a chosen UUID, and fails with `duplicate uuid` if the table has it.
    pub fn insert_with_uuid(
        &mut self,
        table: &str,
        uuid: Uuid,
        row: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Datum>)>,
    ) -> usize {
        self.begin("insert").member("table", table);
        self.member("uuid", &uuid).end_with(row)
    }

    /// Reads these columns, or all of them if none is given. Equal results are merged into one,
    /// unless `_uuid` is among the columns.
    pub fn select(&mut self, table: &str, conditions: &[Condition], columns: &[&str]) -> usize {
        self.begin_on("select", table, conditions);
        if !columns.is_empty() {
            self.member("columns", columns);
        }
        self.end()
    }

    /// Replaces the values of some columns.
    pub fn update(
        &mut self,
        table: &str,
        conditions: &[Condition],
        row: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Datum>)>,
    ) -> usize {
        self.begin_on("update", table, conditions).end_with(row)
    }

    /// Changes columns in place, in the order given.
    pub fn mutate(
        &mut self,
        table: &str,
        conditions: &[Condition],
        mutations: &[Mutation],
    ) -> usize {
        self.begin_on("mutate", table, conditions);
        self.member("mutations", mutations).end()
    }

    /// Deletes rows.
    pub fn delete(&mut self, table: &str, conditions: &[Condition]) -> usize {
        self.begin_on("delete", table, conditions).end()
    }

    /// Waits until selecting `columns` gives, or no longer gives, exactly `rows`, each of which
    /// has a datum for every column. Fails with `timed out` after `timeout`; `None` has no end.
    pub fn wait(
        &mut self,
        table: &str,
        conditions: &[Condition],
        columns: &[&str],
        until: Until,
        rows: &[&[Datum]],
        timeout: Option<Duration>,
    ) -> usize {
        self.begin_on("wait", table, conditions);
        self.member("columns", columns).member("until", &until);
        if let Some(timeout) = timeout {
            let milliseconds = i64::try_from(timeout.as_millis()).unwrap_or(i64::MAX);
            self.member("timeout", &milliseconds);
        }
        self.raw(r#","rows":["#);
        for (place, row) in rows.iter().enumerate() {
            self.separate(place).row(columns.iter().zip(*row));
        }
        self.raw("]").end()
    }

    /// Fails at once with `timed out` if any row meets the conditions. In front of an insert,
    /// this makes a transaction safe to repeat when its outcome is unknown.
    pub fn require_absent(&mut self, table: &str, conditions: &[Condition]) -> usize {
        let now = Some(Duration::ZERO);
        self.wait(table, conditions, &["_uuid"], Until::Equal, &[], now)
    }

    /// Fails at once with `timed out` unless some row meets the conditions.
    pub fn require_present(&mut self, table: &str, conditions: &[Condition]) -> usize {
        let now = Some(Duration::ZERO);
        self.wait(table, conditions, &["_uuid"], Until::NotEqual, &[], now)
    }

    /// If `durable`, has the server reach its disk before it replies.
    pub fn commit(&mut self, durable: bool) -> usize {
        self.begin("commit").member("durable", &durable).end()
    }

    /// Fails with `aborted`.
    pub fn abort(&mut self) -> usize {
        self.begin("abort").end()
    }

    /// Adds a line for people to the database's log.
    pub fn comment(&mut self, comment: &str) -> usize {
        self.begin("comment").member("comment", comment).end()
    }

    /// Fails with `not owner` unless this connection holds the lock.
    pub fn assert(&mut self, lock: &str) -> usize {
        self.begin("assert").member("lock", lock).end()
    }

    /// The request's `params`.
    pub(crate) fn into_params(mut self) -> Result<Vec<u8>, TransactionError> {
        // A server closes the connection on a NUL, which would hide the faulty operation and fail
        // every other caller's requests.
        if let Some(operation) = self.first_with_nul {
            return Err(TransactionError::Failed {
                operation: Some(operation),
                error: "syntax error".into(),
                details: "OVSDB strings cannot hold the NUL character".into(),
            });
        }
        self.raw("]");
        Ok(self.json)
    }

    fn begin(&mut self, operation: &str) -> &mut Self {
        self.raw(r#",{"op":"#).value(operation)
    }

    fn begin_on(&mut self, operation: &str, table: &str, conditions: &[Condition]) -> &mut Self {
        self.begin(operation).member("table", table);
        self.member("where", conditions)
    }

    fn end_with(
        &mut self,
        row: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Datum>)>,
    ) -> usize {
        self.raw(r#","row":"#).row(row).end()
    }

    fn end(&mut self) -> usize {
        self.raw("}");
        if has_nul(&self.json[self.operation_start..]) {
            self.first_with_nul.get_or_insert(self.operations);
        }
        self.operation_start = self.json.len();
        self.operations += 1;
        self.operations - 1
    }

    fn row(
        &mut self,
        row: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Datum>)>,
    ) -> &mut Self {
        self.raw("{");
        for (place, (column, datum)) in row.into_iter().enumerate() {
            self.separate(place).value(column.as_ref());
            self.raw(":").value::<Datum>(datum.borrow());
        }
        self.raw("}")
    }

    fn member<T: Serialize + ?Sized>(&mut self, name: &str, value: &T) -> &mut Self {
        self.raw(",").value(name).raw(":").value(value)
    }

    fn separate(&mut self, place: usize) -> &mut Self {
        self.raw(if place == 0 { "" } else { "," })
    }

    #[expect(clippy::expect_used, reason = "neither these types nor a Vec can fail")]
    fn value<T: Serialize + ?Sized>(&mut self, value: &T) -> &mut Self {
        serde_json::to_writer(&mut self.json, value).expect("writing JSON to memory");
        self
    }

    fn raw(&mut self, json: &str) -> &mut Self {
        self.json.extend_from_slice(json.as_bytes());
        self
    }
}

fn has_nul(json: &[u8]) -> bool {
    memchr::memchr(b'\\', json).is_some()
        && memmem::find_iter(json, br"\u0000").any(|at| {
            let backslashes_before = json[..at].iter().rev().take_while(|&&byte| byte == b'\\');
            backslashes_before.count().is_multiple_of(2)
        })
}

/// The JSON that is sent, in the form that `ovsdb-client transact` takes.
impl fmt::Display for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}]", String::from_utf8_lossy(&self.json))
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
