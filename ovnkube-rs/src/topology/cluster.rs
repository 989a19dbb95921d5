//! The rows that a network has once.

use smol_str::format_smolstr;

use super::parts::{add_meter, router_network, router_port, switch_port};
use super::{Inputs, unsupported, zones};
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
    (plan.warnings).extend(unsupported::namespace_warnings(inputs));

    let meters =
        PROTECTED_PROTOCOLS.map(|protocol| (protocol, format_smolstr!("{protocol}-rate-limiter")));
    for (_, meter) in &meters {
        add_meter(&mut plan, network, meter, PROTECTED_PACKETS_A_SECOND);
    }
    let protection = plan.add(ControlPlaneProtection {
        name: names::CONTROL_PLANE_PROTECTION.into(),
        meters: meters.into_iter().collect(),
    });
    for group in [
        network.cluster_balancers(),
        network.switch_balancers(),
        network.router_balancers(),
    ] {
        plan.add(LoadBalancerGroup { name: group });
    }

    plan.add(Router {
        name: network.cluster_router(),
        options: Map::of("always_learn_from_arp_request", false).with_some(
            "mcast_relay",
            inputs.config.features.multicast.then_some(true),
        ),
        external_ids: Map::of("k8s-cluster-router", "yes"),
        ..Router::default()
    });
    plan.join(Router::copp(network.cluster_router()), protection);

    plan.add(Switch {
        name: network.join_switch(),
        ..Switch::default()
    });
    let join_subnets = network
        .families()
        .map(|family| network.layer3().join[family]);
    let link = Link::join(&network.cluster_router());
    plan.add_to(
        Router::ports(network.cluster_router()),
        router_port(&link, join_subnets.map(router_network)),
    );
    plan.add_to(Switch::ports(network.join_switch()), switch_port(&link));
    zones::add_transit_switch(&mut plan, inputs);
    let group = network.cluster_port_group();
    plan.add(PortGroup {
        name: group.hashed_name(),
        external_ids: group.external_ids(),
    });
    plan
}
