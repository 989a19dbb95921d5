//! A firewall's rules, as ACLs on the port group of its namespace's pods.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnetwork::IpNetwork;

use crate::net::Family;
use crate::net::selector::Selector;
use crate::networks::{Identity, Network};
use crate::objects::egress_firewall::{Destination, EgressFirewall, Rule};
use crate::objects::network_policy::{Direction, IpBlock};
use crate::ovn::group::Group;
use crate::ovn::plan::Plan;
use crate::ovn::priorities::{FIRST_FIREWALL_RULE, TIER_NETWORK_POLICY};
use crate::ovn::rows::joined;
use crate::ovn::tables::{Acl, PortGroup};
use crate::selections::{Cidrs, Role, Selection};
use crate::topology::Inputs;
use crate::topology::acls::{self, Ports};

const MULTICAST: [(IpAddr, u8); 2] = [
    (IpAddr::V4(Ipv4Addr::new(224, 0, 0, 0)), 4),
    (IpAddr::V6(Ipv6Addr::new(0xff00, 0, 0, 0, 0, 0, 0, 0)), 8),
];
const ON_LINK: [(IpAddr, u8); 2] = [
    (IpAddr::V4(Ipv4Addr::BROADCAST), 32),
    (IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)), 10),
];

pub(super) fn port_group(network: &Network, namespace: &str) -> Identity {
    network.identity("EgressFirewall", namespace)
}

/// The destinations that no rule covers. The ACLs share a pipeline with ingress policies and outrank
/// them, so a rule that allows must match no packet that can be delivered to a pod.
pub(super) fn exempt_ranges(network: &Network, allows: bool) -> Vec<IpNetwork> {
    let special = MULTICAST
        .into_iter()
        .chain(ON_LINK.into_iter().filter(|_| allows));
    let special = special.filter_map(|(address, prefix)| IpNetwork::new(address, prefix).ok());
    let pods = Family::ALL
        .into_iter()
        .flat_map(|family| network.pod_ranges(family));
    pods.chain(special).collect()
}

pub(super) fn selections(firewall: &EgressFirewall, network: &Network) -> Vec<Selection> {
    let namespace = &firewall.key.namespace;
    let role = Role::Guarded(port_group(network, namespace).hashed_name());
    let nodes = firewall
        .spec
        .rules
        .iter()
        .filter_map(|rule| match &rule.to {
            Destination::Nodes(selector) => Some(Selection::nodes(selector)),
            _ => None,
        });
    nodes
        .chain([Selection::in_namespace(
            role,
            namespace,
            &Selector::default(),
        )])
        .collect()
}

pub(super) fn add_rows(plan: &mut Plan, inputs: Inputs, firewall: &EgressFirewall) {
    let (network, namespace) = (inputs.network, &firewall.key.namespace);
    let identity = port_group(network, namespace);
    let group = identity.hashed_name();
    plan.add(PortGroup {
        name: group.clone(),
        external_ids: identity.external_ids(),
    });
    let logging = (inputs.cluster.namespace(namespace))
        .map(|it| it.logging)
        .unwrap_or_default();
    for (index, rule) in firewall.spec.rules.iter().enumerate() {
        let destinations = destination_match(plan, network, rule);
        if destinations.is_empty() {
            continue;
        }
        let ports = Ports::of(rule.ports.as_deref());
        let ports = ports
            .iter()
            .filter_map(|it| Some(format!("({})", it.to_match(None)?)));
        let terms = [
            acls::subjects(Direction::Egress, &group),
            destinations,
            acls::either(ports),
        ];
        let r#match = joined(terms.iter().filter(|it| !it.is_empty()), " && ");
        let (action, severity) = match rule.allows {
            true => ("allow-related", logging.allow),
            false => ("drop", logging.deny),
        };
        let acl = Acl {
            tier: TIER_NETWORK_POLICY,
            priority: FIRST_FIREWALL_RULE - index as i64,
            action,
            ..acls::new(
                &identity.clone().with("rule-index", index),
                Direction::Ingress,
                &r#match,
            )
        };
        let acl = acls::logged(acl, &format!("EF:{namespace}:{index}"), severity);
        plan.add_to(PortGroup::acls(group.clone()), acl);
    }
}

/// Empty if the rule matches nothing.
fn destination_match(plan: &mut Plan, network: &Network, rule: &Rule) -> String {
    let cidrs = match &rule.to {
        Destination::Nodes(selector) => {
            let nodes = [Group::from(Selection::nodes(selector).id())];
            plan.needs.extend(acls::address_sets(network, &nodes));
            return acls::peers(network, Direction::Egress, &nodes, &[]);
        }
        Destination::Network(cidr) => vec![*cidr],
        Destination::Nothing | Destination::DomainName(_) => Vec::new(),
        Destination::Everything => {
            let whole = |family: Family| IpNetwork::new(family.address(0), 0).ok();
            Family::ALL.into_iter().filter_map(whole).collect()
        }
    };
    let except = exempt_ranges(network, rule.allows);
    let blocks = Vec::from_iter(cidrs.into_iter().map(|cidr| IpBlock {
        cidr,
        except: except.clone(),
    }));
    acls::peers(
        network,
        Direction::Egress,
        &[],
        Cidrs::of(blocks.iter()).all(),
    )
}
