//! The way from this zone's nodes to those that have no switch.
//!
//! Each local node has one port, which its agent joins to a VXLAN bridge, and one policy that sends
//! there whatever is for an address set. Each hybrid node has a member of that set and one route. So
//! the rows grow with the sum of the two kinds of node, and not with their product.

#[cfg(test)]
mod tests;

use smol_str::{ToSmolStr, format_smolstr};

use crate::net::{Family, Mac, Subnet};
use crate::objects::Pod;
use crate::objects::warning::Warning;
use crate::ovn::names::{self, CLUSTER_ROUTER, Link};
use crate::ovn::plan::Plan;
use crate::ovn::rows::{Map, joined};
use crate::ovn::tables::{AddressSet, Route, Router, RouterPolicy, Switch, SwitchPort};
use crate::topology::Inputs;
use crate::topology::cluster::port_addresses;

const SUBNETS: &str = "hybrid_overlay_subnets";
const PRIORITY: i64 = 1002;
pub(crate) const NODE_FULL: &str = "HybridOverlayAddressUnavailable";

pub(crate) fn add_cluster_rows(plan: &mut Plan, inputs: Inputs) {
    if inputs.nodes.has_hybrid() {
        plan.add(AddressSet {
            name: SUBNETS.into(),
            external_ids: Map::tagged(names::row_id("HybridOverlay", ["subnets"])),
        });
    }
}

pub(crate) fn add_node_rows(plan: &mut Plan, inputs: Inputs, name: &str) {
    add_destination(plan, inputs, name);
    add_exit(plan, inputs, name);
}

fn add_destination(plan: &mut Plan, inputs: Inputs, name: &str) {
    let hybrid = inputs.nodes.get(name).filter(|node| node.is_hybrid());
    let Some(subnet) = hybrid.and_then(|node| node.subnet(Family::V4)) else {
        return;
    };
    plan.join(AddressSet::addresses(SUBNETS), subnet.to_smolstr());
    // OVN shows its policies only packets that have a route, and those of a gateway router would have
    // none. The next hop is a dead end, for a node that has no exit.
    let route = Route {
        ip_prefix: subnet.to_smolstr(),
        nexthop: inputs.config.network.join.v4.router_address().to_smolstr(),
        external_ids: Map::tagged(names::row_id("HybridNode", [name])),
        ..Route::default()
    };
    plan.add_to(Router::static_routes(CLUSTER_ROUTER), route);
}

fn add_exit(plan: &mut Plan, inputs: Inputs, name: &str) {
    let (Some(outcome), Some((node, allocation))) =
        (inputs.pods.overlay_address(name), inputs.local_node(name))
    else {
        return;
    };
    let address = match outcome {
        Ok(address) => address,
        Err(full) => {
            let warning = Warning::about(node, NODE_FULL, full);
            return plan.warnings.push(warning);
        }
    };
    // Go ovnkube gives the port only its MAC. With the address too, the router needs no neighbour
    // entry, and the next leader finds what was chosen.
    let port = names::overlay_port(name);
    let row = SwitchPort {
        name: port.clone(),
        addresses: Some(port_addresses(Mac::derived_from(address), [address])),
        ..SwitchPort::default()
    };
    plan.add_to(Switch::ports(name), row);

    let from_switch = format!("inport == \"{}\"", Link::node(name).router_port);
    let join = inputs.config.network.join.v4;
    let from_gateway = (allocation.id()).map(|id| format!("ip4.src == {}", join.host(id.into())));
    let sources = joined([from_switch].into_iter().chain(from_gateway), " || ");
    let policy = RouterPolicy {
        priority: PRIORITY,
        // The last term spares every other node this policy's flows.
        r#match: format_smolstr!(
            "({sources}) && ip4.dst == ${SUBNETS} && is_chassis_resident(\"{port}\")"
        ),
        action: "reroute",
        nexthops: vec![address.to_smolstr()],
        external_ids: Map::tagged(names::row_id("HybridOverlay", [name])),
    };
    plan.add_to(Router::policies(CLUSTER_ROUTER), policy);
    plan.needs.push(AddressSet::TABLE.key(SUBNETS));
}

/// Says that the policies which select a hybrid node's pod do nothing to it.
pub(crate) fn unenforced_policies(inputs: Inputs, pod: &Pod) -> Option<Warning> {
    if !inputs.nodes.is_hybrid(&pod.node) {
        return None;
    }
    let policies = inputs
        .cluster
        .network_policies
        .in_namespace(&pod.key.namespace);
    let selecting = policies.filter(|policy| policy.subjects.matches(&pod.labels));
    let names = joined(selecting.map(|policy| &policy.key.name), ", ");
    (!names.is_empty()).then(|| {
        let message = format!(
            "NetworkPolicy is not enforced on Windows nodes or others of the hybrid overlay, such as \
             {}, so these policies do not restrict this pod: {names}",
            pod.node
        );
        Warning::about(pod, "NetworkPolicyNotEnforced", message)
    })
}
