//! The policies of namespaces that have no pod in this zone.
//!
//! ovn-northd recomputes for every ACL that comes or goes. So while the cluster's policies are few,
//! a zone has the ACLs of them all, and a namespace's first pod only fills their peers' address sets.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use crate::config::GLOBAL_ZONE;
use crate::model::Marks;
use crate::networks::Subject;
use crate::objects::ObjectKey;
use crate::objects::network_policy::{Direction, NetworkPolicy};
use crate::ovn::group::{Group, SelectionId};
use crate::selections::Selection;
use crate::topology::Inputs;

/// The most policies, peers and ports, counted together, that every zone has rows for.
const MOST_PARTS: usize = 4096;

fn parts(policy: &NetworkPolicy) -> usize {
    let rules = Direction::ALL.into_iter().filter_map(|it| policy.rules(it));
    let of_rules = rules.flatten().map(|rule| {
        rule.peers.as_ref().map_or(1, Vec::len) + rule.ports.as_ref().map_or(1, Vec::len)
    });
    1 + of_rules.sum::<usize>()
}

/// Whether this zone can afford the policies of all namespaces. The global zone has them anyway.
pub(super) fn are_affordable(inputs: Inputs) -> bool {
    let mut sizes = inputs.cluster.network_policies.iter().map(parts);
    inputs.network.is_default()
        && inputs.config.network.zone != GLOBAL_ZONE
        && sizes.try_fold(MOST_PARTS, usize::checked_sub).is_some()
}

/// The address sets that such policies name. They are not declared as selections, so they stay empty.
#[derive(Debug, Default)]
pub(super) struct EmptySets {
    of_policy: HashMap<ObjectKey, Vec<SelectionId>>,
    /// Each with the number of its uses.
    selections: HashMap<SelectionId, (Selection, usize)>,
}

impl EmptySets {
    pub fn get(&self, group: Group) -> Option<&Selection> {
        self.selections.get(&group.selection).map(|(it, _)| it)
    }

    /// Replaces those of `policy`.
    pub fn set(&mut self, policy: &ObjectKey, selections: Vec<Selection>, marks: &mut Marks) {
        let mut ids = Vec::new();
        // A named port's sets depend on the pods, so there is none to make ahead.
        for selection in selections.into_iter().filter(|it| it.port.is_none()) {
            let id = selection.id();
            let (_, uses) = self.selections.entry(id).or_insert_with(|| {
                marks.stale.insert(Subject::Group(id.into()));
                (selection, 0)
            });
            *uses += 1;
            ids.push(id);
        }
        let before = match ids.is_empty() {
            true => self.of_policy.remove(policy),
            false => self.of_policy.insert(policy.clone(), ids),
        };
        for id in before.into_iter().flatten() {
            if let Entry::Occupied(mut entry) = self.selections.entry(id) {
                entry.get_mut().1 -= 1;
                if entry.get().1 == 0 {
                    entry.remove();
                    marks.stale.insert(Subject::Group(id.into()));
                }
            }
        }
    }
}
