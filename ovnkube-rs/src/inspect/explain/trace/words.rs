//! A trace's events in plain words.

use serde_json::Value;

use super::events::{AclFlow, Ending, Event};
use super::leg::Request;
use crate::features::deleted_pods;
use crate::inspect::explain::view::ClusterView;
use crate::networks::Network;
use crate::objects::{ObjectKey, Pod};
use crate::ovn::names::{self, CLUSTER_ROUTER, JOIN_SWITCH, TRANSIT_SWITCH};

/// `None` for a step that tells a user nothing. `request` is the packet after the event.
pub(super) fn event(
    event: &Event,
    request: &Request,
    network: &Network,
    view: &ClusterView,
) -> Option<String> {
    let prefix = network.scoped("");
    Some(match event {
        Event::Entered { datapath, port } => {
            let sender = port_name(port, network, view).map(|it| format!(" from {it}"));
            let sender = sender.unwrap_or_default();
            match datapath.strip_prefix(prefix.as_str()).unwrap_or(datapath) {
                JOIN_SWITCH | TRANSIT_SWITCH => return None,
                CLUSTER_ROUTER => "the cluster router routes it".to_owned(),
                name if view.cluster.node(name).is_some() => {
                    format!("it enters the switch of node {name}{sender}")
                }
                _ if *datapath == network.node_switch("") => {
                    format!(
                        "it enters the switch of the network {}{sender}",
                        network.name
                    )
                }
                _ => format!(
                    "the gateway router of node {} routes it",
                    gateway_node(datapath)?
                ),
            }
        }
        Event::Balanced { backends } => match (backends.len(), request.destination) {
            (1, backend) => format!("a load balancer sends it to its only backend, {backend}"),
            (all, backend) => {
                format!("a load balancer sends it to {backend}, one of {all} backends")
            }
        },
        Event::Acl { row, .. }
            if row["action"] == "pass"
                && row["ids"]["k8s.ovn.org/owner-type"] == deleted_pods::KIND =>
        {
            return None;
        }
        Event::Acl { flow, row } => acl(flow, row),
        Event::Rerouted => "a router policy chooses its next hop".to_owned(),
        Event::SourceNat { address } => format!("its source address becomes {address}"),
    })
}

pub(super) fn ending(ending: &Ending, network: &Network, view: &ClusterView) -> String {
    let name = |port: &str| port_name(port, network, view).unwrap_or_else(|| port.to_owned());
    match ending {
        Ending::Delivered { port } => format!("it is delivered to {}", name(port)),
        Ending::Left { .. } | Ending::Resolving { .. } if !network.is_default() => {
            format!("it leaves the network {} for the host", network.name)
        }
        Ending::Left { port } => {
            let mut nodes = view.cluster.nodes.iter();
            let has_uplink = nodes.find(|node| {
                (node.gateway_config()).is_some_and(|gateway| gateway.interface_id == *port)
            });
            match has_uplink {
                Some(node) => format!(
                    "it leaves OVN by the gateway bridge of node {}",
                    node.name()
                ),
                None => format!("it leaves OVN for {}", name(port)),
            }
        }
        Ending::Remote { node } => format!("it crosses the tunnel to the zone of node {node}"),
        Ending::RemotePod { port } => {
            format!("it crosses the tunnel to the zone of {}", name(port))
        }
        Ending::Resolving { router } => format!(
            "it leaves OVN by the gateway bridge of node {}, once the next hop's MAC is known",
            gateway_node(router).unwrap_or(router)
        ),
        Ending::Dropped { stage } if stage.contains("_acl") => "it is DROPPED".to_owned(),
        Ending::Dropped { stage } => format!("it is DROPPED in OVN's stage {stage}"),
        Ending::Rejected => "it is REJECTED, with a reset or an ICMP error".to_owned(),
        Ending::NoNeighbour => "it is DROPPED: no logical port has that address".to_owned(),
        Ending::NoPort { port } => {
            format!("the southbound database has no port for {}", name(port))
        }
        Ending::NoBackend { backend } => format!("the load balancer lacks the backend {backend}"),
        Ending::Unknown { why } => format!("not traced further: {why}"),
    }
}

fn gateway_node(router: &str) -> Option<&str> {
    let scoped = router.strip_prefix(names::gateway_router("").as_str())?;
    scoped.rsplit('_').next()
}

/// The pod whose port on a network other than the default one is `port`.
pub(super) fn pod_of<'a>(port: &str, view: &'a ClusterView) -> Option<&'a Pod> {
    let (namespace, name) = port.split_once('_')?.1.split_once('_')?;
    view.cluster.pods.get(&ObjectKey::new(namespace, name))
}

/// `None` for the port of a router.
fn port_name(port: &str, network: &Network, view: &ClusterView) -> Option<String> {
    let node_of = |prefix: &str| port.strip_prefix(prefix);
    if !network.is_default() {
        pod_of(port, view).map(|it| format!("pod {}", it.key))
    } else if let Some((namespace, pod)) = port.split_once('_') {
        Some(format!("pod {namespace}/{pod}"))
    } else if let Some(node) = node_of(&names::management_port("")) {
        Some(format!("the host of node {node}"))
    } else {
        node_of(&names::overlay_port("")).map(|_| "the hybrid overlay".to_owned())
    }
}

fn acl(flow: &AclFlow, row: &Value) -> String {
    let Some(action) = row["action"].as_str() else {
        let which = match row.is_null() {
            true => "that is no longer in the northbound database",
            false => "whose name the northbound database did not give",
        };
        return format!("it matches an ACL {which}: {}", flow.r#match);
    };
    let verb = match action {
        "drop" | "reject" => "denies it",
        "pass" => "passes it on",
        _ => "allows it",
    };
    let id = |key: &str| row["ids"][key].as_str().unwrap_or_default();
    let (kind, name) = (id("k8s.ovn.org/owner-type"), id("k8s.ovn.org/name"));
    let (name, direction) = (name.replace(':', "/"), id("direction").to_lowercase());
    let rule = match (kind, id("gress-index")) {
        ("", _) => format!("an ACL that ovnkube did not write ({})", flow.r#match),
        ("NetpolNamespace", _) => format!("the {direction} isolation of namespace {name}"),
        ("NetpolIsolation", _) => format!("the pod's {direction} isolation"),
        ("NetpolNode", _) => "the rule for a node's own processes".to_owned(),
        ("UDNIsolation", _) => "the lock on a tenant's interface on the default network".to_owned(),
        ("EgressFirewall", _) => format!("{kind} {name}/default egress[{}]", id("rule-index")),
        (_, "") => format!("the ACL of {kind} {name}"),
        (_, index) => format!("{kind} {name} {direction}[{index}]"),
    };
    format!("{rule} {verb}")
}
