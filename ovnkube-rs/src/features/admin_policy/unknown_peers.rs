//! Closes the moment in which a node does not yet know that a new pod is one that a rule denies.
//!
//! A rule that denies pods by their labels matches an address set. A new pod on another node can send
//! before this node has the new member, and would then meet no rule. So the subjects of such a rule
//! exchange packets only with those addresses in the pod ranges that their node knows.

use std::collections::BTreeSet;

use super::rules::{rules_on_network, subjects};
use crate::net::Family;
use crate::objects::admin_policy::{Action, Peer, RankedRule, Tier};
use crate::objects::network_policy::Direction;
use crate::ovn::group::Group;
use crate::ovn::plan::Plan;
use crate::ovn::priorities::{KNOWN_PEER_PASS, TIER_INFRASTRUCTURE, UNKNOWN_PEER_DROP};
use crate::ovn::tables::{Acl, PortGroup};
use crate::selections::Selection;
use crate::topology::{Inputs, acls};

/// The subjects of the rules that a pod could escape by being unknown. A Pass counts, since it may
/// lead past an Allow to a policy that denies.
fn guarded(inputs: Inputs, tier: Tier, direction: Direction) -> Vec<Selection> {
    let can_be_escaped = |RankedRule { rule, .. }: &RankedRule| {
        rule.action != Action::Allow
            && rule
                .peers
                .iter()
                .flatten()
                .any(|it| matches!(it, Peer::Pods(_)))
    };
    let rules = rules_on_network(inputs, tier, direction).filter(can_be_escaped);
    let mut policies = Vec::from_iter(rules.map(|it| it.policy));
    policies.dedup_by(|a, b| std::ptr::eq(*a, *b));
    policies.into_iter().map(subjects).collect()
}

fn known_peers() -> [Selection; 2] {
    [
        Selection::pods_of_known_namespaces(),
        Selection::nodes_on_pod_network(),
    ]
}

pub(super) fn selections(inputs: Inputs, tier: Tier) -> Vec<Selection> {
    let mut selections = Direction::ALL.map(|it| guarded(inputs, tier, it)).concat();
    if !selections.is_empty() {
        selections.extend(known_peers());
    }
    selections
}

pub(super) fn add_acls(plan: &mut Plan, inputs @ Inputs { network, .. }: Inputs, tier: Tier) {
    let known = known_peers().map(|it| Group::from(it.id()));
    let ranges = Vec::from_iter(
        Family::ALL
            .into_iter()
            .flat_map(|it| network.pod_ranges(it)),
    );
    for direction in Direction::ALL {
        let groups = guarded(inputs, tier, direction)
            .into_iter()
            .map(|it| Group::from(it.id()));
        for group in BTreeSet::from_iter(groups) {
            let port_group = network.port_group(group);
            for (action, priority, peers) in [
                (
                    "pass",
                    KNOWN_PEER_PASS,
                    acls::peers(network, direction, &known, &[]),
                ),
                (
                    "drop",
                    UNKNOWN_PEER_DROP,
                    acls::peers(network, direction, &[], &ranges),
                ),
            ] {
                let identity = (network.identity("AdminPolicyUnknownPeers", group))
                    .with("tier", format!("{tier:?}"))
                    .with("direction", direction.as_str())
                    .with("type", action);
                let r#match = format!("{} && {peers}", acls::subjects(direction, &port_group));
                let acl = Acl {
                    tier: TIER_INFRASTRUCTURE,
                    priority,
                    action,
                    ..acls::new(&identity, direction, &r#match)
                };
                plan.add_to(PortGroup::acls(port_group.clone()), acl);
            }
            plan.needs.extend(acls::address_sets(network, &known));
        }
    }
}
