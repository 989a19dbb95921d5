//! The rows of one table.

use std::any::Any;
use std::collections::hash_map::Entry;
use std::fmt::Debug;
use std::vec::Drain;

use foldhash::HashMap;

use super::index::IndexEntries;
use crate::monitor::ColumnLayout;
use crate::{Atom, ColumnChange, Datum, Difference, Index, Row, Uuid};

/// The replicated rows of one table.
#[derive(Debug)]
pub struct Table<R> {
    rows: HashMap<Uuid, R>,
    indexes: Vec<IndexEntries>,
}

impl<R> Table<R> {
    /// The row with this UUID.
    pub fn get(&self, uuid: Uuid) -> Option<&R> {
        self.rows.get(&uuid)
    }

    /// Every row, in no particular order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (Uuid, &R)> {
        self.rows.iter().map(|(uuid, row)| (*uuid, row))
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// The rows that have this key in an index, in no particular order.
    ///
    /// # Panics
    /// If the index was not declared with [`TableRequest::index`](crate::TableRequest::index).
    #[expect(clippy::panic, reason = "a mistake in the program, whatever its input")]
    pub fn find<K: Into<Atom>>(
        &self,
        index: Index,
        key: K,
    ) -> impl Iterator<Item = (Uuid, &R)> + use<'_, R, K> {
        (self.indexes.iter())
            .find(|index_entries| index_entries.index == index)
            .unwrap_or_else(|| panic!("the monitor does not declare {index:?}"))
            .find(&key.into())
            .filter_map(|uuid| Some((uuid, self.get(uuid)?)))
    }
}

pub(crate) type Cells<'a, 'b> = Drain<'a, (&'b ColumnLayout, Datum)>;

/// A table of any row type. A method returns `None` if it is to insert a row that exists, or to
/// change one that does not.
pub(crate) trait Store: Any + Debug + Send + Sync {
    fn insert(&mut self, uuid: Uuid, defaults: &[Datum], cells: Cells) -> Option<&dyn Row>;
    fn modify(&mut self, uuid: Uuid, diffs: Cells, log: &mut Vec<ColumnChange>)
    -> Option<&dyn Row>;
    fn delete(&mut self, uuid: Uuid, report: &mut dyn FnMut(&dyn Row)) -> Option<()>;
    fn clear(&mut self);
}

pub(crate) type NewStore = fn(&[(Index, usize)]) -> Box<dyn Store>;

pub(crate) fn new_store<R: Row>(indexes: &[(Index, usize)]) -> Box<dyn Store> {
    Box::new(Table::<R> {
        rows: HashMap::default(),
        indexes: (indexes.iter())
            .map(|&(index, column)| IndexEntries::new(index, column))
            .collect(),
    })
}

impl<R: Row> Store for Table<R> {
    fn insert(&mut self, uuid: Uuid, defaults: &[Datum], cells: Cells) -> Option<&dyn Row> {
        let Entry::Vacant(slot) = self.rows.entry(uuid) else {
            return None;
        };
        let row = slot.insert(R::with_defaults(defaults));
        for (column, datum) in cells {
            row.field_mut(column.place)?.assign(datum);
        }
        for index_entries in &mut self.indexes {
            index_entries.add(uuid, &row.field(index_entries.column)?.to_datum());
        }
        Some(row)
    }

    fn modify(
        &mut self,
        uuid: Uuid,
        diffs: Cells,
        log: &mut Vec<ColumnChange>,
    ) -> Option<&dyn Row> {
        let row = self.rows.get_mut(&uuid)?;
        for (column, diff) in diffs {
            let field = row.field_mut(column.place)?;
            // For a column of at most one entry, update2 sends the new value instead of a diff.
            let Difference { removed, added } = if column.kind.max > 1 {
                field.toggle(diff)
            } else {
                let removed = field.to_datum().into_owned();
                field.assign(diff.clone());
                Difference {
                    removed,
                    added: diff,
                }
            };
            let column = column.place;
            for index_entries in self.indexes.iter_mut().filter(|p| p.column == column) {
                index_entries.remove(uuid, &removed);
                index_entries.add(uuid, &added);
            }
            log.push(ColumnChange {
                column,
                removed,
                added,
            });
        }
        Some(row)
    }

    fn delete(&mut self, uuid: Uuid, report: &mut dyn FnMut(&dyn Row)) -> Option<()> {
        let row = self.rows.remove(&uuid)?;
        for index_entries in &mut self.indexes {
            index_entries.remove(uuid, &row.field(index_entries.column)?.to_datum());
        }
        report(&row);
        Some(())
    }

    fn clear(&mut self) {
        self.rows = HashMap::default();
        self.indexes.iter_mut().for_each(IndexEntries::clear);
    }
}
