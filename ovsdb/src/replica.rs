//! A local copy of monitored tables.

mod decode;
mod index;
mod sharing;
mod table;

use std::any::{Any, type_name};

use smol_str::SmolStr;

use crate::{Datum, Error, Monitor, Record, Row, TableHandle, TypedRow, Update, Uuid};
pub use index::Index;
use sharing::RecentValues;
use table::Store;
pub use table::Table;
pub(crate) use table::{NewStore, new_store};

/// The rows that a [`Monitor`] asks for, as of the last update applied.
#[derive(Debug)]
pub struct Replica {
    tables: Vec<Box<dyn Store>>,
    /// The name of each of `tables`.
    names: Vec<SmolStr>,
    recent: RecentValues,
}

/// What an update did to one row.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Change<'a> {
    /// The row's table.
    pub table: TableHandle,
    /// The row's UUID.
    pub uuid: Uuid,
    /// What happened to it.
    pub kind: ChangeKind<'a>,
    row: &'a dyn Row,
}

/// What can happen to a row.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum ChangeKind<'a> {
    /// It is new, has come to meet the monitor's conditions, or is part of a replacement.
    Inserted,
    /// These columns changed.
    Modified(&'a [ColumnChange]),
    /// It is gone, or no longer meets the monitor's conditions.
    Deleted,
}

/// How one column changed. Its size is that of the change, not of the column.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ColumnChange {
    /// The column's place in the table's request.
    pub column: usize,
    /// The elements or pairs that are gone. For a scalar, the old value.
    pub removed: Datum,
    /// The elements or pairs that are new. For a scalar, the new value.
    pub added: Datum,
}

impl<'a> Change<'a> {
    /// The row as it is now, or as it last was if deleted. `None` if its type is not `R`.
    pub fn row<R: Row>(&self) -> Option<&'a R> {
        (self.row as &dyn Any).downcast_ref()
    }
}

impl Replica {
    /// An empty replica for the updates of this monitor.
    pub fn new(monitor: &Monitor) -> Self {
        let tables = monitor.tables.iter();
        Self {
            names: tables.clone().map(|t| t.name.clone()).collect(),
            tables: tables.map(|t| (t.new_store)(&t.indexes)).collect(),
            recent: RecentValues::default(),
        }
    }

    /// The handle of the table with this name. `None` if the monitor does not ask for that table.
    pub fn handle(&self, table: &str) -> Option<TableHandle> {
        (self.names.iter().position(|name| name == table)).map(TableHandle)
    }

    /// The table with this handle.
    ///
    /// # Panics
    /// Unless the handle is of a [`TableRequest::records`](crate::TableRequest::records) in this
    /// replica's monitor.
    pub fn records(&self, table: TableHandle) -> &Table<Record> {
        first_of_type(&self.tables[table.0..=table.0])
    }

    /// The table whose rows are `R`.
    ///
    /// # Panics
    /// If the monitor has no [`TableRequest::of::<R>`](crate::TableRequest::of).
    pub fn table<R: TypedRow>(&self) -> &Table<R> {
        first_of_type(&self.tables)
    }

    /// Applies an update, and reports each row that it changes. A replacement first drops every
    /// row without a report, and then reports each of its own as inserted.
    ///
    /// # Errors
    /// If the update is malformed or contradicts the replica, which is then wrong until it is
    /// replaced. A [`Session`](crate::Session) learns of this, and reconnects to replace it.
    pub fn apply(
        &mut self,
        update: Update,
        mut report: impl FnMut(Change<'_>),
    ) -> Result<(), Error> {
        if update.is_replacement() {
            self.tables.iter_mut().for_each(|table| table.clear());
        }
        decode::apply(&update, &mut self.tables, &mut self.recent, &mut report).inspect_err(
            |error| {
                if let Some(failure) = &update.failure {
                    failure.get_or_init(|| error.clone());
                }
            },
        )
    }
}

#[expect(clippy::panic, reason = "a mistake in the program, whatever its input")]
fn first_of_type<R: Row>(tables: &[Box<dyn Store>]) -> &Table<R> {
    (tables.iter())
        .find_map(|table| (table.as_ref() as &dyn Any).downcast_ref())
        .unwrap_or_else(|| panic!("the monitor has no such table of {}", type_name::<R>()))
}
