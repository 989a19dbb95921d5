//! What the database holds, read with `select` and not from the reconciler's replica.

use std::collections::BTreeMap;

use ovnkube_ovsdb::{Atom, Datum, Uuid};
use smol_str::SmolStr;

use crate::fixtures::TestDatabase;
use crate::ovn::plan::Plan;
use crate::ovn::rows::{ID_TAG, Share, Table};
use crate::ovn::tables::{Acl, AddressSet, PortGroup, Switch, SwitchPort};

/// The tables, with the columns that the tests write. The first column holds the row's name.
pub const COLUMNS: [(&Table, &[&str]); 5] = [
    (Switch::TABLE, &["name", "other_config", "ports"]),
    (SwitchPort::TABLE, &["name", "addresses", "options"]),
    (Acl::TABLE, &["external_ids", "priority"]),
    (PortGroup::TABLE, &["name", "ports", "acls"]),
    (AddressSet::TABLE, &["name", "addresses"]),
];
/// Marks what belongs to another client: it is their map key, and the prefix of their rows' names.
pub const THEIRS: &str = "their";

#[derive(Debug)]
pub struct StoredRow {
    pub table: &'static Table,
    pub name: String,
    pub uuid: Uuid,
    pub columns: BTreeMap<SmolStr, Datum>,
}

/// In order of table and name.
#[derive(Debug)]
pub struct Contents(pub Vec<StoredRow>);

fn share(table: &'static Table, column: &str) -> &'static Share {
    &table.columns[table.column_index(column).unwrap()].share
}

/// One line for a value, and one for each entry of a map.
fn value_facts(table: &Table, name: &str, column: &str, value: &Datum) -> Vec<String> {
    let atoms = value.atoms().iter().map(|atom| format!("{atom:?}"));
    let pairs = (value.pairs().iter()).map(|(key, value)| format!("{key:?}={value:?}"));
    let facts = atoms.chain(pairs);
    Vec::from_iter(facts.map(|fact| format!("{} {name} {column} {fact}", table.name)))
}

/// The sorted lines that [`Contents::ours`] gives once these plans are committed.
pub fn wanted<'a>(plans: impl IntoIterator<Item = &'a Plan>) -> Vec<String> {
    let mut facts = Vec::new();
    for plan in plans {
        for row in &plan.rows {
            let (table, columns) = COLUMNS.iter().find(|it| it.0 == row.key.table).unwrap();
            for (column, value) in table.columns.iter().zip(&row.values) {
                if columns.contains(&column.name) {
                    facts.extend(value_facts(table, &row.key.id, column.name, value));
                }
            }
        }
        for member in &plan.members {
            let (row, name) = (&member.set.row, member.element.name().clone().into());
            let column = row.table.columns[member.set.column].name;
            facts.extend(value_facts(row.table, &row.id, column, &name));
        }
    }
    facts.sort();
    facts.dedup();
    facts
}

impl Contents {
    pub async fn of(database: &TestDatabase) -> Self {
        let mut selects = TestDatabase::transaction();
        for (table, columns) in COLUMNS {
            selects.select(table.name, &[], &[&["_uuid"], columns].concat());
        }
        let mut all = Vec::new();
        for ((table, names), rows) in COLUMNS.into_iter().zip(database.select(selects).await) {
            for mut columns in rows {
                let uuid = columns.remove("_uuid").unwrap().atoms()[0].as_uuid();
                let name = &columns[names[0]];
                let name = name.get(ID_TAG).or(name.as_atom()).and_then(Atom::as_str);
                all.push(StoredRow {
                    table,
                    name: name.unwrap().to_owned(),
                    uuid: uuid.unwrap(),
                    columns,
                });
            }
        }
        all.sort_by_cached_key(|row| (row.table.name, row.name.clone(), row.columns.len()));
        Self(all)
    }

    pub fn get(&self, uuid: Uuid) -> Option<&StoredRow> {
        self.0.iter().find(|row| row.uuid == uuid)
    }

    pub fn named(&self, name: &str) -> Option<&StoredRow> {
        self.0.iter().find(|row| row.name == name)
    }

    /// Whether a set of the row named `holder` has a row of this name.
    pub fn holds(&self, holder: &str, column: &str, name: &str) -> bool {
        let members = self.named(holder).map(|row| row.columns[column].atoms());
        let mut rows = (members.into_iter().flatten()).filter_map(|it| self.get(it.as_uuid()?));
        rows.any(|row| row.name == name)
    }

    fn lacks(&self, reference: &Atom) -> bool {
        reference
            .as_uuid()
            .is_some_and(|uuid| self.get(uuid).is_none())
    }

    /// ovsdb-server leaves a weak reference behind if one transaction both changes its row and
    /// garbage-collects its target.
    pub fn has_dangling_reference(&self) -> bool {
        let values = self.0.iter().flat_map(|row| row.columns.values());
        values.flat_map(Datum::atoms).any(|atom| self.lacks(atom))
    }

    /// Every line about a row, each with whether it is ours to keep right. A port group's references
    /// are weak, so only those count whose ports are in `latest`.
    fn facts(&self, row: &StoredRow, latest: &Self) -> Vec<(bool, String)> {
        let mut facts = Vec::new();
        for (column, value) in &row.columns {
            let name_of = |atom: &Atom| match atom.as_uuid() {
                Some(uuid) => self.get(uuid).unwrap().name.as_str().into(),
                None => atom.clone(),
            };
            let is_weak = row.table == PortGroup::TABLE && column == "ports";
            let atoms = value
                .atoms()
                .iter()
                .filter(|it| !(is_weak && latest.lacks(it)));
            let atoms = atoms.map(|it| Datum::from(name_of(it)));
            let pairs = value.pairs().iter().map(|it| Datum::map([it.clone()]));
            for part in atoms.chain(pairs) {
                let fact = value_facts(row.table, &row.name, column, &part).remove(0);
                let is_exclusive = *share(row.table, column) == Share::OnlyMembers;
                let is_ours =
                    !row.name.starts_with(THEIRS) && (is_exclusive || !fact.contains(THEIRS));
                facts.push((is_ours, fact));
            }
        }
        facts
    }

    /// The sorted lines of all that is ours. A duplicate row repeats some.
    pub fn ours(&self) -> Vec<String> {
        let facts = self.0.iter().flat_map(|row| self.facts(row, self));
        let mut ours = Vec::from_iter(facts.filter_map(|(is_ours, fact)| is_ours.then_some(fact)));
        ours.sort();
        ours
    }

    /// Fails if anything of another client's is missing from `after`. What they put in one of our
    /// rows may go when that row is deleted.
    pub fn assert_theirs_survives_in(&self, after: &Self) {
        for row in &self.0 {
            let Some(now) = after.get(row.uuid) else {
                let is_held = [SwitchPort::TABLE, Acl::TABLE].contains(&row.table);
                assert!(
                    is_held || !row.name.starts_with(THEIRS),
                    "{row:?} was deleted"
                );
                continue;
            };
            let kept = after.facts(now, after);
            for fact in self
                .facts(row, after)
                .iter()
                .filter(|(is_ours, _)| !is_ours)
            {
                assert!(kept.contains(fact), "{} was removed", fact.1);
            }
        }
    }
}
