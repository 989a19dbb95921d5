//! From which node, and with which address, a pod's connection leaves the cluster.

use std::net::IpAddr;

use super::service_routes::tenant_claim;
use crate::model::explain::{Departure, Exit, Explanation, Flow, FlowEndKind};
use crate::net::Family;
use crate::objects::egress_service::{Claim, SourceIpBy};
use crate::objects::{EgressIp, EgressService, Kind, Pod};

/// `None` for a flow that does not leave, or is not a pod's.
pub(crate) fn evaluate(context: &mut Explanation, flow: Flow) -> Option<Departure> {
    let (pod, to) = (flow.source.pod()?, flow.destination);
    let is_outside = matches!(to.kind, FlowEndKind::Outside | FlowEndKind::Name(_));
    if !is_outside || to.address.is_some_and(|it| it.is_multicast()) {
        return None;
    }
    let family = to.address.or(flow.source.address).map(Family::of);
    let by_service = (flow.source.address).and_then(|it| by_egress_service(context, pod, it));
    let may_fall_back = context.config.egress.falls_back_to_node;
    // An EgressService that reroutes nothing leaves its pod to an EgressIP.
    let departure = match by_service {
        Some((SourceIpBy::LoadBalancerIp, it)) if !(may_fall_back && it.exits.is_empty()) => {
            Some(it)
        }
        other => by_egress_ip(context, pod, family).or(other.map(|(_, it)| it)),
    };
    let Some(mut departure) = departure else {
        return Some(Departure {
            decided_by: None,
            exits: vec![own_node(pod)],
            next_hops: Vec::new(),
            reason: "no EgressIP or EgressService selects it".to_owned(),
        });
    };
    if departure.exits.is_empty() && may_fall_back {
        departure.exits.push(own_node(pod));
        departure.reason += ", so --egress-fall-back-to-node applies";
    }
    Some(departure)
}

fn own_node(pod: &Pod) -> Exit {
    Exit {
        node: Some(pod.node.clone()).filter(|node| !node.is_empty()),
        address: None,
    }
}

fn by_egress_service(
    context: &Explanation,
    pod: &Pod,
    address: IpAddr,
) -> Option<(SourceIpBy, Departure)> {
    let cluster = context.cluster;
    let (namespace, stores) = (
        &pod.key.namespace,
        (&cluster.egress_services, &cluster.services),
    );
    let claims = EgressService::claims(
        namespace,
        stores,
        &cluster.endpoint_slices,
        &context.config.network,
    );
    let by_selector = EgressService::claim_by_selector(namespace, stores, &pod.labels);
    let claims = claims.get(&address).copied().into_iter().chain(by_selector);
    let is_tenant = context.is_tenant(pod);
    let Claim { object, service } = match is_tenant {
        true => tenant_claim(cluster, pod, &[address])?,
        false => claims.min_by_key(|it| it.object.rank())?,
    };
    let (family, mut reason) = (
        Family::of(address),
        format!("it is an endpoint of EgressService {}", object.key),
    );
    let exit = match (
        object.source,
        EgressService::source_address(service, family),
    ) {
        _ if is_tenant && object.routing_table.is_some() => {
            reason += ", whose routing table a primary network cannot use";
            None
        }
        (SourceIpBy::Network, _) => Some(own_node(pod)),
        (SourceIpBy::LoadBalancerIp, None) => {
            reason += &format!(", whose Service has no {family} ingress address");
            None
        }
        (SourceIpBy::LoadBalancerIp, _) if object.host.is_none() && !context.is_offline => {
            reason += ", which has no host";
            None
        }
        (SourceIpBy::LoadBalancerIp, address) => Some(Exit {
            node: object.host.clone(),
            address,
        }),
    };
    if let (Some(_), Some(table)) = (&exit, &object.routing_table) {
        reason += &format!(", which uses the routing table {table}");
    }
    let departure = Departure {
        decided_by: Some((EgressService::KIND, object.key.to_string())),
        exits: Vec::from_iter(exit),
        next_hops: Vec::new(),
        reason,
    };
    Some((object.source, departure))
}

fn by_egress_ip(context: &mut Explanation, pod: &Pod, family: Option<Family>) -> Option<Departure> {
    let cluster = context.cluster;
    let namespace = cluster.namespace(&pod.key.namespace)?;
    let mut objects = EgressIp::of_namespace(&cluster.egress_ips, &namespace.labels);
    objects.retain(|it| it.selects_pod(&pod.labels));
    let (object, others) = objects.split_first()?;
    let name = object.name();
    for other in others.iter().map(|it| it.name()) {
        (context.notes).insert(format!(
            "EgressIP {other} selects {} too, but {name} is older.",
            pod.key
        ));
    }
    let is_usable = |address: &IpAddr| family.is_none_or(|it| it == Family::of(*address));
    let wanted = Vec::from_iter(object.addresses.iter().copied().filter(is_usable));
    let exit = |node, address| Exit {
        node,
        address: Some(address),
    };
    let exits = if context.is_offline && object.assignments.is_empty() {
        Vec::from_iter(wanted.iter().map(|address| exit(None, *address)))
    } else {
        let held = object.held().filter(|it| {
            let node = cluster.node(&it.node);
            is_usable(&it.address)
                && node.map_or(context.is_offline, |node| {
                    node.egress_path(it.address).is_some()
                })
        });
        Vec::from_iter(held.map(|it| exit(Some(it.node.clone()), it.address)))
    };
    let address = family.map_or("address".to_owned(), |it| format!("{it} address"));
    let problem = match (&wanted[..], &exits[..]) {
        ([], _) => format!(", and has no {address}"),
        (_, []) => format!(", and no node holds its {address}; `status` says why"),
        _ => String::new(),
    };
    Some(Departure {
        decided_by: Some((EgressIp::KIND, name.to_string())),
        exits,
        next_hops: Vec::new(),
        reason: format!("EgressIP {name} selects it{problem}"),
    })
}
