//! What differs for the gateway router of a primary user-defined network. In either gateway mode its
//! only neighbour is the host, which has no port on that network.

use ipnetwork::IpNetwork;
use smol_str::{SmolStr, format_smolstr};

use super::{Gateway, add_route, pinned_neighbour, route};
use crate::net::{Family, Subnet};
use crate::networks::{Identity, host_link};
use crate::objects::network_policy::Direction;
use crate::objects::{ExternalRoute, Namespace};
use crate::ovn::names::Link;
use crate::ovn::plan::Plan;
use crate::ovn::priorities::{
    FIREWALL_SERVICES_ALLOW, FORGED_SOURCE_DROP, SEGMENT_EGRESS, SEGMENT_TO_GATEWAYS,
    TIER_NETWORK_POLICY,
};
use crate::ovn::rows::{Map, joined};
use crate::ovn::tables::{Acl, PortGroup, Route, Router, RouterPolicy, SwitchPort};
use crate::topology::{Inputs, acls};

/// The rows that a primary network has once, for all its gateways.
pub(in crate::topology) fn add_network_rows(plan: &mut Plan, inputs: Inputs) {
    if inputs.config.features.egress_firewall {
        add_firewall_exemption(plan, inputs);
    }
    let (network, router) = (inputs.network, inputs.network.cluster_router());
    for family in network.families().filter(|_| network.segment().is_some()) {
        // Routing comes before policies. Nobody has this next hop, and each node's policy replaces it.
        let (join, ip) = (network.ranges.join[family], acls::ip(family));
        add_route(plan, inputs, &router, route(anywhere(family), join.host(0)));
        let policy = RouterPolicy {
            priority: SEGMENT_TO_GATEWAYS,
            r#match: format_smolstr!("{ip}.dst == {join}"),
            action: "allow",
            external_ids: Map::tagged(network.row_id("ToGateways", [ip])),
            ..RouterPolicy::default()
        };
        plan.add_to(Router::policies(router.clone()), policy);
    }
}

/// A firewall judges what leaves the cluster. A cluster IP that the network does not balance itself
/// passes it, since the host lets only the allowed default Services through.
fn add_firewall_exemption(plan: &mut Plan, inputs: Inputs) {
    let (network, ranges) = (inputs.network, &inputs.config.network.service_cidrs);
    let services = acls::peers(network, Direction::Egress, &[], ranges);
    if services.is_empty() {
        return;
    }
    let identity = network.identity("UDNEnabledService", "firewall");
    let acl = Acl {
        tier: TIER_NETWORK_POLICY,
        priority: FIREWALL_SERVICES_ALLOW,
        action: "allow",
        ..acls::new(&identity, Direction::Ingress, &services)
    };
    let group = network.cluster_port_group().hashed_name();
    plan.add_to(PortGroup::acls(group), acl);
}

impl<'a> Inputs<'a> {
    /// The namespaces whose primary network this is. The default network lists none.
    pub fn tenant_namespaces(self) -> impl Iterator<Item = &'a Namespace> {
        let names = self.members.into_iter().flat_map(|it| &it.namespaces);
        names.filter_map(move |name| self.cluster.namespace(name))
    }

    /// Whether an EgressIP, an EgressService or an external route concerns one of those namespaces.
    pub fn steers_tenant_egress(self) -> bool {
        let cluster = self.cluster;
        self.tenant_namespaces()
            .any(|Namespace { key, labels, .. }| {
                (cluster.egress_ips.iter()).any(|it| it.selects_namespace(labels))
                    || (cluster.egress_services.in_namespace(&key.name).next()).is_some()
                    || !ExternalRoute::of_namespace(&cluster.external_routes, labels).is_empty()
            })
    }
}

fn anywhere(family: Family) -> &'static str {
    family.pick("0.0.0.0/0", "::/0")
}

// A node's name is a DNS name and a network's is checked, so neither can end a string in a match.
impl Gateway<'_> {
    pub(super) fn masquerade_address(self, family: Family) -> IpNetwork {
        let masquerade = self.inputs.config.network.masquerade[family];
        self.inputs.network.id.router_address(masquerade).into()
    }

    pub(super) fn localnet_port_to_host(self) -> SwitchPort {
        let network = self.inputs.network;
        SwitchPort {
            name: network.id.localnet_port(self.node.name()),
            r#type: "localnet",
            addresses: Some("unknown".into()),
            options: Map::of("network_name", host_link::PHYSICAL_NETWORK),
            external_ids: network.port_marks(),
            ..SwitchPort::default()
        }
    }

    /// The next hop is pinned, so the link needs no ARP or neighbour discovery.
    pub(super) fn add_route_to_host(self, plan: &mut Plan, family: Family) {
        let (inputs, router, ip) = (self.inputs, self.router(), acls::ip(family));
        let link = Link::external(&router);
        let host = host_link::next_hop(inputs.config.network.masquerade[family]);
        plan.add(pinned_neighbour(&link, host, host_link::HOST_MAC));
        let default = Route {
            output_port: Some(link.router_port.clone()),
            ..route(anywhere(family), host)
        };
        add_route(plan, inputs, &router, default);

        // Policies trust these sources, and the host does not know the network's ranges.
        let own = (inputs.network.pod_ranges(family)).chain([inputs.network.ranges.join[family]]);
        let (port, own) = (link.router_port, joined(own, ", "));
        let policy = RouterPolicy {
            priority: FORGED_SOURCE_DROP,
            r#match: format_smolstr!("inport == \"{port}\" && {ip}.src == {{{own}}}"),
            action: "drop",
            external_ids: Map::tagged(inputs.network.row_id("ForgedSource", [router.as_str(), ip])),
            ..RouterPolicy::default()
        };
        plan.add_to(Router::policies(router), policy);

        if inputs.network.segment().is_some() {
            self.add_segment_reroute(plan, family, SEGMENT_EGRESS, ip.into());
        }
    }

    /// Marks what the router sends to the host, whose bridge acts on the mark. With `None` the packet
    /// is spared the marks of lower priorities.
    pub fn add_mark(
        self,
        plan: &mut Plan,
        identity: &Identity,
        (priority, mark): (i64, Option<u32>),
        condition: &str,
    ) {
        let port = Link::external(&self.router()).router_port;
        let policy = RouterPolicy {
            priority,
            r#match: format_smolstr!("outport == \"{port}\" && {condition}"),
            action: "allow",
            options: Map::default().with_some("pkt_mark", mark),
            external_ids: identity.external_ids(),
            ..RouterPolicy::default()
        };
        plan.add_to(Router::policies(self.router()), policy);
    }

    /// A match that holds only on this node's chassis.
    pub fn is_resident(self) -> String {
        let port = Link::join(&self.router()).switch_port;
        format!("is_chassis_resident(\"{port}\")")
    }

    /// On layer 2 an address does not show a pod's node. But the cluster router runs on the sender's
    /// chassis, so a policy can choose that one's gateway, with no row for each pod.
    pub fn add_segment_reroute(
        self,
        plan: &mut Plan,
        family: Family,
        priority: i64,
        condition: SmolStr,
    ) {
        let (network, router) = (self.inputs.network, self.router());
        let outport = Link::join(&network.cluster_router()).router_port;
        let is_resident = self.is_resident();
        let id = [router.as_str(), acls::ip(family), &priority.to_string()];
        let policy = RouterPolicy {
            priority,
            r#match: format_smolstr!("{condition} && outport == \"{outport}\" && {is_resident}"),
            action: "reroute",
            nexthops: vec![format_smolstr!("{}", self.join_network(family).ip())],
            options: Map::default(),
            external_ids: Map::tagged(network.row_id("NodeEgress", id)),
        };
        plan.add_to(Router::policies(network.cluster_router()), policy);
    }
}
