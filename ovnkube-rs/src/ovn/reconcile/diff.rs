//! The edits that turn an existing row into a wanted one.

use ovnkube_ovsdb::{Atom, Datum, Record};

use super::Actual;
use crate::ovn::rows::{Column, Row, Share};

pub(super) enum Edit<'a> {
    Replace(&'static str, &'a Datum),
    /// A map is changed key by key, so that keys which another client writes meanwhile are not
    /// lost.
    Mutate {
        column: &'static str,
        wrong: Datum,
        missing: Datum,
    },
}

pub(super) fn is_present(row: &Row, actual: &Actual) -> bool {
    actual
        .find(&row.key)
        .is_some_and(|record| edits(row, record, actual).next().is_none())
}

pub(super) fn edits<'a>(
    row: &'a Row,
    record: &'a Record,
    actual: &'a Actual,
) -> impl Iterator<Item = Edit<'a>> {
    let table = row.key.table;
    (row.values.iter().enumerate())
        .filter(move |&(column, value)| {
            *value != record[column] && actual.column_schema(table, column).is_some()
        })
        .filter_map(move |(column, value)| edit(&table.columns[column], value, &record[column]))
}

fn edit<'a>(column: &Column, wanted: &'a Datum, existing: &Datum) -> Option<Edit<'a>> {
    if !wanted.is_map() {
        return Some(Edit::Replace(column.name, wanted));
    }
    let is_ours = |key: &Atom| match column.share {
        Share::Keys(keys) => {
            wanted.value_of(key).is_some() || key.as_str().is_some_and(|key| keys.contains(&key))
        }
        _ => true,
    };
    let wrong = absent_from(wanted, existing).filter(|(key, _)| is_ours(key));
    let wrong = Datum::map(wrong.cloned());
    let missing = Datum::map(absent_from(existing, wanted).cloned());
    (!wrong.is_empty() || !missing.is_empty()).then_some(Edit::Mutate {
        column: column.name,
        wrong,
        missing,
    })
}

/// The pairs of `map` that `other` does not hold.
fn absent_from<'a>(other: &'a Datum, map: &'a Datum) -> impl Iterator<Item = &'a (Atom, Atom)> {
    map.pairs()
        .iter()
        .filter(|(key, value)| other.value_of(key) != Some(value))
}
