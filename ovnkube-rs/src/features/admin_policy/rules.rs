//! The rules of a tier, as ACLs on the groups of shared selections.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use ipnetwork::IpNetwork;

use super::unknown_peers;
use crate::networks::{Identity, Network};
use crate::objects::admin_policy::{
    Action, AdminPolicy, Peer, PodSelector, RankedRule, Rule, Tier,
};
use crate::objects::network_policy::Direction;
use crate::ovn::group::Group;
use crate::ovn::plan::Plan;
use crate::ovn::priorities::{FIRST_ADMIN_RULE, TIER_ADMIN_POLICY, TIER_BASELINE_POLICY};
use crate::ovn::rows::joined;
use crate::ovn::tables::{Acl, PortGroup};
use crate::selections::{Role, Selection};
use crate::topology::Inputs;
use crate::topology::acls::{self, Ports};
use crate::topology::dns_names::{PodSets, rule_names};

/// The part of a rule that has one protocol or one named port.
struct Clause {
    subjects: Selection,
    /// Pods and nodes.
    peers: Vec<Selection>,
    networks: Vec<IpNetwork>,
    ports: Ports,
}

pub(super) fn subjects(policy: &AdminPolicy) -> Selection {
    let PodSelector { namespaces, pods } = &policy.spec.subject;
    Selection::across_namespaces(Role::Subject, namespaces, pods)
}

/// The tier's rules, without those of the policies that select none of a tenant's namespaces.
pub(super) fn rules_on_network(
    inputs: Inputs<'_>,
    tier: Tier,
    direction: Direction,
) -> impl Iterator<Item = RankedRule<'_>> {
    let mut latest: Option<(&AdminPolicy, bool)> = None;
    inputs
        .cluster
        .rules_of_tier(tier, direction)
        .filter(move |&RankedRule { policy, .. }| {
            let Some(members) = inputs.members else {
                return true;
            };
            latest.take_if(|(known, _)| !std::ptr::eq(*known, policy));
            let selects = || {
                let mut namespaces =
                    (members.namespaces.iter()).filter_map(|it| inputs.cluster.namespace(it));
                (
                    policy,
                    namespaces.any(|it| policy.spec.subject.namespaces.matches(&it.labels)),
                )
            };
            latest.get_or_insert_with(selects).1
        })
}

/// Every selection that the tier's ACLs use.
pub(super) fn selections(inputs: Inputs, tier: Tier) -> Vec<Selection> {
    let mut selections = unknown_peers::selections(inputs, tier);
    for direction in Direction::ALL {
        for RankedRule { policy, rule, .. } in rules_on_network(inputs, tier, direction) {
            for clause in clauses(policy, rule, direction) {
                selections.push(clause.subjects);
                selections.extend(clause.peers);
            }
        }
    }
    selections
}

fn clauses(policy: &AdminPolicy, rule: &Rule, direction: Direction) -> Vec<Clause> {
    let (mut peers, mut networks) = (Vec::new(), Vec::new());
    for peer in rule.peers.iter().flatten() {
        match peer {
            Peer::Pods(PodSelector { namespaces, pods }) => {
                peers.push(Selection::across_namespaces(Role::Peer, namespaces, pods));
            }
            Peer::Nodes(selector) => peers.push(Selection::nodes(selector)),
            Peer::Network(cidr) => networks.push(*cidr),
            Peer::DomainName(_) => {}
        }
    }
    let clause = |ports: Ports| {
        // A named port is the destination's, which is the subject for ingress and a peer for egress.
        let (subjects, peers) = match (&ports, direction) {
            (Ports::Named(port), Direction::Ingress) => {
                (subjects(policy).having(port), peers.clone())
            }
            (Ports::Named(port), Direction::Egress) => {
                let having = peers.iter().map(|peer| peer.clone().having(port));
                (subjects(policy), having.collect())
            }
            _ => (subjects(policy), peers.clone()),
        };
        Clause {
            subjects,
            peers,
            networks: networks.clone(),
            ports,
        }
    };
    Ports::of(rule.ports.as_deref())
        .into_iter()
        .map(clause)
        .collect()
}

pub(super) fn add_acls(plan: &mut Plan, inputs: Inputs, tier: Tier) {
    let pod_sets =
        LazyCell::new(|| PodSets::of(inputs.seen_answers(inputs.cluster.dns_answers.iter())));
    for direction in Direction::ALL {
        for ranked in rules_on_network(inputs, tier, direction) {
            for clause in clauses(ranked.policy, ranked.rule, direction) {
                if rule_names(ranked.rule).next().is_some() {
                    add_name_acls(plan, inputs, ranked, &clause, &pod_sets);
                }
                let peers = clause
                    .peers
                    .iter()
                    .flat_map(|it| inputs.selections.groups(it));
                let peers = Vec::from_iter(BTreeSet::from_iter(peers));
                // Each number of a named port has an ACL of its own, so that no pod changes a match.
                let peer_sets = match (&clause.ports, direction) {
                    (Ports::Named(_), Direction::Egress) => Vec::from_iter(peers.chunks(1)),
                    _ => vec![peers.as_slice()],
                };
                for subjects in inputs.selections.groups(&clause.subjects) {
                    for peers in &peer_sets {
                        add_acl(plan, inputs, ranked, direction, &clause, subjects, peers);
                    }
                }
            }
        }
    }
}

/// One ACL for each pod that has looked up a name of the rule, which is an egress rule that allows.
fn add_name_acls(
    plan: &mut Plan,
    Inputs { network, .. }: Inputs,
    ranked: RankedRule,
    clause: &Clause,
    pod_sets: &PodSets,
) {
    // Only a pod has named ports.
    if matches!(clause.ports, Ports::Named(_)) {
        return;
    }
    let direction = Direction::Egress;
    let port_group = network.port_group(clause.subjects.id().into());
    for (uid, told) in pod_sets.matches(plan, network, rule_names(ranked.rule), true) {
        let terms = [
            Some(acls::subjects(direction, &port_group)),
            Some(told),
            clause.ports.to_match(None),
        ];
        let identity = identity(network, ranked, direction, clause).with("pod", uid);
        let acl = acl(ranked, direction, &identity, &terms);
        plan.add_to(PortGroup::acls(port_group.clone()), acl);
    }
}

fn add_acl(
    plan: &mut Plan,
    Inputs { network, .. }: Inputs,
    ranked: RankedRule,
    direction: Direction,
    clause: &Clause,
    subjects: Group,
    peers: &[Group],
) {
    let peer_match = match ranked.rule.peers {
        None => "ip".to_owned(),
        Some(_) => acls::peers(network, direction, peers, &clause.networks),
    };
    if peer_match.is_empty() {
        return;
    }
    let destination = direction.pick(Some(&subjects), peers.first());
    let named_port = destination.filter(|group| group.port.is_some());
    let port_group = network.port_group(subjects);
    let terms = [
        Some(acls::subjects(direction, &port_group)),
        Some(peer_match),
        clause
            .ports
            .to_match(named_port.and_then(|group| group.port)),
    ];
    let identity = identity(network, ranked, direction, clause);
    let identity =
        (named_port.into_iter()).fold(identity, |it, group| it.with("named-port", group));
    let acl = acl(ranked, direction, &identity, &terms);
    plan.add_to(PortGroup::acls(port_group), acl);
    plan.needs.extend(acls::address_sets(network, peers));
}

fn identity(
    network: &Network,
    RankedRule { policy, index, .. }: RankedRule,
    direction: Direction,
    clause: &Clause,
) -> Identity {
    (network.identity(policy.kind.as_str(), &policy.key.name))
        .with("direction", direction.as_str())
        .with("gress-index", index)
        .with("port-policy-protocol", clause.ports.protocol_name())
        // With Go ovnkube's own ids it would rewrite these ACLs one policy at a time, and a deny at
        // its priority would rank below an allow that still had ours.
        .with("tier", format!("{:?}", policy.spec.tier))
}

/// The ACL that matches all of `terms`.
fn acl(
    RankedRule {
        policy,
        index,
        rank,
        rule,
    }: RankedRule,
    direction: Direction,
    identity: &Identity,
    terms: &[Option<String>],
) -> Acl {
    let logging = policy.spec.logging;
    let (action, severity) = match rule.action {
        Action::Allow => ("allow-related", logging.allow),
        Action::Deny => ("drop", logging.deny),
        Action::Pass => ("pass", logging.pass),
    };
    let acl = Acl {
        tier: match policy.spec.tier {
            Tier::Admin => TIER_ADMIN_POLICY,
            Tier::Baseline => TIER_BASELINE_POLICY,
        },
        priority: FIRST_ADMIN_RULE - rank as i64,
        action,
        ..acls::new(identity, direction, &joined(terms.iter().flatten(), " && "))
    };
    let name = format!(
        "{}:{}:{}:{index}",
        policy.kind.abbreviation(),
        policy.key,
        direction.as_str()
    );
    acls::logged(acl, &name, severity)
}
