//! Walks `<table-updates2>` once, and applies each row as soon as it is read.

use std::fmt;

use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::sharing::RecentValues;
use super::table::Store;
use crate::datum::DatumSeed;
use crate::monitor::{ColumnLayout, TableLayout};
use crate::{Change, ChangeKind, ColumnChange, Datum, Error, Row, TableHandle, Update, Uuid};

type Report<'a> = dyn FnMut(Change<'_>) + 'a;

pub(super) fn apply(
    update: &Update,
    stores: &mut [Box<dyn Store>],
    recent: &mut RecentValues,
    report: &mut Report<'_>,
) -> Result<(), Error> {
    // Checking all the text at once is faster than checking each string.
    let text = str::from_utf8(&update.tables).map_err(Error::decoding("a monitor's update"))?;
    let mut json = serde_json::Deserializer::from_str(text);
    let tables = Tables {
        layouts: &update.layout.tables,
        stores,
        recent,
        report,
    };
    (Object(tables).deserialize(&mut json))
        .and_then(|()| json.end())
        .map_err(Error::decoding("a monitor's update"))
}

/// A reader of one JSON object's members.
trait Members {
    fn read<'de, A: MapAccess<'de>>(self, members: A) -> Result<(), A::Error>;
}

struct Object<M>(M);

impl<'de, M: Members> DeserializeSeed<'de> for Object<M> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de, M: Members> Visitor<'de> for Object<M> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, members: A) -> Result<(), A::Error> {
        self.0.read(members)
    }
}

/// Looks up a member's name among those requested, without copying it.
struct Requested<F>(F);

impl<'de, T, F: FnOnce(&str) -> Option<T>> DeserializeSeed<'de> for Requested<F> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<T, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl<T, F: FnOnce(&str) -> Option<T>> Visitor<'_> for Requested<F> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a name")
    }

    fn visit_str<E: de::Error>(self, name: &str) -> Result<T, E> {
        self.0(name).ok_or_else(|| E::custom(format_args!("{name:.64} was not requested")))
    }
}

struct Tables<'a, 'r> {
    layouts: &'a [TableLayout],
    stores: &'a mut [Box<dyn Store>],
    recent: &'a mut RecentValues,
    report: &'a mut Report<'r>,
}

impl Members for Tables<'_, '_> {
    fn read<'de, A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        let place = |name: &str| self.layouts.iter().position(|table| table.name == name);
        while let Some(table) = members.next_key_seed(Requested(place))? {
            let store = (self.stores.get_mut(table))
                .ok_or_else(|| de::Error::custom("the replica belongs to another monitor"))?;
            members.next_value_seed(Object(Rows {
                table,
                layout: &self.layouts[table],
                store: store.as_mut(),
                recent: &mut *self.recent,
                report: &mut *self.report,
                cells: Vec::new(),
                changes: Vec::new(),
            }))?;
        }
        Ok(())
    }
}

struct Rows<'a, 'r> {
    table: usize,
    layout: &'a TableLayout,
    store: &'a mut dyn Store,
    recent: &'a mut RecentValues,
    report: &'a mut Report<'r>,
    // Both are reused from row to row.
    cells: Vec<(&'a ColumnLayout, Datum)>,
    changes: Vec<ColumnChange>,
}

impl Members for Rows<'_, '_> {
    fn read<'de, A: MapAccess<'de>>(mut self, mut members: A) -> Result<(), A::Error> {
        while let Some(uuid) = members.next_key()? {
            members.next_value_seed(Object(RowUpdate(&mut self, uuid)))?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(field_identifier, rename_all = "lowercase")]
enum Action {
    #[serde(alias = "initial")]
    Insert,
    Modify,
    Delete,
}

impl Rows<'_, '_> {
    fn perform(&mut self, action: Action, uuid: Uuid) -> Option<()> {
        let mut report = |kind: ChangeKind<'_>, row: &dyn Row| {
            (self.report)(Change {
                table: TableHandle(self.table),
                uuid,
                kind,
                row,
            });
        };
        if let Action::Insert = action {
            for (_, datum) in &mut self.cells {
                *datum = self.recent.share(std::mem::take(datum));
            }
        }
        let cells = self.cells.drain(..);
        match action {
            Action::Insert => {
                let row = self.store.insert(uuid, &self.layout.defaults, cells)?;
                report(ChangeKind::Inserted, row);
            }
            Action::Modify => {
                self.changes.clear();
                let row = self.store.modify(uuid, cells, &mut self.changes)?;
                report(ChangeKind::Modified(&self.changes), row);
            }
            Action::Delete => {
                (self.store).delete(uuid, &mut |row| report(ChangeKind::Deleted, row))?;
            }
        }
        Some(())
    }
}

struct RowUpdate<'s, 'a, 'r>(&'s mut Rows<'a, 'r>, Uuid);

impl Members for RowUpdate<'_, '_, '_> {
    fn read<'de, A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        let Self(rows, uuid) = self;
        while let Some(action) = members.next_key()? {
            if let Action::Delete = action {
                members.next_value::<IgnoredAny>()?;
            } else {
                members.next_value_seed(Object(Columns(rows.layout, &mut rows.cells)))?;
            }
            rows.perform(action, uuid).ok_or_else(|| {
                de::Error::custom(format_args!(
                    "{action:?} of row {uuid} in {} contradicts the replica",
                    rows.layout.name
                ))
            })?;
        }
        Ok(())
    }
}

struct Columns<'s, 'a>(&'a TableLayout, &'s mut Vec<(&'a ColumnLayout, Datum)>);

impl Members for Columns<'_, '_> {
    fn read<'de, A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        let Self(layout, cells) = self;
        let find = |name: &str| layout.columns.iter().find(|column| column.name == name);
        while let Some(column) = members.next_key_seed(Requested(find))? {
            cells.push((column, members.next_value_seed(DatumSeed(&column.kind))?));
        }
        Ok(())
    }
}
