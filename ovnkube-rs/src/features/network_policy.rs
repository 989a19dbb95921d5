//! NetworkPolicy as ACLs.
//!
//! A namespace has a port group that drops, for each direction that is isolated. A policy has only
//! ACLs that allow, on the groups of shared selections. The deny group guards the selected pods, so a
//! port never exists without its isolation.

mod acl;
pub(crate) mod explain;
mod rules;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use foldhash::HashMap;
use smol_str::{SmolStr, format_smolstr};

use self::acl::Verdict;
use crate::model::{Feature, LocalNamespaces, Marks};
use crate::net::{Family, Masquerade, Subnet};
use crate::networks::{Identity, Network, NetworkRole, Subject, SubjectKind};
use crate::objects::cluster::{Cluster, ClusterDelta};
use crate::objects::network_policy::{Direction, Peer};
use crate::objects::store::Delta;
use crate::objects::warning::{ObjectRef, Warning};
use crate::objects::{Namespace, ObjectKey};
use crate::ovn::plan::{Plan, Stage};
use crate::ovn::tables::{PortGroup, Switch};
use crate::topology::parts::add_meter;
use crate::topology::{Inputs, acls};

static NETWORK_POLICY: SubjectKind = SubjectKind {
    label: "NetworkPolicy",
    object: |cluster, key| cluster.network_policies.get(key).map(ObjectRef::of),
};
/// It has no rows, only the warnings about its logging annotation.
static NAMESPACE: SubjectKind = SubjectKind {
    label: "Namespace",
    object: namespace_object,
};
static INGRESS_ISOLATION: SubjectKind = SubjectKind {
    label: "the ingress isolation of",
    object: namespace_object,
};
static EGRESS_ISOLATION: SubjectKind = SubjectKind {
    label: "the egress isolation of",
    object: namespace_object,
};

fn namespace_object(cluster: &Cluster, key: &ObjectKey) -> Option<ObjectRef> {
    cluster.namespaces.get(key).map(ObjectRef::of)
}

/// The kind of subject that owns a namespace's deny group.
fn isolation(direction: Direction) -> &'static SubjectKind {
    direction.pick(&INGRESS_ISOLATION, &EGRESS_ISOLATION)
}

fn deny_group(network: &Network, namespace: &str, direction: Direction) -> Identity {
    (network.identity("NetpolNamespace", namespace)).with("direction", direction.as_str())
}

#[derive(Debug, Default)]
pub(crate) struct NetworkPolicies {
    local_namespaces: LocalNamespaces,
    /// The names of the policies that isolate pods of a namespace in a direction. None is empty.
    isolating: HashMap<(SmolStr, Direction), BTreeSet<SmolStr>>,
}

impl Feature for NetworkPolicies {
    fn serves(_: &Network) -> bool {
        true
    }

    fn on_change(&mut self, delta: &ClusterDelta, inputs: Inputs, marks: &mut Marks) {
        match delta {
            ClusterDelta::NetworkPolicy(Delta { key, .. })
            | ClusterDelta::MultiNetworkPolicy(Delta { key, .. })
                if self
                    .local_namespaces
                    .has_pods(&key.namespace, inputs.config) =>
            {
                self.update_policy(key, inputs, marks);
            }
            ClusterDelta::Namespace(delta) => mark_namespace_changed(delta, inputs, marks),
            _ => {}
        }
    }

    fn on_allocated(&mut self, inputs: Inputs, marks: &mut Marks) {
        for namespace in self.local_namespaces.update(marks, inputs) {
            for policy in inputs.policies_in(&namespace) {
                self.update_policy(&policy.key, inputs, marks);
            }
        }
    }

    fn plan(&self, subject: &Subject, inputs: Inputs, plan: &mut Plan) {
        match subject {
            Subject::Network => add_network_rows(plan, inputs),
            Subject::Node(name) => add_node_rows(plan, inputs, name),
            Subject::Feature(kind, key) if **kind == NETWORK_POLICY => {
                let policy = inputs.policy(key);
                *plan = rules::plan(inputs, policy.filter(|_| self.has_rows(key, inputs)));
                if inputs.network.role == NetworkRole::Secondary {
                    address_to_multi_network_policy(plan, inputs, key);
                }
            }
            Subject::Feature(kind, key) if **kind == NAMESPACE && inputs.network.is_default() => {
                *plan = plan_namespace(inputs, &key.name);
            }
            Subject::Feature(kind, key) => {
                for direction in Direction::ALL {
                    if *kind == isolation(direction)
                        && self.isolating.contains_key(&(key.name.clone(), direction))
                    {
                        *plan = plan_isolation(inputs, &key.name, direction);
                    }
                }
            }
            _ => {}
        }
    }
}

impl NetworkPolicies {
    fn has_rows(&self, policy: &ObjectKey, inputs: Inputs) -> bool {
        (self.local_namespaces).covers(&policy.namespace, inputs)
    }

    /// Records what the policy selects and isolates now, which is nothing if it has no rows here.
    fn update_policy(&mut self, key: &ObjectKey, inputs: Inputs, marks: &mut Marks) {
        let policy = inputs.policy(key);
        let policy = policy.filter(|_| self.has_rows(key, inputs));
        for direction in Direction::ALL {
            let place = (key.namespace.clone(), direction);
            let mut names = self.isolating.remove(&place).unwrap_or_default();
            let was_empty = names.is_empty();
            match policy.and_then(|policy| policy.rules(direction)) {
                Some(_) => names.insert(key.name.clone()),
                None => names.remove(&key.name),
            };
            if names.is_empty() != was_empty {
                let namespace = ObjectKey::cluster_scoped(key.namespace.clone());
                marks.stale.insert(isolation(direction).subject(namespace));
            }
            if !names.is_empty() {
                self.isolating.insert(place, names);
            }
        }
        let selections = policy.map(|policy| rules::selections(policy, inputs));
        marks.declare(
            NETWORK_POLICY.subject(key.clone()),
            selections.unwrap_or_default(),
        );
    }
}

/// Every ACL of a namespace carries the namespace's logging settings.
fn mark_namespace_changed(
    Delta { key, old }: &Delta<Namespace>,
    inputs: Inputs,
    marks: &mut Marks,
) {
    let versions = [old.as_deref(), inputs.cluster.namespaces.get(key)];
    let [before, after] = versions.map(|it| it.map(|it| it.logging).unwrap_or_default());
    if before != after {
        let policies = inputs.policies_in(&key.name);
        (marks.stale).extend(policies.map(|policy| NETWORK_POLICY.subject(policy.key.clone())));
        (marks.stale).extend(Direction::ALL.map(|it| isolation(it).subject(key.clone())));
    }
    marks.stale.insert(NAMESPACE.subject(key.clone()));
}

/// Gives a plan's warnings to the MultiNetworkPolicy `key`, and adds the one that only it can have.
fn address_to_multi_network_policy(plan: &mut Plan, inputs: Inputs, key: &ObjectKey) {
    let Some((object, policy)) =
        (inputs.cluster.multi_network_policies.get(key)).zip(inputs.policy(key))
    else {
        return;
    };
    let rules = Direction::ALL
        .into_iter()
        .filter_map(|it| policy.rules(it))
        .flatten();
    let mut peers = rules.flat_map(|rule| rule.peers.iter().flatten());
    if !inputs.network.manages_addresses() && peers.any(|it| matches!(it, Peer::Pods { .. })) {
        let message = format!(
            "the network {} has no subnets, so a selector matches only pods that ask for their addresses; use an ipBlock",
            inputs.network.name
        );
        plan.warnings
            .push(Warning::about(object, "InvalidNetworkPolicy", message));
    }
    for warning in &mut plan.warnings {
        warning.subject = ObjectRef::of(object);
    }
}

/// Allows what no policy can forbid: a pod's call to itself through a Service, ARP and NDP.
fn add_network_rows(plan: &mut Plan, inputs: Inputs) {
    let network = &inputs.config.network;
    if inputs.network.is_default() {
        let rate = inputs.config.policy.acl_logging_rate_limit;
        add_meter(plan, inputs.network, acls::METER, rate);
    }
    let group = inputs.network.cluster_port_group().hashed_name();
    let hairpin = acls::either(inputs.network.families().map(|family| {
        let source = network.masquerade_address(family, Masquerade::Hairpin);
        format!("{}.src == {source}", acls::ip(family))
    }));
    for direction in Direction::ALL {
        for (name, verdict, r#match) in [
            ("allow-hairpinning", Verdict::Allow, hairpin.as_str()),
            ("allow-neighbors", Verdict::AllowPacket, "arp || nd"),
        ] {
            // A secondary network has no Services, and anyone on a localnet could use that source.
            if r#match == hairpin && inputs.network.role == NetworkRole::Secondary {
                continue;
            }
            let identity = inputs
                .network
                .identity("NetpolDefault", name)
                .with("direction", direction.as_str());
            let acl = acl::new(&identity, direction, verdict, r#match);
            plan.add_to(PortGroup::acls(group.clone()), acl);
        }
    }
}

/// A node may always reach its own pods, as the kubelet's probes must.
fn add_node_rows(plan: &mut Plan, inputs: Inputs, node: &SmolStr) {
    let Some((_, allocation)) = inputs
        .local_node(node)
        .filter(|_| inputs.network.is_default())
    else {
        return;
    };
    for address in allocation.subnets().map(Subnet::management_address) {
        let identity = inputs
            .network
            .identity("NetpolNode", node)
            .with("ip", address);
        let r#match = format!("{}.src=={address}", acls::ip(Family::of(address)));
        let acl = acl::new(&identity, Direction::Ingress, Verdict::Allow, &r#match);
        plan.add_to(Switch::acls(inputs.network.node_switch(node)), acl);
    }
}

fn plan_namespace(inputs: Inputs, name: &str) -> Plan {
    let mut plan = Plan::default();
    if let Some(namespace) = inputs.cluster.namespace(name) {
        let warning = |error| Warning::about(namespace, "MalformedAnnotation", error);
        plan.warnings
            .extend(namespace.malformed.iter().map(warning));
    }
    plan
}

fn plan_isolation(inputs: Inputs, namespace: &SmolStr, direction: Direction) -> Plan {
    let mut plan = Plan::at(Stage::Foundation);
    let identity = deny_group(inputs.network, namespace, direction);
    let group = identity.hashed_name();
    plan.add(PortGroup {
        name: group.clone(),
        external_ids: identity.external_ids(),
    });
    let identity = identity.with("type", "defaultDeny");
    let acl = acl::new(
        &identity,
        direction,
        Verdict::Drop,
        &acls::subjects(direction, &group),
    );
    let name = format_smolstr!("NP:{namespace}:{}", direction.as_str());
    let severity = inputs
        .cluster
        .namespace(namespace)
        .and_then(|namespace| namespace.logging.deny);
    plan.add_to(PortGroup::acls(group), acls::logged(acl, &name, severity));
    plan
}
