//! The writes that record allocations in Pods and Nodes.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde_json::{Value, json};
use smol_str::SmolStr;

use crate::config::Config;
use crate::ipam::{ExistingPorts, NodeAllocation};
use crate::net::{Mac, Subnet};
use crate::objects::annotations::{
    HYBRID_ROUTER_IP, HYBRID_ROUTER_MAC, HYBRID_SUBNET, NODE_ID, NODE_SUBNETS, POD_NETWORKS,
    TRANSIT_ADDRESSES, by_family,
};
use crate::objects::placement::Placement;
use crate::objects::{AddressCondition, Kind, Node, Pod, Revision};
use crate::topology::{Inputs, Owner, pod_network, pod_refusal};

/// Set by a new leader on the nodes and hybrid pods that await their allocation, and removed with it.
pub(super) const ALLOCATION_EPOCH: &str = "k8s.ovn.org/allocation-epoch";

/// `None` removes one.
type Annotations = BTreeMap<&'static str, Option<String>>;

/// A patch that applies only to the version of the object that it was made for.
pub(crate) struct Patch {
    pub path: String,
    pub resource_version: SmolStr,
    pub body: Value,
}

impl Patch {
    fn new<K: Kind>(object: &K, annotations: Value) -> Self {
        let Revision {
            uid,
            resource_version,
        } = object.revision();
        Self {
            path: K::path(object.key()),
            resource_version: resource_version.clone(),
            body: json!({"metadata": {"uid": uid, "resourceVersion": resource_version, "annotations": annotations}}),
        }
    }
}

pub(super) fn lacks_allocation(node: &Node, config: &Config) -> bool {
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

/// A quick test that spares most owners a call of [`patch_for`].
pub(super) fn may_be_due(owner: &Owner, inputs: Inputs, rows_committed: bool) -> bool {
    match owner {
        Owner::Node(_) => true,
        Owner::Pod(key) => {
            let pod = inputs.cluster.pods.get(key);
            rows_committed && pod.is_some_and(|pod| due_condition(pod, inputs).is_some())
        }
        _ => false,
    }
}

pub(crate) fn patch_for(
    owner: &Owner,
    inputs: Inputs,
    ports: &impl ExistingPorts,
) -> Option<Patch> {
    match owner {
        Owner::Node(name) => node_patch(inputs.cluster.node(name)?, inputs, ports),
        Owner::Pod(key) => pod_patch(inputs.cluster.pods.get(key)?, inputs, ports),
        _ => None,
    }
}

/// What `pod` should be told, if its annotation or its status says otherwise.
fn due_condition(pod: &Pod, inputs: Inputs) -> Option<AddressCondition> {
    let node = inputs.cluster.node(&pod.node)?;
    if !Placement::of(node, inputs.config).addresses_pods(inputs.config) || pod.recorded.is_err() {
        return None;
    }
    if let Some(cause) = pod_refusal(inputs, pod) {
        let refused = AddressCondition::Refused(cause.into());
        return (pod.address_condition.as_ref() != Some(&refused)).then_some(refused);
    }
    let addresses = &inputs.pods.outcome_of(pod)?.as_ref().ok()?.addresses;
    let is_vouched_for = match &pod.address_condition {
        Some(condition) => condition.assigned() == Some(addresses),
        // A take-over or an upgrade need not write to every running pod.
        None => addresses.has_ips(&pod.running_ips),
    };
    let is_told = is_vouched_for && pod.annotated_addresses() == Some(addresses);
    (!is_told).then(|| AddressCondition::Assigned(addresses.clone()))
}

/// Port first, then annotation: a pod is told only what its port already holds, so that whoever
/// leads next finds the address either way. A hybrid node's pods have no ports.
fn pod_patch(pod: &Pod, inputs: Inputs, ports: &impl ExistingPorts) -> Option<Patch> {
    let condition = due_condition(pod, inputs)?;
    let mut annotations = json!({});
    if let Some(addresses) = condition.assigned() {
        let has_its_port = ports.port(&pod.key).is_some_and(|port| {
            port.pod_uid.is_none_or(|uid| uid == pod.revision.uid) && port.addresses == *addresses
        });
        if !has_its_port && !inputs.nodes.is_hybrid(&pod.node) {
            return None;
        }
        let annotation = pod.other_networks.with_default(pod_network(inputs, pod)?);
        annotations = json!({POD_NETWORKS: annotation, ALLOCATION_EPOCH: null});
    }
    let mut patch = Patch::new(pod, annotations);
    patch.body["status"] = condition.to_status(&pod.revision.uid);
    Some(patch)
}

fn node_patch(node: &Node, inputs: Inputs, ports: &impl ExistingPorts) -> Option<Patch> {
    let allocation = inputs.nodes.get(node.name())?;
    let placement = Placement::of(node, inputs.config);
    let allocates = inputs.config.roles.duties.manages_cluster && placement != Placement::Unmanaged;
    let mut annotations = Annotations::new();
    if allocates {
        add_allocation(&mut annotations, node, allocation, inputs.config);
    }
    let routed = allocates && node.awaits_routes && allocation.subnets().next().is_some();
    if routed || !annotations.is_empty() {
        annotations.insert(ALLOCATION_EPOCH, None);
    }
    if placement == Placement::Local {
        add_overlay_address(&mut annotations, node, inputs, ports);
    }
    if annotations.is_empty() {
        return None;
    }
    let mut patch = Patch::new(node, json!(annotations));
    if routed {
        patch.body["status"] = json!({"conditions": [{
            "type": "NetworkUnavailable",
            "status": "False",
            "reason": "RouteCreated",
            "message": "ovnkube-rs needs no cloud routes",
        }]});
    }
    Some(patch)
}

fn add_allocation(
    annotations: &mut Annotations,
    node: &Node,
    allocation: &NodeAllocation,
    config: &Config,
) {
    let subnets = allocation.subnets_to_record(node);
    // What is left from a time as the other kind of node would mislead the agents.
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
    if let Some(transit) = allocation.transit_to_record(node, &config.network) {
        annotations.insert(TRANSIT_ADDRESSES, Some(by_family(transit)));
    }
}

/// Port first here too.
fn add_overlay_address(
    annotations: &mut Annotations,
    node: &Node,
    inputs: Inputs,
    ports: &impl ExistingPorts,
) {
    let ip = inputs
        .pods
        .overlay_address(node.name())
        .and_then(Result::ok);
    let mac = ip.map(Mac::derived_from);
    let recorded = node.hybrid_router_ip == Ok(ip) && node.hybrid_router_mac == Ok(mac);
    if !recorded && (ip.is_none() || ports.overlay_address(node.name()) == ip) {
        annotations.insert(HYBRID_ROUTER_IP, ip.map(|ip| ip.to_string()));
        annotations.insert(HYBRID_ROUTER_MAC, mac.map(|mac| mac.to_string()));
    }
}
