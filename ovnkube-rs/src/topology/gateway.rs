//! A node's gateway router, with its links, routes and SNAT.

mod conditional_snat;
mod primary;

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use smol_str::{SmolStr, ToSmolStr, format_smolstr};

pub(crate) use self::conditional_snat::{
    has_host_join_addresses, host_join_address, is_host_join_address,
};
pub(super) use self::primary::add_network_rows;
use super::Inputs;
use super::node::gateway_mtu;
use super::parts::{port_addresses, router_port, switch_port};
use crate::config::GatewayMode;
use crate::ipam::NodeAllocation;
use crate::net::{Family, Mac, Masquerade, Subnet};
use crate::networks::NetworkRole;
use crate::objects::Node;
use crate::objects::annotations::{GatewayConfig, MASQUERADE_SUBNET};
use crate::ovn::names::{self, Link, PHYSICAL_NETWORK};
use crate::ovn::plan::Plan;
use crate::ovn::rows::{ID_TAG, Map, joined};
use crate::ovn::tables::{
    ControlPlaneProtection, LoadBalancerGroup, Nat, Route, Router, RouterPort, StaticMacBinding,
    Switch, SwitchPort,
};

/// After this many seconds OVN forgets a neighbour, so that one whose MAC changed is found again.
const NEIGHBOUR_LIFETIME: u32 = 300;

/// A local node that has all that its gateway router needs.
#[derive(Clone, Copy)]
pub(crate) struct Gateway<'a> {
    pub config: &'a GatewayConfig,
    inputs: Inputs<'a>,
    node: &'a Node,
    allocation: &'a NodeAllocation,
    chassis: &'a SmolStr,
    id: u32,
}

impl<'a> Gateway<'a> {
    pub fn of(inputs: Inputs<'a>, name: &str) -> Option<Self> {
        let (node, allocation) = inputs
            .local_node(name)
            .filter(|_| inputs.network.role != NetworkRole::Secondary)?;
        let gateway = Self {
            config: node.gateway_config()?,
            inputs,
            node,
            allocation,
            chassis: node.chassis_id()?,
            id: allocation.id()?,
        };
        gateway.addresses().next().is_some().then_some(gateway)
    }

    pub fn router(self) -> SmolStr {
        self.inputs.network.gateway_router(self.node.name())
    }

    /// Without an uplink, the router has an address of its own in the masquerade subnet.
    pub fn shares_host_address(self) -> bool {
        let masquerade = &self.inputs.config.network.masquerade;
        !self
            .addresses()
            .any(|it| masquerade[it.family()].contains(it.ip()))
    }

    /// The router's external address in each family that pods have.
    pub fn addresses(self) -> impl Iterator<Item = IpNetwork> + Clone {
        let in_family = move |family| match self.inputs.network.is_default() {
            true => (self.config.addresses.iter().copied()).find(|it| it.family() == family),
            false => Some(self.masquerade_address(family)),
        };
        self.inputs.network.families().filter_map(in_family)
    }

    /// The cluster router's next hop for egress from this node's pods. `None` means the host.
    pub fn egress_hop(self, family: Family) -> Option<IpAddr> {
        let routed = self.addresses().any(|address| address.family() == family);
        let is_used = self.config.mode == GatewayMode::Shared || !self.inputs.network.is_default();
        (routed && is_used).then(|| self.join_network(family).ip())
    }

    pub fn add_to(self, plan: &mut Plan) {
        self.add_router(plan);
        self.add_join_link(plan);
        self.add_external_switch(plan);
        for address in self.addresses() {
            self.add_routes_inward(plan, address.family());
            match self.inputs.network.is_default() {
                true => self.add_routes_outward(plan, address),
                false => self.add_route_to_host(plan, address.family()),
            }
            self.add_snat(plan, address.ip());
        }
        if self.inputs.ovn.has_conditional_nat() {
            self.add_conditional_snat(plan);
        }
    }

    /// The router's address on the join switch, with the prefix length.
    pub fn join_network(self, family: Family) -> IpNetwork {
        let join = self.inputs.network.ranges.join[family];
        join.with_address(join.host(self.id.into()))
    }

    fn add_router(self, plan: &mut Plan) {
        let ips = self.addresses().map(|address| address.ip());
        plan.add(Router {
            name: self.router(),
            enabled: None,
            options: Map::of("chassis", self.chassis)
                .with("lb_force_snat_ip", "router_ip")
                // With the host's conntrack zone, router and host never pick the same source port.
                .with_some("snat-ct-zone", self.shares_host_address().then_some(0))
                .with("always_learn_from_arp_request", false)
                // Otherwise each router gets flows for every other one on the join switch.
                .with("dynamic_neigh_routers", true)
                .with("mac_binding_age_threshold", NEIGHBOUR_LIFETIME),
            external_ids: (self.inputs.network.datapath_marks(&self.router()))
                .with("physical_ips", joined(ips.clone(), ","))
                .with_some("physical_ip", ips.min()),
        });
        let protection = ControlPlaneProtection::TABLE.key(names::CONTROL_PLANE_PROTECTION);
        plan.join(Router::copp(self.router()), protection);
        for group in [
            self.inputs.network.cluster_balancers(),
            self.inputs.network.router_balancers(),
        ] {
            plan.join(
                Router::load_balancer_group(self.router()),
                LoadBalancerGroup::TABLE.key(group),
            );
        }
    }

    /// Whether `gateway_mtu` is on the join port, not the external one. The userspace datapath
    /// corrupts the MTU in an ICMPv6 error whose NAT it has to undo. From a primary network, the host
    /// accepts no error that has a join address as its source.
    fn checks_size_after_nat(self) -> bool {
        self.inputs.ovn.translates_late_icmp_errors()
            && !self.config.userspace
            && self.inputs.network.is_default()
    }

    fn add_join_link(self, plan: &mut Plan) {
        let link = Link::join(&self.router());
        let networks = self
            .addresses()
            .map(|address| self.join_network(address.family()));
        // On this port, the pod MTU limits only the packets that go on to a pod.
        let mtu = gateway_mtu(self.inputs, self.node);
        let mtu = mtu.filter(|_| self.checks_size_after_nat());
        let port = RouterPort {
            options: Map::default().with_some("gateway_mtu", mtu),
            ..router_port(&link, networks.clone())
        };
        plan.add_to(Router::ports(self.router()), port);
        plan.add_to(
            Switch::ports(self.inputs.network.join_switch()),
            switch_port(&link),
        );

        if !self.inputs.ovn.buffered_packets_lose_nat() && self.inputs.network.is_default() {
            return;
        }
        // The cluster router's MAC is derived from its address. Pinning it spares packets the wait
        // for ARP or neighbour discovery, in which they would lose their NAT. It also keeps the
        // routers of many networks from overrunning the rate limit of those look-ups.
        let network = self.inputs.network;
        let mac = Mac::of_port(
            network
                .families()
                .map(|family| network.ranges.join[family].router_address()),
        );
        for (join, mac) in networks.zip(mac.iter().cycle()) {
            plan.add(pinned_neighbour(&link, join.router_address(), *mac));
        }
    }

    fn add_external_switch(self, plan: &mut Plan) {
        let network = self.inputs.network;
        let switch = network.external_switch(self.node.name());
        let link = Link::external(&self.router());
        let mac = match network.is_default() {
            true => self.config.mac.to_smolstr(),
            false => network.id.router_mac().to_smolstr(),
        };
        // An ICMP error that is raised here, before any NAT, quotes the packet as its sender knows it.
        let mtu = gateway_mtu(self.inputs, self.node);
        let mtu = mtu.filter(|_| !self.checks_size_after_nat());
        let router_end = RouterPort {
            mac: mac.clone(),
            options: Map::default().with_some("gateway_mtu", mtu),
            external_ids: Map::of("gateway-physical-ip", "yes"),
            ..router_port(&link, self.addresses())
        };
        let mut switch_end = switch_port(&link);
        switch_end.addresses = Some(mac);
        let localnet = if network.is_default() {
            // The value "router" would also announce the join addresses of the NAT rows on the uplink.
            let announced = port_addresses(self.config.mac, self.addresses().map(|it| it.ip()));
            switch_end.options = (switch_end.options)
                .with("nat-addresses", announced)
                .with("exclude-lb-vips-from-garp", true);
            SwitchPort {
                name: self.config.interface_id.clone(),
                r#type: "localnet",
                addresses: Some("unknown".into()),
                tag_request: self.config.vlan_id.map(i64::from),
                tag: self.config.vlan_id.map(i64::from),
                options: Map::of("network_name", PHYSICAL_NETWORK),
                ..SwitchPort::default()
            }
        } else {
            self.localnet_port_to_host()
        };
        plan.add(Switch {
            name: switch.clone(),
            external_ids: network.datapath_marks(&switch),
            ..Switch::default()
        });
        plan.add_to(Router::ports(self.router()), router_end);
        plan.add_to(Switch::ports(switch.clone()), switch_end);
        plan.add_to(Switch::ports(switch), localnet);
    }

    /// The routes between this router and the pods.
    fn add_routes_inward(self, plan: &mut Plan, family: Family) {
        let join = self.join_network(family);
        for range in self.inputs.network.pod_ranges(family) {
            add_route(
                plan,
                self.inputs,
                &self.router(),
                route(range, join.router_address()),
            );
        }
        // This outranks the `src-ip` routes, so a reply returns to the router that did the SNAT.
        add_route(
            plan,
            self.inputs,
            &self.inputs.network.cluster_router(),
            route(join.ip(), join.ip()),
        );
    }

    /// The routes from this router to its host and to the outside.
    fn add_routes_outward(self, plan: &mut Plan, address: IpNetwork) {
        let (network, family) = (&self.inputs.config.network, address.family());
        let link = Link::external(&self.router());
        let to_host = network.masquerade_address(family, Masquerade::NextHop);
        plan.add(pinned_neighbour(&link, to_host, Mac::derived_from(to_host)));

        let mut routes = vec![Route {
            external_ids: Map::of(MASQUERADE_SUBNET, ""),
            ..route(network.masquerade[family], to_host)
        }];
        // The host ignores ARP requests from its own address, which the router shares. So the
        // host's other on-link addresses get routes.
        let on_link = |ip: &&IpAddr| address.contains(**ip) && **ip != address.ip();
        let host_addresses = self.node.host_addresses.iter().flatten();
        routes.extend(
            host_addresses
                .filter(on_link)
                .collect::<BTreeSet<_>>()
                .into_iter()
                .map(|ip| route(ip, to_host)),
        );
        let next_hop = self
            .config
            .next_hops
            .iter()
            .find(|hop| Family::of(**hop) == family);
        routes.extend(next_hop.map(|hop| route(family.pick("0.0.0.0/0", "::/0"), *hop)));
        for route in routes {
            add_route(
                plan,
                self.inputs,
                &self.router(),
                Route {
                    output_port: Some(link.router_port.clone()),
                    ..route
                },
            );
        }
    }

    /// The `external_port_range` of its SNAT rows.
    pub fn snat_ports(self) -> SmolStr {
        let ports = &self.inputs.config.gateway.ephemeral_ports;
        format_smolstr!("{}-{}", ports.start(), ports.end())
    }

    fn add_snat(self, plan: &mut Plan, external_ip: IpAddr) {
        let (config, family) = (self.inputs.config, Family::of(external_ip));
        // Another node's pod can be rerouted here before this node has the SNAT to its egress address.
        // Left untranslated, its packet is dropped by the bridge, and does not leave as this node's.
        let pods = match config.features.egress_ip && self.inputs.network.is_default() {
            true => Vec::from_iter(self.allocation.subnet(family)),
            false => Vec::from_iter(self.inputs.network.pod_ranges(family)),
        };
        let pods = (pods.into_iter()).map(|range| (range.to_smolstr(), self.pod_snat_condition()));
        let own = self.join_network(family).ip().to_smolstr();
        for (source, r#match) in pods.chain([(own, SmolStr::default())]) {
            let snat = Nat {
                r#type: "snat",
                external_ip: external_ip.to_smolstr(),
                external_port_range: self.snat_ports(),
                external_ids: Map::tagged(
                    self.inputs
                        .network
                        .row_id("Snat", [self.router().as_str(), &source]),
                ),
                logical_ip: source,
                r#match,
                ..Nat::default()
            };
            plan.add_to(Router::nat(self.router()), snat);
        }
    }
}

fn route(prefix: impl ToSmolStr, next_hop: IpAddr) -> Route {
    Route {
        ip_prefix: prefix.to_smolstr(),
        nexthop: next_hop.to_smolstr(),
        ..Route::default()
    }
}

fn add_route(plan: &mut Plan, inputs: Inputs, router: &str, route: Route) {
    let id = inputs.network.row_id(
        "Route",
        [router, route.policy.unwrap_or("dst-ip"), &route.ip_prefix],
    );
    plan.add_to(
        Router::static_routes(router),
        Route {
            external_ids: route.external_ids.with(ID_TAG, id),
            ..route
        },
    );
}

fn pinned_neighbour(link: &Link, ip: IpAddr, mac: Mac) -> StaticMacBinding {
    StaticMacBinding {
        logical_port: link.router_port.clone(),
        ip: ip.to_smolstr(),
        mac: mac.to_smolstr(),
        override_dynamic_mac: true,
    }
}
