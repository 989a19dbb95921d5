//! By which next hops, and with which address, a pod's connection leaves the cluster.

use super::reach::Reach;
use crate::model::explain::{Departure, Exit, Explanation, Flow};
use crate::net::Family;
use crate::objects::{ExternalRoute, Kind};
use crate::ovn::release::OvnRelease;

/// For a flow that would otherwise leave with its own node's address. `None` if no policy selects it.
pub(crate) fn evaluate(context: &mut Explanation, flow: Flow) -> Option<Departure> {
    let (cluster, config, pod) = (context.cluster, context.config, flow.source.pod()?);
    let namespace = cluster.namespace(&pod.key.namespace)?;
    let policies = ExternalRoute::of_namespace(&cluster.external_routes, &namespace.labels);
    let (policy, others) = policies.split_first()?;
    let (kind, name) = (ExternalRoute::KIND, policy.name());
    for other in others.iter().map(|it| it.name()) {
        (context.notes).insert(format!(
            "{kind} {other} selects namespace {} too, but {name} is older.",
            namespace.key
        ));
    }

    let hops = policy.hops(cluster, &config.network);
    let family = (flow.destination.address.or(flow.source.address)).map(Family::of);
    let families = Family::ALL
        .into_iter()
        .filter(|it| family.is_none_or(|own| own == *it));
    let node = cluster.node(&pod.node);
    // A Node in a manifest does not say what its gateway is like.
    let node = node.filter(|it| !context.is_offline || it.gateway_config().is_some());
    let reach = match context.is_tenant(pod) {
        true => Some(Err("a primary network cannot use next hops".to_owned())),
        false => node.map(|it| Reach::of(it, config, OvnRelease::default())),
    };
    let usable = match &reach {
        None => Vec::from_iter(families.flat_map(|it| hops.of_family(it))),
        Some(Ok(reach)) => Vec::from_iter(families.flat_map(|it| reach.usable(&hops, it))),
        Some(Err(_)) => Vec::new(),
    };
    if usable.iter().any(|(_, has_bfd)| *has_bfd) {
        (context.notes)
            .insert("A next hop with BFD is used only while its session is up.".to_owned());
    }

    let mut departure = Departure {
        decided_by: Some((kind, name.to_string())),
        exits: Vec::new(),
        next_hops: Vec::from_iter(usable.into_iter().map(|(hop, _)| hop)),
        reason: format!("{kind} {name} selects its namespace"),
    };
    let mut exit = Exit {
        node: Some(pod.node.clone()).filter(|node| !node.is_empty()),
        address: None,
    };
    if departure.next_hops.is_empty() {
        let problem = reach.and_then(|it| it.map_or_else(Some, |it| it.problem(&hops)));
        let family = family.map_or(String::new(), |it| format!("{it} "));
        let problem = problem.unwrap_or_else(|| format!("it has no {family}next hop"));
        departure.reason += &format!(", but {problem}");
        if !config.egress.falls_back_to_node {
            return Some(departure);
        }
        departure.reason += ", so --egress-fall-back-to-node applies";
    } else if config.egress.shows_pods_to_gateways {
        exit.address = flow.source.address;
        departure.reason += ", and --disable-snat-multiple-gws keeps the pod's own address";
    }
    departure.exits.push(exit);
    Some(departure)
}
