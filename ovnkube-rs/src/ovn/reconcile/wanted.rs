//! Which owner wants which row and member. The rows' values are not kept: planning is cheap.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::OwnerKey;
use crate::ovn::plan::Plan;
use crate::ovn::rows::{Element, Member, RowKey, SetKey};

#[derive(Debug, Default, PartialEq)]
pub(super) struct PlanKeys {
    pub rows: Box<[RowKey]>,
    pub members: Box<[Member]>,
}

#[derive(Debug)]
pub(super) struct WantedRows<O> {
    plans: HashMap<O, PlanKeys>,
    /// Each row's owner. If several want one row, the one that sorts first gets it, so that the
    /// result does not depend on the order of events.
    rows: HashMap<RowKey, O>,
    /// The other owners that want a row. The first of them gets it when its owner drops it.
    conflicts: HashMap<RowKey, BTreeSet<O>>,
    /// The owners that have gained or lost a row because of another owner's plan, and have not been
    /// planned again since.
    reassigned: BTreeSet<O>,
    /// Each member with the number of owners that want it.
    sets: HashMap<SetKey, HashMap<Element, u32>>,
}

impl<O> Default for WantedRows<O> {
    fn default() -> Self {
        Self {
            plans: HashMap::default(),
            rows: HashMap::default(),
            conflicts: HashMap::default(),
            reassigned: BTreeSet::default(),
            sets: HashMap::default(),
        }
    }
}

impl<O: OwnerKey> WantedRows<O> {
    pub fn is_empty(&self) -> bool {
        self.plans.is_empty()
    }

    pub fn owners(&self) -> impl Iterator<Item = &O> {
        self.plans.keys()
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

    /// Whether the member is a row whose own owner wants this membership, so that the job which
    /// creates the row adds the member too.
    pub fn is_added_by_its_rows_owner(&self, member: &Member) -> bool {
        let Element::Row(row) = &member.element else {
            return false;
        };
        let keys_of_plan = self.owner(row).and_then(|owner| self.plans.get(owner));
        keys_of_plan.is_some_and(|keys_of_plan| keys_of_plan.members.contains(member))
    }

    /// Records `owner`'s new plan, and returns what it wanted before and nobody wants now.
    pub fn replace(&mut self, owner: &O, plan: &Plan) -> PlanKeys {
        self.reassigned.remove(owner);
        let keys = plan.rows.iter().map(|row| &row.key);
        if (self.plans.get(owner))
            .is_some_and(|old| *old.members == plan.members && old.rows.iter().eq(keys.clone()))
        {
            return PlanKeys::default();
        }
        let old = self.plans.remove(owner).unwrap_or_default();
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
            let keys_of_plan = PlanKeys {
                rows: keys.cloned().collect(),
                members: plan.members.as_slice().into(),
            };
            self.plans.insert(owner.clone(), keys_of_plan);
        }
        PlanKeys {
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
        self.conflicts.entry(key.clone()).or_default().insert(loser);
    }

    fn release_row(&mut self, key: &RowKey, owner: &O) {
        let mut others = self.conflicts.remove(key).unwrap_or_default();
        others.remove(owner);
        if self.rows.get(key) == Some(owner) {
            self.rows.remove(key);
            if let Some(next) = others.pop_first() {
                self.reassigned.insert(next.clone());
                self.rows.insert(key.clone(), next);
            }
        }
        if !others.is_empty() {
            self.conflicts.insert(key.clone(), others);
        }
    }

    /// Drops one owner's claim on a member, and returns whether no owner wants it any more.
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
