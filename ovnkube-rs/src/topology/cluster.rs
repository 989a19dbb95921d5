//! The rows that a network has once.

use smol_str::format_smolstr;

use super::parts::{add_meter, router_network, router_port, switch_port};
use super::{Inputs, gateway, segment, unsupported, zones};
use crate::networks::NetworkRole;
use crate::ovn::names::{self, Link};
use crate::ovn::plan::{Plan, Stage};
use crate::ovn::rows::Map;
use crate::ovn::tables::{ControlPlaneProtection, LoadBalancerGroup, PortGroup, Router, Switch};

/// The kinds of packet that ovn-controller answers in user space, and could be flooded with.
const PROTECTED_PROTOCOLS: [&str; 9] = [
    "arp",
    "arp-resolve",
    "bfd",
    "event-elb",
    "icmp4-error",
    "icmp6-error",
    "reject",
    "svc-monitor",
    "tcp-reset",
];
const PROTECTED_PACKETS_A_SECOND: u32 = 25;

pub(super) fn plan(inputs: Inputs) -> Plan {
    let network = inputs.network;
    let mut plan = Plan::at(Stage::Foundation);
    if network.is_default() {
        (plan.warnings).extend(unsupported::namespace_warnings(inputs));
        add_protection(&mut plan, inputs);
        zones::add_zone_name(&mut plan, inputs);
    }
    let has_gateways = network.role != NetworkRole::Secondary;
    if has_gateways {
        for name in [
            network.cluster_balancers(),
            network.switch_balancers(),
            network.router_balancers(),
        ] {
            plan.add(LoadBalancerGroup { name });
        }
    }
    let has_router = has_gateways || network.segment().is_none();
    if has_router {
        add_router(&mut plan, inputs);
    }
    if has_gateways {
        add_join_switch(&mut plan, inputs);
    }
    if has_router {
        zones::add_transit_switch(&mut plan, inputs);
    }
    if let Some(segment) = network.segment() {
        segment::add_switch(&mut plan, inputs, segment);
    }
    let group = network.cluster_port_group();
    plan.add(PortGroup {
        name: group.hashed_name(),
        external_ids: group.external_ids(),
    });
    if network.role == NetworkRole::Primary {
        gateway::add_network_rows(&mut plan, inputs);
    }
    plan
}

/// The routers of all networks share these limits.
fn add_protection(plan: &mut Plan, Inputs { network, .. }: Inputs) {
    let meters =
        PROTECTED_PROTOCOLS.map(|protocol| (protocol, format_smolstr!("{protocol}-rate-limiter")));
    for (_, meter) in &meters {
        add_meter(plan, network, meter, PROTECTED_PACKETS_A_SECOND);
    }
    plan.add(ControlPlaneProtection {
        name: names::CONTROL_PLANE_PROTECTION.into(),
        meters: meters.into_iter().collect(),
    });
}

fn add_router(plan: &mut Plan, inputs: Inputs) {
    let name = inputs.network.cluster_router();
    plan.add(Router {
        name: name.clone(),
        options: Map::of("always_learn_from_arp_request", false)
            .with_some("mcast_relay", inputs.relays_multicast().then_some(true)),
        external_ids: (inputs.network.datapath_marks(&name)).with("k8s-cluster-router", "yes"),
        ..Router::default()
    });
    let protection = ControlPlaneProtection::TABLE.key(names::CONTROL_PLANE_PROTECTION);
    plan.join(Router::copp(name), protection);
}

fn add_join_switch(plan: &mut Plan, Inputs { network, .. }: Inputs) {
    plan.add(Switch {
        name: network.join_switch(),
        external_ids: network.datapath_marks(&network.join_switch()),
        ..Switch::default()
    });
    let join_subnets = network.families().map(|family| network.ranges.join[family]);
    let link = Link::join(&network.cluster_router());
    plan.add_to(
        Router::ports(network.cluster_router()),
        router_port(&link, join_subnets.map(router_network)),
    );
    plan.add_to(Switch::ports(network.join_switch()), switch_port(&link));
}
