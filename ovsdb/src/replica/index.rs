//! Secondary indexes, kept up to date in proportion to each change.

use std::collections::hash_map::Entry;
use std::slice;

use foldhash::{HashMap, HashSet};

use crate::{Atom, Datum, Uuid};

/// Names a secondary index of a table. Many rows may share a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Index {
    pub(crate) column: &'static str,
    map_key: Option<&'static str>,
}

impl Index {
    /// Finds rows by a scalar column's value, or by any one element of a set column.
    pub const fn column(column: &'static str) -> Self {
        Self {
            column,
            map_key: None,
        }
    }

    /// Finds rows by the value that a map column has for `key`.
    pub const fn map_value(column: &'static str, key: &'static str) -> Self {
        Self {
            column,
            map_key: Some(key),
        }
    }

    fn keys(self, datum: &Datum) -> &[Atom] {
        match self.map_key {
            Some(key) => datum.get(key).map_or(&[], slice::from_ref),
            None => datum.atoms(),
        }
    }
}

#[derive(Debug)]
pub(super) struct IndexEntries {
    pub index: Index,
    pub column: usize,
    rows: HashMap<Atom, Rows>,
}

/// The rows with one key. Most keys have only one, which is stored without allocating a set.
#[derive(Debug)]
enum Rows {
    One(Uuid),
    Many(Box<HashSet<Uuid>>),
}

impl IndexEntries {
    pub fn new(index: Index, column: usize) -> Self {
        Self {
            index,
            column,
            rows: HashMap::default(),
        }
    }

    pub fn find(&self, key: &Atom) -> impl Iterator<Item = Uuid> + use<'_> {
        let (one, many) = match self.rows.get(key) {
            Some(Rows::One(uuid)) => (Some(uuid), None),
            Some(Rows::Many(uuids)) => (None, Some(uuids.iter())),
            None => (None, None),
        };
        one.into_iter().chain(many.into_iter().flatten()).copied()
    }

    pub fn add(&mut self, uuid: Uuid, datum: &Datum) {
        for key in self.index.keys(datum) {
            let entry = self.rows.entry(key.clone());
            let entry = entry.and_modify(|rows| match rows {
                Rows::One(other) => {
                    *rows = Rows::Many(Box::new(HashSet::from_iter([*other, uuid])));
                }
                Rows::Many(uuids) => {
                    uuids.insert(uuid);
                }
            });
            entry.or_insert(Rows::One(uuid));
        }
    }

    pub fn remove(&mut self, uuid: Uuid, datum: &Datum) {
        for key in self.index.keys(datum) {
            let Entry::Occupied(mut entry) = self.rows.entry(key.clone()) else {
                continue;
            };
            let was_last = match entry.get_mut() {
                Rows::One(only) => *only == uuid,
                Rows::Many(uuids) => uuids.remove(&uuid) && uuids.is_empty(),
            };
            if was_last {
                entry.remove();
            }
        }
    }

    pub fn clear(&mut self) {
        self.rows = HashMap::default();
    }
}
