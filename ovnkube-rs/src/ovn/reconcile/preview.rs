//! The queued work, as it can be shown to a person.

use ovnkube_ovsdb::{Atom, Datum, Uuid};
use smol_str::{SmolStr, ToSmolStr};

use super::diff::{self, Edit};
use super::queue::Job;
use super::strays::Removal;
use super::{Actual, OwnerKey, Reconciler};
use crate::ovn::rows::{Member, Row, RowKey, SetKey, Table};

pub(crate) enum Step {
    Insert(Row),
    /// A row, and for each changed column the values that are removed and those that are added.
    Update(RowKey, Vec<(&'static str, Datum, Datum)>),
    Delete(RowKey),
    Add(SetKey, SmolStr),
    Remove(SetKey, SmolStr),
}

impl<O: OwnerKey> Reconciler<O> {
    /// What the next transactions would do, and for whom. Every owner must have been planned.
    pub fn preview(&mut self) -> Vec<(Option<O>, Step)> {
        self.queue_strays();
        let jobs = self.queue.jobs().flat_map(|(source, job)| {
            let steps = self.steps_of(job).into_iter();
            steps.map(|step| (source.owner().cloned(), step))
        });
        jobs.collect()
    }

    fn steps_of(&self, job: &Job) -> Vec<Step> {
        let rows = job.rows.iter().map(|row| put(row, &self.actual));
        let additions = job
            .additions()
            .map(|Member { set, element }| Step::Add(set.clone(), element.name().clone()));
        let removals = job.removals.iter().map(|removal| self.removal(removal));
        rows.chain(additions).chain(removals).collect()
    }

    fn removal(&self, removal: &Removal) -> Step {
        let (set, atom) = match removal {
            Removal::Row(table, uuid) => return Step::Delete(self.label(table, *uuid)),
            Removal::Member(set, atom) => (set, atom),
        };
        let Some((table, uuid)) = self.actual.referenced_table(set).zip(atom.as_uuid()) else {
            return Step::Remove(set.clone(), text_of(atom));
        };
        let row = self.label(table, uuid);
        if self.actual.is_root(table) || self.wanted.owner(&row).is_some() {
            Step::Remove(set.clone(), row.id)
        } else {
            // A non-root row is garbage-collected when its last reference is removed.
            Step::Delete(row)
        }
    }

    /// The row's key, or else its UUID, since Go ovnkube's routes and NAT rules have no name.
    fn label(&self, table: &'static Table, uuid: Uuid) -> RowKey {
        let key = self.actual.key(uuid).cloned();
        key.unwrap_or_else(|| table.key(uuid.to_smolstr()))
    }
}

fn put(row: &Row, actual: &Actual) -> Step {
    let Some(record) = actual.find(&row.key) else {
        return Step::Insert(row.clone());
    };
    let columns = diff::edits(row, record, actual).map(|edit| match edit {
        Edit::Replace(column, new) => {
            let old = row.key.table.value(record, column).cloned();
            (column, old.unwrap_or_default(), new.clone())
        }
        Edit::Mutate {
            column,
            wrong,
            missing,
        } => (column, wrong, missing),
    });
    Step::Update(row.key.clone(), columns.collect())
}

fn text_of(atom: &Atom) -> SmolStr {
    match atom {
        Atom::String(text) => text.clone(),
        other => format!("{other:?}").into(),
    }
}
