//! What other clients do to the database.

use ovnkube_ovsdb::{Atom, Condition, Datum, Mutation, Transaction};
use proptest::prelude::*;

use super::contents::{Contents, StoredRow, THEIRS};
use super::plans::{ALLOW_GROUP, ALLOW_RULE, DENY_GROUP, DROP_RULE, PEERS};
use crate::fixtures::TestDatabase;
use crate::ovn::rows::{ID_TAG, Table};
use crate::ovn::tables::{Acl, AddressSet, PortGroup, Switch, SwitchPort};

/// A change by another client. Each number picks one of the rows or names that the change can apply
/// to.
#[derive(Debug, Clone, Copy)]
pub enum Damage {
    /// A switch, port group or address set: one that a plan may want, a stray, or a foreign one.
    Insert(usize),
    /// Inserts a port or an ACL, again wanted, stray or foreign, into an existing row.
    InsertInto(usize, usize),
    Delete(usize),
    ChangeValue(usize),
    AddTheirKey(usize),
    AddMember(usize, usize),
    RemoveMember(usize, usize),
}

pub fn damage() -> impl Strategy<Value = Damage> {
    (0..10, 0..60usize, 0..60usize).prop_map(|(kind, first, second)| match kind {
        0 | 1 => Damage::Insert(first),
        2 | 3 => Damage::InsertInto(first, second),
        4 => Damage::Delete(first),
        5 => Damage::ChangeValue(first),
        6 => Damage::AddTheirKey(first),
        7 => Damage::AddMember(first, second),
        _ => Damage::RemoveMember(first, second),
    })
}

const ROOTS: [(&Table, &str); 12] = [
    (Switch::TABLE, "our-node0"),
    (Switch::TABLE, "our-node1"),
    (Switch::TABLE, "our-node0"),
    (Switch::TABLE, "our-stray-switch"),
    (Switch::TABLE, "their-switch"),
    (PortGroup::TABLE, DENY_GROUP),
    (PortGroup::TABLE, ALLOW_GROUP),
    (PortGroup::TABLE, "our-stray-group"),
    (PortGroup::TABLE, "their-group"),
    (AddressSet::TABLE, PEERS),
    (AddressSet::TABLE, "our-stray-set"),
    (AddressSet::TABLE, "their-set"),
];
/// Only the first name of `PORTS` and of `RULES` is put in foreign rows, since the reconciler does
/// not look into those.
const PORTS: [&str; 5] = [
    "their-port",
    "their-port2",
    "our-pod0",
    "our-pod1",
    "our-stray-port",
];
const RULES: [&str; 4] = ["their-rule", DROP_RULE, ALLOW_RULE, "our-stray-rule"];

fn pick<T>(all: impl IntoIterator<Item = T>, number: usize) -> Option<T> {
    let mut all = Vec::from_iter(all);
    Some(all.swap_remove(number.checked_rem(all.len())?))
}

fn mutate(transaction: &mut Transaction, row: &StoredRow, mutation: Mutation) {
    transaction.mutate(row.table.name, &[Condition::uuid(row.uuid)], &[mutation]);
}

impl Damage {
    /// `None` where the database has no row to do it to.
    pub fn transaction(self, contents: &Contents) -> Option<Transaction> {
        let mut transaction = TestDatabase::transaction();
        let row_of = |tables: &[&Table], number| {
            let rows = contents.0.iter().filter(|row| tables.contains(&row.table));
            pick(rows, number)
        };
        let roots = [Switch::TABLE, PortGroup::TABLE, AddressSet::TABLE];
        match self {
            Self::Insert(number) => {
                let (table, name) = pick(ROOTS, number)?;
                transaction.insert(table.name, [("name", Datum::from(name))]);
            }
            Self::InsertInto(holder, number) => {
                let holder = row_of(&roots[..2], holder)?;
                let number = if holder.name.starts_with(THEIRS) {
                    0
                } else {
                    number
                };
                let column = if holder.table == Switch::TABLE {
                    let name = Datum::from(pick(PORTS, number)?);
                    transaction.insert_named(SwitchPort::TABLE.name, "new", [("name", name)]);
                    "ports"
                } else {
                    let columns = [
                        ("external_ids", Datum::map([(ID_TAG, pick(RULES, number)?)])),
                        ("direction", "to-lport".into()),
                        ("action", "allow".into()),
                    ];
                    transaction.insert_named(Acl::TABLE.name, "new", columns);
                    "acls"
                };
                let new = Atom::NamedUuid("new".into());
                mutate(&mut transaction, holder, Mutation::insert(column, new));
            }
            Self::Delete(number) => {
                let row = row_of(&roots, number)?;
                transaction.delete(row.table.name, &[Condition::uuid(row.uuid)]);
            }
            Self::ChangeValue(number) => {
                let row = row_of(&[Switch::TABLE, SwitchPort::TABLE, Acl::TABLE], number)?;
                let wrong = match row.table.name {
                    "ACL" => ("priority", Datum::from(7i64)),
                    "Logical_Switch" => ("other_config", Datum::map([("exclude_ips", "wrong")])),
                    _ => ("addresses", Datum::set(["one", "two"])),
                };
                transaction.update(row.table.name, &[Condition::uuid(row.uuid)], [wrong]);
            }
            Self::AddTheirKey(number) => {
                let row = row_of(&[Switch::TABLE, SwitchPort::TABLE], number)?;
                let is_switch = row.table == Switch::TABLE;
                let column = if is_switch { "other_config" } else { "options" };
                let entry = Datum::map([(THEIRS, "value")]);
                mutate(&mut transaction, row, Mutation::insert(column, entry));
            }
            Self::AddMember(holder, number) => {
                let holder = row_of(&roots, holder)?;
                let mutation = if holder.table == AddressSet::TABLE {
                    Mutation::insert("addresses", format!("10.0.0.{}", number % 5).as_str())
                } else {
                    let member = row_of(&[SwitchPort::TABLE, Acl::TABLE], number)?;
                    let is_port = member.table == SwitchPort::TABLE;
                    let fits = (is_port || holder.table == PortGroup::TABLE)
                        && (member.name.starts_with(THEIRS) || !holder.name.starts_with(THEIRS));
                    let column = fits.then_some(if is_port { "ports" } else { "acls" })?;
                    Mutation::insert(column, member.uuid)
                };
                mutate(&mut transaction, holder, mutation);
            }
            Self::RemoveMember(holder, number) => {
                let holder = row_of(&roots, holder)?;
                let sets = holder
                    .columns
                    .iter()
                    .filter(|(column, _)| *column != "name");
                let members =
                    sets.flat_map(|(column, set)| set.atoms().iter().map(move |it| (column, it)));
                let mut members = Vec::from_iter(members);
                // Sort by name to be reproducible, since UUIDs differ from run to run.
                members.sort_by_key(|(_, it)| Some(&contents.get(it.as_uuid()?)?.name));
                let (column, member) = pick(members, number)?;
                let mutation = Mutation::delete(column.clone(), member.clone());
                mutate(&mut transaction, holder, mutation);
            }
        }
        Some(transaction)
    }
}
