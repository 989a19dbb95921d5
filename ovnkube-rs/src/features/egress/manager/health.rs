//! Whether a node is fit to carry egress traffic, and which nodes must be probed to know that.

use std::collections::BTreeSet;

use ipnetwork::IpNetwork;
use smol_str::SmolStr;

use crate::net::Subnet;
use crate::objects::Node;
use crate::objects::placement::Placement;
use crate::objects::reachability::ProbeTarget;
use crate::topology::Inputs;

/// How many nodes are probed only to tell another node's silence from a fault on this host.
const WITNESSES: usize = 2;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Health {
    /// It may be given more.
    Good,
    /// It keeps what it has, since a new leader knows nothing against it.
    Unprobed,
    /// It keeps what no other node can take, since it may only have lost the API server.
    NotReady,
    Dead,
}

impl Health {
    pub fn of(node: &Node, inputs: Inputs) -> Self {
        let is_alive = match inputs.config.egress.probe_timeout {
            Some(_) => (inputs.cluster.reachability.get(&node.key)).map(|it| it.verdict.is_alive),
            None => Some(true),
        };
        // Nothing can be routed to a node until its subnet is recorded.
        let is_alive = is_alive.filter(|is_alive| !is_alive || subnet_of(node, inputs).is_some());
        match (is_alive, node.is_ready) {
            (Some(false), _) => Self::Dead,
            (_, false) => Self::NotReady,
            (None, true) => Self::Unprobed,
            (Some(true), true) => Self::Good,
        }
    }

    /// What to say of a node that is dead or not ready.
    pub fn complaint(self, inputs: Inputs) -> String {
        let port = inputs.config.egress.probe_port();
        match self {
            Self::Dead => format!("answers no probe on TCP port {port}"),
            _ => "is not Ready".to_owned(),
        }
    }
}

/// Traffic leaves a live node that is not ready only if both it and the next node are steady. When
/// the API server is lost or found again, nodes change their readiness one after another.
pub(super) fn is_steady(node: &Node, inputs: Inputs) -> bool {
    let reachability = inputs.cluster.reachability.get(&node.key);
    inputs.config.egress.probe_timeout.is_none()
        || reachability.is_some_and(|it| it.verdict.steady_readiness == Some(node.is_ready))
}

fn subnet_of(node: &Node, inputs: Inputs) -> Option<IpNetwork> {
    inputs.nodes.get(node.name())?.subnets().next()
}

/// Whether the node has a switch in some zone, or is about to.
pub(super) fn has_switch(node: &Node, inputs: Inputs) -> bool {
    let allocation = inputs.nodes.get(node.name());
    Placement::of(node, inputs.config).has_switch()
        && allocation
            .is_some_and(|it| it.subnets().next().is_some() || it.subnets_to_record(node).is_some())
}

/// The `needed` nodes and their witnesses.
pub(super) fn probe_targets(needed: BTreeSet<&SmolStr>, inputs: Inputs) -> Vec<ProbeTarget> {
    if needed.is_empty() || inputs.config.egress.probe_timeout.is_none() {
        return Vec::new();
    }
    let is_witness =
        |node: &&Node| node.is_ready && !needed.contains(node.name()) && has_switch(node, inputs);
    let witnesses = inputs.cluster.nodes.iter().filter(is_witness);
    let target = |node: &Node| {
        let uplink = node.gateway_config().and_then(|it| it.addresses.first());
        ProbeTarget {
            node: node.name().clone(),
            is_ready: node.is_ready,
            management: subnet_of(node, inputs).map(Subnet::management_address),
            direct: (node.internal_ips.first().copied()).or(uplink.map(|it| it.ip())),
        }
    };
    let nodes = needed.iter().filter_map(|name| inputs.cluster.node(name));
    nodes.chain(witnesses.take(WITNESSES)).map(target).collect()
}
