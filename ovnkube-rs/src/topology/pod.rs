//! A pod's port, and the annotation that tells its node about it.

use ipnetwork::IpNetwork;

use super::attachments::has_other_default_route;
use super::parts::port_addresses;
use super::{Inputs, groups, unsupported};
use crate::ipam::{Assignment, PodProblem};
use crate::net::{Family, Masquerade, Subnet};
use crate::networks::Catalog;
use crate::objects::annotations::{PodNetwork, PodRole, PodRoute};
use crate::objects::warning::Warning;
use crate::objects::{ObjectKey, Pod, PodAddresses};
use crate::ovn::plan::{Plan, Stage};
use crate::ovn::rows::{Map, RowKey};
use crate::ovn::tables::{Switch, SwitchPort};

const NO_OWN_NETWORK: &str = "its namespace is labelled for a primary user-defined network, and has \
    none that works on its node; the pod starts once it has, and never on Windows";

pub(super) fn plan(inputs: Inputs, key: &ObjectKey) -> Plan {
    // A deleted pod keeps this stage, since its address is not free until its port is removed.
    let mut plan = Plan::at(Stage::Pod);
    let Some(pod) = inputs.cluster.pods.get(key) else {
        return plan;
    };
    let Some(outcome) = inputs.pods.outcome(key) else {
        groups::add_memberships(&mut plan, inputs, pod, &[]);
        return plan;
    };
    match &pod.recorded {
        Ok(Some(_)) if !pod.proven_ips().is_empty() => {}
        Ok(_) => plan.stage = Stage::NewPod,
        Err(malformed) => plan
            .warnings
            .push(Warning::about(pod, "MalformedAnnotation", malformed)),
    }
    plan.warnings.extend(unsupported::pod_warnings(pod));
    let reserved_name = || Warning::about(pod, "ReservedPodName", PodProblem::ReservedName);
    match outcome {
        Ok(_) if !has_usable_name(inputs, pod) => plan.warnings.push(reserved_name()),
        Err(PodProblem::ReservedName) => plan.warnings.push(reserved_name()),
        Ok(_) if lacks_own_network(inputs, pod) => {
            (plan.warnings).push(Warning::about(pod, "NoPrimaryNetwork", NO_OWN_NETWORK));
        }
        Ok(assignment) => {
            let port = add_port(&mut plan, inputs, pod, assignment);
            groups::add_memberships(&mut plan, inputs, pod, port.as_slice());
        }
        Err(problem @ PodProblem::Exhausted(_)) => {
            plan.warnings
                .push(Warning::about(pod, "PodAddressesExhausted", problem))
        }
        Err(problem @ (PodProblem::Taken(..) | PodProblem::OutsideSubnet(_))) => {
            plan.warnings
                .push(Warning::about(pod, "InvalidPodAddress", problem));
        }
        Err(PodProblem::NodeNotReady | PodProblem::NamespaceUnknown | PodProblem::Unreadable) => {}
    }
    plan
}

/// Why `pod` gets no port, where the cause is its own and its node's agent cannot see it.
pub(crate) fn pod_refusal(inputs: Inputs, pod: &Pod) -> Option<String> {
    match inputs.pods.outcome_of(pod)? {
        Ok(_) if lacks_own_network(inputs, pod) => Some(NO_OWN_NETWORK.to_owned()),
        Ok(_) => (!has_usable_name(inputs, pod)).then(|| PodProblem::ReservedName.to_string()),
        Err(PodProblem::NodeNotReady | PodProblem::NamespaceUnknown | PodProblem::Unreadable) => {
            None
        }
        Err(problem) => Some(problem.to_string()),
    }
}

/// Whether a new pod must wait for its namespace's primary network. A hybrid node never has one.
fn lacks_own_network(inputs: Inputs, pod: &Pod) -> bool {
    let Inputs {
        catalog,
        cluster,
        config,
        ..
    } = inputs;
    pod.proven_ips().is_empty()
        && Catalog::is_isolated(&pod.key.namespace, cluster, config)
        && (inputs.nodes.is_hybrid(&pod.node)
            || catalog
                .primary_definition(&pod.key.namespace, cluster, config)
                .is_none())
}

/// Whether the pod's port on the default network is only for its kubelet. A pod that has a primary
/// network of its own stays so, even if its namespace loses its label.
pub(crate) fn is_locked(inputs: Inputs, pod: &Pod) -> bool {
    let mut grants = pod.attachments.iter().flat_map(|it| it.confirmed.values());
    Catalog::is_isolated(&pod.key.namespace, inputs.cluster, inputs.config)
        || (inputs.config.networks.segmentation && grants.any(|it| it.is_primary))
}

/// A pod that already has addresses can lose its port to a node that joins later.
pub(super) fn has_usable_name(inputs: Inputs, pod: &Pod) -> bool {
    !(inputs.network).is_gateway_port_name(&pod.key, inputs.cluster)
}

fn add_port(plan: &mut Plan, inputs: Inputs, pod: &Pod, assignment: &Assignment) -> Option<RowKey> {
    let (node, _) = inputs.local_node(&pod.node)?;
    let addresses = port_addresses(
        assignment.addresses.mac,
        assignment.addresses.ips.iter().copied(),
    );
    let port = SwitchPort {
        name: inputs.network.pod_port(&pod.key),
        addresses: Some(addresses.clone()),
        port_security: Some(addresses),
        options: Map::default()
            .with_some(
                "iface-id-ver",
                assignment.port_bears_uid.then_some(&pod.revision.uid),
            )
            .with_some("requested-chassis", node.chassis_id()),
        external_ids: Map::of("namespace", &pod.key.namespace).with("pod", true),
        ..SwitchPort::default()
    };
    Some(plan.add_to(Switch::ports(inputs.network.node_switch(&pod.node)), port))
}

/// What `pod`'s annotation should say, once it has addresses.
pub(crate) fn pod_network(inputs: Inputs, pod: &Pod) -> Option<PodNetwork> {
    pod_network_with(inputs, pod, &inputs.pods.get(&pod.key)?.addresses)
}

pub(super) fn pod_network_with(
    inputs: Inputs,
    pod: &Pod,
    assigned: &PodAddresses,
) -> Option<PodNetwork> {
    let (network, settings) = (inputs.network, &inputs.config.network);
    let is_locked = is_locked(inputs, pod);
    let node = inputs.nodes.get(&pod.node)?;
    let mut annotation = PodNetwork {
        addresses: Vec::new(),
        mac: assigned.mac,
        gateways: Vec::new(),
        routes: Vec::new(),
        role: if is_locked {
            PodRole::InfrastructureLocked
        } else {
            PodRole::Primary
        },
    };
    for &ip in &assigned.ips {
        let family = Family::of(ip);
        let Some(subnet) = node.subnet(family) else {
            // The cluster has dropped this family, and the pod keeps the address that it runs with.
            annotation.addresses.push(ip.into());
            continue;
        };
        let gateway = subnet.router_address();
        annotation.addresses.push(subnet.with_address(ip));
        if !is_locked && !has_other_default_route(pod, family) {
            annotation.gateways.push(gateway);
        }
        // These stay on this interface even when another network supplies the default route.
        let hairpin = IpNetwork::from(settings.masquerade_address(family, Masquerade::Hairpin));
        let services = settings.service_cidr(family).into_iter().chain([hairpin]);
        let destinations = (network.pod_ranges(family))
            .chain(services.filter(|_| !is_locked))
            .chain([network.ranges.join[family]]);
        annotation
            .routes
            .extend(destinations.map(|destination| PodRoute {
                destination,
                next_hop: Some(gateway),
            }));
    }
    Some(annotation)
}
