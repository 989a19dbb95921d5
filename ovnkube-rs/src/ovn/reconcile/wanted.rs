//! Which owner wants which row and member. The rows' values are not kept: planning is cheap.

#[cfg(test)]
mod tests;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use super::OwnerKey;
use super::interner::{Id, Interner};
use crate::ovn::plan::Plan;
use crate::ovn::rows::{Element, Member, RowKey, SetKey};

#[derive(Debug, Default, PartialEq)]
pub(super) struct PlanKeys {
    pub rows: Vec<RowKey>,
    pub members: Vec<Member>,
}

/// The keys of one plan. Each id in it holds a reference to an element.
#[derive(Debug, Default)]
struct PlanIds {
    rows: Box<[Id]>,
    members: Box<[MemberIds]>,
}

/// In this order of fields, the members of one set sort together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct MemberIds {
    row: Id,
    column: u32,
    element: Id,
}

#[derive(Debug)]
pub(super) struct WantedRows<O> {
    /// The owners that want anything, with one reference each.
    plans: Interner<O, PlanIds>,
    /// Every row and string that a plan names, with the row's owner. If several want one row, the
    /// one that sorts first gets it, so that the result does not depend on the order of events.
    elements: Interner<Element, Option<Id>>,
    /// The other owners that want a row. The first of them gets it when its owner drops it.
    conflicts: BTreeMap<Id, BTreeSet<O>>,
    /// The owners that have gained or lost a row because of another owner's plan, and have not been
    /// planned again since.
    reassigned: BTreeSet<O>,
    /// Each member with the number of owners that want it.
    members: BTreeMap<MemberIds, u32>,
}

impl<O> Default for WantedRows<O> {
    fn default() -> Self {
        Self {
            plans: Interner::default(),
            elements: Interner::default(),
            conflicts: BTreeMap::new(),
            reassigned: BTreeSet::new(),
            members: BTreeMap::new(),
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
        self.elements[self.row_id(row)?].map(|owner| self.plans.key(owner))
    }

    pub fn reassigned(&self) -> &BTreeSet<O> {
        &self.reassigned
    }

    pub fn elements(&self, set: &SetKey) -> impl Iterator<Item = &Element> + use<'_, O> {
        let column = set.column as u32;
        let members = self.row_id(&set.row).into_iter().flat_map(move |row| {
            let member = |element| MemberIds {
                row,
                column,
                element,
            };
            self.members.range(member(Id::MIN)..=member(Id::MAX))
        });
        members.map(|(member, _)| self.elements.key(member.element))
    }

    pub fn has_member(&self, set: &SetKey, element: &Element) -> bool {
        (self.member_ids(set, element)).is_some_and(|ids| self.members.contains_key(&ids))
    }

    /// Whether the member is a row whose own owner wants this membership, so that the job which
    /// creates the row adds the member too.
    pub fn is_added_by_its_rows_owner(&self, member: &Member) -> bool {
        self.member_ids(&member.set, &member.element)
            .is_some_and(|ids| {
                self.elements[ids.element]
                    .is_some_and(|owner| self.plans[owner].members.contains(&ids))
            })
    }

    fn row_id(&self, row: &RowKey) -> Option<Id> {
        self.elements.find(&row.clone().into())
    }

    fn member_ids(&self, set: &SetKey, element: &Element) -> Option<MemberIds> {
        Some(MemberIds {
            row: self.row_id(&set.row)?,
            column: set.column as u32,
            element: self.elements.find(element)?,
        })
    }

    fn row_key(&self, id: Id) -> Option<&RowKey> {
        match self.elements.key(id) {
            Element::Row(key) => Some(key),
            Element::Text(_) => None,
        }
    }

    fn has_keys_of(&self, ids: &PlanIds, plan: &Plan) -> bool {
        let rows = ids.rows.iter().map(|&id| self.row_key(id));
        let is_same = |(ids, Member { set, element }): (&MemberIds, &Member)| {
            self.row_key(ids.row) == Some(&set.row)
                && ids.column as usize == set.column
                && self.elements.key(ids.element) == element
        };
        rows.eq(plan.rows.iter().map(|row| Some(&row.key)))
            && ids.members.len() == plan.members.len()
            && ids.members.iter().zip(&plan.members).all(is_same)
    }

    /// Records `owner`'s new plan, and returns what it wanted before and nobody wants now.
    pub fn replace(&mut self, owner: &O, plan: &Plan) -> PlanKeys {
        self.reassigned.remove(owner);
        let is_empty = plan.rows.is_empty() && plan.members.is_empty();
        let id = match self.plans.find(owner) {
            Some(id) if !self.has_keys_of(&self.plans[id], plan) => id,
            None if !is_empty => self.plans.acquire(owner),
            _ => return PlanKeys::default(),
        };
        let old = take(&mut self.plans[id]);
        for &row in &old.rows {
            self.release_row(row, id);
        }
        let rows = plan.rows.iter().map(|row| self.claim_row(&row.key, id));
        let rows = rows.collect();
        let members = plan.members.iter().map(|it| self.claim_member(it));
        let members = members.collect();
        self.plans[id] = PlanIds { rows, members };
        if is_empty {
            self.plans.release(id);
        }

        let mut dropped = PlanKeys::default();
        for row in old.rows {
            if self.elements[row].is_none() {
                dropped.rows.extend(self.row_key(row).cloned());
            }
            self.elements.release(row);
        }
        for member in old.members {
            dropped.members.extend(self.release_member(member));
            self.elements.release(member.row);
            self.elements.release(member.element);
        }
        dropped
    }

    fn claim_row(&mut self, key: &RowKey, owner: Id) -> Id {
        let row = self.elements.acquire(&key.clone().into());
        let holder = *self.elements[row].get_or_insert(owner);
        if holder != owner {
            let (holder, claimant) = (self.plans.key(holder), self.plans.key(owner));
            if claimant < holder {
                self.elements[row] = Some(owner);
                self.reassigned.insert(holder.clone());
            }
            let loser = holder.max(claimant).clone();
            self.conflicts.entry(row).or_default().insert(loser);
        }
        row
    }

    fn release_row(&mut self, row: Id, owner: Id) {
        let mut others = self.conflicts.remove(&row).unwrap_or_default();
        others.remove(self.plans.key(owner));
        if self.elements[row] == Some(owner) {
            let next = others.pop_first();
            self.elements[row] = next.as_ref().and_then(|next| self.plans.find(next));
            self.reassigned.extend(next);
        }
        if !others.is_empty() {
            self.conflicts.insert(row, others);
        }
    }

    fn claim_member(&mut self, Member { set, element }: &Member) -> MemberIds {
        let ids = MemberIds {
            row: self.elements.acquire(&set.row.clone().into()),
            column: set.column as u32,
            element: self.elements.acquire(element),
        };
        *self.members.entry(ids).or_default() += 1;
        ids
    }

    /// Drops one owner's claim on a member, and returns the member if no owner wants it any more.
    fn release_member(&mut self, ids: MemberIds) -> Option<Member> {
        if let Entry::Occupied(mut owners) = self.members.entry(ids) {
            *owners.get_mut() -= 1;
            if *owners.get() > 0 {
                return None;
            }
            owners.remove();
        }
        Some(Member {
            set: SetKey {
                row: self.row_key(ids.row)?.clone(),
                column: ids.column as usize,
            },
            element: self.elements.key(ids.element).clone(),
        })
    }
}
