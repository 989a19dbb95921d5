#![doc = include_str!("../README.md")]

mod atom;
mod client;
mod connection;
mod datum;
mod endpoint;
mod error;
mod field;
mod frame;
#[cfg(fuzzing)]
pub mod fuzzing;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;
mod monitor;
mod options;
mod replica;
mod row;
mod schema;
mod session;
mod tls;
mod transaction;
mod update;
mod uuid;

pub use atom::Atom;
pub use client::{Client, MonitorId, Notification, Notifications};
pub use datum::{Datum, Difference};
pub use endpoint::{Endpoint, ParseEndpointError};
pub use error::{Error, Refusal};
pub use field::{Field, Scalar};
pub use monitor::{Monitor, TableHandle, TableRequest};
pub use options::Options;
pub use replica::{Change, ChangeKind, ColumnChange, Index, Replica, Table};
pub use row::{Record, Row, TypedRow};
pub use schema::{AtomicType, BaseType, ColumnSchema, ColumnType, RefType, Schema, TableSchema};
pub use session::{Event, Session, TransactionId};
pub use smol_str::SmolStr;
pub use tls::Tls;
pub use transaction::{
    Condition, Function, Mutation, Mutator, Outcome, Transaction, TransactionError, Until,
};
pub use update::Update;
pub use uuid::{ParseUuidError, Uuid};

/// Makes property tests repeatable.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(7047),
        failure_persistence: None,
        ..Default::default()
    }
}
