//! Stores equal values of different rows once. Rows repeat their options and external ids, and long
//! strings such as a chassis id or a list of backends.

use foldhash::HashSet;
use smol_str::SmolStr;

use crate::{Atom, Datum};

/// Each set starts afresh at this size, which bounds what it keeps of rows that are gone.
const MOST_VALUES: usize = 3500;
/// Larger values seldom repeat, and would cost more to keep.
const LONGEST_TEXT: usize = 1024;
const MOST_PAIRS: usize = 8;

/// The values that have been seen lately.
#[derive(Debug, Default)]
pub(super) struct RecentValues {
    texts: HashSet<SmolStr>,
    maps: HashSet<Datum>,
}

impl RecentValues {
    /// The same value, which shares memory with recent ones where it can.
    pub fn share(&mut self, mut datum: Datum) -> Datum {
        let is_short = |atom: &Atom| atom.as_str().is_none_or(|it| it.len() <= LONGEST_TEXT);
        let is_small_map = (1..=MOST_PAIRS).contains(&datum.pairs().len())
            && (datum.pairs().iter()).all(|(key, value)| is_short(key) && is_short(value));
        if is_small_map && let Some(known) = self.maps.get(&datum) {
            return known.clone();
        }
        datum.edit_atoms(|atom| self.share_text(atom));
        if is_small_map {
            datum = datum.into_shared();
            remember(&mut self.maps, datum.clone());
        }
        datum
    }

    fn share_text(&mut self, atom: &mut Atom) {
        if let Atom::String(text) = atom
            && text.is_heap_allocated()
            && text.len() <= LONGEST_TEXT
        {
            match self.texts.get(&*text) {
                Some(known) => *text = known.clone(),
                None => remember(&mut self.texts, text.clone()),
            }
        }
    }
}

fn remember<T: Eq + std::hash::Hash>(values: &mut HashSet<T>, value: T) {
    if values.len() >= MOST_VALUES {
        values.clear();
    }
    values.insert(value);
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: &str = "too long to be stored in the atom itself";

    #[test]
    fn equal_values_share_memory_and_a_change_to_one_leaves_the_others() {
        let mut recent = RecentValues::default();
        let map = || Datum::map([("a", LONG), ("b", "short")]);
        let (mut first, second) = (recent.share(map()), recent.share(map()));
        assert!(std::ptr::eq(first.pairs(), second.pairs()));
        let text = recent.share(LONG.into());
        let in_map = second.get("a").unwrap().as_str().unwrap();
        assert!(std::ptr::eq(text.as_str().unwrap(), in_map));

        first.apply_diff(Datum::map([("b", "short")]));
        assert_eq!(first, Datum::map([("a", LONG)]));
        assert_eq!(second, map());
        assert!(second.is_map());
        assert_eq!(serde_json::json!(second), serde_json::json!(map()));
    }

    #[test]
    fn what_is_remembered_is_bounded() {
        let mut recent = RecentValues::default();
        recent.share(Datum::map([("a", "x".repeat(LONGEST_TEXT + 1))]));
        assert_eq!((recent.texts.len(), recent.maps.len()), (0, 0));
        for number in 0..=MOST_VALUES {
            recent.share(Datum::map([("a", format!("{LONG} {number}"))]));
        }
        assert_eq!((recent.texts.len(), recent.maps.len()), (1, 1));
    }

    #[test]
    fn a_datum_is_no_larger_than_an_atom() {
        assert_eq!(size_of::<Datum>(), size_of::<SmolStr>());
    }
}
