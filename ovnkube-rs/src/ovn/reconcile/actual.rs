//! The replica of the database, with an index of its rows by key.

use std::sync::Arc;

use foldhash::HashMap;
use ovnkube_ovsdb::{
    Atom, Change, ChangeKind, ColumnSchema, Datum, Monitor, Record, Replica, Schema, TableHandle,
    TableRequest, Update, Uuid,
};
use smallvec::SmallVec;

use super::interner::{Id, Interner};
use crate::ovn::rows::{Element, Member, RowKey, SetKey, Table};

pub(crate) struct Actual {
    tables: &'static [&'static Table],
    replica: Replica,
    /// The replica's handle for each of `tables`.
    handles: Vec<Option<TableHandle>>,
    schema: Option<Arc<Schema>>,
    /// Each row's key, as a reference into `rows`.
    keys: HashMap<Uuid, Id>,
    /// The rows with each key. The first is the one to keep, and any others are duplicates.
    rows: Interner<RowKey, SmallVec<[Uuid; 1]>>,
    /// Deleted rows. Their keys are kept until the sets that lost them have been checked.
    deleted: Vec<Uuid>,
    /// A change counter for each of `tables`.
    versions: Vec<u64>,
}

impl Actual {
    /// Asks for `tables`, without the columns that the server does not have.
    pub fn monitor(database: &str, tables: &[&Table]) -> Monitor {
        tables
            .iter()
            .fold(Monitor::new(database), |monitor, table| {
                let names = table.columns.iter().map(|column| column.name);
                let request = TableRequest::records(table.name, names.clone());
                monitor.table(names.fold(request, TableRequest::optional_column))
            })
    }

    pub(super) fn new(tables: &'static [&'static Table], monitor: &Monitor) -> Self {
        let replica = Replica::new(monitor);
        Self {
            tables,
            handles: tables.iter().map(|it| replica.handle(it.name)).collect(),
            replica,
            schema: None,
            keys: HashMap::default(),
            rows: Interner::default(),
            deleted: Vec::new(),
            versions: vec![0; tables.len()],
        }
    }

    pub(super) fn set_schema(&mut self, schema: Arc<Schema>) {
        self.schema = Some(schema);
    }

    /// Empty until the first connection.
    pub fn schema_version(&self) -> &str {
        self.schema.as_ref().map_or("", |schema| &schema.version)
    }

    /// Applies `update`, and reports each change with its table, if that is one of ours, and its
    /// key. A wanted row keeps its key if someone changes its name, so that it is repaired in
    /// place.
    pub(super) fn apply(
        &mut self,
        update: Update,
        is_wanted: impl Fn(&RowKey) -> bool,
        mut report: impl FnMut(&Change, Option<&'static Table>, Option<&RowKey>),
    ) -> Result<(), ovnkube_ovsdb::Error> {
        let Self {
            tables,
            replica,
            keys,
            rows,
            deleted,
            versions,
            ..
        } = self;
        if update.is_replacement() {
            keys.clear();
            *rows = Interner::default();
            deleted.clear();
            versions.iter_mut().for_each(|version| *version += 1);
        }
        let mut duplicated = Vec::new();
        let applied = replica.apply(update, |change| {
            let (Some(&table), Some(record)) =
                (tables.get(change.table.index()), change.row::<Record>())
            else {
                return report(&change, None, None);
            };
            versions[change.table.index()] += 1;
            let uuid = change.uuid;
            let gone = matches!(change.kind, ChangeKind::Deleted);
            if gone
                || !matches!(change.kind, ChangeKind::Modified(_))
                || !keys.get(&uuid).is_some_and(|&id| is_wanted(rows.key(id)))
            {
                if let Some(&id) = keys.get(&uuid) {
                    rows[id].retain(|other| *other != uuid);
                }
                let old = if gone {
                    deleted.push(uuid);
                    None
                } else if let Some(key) = table.identify(|column| record.columns().get(column)) {
                    let id = rows.acquire(&key);
                    rows[id].push(uuid);
                    duplicated.extend((rows[id].len() > 1).then_some(key));
                    keys.insert(uuid, id)
                } else {
                    keys.remove(&uuid)
                };
                if let Some(id) = old {
                    rows.release(id);
                }
            }
            report(
                &change,
                Some(table),
                keys.get(&uuid).map(|&id| rows.key(id)),
            );
        });
        for key in duplicated {
            self.sort_duplicates(&key);
        }
        applied
    }

    /// Sorts duplicate rows so that the one with the most members is kept. Of two switches with one
    /// name, that is the one with the ports.
    fn sort_duplicates(&mut self, key: &RowKey) {
        let Some(id) = self.rows.find(key) else {
            return;
        };
        let mut uuids = std::mem::take(&mut self.rows[id]);
        uuids.sort_by_key(|&uuid| std::cmp::Reverse(self.member_count(key.table, uuid)));
        self.rows[id] = uuids;
    }

    /// The size of all of a row's sets together.
    pub(super) fn member_count(&self, table: &Table, uuid: Uuid) -> usize {
        let values = self.record(table, uuid).map_or(&[][..], Record::columns);
        let columns = table.columns.iter().zip(values);
        columns
            .filter(|(column, _)| column.is_set())
            .map(|(_, set)| set.len())
            .sum()
    }

    pub(super) fn forget_deleted(&mut self) {
        for uuid in std::mem::take(&mut self.deleted) {
            // A restore can bring a row back under its old UUID.
            if (self.key(uuid)).is_some_and(|key| self.record(key.table, uuid).is_none())
                && let Some(id) = self.keys.remove(&uuid)
            {
                self.rows.release(id);
            }
        }
    }

    pub(super) fn tables(&self) -> &'static [&'static Table] {
        self.tables
    }

    /// A number that grows with every change to `table`.
    pub fn version(&self, table: &Table) -> u64 {
        let index = self.tables.iter().position(|known| *known == table);
        index.map_or(0, |index| self.versions[index])
    }

    fn handle(&self, table: &Table) -> Option<TableHandle> {
        self.handles[self.tables.iter().position(|known| *known == table)?]
    }

    pub fn records(&self, table: &Table) -> impl Iterator<Item = (Uuid, &Record)> {
        (self.handle(table).into_iter()).flat_map(|handle| self.replica.records(handle).iter())
    }

    pub fn record(&self, table: &Table, uuid: Uuid) -> Option<&Record> {
        self.replica.records(self.handle(table)?).get(uuid)
    }

    pub fn key(&self, uuid: Uuid) -> Option<&RowKey> {
        self.keys.get(&uuid).map(|&id| self.rows.key(id))
    }

    pub(super) fn uuids(&self, key: &RowKey) -> &[Uuid] {
        self.rows.get(key).map_or(&[], SmallVec::as_slice)
    }

    pub(super) fn uuid(&self, key: &RowKey) -> Option<Uuid> {
        self.uuids(key).first().copied()
    }

    pub fn find(&self, key: &RowKey) -> Option<&Record> {
        self.record(key.table, self.uuid(key)?)
    }

    /// Whether the row is one that OVN creates, and has not created yet.
    pub(super) fn is_borrowed_and_missing(&self, key: &RowKey) -> bool {
        key.table.borrowed && self.uuid(key).is_none()
    }

    pub(super) fn members(&self, set: &SetKey) -> Option<&Datum> {
        Some(&self.find(&set.row)?[set.column])
    }

    pub(super) fn atom(&self, element: &Element) -> Option<Atom> {
        match element {
            Element::Row(key) => self.uuid(key).map(Atom::Uuid),
            Element::Text(text) => Some(Atom::String(text.clone())),
        }
    }

    /// The element that a set's atom stands for; `None` for a reference to a row that has no key.
    pub(super) fn element(&self, atom: &Atom) -> Option<Element> {
        match atom {
            Atom::Uuid(uuid) => self.key(*uuid).cloned().map(Element::Row),
            Atom::String(text) => Some(Element::Text(text.clone())),
            _ => None,
        }
    }

    pub(super) fn has_member(&self, member: &Member) -> bool {
        let present = self.members(&member.set).zip(self.atom(&member.element));
        present.is_some_and(|(set, atom)| set.contains(&atom))
    }

    /// `None` where the server does not have the column.
    pub(super) fn column_schema(&self, table: &Table, column: usize) -> Option<&ColumnSchema> {
        self.schema
            .as_ref()?
            .table(table.name)?
            .column(table.columns[column].name)
    }

    /// Whether `table` is a root table. OVSDB garbage-collects the unreferenced rows of any other.
    pub(super) fn is_root(&self, table: &Table) -> bool {
        let schema = self
            .schema
            .as_ref()
            .and_then(|schema| schema.table(table.name));
        schema.is_some_and(|schema| schema.is_root)
    }

    /// The table, if it is one of ours, that a set column refers to.
    pub(super) fn referenced_table(&self, set: &SetKey) -> Option<&'static Table> {
        let name = self
            .column_schema(set.row.table, set.column)?
            .kind
            .key
            .ref_table
            .as_ref()?;
        self.tables.iter().copied().find(|table| table.name == name)
    }
}
