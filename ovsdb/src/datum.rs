//! The value of one column: a sorted set or map of atoms.

mod decode;
#[cfg(test)]
mod tests;
mod toggle;

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::{fmt, mem, slice};

use serde::{Serialize, Serializer};

use crate::Atom;
pub(crate) use decode::DatumSeed;

/// A sorted set or map of atoms without duplicates. A scalar is a set of one, and needs no heap.
///
/// An empty set equals an empty map, but servers tell them apart: to empty a map column, write
/// [`Datum::empty_map`] rather than the default.
#[derive(Clone)]
pub struct Datum(Repr);

#[derive(Clone)]
enum Repr {
    One(Atom),
    Set(Box<[Atom]>),
    Map(Box<[(Atom, Atom)]>),
    /// A small map that many rows may have. A change copies it.
    SharedMap(Arc<[(Atom, Atom)]>),
}

/// How a value changed. A scalar or map value that was replaced is in both halves.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Difference {
    /// The elements or pairs that are gone.
    pub removed: Datum,
    /// The elements or pairs that are new.
    pub added: Datum,
}

impl Datum {
    /// The set of these atoms, in any order. Repeats are dropped.
    pub fn set(atoms: impl IntoIterator<Item = impl Into<Atom>>) -> Self {
        let mut atoms: Vec<Atom> = atoms.into_iter().map(Into::into).collect();
        atoms.sort_unstable();
        atoms.dedup();
        Self::from_sorted_atoms(atoms)
    }

    /// The map of these pairs, in any order. The last value given for a key wins.
    pub fn map(pairs: impl IntoIterator<Item = (impl Into<Atom>, impl Into<Atom>)>) -> Self {
        let mut pairs: Vec<(Atom, Atom)> = pairs
            .into_iter()
            .map(|(key, value)| (key.into(), value.into()))
            .collect();
        if !pairs.is_sorted_by(|a, b| a.0 < b.0) {
            pairs.reverse();
            pairs.sort_by(|a, b| a.0.cmp(&b.0));
            pairs.dedup_by(|a, b| a.0 == b.0);
        }
        Self(Repr::Map(pairs.into()))
    }

    /// The map with no pairs.
    pub fn empty_map() -> Self {
        Self(Repr::Map(Box::default()))
    }

    fn from_sorted_atoms(atoms: Vec<Atom>) -> Self {
        Self(match <[Atom; 1]>::try_from(atoms) {
            Ok([atom]) => Repr::One(atom),
            Err(atoms) => Repr::Set(atoms.into()),
        })
    }

    /// The elements of a set, in order. A map has none.
    pub fn atoms(&self) -> &[Atom] {
        match &self.0 {
            Repr::One(atom) => slice::from_ref(atom),
            Repr::Set(atoms) => atoms,
            Repr::Map(_) | Repr::SharedMap(_) => &[],
        }
    }

    /// The pairs of a map, in the order of their keys. A set has none.
    pub fn pairs(&self) -> &[(Atom, Atom)] {
        match &self.0 {
            Repr::Map(pairs) => pairs,
            Repr::SharedMap(pairs) => pairs,
            _ => &[],
        }
    }

    /// The number of elements or pairs.
    pub fn len(&self) -> usize {
        self.atoms().len() + self.pairs().len()
    }

    /// Whether there are no elements and no pairs.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether this is written as a map.
    pub fn is_map(&self) -> bool {
        matches!(self.0, Repr::Map(_) | Repr::SharedMap(_))
    }

    /// Whether a set has this element, or a map this key.
    pub fn contains(&self, atom: &Atom) -> bool {
        self.atoms().binary_search(atom).is_ok() || self.value_of(atom).is_some()
    }

    /// A map's value for a string key.
    pub fn get(&self, key: &str) -> Option<&Atom> {
        self.value_where(|other| other.cmp_str(key))
    }

    /// A map's value for a key of any type.
    pub fn value_of(&self, key: &Atom) -> Option<&Atom> {
        self.value_where(|other| other.cmp(key))
    }

    fn value_where(&self, compare: impl Fn(&Atom) -> Ordering) -> Option<&Atom> {
        let pairs = self.pairs();
        let at = pairs.binary_search_by(|(key, _)| compare(key)).ok()?;
        Some(&pairs[at].1)
    }

    /// The atom, if this is a set of exactly one.
    pub fn as_atom(&self) -> Option<&Atom> {
        match &self.0 {
            Repr::One(atom) => Some(atom),
            _ => None,
        }
    }

    /// The text, if this is exactly one string.
    pub fn as_str(&self) -> Option<&str> {
        self.as_atom()?.as_str()
    }

    fn into_atoms(self) -> Vec<Atom> {
        match self.0 {
            Repr::One(atom) => vec![atom],
            Repr::Set(atoms) => atoms.into(),
            Repr::Map(_) | Repr::SharedMap(_) => Vec::new(),
        }
    }

    fn into_pairs(self) -> Vec<(Atom, Atom)> {
        match self.0 {
            Repr::Map(pairs) => pairs.into(),
            Repr::SharedMap(pairs) => pairs.to_vec(),
            _ => Vec::new(),
        }
    }

    /// The same value. If it is a map, its clones share its memory.
    pub(crate) fn into_shared(self) -> Self {
        match self.0 {
            Repr::Map(pairs) => Self(Repr::SharedMap(pairs.into())),
            other => Self(other),
        }
    }

    /// Calls `edit` with each atom that is not shared. It must leave an equal atom.
    pub(crate) fn edit_atoms(&mut self, mut edit: impl FnMut(&mut Atom)) {
        match &mut self.0 {
            Repr::One(atom) => edit(atom),
            Repr::Set(atoms) => atoms.iter_mut().for_each(edit),
            Repr::Map(pairs) => {
                for (key, value) in pairs {
                    edit(key);
                    edit(value);
                }
            }
            Repr::SharedMap(_) => {}
        }
    }

    /// Applies the update2 diff of a set or map, without sorting or cloning what stays.
    pub(crate) fn apply_diff(&mut self, diff: Self) -> Difference {
        let old = mem::take(self);
        let [new, removed, added] = if diff.is_map() {
            toggle::apply(old.into_pairs(), diff.into_pairs(), |pair| &pair.0)
                .map(|pairs| Self(Repr::Map(pairs.into())))
        } else {
            toggle::apply(old.into_atoms(), diff.into_atoms(), |atom| atom)
                .map(Self::from_sorted_atoms)
        };
        *self = new;
        Difference { removed, added }
    }
}

impl Default for Datum {
    fn default() -> Self {
        Self(Repr::Set(Box::default()))
    }
}

impl<T: Into<Atom>> From<T> for Datum {
    fn from(atom: T) -> Self {
        Self(Repr::One(atom.into()))
    }
}

impl PartialEq for Datum {
    fn eq(&self, other: &Self) -> bool {
        self.atoms() == other.atoms() && self.pairs() == other.pairs()
    }
}

impl Eq for Datum {}

impl Ord for Datum {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.atoms(), self.pairs()).cmp(&(other.atoms(), other.pairs()))
    }
}

impl PartialOrd for Datum {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Datum {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.atoms(), self.pairs()).hash(state);
    }
}

impl fmt::Debug for Datum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Repr::One(atom) => atom.fmt(f),
            Repr::Set(atoms) => atoms.fmt(f),
            Repr::Map(_) | Repr::SharedMap(_) => {
                let entries = self.pairs().iter().map(|(key, value)| (key, value));
                f.debug_map().entries(entries).finish()
            }
        }
    }
}

impl Serialize for Datum {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0 {
            Repr::One(atom) => atom.serialize(serializer),
            Repr::Set(atoms) => ("set", atoms).serialize(serializer),
            Repr::Map(_) | Repr::SharedMap(_) => ("map", self.pairs()).serialize(serializer),
        }
    }
}
