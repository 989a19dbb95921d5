//! A Service's load balancers.
//!
//! A node balances in two places: its switch serves its pods, and its gateway router serves its host
//! and the outside. An address whose backends are the same everywhere costs one row in a group.
//! Other addresses cost a row for each class of nodes that see the same backends.

pub(crate) mod host_ports;
mod layout;
mod source_ranges;
#[cfg(test)]
mod tests;

use smol_str::{ToSmolStr, format_smolstr};

use self::layout::{Balancer, Layout};
use crate::net::{Family, Masquerade, Protocol};
use crate::objects::limit::MOST_WARNINGS;
use crate::objects::warning::Warning;
use crate::objects::{Endpoint, ObjectKey, Service};
use crate::ovn::names;
use crate::ovn::plan::{Plan, Stage};
use crate::ovn::rows::{Map, joined};
use crate::ovn::tables::{LoadBalancer, LoadBalancerGroup};
use crate::topology::Inputs;

/// The longest session affinity that Kubernetes allows, which people give to mean "for ever".
const ENDLESS_AFFINITY: u32 = 86_400;
/// OVN drops the packet that starts a session, and the session must last until it is sent again.
const SHORTEST_AFFINITY: u32 = 3;

pub(crate) fn plan(inputs: Inputs, key: &ObjectKey) -> Plan {
    let mut plan = Plan::at(Stage::Service);
    let Some(service) = served(inputs, key) else {
        return plan;
    };
    for (reason, message) in service.problems(&inputs.config.network) {
        plan.warnings.push(Warning::about(service, reason, message));
    }
    let mut slices = Vec::from_iter(inputs.index.slices_of(key, inputs.cluster));
    let problems = slices.iter().flat_map(|slice| {
        let problems = slice.problems.iter();
        problems.map(move |problem| format!("in EndpointSlice {}, {problem}", slice.key.name))
    });
    for message in problems.take(MOST_WARNINGS) {
        plan.warnings
            .push(Warning::about(service, "InvalidEndpoint", message));
    }
    slices.retain(|slice| !slice.endpoints.is_empty());
    if let Some(refusal) = service.refusal(&slices, |ip| inputs.config.network.is_pod_address(ip)) {
        plan.warnings
            .push(Warning::about(service, "ServiceTooLarge", refusal));
        for protocol in Protocol::ALL {
            if let Some(balancer) = Balancer::refusing(inputs, service, protocol) {
                let row = row(inputs, service, protocol, "cluster", &balancer, false);
                plan.add_to(
                    LoadBalancerGroup::load_balancer(names::CLUSTER_BALANCERS),
                    row,
                );
            }
        }
        return plan;
    }
    for message in inputs.index.claims.refusals(service, inputs.config) {
        plan.warnings
            .push(Warning::about(service, "ExternalAddressTaken", message));
    }
    for protocol in Protocol::ALL {
        let layout = Layout::new(inputs, service, &slices, protocol);
        for (scope, balancer) in layout.balancers() {
            let hides_client =
                balancer.keeps_client_address && inputs.ovn.sessions_ignore_skip_snat();
            // On the userspace datapath, the connection that starts a session never completes.
            let can_remember = !hides_client && !layout.userspace;
            let key = plan.add(row(
                inputs,
                service,
                protocol,
                &scope,
                &balancer,
                can_remember,
            ));
            for holder in balancer.holders {
                plan.join(holder, key.clone());
            }
        }
    }
    source_ranges::add(&mut plan, inputs, service);
    plan
}

/// Whether a change to a node can change this Service's plan.
pub(crate) fn depends_on_nodes(inputs: Inputs, key: &ObjectKey) -> bool {
    let Some(service) = served(inputs, key) else {
        return false;
    };
    let ties_to_nodes = |endpoint: &Endpoint| {
        !endpoint.for_nodes.is_empty()
            || !endpoint.for_zones.is_empty()
            || !inputs.config.network.is_pod_address(endpoint.ip)
    };
    let mut endpoints = inputs
        .index
        .slices_of(key, inputs.cluster)
        .flat_map(|slice| &slice.endpoints);
    service.internal_local
        || service.external_local
        || service.affinity_seconds.is_some()
        || service.ports.iter().any(|port| port.node_port.is_some())
        || endpoints.any(ties_to_nodes)
}

fn served<'a>(inputs: Inputs<'a>, key: &ObjectKey) -> Option<&'a Service> {
    inputs
        .cluster
        .services
        .get(key)
        .filter(|service| service.is_served())
}

fn row(
    inputs: Inputs,
    service: &Service,
    protocol: Protocol,
    scope: &str,
    balancer: &Balancer,
    can_remember: bool,
) -> LoadBalancer {
    let (selection_fields, timeout) = match service.affinity_seconds {
        Some(seconds) if seconds >= ENDLESS_AFFINITY || !can_remember => {
            // Open vSwitch skips the fields that a packet lacks.
            let mut fields = vec!["ip_dst", "ip_src"];
            if inputs.ovn.hashes_ipv6_addresses() {
                fields.extend(["ipv6_dst", "ipv6_src"]);
            }
            (fields, None)
        }
        seconds => (
            Vec::new(),
            seconds.map(|seconds| seconds.clamp(SHORTEST_AFFINITY, u16::MAX.into())),
        ),
    };
    LoadBalancer {
        name: format_smolstr!(
            "Service_{}_{}_{scope}",
            service.key,
            protocol.as_str().to_uppercase()
        ),
        protocol: Some(protocol.as_str()),
        vips: Map::sharing(
            (balancer.vips.iter()).map(|(vip, backends)| (vip.to_smolstr(), backends.clone())),
        ),
        selection_fields,
        options: usual_options(inputs, protocol)
            .with("skip_snat", balancer.skips_snat())
            .with_some("affinity_timeout", timeout),
        external_ids: Map::of(names::KIND_KEY, "Service").with(names::OWNER_KEY, &service.key),
    }
}

/// The options that every load balancer has.
pub(crate) fn usual_options(inputs: Inputs, protocol: Protocol) -> Map {
    let network = &inputs.config.network;
    let hairpin_sources =
        Family::ALL.map(|family| network.masquerade_address(family, Masquerade::Hairpin));
    Map::of("reject", true)
        .with("event", false)
        .with("neighbor_responder", "none")
        .with("hairpin_snat_ip", joined(hairpin_sources, " "))
        // Each ovn-controller then forgets a departed backend's flows, right after its new rules.
        .with_some("ct_flush", (protocol == Protocol::Udp).then_some(true))
}
