//! The rows that a cluster has once, and the pieces that every router and switch is made of.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use smol_str::{SmolStr, ToSmolStr, format_smolstr};

use super::{Inputs, zones};
use crate::features::{hybrid_overlay, network_policy};
use crate::net::{Mac, Subnet};
use crate::ovn::names::{self, CLUSTER_ROUTER, JOIN_SWITCH, Link};
use crate::ovn::plan::{Plan, Stage};
use crate::ovn::rows::{Map, RowKey, joined};
use crate::ovn::tables::{
    ControlPlaneProtection, LoadBalancerGroup, Meter, MeterBand, Router, RouterPort, Switch,
    SwitchPort,
};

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

pub(crate) fn plan(inputs: Inputs) -> Plan {
    let network = &inputs.config.network;
    let mut plan = Plan::at(Stage::Foundation);

    let meters =
        PROTECTED_PROTOCOLS.map(|protocol| (protocol, format_smolstr!("{protocol}-rate-limiter")));
    for (_, meter) in &meters {
        add_meter(&mut plan, meter, PROTECTED_PACKETS_A_SECOND);
    }
    let protection = plan.add(ControlPlaneProtection {
        name: names::CONTROL_PLANE_PROTECTION.into(),
        meters: meters.into_iter().collect(),
    });
    for group in [
        names::CLUSTER_BALANCERS,
        names::SWITCH_BALANCERS,
        names::ROUTER_BALANCERS,
    ] {
        plan.add(LoadBalancerGroup { name: group.into() });
    }

    plan.add(Router {
        name: CLUSTER_ROUTER.into(),
        options: Map::of("always_learn_from_arp_request", false),
        external_ids: Map::of("k8s-cluster-router", "yes"),
        ..Router::default()
    });
    plan.join(Router::copp(CLUSTER_ROUTER), protection);

    plan.add(Switch {
        name: JOIN_SWITCH.into(),
        ..Switch::default()
    });
    let join_subnets = network.families().map(|family| network.join[family]);
    let link = Link::join(CLUSTER_ROUTER);
    plan.add_to(
        Router::ports(CLUSTER_ROUTER),
        router_port(&link, join_subnets.map(router_network)),
    );
    plan.add_to(Switch::ports(JOIN_SWITCH), switch_port(&link));
    zones::add_transit_switch(&mut plan, inputs);
    network_policy::add_cluster_rows(&mut plan, inputs);
    hybrid_overlay::add_cluster_rows(&mut plan, inputs);
    plan
}

pub(crate) fn add_meter(plan: &mut Plan, name: &str, packets_a_second: u32) -> RowKey {
    let band = MeterBand {
        action: "drop",
        rate: packets_a_second.into(),
        burst_size: 0,
        external_ids: Map::tagged(names::row_id("Meter", [name])),
    };
    plan.add_to(Meter::bands(name), band);
    plan.add(Meter {
        name: name.into(),
        unit: "pktps",
        fair: Some(true),
    })
}

/// The cluster router's address on `subnet`, with the prefix length.
pub(crate) fn router_network(subnet: IpNetwork) -> IpNetwork {
    subnet.with_address(subnet.router_address())
}

/// The router's end of a link, with the MAC that goes with its addresses.
pub(crate) fn router_port(
    link: &Link,
    networks: impl Iterator<Item = IpNetwork> + Clone,
) -> RouterPort {
    let mac = Mac::of_port(networks.clone().map(|network| network.ip()));
    RouterPort {
        name: link.router_port.clone(),
        mac: mac.as_ref().map(Mac::to_smolstr).unwrap_or_default(),
        networks: networks.map(|network| network.to_smolstr()).collect(),
        ..RouterPort::default()
    }
}

/// The switch's end of a link.
pub(crate) fn switch_port(link: &Link) -> SwitchPort {
    SwitchPort {
        name: link.switch_port.clone(),
        r#type: "router",
        addresses: Some("router".into()),
        options: Map::of("router-port", &link.router_port),
        ..SwitchPort::default()
    }
}

/// A port's `addresses`: the MAC, then each IP address.
pub(crate) fn port_addresses(mac: Mac, ips: impl IntoIterator<Item = IpAddr>) -> SmolStr {
    format_smolstr!("{mac} {}", joined(ips, " "))
}
