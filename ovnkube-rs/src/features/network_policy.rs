//! NetworkPolicy as ACLs.
//!
//! A namespace has a group that drops, for each direction that is isolated. A selector has a group or
//! an address set that all policies share. A policy has only ACLs that allow. A pod's own plan says
//! which of these it is in, so its port never exists without its isolation. What a group stands for
//! never changes, so an edit cannot lend one policy's rules to another's pods.

mod acl;
mod blocks;
mod catalog;
mod index;
mod presence;
mod rules;
mod selection;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use smol_str::{SmolStr, ToSmolStr, format_smolstr};

use self::acl::{Identity, Verdict};
pub(crate) use self::index::PolicyIndex;
pub(crate) use self::rules::plan as plan_rules;
pub(crate) use self::selection::Group;
use self::selection::Role;
use crate::net::{Family, Masquerade, Subnet};
use crate::objects::Pod;
use crate::objects::network_policy::Direction;
use crate::objects::warning::Warning;
use crate::ovn::plan::{Plan, Stage};
use crate::ovn::rows::{RowKey, SetKey};
use crate::ovn::tables::{AddressSet, PortGroup, Switch};
use crate::topology::Inputs;
use crate::topology::cluster::add_meter;

/// Holds every management port, which puts its ACLs on every node's switch.
fn cluster_group() -> Identity {
    Identity::new("Cluster", "clusterPortGroup")
}

/// The ACLs of every node switch.
pub(crate) fn cluster_acls() -> SetKey {
    PortGroup::acls(cluster_group().hashed_name())
}

fn deny_group(namespace: &str, direction: Direction) -> Identity {
    Identity::new("NetpolNamespace", namespace).with("direction", direction.as_str())
}

/// What no policy can forbid: a pod's call to itself through a Service, and finding neighbours.
pub(crate) fn add_cluster_rows(plan: &mut Plan, inputs: Inputs) {
    let network = &inputs.config.network;
    add_meter(
        plan,
        acl::METER,
        inputs.config.policy.acl_logging_rate_limit,
    );
    let group = cluster_group().hashed_name();
    plan.add(PortGroup {
        name: group.clone(),
        external_ids: cluster_group().external_ids(),
    });
    let hairpin = acl::either(network.families().map(|family| {
        let source = network.masquerade_address(family, Masquerade::Hairpin);
        format!("{}.src == {source}", acl::ip(family))
    }));
    for direction in Direction::ALL {
        for (name, verdict, r#match) in [
            ("allow-hairpinning", Verdict::Allow, hairpin.as_str()),
            ("allow-neighbors", Verdict::AllowPacket, "arp || nd"),
        ] {
            let identity =
                Identity::new("NetpolDefault", name).with("direction", direction.as_str());
            let acl = acl::new(&identity, direction, verdict, r#match);
            plan.add_to(PortGroup::acls(group.clone()), acl);
        }
    }
}

/// A node may always reach its own pods, as the kubelet's probes must.
pub(crate) fn add_node_rows(
    plan: &mut Plan,
    node: &SmolStr,
    port: RowKey,
    addresses: impl Iterator<Item = IpAddr>,
) {
    plan.join(PortGroup::ports(cluster_group().hashed_name()), port);
    for address in addresses {
        let identity = Identity::new("NetpolNode", node).with("ip", address);
        let r#match = format!("{}.src=={address}", acl::ip(Family::of(address)));
        let acl = acl::new(&identity, Direction::Ingress, Verdict::Allow, &r#match);
        plan.add_to(Switch::acls(node.clone()), acl);
    }
}

/// A pod in another zone has no `port` here, and is only ever a peer.
pub(crate) fn add_memberships(plan: &mut Plan, inputs: Inputs, pod: &Pod, port: Option<RowKey>) {
    let ips = inputs.pod_ips(pod);
    if ips.is_empty() {
        return;
    }
    let mut groups = Vec::new();
    for (selection, group) in inputs.index.policies.groups_of(pod, inputs.cluster) {
        match selection.role {
            Role::Isolated(direction) => {
                groups.push(deny_group(&pod.key.namespace, direction).hashed_name())
            }
            Role::Subject => groups.push(group.port_group()),
            Role::Peer => {
                let admitted = ips.iter().copied().filter(|&ip| selection.admits(ip));
                join_address_sets(plan, inputs, group, admitted);
            }
        }
    }
    groups.sort_unstable();
    groups.dedup();
    if let Some(port) = port {
        for group in groups {
            plan.join(PortGroup::ports(group), port.clone());
        }
    }
}

fn join_address_sets(
    plan: &mut Plan,
    inputs: Inputs,
    group: Group,
    addresses: impl Iterator<Item = IpAddr>,
) {
    for address in addresses {
        let family = Family::of(address);
        if inputs.config.network.families().any(|used| used == family) {
            plan.join(
                AddressSet::addresses(group.address_set(family)),
                address.to_smolstr(),
            );
        }
    }
}

/// The addresses that a host's traffic has when it meets a policy: those of its management port and
/// of its gateway router.
pub(crate) fn host_sources(inputs: Inputs, node: &str) -> Vec<IpAddr> {
    let Some(allocation) = inputs.nodes.get(node) else {
        return Vec::new();
    };
    let of_subnet = |subnet: ipnetwork::IpNetwork| {
        let join = inputs.config.network.join[subnet.family()];
        let router = allocation.id().map(|id| join.host(id.into()));
        router.into_iter().chain([subnet.management_address()])
    };
    allocation.subnets().flat_map(of_subnet).collect()
}

/// A node as a member of `--host-network-namespace`.
pub(crate) fn plan_host(inputs: Inputs, node: &str) -> Plan {
    let mut plan = Plan::at(Stage::Pod);
    let sources = host_sources(inputs, node);
    for group in inputs
        .index
        .policies
        .groups_of_hosts(inputs.config, inputs.cluster)
    {
        join_address_sets(&mut plan, inputs, group, sources.iter().copied());
    }
    plan
}

pub(crate) fn plan_namespace(inputs: Inputs, name: &str) -> Plan {
    let mut plan = Plan::default();
    if let Some(namespace) = inputs.cluster.namespace(name) {
        let warning = |error| Warning::about(namespace, "MalformedAnnotation", error);
        plan.warnings
            .extend(namespace.malformed.iter().map(warning));
    }
    plan
}

pub(crate) fn plan_isolation(inputs: Inputs, namespace: &SmolStr, direction: Direction) -> Plan {
    if !inputs.index.policies.isolates(namespace, direction) {
        return Plan::default();
    }
    let mut plan = Plan::at(Stage::Foundation);
    let identity = deny_group(namespace, direction);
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
        &acl::subjects(direction, &group),
    );
    let name = format_smolstr!("NP:{namespace}:{}", direction.as_str());
    let severity = inputs
        .cluster
        .namespace(namespace)
        .and_then(|namespace| namespace.logging.deny);
    plan.add_to(PortGroup::acls(group), acl::logged(acl, &name, severity));
    plan
}

/// Only the rows. Their members come from the pods.
pub(crate) fn plan_group(inputs: Inputs, group: Group) -> Plan {
    let Some(selection) = inputs.index.policies.selection_behind(group) else {
        return Plan::default();
    };
    let mut plan = Plan::at(Stage::Foundation);
    let identity = |kind| {
        let identity = Identity::new(kind, selection);
        group
            .port
            .into_iter()
            .fold(identity, |identity, port| identity.with("port", port))
    };
    match selection.role {
        Role::Isolated(_) => {}
        Role::Subject => {
            plan.add(PortGroup {
                name: group.port_group(),
                external_ids: identity("PolicySubjects").external_ids(),
            });
        }
        Role::Peer => {
            for family in inputs.config.network.families() {
                let identity = identity("PolicyPeers").with("ip-family", family.pick("v4", "v6"));
                plan.add(AddressSet {
                    name: group.address_set(family),
                    external_ids: identity.external_ids(),
                });
            }
        }
    }
    plan
}
