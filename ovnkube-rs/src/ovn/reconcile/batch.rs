//! Turns jobs into the operations of one transaction.

use foldhash::{HashMap, HashSet};
use ovnkube_ovsdb::{Atom, Condition, Datum, Mutation, Transaction, Uuid};
use smol_str::{SmolStr, format_smolstr};

use super::diff::{self, Edit};
use super::queue::Job;
use super::strays::Removal;
use super::wanted::WantedRows;
use super::{Actual, OwnerKey};
use crate::ovn::rows::{Element, Member, Row, RowKey, SetKey};

#[derive(Default)]
struct SetEdit {
    added: Vec<Atom>,
    removed: Vec<Atom>,
}

pub(super) struct Batch<'a, O> {
    actual: &'a Actual,
    wanted: &'a WantedRows<O>,
    transaction: &'a mut Transaction,
    /// New rows. They are written last, once it is known which of their members the batch inserts
    /// too.
    inserts: Vec<Row>,
    insert_names: HashMap<RowKey, SmolStr>,
    /// One mutation for each set, however many jobs touch it.
    set_edits: HashMap<SetKey, SetEdit>,
    deleted: HashSet<Uuid>,
    rows: usize,
}

impl<'a, O: OwnerKey> Batch<'a, O> {
    pub fn new(
        actual: &'a Actual,
        wanted: &'a WantedRows<O>,
        transaction: &'a mut Transaction,
    ) -> Self {
        Self {
            actual,
            wanted,
            transaction,
            inserts: Vec::new(),
            insert_names: HashMap::default(),
            set_edits: HashMap::default(),
            deleted: HashSet::default(),
            rows: 0,
        }
    }

    /// How many rows the batch inserts, changes or deletes.
    pub fn rows(&self) -> usize {
        self.rows + self.set_edits.len()
    }

    /// Adds all of `job`, and returns whether that changes anything. If the job needs a row that
    /// neither exists nor is in the batch, it adds nothing and returns that row's key.
    pub fn add(&mut self, job: &Job) -> Result<bool, RowKey> {
        let members = job
            .own_additions(self.actual, self.wanted)
            .filter(|member| self.wanted.has_member(&member.set, &member.element));
        let members = Vec::from_iter(members);
        let own: HashSet<&RowKey> = job.rows.iter().map(|row| &row.key).collect();
        let guards = (job.guards.iter()).filter(|row| self.wanted.owner(row).is_some());
        let needed = members.iter().flat_map(|it| it.rows()).chain(&job.needs);
        let mut needed = needed.chain(guards);
        if let Some(missing) = needed.find(|key| !own.contains(key) && self.row_atom(key).is_none())
        {
            return Err(missing.clone());
        }
        let mut changes = false;
        for row in job
            .rows
            .iter()
            .filter(|row| !self.actual.is_borrowed_and_missing(&row.key))
        {
            changes |= self.put(row);
        }
        for member in members {
            changes |= self.join(member);
        }
        for removal in job
            .removals
            .iter()
            .filter(|removal| removal.is_still_needed(self.actual, self.wanted))
        {
            self.remove(removal);
            changes = true;
        }
        Ok(changes)
    }

    fn row_atom(&self, key: &RowKey) -> Option<Atom> {
        let inserted = || {
            self.insert_names
                .get(key)
                .map(|name| Atom::NamedUuid(name.as_str().into()))
        };
        self.actual.uuid(key).map(Atom::Uuid).or_else(inserted)
    }

    fn atom(&self, element: &Element) -> Option<Atom> {
        match element {
            Element::Row(key) => self.row_atom(key),
            Element::Text(_) => self.actual.atom(element),
        }
    }

    fn put(&mut self, row: &Row) -> bool {
        let Some((uuid, record)) = self.actual.uuid(&row.key).zip(self.actual.find(&row.key))
        else {
            if !self.insert_names.contains_key(&row.key) {
                self.insert_names
                    .insert(row.key.clone(), format_smolstr!("r{}", self.inserts.len()));
                self.inserts.push(row.clone());
                self.rows += 1;
            }
            return true;
        };
        let (mut replacements, mut mutations) = (Vec::new(), Vec::new());
        for edit in diff::edits(row, record, self.actual) {
            match edit {
                Edit::Replace(column, value) => replacements.push((column, value)),
                Edit::Mutate {
                    column,
                    wrong,
                    missing,
                } => {
                    let keys = Datum::set(wrong.pairs().iter().map(|(key, _)| key.clone()));
                    mutations.push(Mutation::delete(column, keys));
                    mutations.push(Mutation::insert(column, missing));
                }
            }
        }
        let changes = !replacements.is_empty() || !mutations.is_empty();
        let this_row = [Condition::uuid(uuid)];
        if !replacements.is_empty() {
            self.transaction
                .update(row.key.table.name, &this_row, replacements);
        }
        if !mutations.is_empty() {
            self.transaction
                .mutate(row.key.table.name, &this_row, &mutations);
        }
        self.rows += usize::from(changes);
        changes
    }

    fn join(&mut self, member: &Member) -> bool {
        if self.actual.has_member(member) {
            return false;
        }
        if !self.insert_names.contains_key(&member.set.row) {
            let atom = self.atom(&member.element);
            self.set_edits
                .entry(member.set.clone())
                .or_default()
                .added
                .extend(atom);
        }
        true
    }

    fn remove(&mut self, removal: &Removal) {
        match removal {
            Removal::Row(table, uuid) => {
                if self.deleted.insert(*uuid) {
                    self.transaction
                        .delete(table.name, &[Condition::uuid(*uuid)]);
                    // Its members count too, since they may be garbage-collected with it, as a port
                    // group's ACLs are.
                    self.rows += 1 + self.actual.member_count(table, *uuid);
                }
            }
            Removal::Member(set, atom) => {
                self.set_edits
                    .entry(set.clone())
                    .or_default()
                    .removed
                    .push(atom.clone());
                // A row that loses its last reference is deleted with it.
                self.rows += usize::from(
                    self.actual
                        .referenced_table(set)
                        .is_some_and(|table| !self.actual.is_root(table)),
                );
            }
        }
    }

    pub fn finish(mut self) {
        for row in std::mem::take(&mut self.inserts) {
            self.insert(row);
        }
        for (set, SetEdit { added, removed }) in self.set_edits {
            let (table, column) = (set.row.table, set.row.table.columns[set.column].name);
            let (Some(uuid), Some(schema)) = (
                self.actual.uuid(&set.row),
                self.actual.column_schema(table, set.column),
            ) else {
                continue;
            };
            // Require that the row still exists. Mutating a deleted row succeeds, and would leave a
            // new port outside the port group that isolates it.
            if !added.is_empty() {
                self.transaction
                    .require_present(table.name, &[Condition::uuid(uuid)]);
            }
            // The server checks a set's size limits after each mutation, so delete first unless the
            // set may not be empty.
            let mut steps = [
                (Mutation::delete as fn(_, _) -> _, removed),
                (Mutation::insert, added),
            ];
            if schema.kind.min > 0 {
                steps.reverse();
            }
            let steps = steps.into_iter().filter(|(_, atoms)| !atoms.is_empty());
            let mutations: Vec<_> = steps
                .map(|(step, atoms)| step(column, Datum::set(atoms)))
                .collect();
            self.transaction
                .mutate(table.name, &[Condition::uuid(uuid)], &mutations);
        }
    }

    /// Inserts a row with its sets already holding every wanted member that exists, so that no ACL
    /// sees a partly filled set.
    fn insert(&mut self, Row { key, mut values }: Row) {
        let table = key.table;
        for column in values.len()..table.columns.len() {
            let elements = self.wanted.elements(&SetKey {
                row: key.clone(),
                column,
            });
            values.push(Datum::set(
                elements.filter_map(|element| self.atom(element)),
            ));
        }
        let columns = values.iter().enumerate().filter(|&(column, value)| {
            self.actual.column_schema(table, column).is_some() && !value.is_empty()
        });
        let columns = columns.map(|(column, value)| (table.columns[column].name, value));
        let initial = (table.initial)(&values);
        let columns = columns.chain(initial.iter().map(|(name, value)| (*name, value)));
        self.transaction
            .insert_named(table.name, &self.insert_names[&key], columns);
    }
}
