//! What became of a transaction.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::Deserialize;
use smol_str::SmolStr;

use crate::error::with_details;
use crate::{Atom, Datum, Error, Uuid};

/// The result of one operation of a committed transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The UUID of the row that an insert made.
    Inserted(Uuid),
    /// What a select found. Having no schema, this shows whole reals as integers.
    Rows(Vec<BTreeMap<SmolStr, Datum>>),
    /// How many rows an update, mutate or delete matched.
    Count(u64),
    /// An operation with no result succeeded.
    Done,
}

/// Why a transaction is not known to have committed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TransactionError {
    /// It was rejected, and changed nothing.
    #[error("{} failed: {}", failed_part(*.operation), with_details(.error, .details))]
    #[non_exhaustive]
    Failed {
        /// The index of the operation that failed; `None` if the commit or the request did.
        operation: Option<usize>,
        /// The kind of failure, such as `constraint violation` or `timed out`.
        error: String,
        /// The server's explanation, if it gave one.
        details: String,
    },
    /// No reply came. It may have committed, or may yet: repeat it only behind a guard such as
    /// [`Transaction::require_absent`](crate::Transaction::require_absent).
    #[error("the transaction's outcome is unknown")]
    OutcomeUnknown(#[source] Error),
    /// There was no connection, and nothing was sent.
    #[error("the transaction was not sent, as there is no connection to the database")]
    NotSent,
}

fn failed_part(operation: Option<usize>) -> String {
    operation.map_or("the transaction".into(), |at| format!("operation {at}"))
}

#[derive(Deserialize)]
struct OperationResult {
    uuid: Option<Atom>,
    rows: Option<Vec<BTreeMap<SmolStr, Datum>>>,
    count: Option<u64>,
    error: Option<String>,
    details: Option<String>,
}

/// Reads the reply to a transaction of this many operations.
pub(crate) fn outcomes(
    reply: Result<Bytes, Error>,
    operations: usize,
) -> Result<Vec<Outcome>, TransactionError> {
    let json = reply.map_err(|error| match error {
        // A cluster member cancels a transaction that it may already have passed on.
        Error::Rejected { error, details } if error != "canceled" => TransactionError::Failed {
            operation: None,
            error,
            details,
        },
        error => TransactionError::OutcomeUnknown(error),
    })?;
    let results: Vec<Option<OperationResult>> = serde_json::from_slice(&json)
        .map_err(Error::decoding("a transaction's result"))
        .map_err(TransactionError::OutcomeUnknown)?;

    let mut outcomes = Vec::with_capacity(operations);
    for (at, result) in results.into_iter().enumerate() {
        let Some(result) = result else { continue };
        if let Some(error) = result.error {
            return Err(TransactionError::Failed {
                operation: (at < operations).then_some(at),
                error,
                details: result.details.unwrap_or_default(),
            });
        }
        outcomes.push(match (result.uuid, result.rows, result.count) {
            (Some(Atom::Uuid(uuid)), ..) => Outcome::Inserted(uuid),
            (_, Some(rows), _) => Outcome::Rows(rows),
            (.., Some(count)) => Outcome::Count(count),
            _ => Outcome::Done,
        });
    }
    if outcomes.len() != operations {
        let problem = format!("{operations} operations had {} results", outcomes.len());
        return Err(TransactionError::OutcomeUnknown(Error::Protocol(problem)));
    }
    Ok(outcomes)
}
