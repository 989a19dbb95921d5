//! Which owner wants which row and member. The rows' values are not kept: planning is cheap.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::OwnerKey;
use crate::ovn::plan::Plan;
use crate::ovn::rows::{Element, Member, RowKey, SetKey};

#[derive(Debug, Default, PartialEq)]
pub(super) struct Footprint {
    pub rows: Box<[RowKey]>,
    pub members: Box<[Member]>,
}

#[derive(Debug)]
pub(super) struct Wanted<O> {
    footprints: HashMap<O, Footprint>,
    /// Of several owners that want one row, the first in their order has it, whichever came first.
    rows: HashMap<RowKey, O>,
    /// The others, of which the first takes over when that one lets go.
    outranked: HashMap<RowKey, BTreeSet<O>>,
    /// The owners that have gained or lost a row through another's plan, since their own last one.
    reassigned: BTreeSet<O>,
    /// Each member with the number of owners that want it.
    sets: HashMap<SetKey, HashMap<Element, u32>>,
}

impl<O> Default for Wanted<O> {
    fn default() -> Self {
        Self {
            footprints: HashMap::default(),
            rows: HashMap::default(),
            outranked: HashMap::default(),
            reassigned: BTreeSet::default(),
            sets: HashMap::default(),
        }
    }
}

impl<O: OwnerKey> Wanted<O> {
    pub fn is_empty(&self) -> bool {
        self.footprints.is_empty()
    }

    pub fn owners(&self) -> impl Iterator<Item = &O> {
        self.footprints.keys()
    }

    pub fn owner(&self, row: &RowKey) -> Option<&O> {
        self.rows.get(row)
    }

    pub fn reassigned(&self) -> &BTreeSet<O> {
        &self.reassigned
    }

    pub fn elements(&self, set: &SetKey) -> impl Iterator<Item = &Element> + use<'_, O> {
        self.sets.get(set).into_iter().flat_map(HashMap::keys)
    }

    pub fn has_member(&self, set: &SetKey, element: &Element) -> bool {
        self.sets
            .get(set)
            .is_some_and(|elements| elements.contains_key(element))
    }

    /// Whether the owner of the member's own row is one of those that want it.
    pub fn comes_with_its_row(&self, member: &Member) -> bool {
        let Element::Row(row) = &member.element else {
            return false;
        };
        let footprint = self.owner(row).and_then(|owner| self.footprints.get(owner));
        footprint.is_some_and(|footprint| footprint.members.contains(member))
    }

    /// Records `owner`'s new plan, and returns what it wanted before and nobody wants now.
    pub fn replace(&mut self, owner: &O, plan: &Plan) -> Footprint {
        self.reassigned.remove(owner);
        let keys = plan.rows.iter().map(|row| &row.key);
        if (self.footprints.get(owner))
            .is_some_and(|old| *old.members == plan.members && old.rows.iter().eq(keys.clone()))
        {
            return Footprint::default();
        }
        let old = self.footprints.remove(owner).unwrap_or_default();
        for key in &old.rows {
            self.release_row(key, owner);
        }
        for key in keys.clone() {
            self.claim_row(key, owner);
        }
        for Member { set, element } in &plan.members {
            *self
                .sets
                .entry(set.clone())
                .or_default()
                .entry(element.clone())
                .or_default() += 1;
        }
        if !plan.rows.is_empty() || !plan.members.is_empty() {
            let footprint = Footprint {
                rows: keys.cloned().collect(),
                members: plan.members.as_slice().into(),
            };
            self.footprints.insert(owner.clone(), footprint);
        }
        Footprint {
            rows: old
                .rows
                .into_iter()
                .filter(|key| !self.rows.contains_key(key))
                .collect(),
            members: old
                .members
                .into_iter()
                .filter(|member| self.release(member))
                .collect(),
        }
    }

    fn claim_row(&mut self, key: &RowKey, owner: &O) {
        let loser = match self.rows.entry(key.clone()) {
            Entry::Vacant(entry) => {
                entry.insert(owner.clone());
                return;
            }
            Entry::Occupied(entry) if entry.get() == owner => return,
            Entry::Occupied(entry) if entry.get() < owner => owner.clone(),
            Entry::Occupied(mut entry) => {
                self.reassigned.insert(entry.get().clone());
                entry.insert(owner.clone())
            }
        };
        self.outranked.entry(key.clone()).or_default().insert(loser);
    }

    fn release_row(&mut self, key: &RowKey, owner: &O) {
        let mut others = self.outranked.remove(key).unwrap_or_default();
        others.remove(owner);
        if self.rows.get(key) == Some(owner) {
            self.rows.remove(key);
            if let Some(heir) = others.pop_first() {
                self.reassigned.insert(heir.clone());
                self.rows.insert(key.clone(), heir);
            }
        }
        if !others.is_empty() {
            self.outranked.insert(key.clone(), others);
        }
    }

    /// Returns whether that was the member's last owner.
    fn release(&mut self, Member { set, element }: &Member) -> bool {
        let Some(elements) = self.sets.get_mut(set) else {
            return true;
        };
        if let Some(owners @ 2..) = elements.get_mut(element) {
            *owners -= 1;
            return false;
        }
        elements.remove(element);
        if elements.is_empty() {
            self.sets.remove(set);
        }
        true
    }
}
