//! The writes that record allocations in Pods and Nodes.

mod other_networks;
mod refusals;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde_json::json;

use crate::config::Config;
use crate::ipam::{ExistingPorts, NodeAllocation};
use crate::net::Subnet;
use crate::networks::Subject;
use crate::objects::annotations::{
    HYBRID_ROUTER_IP, HYBRID_SUBNET, NODE_ID, NODE_SUBNETS, POD_NETWORKS, TRANSIT_ADDRESSES,
    by_family,
};
use crate::objects::patch::Edits;
use crate::objects::placement::Placement;
use crate::objects::{AddressCondition, Node, ObjectId, Pod};
use crate::topology::{Inputs, pod_network, pod_refusal};

pub(crate) use other_networks::{add_attachments, add_node_subnets, needs_record};

/// Set by a new leader on the nodes and hybrid pods that await their allocation, and removed with it.
pub(crate) const ALLOCATION_EPOCH: &str = "k8s.ovn.org/allocation-epoch";

pub(crate) fn lacks_allocation(node: &Node, config: &Config) -> bool {
    let has_subnet = |family| {
        node.subnets
            .iter()
            .flatten()
            .any(|subnet| subnet.family() == family)
    };
    match Placement::of(node, config) {
        Placement::Local | Placement::Remote => {
            !matches!(node.id, Ok(Some(_))) || !config.network.families().all(has_subnet)
        }
        Placement::Hybrid => node.hybrid_subnet == Ok(None),
        Placement::Unmanaged => false,
    }
}

/// The Node or Pod behind `subject`, unless a cheap check shows that it needs no patch.
pub(crate) fn object_to_write(
    subject: &Subject,
    inputs: Inputs,
    rows_committed: bool,
) -> Option<ObjectId> {
    let is_due = match subject {
        Subject::Node(_) => true,
        Subject::Pod(key) if rows_committed => {
            let pod = inputs.cluster.pods.get(key)?;
            due_condition(pod, inputs).is_some() || refusals::due(pod, [inputs]).is_some()
        }
        _ => false,
    };
    subject.core_object().filter(|_| is_due)
}

/// The address condition that `pod` should have, if its annotation or its status differs.
fn due_condition(pod: &Pod, inputs: Inputs) -> Option<AddressCondition> {
    let node = inputs.cluster.node(&pod.node)?;
    if !Placement::of(node, inputs.config).addresses_pods(inputs.config) || pod.recorded.is_err() {
        return None;
    }
    let writes_status = inputs.config.node_identity.is_none();
    if let Some(cause) = pod_refusal(inputs, pod) {
        let refused = AddressCondition::Refused(cause.into());
        return (writes_status && pod.address_condition.as_ref() != Some(&refused))
            .then_some(refused);
    }
    let addresses = &inputs.pods.outcome_of(pod)?.as_ref().ok()?.addresses;
    let status_matches = match &pod.address_condition {
        _ if !writes_status => true,
        Some(condition) => condition.assigned() == Some(addresses),
        // A take-over or an upgrade need not write to every running pod.
        None => addresses.has_ips(&pod.running_ips),
    };
    let is_recorded = status_matches && pod.annotated_addresses() == Some(addresses);
    (!is_recorded).then(|| AddressCondition::Assigned(addresses.clone()))
}

/// A pod is annotated only with addresses that its committed port holds, so that the next leader
/// finds them even if the patch was lost. A hybrid node's pods have no ports.
pub(crate) fn pod_edits(pod: &Pod, inputs: Inputs, ports: &impl ExistingPorts) -> Option<Edits> {
    let condition = due_condition(pod, inputs)?;
    let mut edits = Edits::default();
    if let Some(addresses) = condition.assigned() {
        let has_its_port = ports.port(&pod.key).is_some_and(|port| {
            port.pod_uid.is_none_or(|uid| uid == pod.revision.uid) && port.addresses == *addresses
        });
        if !has_its_port && !inputs.nodes.is_hybrid(&pod.node) {
            return None;
        }
        let annotation = pod.other_networks.with_default(pod_network(inputs, pod)?);
        edits.annotations = [(POD_NETWORKS, Some(annotation))].into();
    }
    // Go ovnkube's webhook lets a node's identity change nothing but that annotation.
    if inputs.config.node_identity.is_none() {
        (edits.annotations).extend(condition.assigned().map(|_| (ALLOCATION_EPOCH, None)));
        edits.status = Some(condition.to_status(&pod.revision.uid));
    }
    Some(edits)
}

pub(crate) fn node_edits(node: &Node, inputs: Inputs) -> Option<Edits> {
    let allocation = inputs.nodes.get(node.name())?;
    let placement = Placement::of(node, inputs.config);
    let allocates = inputs.config.roles.duties.manages_cluster && placement != Placement::Unmanaged;
    let mut annotations = BTreeMap::new();
    if allocates {
        add_allocation(&mut annotations, node, allocation, inputs);
    }
    let routed = allocates && node.awaits_routes && allocation.subnets().next().is_some();
    if routed || !annotations.is_empty() {
        annotations.insert(ALLOCATION_EPOCH, None);
    }
    let status = routed.then(|| {
        json!({"conditions": [{
            "type": "NetworkUnavailable",
            "status": "False",
            "reason": "RouteCreated",
            "message": "ovnkube-rs needs no cloud routes",
        }]})
    });
    Some(Edits {
        annotations,
        status,
        ..Edits::default()
    })
}

fn add_allocation(
    annotations: &mut BTreeMap<&'static str, Option<String>>,
    node: &Node,
    allocation: &NodeAllocation,
    inputs: Inputs,
) {
    let subnets = allocation.subnets_to_record(node);
    // A node can change between having a switch and being hybrid. The other kind's annotations are
    // removed, since they would mislead the agents.
    if allocation.is_hybrid() {
        if let Some([subnet]) = subnets.as_deref() {
            annotations.insert(HYBRID_SUBNET, Some(subnet.to_string()));
        }
        if node.subnets.as_ref().is_ok_and(|old| !old.is_empty()) {
            let old = [NODE_SUBNETS, NODE_ID, TRANSIT_ADDRESSES];
            annotations.extend(old.map(|key| (key, None)));
        }
        if node.hybrid_router_ip != Ok(None) {
            annotations.insert(HYBRID_ROUTER_IP, None);
        }
        return;
    }
    if node.hybrid_subnet != Ok(None) {
        annotations.insert(HYBRID_SUBNET, None);
    }
    if let Some(subnets) = subnets {
        annotations.insert(NODE_SUBNETS, Some(node.other_subnets.with_default(subnets)));
    }
    if let Some(id) = allocation.id_to_record(node) {
        annotations.insert(NODE_ID, Some(id.to_string()));
    }
    if let Some(transit) = allocation.transit_to_record(node, inputs.config, inputs.network) {
        annotations.insert(TRANSIT_ADDRESSES, Some(by_family(transit)));
    }
}
