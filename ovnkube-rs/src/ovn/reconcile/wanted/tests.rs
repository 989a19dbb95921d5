//! The index, held equal to a search of the plans that it was given.

use foldhash::HashSet;
use smol_str::ToSmolStr;

use super::*;
use crate::ovn::tables::PortGroup;

const NAMES: u8 = 5;

fn row(name: u8) -> RowKey {
    PortGroup::TABLE.key(name.to_smolstr())
}

/// Rows and strings have the same names, so that the index must tell them apart.
fn possible_members() -> Vec<Member> {
    let mut plan = Plan::default();
    for (set, name) in (0..NAMES).flat_map(|set| (0..2).map(move |name| (row(set).id, name))) {
        plan.join(PortGroup::ports(set.clone()), row(name));
        plan.join(PortGroup::ports(set.clone()), row(name).id);
        plan.join(PortGroup::acls(set), row(name));
    }
    plan.members
}

#[test]
fn the_index_agrees_with_the_plans_and_keeps_nothing_after_them() {
    let (mut random, possible) = (fastrand::Rng::with_seed(1), possible_members());
    let (mut wanted, mut plans) = (WantedRows::<u8>::default(), BTreeMap::<u8, Plan>::new());
    for _ in 0..2000 {
        let (owner, mut plan) = (random.u8(..4), Plan::default());
        for _ in 0..random.u8(..3) {
            plan.add(PortGroup {
                name: row(random.u8(..NAMES)).id,
                ..PortGroup::default()
            });
        }
        let members = (0..random.u8(..4)).map(|_| possible[random.usize(..possible.len())].clone());
        plan.members = members.collect();
        let dropped = wanted.replace(&owner, &plan);
        assert_eq!(wanted.replace(&owner, &plan), PlanKeys::default());
        let old = plans.insert(owner, plan).unwrap_or_default();

        let owner_of = |key: &RowKey| {
            let has_row = |plan: &Plan| plan.rows.iter().any(|row| row.key == *key);
            plans.iter().find(|(_, plan)| has_row(plan)).map(|it| it.0)
        };
        let members = HashSet::from_iter(plans.values().flat_map(|plan| &plan.members));
        for key in (0..NAMES).map(row) {
            assert_eq!(wanted.owner(&key), owner_of(&key));
            let is_dropped = old.rows.iter().any(|it| it.key == key) && owner_of(&key).is_none();
            assert_eq!(dropped.rows.contains(&key), is_dropped);
        }
        for member @ Member { set, element } in &possible {
            let is_wanted = members.contains(member);
            assert_eq!(wanted.has_member(set, element), is_wanted);
            assert_eq!(wanted.elements(set).any(|it| it == element), is_wanted);
            let is_dropped = old.members.contains(member) && !is_wanted;
            assert_eq!(dropped.members.contains(member), is_dropped);
            let rows_owner = member.rows().nth(1).and_then(owner_of);
            assert_eq!(
                wanted.is_added_by_its_rows_owner(member),
                rows_owner.is_some_and(|owner| plans[owner].members.contains(member))
            );
        }
    }
    for owner in plans.keys() {
        wanted.replace(owner, &Plan::default());
    }
    assert!(wanted.is_empty() && wanted.elements.is_empty());
    assert!(wanted.members.is_empty() && wanted.conflicts.is_empty());
}
