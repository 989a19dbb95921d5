//! Applies an update2 diff to sorted entries. An entry of the diff is removed if it is present,
//! added if its key is absent, and replaces the old one if its key has another value.

use std::mem;

use crate::Atom;

/// Up to this many entries, editing in place is faster than merging into a new vector.
const IN_PLACE_LIMIT: usize = 8;

/// Returns the new entries, the removed ones and the added ones, each sorted.
pub(super) fn apply<T: Clone + PartialEq>(
    mut entries: Vec<T>,
    diff: Vec<T>,
    key: impl Fn(&T) -> &Atom,
) -> [Vec<T>; 3] {
    let (mut removed, mut added) = (Vec::new(), Vec::new());
    if diff.len() <= IN_PLACE_LIMIT {
        for entry in diff {
            match entries.binary_search_by(|old| key(old).cmp(key(&entry))) {
                Ok(at) if entries[at] == entry => removed.push(entries.remove(at)),
                Ok(at) => {
                    added.push(entry.clone());
                    removed.push(mem::replace(&mut entries[at], entry));
                }
                Err(at) => {
                    added.push(entry.clone());
                    entries.reserve_exact(1);
                    entries.insert(at, entry);
                }
            }
        }
        return [entries, removed, added];
    }

    let mut merged = Vec::with_capacity(entries.len() + diff.len());
    let mut rest = entries.into_iter();
    for entry in diff {
        let (before, found) = match rest
            .as_slice()
            .binary_search_by(|old| key(old).cmp(key(&entry)))
        {
            Ok(at) => (at, true),
            Err(at) => (at, false),
        };
        merged.extend(rest.by_ref().take(before));
        let old = if found { rest.next() } else { None };
        if old.as_ref() != Some(&entry) {
            added.push(entry.clone());
            merged.push(entry);
        }
        removed.extend(old);
    }
    merged.extend(rest);
    [merged, removed, added]
}
