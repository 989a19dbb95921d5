//! Stores each key once, so that indexes can refer to it by a four-byte id.
//!
//! Entries lie in a vector, and the hash table holds only ids. A `HashMap` of the same entries would
//! keep up to half of its large slots empty, and hold two copies of them while it grows.

use std::hash::{BuildHasher, Hash};
use std::ops::{Index, IndexMut};

use foldhash::fast::RandomState;
use hashbrown::HashTable;

/// Stands for a key from [`Interner::acquire`] until the matching [`Interner::release`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Id(u32);

impl Id {
    pub const MIN: Self = Self(u32::MIN);
    pub const MAX: Self = Self(u32::MAX);
}

#[derive(Debug)]
struct Entry<K, V> {
    key: K,
    value: V,
    /// Zero in an entry that is free.
    references: u32,
}

/// Keys with a count of references and a value. Indexing by an id gives the value.
#[derive(Debug)]
pub(super) struct Interner<K, V> {
    entries: Vec<Entry<K, V>>,
    free: Vec<Id>,
    ids: HashTable<Id>,
    hasher: RandomState,
}

impl<K, V> Default for Interner<K, V> {
    fn default() -> Self {
        Self {
            entries: Vec::new(),
            free: Vec::new(),
            ids: HashTable::new(),
            hasher: RandomState::default(),
        }
    }
}

impl<K: Clone + Eq + Hash, V: Default> Interner<K, V> {
    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.ids.iter().map(|&id| self.key(id))
    }

    pub fn key(&self, id: Id) -> &K {
        &self.entries[id.0 as usize].key
    }

    pub fn find(&self, key: &K) -> Option<Id> {
        let hash = self.hasher.hash_one(key);
        self.ids.find(hash, |&id| self.key(id) == key).copied()
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.find(key).map(|id| &self[id])
    }

    /// Adds a reference to `key`. A new key gets the default value.
    pub fn acquire(&mut self, key: &K) -> Id {
        let id = self.find(key).unwrap_or_else(|| self.insert(key));
        self.entries[id.0 as usize].references += 1;
        id
    }

    fn insert(&mut self, key: &K) -> Id {
        let entry = Entry {
            key: key.clone(),
            value: V::default(),
            references: 0,
        };
        // Memory runs out long before the ids do.
        let id = self.free.pop().unwrap_or(Id(self.entries.len() as u32));
        match self.entries.get_mut(id.0 as usize) {
            Some(free) => *free = entry,
            None => self.entries.push(entry),
        }
        let hash = |id: &Id| self.hasher.hash_one(&self.entries[id.0 as usize].key);
        self.ids.insert_unique(hash(&id), id, hash);
        id
    }

    /// Drops a reference. After the last, the id may be given to another key.
    pub fn release(&mut self, id: Id) {
        let entry = &mut self.entries[id.0 as usize];
        entry.references -= 1;
        if entry.references == 0 {
            let hash = self.hasher.hash_one(&entry.key);
            if let Ok(slot) = self.ids.find_entry(hash, |&other| other == id) {
                slot.remove();
            }
            self.free.push(id);
        }
    }
}

impl<K, V> Index<Id> for Interner<K, V> {
    type Output = V;

    fn index(&self, id: Id) -> &V {
        &self.entries[id.0 as usize].value
    }
}

impl<K, V> IndexMut<Id> for Interner<K, V> {
    fn index_mut(&mut self, id: Id) -> &mut V {
        &mut self.entries[id.0 as usize].value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_lasts_until_its_last_release_and_its_id_then_starts_afresh() {
        let mut keys = Interner::<&str, u8>::default();
        let (a, b) = (keys.acquire(&"a"), keys.acquire(&"b"));
        assert_eq!(keys.acquire(&"a"), a);
        keys[a] = 7;
        keys.release(a);
        assert_eq!(keys.get(&"a"), Some(&7));
        keys.release(a);
        assert_eq!(keys.find(&"a"), None);
        assert_eq!(Vec::from_iter(keys.keys()), [&"b"]);

        assert_eq!(keys.acquire(&"c"), a);
        assert_eq!((*keys.key(a), keys[a]), ("c", 0));
        keys.release(a);
        keys.release(b);
        assert!(keys.is_empty());
    }
}
