//! A policy's rules, as ACLs that allow.

use std::collections::{BTreeMap, BTreeSet};

use smol_str::{SmolStr, format_smolstr};

use super::acl::{self, Verdict};
use super::deny_group;
use super::form::{Form, Subjects, holder_name};
use crate::config::Config;
use crate::net::selector::Selector;
use crate::networks::Identity;
use crate::objects::ObjectKey;
use crate::objects::network_policy::{Direction, NetworkPolicy, Peer, PortName, Rule};
use crate::objects::warning::Warning;
use crate::ovn::group::Group;
use crate::ovn::plan::{Plan, Stage};
use crate::ovn::rows::joined;
use crate::ovn::tables::{AddressSet, PortGroup, Switch};
use crate::selections::{Cidrs, Role, Selection};
use crate::topology::Inputs;
use crate::topology::acls::{self, Ports};
use crate::topology::groups::{mac_set, subject_group_ids};

/// A part of a rule that OVN can match as one conjunction. It is one ACL or, with a named port, one
/// for each number, so that adding or deleting a pod never changes an ACL's match.
struct Clause {
    direction: Direction,
    rule: usize,
    peers: Peers,
    ports: Ports,
}

#[derive(Clone)]
enum Peers {
    Any,
    Selected(Vec<Selection>),
    Blocks(Cidrs),
}

/// Every selection that `policy` uses.
pub(super) fn selections(policy: &NetworkPolicy, form: Form, inputs: Inputs) -> Vec<Selection> {
    let isolated = Direction::ALL
        .into_iter()
        .filter(|&direction| policy.rules(direction).is_some());
    let mut selections = Vec::from_iter(isolated.map(|direction| {
        let (group, _) = deny_group(
            inputs.network,
            &form.isolation_scope(&policy.key),
            direction,
        );
        subjects(policy, Role::Guarded(group))
    }));
    let mut subject_ports = BTreeSet::new();
    for clause in clauses(policy, inputs.config) {
        if subject_ports.insert(clause.subject_port().cloned()) {
            selections.push(subjects_having(policy, form, clause.subject_port()));
        }
        if let Peers::Selected(peers) = clause.peers {
            selections.extend(peers);
        }
    }
    selections
}

pub(super) fn subjects(policy: &NetworkPolicy, role: Role) -> Selection {
    Selection::in_namespace(role, &policy.key.namespace, &policy.subjects)
}

fn subjects_having(policy: &NetworkPolicy, form: Form, port: Option<&PortName>) -> Selection {
    let subjects = subjects(policy, form.role());
    port.into_iter().fold(subjects, Selection::having)
}

fn clauses(policy: &NetworkPolicy, config: &Config) -> Vec<Clause> {
    let mut clauses = Vec::new();
    for direction in Direction::ALL {
        for (index, rule) in policy.rules(direction).into_iter().flatten().enumerate() {
            let peer_kinds = peers_of(rule, policy, config);
            for ports in Ports::of(rule.ports.as_deref()) {
                let mut add = |peers| {
                    clauses.push(Clause {
                        direction,
                        rule: index,
                        peers,
                        ports: ports.clone(),
                    })
                };
                for peers in peer_kinds.iter().cloned() {
                    match (&ports, direction) {
                        (Ports::Named(port), Direction::Egress) => {
                            for pods in peers.into_pods() {
                                add(Peers::Selected(vec![pods.having(port)]));
                            }
                        }
                        _ => add(peers),
                    }
                }
            }
        }
    }
    clauses
}

impl Peers {
    fn into_pods(self) -> Vec<Selection> {
        match self {
            Self::Any => vec![Selection::any_pod(None)],
            Self::Selected(selections) => selections,
            Self::Blocks(cidrs) => vec![Selection::any_pod(Some(cidrs))],
        }
    }
}

fn peers_of(rule: &Rule, policy: &NetworkPolicy, config: &Config) -> Vec<Peers> {
    let Some(peers) = &rule.peers else {
        return vec![Peers::Any];
    };
    let (mut selections, mut blocks) = (BTreeMap::new(), Vec::new());
    for peer in peers {
        match peer {
            Peer::Pods { namespaces, pods } => {
                let selection = Selection::peers(
                    &policy.key.namespace,
                    namespaces.as_ref(),
                    pods.as_ref(),
                    config,
                );
                selections.insert(selection.id(), selection);
            }
            Peer::Block(block) => blocks.push(block),
        }
    }
    let cidrs = Cidrs::of(blocks.into_iter());
    let selected =
        (!selections.is_empty()).then(|| Peers::Selected(selections.into_values().collect()));
    let blocks = (!cidrs.all().is_empty()).then_some(Peers::Blocks(cidrs));
    selected.into_iter().chain(blocks).collect()
}

/// `policy` is `None` if it is gone, or has no rows in this zone. `nodes` are those of its pods.
pub(super) fn plan<'a>(
    inputs: Inputs,
    policy: Option<(&NetworkPolicy, Form)>,
    nodes: impl Iterator<Item = &'a SmolStr>,
) -> Plan {
    let Some((policy, form)) = policy else {
        // The early stage removes its allow rules before its pods leave their deny group.
        return Plan::at(Stage::Foundation);
    };
    let mut plan = Plan::at(Stage::Policy);
    for problem in &policy.unreadable {
        let message = format!("{problem}; that part allows nothing");
        plan.warnings
            .push(Warning::about(policy, "InvalidNetworkPolicy", message));
    }
    let index = inputs.selections;
    let numbers = |direction, pods: Option<&Selector>, port: &PortName| {
        let destinations = match direction {
            Direction::Ingress => subjects_having(policy, form, Some(port)),
            Direction::Egress => {
                Selection::peers(&policy.key.namespace, None, pods, inputs.config).having(port)
            }
        };
        index.groups(&destinations).len()
    };
    if let Some(refusal) = policy.refusal(numbers) {
        plan.stage = Stage::Foundation;
        plan.warnings
            .push(Warning::about(policy, "NetworkPolicyTooLarge", refusal));
        return plan;
    }
    let by_address = form.subjects == Subjects::Addresses;
    let holder = by_address.then(|| holder_name(inputs.network, &policy.key));
    let mut subject_groups = BTreeMap::new();
    // Two peers of a rule can come to the same destinations of a named port.
    let mut seen = BTreeSet::new();
    for clause in clauses(policy, inputs.config) {
        let peer_groups = match (&clause.peers, &clause.ports, clause.direction) {
            (Peers::Selected(pods), Ports::Named(_), Direction::Egress) => {
                let groups = pods.iter().flat_map(|pods| index.groups(pods));
                let groups = groups.filter(|&group| seen.insert((clause.rule, group)));
                groups.map(|group| vec![group]).collect()
            }
            (Peers::Selected(pods), ..) => vec![pods.iter().map(|pods| pods.id().into()).collect()],
            _ => vec![Vec::new()],
        };
        let subject_groups = subject_groups
            .entry(clause.subject_port().cloned())
            .or_insert_with(|| index.groups(&subjects_having(policy, form, clause.subject_port())));
        for &subjects in subject_groups.iter() {
            for peers in &peer_groups {
                let holder = holder.as_ref();
                clause.add_acl(&mut plan, inputs, &policy.key, holder, subjects, peers);
            }
        }
    }
    if let Some(name) = holder.filter(|_| !plan.rows.is_empty()) {
        let acls = Vec::from_iter(plan.rows.iter().map(|acl| acl.key.clone()));
        for switch in nodes.map(|node| Switch::acls(inputs.network.node_switch(node))) {
            (acls.iter()).for_each(|acl| plan.join(switch.clone(), acl.clone()));
        }
        let identity = inputs.network.identity("PolicySubjects", &policy.key);
        let external_ids = subject_group_ids(inputs, &identity);
        plan.add(PortGroup { name, external_ids });
    }
    plan
}

impl Clause {
    /// The named port that its subjects must have.
    fn subject_port(&self) -> Option<&PortName> {
        match (&self.ports, self.direction) {
            (Ports::Named(port), Direction::Ingress) => Some(port),
            _ => None,
        }
    }

    /// With a `holder`, the subjects are matched by MAC.
    fn add_acl(
        &self,
        plan: &mut Plan,
        inputs: Inputs,
        policy: &ObjectKey,
        holder: Option<&SmolStr>,
        subjects: Group,
        peers: &[Group],
    ) {
        let destination = self.direction.pick(Some(&subjects), peers.first()).copied();
        let numbered = destination.filter(|group| group.port.is_some());
        let owner = format_smolstr!("{}:{}", policy.namespace, policy.name);
        let mut identity = self.identity(inputs, &owner, numbered);
        let ports = self.ports.to_match(numbered.and_then(|group| group.port));
        let (port_group, subjects) = match holder {
            None => {
                let group = inputs.network.port_group(subjects);
                let subjects = acls::subjects(self.direction, &group);
                (group, subjects)
            }
            Some(holder) => {
                // Go ovnkube must not take this ACL for its own, since it would never detach it.
                identity = identity.with("subjects", "addresses");
                let macs = mac_set(inputs.network, subjects);
                plan.needs.push(AddressSet::TABLE.key(macs.clone()));
                // OVN gives the holder an address set, which is empty. Naming it ends the ACL's effect
                // if Go ovnkube deletes the holder, though the switches would keep the row.
                let end = self.direction.pick("dst", "src");
                let subjects = format!("eth.{end} == {{${macs}, ${holder}_ip4}}");
                (holder.clone(), subjects)
            }
        };
        let terms = [Some(self.peer_match(inputs, peers)), ports, Some(subjects)];
        let r#match = joined(terms.iter().flatten(), " && ");
        let acl = acl::new(&identity, self.direction, Verdict::Allow, &r#match);
        let name = format!("NP:{owner}:{}:{}", self.direction.as_str(), self.rule);
        let namespace = inputs.cluster.namespace(&policy.namespace);
        let acl = acls::logged(
            acl,
            &name,
            namespace.and_then(|namespace| namespace.logging.allow),
        );
        plan.add_to(PortGroup::acls(port_group), acl);
        plan.needs.extend(acls::address_sets(inputs.network, peers));
    }

    fn identity(&self, inputs: Inputs, owner: &SmolStr, numbered: Option<Group>) -> Identity {
        let blocks = matches!(self.peers, Peers::Blocks(_));
        let identity = inputs
            .network
            .identity("NetworkPolicy", owner)
            .with("direction", self.direction.as_str())
            .with("gress-index", self.rule)
            .with("port-policy-protocol", self.ports.protocol_name())
            .with("ip-block-index", if blocks { -2 } else { -1 });
        numbered.into_iter().fold(identity, |identity, group| {
            identity.with("named-port", group)
        })
    }

    fn peer_match(&self, inputs: Inputs, groups: &[Group]) -> String {
        match &self.peers {
            Peers::Any => "ip".to_owned(),
            Peers::Selected(_) => acls::peers(inputs.network, self.direction, groups, &[]),
            Peers::Blocks(cidrs) => acls::peers(inputs.network, self.direction, &[], cidrs.all()),
        }
    }
}
