//! The load balancers of a Service on a primary user-defined network.
//!
//! A gateway router there gets only what its host has translated: to the network's node port address,
//! or to the cluster IP if the port has no node port.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use smol_str::{SmolStr, format_smolstr};

use super::balancer::{Balancer, Vip};
use crate::net::{Family, Protocol};
use crate::objects::{Backends, EndpointSlice, Node, Service, ServicePort};
use crate::ovn::rows::{SetKey, joined};
use crate::ovn::tables::{LoadBalancerGroup, Router, Switch};
use crate::topology::Inputs;
use crate::topology::gateway::Gateway;

/// By scope, which is the last part of a load balancer's name.
pub(super) fn balancers(
    inputs: Inputs,
    service: &Service,
    slices: &[&EndpointSlice],
    protocol: Protocol,
) -> BTreeMap<SmolStr, Balancer> {
    let mut layout = PrimaryLayout {
        inputs,
        service,
        balancers: BTreeMap::new(),
    };
    for port in service.ports.iter().filter(|it| it.protocol == protocol) {
        for &ip in &service.cluster_ips {
            if inputs.network.families().any(|it| it == Family::of(ip)) {
                let backends = Backends::new(slices.iter().copied(), port, Family::of(ip));
                layout.add_port(port, SocketAddr::new(ip, port.port), &backends);
            }
        }
    }
    layout.balancers
}

/// Whether a Service with session affinity has a node on the userspace datapath.
pub(super) fn has_userspace_node(inputs: Inputs, service: &Service) -> bool {
    let mut configs = inputs.local_nodes().filter_map(Node::gateway_config);
    service.affinity_seconds.is_some() && configs.any(|it| it.userspace)
}

/// Which backends a node uses.
#[derive(Clone, Copy, PartialEq)]
enum Choice {
    /// Those that the hints name for it, or all.
    Near,
    Own,
    /// Its own, which see the client's address.
    OwnWithoutSnat,
}

struct PrimaryLayout<'a> {
    inputs: Inputs<'a>,
    service: &'a Service,
    balancers: BTreeMap<SmolStr, Balancer>,
}

impl PrimaryLayout<'_> {
    fn add_port(&mut self, port: &ServicePort, cluster_ip: SocketAddr, backends: &Backends) {
        let (inputs, service, family) = (self.inputs, self.service, Family::of(cluster_ip.ip()));
        let outer = inputs.claims.outer_ips(service, port, inputs.config);
        let outer = Vec::from_iter(outer.filter(|ip| Family::of(*ip) == family));
        for &ip in &outer {
            self.add_to_all_switches(SocketAddr::new(ip, port.port), backends);
        }

        // A switch that several nodes share cannot prefer one node's backends. So it ignores hints,
        // and leaves a Service that must stay on the node to the node's router.
        let shares_switch =
            inputs.network.segment().is_some() && inputs.local_nodes().nth(1).is_some();
        match (service.internal_local, shares_switch) {
            (true, true) => {}
            (true, false) => self.add_to_each_switch(cluster_ip, backends, Choice::Own),
            (false, false) if backends.are_hinted() => {
                self.add_to_each_switch(cluster_ip, backends, Choice::Near);
            }
            (false, _) => self.add_to_all_switches(cluster_ip, backends),
        }

        let for_outside = match service.external_local {
            true => Choice::OwnWithoutSnat,
            false => Choice::Near,
        };
        if let Some(number) = port.node_port {
            let masquerade = inputs.config.network.masquerade[family];
            let vip = SocketAddr::new(inputs.network.id.node_port_address(masquerade), number);
            self.add_to_routers(vip, backends, for_outside);
        }
        if service.internal_local && shares_switch {
            self.add_to_routers(cluster_ip, backends, Choice::Own);
        } else if port.node_port.is_none() && !outer.is_empty() {
            self.add_to_routers(cluster_ip, backends, for_outside);
        } else if port.node_port.is_some() && service.external_local {
            // For the host and other networks' pods, which the policy does not bind.
            self.add_to_routers(cluster_ip, backends, Choice::Near);
        }
    }

    fn add_to_all_switches(&mut self, vip: SocketAddr, backends: &Backends) {
        let group = LoadBalancerGroup::load_balancer(self.inputs.network.switch_balancers());
        let row = self.row("cluster".into(), group);
        insert(row, vip, &backends.anywhere());
    }

    fn add_to_each_switch(&mut self, vip: SocketAddr, backends: &Backends, choice: Choice) {
        let inputs = self.inputs;
        for node in inputs.local_nodes() {
            let switch = Switch::load_balancer(inputs.network.node_switch(node.name()));
            let row = self.row(format_smolstr!("node_switch_{}", node.name()), switch);
            insert(row, vip, &chosen(backends, node, choice));
        }
    }

    fn add_to_routers(&mut self, vip: SocketAddr, backends: &Backends, choice: Choice) {
        let inputs = self.inputs;
        if choice == Choice::Near && !backends.are_hinted() {
            let group = LoadBalancerGroup::load_balancer(inputs.network.router_balancers());
            return self.add_to_router("cluster_router", group, vip, &backends.anywhere(), false);
        }
        for node in inputs.local_nodes() {
            let Some(gateway) = Gateway::of(inputs, node.name()) else {
                continue;
            };
            let (chosen, name) = (chosen(backends, node, choice), node.name());
            // A backend that is no pod is reached through the host, which needs the router's source.
            let keeps_client_address = choice == Choice::OwnWithoutSnat
                && !chosen.is_empty()
                && (chosen.iter()).all(|it| inputs.network.is_pod_address(it.ip()));
            let scope = match keeps_client_address {
                true => format_smolstr!("node_local_router_{name}"),
                false => format_smolstr!("node_router_{name}"),
            };
            let router = Router::load_balancer(gateway.router());
            self.add_to_router(&scope, router, vip, &chosen, keeps_client_address);
        }
    }

    /// The VIPs without backends have a row of their own, since those skip SNAT.
    fn add_to_router(
        &mut self,
        scope: &str,
        holder: SetKey,
        vip: SocketAddr,
        backends: &BTreeSet<SocketAddr>,
        keeps_client_address: bool,
    ) {
        let suffix = if backends.is_empty() { "_empty" } else { "" };
        let row = self.row(format_smolstr!("{scope}{suffix}"), holder);
        (row.on_routers, row.keeps_client_address) = (true, keeps_client_address);
        insert(row, vip, backends);
    }

    fn row(&mut self, scope: SmolStr, holder: SetKey) -> &mut Balancer {
        self.balancers.entry(scope).or_insert_with(|| Balancer {
            attached_to: vec![holder],
            ..Balancer::default()
        })
    }
}

fn chosen(backends: &Backends, node: &Node, choice: Choice) -> BTreeSet<SocketAddr> {
    match choice {
        Choice::Near => backends.near(node.name(), node.topology_zone.as_deref()),
        Choice::Own | Choice::OwnWithoutSnat => backends.on(node.name()),
    }
}

fn insert(row: &mut Balancer, vip: SocketAddr, backends: &BTreeSet<SocketAddr>) {
    row.vips
        .insert(Vip::Fixed(vip), joined(backends, ",").into());
}
